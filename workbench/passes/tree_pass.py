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
from einops import rearrange
from jaxtyping import Float, Int
from numpy.typing import NDArray
from torch import Tensor

from workbench.hooks import Intervention
from workbench.model.rows import Row, common_length
from workbench.passes.llama import Edits, Llama
from workbench.passes.schedule import LEVELS, Readout, Schedule, Variants, recording
from workbench.passes.tree import TokenTree

Past = dict[int, Float[Tensor, "2 key kv_head d_head"]]
"""Keys and values, by layer."""

Nodes = Int[Tensor, " node"]

NO_NODES = torch.arange(0)
CPU_QUERIES = 64  # queries attend in runs, each to its own keys; short runs waste less on masked pairs
GPU_QUERIES = 1024


@dataclass
class Opening:
    """An unsteered opening that many calls share, such as the primer in each step of training."""

    ids: NDArray[np.int32]
    past: Past = field(default_factory=dict)


class TreeAttention:
    """Attention for the nodes `new`, over themselves, the nodes `fixed` and the nodes `old`.

    Of `old` and `new`, it keeps the keys and values that nodes from `needed_from` on can see.
    """

    def __init__(
        self, tree: TokenTree, new: Nodes, old: Nodes, needed_from: int, like: Tensor, fixed: Nodes = NO_NODES
    ) -> None:
        own, self.size = torch.cat([old, new]), CPU_QUERIES if like.is_cpu else GPU_QUERIES
        self.runs = []
        for run in new.split(self.size):
            sees = tree.sees(run, torch.cat([fixed, own]))
            keys = sees.any(dim=0).nonzero()[:, 0]
            self.runs.append((keys.to(like.device), torch.where(sees[:, keys], 0.0, -torch.inf).to(like)))
        needed = (tree.end[own] > needed_from).nonzero()[:, 0]
        self.kept, self.still_needed = needed + len(fixed), own[needed]

    def __call__(self, fixed: Past, past: Past, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        pairs = torch.cat(
            [*(each[layer] for each in (fixed, past) if layer in each), torch.cat([k, v])], dim=1
        )
        past[layer] = pairs[:, self.kept]
        outputs = []
        for queries, (keys, bias) in zip(q.split(self.size, dim=1), self.runs, strict=True):
            k, v = pairs.index_select(1, keys).transpose(1, 2).split(1)
            z = F.scaled_dot_product_attention(queries.transpose(1, 2), k, v, bias, enable_gqa=True)
            outputs.append(z.transpose(1, 2))
        return torch.cat(outputs, dim=1)


class Walk:
    """One kind of node, run batch after batch under some variants, with the keys and values still needed."""

    def __init__(
        self, llama: Llama, tree: TokenTree, schedule: Schedule, variants: Variants, sites: Sequence[str]
    ) -> None:
        self.llama, self.tree, self.schedule, self.variants, self.sites = (
            llama,
            tree,
            schedule,
            variants,
            sites,
        )
        self.nodes = NO_NODES
        self.shared: Past = {}
        self.pasts: list[Past] = [{} for _ in variants]

    def step(
        self, new: Nodes, needed_from: int, below: "Walk | None" = None
    ) -> Iterator[tuple[int, Float[Tensor, "1 node d_model"], dict[str, Tensor]]]:
        """Each variant's number, final residual and captured activations. `new` also attends to `below`."""
        code, layers = self.tree.code[new][None], len(self.llama.blocks)
        x, rotary = self.llama.embed(code // LEVELS, self.tree.position[new][None])
        fixed_nodes, fixed = (below.nodes, below.pasts[0]) if below else (NO_NODES, {})
        attention = TreeAttention(self.tree, new, self.nodes, needed_from, x, fixed_nodes)
        self.nodes = attention.still_needed
        captured: dict[str, Tensor] = {}
        record = recording(self.sites, captured)
        edits = [Edits(self.schedule.hooks(each, code % LEVELS) + record, layers) for each in self.variants]
        # A lone variant has nobody to share its lower layers with.
        forks = [edit.first_layer for edit in edits] if len(edits) > 1 else [0]
        done = 0
        for number in sorted(range(len(edits)), key=forks.__getitem__):
            for layer in range(done, forks[number]):
                x = self.llama.block(layer, x, rotary, partial(attention, fixed, self.shared), edits[number])
            hidden, done = x, forks[number]
            for layer in range(done, layers):
                attend = partial(attention, fixed, self.pasts[number])
                hidden = self.llama.block(layer, hidden, rotary, attend, edits[number])
            yield number, hidden, dict(captured)


def read(
    llama: Llama,
    rows: Sequence[Row],
    variants: Variants,
    sites: Sequence[str],
    budget: int,
    opening: Opening | None = None,
) -> Iterator[Readout]:
    schedule = Schedule(variants)
    codes = [schedule.codes(row) for row in rows]
    tree = TokenTree(codes, [row.read for row in rows])
    read_node, read_order = tree.read_node.sort(stable=True)
    plain, steered = Walk(llama, tree, schedule, [None], sites), Walk(llama, tree, schedule, variants, sites)
    done, plain.pasts[0] = _reuse(llama, opening, rows, codes)
    plain.nodes = torch.arange(done)

    for batch in torch.arange(done, len(tree)).tensor_split(-(-(len(tree) - done) // budget)):
        start, stop = int(batch[0]), int(batch[-1]) + 1
        here = slice(*torch.searchsorted(read_node, torch.tensor([start, stop])).tolist())
        is_steered = tree.code[batch] % LEVELS > 0
        # The plain nodes go first, and are kept for the steered nodes of this same batch.
        for walk, new, needed_from in (
            (plain, batch[~is_steered], start),
            (steered, batch[is_steered], stop),
        ):
            ours = torch.isin(read_node[here], new)
            wanted, tokens = torch.searchsorted(new, read_node[here][ours]).unique(return_inverse=True)
            results = walk.step(new, needed_from, plain if walk is steered else None) if len(new) else ()
            for number, hidden, captured in results:
                found = {site: value[0, wanted] for site, value in captured.items()}
                for variant in [number] if walk is steered else range(len(variants)):
                    if len(wanted):
                        yield Readout(variant, read_order[here][ours], tokens, hidden[0, wanted], found)


def _reuse(
    llama: Llama, opening: Opening | None, rows: Sequence[Row], codes: list[NDArray]
) -> tuple[int, Past]:
    """How many leading nodes the opening covers, and their keys and values."""
    if opening is None:
        return 0, {}
    unsteered = opening.ids * LEVELS
    if not opening.past:
        with torch.no_grad():
            _, opening.past, _ = _run_whole(llama, [unsteered], Schedule([]), None)
    done = min(*(common_length(unsteered, code) for code in codes), *(row.read.start for row in rows))
    return done, {layer: pairs[:, :done] for layer, pairs in opening.past.items()}


def _run_whole(
    llama: Llama, codes: list[NDArray], schedule: Schedule, variant: Intervention | None
) -> tuple[Float[Tensor, "node d_model"], Past, TokenTree]:
    """Run a small tree in one batch, and keep every key and value."""
    tree = TokenTree(codes, [range(len(code)) for code in codes])
    walk = Walk(llama, tree, schedule, [variant], ())
    [(_, hidden, _)] = walk.step(torch.arange(len(tree)), needed_from=0)
    return hidden[0], walk.pasts[0], tree


class Decoder:
    """Continues a batch of prompts, one token at a time. The prompts themselves run as a tree."""

    def __init__(
        self, llama: Llama, rows: Sequence[Row], variant: Intervention | None, new_tokens: int
    ) -> None:
        self.llama, self.variant, self.schedule = llama, variant, Schedule([variant])
        hidden, past, tree = _run_whole(
            llama, [self.schedule.codes(row) for row in rows], self.schedule, variant
        )
        self.lengths = torch.tensor([len(row.ids) for row in rows])
        paths = torch.nn.utils.rnn.pad_sequence(
            list(tree.read_node.split(self.lengths.tolist())), True, padding_value=-1, padding_side="left"
        )
        self.hidden: Float[Tensor, "batch d_model"] = hidden[paths[:, -1]]
        self.width, self.steps = paths.shape[1], 0
        paths = F.pad(paths, (0, new_tokens))  # room for the tokens to come
        self.real = (paths >= 0)[:, None, None].to(hidden.device)
        self.past = {layer: past.pop(layer)[:, paths].transpose(2, 3).contiguous() for layer in list(past)}

    def advance(self, tokens: Int[Tensor, " batch"]) -> None:
        x, rotary = self.llama.embed(tokens[:, None], self.lengths[:, None] + self.steps)
        self.steps += 1
        levels = torch.from_numpy(self.schedule.levels(np.full((len(tokens), 1), self.steps)))
        edit = Edits(self.schedule.hooks(self.variant, levels), len(self.llama.blocks))
        for layer in range(len(self.llama.blocks)):
            x = self.llama.block(layer, x, rotary, self._attend, edit)
        self.hidden = x[:, 0]

    def _attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        end = self.width + self.steps
        keys, values = self.past[layer][:, :, :, :end]
        keys[:, :, -1], values[:, :, -1] = k[:, 0], v[:, 0]
        # The query heads that share a key head attend together, as if they were positions.
        q = rearrange(q, "batch 1 (kv_head group) d_head -> batch kv_head group d_head", kv_head=k.shape[2])
        z = F.scaled_dot_product_attention(q, keys, values, self.real[..., :end])
        return rearrange(z, "batch kv_head group d_head -> batch 1 (kv_head group) d_head")
