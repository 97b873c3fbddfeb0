"""Truth Forest's orthogonal probes (Chen et al., arXiv:2312.17484), reimplemented from the description.

Each head gets several logistic probes on the Random Peek token, trained together on

    sum_j BCE_j  +  lambda * sum_{i<j} |<w_i, w_j>|  +  mu * sum_j ||w_j||^2.
"""

from dataclasses import dataclass
from numbers import Integral
from typing import TYPE_CHECKING, Any

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import normalize, softplus

from workbench.data.prompt import Prompt
from workbench.probes import logistic
from workbench.probes.activations import Activations, check_activations
from workbench.probes.chunks import Part
from workbench.probes.fitting import Fitted, map_heads
from workbench.probes.lbfgs import minimise
from workbench.probes.maps import HeadMap
from workbench.probes.network import Features
from workbench.result import Result

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

ORTHOGONALITY = 0.05  # lambda
WEIGHT_PENALTY = 1e-4  # mu
ITERATIONS = 20

Probes = Float[Tensor, "head probe feature"]
"""Each probe's weights, and last its intercept."""


def cross_entropy(
    probes: Probes, features: Features, labels: Float[Tensor, " example"]
) -> tuple[Float[Tensor, "head probe"], Probes]:
    """Each BCE_j, a mean over the examples, and its gradient."""
    towards_wrong = 1 - 2 * labels
    odds_of_wrong = (probes.float() @ features.mT).mul_(towards_wrong)
    loss = softplus(odds_of_wrong).sum(-1, dtype=torch.float64)
    gradient = odds_of_wrong.sigmoid_().mul_(towards_wrong) @ features
    return loss / len(labels), gradient.double() / len(labels)


def forest_loss(
    probes: Probes, features: Features, labels: Float[Tensor, " example"]
) -> tuple[Float[Tensor, " head"], Probes]:
    """The objective above, and its gradient."""
    losses, gradient = cross_entropy(probes, features, labels)
    w = probes[..., :-1]
    overlaps = (w @ w.mT).triu(1)
    penalty = ORTHOGONALITY * overlaps.abs().sum((1, 2)) + WEIGHT_PENALTY * w.square().sum((1, 2))
    gradient[..., :-1] += ORTHOGONALITY * (overlaps + overlaps.mT).sign() @ w + 2 * WEIGHT_PENALTY * w
    return losses.sum(1) + penalty, gradient


@dataclass(frozen=True, eq=False, repr=False)
class OrthogonalProbes(Result):
    """Each head's probes, ordered by training loss, and the one axis that they make together."""

    head_map: HeadMap
    """Each head's first probe, with its validation accuracy."""
    axis: Float[Tensor, "layer head d_head"]
    """The unit vector along sum_j exp(-j) w_j / ||w_j||."""
    cosines: Float[Tensor, "layer head probe probe"]
    """Shrinking the weights also lowers the penalty, so these show whether the probes are orthogonal."""
    provenance: dict[str, Any]
    """The model, the data and the settings."""

    @property
    def prompt(self) -> Prompt | None:
        """The format of the examples."""
        return self.head_map.prompt

    def figure(self) -> "Figure":
        """A heat map of the first probes' accuracies."""
        return self.head_map.figure()

    def to_frame(self) -> pd.DataFrame:
        """One row per head, best first, with the largest absolute cosine between two of its probes."""
        frame = self.head_map.to_frame()
        largest = self.cosines.triu(1).abs().amax((-2, -1)).numpy()
        return frame.assign(largest_cosine=largest[frame["layer"], frame["head"]])

    def describe(self) -> str:
        return f"{self.cosines.shape[-1]} a head; {self.head_map.describe()}"


def orthogonal_probes(activations: Activations, *, count: int = 3, seed: int = 0) -> OrthogonalProbes:
    """Fit `count` probes per head, on the training and validation groups that `probe` uses for this seed.

    Args:
        activations: labelled activations, from `collect`.
        count: how many probes each head gets.
        seed: sets the split and the probes' starting weights.
    """
    check_activations(activations)
    d_head = activations.shape[2]
    if not isinstance(count, Integral) or not 1 <= count <= d_head:
        raise ValueError(f"count is {count}, and a head has {d_head} dimensions; give from 1 to {d_head}.")

    def fit(train: Part, held_out: Part) -> Fitted:
        features, mean = logistic.with_intercept(train.z.transpose(0, 1))
        coefficients = fit_orthogonal(features, train.labels, count, seed)
        directions = normalize(coefficients[..., :-1], dim=-1)
        axis = normalize(torch.exp(-torch.arange(count, dtype=directions.dtype)) @ directions, dim=-1)
        geometry = {"axis": axis.float(), "cosines": (directions @ directions.mT).float()}
        return Fitted(logistic.uncentred(coefficients[:, 0], mean).as_network(), others=geometry)

    head_map, geometry = map_heads(
        activations, fit, {"kind": "orthogonal", "count": int(count)}, "peek", seed
    )
    return OrthogonalProbes(head_map, geometry["axis"], geometry["cosines"], head_map.provenance)


def fit_orthogonal(features: Features, labels: Float[Tensor, " example"], count: int, seed: int) -> Probes:
    """Each head's weights and intercepts, lowest training loss first."""
    heads, _, size = features.shape
    generator = torch.Generator().manual_seed(int(seed))
    # The probes start apart, at the scale of torch.nn.Linear's weights; all heads start alike.
    start = (2 * torch.rand(count, size, generator=generator, dtype=torch.float64) - 1) / (size - 1) ** 0.5

    def objective(flat: Tensor) -> tuple[Tensor, Tensor]:
        loss, gradient = forest_loss(flat.view(heads, count, size), features, labels)
        return loss, gradient.flatten(1)

    flat, _ = minimise(objective, start.flatten().repeat(heads, 1), iterations=ITERATIONS, tolerance=1e-8)
    coefficients = flat.view(heads, count, size)
    losses, _ = cross_entropy(coefficients, features, labels)
    return coefficients.take_along_dim(losses.argsort(stable=True)[..., None], dim=1)
