"""Pooled activations for the probes, a few layers at a time, so that memory stays small."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from workbench.probes.activations import Activations, Tokens
from workbench.probes.slab import Slab

CHUNK_BUDGET = 2**28  # bytes of pooled activations in memory at a time, unless one layer alone is more
BATCHED_ALLOWANCE = 2.25  # a probe that trains in batches may take this many budgets
DISK_PAYS_FROM = 3  # reading batches from a file pays if it lets over this many times the heads share a step
WRITTEN_AT_ONCE = 2**24  # bytes
USUAL_WIDTH = 64  # wider units are fitted fewer at a time


class Part(NamedTuple):
    """The training or the validation examples, on the heads of a few layers."""

    z: Any
    """[example, head, d_head]: a tensor, or for a probe that trains in batches perhaps `OnDisk`."""
    labels: Float[Tensor, " example"]
    groups: Int[Tensor, " example"]
    """Each example's group, numbered in a shuffled order."""


class OnDisk:
    """Pooled activations in a temporary file, from which batches are taken as from a tensor."""

    def __init__(self, activations: Activations, tau: Tokens, layers: range) -> None:
        _, heads, d_head = activations.shape
        self.shape = (len(activations), len(layers) * heads, d_head)
        self._slab = Slab.empty((1, len(activations), 1, *self.shape[1:]), budget=0)
        block = max(1, WRITTEN_AT_ONCE // (self.shape[1] * d_head * torch.float32.itemsize))
        buffer = torch.empty(block * self.shape[1] * d_head, dtype=torch.float32)
        for first in range(0, len(activations), block):
            rows = slice(first, first + block)
            self._slab.write(0, rows, _pooled(_some(activations, rows), tau, layers, buffer)[:, None])

    def index_select(self, dim: int, rows: Int[Tensor, " row"]) -> Float[Tensor, "row head d_head"]:
        return self._slab.read(0, rows)[:, 0]


def chunks(
    activations: Activations,
    tau: Tokens,
    is_train: Bool[Tensor, " example"],
    groups: Int[Tensor, " example"],
    heads_at_once: int,
    batched: bool,
) -> Iterator[tuple[Part, Part]]:
    """Training and validation examples, a few layers at a time. Each chunk overwrites the one before.

    A step of a `batched` probe has a fixed cost, so with fewer heads at once more data would cost more than
    its share. It gets more memory, and when that is far too little its training examples go to a file.
    """
    (layers, heads, d_head), labels = activations.shape, activations.labels.float()
    train, held_out = (_some(activations, rows.numpy()) for rows in (is_train, ~is_train))
    wanted = min(layers, heads_at_once * USUAL_WIDTH // (heads * max(d_head, USUAL_WIDTH)))
    budget = int(CHUNK_BUDGET * BATCHED_ALLOWANCE) if batched else CHUNK_BUDGET
    room = budget // (heads * d_head * torch.float32.itemsize)
    on_disk = batched and wanted > DISK_PAYS_FROM * max(1, room // len(activations))
    in_memory = len(held_out) if on_disk else len(activations)
    size = max(1, min(wanted, room // in_memory))

    buffer = torch.empty(in_memory * size * heads * d_head, dtype=torch.float32)
    first_part, rest = buffer.tensor_split([len(held_out) * size * heads * d_head])
    for first in range(0, layers, size):
        some = range(layers)[first : first + size]
        z = OnDisk(train, tau, some) if on_disk else _pooled(train, tau, some, rest)
        held_out_z = _pooled(held_out, tau, some, first_part)
        yield (
            Part(z, labels[is_train], groups[is_train]),
            Part(held_out_z, labels[~is_train], groups[~is_train]),
        )


def _some(activations: Activations, rows: np.ndarray | slice) -> Activations:
    return replace(activations, examples=activations.examples.iloc[rows])


def _pooled(
    activations: Activations, tau: Tokens, layers: range, buffer: Tensor
) -> Float[Tensor, "example head d_head"]:
    """The heads of these layers side by side, in the start of `buffer`."""
    _, heads, d_head = activations.shape
    z = buffer[: len(activations) * len(layers) * heads * d_head].view(len(activations), -1, d_head)
    for layer, target in zip(layers, z.split(heads, dim=1), strict=True):
        pooled = activations.pooled(tau, layer)
        if not pooled.sum().isfinite():
            raise ValueError(
                f"The activations of layer {layer} hold NaN or infinity; "
                "collect them again with the model in float32 or bfloat16."
            )
        target.copy_(pooled)
    return z
