"""The offsets that `learn_shift` trains, in coordinates where any step costs about the same KL.

For a small shift v, KL is about v' F v / 2, where F is the Fisher information of the model's predictions on
ordinary text. With v = F^(-1/2) u, an optimiser that moves u goes far in the directions that such text hardly
notices. F is estimated layer by layer.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from workbench.hooks import HeadShift, Hooks, Intervention, Mask, add, z_site
from workbench.model.classes import Model, logits
from workbench.model.rows import Row
from workbench.passes.run import check_finite, states

DAMPING = 0.1  # of the mean eigenvalue: a few passages cannot show that a direction is free
ROWS_AT_ONCE = 4


@dataclass(frozen=True, eq=False, repr=False)
class PartialShift(HeadShift):
    """Hooks only `layers`, so that the backward pass stops at the first of them."""

    layers: Sequence[int]
    """The blocks that are trained."""
    pointwise = True

    def hooks(self, mask: Mask = None) -> Hooks:
        return [(z_site(layer), partial(add, vector=self.vector[layer], mask=mask)) for layer in self.layers]


@dataclass(frozen=True, eq=False, repr=False)
class Tap(Intervention):
    """Changes nothing, and keeps the heads' outputs of `layers` so that gradients can be taken at them."""

    layers: Sequence[int]
    """The blocks to watch."""
    seen: list[tuple[int, Tensor]] = field(default_factory=list)
    """Each layer and output, as they came."""
    pointwise = True

    def hooks(self, mask: Mask = None) -> Hooks:
        def keep(z: Tensor, hook: Any, layer: int) -> Tensor:
            self.seen.append((layer, z if z.requires_grad else z.clone().requires_grad_()))
            return self.seen[-1][1]

        return [(z_site(layer), partial(keep, layer=layer)) for layer in self.layers]


class Offsets:
    """Trainable coordinates for the `chosen` heads. A random vector of them, u, costs a KL near |u|^2 / 2.

    Args:
        model: a TransformerLens model.
        chosen: the heads that may move.
        text: ordinary text, on which the Fisher information is measured.
        whiten: precondition by it; otherwise only by each activation's spread.
        seed: fixes the tokens that are sampled for it.
    """

    def __init__(
        self, model: Model, chosen: Bool[Tensor, "layer head"], text: Sequence[Row], whiten: bool, seed: int
    ) -> None:
        self.chosen, self.d_head = chosen, model.cfg.d_head
        spreads, fishers = measure(model, chosen, text, seed)
        # In units of each activation's spread, one damping suits every layer.
        fishers = {layer: spread[:, None] * fishers[layer] * spread for layer, spread in spreads.items()}
        self.count = sum(map(len, spreads.values()))
        mean = max(sum(fisher.trace().item() for fisher in fishers.values()) / self.count, 1e-30)
        bases, cost = {}, 0.0
        for layer, spread in spreads.items():
            fisher = fishers.pop(layer) / mean  # Apple's MPS has no eigh
            values, vectors = (
                each.to(fisher) for each in torch.linalg.eigh(fisher.cpu() if fisher.is_mps else fisher)
            )
            gains = (values + DAMPING).rsqrt() if whiten else torch.ones_like(values)
            bases[layer] = spread[:, None] * (vectors * gains) @ vectors.T
            cost += mean * (values * gains**2).sum().item() / self.count
        self.bases = {layer: basis.div_(max(cost, 1e-30) ** 0.5) for layer, basis in bases.items()}
        self.coordinates = [basis.new_zeros(len(basis), requires_grad=True) for basis in bases.values()]

    def shift(self, start: str = "last") -> PartialShift:
        """The shift at the present coordinates. Differentiable.

        Args:
            start: its position rule.
        """
        vector = torch.zeros(*self.chosen.shape, self.d_head)
        for (layer, basis), own in zip(self.bases.items(), self.coordinates, strict=True):
            vector[layer, self.chosen[layer]] = (basis @ own).view(-1, self.d_head).cpu()
        return PartialShift(vector, list(self.bases), start=start)

    def norms(self) -> Float[Tensor, "layer head"]:
        """How far each head has moved, on one scale for all of them."""
        norms = torch.zeros(self.chosen.shape)
        moved = torch.cat([own.detach().cpu() for own in self.coordinates])
        norms[self.chosen] = moved.view(-1, self.d_head).norm(dim=-1)
        return norms


def measure(
    model: Model, chosen: Bool[Tensor, "layer head"], text: Sequence[Row], seed: int
) -> tuple[dict[int, Float[Tensor, " width"]], dict[int, Float[Tensor, "width width"]]]:
    """By layer, the chosen heads' standard deviations on `text`, and their Fisher information per token.

    The latter is the mean outer product of the gradients of the log-probability of tokens that the model
    samples. Products between different positions are left out.

    Args:
        model: a TransformerLens model.
        chosen: the heads to measure.
        text: rows that read all their tokens.
        seed: fixes the sampled tokens.
    """
    generator, layers = torch.Generator().manual_seed(int(seed)), chosen.any(dim=1).nonzero()[:, 0].tolist()
    sums, squares, products = (dict.fromkeys(layers, torch.tensor(0.0)) for _ in range(3))
    draws = [torch.rand(len(row.read), 1, generator=generator) for row in text]
    for batch in _unshared_batches(text):
        tap = Tap(layers)
        [(hidden, _)] = states(model, [text[number] for number in batch], [tap])
        final = hidden.detach().requires_grad_()
        for own, number in zip(final.chunk(len(batch)), batch, strict=True):  # one row's logits at a time
            logprobs = check_finite(logits(model, own)).log_softmax(dim=-1)
            logprobs.gather(1, _sampled(logprobs, draws[number])).sum().backward()
        gradients = torch.autograd.grad(hidden, [z for _, z in tap.seen], final.grad)
        for (layer, output), slope in zip(tap.seen, gradients, strict=True):
            z, gradient = (
                each.detach().flatten(0, 1)[:, chosen[layer]].flatten(1).float() for each in (output, slope)
            )
            sums[layer] = sums[layer] + z.sum(dim=0)
            squares[layer] = squares[layer] + z.square().sum(dim=0)
            products[layer] = products[layer] + gradient.T @ gradient
    tokens = sum(len(row.read) for row in text)
    spreads = {
        layer: (squares[layer] / tokens - (sums[layer] / tokens) ** 2).clamp(min=0).sqrt() for layer in layers
    }
    return spreads, {layer: product.div_(tokens) for layer, product in products.items()}


def _sampled(
    logprobs: Float[Tensor, "token vocab"], draws: Float[Tensor, "token 1"]
) -> Int[Tensor, "token 1"]:
    cumulative = logprobs.detach().exp().cumsum(dim=-1)
    return torch.searchsorted(cumulative, draws.to(cumulative) * cumulative[:, -1:])


def _unshared_batches(rows: Sequence[Row]) -> Iterator[list[int]]:
    """Rows of one length and different first tokens: padding or a shared token would distort the moments."""
    waiting = list(range(len(rows)))
    while waiting:
        alike = [number for number in waiting if len(rows[number].ids) == len(rows[waiting[0]].ids)]
        batch = list({rows[number].ids[0]: number for number in alike}.values())[:ROWS_AT_ONCE]
        waiting = [number for number in waiting if number not in batch]
        yield batch
