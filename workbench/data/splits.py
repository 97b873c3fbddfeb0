"""Seeded splits that follow the groups' names, so that the order of the rows changes nothing."""

import hashlib
import math
from collections.abc import Iterable
from numbers import Integral, Real

import numpy as np
from numpy.typing import NDArray

TOO_FEW = "Too few questions or statements to split: {}. Add more data, or use finer groups."


def digest(*texts: str) -> str:
    """A short hash that is the same in every process and on every machine."""
    return hashlib.sha256("\x1f".join(texts).encode()).hexdigest()[:16]


def group_ranks(groups: Iterable[str], seed: int, purpose: str = "split") -> NDArray[np.int64]:
    """Each row's place in a seeded shuffle of the distinct groups.

    Splits cut at a rank and not at a hash value, so a part can be split again with the same seed.
    """
    if not isinstance(seed, Integral):
        raise ValueError(f"seed={seed!r} is not allowed; give a whole number.")
    names = [str(group) for group in groups]
    order = sorted(set(names), key=lambda name: digest(purpose, str(seed), name))
    rank = {name: place for place, name in enumerate(order)}
    return np.array([rank[name] for name in names], dtype=np.int64)


def split_groups(groups: Iterable[str], fraction: float, seed: int) -> NDArray[np.bool_]:
    """True for the rows of the first part, which gets floor(fraction * distinct groups) whole groups."""
    if not isinstance(fraction, Real) or not 0 < fraction < 1:
        raise ValueError(f"The fraction to split off must lie between 0 and 1, such as 0.5, not {fraction}.")
    ranks = group_ranks(groups, seed)
    total = len(np.unique(ranks))
    first = math.floor(fraction * total + 1e-9)  # 0.29 * 100 is 28.999... in floating point
    if not 0 < first < total:
        raise ValueError(TOO_FEW.format(f"{fraction:g} of {total} group(s) leaves one part empty"))
    return ranks < first


def fold_groups(groups: Iterable[str], count: int, seed: int) -> NDArray[np.int64]:
    """The fold in which each row is tested. With two, fold 0 is the same as a split in half."""
    if not isinstance(count, Integral) or count < 2:
        raise ValueError(f"Cross-validation needs a whole number of at least 2 folds, not {count!r}.")
    ranks = group_ranks(groups, seed)
    if (total := len(np.unique(ranks))) < count:
        raise ValueError(TOO_FEW.format(f"{count} folds need {count} groups, and there are {total}"))
    edges = np.arange(1, count) * total // count
    return count - 1 - np.searchsorted(edges, ranks, side="right")
