"""The three linear detectors, each fitted to many layers or heads at once.

Each is given `x[unit, example, width]`, and returns a `Linear` that scores raw activations, so that a lone
text needs no other texts to be centred on. The two classes weigh alike, however many examples each has.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

Features = Float[Tensor, "unit example width"]
Flags = Bool[Tensor, " example"]

KINDS = ("logistic", "mass-mean", "ttpd")
VALUES_AT_ONCE = 2**21  # activations in one batch of fits: few enough for the CPU's cache
ROUNDING = 1e-5  # a feature that varies by less than this share of its size is constant
TOLERANCE = 1e-4  # of the gradient, against its size at the start
NEWTON_STEPS, CONJUGATE_STEPS, HALVINGS = 50, 100, 20
ALMOST_FREE = 1e3  # the C of the small regressions, which the papers do not penalise


class Linear(NamedTuple):
    """One weight vector and one bias for each unit. Calling it scores activations."""

    weight: Float[Tensor, "unit width"]
    bias: Float[Tensor, " unit"]

    def __call__(self, x: Features) -> Float[Tensor, "unit example"]:
        return _project(x, self.weight) + self.bias[:, None]


def fit(kind: str, x: Features, examples: pd.DataFrame, c: float) -> Linear:
    """One detector for each unit.

    Args:
        kind: one of `KINDS`.
        x: the activations.
        examples: a row for each example, with its `label`, its `set` and whether it is `negated`.
        c: the inverse strength of the penalty, as scikit-learn's C.
    """
    true, negated, sets = marks(examples)
    if kind == "ttpd":
        return ttpd(x, true, negated, sets, c)
    return mass_mean(x, true) if kind == "mass-mean" else logistic(x, true, c)


def cross_scores(
    kind: str, x: Features, examples: pd.DataFrame, c: float, parts: list[tuple[NDArray, NDArray]]
) -> Float[Tensor, "unit example"]:
    """Each example's score by detectors that were fitted without it.

    Args:
        kind: one of `KINDS`.
        x: the activations.
        examples: as for `fit`.
        c: the inverse strength of the penalty.
        parts: pairs of masks over the examples: those to fit on, and those to score with that fit.
    """
    scores = x.new_zeros(x.shape[:2])
    for train, test in parts:
        (fitted, scored), rows = (torch.tensor(mask.nonzero()[0]) for mask in (train, test)), examples[train]
        count = max(1, VALUES_AT_ONCE // (len(fitted) * x.shape[2]))
        for units, own in zip(x.split(count), scores.split(count), strict=True):
            own[:, scored] = fit(kind, units.index_select(1, fitted), rows, c)(units.index_select(1, scored))
    return scores


def marks(examples: pd.DataFrame) -> tuple[Flags, Flags, Int[Tensor, " example"]]:
    """Which examples are true, which are negated, and the number of each one's set.

    Args:
        examples: as for `fit`.
    """
    true, negated = (torch.tensor(examples[name].to_numpy(bool)) for name in ("label", "negated"))
    return true, negated, torch.tensor(pd.factorize(examples["set"])[0])


def measures(scores: Float[Tensor, "unit example"], labels: ArrayLike) -> dict[str, NDArray]:
    """Each unit's `accuracy` at a threshold of 0, and its `auc`, in which a tie counts as half.

    Args:
        scores: higher for label 1.
        labels: 1 or 0 for each example.
    """
    from scipy.stats import rankdata

    values, true = scores.numpy(), np.asarray(labels) == 1
    wins = rankdata(values, axis=1)[:, true].mean(axis=1) - (true.sum() + 1) / 2
    return {"accuracy": ((values > 0) == true).mean(axis=1), "auc": wins / (~true).sum()}


def logistic(x: Features, true: Flags, c: float) -> Linear:
    """scikit-learn's `StandardScaler`, then its `LogisticRegression(C=c, class_weight="balanced")`.

    Args:
        x: the activations.
        true: which examples have label 1.
        c: the inverse strength of the penalty.
    """
    mean = x.mean(dim=1)
    z = x - mean[:, None]
    spread = z.square().mean(dim=1).sqrt()
    scale = torch.where(spread > ROUNDING * mean.abs(), 1 / spread, 0)
    solve = _in_span if 2 * z.shape[1] < z.shape[2] else _newton
    weight, bias = solve(z.mul_(scale[:, None]), true, c)
    return Linear(weight * scale, bias - (weight * scale * mean).sum(dim=-1))


def mass_mean(x: Features, true: Flags) -> Linear:
    """The difference of the class means (Marks and Tegmark), with a fitted scale and threshold.

    Args:
        x: the activations.
        true: which examples have label 1.
    """
    return _on_directions(x, true, [x[:, true].mean(dim=1) - x[:, ~true].mean(dim=1)])


def ttpd(x: Features, true: Flags, negated: Flags, sets: Int[Tensor, " example"], c: float) -> Linear:
    """Bürger et al.: a regression on two numbers, the general truth direction and a probe of polarity.

    Args:
        x: the activations.
        true: which examples have label 1.
        negated: which examples are negations.
        sets: the number of each example's set.
        c: the inverse strength of the polarity probe's penalty.
    """
    general, _ = truth_and_polarity(x, true, negated, sets)
    return _on_directions(x, true, [general, logistic(x, negated, c).weight])


def truth_and_polarity(
    x: Features, true: Flags, negated: Flags, sets: Int[Tensor, " example"]
) -> tuple[Float[Tensor, "unit width"], Float[Tensor, "unit width"]]:
    """The least-squares t_G and t_P of x - mu = tau t_G + tau pi t_P, with a mu for each set and polarity.

    Args:
        x: the activations.
        true: which examples have label 1.
        negated: which examples are negations.
        sets: the number of each example's set.
    """
    tau, pi = 2.0 * true - 1, 1 - 2.0 * negated
    solved = torch.linalg.pinv(torch.stack([tau, tau * pi], dim=1).to(x)) @ centred(x, 2 * sets + negated)
    return solved[:, 0], solved[:, 1]


def centred(x: Features, files: Int[Tensor, " example"]) -> Features:
    """The activations, less the mean of each one's own file.

    Args:
        x: the activations.
        files: the number of each example's file.
    """
    x = x.clone()
    for file in files.unique():
        x[:, files == file] -= x[:, files == file].mean(dim=1, keepdim=True)
    return x


def _on_directions(x: Features, true: Flags, directions: list[Tensor]) -> Linear:
    basis = torch.stack(directions, dim=1)
    weight, bias = logistic(x @ basis.mT, true, ALMOST_FREE)
    return Linear(_combine(basis, weight), bias)


def _in_span(z: Features, true: Flags, c: float) -> Linear:
    """The weights are a mix of the examples, so a few wide examples can be rotated into fewer features."""
    gram = z @ z.mT
    diagonal = gram.diagonal(dim1=1, dim2=2)
    diagonal += 1e-6 * (1 + diagonal.sum(dim=-1, keepdim=True))  # centred examples are never independent
    rotated = torch.linalg.cholesky(gram)
    weight, bias = _newton(rotated, true, c)
    mix = torch.linalg.solve_triangular(rotated.mT, weight[..., None], upper=True)[..., 0]
    return Linear(_combine(z, mix), bias)


def _newton(z: Features, true: Flags, c: float) -> Linear:
    """Minimise the weighted log loss plus |w|^2 / 2c. The intercept is one more feature, which goes free."""
    z, y = F.pad(z, (0, 1), value=1), true.to(z)
    counts = torch.where(true, 0.5 / y.mean(), 0.5 / (1 - y.mean()))
    ridge = F.pad(z.new_full((z.shape[-1] - 1,), 1 / c), (0, 1))

    def loss(w: Tensor, logits: Tensor) -> Tensor:
        return F.softplus(logits * (1 - 2 * y)) @ counts + w.square() @ ridge / 2

    def hessian(curvature: Tensor, v: Tensor) -> Tensor:
        return _combine(z, curvature * _project(z, v)) + ridge * v

    w, logits = torch.zeros_like(z[:, 0]), torch.zeros_like(z[..., 0])
    enough = TOLERANCE * _combine(z, counts * (logits + 0.5 - y)).norm(dim=-1) + ROUNDING
    for _ in range(NEWTON_STEPS):
        p = logits.sigmoid()
        gradient = _combine(z, counts * (p - y)) + ridge * w
        unfinished = gradient.norm(dim=-1) > enough
        if not unfinished.any():
            break
        step = _conjugate_gradients(partial(hessian, counts * p * (1 - p)), -gradient * unfinished[:, None])
        change, ceiling = _project(z, step), loss(w, logits) * (1 + ROUNDING)
        for _ in range(HALVINGS):
            if not (overshot := loss(w + step, logits + change) > ceiling).any():
                break
            step[overshot], change[overshot] = step[overshot] / 2, change[overshot] / 2
        w, logits = w + step, logits + change
    return Linear(w[:, :-1], w[:, -1])


def _conjugate_gradients(hessian: Callable[[Tensor], Tensor], target: Tensor) -> Tensor:
    """Solve hessian(v) = target for each unit, until a fifth of the residual is left."""
    solution, residual, direction = torch.zeros_like(target), target, target
    start = size = target.square().sum(dim=-1, keepdim=True)
    for _ in range(CONJUGATE_STEPS):
        if not (unfinished := size > start / 25).any():
            break
        bent = hessian(direction)
        along = (direction * bent).sum(dim=-1, keepdim=True)
        length = torch.where(unfinished & (along > 0), size / along, 0)
        solution, residual = solution + length * direction, residual - length * bent
        earlier, size = size, residual.square().sum(dim=-1, keepdim=True)
        direction = residual + torch.where(unfinished, size / earlier, 0) * direction
    return solution


def _project(x: Features, vector: Float[Tensor, "unit width"]) -> Float[Tensor, "unit example"]:
    return (vector[:, None] @ x.mT)[:, 0]


def _combine(x: Features, amounts: Float[Tensor, "unit example"]) -> Float[Tensor, "unit width"]:
    return (amounts[:, None] @ x)[:, 0]
