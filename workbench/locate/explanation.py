"""What a direction, an intervention or a head does and responds to, in tokens and texts.

The tokens come from real passes over ordinary text. The bare unembedding of a vector leaves out every layer
after it, and for vectors from the middle of a model it gives noise.
"""

import re
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from numbers import Integral
from typing import Any, NamedTuple, Unpack

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from workbench.checks import check_count, check_seed, checked_heads, checked_layer
from workbench.data import Prompt, Questions, Shorthand, Statements, read_text
from workbench.data.judge import Judge
from workbench.evaluate.drift import Text
from workbench.evaluate.judging import statement_rows
from workbench.geometry import Cone, Direction
from workbench.hooks import Ablation, Addition, HeadAblation, HeadShift, Hooks, Intervention, as_intervention
from workbench.locate.attention import Head, patterns_of
from workbench.locate.explanation_result import Explanation
from workbench.locate.prompt_pairs import as_list
from workbench.model.classes import Model, check_model, context_length, forward
from workbench.model.examples import text_rows
from workbench.model.identity import provenance
from workbench.model.rows import Row
from workbench.model.tokens import Messages, encode, listed, prompt_rows, tokenizer_of
from workbench.passes.capture import capture
from workbench.passes.run import check_finite, check_variants

Texts = Questions | Statements | str | Messages | Sequence[str | Messages]

PASSAGE_TOKENS = 64
UNLIKELY = 1e-8  # added to each probability, or fragments that the model would never write lead the lists
UNLIKELY_AT_ONE = 0.01  # the same at one position, where rare tokens' swings do not average out
LEAST_CHANGE = 0.02  # nats; a token that moves less, or only as all the others do, is not listed
BANNED = -100.0  # stands for the minus infinity with which a hook may ban a token
SENTENCE_END = re.compile(r"(?<=[.!?])\s+")


class Subject(NamedTuple):
    name: str
    change: Intervention
    sign: int = 1
    """-1 where the change takes the subject away, so that what it loses is what the subject gave."""
    head: Head | None = None
    concept: Any = None
    """The direction or cone, whose judge and position say where a text is read."""


