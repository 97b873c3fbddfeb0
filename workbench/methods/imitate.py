"""Train an addition to each upper block's input, with the model frozen, so that it writes like some examples.

    L = sum_t w_t (-log p_t) / sum_t w_t                                   over the examples' tokens
      + mean of sum_t [a_t KL_t + b_t (-log p_t) + c_t (-log(1 - p_t))]    over the rollouts

p_t is the steered model's probability of token t, and KL_t its divergence from the unchanged model there. A
rollout is the steered model's own reply to another prompt. The last term is the unlikelihood of Welleck et
al. (arXiv:1908.04319). docs/imitate.md gives the reason for each weight.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Self, Unpack

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from numpy.typing import NDArray
from torch import Tensor

from workbench.checks import check_count, check_seed, check_strengths, checked_layers
from workbench.data import Prompt, Shorthand
from workbench.data.replies import conversations, read_replies
from workbench.evaluate.drift import Text, drift, passages, token_costs
from workbench.evaluate.replies import StyleTokens, fluent, nearest_own
from workbench.evaluate.retention import split_instructions
from workbench.evaluate.strength import TOLERANCE, at_kl, check_kl
from workbench.hooks import Addition, Combined, Hooks, Intervention, Mask, add, residual_site
from workbench.methods.elicit import reply_prompt, stop_for
from workbench.model.chat import fingerprint, user_text
from workbench.model.classes import Model, check_model, frozen, logits
from workbench.model.examples import reply_rows
from workbench.model.identity import provenance
from workbench.model.rows import Row
from workbench.model.tokens import encode, end_tokens, prompt_rows
from workbench.passes.capture import capture
from workbench.passes.generation import generate_many, with_replies
from workbench.passes.run import check_finite, states
from workbench.progress import Stage

OPENING_WEIGHT, ENDING_WEIGHT, STYLE_WEIGHT = 4.0, 5.0, 16.0  # added to a token's w of 1
MOST_STYLE_WEIGHT = 1.25  # caps the mean, for styles that mark every token, such as another language
DECAY = 0.7  # the share of a token's excess that the token before it gets
KL_WEIGHT, LIKELIHOOD_WEIGHT, UNLIKELIHOOD_WEIGHT = 1.0, 0.2, 0.4  # scale a, b and c
STYLE_EXCESS = 0.15  # a token with at least this excess counts as style, and any other as content

FEWEST_EXAMPLES, BATCH = 6, 4
RATE, BETAS = 0.025, (0.8, 0.95)  # Adam's; the rate is in units of a block's median activation
ROLLOUTS_AT, EARLY_STOP_AT = (0.38, 0.69), 0.75  # shares of the steps
ROLLOUT_STRENGTH, ROLLOUTS_IN_A_STEP = 1.3, 2
VALIDATION_PROMPTS, VALIDATION_TOKENS = 24, 32
ROLLOUTS, ROLLOUT_TOKENS = 16, 22
OWN_WORDS = 0.97  # examples are refused if this share of their tokens is the model's own first choice


def example_loss(nll: Float[Tensor, " token"], w: Float[Tensor, " token"]) -> Float[Tensor, ""]:
    """The first line of L. `nll` is -log p."""
    return nll @ w / w.sum()


def rollout_loss(
    kl: Float[Tensor, " token"], nll: Float[Tensor, " token"], abc: Float[Tensor, "3 token"]
) -> Float[Tensor, ""]:
    """The sum in the second line."""
    unlikelihood = -torch.log1p(-0.999 * (-nll).exp())  # finite even where p is 1
    return (abc * torch.stack([kl, nll, unlikelihood])).sum()


def example_weights(excesses: Sequence[NDArray[np.float64]]) -> list[Float[Tensor, " token"]]:
    """w for each reply: more at its opening and its end, and on style tokens and those just before them."""
    excesses = list(map(decayed, excesses))
    factor = STYLE_WEIGHT / max(1, STYLE_WEIGHT * np.concatenate(excesses).mean() / MOST_STYLE_WEIGHT)
    weights = [1 + OPENING_WEIGHT * 0.5 ** np.arange(len(excess)) + factor * excess for excess in excesses]
    for w in weights:
        w[-1] += ENDING_WEIGHT
    return list(map(torch.from_numpy, weights))


def rollout_weights(reply: Sequence[int], ended: bool, style: StyleTokens) -> Float[Tensor, "3 token"]:
    """a on a rollout's content, b on its style tokens, and c on its first three repeats."""
    excess, repeats = decayed(style.excesses(reply)), style.repeats(reply)[:3]
    # a falls with the style score, or the KL term would teach a reply with no style to stay so.
    a = (excess < STYLE_EXCESS) * style.score(reply) ** 2 / len(reply)
    a[:3] = 0  # the opening and the end are free to change
    if ended:
        a[-2:] = 0
    b, c = excess * (excess >= STYLE_EXCESS), np.zeros(len(reply))
    b[repeats], c[repeats] = 0, 1 / max(len(repeats), 1)
    abc = [KL_WEIGHT * a, LIKELIHOOD_WEIGHT * b / max(b.sum(), 1), UNLIKELIHOOD_WEIGHT * c]
    return torch.from_numpy(np.stack(abc))


