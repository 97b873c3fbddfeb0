"""A transformer's blocks, run straight from its weights so that the caller can supply the attention.

TransformerLens always builds the whole attention pattern, and cannot skip layers or positions. No weight is
copied, so an edit to the model always counts.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from jaxtyping import Int
from torch import Tensor

from workbench.hooks import Hooks, Intervention
from workbench.model.classes import Model
from workbench.passes.schedule import Points

Function = Callable[[Tensor], Tensor]
Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]  # (layer, q, k, v) -> z: [batch, pos, head, d_head]
Rotary = dict[str, tuple[Tensor, Tensor]]  # cosines and sines, by the kind of layer
Edits = dict[tuple[int, str], list[Function]]  # hooks, by layer and site
UNCHANGED = torch.nn.Identity()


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
    gate: Function | None = None
    q_norm: Function = UNCHANGED
    k_norm: Function = UNCHANGED
    ln1_post: Function = UNCHANGED
    ln2_post: Function = UNCHANGED
    scale: float
    cap: float | None
    window: int | None
    kind: str  # layers of one kind have the same rotary factors

    def mlp(self, x: Tensor) -> Tensor:
        normed = self.ln2(x)
        neurons = self.activation((self.gate or self.up)(normed))
        if self.gate:
            neurons = neurons * self.up(normed) if torch.is_grad_enabled() else neurons.mul_(self.up(normed))
        return self.ln2_post(self.down(neurons))

    def pattern(self, scores: Tensor, bias: Tensor) -> Tensor:
        """Attention weights from scaled scores, their soft cap and an additive mask."""
        masked = bias.add((scores / self.cap).tanh_(), alpha=self.cap) if self.cap else scores + bias
        return masked.softmax(dim=-1)


@dataclass
class Stack:
    """A model up to its last block's output."""

    model: Model
    points: Points
    blocks: list[Block]
    token_embedding: Function
    position_embedding: Function | None
    rotary: dict[str, Callable[[Tensor], tuple[Tensor, Tensor]]]
    parallel_mlp: bool

    def __post_init__(self) -> None:
        self.heads, self.d_head = self.model.cfg.n_heads, self.model.cfg.d_head
        self.kv_heads = self.model.cfg.n_key_value_heads or self.heads
        self.like = next(self.model.embed.parameters())  # for its dtype and device

    def edits(self, hooks: Hooks) -> Edits:
        found: Edits = {}
        for where, function in hooks:
            for point in self.points.matching(where):
                found.setdefault(self.points.places[point], []).append(partial(function, hook=point))
        return found

    def first_layer(self, variant: Intervention | None) -> int:
        layers = [self.points.places[point][0] for point in self.points.of(variant)]
        return min(layers, default=len(self.blocks))

    def embed(self, tokens: Int[Tensor, "batch pos"], positions: Tensor) -> tuple[Tensor, Rotary]:
        positions, rotary = positions.to(self.like.device), {}
        x = self.token_embedding(tokens.to(self.like.device))
        for kind, factors in self.rotary.items():
            cos, sin = factors(positions)
            first, second = sin.chunk(2, dim=-1)
            rotary[kind] = cos[:, :, None], torch.cat([-first, second], dim=-1)[:, :, None]
        return x + self.position_embedding(positions) if self.position_embedding else x, rotary

    def run(
        self, layer: int, x: Tensor, rotary: Rotary, attend: Attend, edits: Edits, wanted: Tensor | None
    ) -> Tensor:
        """One block's output [batch, pos, d_model], at the `wanted` positions or, for None, at all."""

        def hooked(site: str, activation: Tensor) -> Tensor:
            for function in edits.get((layer, site), ()):
                changed = function(activation)
                activation = activation if changed is None else changed
            return activation

        block, x = self.blocks[layer], hooked("hook_resid_pre", x)
        normed = block.ln1(x)
        q, k, v = (part(normed).unflatten(-1, (-1, self.d_head)) for part in (block.q, block.k, block.v))
        q, k = block.q_norm(q), block.k_norm(k)
        if rotary:
            q, k = _rotated(q, *rotary[block.kind]), _rotated(k, *rotary[block.kind])
        z = hooked("attn.hook_z", attend(layer, q, k, v))
        middle = x + hooked("hook_attn_out", block.ln1_post(block.o(z.flatten(2))))
        source = x if self.parallel_mlp else middle
        if wanted is not None and not edits.keys() & {(layer, "hook_mlp_out"), (layer, "hook_resid_post")}:
            return middle[:, wanted] + block.mlp(source[:, wanted])
        x = hooked("hook_resid_post", middle + hooked("hook_mlp_out", block.mlp(source)))
        return x if wanted is None else x[:, wanted]


def _rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    width = cos.shape[-1]
    if width < x.shape[-1]:  # Pythia turns only a head's first dimensions
        return torch.cat([_rotated(x[..., :width], cos, sin), x[..., width:]], dim=-1)
    return torch.addcmul(x * cos, x.roll(width // 2, -1), sin)
