"""Run texts, or pairs of them, keep their activations, and run them again under hooks.

The prefix that all texts share is computed once. Hooks and caches see only each text's last `width`
positions, so texts of any length line up at the end. Where a text has fewer, the first are padding.
A hook may be at any of the `SITES`, or at the heads' `hook_q`, `hook_k` or `hook_v`.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from einops import einsum
from jaxtyping import Bool, Float, Int
from torch import Tensor

from workbench.hooks import Hooks
from workbench.model.classes import KeyValues, Model, frozen, logits, padded, recording
from workbench.model.rows import common_length
from workbench.passes.cached_pass import CACHED_PER_NEW_TOKEN
from workbench.passes.families import stack_of
from workbench.passes.run import check_finite, retry_on_oom
from workbench.passes.schedule import Points
from workbench.passes.stack import Edits, Stack
from workbench.progress import Stage

T = TypeVar("T")
Texts = Sequence[np.ndarray]
Rows = Int[Tensor, " row"]

GRADIENT_MEMORY = 4  # a backward pass keeps every layer's activations, so its batches are this much smaller
FAR = 2**30  # padding stands this far before a text, beyond the reach of any attention


class Run:
    """One side of a batch, unpatched: its `logits`, and a `cache` of the points `names`."""

    def __init__(self, ends: "OwnForward | OnStack", width: int, size: int, names: Sequence[str]) -> None:
        self.ends, self.width, self.batch_size = ends, width, size
        self.rows, self.cache = torch.arange(len(ends.texts)), dict[str, Tensor]()
        self.logits = self.again(recording(names, self.cache))

    def again(self, hooks: Hooks, rows: Rows | None = None, width: int = 0) -> Float[Tensor, "row vocab"]:
        """The logits under `hooks`, after all the texts or those of these `rows`, which may repeat.

        With a smaller `width` the hooks see fewer last positions, and the earlier ones need not run again.
        """
        hidden = self.ends.run(self.rows if rows is None else rows, hooks, width or self.width)
        return check_finite(logits(self.ends.model, hidden))

    def batches(self, changed: Bool[Tensor, "row edit pos"]) -> Iterator[tuple[Rows, Rows, int]]:
        """Rows and their edits, a batch at a time, with the `width` that covers the positions `changed`."""
        reach = changed.cummax(dim=-1).values.sum(dim=-1)
        waiting = reach.nonzero()[reach[reach > 0].argsort()]  # so that a batch's edits have like widths
        for rows, edits in (batch.T for batch in waiting.split(self.batch_size) if len(batch)):
            yield rows, edits, int(reach[rows, edits].max())


class OwnForward:
    """Texts after a `prefix`, for any model: each run is its forward method on all that follows."""

    def __init__(self, prefix: KeyValues, texts: Texts) -> None:
        self.model, self.prefix, self.texts = prefix.model, prefix, texts

    def run(self, rows: Rows, hooks: Hooks, width: int) -> Float[Tensor, "row d_model"]:
        texts = [self.texts[row] for row in rows.tolist()]
        # Padding on the right needs no mask, and negative positions wrap round into it.
        tokens = padded([*texts, np.zeros(width)])[:-1]
        last = (torch.tensor([[len(ids)] for ids in texts]) + torch.arange(-width, 0)) % tokens.shape[1]
        hooks = [(name, partial(_at, last, function)) for name, function in hooks]
        hidden = self.prefix.select([0] * len(texts)).extend(tokens, hooks)
        return hidden[torch.arange(len(rows)), last[:, -1]]


def _at(last: Tensor, function: Callable[..., Any], activation: Tensor, hook: Any) -> Tensor | None:
    index = torch.arange(len(last), device=activation.device)[:, None], last.to(activation.device)
    changed = function(activation[index], hook=hook)
    return None if changed is None else activation.index_put(index, changed)


class OnStack:
    """The same on a `Stack`, where a run skips the layers below its hooks and the positions before them."""

    positions: Int[Tensor, "text key"]
    past: list[Float[Tensor, "2 text key kv_head d_head"]]  # each layer's keys and values

    def __init__(self, stack: Stack, width: int, prefix: "OnStack | None", texts: Texts) -> None:
        self.model, self.stack, self.texts = stack.model, stack, texts
        self.tokens = padded([*texts, np.zeros(width)], -1, "left")[:-1]
        real, shared = self.tokens >= 0, prefix.positions.shape[1] if prefix else 0
        own = torch.where(real, shared + real.cumsum(dim=1) - 1, -FAR)
        self.positions = torch.cat([torch.arange(shared).expand(len(texts), -1), own], dim=1)
        nothing = [stack.like.new_zeros(2, 1, 0, stack.kv_heads, stack.d_head)] * len(stack.blocks)
        self.past = [each.expand(-1, len(texts), -1, -1, -1) for each in (prefix.past if prefix else nothing)]
        self.inputs: list[Tensor] = []  # of each layer, from the first run, which also fills `past`

    def run(self, rows: Rows, hooks: Hooks, width: int) -> Float[Tensor, "row d_model"]:
        stack, first_run, edits = self.stack, not self.inputs, Edits()
        for name, function in hooks:
            _, number, site = str(name).split(".", 2)
            hook = partial(_on_last, width, function, hook=stack.points.named[name])
            edits.setdefault((int(number), site), []).append(hook)
        new = self.tokens.shape[1] if first_run else width
        positions = self.positions[rows]
        x, rotary = stack.embed(self.tokens[rows, -new:].clamp(min=0), positions[:, -new:].clamp(min=0))
        behind = (positions[:, -new:, None] - positions[:, None])[:, None, None].to(x.device)

        def attend(layer: int, *inputs: Tensor) -> Tensor:
            block, named = stack.blocks[layer], dict(zip("qkv", inputs, strict=True))
            for letter in named:
                for edit in edits.get((layer, f"attn.hook_{letter}"), ()):
                    named[letter] = edit(named[letter])
            earlier = self.past[layer][:, :, : positions.shape[1] - new][:, rows]
            k, v = both = torch.cat([earlier, torch.stack([named["k"], named["v"]])], dim=2)
            if first_run:
                self.past[layer] = both
            q = named["q"].unflatten(2, (stack.kv_heads, -1)) * block.scale
            scores = einsum(q, k, "row query kv group d, row key kv d -> row kv group query key")
            bias = torch.where((behind >= 0) & (behind < (block.window or FAR)), 0.0, -torch.inf).to(q)
            pattern = block.pattern(scores, bias)
            z = einsum(pattern, v, "row kv group query key, row key kv d -> row query kv group d")
            return z.flatten(2, 3)

        top = len(stack.blocks) - 1
        lowest = 0 if first_run else min((layer for layer, _ in edits), default=top)
        x = x if first_run else self.inputs[lowest][rows, -new:]
        for layer in range(lowest, top + 1):
            if first_run:
                self.inputs.append(x[:, -width:])
            x = stack.run(layer, x, rotary, attend, edits, torch.tensor([-1]) if layer == top else None)
        return x[:, 0]


def _on_last(width: int, function: Callable[..., Any], activation: Tensor, hook: Any) -> Tensor:
    if activation.shape[1] == width:
        changed = function(activation, hook=hook)
        return activation if changed is None else changed
    function(activation[:, -width:], hook=hook)  # only a first run is wider, and its hooks only record
    return activation


def map_runs(
    model: Model,
    sides: Sequence[Texts],
    width: int,
    measure: Callable[..., T],
    names: Sequence[str] = (),
    gradients: bool = False,  # whether `measure` takes any, through `Run.again`
    batch_tokens: int | None = None,
) -> list[T]:
    """For each batch, `measure(which texts, each side's run)`. The sides have equally many texts."""
    texts, points = [ids for side in sides for ids in side], Points(model)
    longest = max(map(len, texts))
    shared = max(0, min(min(common_length(texts[0], ids), len(ids) - width) for ids in texts))
    shared = 0 if points.hooked else shared  # a user's hook may need the whole text

    def work(budget: int) -> list[T]:
        stack = None if points.hooked else stack_of(model, points, longest)
        ends = _after(model, stack, texts[0][:shared], width)
        tokens = max(longest - shared, longest // CACHED_PER_NEW_TOKEN)
        size = max(1, budget // (GRADIENT_MEMORY if gradients else 1) // tokens)

        def run(own: Texts) -> Run:
            return Run(ends([ids[shared:] for ids in own]), width, size, names)

        batches = Stage("Patching", [slice(at, at + size) for at in range(0, len(sides[0]), size)])
        return [measure(own, *(run(side[own]) for side in sides)) for own in batches]

    with frozen(model):
        return retry_on_oom(model, work, batch_tokens)


def _after(model: Model, stack: Stack | None, prefix: np.ndarray, width: int) -> Callable[[Texts], Any]:
    """Run the prefix, and return what continues it."""
    if stack is None:
        past = KeyValues(model)
        if len(prefix):
            past.extend(padded([prefix]), [])
        return partial(OwnForward, past)
    opening = OnStack(stack, 1, None, [prefix]) if len(prefix) else None
    if opening:
        opening.run(torch.tensor([0]), [], 1)
    return partial(OnStack, stack, width, opening)
