"""Which positions a pass steers, and what comes out of it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from numpy.typing import NDArray
from torch import Tensor

from workbench.hooks import STARTS, Hooks, Intervention
from workbench.model.rows import Row

Variants = Sequence[Intervention | None]
"""The versions of the model that one pass runs. None is the unchanged model."""

LEVELS = len(STARTS) + 1


@dataclass(frozen=True)
class Readout:
    """The activations that one batch gave, for one variant."""

    variant: int
    reads: Int[Tensor, " read"]
    """Which reads these are, counting through all rows' `read` ranges in order."""
    tokens: Int[Tensor, " read"]
    """For each of them, its index into `hidden`. Rows with a common prefix share tokens."""
    hidden: Float[Tensor, "token d_model"]
    captured: dict[str, Float[Tensor, "token ..."]]
    logits: Float[Tensor, "token vocab"] | None = None
    """Only where they may not follow from `hidden`, as when a hook acts on the final norm."""

    @property
    def final(self) -> Float[Tensor, "token width"]:
        """What `classes.logits` takes: `hidden`, and after it any `logits`."""
        if self.logits is None:
            return self.hidden
        return torch.cat([self.hidden.to(self.logits), self.logits], dim=-1)


@dataclass(eq=False, slots=True)
class Draft:
    """One prompt's continuation under one variant, as it is being written."""

    number: int
    """Which prompt it is."""
    row: Row
    variant: Intervention | None
    written: list[int] = field(default_factory=list)
    done: bool = False

    @property
    def last(self) -> int:
        """The token that the next one follows."""
        return self.written[-1] if self.written else int(self.row.ids[-1])


Steps = Iterator[tuple[list[Draft], Float[Tensor, "draft width"]]]
"""Unfinished drafts and their final residuals. The caller appends a token to each before the next step."""


class Schedule:
    """Gives each position a level: how many of the variants' start rules have begun there.

    At level 0 no variant acts yet, so all of them can share that position's work.
    """

    def __init__(self, variants: Variants) -> None:
        starts = {part.start for variant in variants for part in acting(variant)}
        self.offsets = sorted(STARTS[start][0] for start in starts)

    def levels(self, from_last_prompt: NDArray[Any]) -> NDArray[np.intp]:
        """The levels of positions that are counted from the last prompt token."""
        return np.searchsorted(self.offsets, from_last_prompt, side="right")

    def codes(self, row: Row) -> NDArray[np.int32]:
        """Token and level in one number. Two rows may share work only as far as their codes agree."""
        levels = self.levels(np.arange(row.read.stop) - row.last_prompt)
        return (row.ids[: row.read.stop] * LEVELS + levels).astype(np.int32)

    def hooks(self, variant: Intervention | None, levels: Int[Tensor, "batch pos"]) -> Hooks:
        """The variant's hooks, each part masked to the positions where it has begun."""
        hooks: Hooks = []
        for part in acting(variant):
            mask = levels > self.offsets.index(STARTS[part.start][0])
            hooks += part.hooks_at(None if mask.all() else mask)
        return hooks

    def draft_hooks(self, drafts: Sequence[Draft], levels: Int[Tensor, "draft pos"]) -> Hooks:
        """Hooks for a batch in which each draft has its own variant."""
        hooks: Hooks = []
        for rows in rows_alike([draft.variant for draft in drafts]):
            own = self.hooks(drafts[rows[0]].variant, levels[rows])
            if len(rows) == len(drafts):
                return own
            index = torch.tensor(rows)
            hooks += [(where, partial(_on_rows, function=function, rows=index)) for where, function in own]
        return hooks


def rows_alike(things: Sequence[Any]) -> list[list[int]]:
    """For each distinct object, the places where it stands."""
    places: dict[int, list[int]] = {}
    for place, thing in enumerate(things):
        places.setdefault(id(thing), []).append(place)
    return list(places.values())


def _on_rows(activation: Tensor, hook: Any, *, function: Callable[..., Any], rows: Tensor) -> Tensor:
    rows = rows.to(activation.device)
    own = activation[rows]
    changed = function(own, hook=hook)
    return activation.index_copy(0, rows, own if changed is None else changed)


def acting(variant: Intervention | None) -> list[Intervention]:
    """The parts that have hooks. Without those of strength 0, a pass is the base model's to the last bit."""
    return [part for part in variant.parts if part.hooks_at(None)] if variant is not None else []


def recording(sites: Sequence[str], into: dict[str, Tensor]) -> Hooks:
    """Hooks that store activations under the names asked for, which the bridge's `hook.name` is not."""

    def record(site: str) -> Any:
        # A copy, since a later hook may edit this tensor in place.
        return lambda activation, hook: into.update({site: activation.clone()})

    return [(site, record(site)) for site in sites]
