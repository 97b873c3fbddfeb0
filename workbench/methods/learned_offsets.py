"""The offsets that `learn_shift` trains, in coordinates where any step costs about the same KL.

For a small shift v, KL is about v' F v / 2, where F is the Fisher information of the model's predictions on
ordinary text. With v = F^(-1/2) u, an optimiser that moves u goes far in the directions that such text hardly
notices. F is estimated layer by layer.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from workbench.hooks import HeadShift, Hooks, Intervention, Mask, add, z_site
from workbench.model.classes import Model, logits
from workbench.model.rows import Row
from workbench.passes.run import check_finite, states

DAMPING = 0.1  # of the mean eigenvalue: a few passages cannot show that a direction is free

Chosen = Bool[Tensor, "layer head"]


@dataclass(frozen=True, eq=False, repr=False)
class PartialShift(HeadShift):
    """Hooks only `layers`, so that the backward pass stops at the first of them."""

    layers: Sequence[int]
    pointwise = True

    def hooks(self, mask: Mask = None) -> Hooks:
        return [(z_site(layer), partial(add, vector=self.vector[layer], mask=mask)) for layer in self.layers]


class HeadRecorder(Intervention):
    """Changes nothing, and keeps the heads' outputs of `layers` so that gradients can be taken at them."""

    pointwise = True

    def __init__(self, layers: Sequence[int]) -> None:
        self.layers, self.outputs = layers, dict[int, Tensor]()

    def hooks(self, mask: Mask = None) -> Hooks:
        def keep(z: Tensor, hook: Any, layer: int) -> Tensor:
            self.outputs[layer] = z if z.requires_grad else z.clone().requires_grad_()
            return self.outputs[layer]

        return [(z_site(layer), partial(keep, layer=layer)) for layer in self.layers]


class Offsets:
    """Trainable coordinates for the `chosen` heads. A random vector of them, u, costs a KL near |u|^2 / 2."""

    def __init__(self, model: Model, chosen: Chosen, text: Sequence[Row], whiten: bool, seed: int) -> None:
        self.chosen, self.d_head = chosen, model.cfg.d_head
        spreads, fishers = fisher_information(model, chosen, text, seed)
        # In units of each activation's spread, one damping suits every layer.
        fishers = {layer: spread[:, None] * fishers[layer] * spread for layer, spread in spreads.items()}
        self.count = sum(map(len, spreads.values()))
        mean = max(sum(fisher.trace().item() for fisher in fishers.values()) / self.count, 1e-30)
        bases, cost = {}, 0.0
        for layer, spread in spreads.items():
            fisher = fishers.pop(layer) / mean
            eigen = torch.linalg.eigh(fisher.cpu() if fisher.is_mps else fisher)  # Apple's MPS has no eigh
            values, vectors = (each.to(fisher) for each in eigen)
            gains = (values + DAMPING).rsqrt() if whiten else torch.ones_like(values)
            bases[layer] = spread[:, None] * (vectors * gains) @ vectors.T
            cost += mean * (values * gains**2).sum().item() / self.count
        self.bases = {layer: basis.div_(max(cost, 1e-30) ** 0.5) for layer, basis in bases.items()}
        self.coordinates = [basis.new_zeros(len(basis), requires_grad=True) for basis in bases.values()]

    def shift(self, start: str = "last") -> PartialShift:
        """The shift at the present coordinates. Differentiable."""
        vector = torch.zeros(*self.chosen.shape, self.d_head)
        for (layer, basis), own in zip(self.bases.items(), self.coordinates, strict=True):
            vector[layer, self.chosen[layer]] = (basis @ own).view(-1, self.d_head).cpu()
        return PartialShift(vector, list(self.bases), start=start)

    def most_moved(self, k: int) -> Chosen:
        """The `k` heads that have moved furthest in these coordinates, which have one scale for all."""
        norms, top = torch.zeros(self.chosen.shape), torch.zeros_like(self.chosen)
        moved = torch.cat([own.detach().cpu() for own in self.coordinates])
        norms[self.chosen] = moved.view(-1, self.d_head).norm(dim=-1)
        top.view(-1)[norms.flatten().topk(k).indices] = True
        return top


def fisher_information(
    model: Model, chosen: Chosen, text: Sequence[Row], seed: int
) -> tuple[dict[int, Float[Tensor, " width"]], dict[int, Float[Tensor, "width width"]]]:
    """By layer, the chosen heads' standard deviations on `text`, and their Fisher information per token.

    The latter is the mean outer product of the gradients of the log-probability of tokens that the model
    samples. Products between different positions are left out.
    """
    generator, layers = torch.Generator().manual_seed(int(seed)), chosen.any(dim=1).nonzero()[:, 0].tolist()
    sums, squares, products = (dict.fromkeys(layers, torch.tensor(0.0)) for _ in range(3))
    for row in text:
        recorder = HeadRecorder(layers)
        [(hidden, _)] = states(model, [row], [recorder])
        logprobs = check_finite(logits(model, hidden)).log_softmax(dim=-1)
        cumulative = logprobs.detach().exp().cumsum(-1)
        draws = torch.rand(len(hidden), 1, generator=generator).to(cumulative)
        sampled = torch.searchsorted(cumulative, draws * cumulative[:, -1:])
        slopes = torch.autograd.grad(logprobs.gather(1, sampled).sum(), list(recorder.outputs.values()))
        for (layer, output), slope in zip(recorder.outputs.items(), slopes, strict=True):
            z, gradient = (each.detach()[0, :, chosen[layer]].flatten(1).float() for each in (output, slope))
            sums[layer] = sums[layer] + z.sum(dim=0)
            squares[layer] = squares[layer] + z.square().sum(dim=0)
            products[layer] = products[layer] + gradient.T @ gradient
    tokens = sum(len(row.read) for row in text)
    spreads = {at: (squares[at] / tokens - (sums[at] / tokens) ** 2).clamp(min=0).sqrt() for at in layers}
    return spreads, {layer: product.div_(tokens) for layer, product in products.items()}
