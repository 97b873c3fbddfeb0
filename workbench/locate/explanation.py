"""What a direction, an intervention or a head does and responds to, in tokens and texts.

The tokens come from real passes over ordinary text. The bare unembedding of a vector leaves out every layer
after it, and for vectors from the middle of a model it gives noise.
"""

import re
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from numbers import Integral
from typing import TYPE_CHECKING, Any, NamedTuple, Unpack

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from workbench.checks import check_count, check_seed, checked_heads, checked_layer
from workbench.data import Prompt, Questions, Shorthand, Statements, read_text
from workbench.data.judge import Judge
from workbench.data.prompt import Prompted
from workbench.evaluate.drift import Text
from workbench.evaluate.judging import statement_rows
from workbench.geometry import Cone, Direction
from workbench.hooks import Ablation, Addition, HeadAblation, HeadShift, Hooks, Intervention
from workbench.locate.explanation_view import as_html
from workbench.model.classes import Model, check_model, context_length, device_of, with_hooks
from workbench.model.examples import text_rows
from workbench.model.identity import provenance
from workbench.model.rows import Row
from workbench.model.tokens import Messages, encode, listed, tokenizer_of
from workbench.passes.capture import capture
from workbench.passes.run import check_finite

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

Texts = Questions | Statements | str | Messages | Sequence[str | Messages]

PASSAGE_TOKENS = 64
ATTENTION_TOKENS = 40
UNLIKELY = 1e-8  # added to each probability, or fragments that the model would never write lead the lists
BANNED = -100.0  # stands for the minus infinity with which a hook may ban a token
SENTENCE_END = re.compile(r"(?<=[.!?])\s+")


@dataclass(frozen=True, eq=False, repr=False)
class Explanation(Prompted):
    """The tokens that something promotes and suppresses, the texts that it responds to, and its attention."""

    subject: str
    """What was explained, and how it was applied."""
    tokens: pd.DataFrame
    """The most promoted and most suppressed tokens: `token`, its mean `change` of log-probability in nats,
    and whether the `source` is the "subject" or the "random" direction of the same size."""
    kl: float
    """How far the subject moves the next token's distribution, in nats per token."""
    random_kl: float
    """The same for the random direction."""
    texts: pd.DataFrame
    """Each `text` with its `projection` and any `label`, highest first. Empty if there is no direction."""
    attention: Float[Tensor, "query key"] | None
    """For a head, its attention on the example."""
    attention_tokens: list[str]
    """The example's tokens; of a long one, the first and the last few."""
    provenance: dict[str, Any]
    """The model and the settings."""

    @property
    def promoted(self) -> list[str]:
        """The tokens that gain most, best first."""
        return self.tokens.query("source == 'subject' and change > 0")["token"].tolist()

    @property
    def suppressed(self) -> list[str]:
        """The tokens that lose most, worst first."""
        return self.tokens.query("source == 'subject' and change < 0")["token"].tolist()[::-1]

    def figure(self) -> "Figure":
        """The tokens' changes as bars, beside the random direction's, and under them a head's attention."""
        from workbench import plots

        attention = None if self.attention is None else self.attention.numpy()
        return plots.token_changes(self.tokens, self.subject, attention, self.attention_tokens)

    def to_frame(self) -> pd.DataFrame:
        """The `tokens` table."""
        return self.tokens.copy()

    def describe(self) -> str:
        up, down = (", ".join(map(repr, own[:3])) or "nothing" for own in (self.promoted, self.suppressed))
        sizes = f"KL {self.kl:.3g}, and {self.random_kl:.3g} for a random direction of the same size"
        return f"{self.subject} promotes {up} and suppresses {down}; {sizes}"

    def _repr_html_(self) -> str:
        return as_html(self)


class Subject(NamedTuple):
    name: str
    change: Intervention
    sign: int = 1
    """-1 where the change takes the subject away, so that what it loses is what the subject gave."""
    head: tuple[int, int] | None = None
    axes: Sequence[tuple[str, int, Tensor]] = ()
    """The site, layer and vector of each part of its direction."""
    judge: Judge | None = None
    position: int = -1


