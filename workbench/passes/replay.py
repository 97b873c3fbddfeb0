"""Run prompts once, and then again and again only from the block that is acted on."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from workbench.hooks import Hooks, Intervention, residual_site
from workbench.model.classes import Model, forward, padded, recording
from workbench.model.rows import Row
from workbench.passes.families import stack_of
from workbench.passes.run import check_finite, retry_on_oom, states
from workbench.passes.schedule import LEVELS, Points
from workbench.passes.stack import Stack
from workbench.passes.tree_pass import TokenTree, Walk
from workbench.progress import Stage

Numbers = Int[np.ndarray, " row"]
ROWS_AT_ONCE = 32


class Replay:
    """Hooks see only each prompt's tail, its last `width` tokens. The rest keeps its keys and values.

    A model that the tree pass does not know runs whole prompts each time, with the same results.
    """

    stream: Float[Tensor, "layer row width d_model"]  # each block's input, on the CPU
    final: Float[Tensor, "row d_model"]  # the last block's output, at the last token

    def __init__(self, model: Model, rows: Sequence[Row], width: int) -> None:
        self.model, self.ids, self.width = model, [row.ids for row in rows], width
        self.stack = _stack(model, rows)
        # A tail is coded by its row's number, so that two equal prompts can be changed differently.
        tails = (np.full(width, number * LEVELS + 1) for number in range(len(rows)))
        codes = [np.append(ids[:-width] * LEVELS, tail) for ids, tail in zip(self.ids, tails, strict=True)]
        self.tree = TokenTree(codes, [slice(-width, None)] * len(rows))
        retry_on_oom(model, self._capture)

    @torch.no_grad()
    def _capture(self, budget: int) -> None:
        self.size = max(1, budget // (self.width if self.stack else max(map(len, self.ids))))
        if self.stack:
            self.heads = Walk(self.stack, self.tree, [None])
            for _, _, nodes, _ in Stage("Reading statements", self.tree.batches(0, budget)):
                list(self.heads.step(nodes, 0))
        sites, streams, finals = [residual_site(layer) for layer in range(self.model.cfg.n_layers)], [], []
        for batch in Stage("Reading statements", self.batches(np.arange(len(self.ids)))):
            seen: dict[str, Tensor] = {}
            finals.append(check_finite(self.run(batch, recording(sites, seen), 0)))
            streams.append(torch.stack([seen[site].cpu() for site in sites]))
        self.stream, self.final = torch.cat(streams, dim=1), torch.cat(finals)

    def batches(self, values: np.ndarray) -> list[np.ndarray]:
        """`values` in parts of as many as `run` should be given at once."""
        return np.array_split(values, -(-len(values) // self.size))

    def run(self, numbers: Numbers, hooks: Hooks, first: int) -> Float[Tensor, "row d_model"]:
        """`final` for these distinct rows, under hooks that act from block `first` on. Differentiable."""
        ids, rows = [self.ids[number] for number in numbers], torch.arange(len(numbers))[:, None]
        tail = torch.tensor([[len(own)] for own in ids]) + torch.arange(-self.width, 0)
        if not (stack := self.stack):
            hooks = [(where, partial(_at, (rows, tail), function)) for where, function in hooks]
            return forward(self.model, padded(ids), hooks)[rows[:, 0], tail[:, -1]]
        # The tails lie end to end, as one sequence.
        flat = rows * self.width + torch.arange(self.width)
        edits = stack.edits([(where, partial(_at, (0 * rows, flat), function)) for where, function in hooks])
        x, rotary = stack.embed(padded(ids)[rows, tail].view(1, -1), tail.view(1, -1))
        x = self.stream[first, numbers].flatten(0, 1)[None].to(x) if first else x
        nodes = torch.from_numpy(np.concatenate([self.tree.nodes[number] for number in numbers]))
        attend = partial(Walk(stack, self.tree, [None], self.heads).attention(nodes, len(self.tree.code)), {})
        for layer in range(first, len(stack.blocks)):
            x = stack.run(layer, x, rotary, attend, edits, None)
        return x[0, flat[:, -1]]


class Resume:
    """Whole prompts, for interventions that act at every position from block `first` on.

    The blocks below run once, unless the tree pass does not know the model.
    """

    @torch.no_grad()
    def __init__(self, model: Model, rows: Sequence[Row], first: int) -> None:
        self.model, self.first, self.stack = model, first, _stack(model, rows)
        self.inputs: dict[bytes, Float[Tensor, "pos d_model"]] = {}  # of block `first`, by a row's tokens
        distinct = list({row.ids.tobytes(): row for row in rows}.values())
        for start in range(0, len(distinct) if self.stack else 0, ROWS_AT_ONCE):
            batch = distinct[start : start + ROWS_AT_ONCE]
            outputs = self._through(batch, range(first), [])
            self.inputs |= {row.ids.tobytes(): x for row, x in zip(batch, outputs, strict=True)}

    def run(self, rows: Sequence[Row], intervention: Intervention) -> Float[Tensor, "row d_model"]:
        """The last block's output at each row's last token. Differentiable."""
        if not self.stack:
            return states(self.model, rows, [intervention])[0][0]
        outputs = self._through(rows, range(self.first, self.model.cfg.n_layers), intervention.hooks())
        return torch.stack([x[-1] for x in outputs])

    def _through(self, rows: Sequence[Row], layers: range, hooks: Hooks) -> list[Tensor]:
        """Each row's residuals after `layers`. An opening that rows share is computed once."""
        assert self.stack
        tree = TokenTree([row.ids for row in rows], [slice(None)] * len(rows))
        x, rotary = self.stack.embed(tree.code[None], tree.position[None])
        if layers.start:
            for row, nodes in zip(rows, tree.nodes, strict=True):
                x[0, nodes] = self.inputs[row.ids.tobytes()]
        attention = Walk(self.stack, tree, [None]).attention(torch.arange(len(tree.code)), len(tree.code))
        edits = self.stack.edits(hooks)
        for layer in layers:
            x = self.stack.run(layer, x, rotary, partial(attention, {}), edits, None)
        return [x[0, nodes] for nodes in tree.nodes]


def _stack(model: Model, rows: Sequence[Row]) -> Stack | None:
    points = Points(model)
    return stack_of(model, points, max(len(row.ids) for row in rows)) if points.can_share(None) else None


def _at(places: tuple[Tensor, ...], function: Callable[..., Any], activation: Tensor, hook: Any) -> Tensor:
    places = tuple(each.to(activation.device) for each in places)
    changed = function(activation[places], hook=hook)
    return activation if changed is None else activation.index_put(places, changed)
