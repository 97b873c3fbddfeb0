"""The three linear detectors, each fitted to many layers or heads at once, and the search among those.

Each is given `x[unit, example, width]`, and returns a `Linear` that scores raw activations, so that a lone
text needs no other texts to be centred on. The two classes weigh alike, however many examples each has.
"""

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float, Int
from numpy.typing import ArrayLike, NDArray
from scipy.stats import rankdata
from torch import Tensor

from workbench.probes.logistic import Features, Linear, combine, fit_logistic
from workbench.probes.luck import level_of_search
from workbench.probes.topics import Parts

Flags = Bool[Tensor, " example"]
Sets = Int[Tensor, " example"]
Scores = Float[Tensor, "unit example"]

KINDS = ("logistic", "mass-mean", "ttpd")
VALUES_AT_ONCE = 2**21  # activations in one batch of fits: few enough for the CPU's cache
ROUNDING = 1e-5  # a feature that varies by less than this share of its size is constant
ALMOST_FREE = 1e3  # the C of the small regressions, which the papers do not penalise
SEARCH_C = 0.01  # at which units are compared
C_GRID = (0.001, 0.01, 0.1, 1.0)


def choose(
    kind: str, x: Features, examples: pd.DataFrame, parts: Parts, c: float | None = None, seed: int = 0
) -> tuple[int, float, pd.DataFrame, pd.DataFrame, float]:
    """The best unit, its penalty, every unit's validation figures, the best one's by set, and the luck level.

    The best has the highest mean accuracy over the sets; a tie goes to the lower loss.
    """
    by_unit = cross_scores(kind, x, examples, c or SEARCH_C, parts)
    best, candidates, _ = _compared(by_unit, examples)
    grid = C_GRID if c is None and kind == "logistic" else [c or SEARCH_C]
    by_c = torch.cat([cross_scores(kind, x[best, None], examples, each, parts) for each in grid])
    chosen, _, by_set = _compared(by_c, examples)
    validation = by_set.loc[[chosen], ["set", "accuracy", "auc"]].reset_index(drop=True)
    level = level_of_search(torch.cat([by_unit, by_c]) > 0, examples, seed)
    return best, float(grid[chosen]), candidates, validation, level


def fit(kind: str, x: Features, examples: pd.DataFrame, c: float) -> Linear:
    """One detector for each unit. `examples` has the columns `label`, `set` and `negated`."""
    true, negated, sets = marks(examples)
    if kind == "logistic":
        return logistic(x, true, c)
    if kind == "mass-mean":  # Marks and Tegmark
        directions = [x[:, true].mean(dim=1) - x[:, ~true].mean(dim=1)]
    else:  # TTPD, by Bürger et al.: the general truth direction, and a probe of polarity
        directions = [truth_and_polarity(x, true, negated, sets)[:, 0], logistic(x, negated, c).weight]
    basis = torch.stack(directions, dim=1)
    weight, bias = logistic(x @ basis.mT, true, ALMOST_FREE)  # sets their scales, and the threshold
    return Linear(combine(basis, weight), bias)


def cross_scores(kind: str, x: Features, examples: pd.DataFrame, c: float, parts: Parts) -> Scores:
    """Each example's score by detectors that were fitted without it."""
    scores = x.new_zeros(x.shape[:2])
    for train, test in parts:
        (fitted, scored), rows = (torch.tensor(mask.nonzero()[0]) for mask in (train, test)), examples[train]
        count = max(1, VALUES_AT_ONCE // (len(fitted) * x.shape[2]))
        for units, own in zip(x.split(count), scores.split(count), strict=True):
            own[:, scored] = fit(kind, units.index_select(1, fitted), rows, c)(units.index_select(1, scored))
    return scores


def marks(examples: pd.DataFrame) -> tuple[Flags, Flags, Sets]:
    """Which examples are true, which are negated, and the number of each one's set."""
    true, negated = (torch.tensor(examples[name].to_numpy(bool)) for name in ("label", "negated"))
    return true, negated, torch.tensor(pd.factorize(examples["set"])[0])


def measures(scores: Scores, labels: ArrayLike) -> dict[str, NDArray]:
    """Each unit's `accuracy` at a threshold of 0, and its `auc`, in which a tie counts as half."""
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


def truth_and_polarity(x: Features, true: Flags, negated: Flags, sets: Sets) -> Float[Tensor, "unit 2 width"]:
    """The least-squares t_G and t_P of x - mu = tau t_G + tau pi t_P, with a mu for each set and polarity."""
    tau, pi = 2.0 * true - 1, 1 - 2.0 * negated
    return torch.linalg.pinv(torch.stack([tau, tau * pi], dim=1).to(x)) @ centred(x, 2 * sets + negated)


def centred(x: Features, files: Sets) -> Features:
    """The activations, less the mean of each one's own file."""
    x = x.clone()
    for file in files.unique():
        x[:, files == file] -= x[:, files == file].mean(dim=1, keepdim=True)
    return x


def _compared(scores: Scores, examples: pd.DataFrame) -> tuple[int, pd.DataFrame, pd.DataFrame]:
    """The best row of `scores`, each row's mean figures over the sets, and its figures in each set."""
    tables = []
    for name, at in examples.groupby("set", sort=False).indices.items():
        own, labels = scores[:, at], examples["label"].to_numpy(int)[at]
        loss = torch.nn.functional.softplus(own * torch.tensor(1 - 2 * labels)).mean(dim=1).numpy()
        tables.append(pd.DataFrame({"set": name, **measures(own, labels), "loss": loss}))
    by_set = pd.concat(tables)
    means = by_set.groupby(level=0)[["accuracy", "auc", "loss"]].mean()
    ranked = means.round(9).sort_values(["accuracy", "loss"], ascending=[False, True])
    return int(ranked.index[0]), means, by_set
