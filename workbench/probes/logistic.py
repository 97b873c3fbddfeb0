"""Logistic regression for many units at once, by Newton's method, with scikit-learn's objective:

    sum_i count_i * BCE(<w, x_i> + b, y_i)  +  ||w||^2 / 2C.

The intercept b is not penalised. It is kept as the coefficient of a last feature that is always 1.
"""

import warnings
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import softplus

HEADS_AT_ONCE = 27  # every iteration reads their features twice, so these should stay in the CPU's cache
NEWTON_STEPS, CONJUGATE_STEPS, HALVINGS = 100, 100, 20
TOLERANCE = 3e-6  # a unit is finished when a step gains less than this share of its loss
NARROW = 100  # up to this many features, the Hessian is always worth forming
WIDE = 256  # more features than any head has: the residual stream

Features = Float[Tensor, "unit example width"]
PerExample = Float[Tensor, " example"]
Coefficients = Float[Tensor, "unit feature"]
Hessian = Float[Tensor, "unit feature feature"]


class Linear(NamedTuple):
    """One weight vector and one bias for each unit. Calling it scores activations."""

    weight: Float[Tensor, "unit width"]
    bias: Float[Tensor, " unit"]

    def __call__(self, x: Features) -> Float[Tensor, "unit example"]:
        return project(x, self.weight) + self.bias[:, None]

    def as_network(self) -> dict[str, Tensor]:
        return {"weight0": self.weight[..., None], "bias0": self.bias[:, None]}


def project(x: Features, vector: Float[Tensor, "unit width"]) -> Float[Tensor, "unit example"]:
    return (vector[:, None] @ x.mT)[:, 0]


def combine(x: Features, amounts: Float[Tensor, "unit example"]) -> Float[Tensor, "unit width"]:
    return (amounts[:, None] @ x)[:, 0]


def fit_logistic(x: Features, y: PerExample, c: float, counts: PerExample, standardised: bool) -> Linear:
    """One probe for each unit. Wide features that are `standardised` seldom need a preconditioner."""
    (_, examples, width), (x, mean) = x.shape, with_intercept(x)
    if width <= max(WIDE, 2 * examples if standardised else examples):
        return uncentred(_newton(x, y, c, counts, standardised), mean)

    # The penalty keeps w in the span of the examples, so a few wide ones can be rotated into fewer features.
    wide = x[..., :-1] if standardised else x[..., :-1].double()
    gram = wide @ wide.mT
    diagonal = gram.diagonal(dim1=1, dim2=2)
    diagonal += 8 * torch.finfo(gram.dtype).eps * (1 + diagonal.sum(-1, keepdim=True))  # centred: singular
    rotated = torch.linalg.cholesky(gram)
    small = _newton(torch.cat([rotated.float(), x[..., -1:]], dim=2), y, c, counts, standardised)
    mix = torch.linalg.solve_triangular(rotated.mT, small[:, :-1, None].to(rotated), upper=True)[..., 0]
    return uncentred(torch.cat([combine(wide, mix), small[:, -1:]], dim=1), mean)


def with_intercept(x: Features) -> tuple[Features, Float[Tensor, "unit width"]]:
    """Centred features with a last one that is always 1, and the mean that was taken off.

    The intercept is free, so centring leaves the optimum as it is; it keeps float32 sums accurate.
    """
    mean = x.mean(1)
    return torch.cat([x - mean[:, None], torch.ones_like(x[..., :1])], dim=2), mean


def uncentred(coefficients: Coefficients, mean: Float[Tensor, "unit width"]) -> Linear:
    """The same probes, for activations as they come."""
    weight = coefficients[:, :-1].float()
    return Linear(weight, (coefficients[:, -1] - (weight.double() * mean).sum(-1)).float())