@torch.no_grad()
def explain(
    model: Model,
    thing: Any,
    texts: Texts | None = None,
    *,
    text: Text = "prose",
    passages: int = 8,
    position: int | None = None,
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
        position: act and read only at this token of each passage, counted from the end, so -1 is the last.
            The passages are then whole prompts, in their format: those of `text`, or by default `texts`.
        top: how many promoted tokens are listed at most, and as many suppressed ones.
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
    check_variants(model, [subject.change])
    if example is not None and (subject.head is None or len(listed(example)) != 1):
        raise ValueError("example= is one text to show a head's attention on; give it with a (layer, head).")
    own_format = prompt is None and not shorthand and texts is not None
    prompt = Prompt.of(subject.change.prompt if own_format else prompt, **shorthand)
    judge = subject.concept.judge if own_format and subject.concept else None
    if position is None:
        length = min(PASSAGE_TOKENS, context_length(model))
        ordinary = [ids[:length] for ids in encode(model, read_text(text)[:passages])]
    elif isinstance(text, str) and text == "prose":  # the default, whose last tokens ask for nothing
        ordinary = _prompts(
            model, [] if texts is None else as_list(texts)[:passages], prompt, judge, position
        )
    else:
        ordinary = _prompts(model, read_text(text)[:passages], prompt, None, position)
    if texts is None:
        cut = tokenizer_of(model).batch_decode([ids.tolist() for ids in ordinary], skip_special_tokens=True)
        texts = [each for passage in cut for each in SENTENCE_END.split(passage.strip()) if each]

    ranked, rows = _ranked_texts(model, subject, texts, prompt, judge)
    attention, attention_tokens = None, list[str]()
    if subject.head is not None and (rows := rows if example is None else text_rows(model, example, prompt)):
        [attention], attention_tokens = patterns_of(model, rows[0].ids, [subject.head])
    changes, kl = _token_changes(model, subject.change, ordinary, position, int(seed))
    tokens = _extremes(model, subject.sign * changes, top)
    record = provenance(
        model, passages=len(ordinary), position=position and int(position), seed=int(seed), **prompt.record()
    )
    return Explanation(subject.name, tokens, kl[0], kl[1], ranked, attention, attention_tokens, record)


def _prompts(
    model: Model, texts: list, prompt: Prompt, judge: Judge | None, position: Any
) -> list[np.ndarray]:
    ask = judge.ask if judge and all(isinstance(own, str) for own in texts) else None
    ids = [row.ids for row in prompt_rows(model, texts, prompt, ask=ask)]
    if not (ids and isinstance(position, Integral) and -min(map(len, ids)) <= int(position) < 0):
        raise ValueError(f"position={position!r} counts from the end; give prompts that have it, as texts=.")
    return ids


def _subject(model: Model, thing: Any, layer: int | None) -> Subject:
    if not isinstance(thing, Intervention):
        thing = getattr(thing, "direction", thing)
    if getattr(thing, "ndim", None) == 1:
        thing = Direction(torch.as_tensor(thing))
    if (rank := getattr(thing, "rank", 0) if isinstance(thing, Cone) else 0) > 1:  # a subspace has no centre
        return Subject(f"The subspace of rank {rank}", thing.ablation(), -1)
    if isinstance(thing, Direction | Cone):
        name = "The direction" if rank or isinstance(thing, Direction) else "The cone's centre"
        if (layer := thing.layer if layer is None else layer) is None:
            return Subject(name, as_intervention(thing, "ablation"), -1, concept=thing)
        placed = replace(thing, layer=checked_layer(layer, model.cfg.n_layers))
        return Subject(f"{name} at layer {placed.layer}", as_intervention(placed, "addition"), concept=thing)
    if layer is not None:
        raise ValueError("layer= places a direction or a cone; leave it out for anything else.")
    if isinstance(thing, tuple | list):
        [head] = checked_heads([thing], model.cfg.n_layers, model.cfg.n_heads)
        return Subject(f"Layer {head[0]}, head {head[1]}", HeadAblation([head]), -1, head)
    change = as_intervention(thing)
    return Subject(f"The {type(change).__name__}", change.picked() or change)


def _token_changes(
    model: Model, intervention: Intervention, passages: list[np.ndarray], position: int | None, seed: int
) -> tuple[Float[Tensor, "2 vocab"], list[float]]:
    """For the intervention and then its random twin: each token's mean change, and the mean KL."""
    generator = torch.Generator().manual_seed(seed)
    scramble = cache(lambda width: torch.randn(width, width, generator=generator))
    changes, kl = [], []
    for ids in passages:
        mask = None if position is None else torch.arange(-len(ids), 0)[None] == position
        runs = [[], *_with_random_twin(intervention.hooks_at(mask), scramble)]
        scores = torch.stack([_run(model, ids, hooks) for hooks in runs])
        scores = check_finite(scores if position is None else scores[:, [position]])
        floored = (scores.exp() + (UNLIKELY if position is None else UNLIKELY_AT_ONE)).log()
        changes.append((floored[1:] - floored[0]).sum(dim=1).cpu())
        kl.append((scores[0].exp() * (scores[0] - scores[1:])).sum(dim=2).cpu())
    by_token = torch.cat(kl, dim=1)
    return torch.stack(changes).sum(dim=0) / by_token.shape[1], by_token.mean(dim=1).clamp(min=0).tolist()


def _with_random_twin(hooks: Hooks, scramble: Callable[[int], Tensor]) -> tuple[Hooks, Hooks]:
    """Hooks that note each change they make, and hooks for a later pass that make one as long, elsewhere."""
    noted: deque[Tensor] = deque()

    def note(activation: Tensor, hook: Any, *, function: Callable[..., Any]) -> Tensor:
        edited = activation.clone()
        returned = function(edited, hook=hook)
        edited = edited if returned is None else returned
        noted.append((edited.float() - activation.float()).nan_to_num(neginf=BANNED))
        return edited

    def turn(activation: Tensor, hook: Any) -> Tensor:
        change = noted.popleft()
        direction = F.normalize(change @ scramble(change.shape[-1]).to(change), dim=-1)
        return activation + (direction * change.norm(dim=-1, keepdim=True)).to(activation)

    return [(at, partial(note, function=own)) for at, own in hooks], [(at, turn) for at, _ in hooks]


def _run(model: Model, ids: np.ndarray, hooks: Hooks) -> Float[Tensor, "token vocab"]:
    """Log-probabilities along one whole text with no padding, which any hook can follow."""
    scores = forward(model, torch.from_numpy(ids).long()[None], hooks, to_logits=True)[0]
    return scores.float().log_softmax(dim=-1).clamp(min=BANNED)


def _extremes(model: Model, changes: Float[Tensor, "2 vocab"], top: int) -> pd.DataFrame:
    tokenizer, rows = tokenizer_of(model), []
    for source, own in zip(["subject", "random"], changes[:, : len(tokenizer)], strict=True):
        order = own.argsort(descending=True, stable=True)
        order = order[torch.minimum(own.abs(), (own - own.median()).abs())[order] > LEAST_CHANGE]
        chosen = [*order[own[order] > 0][:top].tolist(), *order[own[order] < 0][-top:].tolist()]
        rows += [(source, tokenizer.decode([token]), own[token].item()) for token in chosen]
    return pd.DataFrame(rows, columns=["source", "token", "change"]).astype({"change": float})


def _ranked_texts(
    model: Model, subject: Subject, texts: Any, prompt: Prompt, judge: Judge | None
) -> tuple[pd.DataFrame, list[Row]]:
    """The texts by their projection, highest first, and their rows in that order."""
    if isinstance(texts, Questions):
        table = texts.frame.assign(text=lambda own: own["question"] + " " + own["answer"])[["text", "label"]]
    elif isinstance(texts, Statements):
        table = texts.frame.rename(columns={"statement": "text"})[["text", "label"]]
    else:
        texts = listed(texts)
        table = pd.DataFrame({"text": [own if isinstance(own, str) else own[-1]["content"] for own in texts]})
    axes = _axes(subject.change, model.cfg.n_layers)
    if table.empty or not (axes or subject.head):
        return table.iloc[:0].assign(projection=0.0), []
    if judge and (isinstance(texts, Statements) or texts == table["text"].tolist()):  # not conversations
        rows, position = statement_rows(model, judge, table["text"]), getattr(subject.concept, "position", -1)
    else:
        rows, position = text_rows(model, texts, prompt), -1
    rows = [replace(row, read=range(len(row.ids))[position:][:1]) for row in rows]

    projection = _in_head(model, rows, subject.head, table) if subject.head else _along(model, rows, axes)
    order = projection.argsort(descending=True, stable=True).tolist()
    table = table.assign(projection=projection.tolist()).iloc[order]
    return table.reset_index(drop=True), [rows[row] for row in order]


def _axes(intervention: Intervention, layers: int) -> list[tuple[str, int, Tensor]]:
    """The site and layer of each vector that it adds or removes. An ablation is read in the middle layer."""
    axes = []
    for part in intervention.parts:
        if isinstance(part, HeadShift):
            axes += [("heads", layer, vector) for layer, vector in enumerate(part.vector)]
        elif isinstance(part, Addition | Ablation) and part.vector.squeeze().ndim == 1:  # a span has no axis
            axes.append(("resid", getattr(part, "enters", layers // 2), part.vector))
    return [(site, layer, vector.cpu().double().flatten()) for site, layer, vector in axes if vector.any()]


def _along(model: Model, rows: list[Row], axes: list[tuple[str, int, Tensor]]) -> Float[Tensor, " row"]:
    """The projection on all the axes as one unit vector."""
    total, squares = torch.zeros(len(rows), dtype=torch.float64), 0.0
    for site in {site for site, _, _ in axes}:
        _, layers, vectors = zip(*(axis for axis in axes if axis[0] == site), strict=True)
        vector = torch.cat(vectors)
        total += torch.stack(capture(model, rows, site, layers, lambda x: x.double().flatten() @ vector))  # noqa: B023
        squares += float(vector @ vector)
    return total / squares**0.5


def _in_head(model: Model, rows: list[Row], head: Head, table: pd.DataFrame) -> Float[Tensor, " row"]:
    """The projection on true minus false, or with no labels on the first principal component."""
    z = torch.stack(capture(model, rows, "heads", [head[0]], lambda z: z[0, 0, head[1]].clone())).double()
    centred = z - z.mean(dim=0)
    if "label" in table and table["label"].nunique() == 2:
        true = torch.tensor((table["label"] == 1).tolist())
        return centred @ F.normalize(z[true].mean(dim=0) - z[~true].mean(dim=0), dim=0)
    component = torch.linalg.svd(centred, full_matrices=False).Vh[0]
    return centred @ component * component[component.abs().argmax()].sign()  # its sign is arbitrary: fix one