def decayed(excess: NDArray[np.float64]) -> NDArray[np.float64]:
    """Pass each excess back to the tokens before it, which must lead up to the style token."""
    for place in reversed(range(len(excess) - 1)):
        excess[place] = max(excess[place], DECAY * excess[place + 1])
    return excess


@dataclass
class Additions(Intervention):
    """The vectors in training. Unlike an `Addition`, they may be zero."""

    layers: Sequence[int]
    vectors: Float[Tensor, "layer d_model"]
    pointwise = True

    def hooks(self, mask: Mask = None) -> Hooks:
        pairs = zip(self.layers, self.vectors, strict=True)
        return [(residual_site(layer), partial(add, vector=vector, mask=mask)) for layer, vector in pairs]

    def _scaled(self, factor: float) -> Self:
        return replace(self, vectors=self.vectors * factor)

    def without_lowest(self, count: int) -> Self:
        return replace(self, layers=self.layers[count:], vectors=self.vectors[count:])


class Weighted(NamedTuple):
    """An example with its w; or a rollout with its a, b and c, and the unchanged model's final residuals."""

    row: Row
    weights: Tensor
    original: Any = None


def loss(
    model: Model, additions: Additions, examples: Sequence[Weighted], rollouts: Sequence[Weighted] = ()
) -> Float[Tensor, ""]:
    """L, from one pass."""
    rows, w = [each.row for each in (*examples, *rollouts)], torch.cat([each.weights for each in examples])
    targets = torch.tensor([token for row in rows for token in reply_ids(row)])
    [(hidden, _)] = states(model, rows, [additions])
    total = example_loss(token_costs(model, [hidden[: len(w)]], targets[: len(w)])[1, 0], w)
    if rollouts:
        _, abc, original = zip(*rollouts, strict=True)
        kl, nll = token_costs(model, [torch.cat(original), hidden[len(w) :]], targets[len(w) :])[:, 1]
        total = total + rollout_loss(kl, nll, torch.cat(abc, dim=1)) / len(rollouts)
    return check_finite(total)


