"""Which rows, hook points and positions a pass steers, and what comes out of it."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import compress
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from workbench.hooks import STARTS, Hooks, Intervention
from workbench.model.classes import Model, hooked_modules
from workbench.model.rows import Row
from workbench.model.tokens import tokenizer_of

Variants = Sequence[Intervention | None]
"""The versions of the model that one pass runs. None is the unchanged model."""

Sites = Sequence[str]
LEVELS = len(STARTS) + 1
SHARED_SITES = ("hook_resid_pre", "attn.hook_z", "hook_attn_out", "hook_mlp_out", "hook_resid_post")


@dataclass
class Readout:
    """What one batch gave for one variant. Rows with a common prefix share tokens."""

    variant: int
    reads: Int[Tensor, " read"]  # counting through all rows' `read` ranges in order
    tokens: Int[Tensor, " read"]  # each read's index into the values below
    final: Float[Tensor, "token width"]  # what `classes.logits` takes
    captured: dict[str, Float[Tensor, "token ..."]]


@dataclass(eq=False, slots=True)
class Draft:
    """The continuation of prompt `number` under one variant, as it is being written."""

    number: int
    row: Row
    variant: Intervention | None
    written: list[int]
    done: bool = False

    @property
    def last(self) -> int:
        return self.written[-1] if self.written else int(self.row.ids[-1])


Steps = Iterator[tuple[list[Draft], Float[Tensor, "draft width"]]]
"""Unfinished drafts and their final residuals. The caller appends a token to each before the next step."""


class Points:
    """A model's hook points as they are now. On the bridge, one point has several names."""

    def __init__(self, model: Model) -> None:
        self.named, self.hooked = model.hook_dict, hooked_modules(model)
        self.places = {
            self.named[name]: (layer, site)
            for layer in range(model.cfg.n_layers)
            for site in SHARED_SITES
            if (name := f"blocks.{layer}.{site}") in self.named
        }

    def matching(self, where: str | Callable[[str], bool]) -> set[Any]:
        names = [where] if isinstance(where, str) else filter(where, self.named)
        return {self.named[name] for name in names}

    def of(self, variant: Intervention | None) -> set[Any]:
        hooks = [] if variant is None else variant.hooks_at(None)
        return {point for where, _ in hooks for point in self.matching(where)}

    def can_share(self, variant: Intervention | None, sites: Sites = ()) -> bool:
        """Whether texts may be cut up and packed together under this variant, while `sites` are recorded."""
        if self.hooked or not all(part.pointwise for part in _acting(variant)):
            return False
        return self.of(variant) | {self.named[site] for site in sites} <= self.places.keys()


class Schedule:
    """Gives each position a level: how many start rules have begun there. All variants share level 0."""

    def __init__(self, variants: Variants) -> None:
        self.offsets = sorted({STARTS[part.start][0] for variant in variants for part in _acting(variant)})

    def levels(self, from_last_prompt: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.offsets, from_last_prompt, side="right")

    def codes(self, row: Row) -> np.ndarray:
        """Token and level in one number. Two rows may share work only as far as their codes agree."""
        levels = self.levels(np.arange(row.read.stop) - row.last_prompt)
        return (row.ids[: row.read.stop] * LEVELS + levels).astype(np.int32)

    def hooks(self, variant: Intervention | None, levels: Int[Tensor, "batch pos"]) -> Hooks:
        """The variant's hooks, each part masked to the positions where it has begun."""
        hooks: Hooks = []
        for part in _acting(variant):
            mask = levels > self.offsets.index(STARTS[part.start][0])
            hooks += part.hooks_at(None if mask.all() else mask)
        return hooks

    def draft_hooks(self, drafts: Sequence[Draft], width: int = 1) -> Hooks:
        """Hooks for the last `width` tokens of a batch in which each draft has its own variant."""
        steps = np.array([[len(draft.written)] for draft in drafts])
        levels = torch.from_numpy(self.levels(steps + np.arange(1 - width, 1)))
        by_variant = defaultdict(list)
        for row, draft in enumerate(drafts):
            by_variant[id(draft.variant)].append(row)
        hooks: Hooks = []
        for rows in by_variant.values():
            own = self.hooks(drafts[rows[0]].variant, levels[rows])
            if len(rows) == len(drafts):
                return own
            index = torch.tensor(rows)
            hooks += [(where, partial(_on_rows, function, index)) for where, function in own]
        return hooks


def _on_rows(function: Callable[..., Any], rows: Tensor, activation: Tensor, hook: Any) -> Tensor:
    rows = rows.to(activation.device)
    own = activation[rows]
    changed = function(own, hook=hook)
    return activation.index_copy(0, rows, own if changed is None else changed)


def _acting(variant: Intervention | None) -> list[Intervention]:
    """The parts that have hooks. Without those of strength 0, a pass is the base model's to the last bit."""
    return [part for part in variant.acting if part.hooks_at(None)] if variant is not None else []


def read_numbers(rows: Sequence[Row]) -> Sequence[Int[Tensor, " read"]]:
    """Each row's `Readout.reads`."""
    lengths = [len(row.read) for row in rows]
    return torch.arange(sum(lengths)).split(lengths)


def by_gates(model: Model, rows: Sequence[Row], variants: Variants) -> list[tuple[list[int], Variants]]:
    """The numbers of the rows that all gates treat alike, each with the variants as they act there."""
    gates: dict[int, Any] = {}

    def note(gate: Any) -> bool:
        gates[id(gate)] = gate
        return True

    def acting(opened: frozenset[int]) -> Variants:
        return [variant and variant.picked(lambda gate: id(gate) in opened) for variant in variants]

    for variant in filter(None, variants):
        variant.picked(note)
    if not gates:
        return [(list(range(len(rows))), variants)]
    texts, alike = [_own_text(model, row) for row in rows], defaultdict(list)
    distinct = list(dict.fromkeys(texts))
    picks = {key: set(compress(distinct, _ask(model, gate, distinct))) for key, gate in gates.items()}
    for number, text in enumerate(texts):
        alike[frozenset(key for key in gates if text in picks[key])].append(number)
    return [(numbers, acting(opened)) for opened, numbers in alike.items()]


def _own_text(model: Model, row: Row) -> str:
    """What the user wrote. A row that came as tokens is decoded."""
    if row.asked is not None:
        return row.asked
    prompt = row.ids[: row.last_prompt + 1] if row.last_prompt > 0 else row.ids
    return tokenizer_of(model).decode(prompt, skip_special_tokens=True)


def _ask(model: Model, gate: Any, texts: list[str]) -> list[Any]:
    if not callable(gate):
        return (gate.score(model, texts) > 0).tolist()
    answers: Any = None
    with suppress(AttributeError, TypeError):  # what a function of one text makes of a list
        answers = gate(texts)
    one_each = isinstance(answers, Iterable) and not isinstance(answers, str)
    one_each = one_each and getattr(answers, "ndim", None) != 0
    answers = list(answers if one_each else map(gate, texts))
    if len(answers) != len(texts):
        raise ValueError(f"The gate gave {len(answers)} answers for {len(texts)} prompts; give one for each.")
    answers = [each.tolist() if hasattr(each, "tolist") else each for each in answers]  # NumPy's and torch's
    for answer in answers:
        if not isinstance(answer, re.Match) and answer not in (True, False, None):
            raise ValueError(
                f"The gate gave {answer!r:.60}, which is neither true nor false; have it compare a score "
                "with a threshold, as in `score > 0.5`."
            )
    return answers