def _newton(x: Features, y: PerExample, c: float, counts: PerExample, standardised: bool) -> Coefficients:
    """Each step is solved by conjugate gradients. An earlier Hessian preconditions them while it serves."""
    units, _, size = x.shape
    ridge, towards_wrong = x.new_tensor([1 / c] * (size - 1) + [0]), 1 - 2 * y

    def loss_at(w: Tensor, logits: Tensor) -> Tensor:
        return softplus(logits * towards_wrong) @ counts + w.square() @ ridge / 2

    solved, unfinished = x.new_zeros(units, size), torch.arange(units)
    w, logits = solved.clone(), torch.zeros_like(x[..., 0])
    loss, inverse, stale = loss_at(w, logits), None, size <= NARROW or not standardised
    for number in range(1, NEWTON_STEPS + 1):
        wrong = (logits * towards_wrong).sigmoid_()
        gradient = combine(x, wrong * (counts * towards_wrong)) + ridge * w
        curvature = (1 - wrong).mul_(wrong).mul_(counts)
        inverse = _inverse_hessian(x, curvature, ridge) if stale else inverse
        step, change, iterations = _conjugate_gradients(x, curvature, ridge, inverse, -gradient)
        # A fresh Hessian costs about as much as one iteration for every 32 features.
        stale = iterations >= (CONJUGATE_STEPS if inverse is None else max(8, size // 32))
        stale |= size <= NARROW and number % 4 == 0  # with outliers, an old one misjudges what is left
        going = -(gradient * step).sum(-1) > TOLERANCE * loss
        for _ in range(HALVINGS):
            trial = loss_at(w + step, logits + change)
            if not (overshot := trial > loss * (1 + TOLERANCE)).any():
                break
            step[overshot], change[overshot] = step[overshot] / 2, change[overshot] / 2
        w, logits, loss = w + step, logits + change, trial
        solved[unfinished] = w
        if not going.any():
            return solved
        if 2 * going.sum() <= len(going):  # dropping the finished units pays for the copy
            unfinished, x, w, logits, loss = (each[going] for each in (unfinished, x, w, logits, loss))
            inverse = None if inverse is None else inverse[going]
    warnings.warn(f"The logistic probes of {int(going.sum())} units did not converge.", stacklevel=2)
    return solved


def _conjugate_gradients(
    x: Features, curvature: Tensor, ridge: Tensor, inverse: Hessian | None, target: Coefficients
) -> tuple[Coefficients, Float[Tensor, "unit example"], int]:
    """Solve (X' diag(curvature) X + diag(ridge)) v = target, until a fifth of the residual is left.

    Returns v, its change to the logits, and the number of iterations.
    """
    solution, change, iterations = torch.zeros_like(target), torch.zeros_like(curvature), 0
    residual, direction = target, target if inverse is None else combine(inverse, target)
    start = size = (residual * direction).sum(-1, keepdim=True)
    while iterations < CONJUGATE_STEPS and (unfinished := size > start / 25).any():
        moved = project(x, direction)
        bent = combine(x, curvature * moved) + ridge * direction
        along = (direction * bent).sum(-1, keepdim=True)
        length = torch.where(unfinished & (along > 0), size / along, 0)
        solution.addcmul_(length, direction)
        change.addcmul_(length, moved)
        residual = residual - length * bent
        downhill = residual if inverse is None else combine(inverse, residual)
        earlier, size = size, (residual * downhill).sum(-1, keepdim=True)
        direction = downhill + torch.where(unfinished, size / earlier, 0) * direction
        iterations += 1
    return solution, change, iterations


def _inverse_hessian(x: Features, curvature: Float[Tensor, "unit example"], ridge: Tensor) -> Hessian:
    weighted = x * curvature.clamp(min=1e-12).sqrt()[..., None]
    hessian = (weighted.mT @ weighted).double()
    # Rounding must not make the Hessian of large, collinear features indefinite.
    rounding = 2 * len(ridge) * torch.finfo(x.dtype).eps
    hessian.diagonal(dim1=1, dim2=2).mul_(1 + rounding).add_(ridge)
    return torch.cholesky_inverse(torch.linalg.cholesky(hessian)).float()
