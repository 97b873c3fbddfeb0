"""A transformer's blocks, run straight from its weights so that the caller can supply the attention.

TransformerLens always builds the whole attention pattern, and cannot skip layers or positions. No weight is
copied, so an edit to the model always counts.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float, Int
from torch import Tensor

from workbench.passes.edits import Edits, Points

Function = Callable[[Tensor], Tensor]
Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]
"""(layer, queries, keys, values) -> z, each of them [batch, pos, head, d_head]."""

Rotary = dict[str, tuple[Tensor, Tensor]]
"""Cosines and sines, by the kind of layer."""


def unchanged(x: Tensor) -> Tensor:
    """Stands for a part that a family lacks."""
    return x


@dataclass(frozen=True, kw_only=True)
class Block:
    """One layer's parts, under TransformerLens' names. Families differ in the optional ones."""

    ln1: Function
    q: Function
    k: Function
    v: Function
    o: Function
    ln2: Function
    up: Function
    activation: Function
    down: Function
    scale: float
    """Of the attention scores."""
    gate: Function | None = None
    q_norm: Function = unchanged
    k_norm: Function = unchanged
    ln1_post: Function = unchanged
    ln2_post: Function = unchanged
    cap: float | None = None
    """A soft cap on the attention scores."""
    window: int | None = None
    """How many tokens a query sees, its own included."""
    kind: str = ""
    """Layers of one kind have the same rotary factors."""

    def mlp(self, x: Tensor) -> Tensor:
        """What the MLP writes to the residual stream `x`."""
        normed = self.ln2(x)
        neurons = self.activation((self.gate or self.up)(normed))
        if self.gate:
            neurons = neurons * self.up(normed) if torch.is_grad_enabled() else neurons.mul_(self.up(normed))
        return self.ln2_post(self.down(neurons))

    def pattern(self, scores: Tensor, bias: Tensor) -> Tensor:
        """Attention weights from scaled scores and an additive mask."""
        masked = bias.add((scores / self.cap).tanh_(), alpha=self.cap) if self.cap else scores + bias
        return masked.softmax(dim=-1)


@dataclass(frozen=True, kw_only=True)
class Stack:
    """A model up to its last block's output."""

    points: Points
    blocks: Sequence[Block]
    heads: int
    kv_heads: int
    d_head: int
    like: Tensor
    """A weight, for its dtype and device."""
    token_embedding: Function
    position_embedding: Function | None
    rotary: dict[str, Callable[[Tensor], tuple[Tensor, Tensor]]]
    """For each kind of layer, a function from positions to cosines and sines."""
    parallel: bool
    """Whether the MLP reads the block's input, as in Pythia, and not what attention has made of it."""

    def embed(
        self, tokens: Int[Tensor, "batch pos"], positions: Int[Tensor, "batch pos"]
    ) -> tuple[Float[Tensor, "batch pos d_model"], Rotary]:
        """The first block's input, and the rotary factors for these positions."""
        positions, rotary = positions.to(self.like.device), {}
        x = self.token_embedding(tokens.to(self.like.device))
        for kind, factors in self.rotary.items():
            cos, sin = factors(positions)
            first, second = sin.chunk(2, dim=-1)
            rotary[kind] = cos[:, :, None], torch.cat([-first, second], dim=-1)[:, :, None]
        return x + self.position_embedding(positions) if self.position_embedding else x, rotary

    def block(
        self,
        layer: int,
        x: Float[Tensor, "batch pos d_model"],
        rotary: Rotary,
        attend: Attend,
        edit: Edits,
        wanted: Int[Tensor, " wanted"] | None = None,
    ) -> Float[Tensor, "batch wanted d_model"]:
        """One block's output, at the `wanted` positions or at all."""
        block = self.blocks[layer]
        x = edit(layer, "hook_resid_pre", x)
        normed = block.ln1(x)
        q, k, v = (part(normed).unflatten(-1, (-1, self.d_head)) for part in (block.q, block.k, block.v))
        q, k = block.q_norm(q), block.k_norm(k)
        if rotary:
            q, k = _rotated(q, *rotary[block.kind]), _rotated(k, *rotary[block.kind])
        z = edit(layer, "attn.hook_z", attend(layer, q, k, v))
        middle = x + edit(layer, "hook_attn_out", block.ln1_post(block.o(z.flatten(2))))
        source = x if self.parallel else middle
        if wanted is not None and edit.at.keys().isdisjoint(
            [(layer, "hook_mlp_out"), (layer, "hook_resid_post")]
        ):
            return middle[:, wanted] + block.mlp(source[:, wanted])
        x = edit(layer, "hook_resid_post", middle + edit(layer, "hook_mlp_out", block.mlp(source)))
        return x if wanted is None else x[:, wanted]


def _rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    width = cos.shape[-1]
    if width < x.shape[-1]:  # Pythia turns only a head's first dimensions
        return torch.cat([_rotated(x[..., :width], cos, sin), x[..., width:]], dim=-1)
    return torch.addcmul(x * cos, x.roll(width // 2, -1), sin)