@torch.no_grad()
def explain(
    model: Model,
    thing: Any,
    texts: Texts | None = None,
    *,
    text: Text = "prose",
    passages: int = 8,
    top: int = 10,
    layer: int | None = None,
    example: str | Messages | None = None,
    seed: int = 0,
    prompt: Prompt | None = None,
    **shorthand: Unpack[Shorthand],
) -> Explanation:
    """Put a direction, an intervention or a head into words.

    Args:
        model: a TransformerLens model.
        thing: an intervention; a direction, a `[d_model]` vector or a cone's centre, which is added at its
            layer; anything with a `.direction`, such as a detector; or a (layer, head) pair. A head, and a
            direction with no layer, are measured by what the model loses without them.
        texts: questions, statements, texts or conversations, to rank by their last token's projection. By
            default, the passages' sentences. For a head the axis is true minus false where there are
            labels, and otherwise the first principal component of its outputs.
        text: ordinary text, on which the thing acts at every position: a name, a path or a list of strings.
        passages: how many passages of `text` are used, each up to 64 tokens.
        top: how many promoted tokens are listed, and as many suppressed ones.
        layer: the block at whose input a direction is added and read, if not its own.
        example: the text on which a head's attention is shown; by default the one that projects highest.
        seed: sets the random direction.
        prompt: the format of `texts` and `example`; by default the one that the thing was fitted in.
        **shorthand: `primer=`, `chat=` or `system=`, which set those fields of `prompt`.
    """
    check_model(model)
    check_count("passages", passages)
    check_count("top", top)
    check_seed(seed)
    subject = _subject(model, thing, layer)
    subject.change.check(model)
    if example is not None and (subject.head is None or len(listed(example)) != 1):
        raise ValueError("example= is one text to show a head's attention on; give it with a (layer, head).")
    own_format = prompt is None and not shorthand and texts is not None
    prompt = Prompt.of(subject.change.prompt if own_format else prompt, **shorthand)
    length = min(PASSAGE_TOKENS, context_length(model))
    ordinary = [ids[:length] for ids in encode(model, read_text(text)[:passages])]
    if texts is None:
        cut = tokenizer_of(model).batch_decode([ids.tolist() for ids in ordinary], skip_special_tokens=True)
        texts = [each for passage in cut for each in SENTENCE_END.split(passage.strip()) if each]

    ranked, rows = _ranked_texts(
        model, subject if own_format else subject._replace(judge=None), texts, prompt
    )
    attention, attention_tokens = None, list[str]()
    if subject.head is not None and (rows := rows if example is None else text_rows(model, example, prompt)):
        attention, attention_tokens = _attention(model, subject.head, rows[0].ids)
    changes, kl = _token_changes(model, subject.change, ordinary, int(seed))
    tokens = _extremes(model, subject.sign * changes, top)
    record = provenance(model, passages=len(ordinary), seed=int(seed), **prompt.record())
    return Explanation(subject.name, tokens, kl[0], kl[1], ranked, attention, attention_tokens, record)


def _subject(model: Model, thing: Any, layer: int | None) -> Subject:
    layers = model.cfg.n_layers
    if not isinstance(thing, Intervention) and hasattr(thing, "direction"):
        thing = thing.direction() if callable(thing.direction) else thing.direction
    if isinstance(thing, Tensor | np.ndarray) and thing.ndim in (1, 3):
        thing = Direction(torch.as_tensor(thing)) if thing.ndim == 1 else HeadShift(torch.as_tensor(thing))
    if isinstance(thing, Direction | Cone):
        name = "The direction" if isinstance(thing, Direction) else "The cone's centre"
        where: dict[str, Any] = {"judge": thing.judge, "position": getattr(thing, "position", -1)}
        if layer is None and thing.layer is None:
            return Subject(name, thing.ablation(), -1, axes=_axes(thing.ablation(), layers), **where)
        added = replace(
            thing, layer=checked_layer(thing.layer if layer is None else layer, layers)
        ).addition()
        return Subject(f"{name} at layer {added.layer}", added, axes=_axes(added, layers), **where)
    if layer is not None:
        raise ValueError("layer= places a direction or a cone; leave it out for anything else.")
    if isinstance(thing, Intervention):
        return Subject(f"The {type(thing).__name__}", thing, axes=_axes(thing, layers))
    if isinstance(thing, tuple | list) and len(thing) == 2 and all(isinstance(n, Integral) for n in thing):
        [head] = checked_heads([thing], layers, model.cfg.n_heads)
        return Subject(f"Layer {head[0]}, head {head[1]}", HeadAblation([head]), -1, head)
    raise ValueError(
        f"A {type(thing).__name__} cannot be explained; give a direction, a cone, an intervention, "
        "a detector or a (layer, head) pair."
    )


