"""Which heads matter, as opposed to which can be decoded.

The gradient of the answers' margin with respect to a constant added to every head gives, in one backward
pass, the first-order effect of shifting each head alone.
"""

from numbers import Real
from typing import Unpack

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from workbench.checks import checked_heads
from workbench.data import Prompt, Questions, Shorthand
from workbench.evaluate.choices import answer_rows, score_many
from workbench.hooks import HeadShift
from workbench.model.classes import Model, frozen
from workbench.model.identity import provenance
from workbench.model.rows import common_length
from workbench.passes.capture import check_activations
from workbench.passes.run import Opening, logprobs
from workbench.probes import Activations, CausalMap
from workbench.probes.directions import Heads, refitted
from workbench.progress import Stage
from workbench.storage.memory import remembered

QUESTIONS_AT_ONCE = 6


@remembered
def causal_map(
    model: Model,
    activations: Activations,
    questions: Questions,
    *,
    rho: int = 1,
    start: str = "last",
    prompt: Prompt | None = None,
    **shorthand: Unpack[Shorthand],
) -> CausalMap:
    """For each head, the change in the margin on `questions` from a shift of one sigma along its theta.

    Args:
        model: a TransformerLens model.
        activations: the heads' activations, which give the directions.
        questions: other questions than those, on which the margin is measured.
        rho: how many last tokens give each direction.
        start: the first position that is shifted: "all", "c-2", "last" or "c+2".
        prompt: the format of the questions.
        **shorthand: `primer=`, `chat=` or `system=`, which set those fields of `prompt`.
    """
    check_activations(model, activations)
    activations.check_tokens(rho)
    prompt = Prompt.of(prompt, **shorthand)
    rows, frame = answer_rows(model, questions, prompt), questions.frame
    opening = Opening(rows[0].ids[: max(1, min(common_length(rows[0].ids, row.ids) for row in rows))])
    batches = frame.groupby(pd.factorize(frame["id"])[0] // QUESTIONS_AT_ONCE)
    with frozen(model):
        offsets, gradient = torch.zeros(activations.shape, requires_grad=True), torch.zeros(activations.shape)
        for _, batch in Stage("Mapping effects", batches):
            batch = batch[batch["best"] | (batch["label"] == 0)]
            shift = HeadShift(offsets, start=start)
            scores = logprobs(model, [rows[row] for row in batch.index], [shift], opening=opening)[0]
            margin = _total_margin(scores, batch.reset_index(drop=True)) / len(questions)
            gradient += torch.autograd.grad(margin, offsets)[0]
    effect = (gradient * _every_heads_shift(activations, rho)).sum(dim=-1)
    return CausalMap(effect, provenance(model, questions, rho=rho, start=start, **prompt.record()))


def single_head_effects(
    model: Model,
    activations: Activations,
    questions: Questions,
    heads: Heads,
    *,
    rho: int = 1,
    alpha: float = 1.0,
    start: str = "last",
    prompt: Prompt | None = None,
    **shorthand: Unpack[Shorthand],
) -> list[float]:
    """What `causal_map` estimates, in nats per sigma, measured by really shifting each head.

    Args:
        model: a TransformerLens model.
        activations: the heads' activations, which give the directions.
        questions: other questions than those, on which the margin is measured.
        heads: the (layer, head) pairs to shift, one at a time.
        rho: how many last tokens give each direction.
        alpha: the size of each shift, in standard deviations.
        start: the first position that is shifted: "all", "c-2", "last" or "c+2".
        prompt: the format of the questions.
        **shorthand: `primer=`, `chat=` or `system=`, which set those fields of `prompt`.
    """
    check_activations(model, activations)
    if not isinstance(alpha, Real) or not 1e-6 <= abs(alpha) <= 1e6:
        raise ValueError(f"alpha={alpha!r} is not allowed; give a size from 1e-6 to 1e6, of either sign.")
    heads = [checked_heads([head], *activations.shape[:2])[0] for head in heads]
    shifts = [(refitted(activations, [head], rho) * alpha).starting(start) for head in heads]
    base, *shifted = score_many(model, questions, [None, *shifts], prompt=prompt, **shorthand)
    return [(scores.margin - base.margin) / alpha for scores in shifted]


def _total_margin(scores: Float[Tensor, " answer"], answers: pd.DataFrame) -> Tensor:
    margins = [
        scores[own.index[own["best"]].tolist()].sum() - scores[own.index[~own["best"]].tolist()].max()
        for _, own in answers.groupby("id")
    ]
    return torch.stack(margins).sum()


def _every_heads_shift(activations: Activations, rho: int) -> Float[Tensor, "layer head d_head"]:
    layers, heads, _ = activations.shape
    return refitted(activations, [divmod(index, heads) for index in range(layers * heads)], rho).vector
