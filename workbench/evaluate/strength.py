"""Solve for the strength at which an intervention costs a given KL."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor

from workbench.checks import check_positive
from workbench.evaluate.drift import Text, divergence, passage_rows, passages
from workbench.hooks import Intervention, as_intervention
from workbench.model.classes import Model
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
    """Secant steps on log KL against log alpha, where the curve is nearly a line of slope 2."""

    target: float
    alpha: float = 1.0
    slope: float = 2.0
    tried: list[tuple[float, float]] = field(default_factory=list)  # log alpha, log(KL / target)
    met: bool = False

    def update(self, kl: float, tolerance: float) -> None:
        """Take the `kl` measured at `alpha`, and move `alpha` unless that is within `tolerance`."""
        self.met = abs(kl / self.target - 1) <= tolerance
        if self.met:
            return
        x, y = math.log(self.alpha), math.log(max(kl, 1e-12) / self.target) if math.isfinite(kl) else 10.0
        if self.tried and x != self.tried[-1][0]:
            self.slope = min(max((y - self.tried[-1][1]) / (x - self.tried[-1][0]), 0.1), 6.0)
        self.tried.append((x, y))
        high = min((x for x, y in self.tried if y > 0), default=math.inf)
        low = max((x for x, y in self.tried if y < 0 and x < high), default=-math.inf)
        step = x - min(max(y / self.slope, -2.0), 2.0)
        self.alpha = math.exp(step if low < step < high else (low + high) / 2)

    def closest(self) -> float:
        """The alpha that met the target, or else the smallest that came about as near to it as any."""
        if self.met:
            return self.alpha
        nearest = min(abs(y) for _, y in self.tried)
        return math.exp(min(x for x, y in self.tried if abs(y) <= nearest + TOLERANCE))


def check_kl(kl: float) -> None:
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
    unit: Any = as_intervention(intervention)
    [(alpha, met)] = solve_strengths(model, [unit], [kl], text)
    if not met:
        raise out_of_reach(kl)
    return scaled(unit, alpha, kl)


def out_of_reach(kl: float) -> ValueError:
    advice = "a larger KL, or check that it acts at all" if kl < FAINT_KL else "a smaller KL"
    return ValueError(f"No strength of this intervention gives KL {kl:g} on this model; ask for {advice}.")


def scaled(intervention: Scalable, alpha: float, kl: float | None = None) -> Scalable:
    """`intervention * alpha`, with the total strength and the `kl` that it was solved for on record."""
    settings = intervention.provenance.get("settings", {})
    total = alpha * settings.get("alpha", 1.0) * intervention.provenance.get("scaled_by", 1.0)
    record = {key: value for key, value in intervention.provenance.items() if key != "scaled_by"}
    if alpha == 0:
        record["scaled_by"] = 0.0
    return (intervention * alpha).recording(record | {"settings": settings | {"alpha": total, "kl": kl}})


@torch.no_grad()
def solve_strengths(
    model: Model, units: Sequence[Intervention], targets: Sequence[float], text: Text
) -> list[tuple[float, bool]]:
    """Each unit's factor, and whether it meets its target: KL levels off. The searches advance together."""
    for target in targets:
        check_kl(target)
    check_variants(model, units)
    rows, kept = passage_rows(model, passages(text, fitting=True)), dict[bytes, Tensor]()
    searches = [Search(target) for target in targets]
    rough = [(rows[:ROUGH_PASSAGES], ROUGH_TOLERANCE)] if len(rows) > ROUGH_PASSAGES else []
    for some, tolerance in [*rough, (rows, TOLERANCE)]:
        searches = [Search(s.target, s.alpha, s.slope) if s.met else Search(s.target) for s in searches]
        for _ in range(MOST_STEPS):
            if not (unmet := [(unit, s) for unit, s in zip(units, searches, strict=True) if not s.met]):
                break
            # Searches for several KLs of one intervention take their first steps alike.
            trials = {(id(unit), search.alpha): unit * search.alpha for unit, search in unmet}
            kls = divergence(model, some, list(trials.values()), progress=True, kept=kept)[0, 1:].mean(dim=-1)
            measured = dict(zip(trials, kls.tolist(), strict=True))
            for unit, search in unmet:
                search.update(measured[id(unit), search.alpha], tolerance)
    return [(search.closest(), search.met) for search in searches]
