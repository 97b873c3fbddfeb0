"""Solve for the strength at which an intervention costs a given KL."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

import torch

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


@dataclass
class Search:
    """Secant steps on log KL against log alpha, where the curve is nearly a line of slope 2."""

    target: float
    alpha: float = 1.0
    slope: float = 2.0
    tried: list[tuple[float, float]] = field(default_factory=list)

    def update(self, kl: float, tolerance: float) -> bool:
        """Take the KL measured at `alpha`. True if it is close enough; otherwise move `alpha`."""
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


def at_kl(model: Model, intervention: Scalable, kl: float, *, text: Text = "prose") -> Scalable:
    """The intervention, scaled so that its KL on `text` is `kl`."""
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

    KL levels off, so a target may be out of reach. That is an error, or with `or_closest` gives the nearest
    strength, whose settings then name no `kl`.
    """
    check_variants(model, interventions)
    for target in targets:
        check_positive("kl", target)
    rows = passage_rows(model, passages(text, fitting=True))
    searches = [Search(target) for target in targets]
    if len(rows) > ROUGH_PASSAGES:
        unmet = _solve(model, rows[:ROUGH_PASSAGES], interventions, searches, ROUGH_TOLERANCE)
        searches = [
            Search(each.target) if number in unmet else Search(each.target, each.alpha, each.slope)
            for number, each in enumerate(searches)
        ]
    unmet = _solve(model, rows, interventions, searches, TOLERANCE)
    if unmet and not or_closest:
        raise out_of_reach(searches[unmet[0]].target)
    return [
        scaled(intervention, search.closest())
        if number in unmet
        else scaled(intervention, search.alpha, search.target)
        for number, (intervention, search) in enumerate(zip(interventions, searches, strict=True))
    ]


def out_of_reach(kl: float) -> ValueError:
    return ValueError(
        f"No strength of this intervention gives KL {kl:g} on this model; ask for a smaller KL."
    )


def scaled(intervention: Scalable, alpha: float, kl: float | None = None) -> Scalable:
    """`intervention * alpha`, with the strength recorded among its settings."""
    settings = intervention.provenance.get("settings", {})
    total = alpha * settings.get("alpha", 1.0) * intervention.provenance.get("scaled_by", 1.0)
    record = {key: value for key, value in intervention.provenance.items() if key != "scaled_by"}
    if alpha == 0:
        record["scaled_by"] = 0.0
    return replace(
        intervention * alpha, provenance=record | {"settings": settings | {"alpha": total, "kl": kl}}
    )


def _solve(
    model: Model,
    rows: list[Row],
    interventions: Sequence[Intervention],
    searches: list[Search],
    tolerance: float,
) -> list[int]:
    """Advance the searches together, and return those that did not arrive."""
    unmet = list(range(len(searches)))
    for _ in range(MOST_STEPS):
        if not unmet:
            break
        trials = [interventions[number] * searches[number].alpha for number in unmet]
        kls = divergence(model, rows, trials, progress=True)[0, 1:].mean(dim=-1).tolist()
        unmet = [
            number
            for number, kl in zip(unmet, kls, strict=True)
            if not searches[number].update(kl, tolerance)
        ]
    return unmet
