"""The fast pass: walk a token tree, so that no token is computed twice and none is padding.

Only the keys and values on the current path are kept. Variants share the tokens before their start, and every
layer below the first that they change.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from numpy.typing import NDArray
from torch import Tensor

from workbench.model.classes import recording
from workbench.model.rows import Row, common_length
from workbench.passes.edits import Edits
from workbench.passes.schedule import LEVELS, Readout, Schedule, Variants
from workbench.passes.stack import Stack
from workbench.passes.tree import TokenTree

Past = dict[int, Float[Tensor, "2 key kv_head d_head"]]
"""Keys and values, by layer."""

Nodes = Int[Tensor, " node"]

NO_NODES = torch.arange(0)
CPU_QUERIES = 64  # queries attend in runs, each to its own keys; short runs waste less on masked pairs
GPU_QUERIES = 1024


@dataclass
class Prefix:
    """An unsteered prefix that many calls share, such as the primer in each step of training."""

    ids: NDArray[np.int32]
    past: Past = field(default_factory=dict)


class TreeAttention:
    """Attention for the nodes `new`, over themselves, the nodes `fixed` and the nodes `old`.

    Of `old` and `new`, it keeps the keys and values that nodes from `needed_from` on can see.
    """

    def __init__(
        self, stack: Stack, tree: TokenTree, new: Nodes, old: Nodes, fixed: Nodes, needed_from: int
    ) -> None:
        own, like = torch.cat([old, new]), stack.like
        self.stack, self.size = stack, CPU_QUERIES if like.is_cpu else GPU_QUERIES
        every = torch.cat([fixed, own])
        self.runs: dict[int | None, list[tuple[Tensor, Tensor]]] = {each.window: [] for each in stack.blocks}
        for window, runs in self.runs.items():
            for run in new.split(self.size):
                sees = tree.sees(run, every, window)
                keys = sees.any(dim=0).nonzero()[:, 0]
                bias = torch.where(sees[:, keys], 0.0, -torch.inf).to(like)
                runs.append((keys.to(like.device), bias.repeat_interleave(stack.heads // stack.kv_heads, 0)))
        needed = (tree.end[own] > needed_from).nonzero()[:, 0]
        self.kept, self.still_needed = (needed + len(fixed)).to(like.device), own[needed]

    def __call__(self, fixed: Past, past: Past, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        block, outputs = self.stack.blocks[layer], []
        earlier = [each[layer] for each in (fixed, past) if layer in each]
        pairs = torch.cat([*earlier, torch.cat([k, v])], dim=1)
        past[layer] = pairs.index_select(1, self.kept)
        # The query heads that share a key head attend together, as if they were further positions.
        grouped = q.unflatten(2, (self.stack.kv_heads, -1)).transpose(1, 2)
        for run, (keys, bias) in zip(grouped.split(self.size, dim=2), self.runs[block.window], strict=True):
            k, v = pairs.index_select(1, keys).transpose(1, 2).split(1)
            if block.cap:
                z = block.pattern(run.flatten(2, 3) * block.scale @ k.mT, bias) @ v
            else:
                z = F.scaled_dot_product_attention(run.flatten(2, 3), k, v, bias, scale=block.scale)
            outputs.append(z.unflatten(2, run.shape[2:4]).transpose(1, 2))
        return torch.cat(outputs, dim=1).flatten(2, 3)


class Walk:
    """Runs the unsteered or the steered nodes, batch by batch, and keeps the keys and values still needed."""

    def __init__(
        self, stack: Stack, tree: TokenTree, schedule: Schedule, variants: Variants, below: "Walk | None"
    ) -> None:
        self.stack, self.tree, self.schedule = stack, tree, schedule
        self.variants, self.below, self.nodes = variants, below, NO_NODES
        self.shared: Past = {}
        self.pasts: list[Past] = [{} for _ in variants]

    def step(
        self, new: Nodes, needed_from: int, wanted: Int[Tensor, " wanted"], sites: Sequence[str] = ()
    ) -> Iterator[tuple[int, Float[Tensor, "wanted d_model"], dict[str, Tensor]]]:
        """Each variant's number, and its final residual and activations at `new[wanted]`."""
        if not len(new):
            return
        stack, code, layers = self.stack, self.tree.code[new][None], len(self.stack.blocks)
        x, rotary = stack.embed(code // LEVELS, self.tree.position[new][None])
        fixed_nodes, fixed = (self.below.nodes, self.below.pasts[0]) if self.below else (NO_NODES, {})
        attention = TreeAttention(stack, self.tree, new, self.nodes, fixed_nodes, needed_from)
        self.nodes, wanted, captured = attention.still_needed, wanted.to(x.device), dict[str, Tensor]()
        record = recording(sites, captured)
        edits = [
            Edits(stack.points, self.schedule.hooks(each, code % LEVELS), record) for each in self.variants
        ]

        def run(x: Tensor, first: int, stop: int, past: Past, edit: Edits) -> Tensor:
            attend = partial(attention, fixed, past)
            for layer in range(first, stop):
                x = stack.block(layer, x, rotary, attend, edit, wanted if layer == layers - 1 else None)
            return x

        # Variants share the layers below the first that each one changes.
        forks, done = [edit.first_layer for edit in edits] if len(edits) > 1 else [0], 0
        for number in sorted(range(len(edits)), key=forks.__getitem__):
            x, done = run(x, done, forks[number], self.shared, edits[number]), forks[number]
            # A copy, since a hook may edit its input in place.
            hidden = run(x.clone(), done, layers, self.pasts[number], edits[number])
            yield number, hidden[0], {site: value[0, wanted] for site, value in captured.items()}

    def path(
        self, node: int, number: int, first: int
    ) -> Iterator[Float[Tensor, "layer 2 key kv_head d_head"]]:
        """The keys and values that this walk has of the path to `node`, from position `first` on."""
        on_path = self.tree.sees(torch.tensor([node]), self.nodes)[0]
        on_path &= self.tree.position[self.nodes] >= first
        if on_path.any():
            keys, past = on_path.nonzero()[:, 0].to(self.stack.like.device), self.shared | self.pasts[number]
            yield torch.stack([past[layer].index_select(1, keys) for layer in range(len(past))])


def _walks(stack: Stack, tree: TokenTree, schedule: Schedule, variants: Variants) -> tuple[Walk, Walk]:
    """One for the nodes that no variant changes, and one for the rest, which attend to those as well."""
    plain = Walk(stack, tree, schedule, [None], None)
    return plain, Walk(stack, tree, schedule, variants, plain)


def _batches(tree: TokenTree, done: int, budget: int) -> Iterator[tuple[int, int, Nodes, Nodes]]:
    """Runs of nodes, each as its start, its stop, its unsteered nodes and its steered ones."""
    for batch in torch.arange(done, len(tree)).tensor_split(-(-(len(tree) - done) // budget)):
        steered = tree.code[batch] % LEVELS > 0
        yield int(batch[0]), int(batch[-1]) + 1, batch[~steered], batch[steered]


def read(
    stack: Stack,
    rows: Sequence[Row],
    variants: Variants,
    sites: Sequence[str],
    budget: int,
    prefix: Prefix | None = None,
) -> Iterator[Readout]:
    """The rows' read positions under all variants, in batches of up to `budget` tokens."""
    schedule = Schedule(variants)
    codes = [schedule.codes(row) for row in rows]
    tree = TokenTree(codes, [row.read for row in rows])
    read_node, read_order = tree.read_node.sort(stable=True)
    plain, steered = _walks(stack, tree, schedule, variants)
    done, plain.pasts[0] = _reuse(stack, prefix, rows, codes)
    plain.nodes = torch.arange(done)

    for start, stop, before, after in _batches(tree, done, budget):
        here = slice(*torch.searchsorted(read_node, torch.tensor([start, stop])).tolist())
        # The plain nodes go first, and are kept for the steered nodes of this same batch.
        for walk, new, needed_from in ((plain, before, start), (steered, after, stop)):
            ours = torch.isin(read_node[here], new)
            wanted, tokens = torch.searchsorted(new, read_node[here][ours]).unique(return_inverse=True)
            for number, hidden, captured in walk.step(new, needed_from, wanted, sites):
                for variant in [number] if walk is steered else range(len(variants)):
                    if len(wanted):
                        yield Readout(variant, read_order[here][ours], tokens, hidden, captured)


def _reuse(
    stack: Stack, prefix: Prefix | None, rows: Sequence[Row], codes: list[NDArray]
) -> tuple[int, Past]:
    """How many leading nodes the prefix covers, and their keys and values."""
    if prefix is None:
        return 0, {}
    unsteered = prefix.ids * LEVELS
    if not prefix.past:
        walk = Walk(stack, TokenTree([unsteered], [range(0)]), Schedule([]), [None], None)
        with torch.no_grad():
            list(walk.step(torch.arange(len(unsteered)), 0, NO_NODES))
        prefix.past = walk.pasts[0]
    done = min(*(common_length(unsteered, code) for code in codes), *(row.read.start for row in rows))
    return done, {layer: pairs[:, :done] for layer, pairs in prefix.past.items()}


def prefill(
    stack: Stack, codes: Sequence[NDArray], variants: Variants, shared: int, budget: int
) -> Iterator[tuple[int, int, Tensor, Tensor]]:
    """Run prompts only as they are asked for. All of them start with the same `shared` codes.

    Each gives, for each variant: its own number, the variant's, and the keys and values of that prefix and
    of its own rest, as [layer, 2, key, kv_head, d_head]. An unsteered prefix is one tensor for all.
    """
    nothing = stack.like.new_zeros(len(stack.blocks), 2, 0, stack.kv_heads, stack.d_head)
    for row in (row for row, code in enumerate(codes) if not len(code)):
        yield from ((row, number, nothing, nothing) for number in range(len(variants)))
    if not (rows := [row for row, code in enumerate(codes) if len(code)]):
        return
    tree = TokenTree([codes[row] for row in rows], [range(len(codes[row]))[-1:] for row in rows])
    ends, order = tree.read_node.sort(stable=True)
    plain, steered = _walks(stack, tree, Schedule(variants), variants)
    one_prefix, prefixes = not (codes[0][:shared] % LEVELS).any(), dict[int, Tensor]()

    def path(node: int, number: int, first: int) -> Tensor:
        return torch.cat([nothing, *plain.path(node, 0, first), *steered.path(node, number, first)], dim=2)

    for start, stop, before, after in _batches(tree, 0, budget):
        list(plain.step(before, start, NO_NODES))
        list(steered.step(after, start, NO_NODES))
        for place in range(*torch.searchsorted(ends, torch.tensor([start, stop])).tolist()):
            for number in range(len(variants)):
                if (owner := 0 if one_prefix else number) not in prefixes:
                    prefixes[owner] = path(shared - 1, number, 0)
                yield rows[order[place]], number, prefixes[owner], path(int(ends[place]), number, shared)
