"""Which heads matter, as opposed to which can be decoded.

The gradient of the answers' margin with respect to a constant added to every head gives, in one backward
pass, the first-order effect of shifting each head alone.
"""

from numbers import Real
from typing import Unpack

import torch

from workbench.checks import checked_heads
from workbench.data import Prompt, Questions, Shorthand
from workbench.evaluate.choices import answer_rows, score_many
from workbench.hooks import HeadShift
from workbench.methods.heads import Heads, every_head
from workbench.methods.iti import unit_shift
from workbench.model.classes import Model, frozen
from workbench.model.identity import provenance
from workbench.passes.capture import check_activations
from workbench.passes.rescoring import AnswerScorer
from workbench.probes import Activations, CausalMap
from workbench.progress import Stage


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
    scorer = AnswerScorer(model, answer_rows(model, questions, prompt))
    rivals = questions.frame.query("best or label == 0").groupby("id", sort=False)
    best_first = [own.sort_values("best", ascending=False).index.tolist() for _, own in rivals]
    with frozen(model):
        shift = HeadShift(torch.zeros(activations.shape, requires_grad=True), start=start)
        gradient = torch.zeros(activations.shape)
        for batch in Stage("Mapping effects", scorer.batches(best_first, start)):
            margins = torch.stack([scores[0] - scores[1:].max() for scores in scorer(batch, shift)])
            gradient += torch.autograd.grad(margins.sum() / len(questions), shift.vector)[0]
    effect = (gradient * unit_shift(activations, every_head(activations), rho).vector).sum(dim=-1)
    record = provenance(model, questions, rho=rho, start=start, **prompt.record())
    return CausalMap(effect, record, prompt=prompt)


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
    shifts = [(unit_shift(activations, [head], rho) * alpha).starting(start) for head in heads]
    base, *shifted = score_many(model, questions, [None, *shifts], prompt=prompt, **shorthand)
    return [(scores.margin - base.margin) / alpha for scores in shifted]
