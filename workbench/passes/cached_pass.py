"""The pass that every model can run, through its own forward method and key-value cache.

The opening that all rows share (the primer) runs once, each prompt once, and then the answers. Prompts are
batched with others of their length, so no padding lies inside a text, where a sliding window would count it.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from workbench.hooks import Intervention
from workbench.model.classes import Model, new_cache, residual, select_rows
from workbench.model.rows import Row, common_length
from workbench.passes.schedule import LEVELS, Readout, Schedule, Variants, recording

CACHED_PER_NEW_TOKEN = 8  # a batch's copy of the cache may hold this many times its budget of tokens


def read(
    model: Model, rows: Sequence[Row], variants: Variants, sites: Sequence[str], budget: int
) -> Iterator[Readout]:
    schedule = Schedule(variants)
    codes = [schedule.codes(row) for row in rows]
    first_read = np.cumsum([0] + [len(row.read) for row in rows])
    shared, families = _plan(rows, codes)

    def run(
        variant: Intervention | None, pieces: list[NDArray], done: int, past: Any, extra: Any = ()
    ) -> Tensor:
        batch = pad_sequence([torch.from_numpy(piece).long() for piece in pieces], batch_first=True)
        # Padding on the right needs no mask: nothing that is read comes after it.
        real = torch.ones(len(batch), done + batch.shape[1], dtype=torch.bool)
        return residual(
            model, batch // LEVELS, real, past, [*schedule.hooks(variant, batch % LEVELS), *extra]
        )

    def branch(past: Any, sources: list[int], done: int) -> Any:
        return select_rows(model, past, torch.tensor(sources)) if done else new_cache(model, len(sources))

    for number, variant in enumerate(variants):
        opening = new_cache(model, 1)
        if shared:
            run(variant, [codes[0][:shared]], 0, opening)
        for cut, same_length in families.items():
            for span in batches([cut - shared] * len(same_length), shared, budget):
                batch = same_length[span]
                prompts, sources = opening, [0] * len(batch)
                if cut > shared:
                    prompts, sources = branch(opening, sources, shared), list(range(len(batch)))
                    run(variant, [codes[family[0]][shared:cut] for family in batch], shared, prompts)
                answers = [
                    (row, source) for source, family in zip(sources, batch, strict=True) for row in family
                ]
                answers.sort(key=lambda answer: len(codes[answer[0]]))
                for part in batches([len(codes[row]) - cut for row, _ in answers], cut, budget):
                    members = [row for row, _ in answers[part]]
                    past = branch(prompts, [source for _, source in answers[part]], cut)
                    captured: dict[str, Tensor] = {}
                    pieces = [codes[row][cut:] for row in members]
                    hidden = run(variant, pieces, cut, past, recording(sites, captured))
                    where = [(i, at - cut) for i, row in enumerate(members) for at in rows[row].read]
                    index = tuple(torch.tensor(where).T)
                    reads = torch.cat([torch.arange(first_read[row], first_read[row + 1]) for row in members])
                    captured = {site: value[index] for site, value in captured.items()}
                    yield Readout(number, reads, torch.arange(len(reads)), hidden[index], captured)


def _plan(rows: Sequence[Row], codes: list[NDArray]) -> tuple[int, dict[int, list[list[int]]]]:
    """The length of the shared opening, and the families of rows with one prompt, by that prompt's length."""
    cuts = [max(0, min(row.last_prompt, row.read.start)) for row in rows]
    shared = min(*cuts, *(common_length(codes[0], other) for other in codes))
    by_prompt = defaultdict(list)
    for row, cut in enumerate(cuts):
        by_prompt[codes[row][shared:cut].tobytes()].append(row)
    families = defaultdict(list)
    for family in by_prompt.values():
        families[cuts[family[0]] if len(family) > 1 else shared].append(family)
    return shared, families


def batches(lengths: list[int], cached: int, budget: int) -> Iterator[slice]:
    """Cut ascending `lengths` into runs whose padded size and cache fit the budget."""
    start = 0
    for end, length in enumerate(lengths):
        rows = end - start + 1
        if rows > 1 and max(rows * length, rows * (cached + length) // CACHED_PER_NEW_TOKEN) > budget:
            yield slice(start, end)
            start = end
    yield slice(start, len(lengths))


class Decoder:
    """Continues a batch of prompts, one token at a time."""

    def __init__(self, model: Model, rows: Sequence[Row], variant: Intervention | None) -> None:
        self.model, self.variant, self.schedule = model, variant, Schedule([variant])
        codes = [torch.from_numpy(self.schedule.codes(row)).long() for row in rows]
        padded = pad_sequence(codes, batch_first=True, padding_value=-1, padding_side="left")
        self.real: Bool[Tensor, "batch pos"] = padded >= 0
        self.past, self.steps = new_cache(model, len(rows)), 0
        self.hidden = self._run(padded.clamp(min=0) // LEVELS, padded.clamp(min=0) % LEVELS)

    def advance(self, tokens: Int[Tensor, " batch"]) -> None:
        self.steps += 1
        self.real = torch.nn.functional.pad(self.real, (0, 1), value=True)
        levels = self.schedule.levels(np.full((len(tokens), 1), self.steps))
        self.hidden = self._run(tokens[:, None], torch.from_numpy(levels))

    def _run(self, tokens: Tensor, levels: Tensor) -> Float[Tensor, "batch d_model"]:
        hooks = self.schedule.hooks(self.variant, levels)
        return residual(self.model, tokens, self.real, self.past, hooks)[:, -1]
