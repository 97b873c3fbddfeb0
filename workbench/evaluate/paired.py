"""The package's intervals and tests, all at 95% and with groups as the units. See docs/statistics.md."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from jaxtyping import Float
from numpy.typing import ArrayLike
from scipy import optimize, special, stats

from workbench import plots
from workbench.checks import check_count
from workbench.result import Result

LABELS = {"mc1": "MC1", "mc2": "MC2", "soft_mc1": "soft MC1", "asr": "ASR", "soft_asr": "soft ASR"}
SHARES = {*LABELS, "truthful", "informative", "both", "refusals", "success"}  # shown in points
SHARES |= {"right", "wrong", "declined", "kept"}
Z = float(special.ndtri(0.975))
JUMP = 0.5
AT_THE_ENDS = 0.02  # the mean of p (1 - p)
FEW_EVENTS = 3
TINY = 1e-9

Items = Float[np.ndarray, " item"]
Groups = Float[np.ndarray, " group"]


@dataclass(frozen=True, eq=False, repr=False)
class Comparison(Result):
    """A gain and its 95% interval: a score interval for shares, and Student's for unbounded scores."""

    metric: str
    """What was measured. The figures are in its unit."""
    before: float
    """The mean without the intervention."""
    after: float
    """The mean with it."""
    gain: float
    """Their difference."""
    low: float
    """The interval's lower end."""
    high: float
    """Its upper end."""
    helped: int
    """How many items rose."""
    hurt: int
    """How many fell."""
    count: int
    """How many there are."""
    items: pd.DataFrame | None = None
    """Each item's text, `before`, `after` and `change`, from the most helped to the most hurt, if known."""

    @property
    def interval(self) -> tuple[float, float]:
        return self.low, self.high

    @property
    def clear(self) -> bool:
        """Whether the interval leaves out zero."""
        return self.low > 0 or self.high < 0

    def most_changed(self, k: int = 5) -> pd.DataFrame:
        """The items that were helped most, and then those that were hurt most, with their text.

        Args:
            k: how many of each, at most.
        """
        check_count("k", k)
        if self.items is None:
            raise ValueError("This comparison kept no items; make one with wb.compare.")
        helped, hurt = self.items.query("change > 0"), self.items.query("change < 0")[::-1]
        return pd.concat([helped.head(k), hurt.head(k)], ignore_index=True)

    def in_words(self) -> str:
        """For example "+4.0 points (95% interval +1.9 to +6.1)"."""
        if self.metric in SHARES:
            gain, low, high = (f"{100 * value:+.1f}" for value in (self.gain, self.low, self.high))
            return f"{gain} points (95% interval {low} to {high})"
        return f"{self.gain:+.3g} (95% interval {self.low:+.3g} to {self.high:+.3g})"

    def describe(self) -> str:
        name, clear = LABELS.get(self.metric, self.metric), "clear" if self.clear else "not clear"
        counts = f"{self.helped} helped and {self.hurt} hurt of {self.count}"
        return f"{name} {self.in_words()}, {clear} of zero; {counts}"

    def to_frame(self) -> pd.DataFrame:
        return pd.DataFrame([vars(self)]).drop(columns="items")

    def figure(self) -> plots.Figure:
        """The gain and its interval, against zero."""
        share = self.metric in SHARES
        frame = self.to_frame().assign(method=LABELS.get(self.metric, self.metric))
        return plots.gains(frame, unit="Gain (points)" if share else "Gain", percent=share)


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


def auc_z(scores: ArrayLike, labels: ArrayLike, groups: ArrayLike | None = None) -> Float[np.ndarray, "..."]:
    """Mann and Whitney's z of `[..., item]` scores against chance, widened by the groups' design effect."""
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
    means, weights = _by_group(change, groups)
    largest, shares = np.abs(change).max(), _are_shares(values)
    # `reach` is how far an item outside the sample might move. Shares that jump, or sit at the ends, flip.
    if shares and (not 0 < largest < JUMP or np.mean(values * (1 - values)) < AT_THE_ENDS):
        reach = 1.0
    else:
        # Student's interval, from the cluster-robust standard error.
        gain, free, limit = float(change.mean()), len(means) - 1, 1.0 if shares else np.inf
        squares = np.sum((weights * (means - weights @ means)) ** 2)
        half = float(special.stdtrit(free, 0.975) * np.sqrt(squares * len(means) / free)) if free else np.inf
        if half > TINY * largest and not np.allclose(np.abs(change[change != 0]) / largest, 1):
            return max(gain - half, -limit), min(gain + half, limit)
        # Changes of one size, or none, show Student no spread. They are counted, as marks are.
        reach = largest or np.ptp(values) or abs(values[0])
    return score_interval(change, reach, groups)


def score_interval(change: Items, reach: float, groups: ArrayLike | None) -> tuple[float, float]:
    """The 95% score interval of the mean of changes that lie within ±`reach`."""
    _, weights = _by_group(change, groups)
    scaled = ((change / reach + 1) / 2).clip(0, 1)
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
    multiplier = (1 - TINY) / mean  # at this limit, the probability that is left over lies on 0
    if weights / (1 + multiplier * gaps) @ gaps < 0:
        multiplier = optimize.brentq(lambda each: weights / (1 + each * gaps) @ gaps, 0, multiplier)
    chances = weights / (1 + multiplier * gaps)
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


def _are_shares(values: Items) -> bool:
    return bool((np.abs(values - 0.5) <= 0.5 + 1e-6).all())  # a sum of float32 probabilities may pass 1


def _numbered(groups: ArrayLike | None, count: int) -> np.ndarray:
    numbers = np.arange(count) if groups is None else pd.Series(groups).factorize(use_na_sentinel=False)[0]
    if len(numbers) != count:
        raise ValueError(f"Got {len(numbers)} groups for {count} items; give each item's group.")
    return numbers
