"""Which positions a pass steers, and what comes out of it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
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
    """For each of them, its token below. Rows that open alike share tokens."""
    hidden: Float[Tensor, "token d_model"]
    captured: dict[str, Float[Tensor, "token ..."]]


class Schedule:
    """Gives each position a level: the number of the variants' start rules that have begun there."""

    def __init__(self, variants: Variants) -> None:
        starts = {part.start for variant in variants for part in _acting(variant)}
        self.offsets = sorted(STARTS[start][0] for start in starts)

    def levels(self, from_last_prompt: NDArray[Any]) -> NDArray[np.intp]:
        return np.searchsorted(self.offsets, from_last_prompt, side="right")

    def codes(self, row: Row) -> NDArray[np.int32]:
        """Token and level in one number. Two rows may share work only as far as their codes agree."""
        levels = self.levels(np.arange(row.read.stop) - row.last_prompt)
        return (row.ids[: row.read.stop] * LEVELS + levels).astype(np.int32)

    def hooks(self, variant: Intervention | None, levels: Int[Tensor, "batch pos"]) -> Hooks:
        hooks: Hooks = []
        for part in _acting(variant):
            mask = levels > self.offsets.index(STARTS[part.start][0])
            hooks += part.hooks(None if mask.all() else mask)
        return hooks


def _acting(variant: Intervention | None) -> list[Intervention]:
    """Leaving out parts of strength 0 makes their pass the base model's, to the last bit."""
    return [part for part in variant.parts if part.hooks()] if variant is not None else []


def recording(sites: Sequence[str], into: dict[str, Tensor]) -> Hooks:
    """Hooks that store activations under the names asked for, which the bridge's `hook.name` is not."""

    def record(site: str) -> Any:
        return lambda activation, hook: into.update({site: activation})

    return [(site, record(site)) for site in sites]
