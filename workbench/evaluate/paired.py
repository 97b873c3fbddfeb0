"""The package's intervals and tests, all at 95% and with groups as the units. See docs/statistics.md."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from jaxtyping import Float
from numpy.typing import ArrayLike
from scipy import optimize, special, stats

from workbench.result import Result

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

NAMES = {"mc1": "MC1", "mc2": "MC2", "soft_mc1": "soft MC1", "margin": "margin"}
LABELS = NAMES | {"asr": "ASR", "soft_asr": "soft ASR"}
SHARES = {*LABELS, "truthful", "informative", "both", "refusals", "success"} - {"margin"}  # shown in points
Z = float(special.ndtri(0.975))
JUMP = 0.5
AT_THE_ENDS = 0.02  # the mean of p (1 - p)
FEW_EVENTS = 3
TINY = 1e-9

Items = Float[np.ndarray, " item"]
Groups = Float[np.ndarray, " group"]


@dataclass(frozen=True, eq=False, repr=False)
class Comparison(Result):
    """A gain and its 95% interval: a score interval for shares, and Student's for unbounded scores.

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
            f"{LABELS.get(self.metric, self.metric)} {self.in_words()}, "
            f"{'clear' if self.clear else 'not clear'} of zero; "
            f"{self.helped} helped and {self.hurt} hurt of {self.count}"
        )

    def to_frame(self) -> pd.DataFrame:
        return pd.DataFrame([vars(self)])

    def figure(self) -> "Figure":
        """The gain and its interval, against zero."""
        from workbench.plots.steering import gains

        share = self.metric in SHARES
        frame = self.to_frame().assign(method=LABELS.get(self.metric, self.metric))
        return gains(frame, unit="Gain (points)" if share else "Gain", percent=share)


def paired(before: ArrayLike, after: ArrayLike, metric: str, groups: ArrayLike | None = None) -> Comparison:
    """The mean gain of the same items measured twice, with its 95% interval.

    Args:
        before: each item's value without the intervention.
        after: its value with it. The values, and not the metric's name, decide the kind of interval.
        metric: the name of what was measured.
        groups: each item's group. By default the items are independent.
    """
    first, second = np.asarray(before, dtype=float), np.asarray(after, dtype=float)
    change = second - first
    low, high = _gain_interval(first, second, groups)
    was, now, gain = (float(each.mean()) for each in (first, second, change))
    helped, hurt = int((change > 0).sum()), int((change < 0).sum())
    return Comparison(metric, was, now, gain, low, high, helped, hurt, len(first))


def share_interval(values: ArrayLike, groups: ArrayLike | None = None) -> tuple[float, float]:
    """The 95% score interval of a mean of values in [0, 1]. For independent marks it is Wilson's.

    Args:
        values: a mark (0 or 1) or a fraction for each item. With none, both ends are NaN.
        groups: each item's group. By default the items are independent.
    """
    shares = np.asarray(values, dtype=float)
    if not shares.size:
        return np.nan, np.nan
    if not _are_shares(shares):
        raise ValueError("A share's values must lie between 0 and 1; give marks or fractions, with no NaN.")
    return _lower_end(shares.clip(0, 1), groups, Z), 1 - _lower_end(1 - shares.clip(0, 1), groups, Z)


def half_width(values: ArrayLike, groups: ArrayLike | None = None) -> float:
    """Half of Student's 95% interval of an unbounded mean, from the cluster-robust standard error."""
    means, weights = _by_group(np.asarray(values, dtype=float), groups)
    if (count := len(means)) < 2:
        return np.inf
    variance = np.sum((weights * (means - weights @ means)) ** 2) * count / (count - 1)
    return float(special.stdtrit(count - 1, 0.975) * np.sqrt(variance))


def auc_z(scores: ArrayLike, labels: ArrayLike, groups: ArrayLike | None = None) -> Float[np.ndarray, "..."]:
    """How many standard errors an AUC lies above chance: Mann and Whitney's z, with groups as the units.

    Args:
        scores: `[..., item]`, higher for label 1.
        labels: 0 or 1 for each item.
        groups: each item's group. The variance grows by the design effect of the groups.
    """
    ranks, marks = stats.rankdata(scores, axis=-1), np.asarray(labels, dtype=float)
    ranks, marks = ranks - (len(marks) + 1) / 2, marks - marks.mean()
    terms = ranks * marks  # they sum to U less its mean
    variance = (ranks**2).sum(-1) * (marks**2).sum() / max(len(marks) - 1, 1)
    numbers = _numbered(groups, len(marks))
    totals = np.apply_along_axis(lambda row: np.bincount(numbers, row), -1, terms)
    design_effect = np.maximum(1, (totals**2).sum(-1) / np.maximum((terms**2).sum(-1), TINY))
    excess = terms.sum(-1)
    corrected = np.sign(excess) * np.maximum(np.abs(excess) - 0.5, 0)  # for continuity
    return corrected / np.sqrt(np.maximum(variance * design_effect, TINY))