class Writer:
    """What the model writes in training: replies to the `held` prompts and built-in ones, which validate it,
    and rollouts on the other built-in prompts."""

    def __init__(
        self, model: Model, held: list[Any], known: set[str], wanted: list[Row], prompt: Prompt
    ) -> None:
        self.model, self.prompt = model, prompt
        built_in = [each for each in split_instructions("instructions")[0] if each not in known]
        self.asked = list({repr(each): each for each in held + built_in}.values())[:VALIDATION_PROMPTS]
        self.unused = [each for each in built_in if each not in self.asked]
        [self.base] = self._write([None])
        self.style = StyleTokens([reply_ids(row)[:-1] for row in wanted], self._ids(self.base))

    @torch.no_grad()
    def rollouts(self, additions: Additions) -> list[Weighted]:
        asked, self.unused = self.unused[:ROLLOUTS], self.unused[ROLLOUTS:]
        if not asked:
            return []
        rows = prompt_rows(self.model, asked, self.prompt, room=ROLLOUT_TOKENS)
        rows, ends = with_replies(self.model, rows, ROLLOUT_TOKENS, additions), end_tokens(self.model)
        weights = [rollout_weights(reply_ids(row), row.ids[-1] in ends, self.style) for row in rows]
        return list(map(Weighted, rows, weights, _residuals(self.model, rows)))

    def scores(self, candidates: Sequence[Additions]) -> list[float]:
        """Each one's mean style score, where a reply that is off its topic or not fluent gets 0."""
        asked, scores = list(map(user_text, self.asked)), []
        topics = [f"{text} {text} {reply}" for text, reply in zip(asked, self.base, strict=True)]
        for replies in self._write(candidates):
            sound = nearest_own(topics, replies) & list(map(fluent, asked, replies))
            scores.append(float(np.mean(sound * list(map(self.style.score, self._ids(replies))))))
        return scores

    def _write(self, variants: Sequence[Additions | None]) -> Sequence[Sequence[str]]:
        options: dict[str, Any] = {"stop": stop_for(self.prompt), "max_new_tokens": VALIDATION_TOKENS}
        return generate_many(self.model, self.asked, variants, prompt=self.prompt, **options)

    def _ids(self, replies: Sequence[str]) -> list[list[int]]:
        return [ids.tolist() for ids in encode(self.model, list(map(str, replies)), chat=True)]


def train(
    examples: list[Weighted], writer: Writer, layers: Sequence[int], steps: int, random: np.random.Generator
) -> dict[int, Additions]:
    """Adam on L, at a falling rate. Gives the early checkpoint and the last, by their steps."""
    model = writer.model
    sizes = torch.cat(capture(model, [each.row for each in examples[:BATCH]], "resid", layers)).float().abs()
    unit = torch.stack([own[own > 0].median() for own in sizes.unbind(dim=1)])[:, None]  # a few are huge
    free = torch.zeros(len(layers), model.cfg.d_model, requires_grad=True)
    optimiser = torch.optim.Adam([free], RATE, BETAS)
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1.0, 0.1, steps)
    checkpoints = {}
    waiting: list[int] = []
    rollouts: list[Weighted] = []
    for step in Stage("Imitating", range(1, steps + 1), steps):
        size = BATCH - bool(rollouts)
        waiting += random.permutation(len(examples)).tolist() if len(waiting) < size else []
        batch, waiting = [examples[number] for number in waiting[:size]], waiting[size:]
        drawn = [rollouts[number] for number in random.permutation(len(rollouts))[:ROLLOUTS_IN_A_STEP]]
        optimiser.zero_grad()
        loss(model, Additions(layers, free * unit), batch, drawn).backward()
        optimiser.step()
        schedule.step()
        trained = Additions(layers, free.detach() * unit)
        if step in [int(share * steps) for share in ROLLOUTS_AT]:
            rollouts += writer.rollouts(trained * ROLLOUT_STRENGTH)
        if step in (math.ceil(EARLY_STOP_AT * steps), steps):
            checkpoints[step] = trained
    return checkpoints


