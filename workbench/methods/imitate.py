"""Train an addition to each upper block's input, with the model frozen, so that it writes like some examples.

    L = sum_t w_t (-log p_t) / sum_t w_t                                   over the examples' tokens
      + mean of sum_t [a_t KL_t + b_t (-log p_t) + c_t (-log(1 - p_t))]    over the rollouts

p_t is the steered model's probability of token t, and KL_t its divergence from the unchanged model there. A
rollout is the steered model's own reply to another prompt. The last term is the unlikelihood of Welleck et
al. (arXiv:1908.04319). docs/imitate.md gives the reason for each weight.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Unpack

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from numpy.typing import NDArray
from torch import Tensor

from workbench.checks import check_count, check_seed, check_strengths, checked_layers
from workbench.data import Prompt, Shorthand
from workbench.data.replies import read_replies
from workbench.evaluate.drift import Text, drift, passages
from workbench.evaluate.generations import fingerprint
from workbench.evaluate.kl import token_costs
from workbench.evaluate.strength import TOLERANCE, at_kl, check_kl
from workbench.evaluate.style import StyleTokens
from workbench.hooks import Addition, Combined
from workbench.methods.elicit import reply_prompt
from workbench.methods.imitate_rollouts import Additions, Rollouts, check_differ, reply_ids
from workbench.model.classes import Model, check_model, frozen
from workbench.model.examples import reply_rows
from workbench.model.identity import provenance
from workbench.model.rows import Row
from workbench.passes.capture import capture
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


def train(
    model: Model,
    examples: Sequence[Weighted],
    writer: Rollouts,
    layers: Sequence[int],
    steps: int,
    random: np.random.Generator,
) -> dict[int, Additions]:
    """Adam on L, at a falling rate. Gives the early checkpoint and the last, by their steps."""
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
            for row, ended, original in writer.sample(trained * ROLLOUT_STRENGTH):
                rollouts.append(Weighted(row, rollout_weights(reply_ids(row), ended, writer.style), original))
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
    writer = Rollouts(model, table, held, [rows[number] for number in kept], prompt)

    def weighted(numbers: NDArray[np.int64]) -> list[Weighted]:
        weights = example_weights([writer.style.excesses(reply_ids(rows[number])) for number in numbers])
        return [Weighted(rows[number], w) for number, w in zip(numbers, weights, strict=True)]

    with frozen(model):
        checkpoints = train(model, weighted(kept), writer, allowed, steps, random)
    if layers is None:  # the lowest eighth of them go, if the held-back loss is then no higher
        fewer = {step: each.without_lowest(len(allowed) // 8) for step, each in checkpoints.items()}
        with torch.no_grad():
            checkpoints = min(fewer, checkpoints, key=lambda each: loss(model, each[steps], weighted(held)))
    stop, strength = writer.choose(checkpoints, strengths)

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
        raise ValueError(
            f"There are too few examples ({len(table)}); give at least {FEWEST_EXAMPLES}, and better 16."
        )
    return table
