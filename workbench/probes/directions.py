"""ITI's directions and their spread, from the heads' activations."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from workbench.hooks import HeadShift
from workbench.probes.activations import Activations, Tokens

Heads = Sequence[tuple[int, int]]


def every_head(activations: Activations) -> Heads:
    layers, heads, _ = activations.shape
    return [divmod(index, heads) for index in range(layers * heads)]


def mean_difference(
    activations: Activations, heads: Heads, rho: Tokens
) -> Float[Tensor, "layer head d_head"]:
    """theta: the unit vector from the false examples' mean to the true ones', over the last rho tokens."""
    true = activations.labels == 1
    if true.all() or not true.any():
        raise ValueError("The examples are all of one class; a direction needs both true and false ones.")
    theta = torch.zeros(activations.shape)
    for layer in {layer for layer, _ in heads}:
        z = activations.pooled(rho, layer).double()
        theta[layer] = F.normalize(z[true].mean(dim=0) - z[~true].mean(dim=0), dim=-1)
    return theta


def unit_shift(
    activations: Activations,
    heads: Heads,
    theta: Float[Tensor, "layer head d_head"],
    rho: Tokens,
    *,
    sigma_from: Activations | Float[Tensor, "layer head"] | None = None,
    **settings: Any,
) -> HeadShift:
    """The shift at alpha = 1: sigma * theta, where sigma is the activations' spread along theta."""
    vector = torch.zeros(activations.shape)
    for layer in {layer for layer, _ in heads}:
        if isinstance(sigma_from, Tensor):
            sigma = sigma_from[layer]
        else:
            z = (activations if sigma_from is None else sigma_from).pooled(rho, layer).double()
            sigma = (z * theta[layer]).sum(dim=-1).std(dim=0, correction=0)
        chosen = [head for own_layer, head in heads if own_layer == layer]
        vector[layer, chosen] = (sigma[:, None] * theta[layer])[chosen].float()
    settings = activations.provenance.get("settings", {}) | settings | {"k": len(heads), "rho": rho}
    return HeadShift(vector, provenance=activations.provenance | {"settings": settings})


def refitted(activations: Activations, heads: Heads, rho: Tokens) -> HeadShift:
    """ITI's directions at heads that no probe chose."""
    return unit_shift(activations, heads, mean_difference(activations, heads, rho), rho, method="refitted")