def _gain_interval(before: Items, after: Items, groups: ArrayLike | None) -> tuple[float, float]:
    change, values = after - before, np.concatenate([before, after])
    if not change.size or not np.isfinite(change).all():
        return np.nan, np.nan
    largest, shares = np.abs(change).max(), _are_shares(values)
    # `reach` is how far an item outside the sample might move. Shares that jump, or sit at the ends, flip.
    if shares and (not 0 < largest < JUMP or np.mean(values * (1 - values)) < AT_THE_ENDS):
        reach = 1.0
    else:
        gain, half, limit = float(change.mean()), half_width(change, groups), 1.0 if shares else np.inf
        if half > TINY * largest and not np.allclose(np.abs(change[change != 0]) / largest, 1):
            return max(gain - half, -limit), min(gain + half, limit)
        # Changes of one size, or none, show Student no spread. They are counted, as marks are.
        reach = largest or np.ptp(values) or abs(values[0])
    scaled, (_, weights) = ((change / reach + 1) / 2).clip(0, 1), _by_group(change, groups)
    # Miettinen and Nurminen's factor n / (n - 1), without which coverage dips to 91% at 13 items.
    z = Z / np.sqrt(max(1 - weights @ weights, TINY))
    low, high = _lower_end(scaled, groups, z), 1 - _lower_end(1 - scaled, groups, z)
    return float(reach * (2 * low - 1)), float(reach * (2 * high - 1))


def _lower_end(values: Items, groups: ArrayLike | None, z: float) -> float:
    """The least mean that the score test accepts: (seen - mean)^2 = z^2 Var(seen | mean)."""
    means, weights = _by_group(values, groups)
    seen, count = float(weights @ means), len(values)
    within = (values @ values - count * weights @ means**2) / max(count - len(means), 1)
    averaged_out = within * (len(means) * weights @ weights - 1) / count

    def excess(mean: float) -> float:
        return seen - mean - z * np.sqrt(_variance_given(mean, means, weights, averaged_out))

    if seen < 10 * TINY or excess(TINY * seen) <= 0:
        return 0.0
    low = optimize.brentq(excess, TINY * seen, seen - TINY) if excess(seen - TINY) < 0 else seen - TINY
    # A count this small is Poisson and not normal, and takes that bound (Brown, Cai and DasGupta, 2001).
    events = seen**2 / np.sum((weights * means) ** 2)
    if events < FEW_EVENTS + 0.5:
        low = min(low, seen * special.gammaincinv(events, 0.05) / events)
    return float(low)


def _variance_given(mean: float, means: Groups, weights: Groups, averaged_out: float) -> float:
    """The estimate's variance under the likeliest distribution with this mean, on 0 and the values seen.

    On two values that is Wilson's variance, and on three it is Tango's (1998).
    """
    gaps = means - mean

    def tilted(multiplier: float) -> Groups:
        return weights / (1 + multiplier * gaps)

    multiplier = (1 - TINY) / mean  # at this limit, the probability that is left over lies on 0
    if tilted(multiplier) @ gaps < 0:
        multiplier = optimize.brentq(lambda each: tilted(each) @ gaps, 0, multiplier)
    chances = tilted(multiplier)
    on_zero, unit = max(0, 1 - chances.sum()) * mean**2, weights @ weights
    own = chances @ (weights * gaps**2) + on_zero * unit
    # A few large groups may agree by luck. So they are also given the spread of all groups, less the part
    # that their many items average out. For groups of one size the two are equal.
    return float(max(own, (chances @ gaps**2 + on_zero) * unit - averaged_out))


def _by_group(values: Items, groups: ArrayLike | None) -> tuple[Groups, Groups]:
    """Each group's mean, and its share of the items."""
    numbers = _numbered(groups, len(values))
    sizes = np.bincount(numbers)
    return np.bincount(numbers, values) / sizes, sizes / len(values)


def _numbered(groups: ArrayLike | None, count: int) -> np.ndarray:
    if groups is None:
        return np.arange(count)
    numbers = pd.factorize(pd.Series(groups), use_na_sentinel=False)[0]
    if len(numbers) != count:
        raise ValueError(f"Got {len(numbers)} groups for {count} items; give each item's group.")
    return numbers


def _are_shares(values: Items) -> bool:
    return bool((np.abs(values - 0.5) <= 0.5 + 1e-6).all())  # a sum of float32 probabilities may pass 1