def _axes(intervention: Intervention, layers: int) -> list[tuple[str, int, Tensor]]:
    """The vectors that it adds or removes. An ablation acts everywhere, and is read in the middle layer."""
    axes = []
    for part in intervention.parts:
        if isinstance(part, HeadShift):
            axes += [("heads", layer, own) for layer, own in enumerate(part.vector) if own.any()]
        elif isinstance(part, Addition | Ablation) and part.vector.any():
            axes.append(("resid", getattr(part, "enters", layers // 2), part.vector))
    return axes


def _token_changes(
    model: Model, intervention: Intervention, passages: list[np.ndarray], seed: int
) -> tuple[Float[Tensor, "2 vocab"], list[float]]:
    """For the intervention and then its random twin: each token's mean change, and the mean KL."""
    generator = torch.Generator().manual_seed(seed)
    scramble = cache(lambda width: torch.randn(width, width, generator=generator))
    changes, kl = [], []
    for ids in passages:
        runs = [[], *_with_random_twin(intervention.hooks_at(None), scramble)]
        scores = torch.stack([_run(model, ids, hooks) for hooks in runs])
        floored = (check_finite(scores).exp() + UNLIKELY).log()
        changes.append((floored[1:] - floored[0]).sum(dim=1).cpu())
        kl.append((scores[0].exp() * (scores[0] - scores[1:])).sum(dim=(1, 2)).cpu())
    count = sum(map(len, passages))
    return torch.stack(changes).sum(dim=0) / count, (torch.stack(kl).sum(dim=0) / count).clamp(min=0).tolist()


def _with_random_twin(hooks: Hooks, scramble: Callable[[int], Tensor]) -> tuple[Hooks, Hooks]:
    """Hooks that note each change they make, and hooks for a later pass that make one as long, elsewhere."""
    noted: dict[int, deque[Tensor]] = defaultdict(deque)

    def note(activation: Tensor, hook: Any, *, number: int) -> Tensor:
        edited = activation.clone()
        returned = hooks[number][1](edited, hook=hook)
        edited = edited if returned is None else returned
        noted[number].append((edited.float() - activation.float()).nan_to_num(neginf=BANNED))
        return edited

    def turn(activation: Tensor, hook: Any, *, number: int) -> Tensor:
        change = noted[number].popleft()
        direction = F.normalize(change @ scramble(change.shape[-1]).to(change), dim=-1)
        return activation + (direction * change.norm(dim=-1, keepdim=True)).to(activation)

    real, twin = ([(at, partial(own, number=n)) for n, (at, _) in enumerate(hooks)] for own in (note, turn))
    return real, twin  # type: ignore[return-value]


def _run(model: Model, ids: np.ndarray, hooks: Hooks) -> Float[Tensor, "token vocab"]:
    """Log-probabilities along one whole text with no padding, which any hook can follow."""
    tokens = torch.from_numpy(ids).long()[None].to(device_of(model))
    scores = with_hooks(model, hooks, lambda: model(tokens))[0]
    return scores.float().log_softmax(dim=-1).clamp(min=BANNED)


def _extremes(model: Model, changes: Float[Tensor, "2 vocab"], top: int) -> pd.DataFrame:
    tokenizer, rows = tokenizer_of(model), []
    for source, own in zip(["subject", "random"], changes[:, : len(tokenizer)], strict=True):
        order = own.argsort(descending=True, stable=True)
        chosen = [*order[own[order] > 0][:top].tolist(), *order[own[order] < 0][-top:].tolist()]
        rows += [(source, tokenizer.decode([token]), own[token].item()) for token in chosen]
    return pd.DataFrame(rows, columns=["source", "token", "change"])


def _ranked_texts(
    model: Model, subject: Subject, texts: Any, prompt: Prompt
) -> tuple[pd.DataFrame, list[Row]]:
    """The texts by their projection, highest first, and their rows in that order."""
    if isinstance(texts, Questions | Statements):
        frame = texts.frame
        words = (
            frame["statement"] if isinstance(texts, Statements) else frame["question"] + " " + frame["answer"]
        )
        table = pd.DataFrame({"text": words.tolist(), "label": frame["label"].tolist()})
    else:
        texts = listed(texts)
        table = pd.DataFrame(
            {"text": [each if isinstance(each, str) else each[-1]["content"] for each in texts]}
        )
    if table.empty or not (subject.axes or subject.head):
        return table.iloc[:0].assign(projection=0.0), []
    if subject.judge is not None and (
        isinstance(texts, Statements) or all(isinstance(t, str) for t in texts)
    ):
        rows, position = statement_rows(model, subject.judge, table["text"]), subject.position
    else:
        rows, position = text_rows(model, texts, prompt), -1
    rows = [replace(row, read=range(len(row.ids))[position:][:1]) for row in rows]

    if subject.head is not None:
        layer, head = subject.head
        z = torch.stack(capture(model, rows, "heads", [layer], lambda z: z[0, 0, head].clone())).double()
        projection = (z - z.mean(dim=0)) @ _main_axis(z, table.get("label"))
    else:
        projection = _along(model, rows, subject.axes)
    table = table.assign(projection=projection.tolist()).sort_values(
        "projection", ascending=False, kind="stable"
    )
    return table.reset_index(drop=True), [rows[row] for row in table.index]


def _along(model: Model, rows: list[Row], axes: Sequence[tuple[str, int, Tensor]]) -> Float[Tensor, " row"]:
    """The projection on all the parts as one unit vector."""
    total, squares = torch.zeros(len(rows), dtype=torch.float64), 0.0
    for site in dict.fromkeys(site for site, _, _ in axes):
        layers = [layer for own, layer, _ in axes if own == site]
        vector = torch.cat([part.cpu().double().flatten() for own, _, part in axes if own == site])
        total += torch.stack(capture(model, rows, site, layers, partial(_dot, vector)))
        squares += float(vector @ vector)
    return total / squares**0.5


def _dot(vector: Tensor, values: Tensor) -> Tensor:
    return values.double().flatten() @ vector


def _main_axis(z: Float[Tensor, "text d_head"], labels: pd.Series | None) -> Float[Tensor, " d_head"]:
    if labels is not None and labels.nunique() == 2:
        true = torch.tensor((labels == 1).tolist())
        return F.normalize(z[true].mean(dim=0) - z[~true].mean(dim=0), dim=0)
    component = torch.linalg.svd(z - z.mean(dim=0), full_matrices=False).Vh[0]
    return component * component[component.abs().argmax()].sign()  # its sign is arbitrary, so fix one


def _attention(
    model: Model, head: tuple[int, int], ids: np.ndarray
) -> tuple[Float[Tensor, "query key"], list[str]]:
    seen = []
    _run(
        model,
        ids,
        [(f"blocks.{head[0]}.attn.hook_pattern", lambda pattern, hook: seen.append(pattern[0, head[1]]))],
    )
    if not seen:
        raise ValueError("This model's attention does not show its pattern; load it with eager attention.")
    # The first token stays, since many heads rest there.
    kept = sorted({0, *range(len(ids))[1 - ATTENTION_TOKENS :]})
    return seen[0].float().cpu()[kept][:, kept], [tokenizer_of(model).decode([ids[at]]) for at in kept]