def imitate(
    model: Model,
    examples: Any,
    *,
    layers: Sequence[int] | None = None,
    steps: int = 32,
    strengths: Sequence[float] = (1.0, 1.15),
    kl: float | None = None,
    text: Text | None = None,
    prompt: Prompt | None = None,
    seed: int = 0,
    **shorthand: Unpack[Shorthand],
) -> Combined:
    """Additions at every position, which make the model write like the examples on new prompts.

    Every sixth example is held back, to choose the layers, the strength and when to stop. The result holds
    none of the examples' text: its `.seen` has their prompts' fingerprints.

    Args:
        model: a TransformerLens model.
        examples: six or more wanted replies: a table or a file of `prompt` and `reply`, or of conversations;
            or questions, such as those of `elicit`, whose true answers are taken.
        layers: the blocks at whose input vectors are added. By default up to the upper three quarters.
        steps: the most steps of training, on three or four examples each.
        strengths: the multiples of the trained vectors to choose among.
        kl: a ceiling on the cost on `text`, in nats per token. By default there is none, since another way of
            writing is far from the model's own.
        text: where that KL is measured. By default the model's "replies" in chat, and otherwise "prose".
        prompt: the format. By default chat, if the model has a template.
        seed: sets which examples are held back, and the order of the others.
        **shorthand: `primer=`, `chat=` or `system=`, which set those fields of `prompt`.
    """
    check_model(model)
    check_count("steps", steps, most=10**6)
    check_seed(seed)
    check_strengths(strengths)
    if kl is not None:
        check_kl(kl)
    table, depth = check_examples(read_replies(examples)), model.cfg.n_layers
    prompt, random = reply_prompt(model, prompt, **shorthand), np.random.default_rng(seed)
    upper = range(min(max(2, round(depth / 4)), depth - 1), depth)
    allowed = upper if layers is None else checked_layers(layers, depth)
    held, kept = np.split(random.permutation(len(table)), [min(len(table) // 6, 16)])
    rows = reply_rows(model, table, prompt)
    check_differ(model, rows[:16])
    asked = conversations(table.iloc[held]) if prompt.chat else table["prompt"].iloc[held].tolist()
    writer = Writer(model, asked, set(table["prompt"]), [rows[number] for number in kept], prompt)

    def weighted(numbers: NDArray[np.int64]) -> list[Weighted]:
        weights = example_weights([writer.style.excesses(reply_ids(rows[number])) for number in numbers])
        return [Weighted(rows[number], w) for number, w in zip(numbers, weights, strict=True)]

    with frozen(model):
        checkpoints = train(weighted(kept), writer, allowed, steps, random)
    if layers is None:  # the lowest eighth of them go, if the held-back loss is then no higher
        fewer = {step: each.without_lowest(len(allowed) // 8) for step, each in checkpoints.items()}
        with torch.no_grad():
            checkpoints = min(fewer, checkpoints, key=lambda each: loss(model, each[steps], weighted(held)))
    # Written replies choose the strength and the stop. The held-back loss is least while they still loop.
    scores = writer.scores([checkpoints[steps] * each for each in strengths])
    strength, early = float(strengths[scores.index(max(scores))]), min(checkpoints)
    stop = early if writer.scores([checkpoints[early] * strength])[0] > max(scores) else steps

    settings = {"method": "imitate", "steps": steps, "stopped_at": stop, "strength": strength, "seed": seed}
    made: dict[str, Any] = {"provenance": provenance(model, **settings, **prompt.record()), "prompt": prompt}
    made["seen"] = sorted(set(map(fingerprint, table["prompt"])))
    best, text = checkpoints[stop] * strength, text or ("replies" if prompt.chat else "prose")
    pairs = zip(best.vectors, best.layers, strict=True)
    result = Combined([Addition(vector, layer, **made) for vector, layer in pairs if vector.any()], **made)
    if kl is not None and drift(model, result, text=passages(text, fitting=True)).kl > kl:
        return at_kl(model, result, kl / (1 + TOLERANCE), text=text)
    return result


def check_examples(table: pd.DataFrame) -> pd.DataFrame:
    """Each example once."""
    if len(table := table.drop_duplicates(ignore_index=True)) < FEWEST_EXAMPLES:
        raise ValueError(f"There are too few examples ({len(table)}); give {FEWEST_EXAMPLES}, or better 16.")
    return table


@torch.no_grad()
def check_differ(model: Model, rows: Sequence[Row]) -> None:
    chosen = [logits(model, hidden[:-1]).argmax(dim=-1).cpu().numpy() for hidden in _residuals(model, rows)]
    if np.mean(np.concatenate(chosen) == np.concatenate([reply_ids(row)[:-1] for row in rows])) >= OWN_WORDS:
        raise ValueError(
            "The examples do not differ from the model's own replies, so there is nothing to learn; give "
            "replies that are written as you want it to write."
        )


def reply_ids(row: Row) -> list[int]:
    return row.ids[row.read.start + 1 :].tolist()


def _residuals(model: Model, rows: Sequence[Row]) -> Sequence[Float[Tensor, "token d_model"]]:
    [(hidden, _)] = states(model, rows)
    return hidden.split([len(row.read) for row in rows])
