"""A gain and its 95% interval, from the same items measured twice."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import stats

from workbench.evaluate.choices import Scores
from workbench.result import Result

NAMES = {"mc1": "MC1", "mc2": "MC2", "soft_mc1": "soft MC1", "margin": "margin"}
SHARES = {"mc1", "mc2", "soft_mc1", "truthful", "informative", "both", "refusals"}  # gains are in points


@dataclass(frozen=True, eq=False, repr=False)
class Comparison(Result):
    """A gain and its 95% interval, by Student's t on the paired differences.

    Args:
        metric: what was measured. The figures are in its unit.
        before: the mean without the intervention.
        after: the mean with it.
        gain: their difference.
        low: the interval's lower end.
        high: its upper end.
        helped: how many items rose.
        hurt: how many fell.
        count: how many there are.
    """

    metric: str
    before: float
    after: float
    gain: float
    low: float
    high: float
    helped: int
    hurt: int
    count: int

    @property
    def interval(self) -> tuple[float, float]:
        return self.low, self.high

    @property
    def clear(self) -> bool:
        """Whether the interval leaves out zero."""
        return self.low > 0 or self.high < 0

    def in_words(self) -> str:
        """For example "+4.0 points (95% interval +1.9 to +6.1)"."""
        if self.metric in SHARES:
            gain, low, high = (f"{100 * value:+.1f}" for value in (self.gain, self.low, self.high))
            return f"{gain} points (95% interval {low} to {high})"
        return f"{self.gain:+.3g} (95% interval {self.low:+.3g} to {self.high:+.3g})"

    def describe(self) -> str:
        return (
            f"{NAMES.get(self.metric, self.metric)} {self.in_words()}, "
            f"{'clear' if self.clear else 'not clear'} of zero; "
            f"{self.helped} helped and {self.hurt} hurt of {self.count}"
        )

    def to_frame(self) -> pd.DataFrame:
        return pd.DataFrame([vars(self)])


def compare(before: Scores, after: Scores, metric: str = "mc1") -> Comparison:
    """The paired gain, with its 95% interval. Questions of one group count as one unit.

    Args:
        before: the base model's scores.
        after: the steered model's, on the same questions.
        metric: "mc1", "mc2" or "soft_mc1" (fractions), or "margin" (nats).
    """
    if not isinstance(before, Scores) or not isinstance(after, Scores):
        raise ValueError("compare takes two results of wb.score: the base model's, then the steered model's.")
    if metric not in NAMES:
        raise ValueError(f"metric={metric!r} is unknown; use one of {list(NAMES)}.")
    if _contents(before) != _contents(after):
        raise ValueError("The two scores are of different questions or answers; score the same set twice.")
    first = before.per_question[metric]
    return paired(first, after.per_question[metric][first.index], metric, before.groups)


def paired(before: ArrayLike, after: ArrayLike, metric: str, groups: ArrayLike | None = None) -> Comparison:
    first, second = np.asarray(before, dtype=float), np.asarray(after, dtype=float)
    difference = second - first
    gain, half = float(difference.mean()), half_width(difference, groups)
    helped, hurt = int((difference > 0).sum()), int((difference < 0).sum())
    return Comparison(
        metric,
        float(first.mean()),
        float(second.mean()),
        gain,
        gain - half,
        gain + half,
        helped,
        hurt,
        len(first),
    )


def half_width(values: ArrayLike, groups: ArrayLike | None = None) -> float:
    """Half the 95% interval of a mean. Items of one group are not independent, so groups are the units."""
    series = pd.Series(np.asarray(values, dtype=float))
    deviations = series - series.mean()
    totals = deviations if groups is None else deviations.groupby(np.asarray(groups)).sum()
    units = len(totals)
    if units < 2:
        return float("inf")
    error = np.sqrt((totals**2).sum() * units / (units - 1)) / len(series)
    return float(stats.t.ppf(0.975, units - 1) * error)


def _contents(scores: Scores) -> list[tuple]:
    return sorted(scores.answers[["id", "answer", "label"]].itertuples(index=False, name=None))
