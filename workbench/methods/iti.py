"""Inference-time intervention: ITI (Li et al., arXiv:2306.03341) and NL-ITI (arXiv:2403.18680).

The equations have NL-ITI's numbers. x is a head's output, and <x>_n its mean over an answer's last n tokens.
A probe of each head ranks the heads, and does nothing else:

    ITI     p = sigmoid(<w, x>)     (1)          `probe(activations, "logistic")`, and rho = 1
    NL-ITI  p = MLP(<x>_tau)        (4), (5)     `probe(activations, "mlp", tau=4)`, and rho = 6

The top K heads then get a constant, which the hook function `add` puts on their output:

    x <- x + alpha * sigma * theta  (2)
"""

from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor

from workbench.evaluate.drift import Text
from workbench.hooks import HeadShift
from workbench.methods.contract import with_strength
from workbench.methods.dim import mean_difference
from workbench.methods.heads import Heads, Ranking, choose_heads
from workbench.model.classes import Model
from workbench.passes.capture import check_activations
from workbench.probes import Activations, CausalMap, HeadMap, Tokens

Outputs = Float[Tensor, "example head d_head"]
"""<x>_rho, for the heads of one layer."""


def direction(x: Outputs, true: Bool[Tensor, " example"]) -> Float[Tensor, "head d_head"]:
    """theta, equations 3 and 6: the unit vector from the false answers' mean to the true answers'.

    The paper prints one mean over all answers. Both authors' code takes this difference.
    """
    return F.normalize(mean_difference(x, true), dim=-1)


def spread(x: Outputs, theta: Float[Tensor, "head d_head"]) -> Float[Tensor, " head"]:
    """sigma in equation 2: the standard deviation of all the answers' outputs along theta."""
    return (x.double() * theta).sum(dim=-1).std(dim=0, correction=0)


def shift(
    sigma: Float[Tensor, "layer head"], theta: Float[Tensor, "layer head d_head"], top: Heads
) -> Float[Tensor, "layer head d_head"]:
    """The last term of equation 2 at alpha = 1: sigma * theta in the top heads, and zero in the others."""
    vector, at = torch.zeros(theta.shape), tuple(zip(*top, strict=True))
    vector[at] = (sigma[at][:, None] * theta[at]).float()
    return vector


def iti(
    model: Model,
    activations: Activations,
    heads: Ranking,
    *,
    k: int | None = None,
    rho: Tokens = 1,
    alpha: float | None = None,
    kl: float | None = None,
    text: Text = "prose",
    start: str = "last",
    sigma_from: Activations | Float[Tensor, "layer head"] | None = None,
) -> HeadShift:
    """Shift the top `k` heads by alpha * sigma * theta. It warns if no head of the map is above luck.

    Args:
        model: a TransformerLens model.
        activations: the heads' outputs on labelled examples, from `collect`.
        heads: a map that ranks the heads, or a list of (layer, head) pairs.
        k: how many heads to shift. By default 4.5% of them.
        rho: the directions are means over this many last tokens of each answer.
        alpha: the strength, in standard deviations of each head along its direction.
        kl: the strength instead as its cost on `text`, in nats per token. With neither, it is 0.4.
        text: ordinary text for the KL: a name, a path or a list of passages.
        start: the first steered position: "last", "c-2", "c+2" or "all".
        sigma_from: other activations on which to measure sigma, or sigma itself.
    """
    check_activations(model, activations)
    if isinstance(sigma_from, Activations):
        check_activations(model, sigma_from)
    top = choose_heads(activations, heads, k)
    settings: dict[str, Any] = {"probe": "causal" if isinstance(heads, CausalMap) else None, "tau": None}
    if isinstance(heads, HeadMap):
        heads.warn_if_luck()
        settings = {"probe": heads.kind, "tau": heads.tau, "seed": heads.seed}
        settings |= {"hidden": heads.hidden, "recipe": heads.recipe} if heads.kind == "mlp" else {}
    settings |= {"method": "iti", "sigma_on_follow_up": sigma_from is not None}
    unit = unit_shift(activations, top, rho, sigma_from=sigma_from, **settings)
    return with_strength(model, unit.starting(start), alpha, kl, text)


def unit_shift(
    activations: Activations,
    heads: Heads,
    rho: Tokens,
    theta: Float[Tensor, "layer head d_head"] | None = None,
    *,
    sigma_from: Activations | Float[Tensor, "layer head"] | None = None,
    **settings: Any,
) -> HeadShift:
    """The shift at alpha = 1, along ITI's own directions or along `theta`. `settings` go on its record."""
    theta = directions(activations, heads, rho) if theta is None else theta
    measured_on = activations if sigma_from is None else sigma_from
    sigma = measured_on if isinstance(measured_on, Tensor) else spreads(measured_on, heads, rho, theta)
    settings = activations.provenance.get("settings", {}) | settings | {"k": len(heads), "rho": rho}
    record = activations.provenance | {"settings": settings}
    return HeadShift(
        shift(sigma, theta, heads), prompt=activations.prompt, seen=activations.seen, provenance=record
    )


def directions(activations: Activations, heads: Heads, rho: Tokens) -> Float[Tensor, "layer head d_head"]:
    """theta in the layers of `heads`. The layers are read one by one, as all may not fit in memory."""
    theta = torch.zeros(activations.shape)
    for layer in {layer for layer, _ in heads}:
        theta[layer] = direction(activations.pooled(rho, layer), activations.labels == 1)
    return theta


def spreads(
    activations: Activations, heads: Heads, rho: Tokens, theta: Float[Tensor, "layer head d_head"]
) -> Float[Tensor, "layer head"]:
    """sigma in the layers of `heads`."""
    sigma = torch.zeros(activations.shape[:2], dtype=torch.float64)
    for layer in {layer for layer, _ in heads}:
        sigma[layer] = spread(activations.pooled(rho, layer), theta[layer])
    return sigma
