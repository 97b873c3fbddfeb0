"""Logistic regression for every head at once, with scikit-learn's default objective:
the summed cross-entropy plus ||w||^2 / 2, and an intercept that is not penalised."""

import warnings

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from workbench.probes.lbfgs import minimise
from workbench.probes.network import Weights

HEADS_AT_ONCE = 27  # every iteration reads their features twice, so these should stay in the CPU's cache
ROUNDS = 50
ITERATIONS_PER_ROUND = 10
TOLERANCE = 1e-8
WIDE = 256  # more features than any head has: the residual stream
FEATURES_PER_ITERATION = 16  # a fresh Hessian costs about one iteration for this many features


def fit_logistic(z: Float[Tensor, "example head d_head"], labels: Float[Tensor, " example"]) -> Weights:
    """L-BFGS, preconditioned by the Hessian, so that correlated and unscaled features cost no more steps.

    Most heads finish in one round. Nearly separable ones, whose Hessian changes much on the way, go on
    with a fresh one.
    """
    examples, _, width = z.shape
    if width > max(examples, WIDE):
        return _fit_in_span(z, labels)
    features, mean = with_intercept(z)
    coefficients = features.new_zeros(features.shape[:2], dtype=torch.float64)
    unfinished = torch.arange(len(features))
    for _ in range(ROUNDS):
        coefficients[unfinished], finished = _improve(coefficients[unfinished], features, labels)
        if finished.all():
            break
        unfinished, features = unfinished[~finished], features[~finished]
    else:
        warnings.warn(f"The logistic probes of {len(unfinished)} heads did not converge.", stacklevel=2)
    return uncentred(coefficients, mean)


def _fit_in_span(z: Float[Tensor, "example head width"], labels: Float[Tensor, " example"]) -> Weights:
    """The same probes from a smaller Hessian: the penalty keeps the weights in the span of the examples."""
    mean = z.mean(0)
    basis, coordinates = torch.linalg.qr((z - mean).permute(1, 2, 0))
    small = fit_logistic(coordinates.permute(2, 0, 1), labels)
    return uncentred(torch.cat([(basis @ small["weight0"])[..., 0], small["bias0"]], dim=1).double(), mean)


def with_intercept(
    z: Float[Tensor, "example head d_head"],
) -> tuple[Float[Tensor, "head feature example"], Float[Tensor, "head d_head"]]:
    """Centred features with a last one that is always 1, and the mean that was taken off.

    The intercept is free, so centring leaves the optimum as it is; it keeps float32 sums accurate.
    """
    examples, heads, d_head = z.shape
    mean = z.mean(0)
    features = z.new_empty(heads, examples, d_head + 1)
    torch.sub(z.transpose(0, 1), mean[:, None], out=features[..., :-1])
    features[..., -1] = 1
    return features.mT, mean


def uncentred(coefficients: Float[Tensor, "head feature"], mean: Float[Tensor, "head d_head"]) -> Weights:
    """The same probes, for activations as they come."""
    weight = coefficients[:, :-1].float()
    bias = coefficients[:, -1] - (weight.double() * mean).sum(-1)
    return {"weight0": weight[..., None], "bias0": bias[:, None].float()}


def cross_entropy(
    coefficients: Float[Tensor, "head probe feature"],
    features: Float[Tensor, "head feature example"],
    labels: Float[Tensor, " example"],
) -> tuple[Float[Tensor, "head probe"], Float[Tensor, "head probe feature"]]:
    """The cross-entropy summed over examples, and its gradient."""
    towards_wrong = 1 - 2 * labels
    odds_of_wrong = (coefficients.float() @ features).mul_(towards_wrong)
    loss = torch.nn.functional.softplus(odds_of_wrong).sum(-1, dtype=torch.float64)
    gradient = odds_of_wrong.sigmoid_().mul_(towards_wrong) @ features.mT
    return loss, gradient.double()


def inverse_hessian(
    coefficients: Float[Tensor, "head feature"],
    features: Float[Tensor, "head feature example"],
    ridge: Float[Tensor, " feature"],
) -> Float[Tensor, "head feature feature"]:
    """Of the summed cross-entropy plus sum(ridge * coefficients^2) / 2."""
    if coefficients.any():
        # sqrt(p (1 - p)), kept away from underflow.
        weighted = features / (2 * torch.cosh((coefficients[:, None].float() @ features).clamp(-30, 30) / 2))
        hessian = (weighted @ weighted.mT).double()
    else:
        hessian = (features @ features.mT).double() / 4
    # Rounding must not make the Hessian of large, collinear features indefinite.
    rounding = 2 * len(ridge) * torch.finfo(features.dtype).eps
    hessian.diagonal(dim1=1, dim2=2).mul_(1 + rounding).add_(ridge)
    return torch.cholesky_inverse(torch.linalg.cholesky(hessian))


def _improve(
    start: Float[Tensor, "head feature"],
    features: Float[Tensor, "head feature example"],
    labels: Float[Tensor, " example"],
) -> tuple[Float[Tensor, "head feature"], Bool[Tensor, " head"]]:
    ridge = torch.ones_like(start[0])
    ridge[-1] = 0
    inverse = inverse_hessian(start, features, ridge)

    def objective(coefficients: Tensor) -> tuple[Tensor, Tensor]:
        loss, gradient = cross_entropy(coefficients[:, None], features, labels)
        return loss[:, 0] + (ridge * coefficients**2).sum(-1) / 2, gradient[:, 0] + ridge * coefficients

    return minimise(
        objective,
        start,
        iterations=len(ridge) // FEATURES_PER_ITERATION if len(ridge) > WIDE + 1 else ITERATIONS_PER_ROUND,
        tolerance=TOLERANCE,
        precondition=lambda gradient: (gradient[:, None] @ inverse)[:, 0],
    )
