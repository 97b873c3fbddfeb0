"""The fast pass: walk a token tree, so that no token is computed twice and none is padding.

Only the keys and values on the current path are kept. Variants share the tokens before their start, and every
layer below the first that they change.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor

from workbench.model.classes import recording
from workbench.model.rows import Row, common_length
from workbench.passes.schedule import LEVELS, Readout, Schedule, Sites, Variants
from workbench.passes.stack import Edits, Stack

Past = dict[int, Float[Tensor, "2 key kv_head d_head"]]  # keys and values, by layer
Nodes = Int[Tensor, " node"]

NO_NODES = torch.arange(0)
CPU_QUERIES = 64  # queries attend in runs, each to its own keys; short runs waste less on masked pairs
GPU_QUERIES = 1024


class TokenTree:
    """Many sequences as one tree, in which each distinct prefix is a node with a `code` and a `position`.

    Nodes are numbered depth first. So node j lies on the path to node i exactly when j <= i < end[j], and any
    run of nodes needs nothing from before it but the path to its first node.
    """

    def __init__(self, sequences: Sequence[np.ndarray], kept: Sequence[slice]) -> None:
        code, position, end = np.empty((3, sum(map(len, sequences))), dtype=np.int64)
        path, count = np.arange(0), 0
        self.nodes = [path] * len(sequences)  # of each sequence's `kept` positions
        for row, sequence in sorted(enumerate(sequences), key=lambda pair: pair[1].tobytes()):
            known = common_length(code[path], sequence)
            new = np.arange(count, count + len(sequence) - known)
            code[new], position[new] = sequence[known:], np.arange(known, len(sequence))
            path, count = np.concatenate([path[:known], new]), count + len(new)
            end[path], self.nodes[row] = count, path[kept[row]].copy()
        self.code, self.position, self.end = (torch.tensor(each[:count]) for each in (code, position, end))

    def sees(self, queries: Nodes, keys: Nodes, window: int | None = None) -> Bool[Tensor, "query key"]:
        """Whether each key is the query itself or lies on the path to it, within a `window` of tokens."""
        on_path = (keys <= queries[:, None]) & (queries[:, None] < self.end[keys])
        return on_path & (self.position[queries, None] - self.position[keys] < window) if window else on_path

    def batches(
        self, first: int, budget: int, known: Nodes = NO_NODES
    ) -> Iterator[tuple[int, int, Nodes, Nodes]]:
        """Runs of nodes from `first` on, but for the `known`: start, stop, unsteered and steered nodes."""
        nodes = torch.arange(first, len(self.code))
        nodes = nodes[~torch.isin(nodes, known)]
        for batch in nodes.tensor_split(-(-len(nodes) // budget)):
            steered = self.code[batch] % LEVELS > 0
            yield int(batch[0]), int(batch[-1]) + 1, batch[~steered], batch[steered]


class Walk:
    """Runs the unsteered nodes, or with that walk `below` it the steered ones, batch by batch."""

    def __init__(self, stack: Stack, tree: TokenTree, variants: Variants, below: "Walk | None" = None):
        self.stack, self.tree, self.variants, self.below = stack, tree, variants, below
        self.schedule, self.nodes = Schedule(variants), NO_NODES
        # Variants share the layers below the first that each one changes.
        self.forks = [stack.first_layer(each) for each in variants] if len(variants) > 1 else [0]
        self.shared: Past = {}
        self.pasts: list[Past] = [{} for _ in variants]

    def step(
        self, new: Nodes, needed_from: int, wanted: Nodes = NO_NODES, sites: Sites = ()
    ) -> Iterator[tuple[int, Float[Tensor, "wanted d_model"], dict[str, Tensor]]]:
        """Each variant's number, and its final residual and activations at `new[wanted]`."""
        if not len(new):
            return
        stack, code, layers = self.stack, self.tree.code[new][None], len(self.stack.blocks)
        x, rotary = stack.embed(code // LEVELS, self.tree.position[new][None])
        attention = self.attention(new, needed_from)
        wanted, captured = wanted.to(x.device), dict[str, Tensor]()

        def run(x: Tensor, first: int, stop: int, past: Past, edits: Edits) -> Tensor:
            attend = partial(attention, past)
            for layer in range(first, stop):
                x = stack.run(layer, x, rotary, attend, edits, wanted if layer == layers - 1 else None)
            return x

        done = 0
        for number, fork in sorted(enumerate(self.forks), key=lambda pair: pair[1]):
            hooks = self.schedule.hooks(self.variants[number], code % LEVELS)
            edits = stack.edits(hooks + recording(sites, captured))
            x, done = run(x, done, fork, self.shared, edits), fork
            hidden = run(x.clone(), fork, layers, self.pasts[number], edits)  # a hook may edit in place
            yield number, hidden[0], {site: value[0, wanted] for site, value in captured.items()}

    def attention(self, new: Nodes, needed_from: int) -> Callable[..., Tensor]:
        """Attention for the nodes `new`. It keeps those that nodes from `needed_from` on can see."""
        stack, tree, like = self.stack, self.tree, self.stack.like
        fixed_nodes, fixed = (self.below.nodes, self.below.pasts[0]) if self.below else (NO_NODES, {})
        own, size = torch.cat([self.nodes, new]), CPU_QUERIES if like.is_cpu else GPU_QUERIES
        runs: dict[int | None, list[tuple[Tensor, Tensor]]] = {block.window: [] for block in stack.blocks}
        for window, masks in runs.items():
            for run in new.split(size):
                sees = tree.sees(run, torch.cat([fixed_nodes, own]), window)
                keys = sees.any(dim=0).nonzero()[:, 0]
                bias = torch.where(sees[:, keys], 0.0, -torch.inf).to(like)
                masks.append((keys.to(like.device), bias.repeat_interleave(stack.heads // stack.kv_heads, 0)))
        needed = (tree.end[own] > needed_from).nonzero()[:, 0]
        self.nodes, kept = own[needed], (needed + len(fixed_nodes)).to(like.device)

        def attend(past: Past, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            block, outputs = stack.blocks[layer], []
            earlier = [each[layer] for each in (fixed, past) if layer in each]
            pairs = torch.cat([*earlier, torch.cat([k, v])], dim=1)
            past[layer] = pairs.index_select(1, kept)
            # The query heads that share a key head attend together, as if they were further positions.
            grouped = q.unflatten(2, (stack.kv_heads, -1)).transpose(1, 2)
            for run, (keys, bias) in zip(grouped.split(size, dim=2), runs[block.window], strict=True):
                k, v = pairs.index_select(1, keys).transpose(1, 2).split(1)
                if block.cap:
                    z = block.pattern(run.flatten(2, 3) * block.scale @ k.mT, bias) @ v
                else:
                    z = F.scaled_dot_product_attention(run.flatten(2, 3), k, v, bias, scale=block.scale)
                outputs.append(z.unflatten(2, run.shape[2:4]).transpose(1, 2))
            return torch.cat(outputs, dim=1).flatten(2, 3)

        return attend

    def path(self, node: int, number: int, first: int) -> Float[Tensor, "layer 2 kv_head key d_head"]:
        """The keys and values of the path to `node` under variant `number`, from position `first` on."""
        stack, tree, past = self.stack, self.tree, self.shared | self.pasts[number]
        nothing = stack.like.new_zeros(len(stack.blocks), 2, stack.kv_heads, 0, stack.d_head)
        earlier = self.below.path(node, 0, first) if self.below else nothing
        on_path = tree.sees(torch.tensor([node]), self.nodes)[0] & (tree.position[self.nodes] >= first)
        if not on_path.any():
            return earlier
        keys = on_path.nonzero()[:, 0].to(stack.like.device)
        own = torch.stack([past[layer].index_select(1, keys) for layer in range(len(past))])
        return torch.cat([earlier, own.transpose(2, 3)], dim=3)


class Prefix:
    """Unsteered openings that many calls share, such as the primer or prompts in each step of training."""

    def __init__(self, *openings: np.ndarray) -> None:
        self.codes, self.whole = [ids * LEVELS for ids in openings], dict[int, Tensor]()
        self.tree = TokenTree(self.codes, [slice(None)] * len(openings))

    @torch.no_grad()
    def past(
        self, stack: Stack, tree: TokenTree, codes: list[np.ndarray], reads: Nodes
    ) -> tuple[Nodes, Past]:
        """The nodes of `tree`, made of `codes`, that are known and not read; and their keys and values."""
        if not self.whole:
            walk = Walk(stack, self.tree, [None])
            list(walk.step(torch.arange(len(self.tree.code)), 0))
            self.whole = walk.pasts[0]
        nodes, kept_at = torch.arange(len(tree.code)), torch.full_like(tree.code, -1)
        for code, read in zip(codes, tree.nodes, strict=True):
            lengths = [common_length(own, code[: tree.position[read[0]]]) for own in self.codes]
            path = nodes[tree.sees(torch.tensor(read[:1]), nodes)[0]][: max(lengths)]
            kept_at[path] = torch.from_numpy(self.tree.nodes[np.argmax(lengths)][: len(path)])
        known = nodes[(kept_at >= 0) & ~torch.isin(nodes, reads)]
        return known, {
            layer: pairs[:, kept_at[known].to(pairs.device)] for layer, pairs in self.whole.items()
        }


def read(
    stack: Stack, rows: list[Row], variants: Variants, sites: Sites, budget: int, prefix: Prefix | None
) -> Iterator[Readout]:
    """The rows' read positions under all variants, in batches of up to `budget` tokens."""
    codes = list(map(Schedule(variants).codes, rows))
    tree = TokenTree(codes, [slice(row.read.start, None) for row in rows])
    read_node, read_order = torch.from_numpy(np.concatenate(tree.nodes)).sort(stable=True)
    plain = Walk(stack, tree, [None])
    steered = Walk(stack, tree, variants, below=plain)
    if prefix is not None:
        plain.nodes, plain.pasts[0] = prefix.past(stack, tree, codes, read_node)

    for start, stop, before, after in tree.batches(0, budget, plain.nodes):
        here = slice(*torch.searchsorted(read_node, torch.tensor([start, stop])).tolist())
        # The plain nodes go first, and are kept for the steered nodes of this same batch.
        for walk, new, needed_from in ((plain, before, start), (steered, after, stop)):
            ours = torch.isin(read_node[here], new)
            wanted, tokens = torch.searchsorted(new, read_node[here][ours]).unique(return_inverse=True)
            for number, hidden, captured in walk.step(new, needed_from, wanted, sites):
                for variant in [number] if walk is steered else range(len(variants)):
                    if len(wanted):
                        yield Readout(variant, read_order[here][ours], tokens, hidden, captured)


def prefill(
    stack: Stack, codes: Sequence[np.ndarray], variants: Variants, budget: int
) -> Iterator[tuple[int, int, Callable[[int], Tensor]]]:
    """Run prompts only as they are asked for. Each gives its number, a variant's, and their `Walk.path`."""
    tree = TokenTree(codes, [slice(-1, None)] * len(codes))
    plain = Walk(stack, tree, [None])
    steered = Walk(stack, tree, variants, below=plain)
    batches, done = tree.batches(0, budget), 0
    for last, row in sorted((int(nodes.max(initial=-1)), row) for row, nodes in enumerate(tree.nodes)):
        while last >= done:
            start, done, before, after = next(batches)
            list(plain.step(before, start))
            list(steered.step(after, start))
        for number in range(len(variants)):
            yield row, number, partial(steered.path, last, number)
