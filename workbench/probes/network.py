"""A fitted probe of any kind is affine maps with ReLUs between them. A logistic probe has just one."""

from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

Weights = dict[str, Tensor]
"""`weight0` [..., in, out], `bias0` [..., out], `weight1` and so on. The leading axes index the heads."""

Features = Float[Tensor, "unit example width"]


class Linear(NamedTuple):
    """One weight vector and one bias for each unit. Calling it scores activations."""

    weight: Float[Tensor, "unit width"]
    bias: Float[Tensor, " unit"]

    def __call__(self, x: Features) -> Float[Tensor, "unit example"]:
        return project(x, self.weight) + self.bias[:, None]

    def as_network(self) -> Weights:
        return {"weight0": self.weight[..., None], "bias0": self.bias[:, None]}


def project(x: Features, vector: Float[Tensor, "unit width"]) -> Float[Tensor, "unit example"]:
    return (vector[:, None] @ x.mT)[:, 0]


def combine(x: Features, amounts: Float[Tensor, "unit example"]) -> Float[Tensor, "unit width"]:
    return (amounts[:, None] @ x)[:, 0]


def network_logits(
    weights: Weights, z: Float[Tensor, "*head example d_head"]
) -> Float[Tensor, "*head example"]:
    """Each head's log-odds that an example is true."""
    for depth in range(len(weights) // 2):
        if depth:
            z = z.relu_()
        z = torch.matmul(z, weights[f"weight{depth}"]).add_(weights[f"bias{depth}"].unsqueeze(-2))
    return z.squeeze(-1)


def accuracy_of(
    logits: Float[Tensor, "head example"], labels: Float[Tensor, " example"]
) -> Float[Tensor, " head"]:
    return ((logits > 0) == labels.bool()).float().mean(-1)


def losses_of(
    logits: Float[Tensor, "head example"], labels: Float[Tensor, " example"]
) -> Float[Tensor, "head example"]:
    """Binary cross-entropy, in nats."""
    return torch.nn.functional.softplus(logits * (1 - 2 * labels))
