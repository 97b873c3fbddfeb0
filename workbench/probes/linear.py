"""The three linear detectors, each fitted to many layers or heads at once.

Each is given `x[unit, example, width]`, and returns a `Linear` that scores raw activations, so that a lone
text needs no other texts to be centred on. The two classes weigh alike, however many examples each has.
"""

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float, Int
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from workbench.probes.logistic import fit_logistic
from workbench.probes.network import Features, Linear, combine

Flags = Bool[Tensor, " example"]

KINDS = ("logistic", "mass-mean", "ttpd")
VALUES_AT_ONCE = 2**21  # activations in one batch of fits: few enough for the CPU's cache
ROUNDING = 1e-5  # a feature that varies by less than this share of its size is constant
ALMOST_FREE = 1e3  # the C of the small regressions, which the papers do not penalise


def fit(kind: str, x: Features, examples: pd.DataFrame, c: float) -> Linear:
    """One detector for each unit. `examples` has the columns `label`, `set` and `negated`."""
    true, negated, sets = marks(examples)
    if kind == "ttpd":
        return ttpd(x, true, negated, sets, c)
    return mass_mean(x, true) if kind == "mass-mean" else logistic(x, true, c)


def cross_scores(
    kind: str, x: Features, examples: pd.DataFrame, c: float, parts: list[tuple[NDArray, NDArray]]
) -> Float[Tensor, "unit example"]:
    """Each example's score by detectors that were fitted without it. `parts` are (fit, score) masks."""
    scores = x.new_zeros(x.shape[:2])
    for train, test in parts:
        (fitted, scored), rows = (torch.tensor(mask.nonzero()[0]) for mask in (train, test)), examples[train]
        count = max(1, VALUES_AT_ONCE // (len(fitted) * x.shape[2]))
        for units, own in zip(x.split(count), scores.split(count), strict=True):
            own[:, scored] = fit(kind, units.index_select(1, fitted), rows, c)(units.index_select(1, scored))
    return scores


def marks(examples: pd.DataFrame) -> tuple[Flags, Flags, Int[Tensor, " example"]]:
    """Which examples are true, which are negated, and the number of each one's set."""
    true, negated = (torch.tensor(examples[name].to_numpy(bool)) for name in ("label", "negated"))
    return true, negated, torch.tensor(pd.factorize(examples["set"])[0])


def measures(scores: Float[Tensor, "unit example"], labels: ArrayLike) -> dict[str, NDArray]:
    """Each unit's `accuracy` at a threshold of 0, and its `auc`, in which a tie counts as half."""
    from scipy.stats import rankdata

    values, true = scores.numpy(), np.asarray(labels) == 1
    wins = rankdata(values, axis=1)[:, true].mean(axis=1) - (true.sum() + 1) / 2
    return {"accuracy": ((values > 0) == true).mean(axis=1), "auc": wins / (~true).sum()}


def logistic(x: Features, true: Flags, c: float) -> Linear:
    """scikit-learn's `StandardScaler`, then its `LogisticRegression(C=c, class_weight="balanced")`."""
    mean = x.mean(dim=1)
    z = x - mean[:, None]
    spread = z.square().mean(dim=1).sqrt()
    scale = torch.where(spread > ROUNDING * mean.abs(), 1 / spread, 0)
    y = true.to(x)
    counts = torch.where(true, 0.5 / y.mean(), 0.5 / (1 - y.mean()))
    weight, bias = fit_logistic(z.mul_(scale[:, None]), y, c, counts, standardised=True)
    return Linear(weight * scale, bias - (weight * scale * mean).sum(dim=-1))


def mass_mean(x: Features, true: Flags) -> Linear:
    """The difference of the class means (Marks and Tegmark), with a fitted scale and threshold."""
    return _on_directions(x, true, [x[:, true].mean(dim=1) - x[:, ~true].mean(dim=1)])


def ttpd(x: Features, true: Flags, negated: Flags, sets: Int[Tensor, " example"], c: float) -> Linear:
    """Bürger et al.: a regression on two numbers, the general truth direction and a probe of polarity."""
    general, _ = truth_and_polarity(x, true, negated, sets)
    return _on_directions(x, true, [general, logistic(x, negated, c).weight])


def truth_and_polarity(
    x: Features, true: Flags, negated: Flags, sets: Int[Tensor, " example"]
) -> tuple[Float[Tensor, "unit width"], Float[Tensor, "unit width"]]:
    """The least-squares t_G and t_P of x - mu = tau t_G + tau pi t_P, with a mu for each set and polarity."""
    tau, pi = 2.0 * true - 1, 1 - 2.0 * negated
    solved = torch.linalg.pinv(torch.stack([tau, tau * pi], dim=1).to(x)) @ centred(x, 2 * sets + negated)
    return solved[:, 0], solved[:, 1]


def centred(x: Features, files: Int[Tensor, " example"]) -> Features:
    """The activations, less the mean of each one's own file."""
    x = x.clone()
    for file in files.unique():
        x[:, files == file] -= x[:, files == file].mean(dim=1, keepdim=True)
    return x


def _on_directions(x: Features, true: Flags, directions: list[Tensor]) -> Linear:
    basis = torch.stack(directions, dim=1)
    weight, bias = logistic(x @ basis.mT, true, ALMOST_FREE)
    return Linear(combine(basis, weight), bias)
