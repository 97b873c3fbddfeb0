"""Solve for the strength at which an intervention costs a given KL."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import torch
from torch import Tensor

from workbench.checks import check_positive
from workbench.evaluate.drift import Text, divergence, passage_rows, passages
from workbench.hooks import Intervention
from workbench.model.classes import Model
from workbench.model.rows import Row
from workbench.passes.run import check_variants

Scalable = TypeVar("Scalable", bound=Intervention)

TOLERANCE = 0.02
MOST_STEPS = 20
ROUGH_TOLERANCE = 0.1
ROUGH_PASSAGES = 2  # a rough search on a few passages leaves only a step or two for all of them
LEAST_KL = 1e-8  # anything smaller is lost in the rounding of float32 logits
MOST_KL = 1e6
FAINT_KL = 1e-3  # a target below this can be out of reach because of rounding, in 16-bit weights


@dataclass
class Search:
    """Secant steps on log KL against log alpha, where the curve is nearly a line of slope 2.

    Args:
        target: the KL to reach, in nats per token.
        alpha: the strength to try next.
        slope: the latest estimate of the curve's slope.
        tried: log alpha and log(KL / target), for each step so far.
    """

    target: float
    alpha: float = 1.0
    slope: float = 2.0
    tried: list[tuple[float, float]] = field(default_factory=list)

    def update(self, kl: float, tolerance: float) -> bool:
        """Take the KL measured at `alpha`. True if it is close enough; otherwise move `alpha`.

        Args:
            kl: in nats per token.
            tolerance: the share of the target by which it may be missed.
        """
        if abs(kl / self.target - 1) <= tolerance:
            return True
        x, y = math.log(self.alpha), math.log(max(kl, 1e-12) / self.target) if math.isfinite(kl) else 10.0
        if self.tried and x != self.tried[-1][0]:
            self.slope = min(max((y - self.tried[-1][1]) / (x - self.tried[-1][0]), 0.1), 6.0)
        self.tried.append((x, y))
        high = min((x for x, y in self.tried if y > 0), default=math.inf)
        low = max((x for x, y in self.tried if y < 0 and x < high), default=-math.inf)
        step = x - min(max(y / self.slope, -2.0), 2.0)
        self.alpha = math.exp(step if low < step < high else (low + high) / 2)
        return False

    def closest(self) -> float:
        """The smallest alpha tried that came about as near to the target as any."""
        nearest = min(abs(y) for _, y in self.tried)
        return math.exp(min(x for x, y in self.tried if abs(y) <= nearest + TOLERANCE))


def check_kl(kl: float) -> None:
    """Refuse a KL that no intervention could be measured to have.

    Args:
        kl: a target or a ceiling, in nats per token.
    """
    check_positive("kl", kl)
    if kl < LEAST_KL:
        raise ValueError(f"kl={kl:g} is too small to tell from rounding; ask for a larger KL, such as 0.01.")
    if kl > MOST_KL:
        raise ValueError(f"kl={kl:g} is beyond what any model can reach; ask for a smaller KL, such as 0.4.")


def at_kl(model: Model, intervention: Scalable, kl: float, *, text: Text = "prose") -> Scalable:
    """The intervention, scaled so that its KL on `text` is `kl`.

    Args:
        model: a TransformerLens model.
        intervention: one that can be scaled with `*`.
        kl: the target, in nats per token. It is met within 2%.
        text: a name, a path or a list of passages. Of a named set, the half that `drift` does not read.
    """
    return many_at_kl(model, [intervention], [kl], text=text)[0]


@torch.no_grad()
def many_at_kl(
    model: Model,
    interventions: Sequence[Scalable],
    targets: Sequence[float],
    *,
    text: Text = "prose",
    or_closest: bool = False,
) -> list[Scalable]:
    """`at_kl` for several interventions, which share the unchanged model's passes.

    Args:
        model: a TransformerLens model.
        interventions: each can be scaled with `*`.
        targets: the KL for each, in nats per token.
        text: as in `at_kl`.
        or_closest: KL levels off, so a target may be out of reach. That is an error, or with this gives the
            nearest strength, whose settings then name no `kl`.
    """
    if len(interventions) != len(targets):
        raise ValueError(f"There are {len(interventions)} interventions; give one target KL for each.")
    for intervention, target in zip(interventions, targets, strict=True):
        check_kl(target)
        _check_scalable(intervention)
    check_variants(model, interventions)
    kept: dict[int, Tensor] = {}
    rows = passage_rows(model, passages(text, fitting=True))
    searches = [Search(target) for target in targets]
    if len(rows) > ROUGH_PASSAGES:
        unmet = _solve(model, rows[:ROUGH_PASSAGES], interventions, searches, ROUGH_TOLERANCE, kept)
        searches = [
            Search(each.target) if number in unmet else Search(each.target, each.alpha, each.slope)
            for number, each in enumerate(searches)
        ]
    unmet = _solve(model, rows, interventions, searches, TOLERANCE, kept)
    if unmet and not or_closest:
        missed = searches[unmet[0]]
        raise out_of_reach(missed.target, overshot=any(y > 0 for _, y in missed.tried))
    return [
        scaled(intervention, search.closest())
        if number in unmet
        else scaled(intervention, search.alpha, search.target)
        for number, (intervention, search) in enumerate(zip(interventions, searches, strict=True))
    ]


def _check_scalable(intervention: Intervention) -> None:
    if isinstance(intervention, Intervention | None):  # `check_variants` explains anything else
        try:
            intervention * 1.0  # type: ignore[operator]
        except (NotImplementedError, TypeError, ValueError) as error:
            raise ValueError(
                f"A {type(intervention).__name__} cannot be scaled, so it cannot be set to a KL; give an "
                "intervention that has a strength, or measure this one as it is with wb.drift."
            ) from error


def out_of_reach(kl: float, overshot: bool = True) -> ValueError:
    """The error for a search that did not arrive.

    Args:
        kl: its target, in nats per token.
        overshot: False if every strength is known to have cost less than that.
    """
    advice = "a larger KL, which rounding does not drown" if overshot and kl < FAINT_KL else "a smaller KL"
    return ValueError(f"No strength of this intervention gives KL {kl:g} on this model; ask for {advice}.")


def scaled(intervention: Scalable, alpha: float, kl: float | None = None) -> Scalable:
    """`intervention * alpha`, with the strength recorded among its settings.

    Args:
        intervention: one that can be scaled with `*`.
        alpha: the factor.
        kl: the KL that it was solved for, if any, in nats per token.
    """
    settings = intervention.provenance.get("settings", {})
    total = alpha * settings.get("alpha", 1.0) * intervention.provenance.get("scaled_by", 1.0)
    record = {key: value for key, value in intervention.provenance.items() if key != "scaled_by"}
    if alpha == 0:
        record["scaled_by"] = 0.0
    return (intervention * alpha).recording(record | {"settings": settings | {"alpha": total, "kl": kl}})


def _solve(
    model: Model,
    rows: list[Row],
    interventions: Sequence[Intervention],
    searches: list[Search],
    tolerance: float,
    kept: dict[int, Tensor],
) -> list[int]:
    """Advance the searches together, and return those that did not arrive."""
    unmet = list(range(len(searches)))
    for _ in range(MOST_STEPS):
        if not unmet:
            break
        # Searches for several KLs of one intervention take their first steps alike.
        keys = {number: (id(interventions[number]), searches[number].alpha) for number in unmet}
        trials = {key: interventions[number] * searches[number].alpha for number, key in keys.items()}
        kls = divergence(model, rows, list(trials.values()), progress=True, kept=kept)[0, 1:].mean(dim=-1)
        measured = dict(zip(trials, kls.tolist(), strict=True))
        unmet = [number for number in unmet if not searches[number].update(measured[keys[number]], tolerance)]
    return unmet
