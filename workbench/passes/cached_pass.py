"""The shared pass that every model can run, through its own forward method and key-value cache.

The prefix that all rows share (the primer) runs once, each prompt once, and then the answers. Prompts are
batched with others of their length, so no padding lies inside a text, where a sliding window would count it.
"""

from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor

from workbench.hooks import Intervention
from workbench.model.classes import KeyValues, Model, can_pad_left, padded, recording
from workbench.model.rows import Row, common_length
from workbench.passes.schedule import LEVELS, Draft, Readout, Schedule, Sites, Steps, read_numbers

CACHED_PER_NEW_TOKEN = 8  # a batch's copy of the cache may hold this many times its budget of tokens


def read(
    model: Model, rows: list[Row], variant: Intervention | None, number: int, sites: Sites, budget: int
) -> Iterator[Readout]:
    """The rows' read positions under the variant with this `number`, in batches of about `budget` tokens."""
    schedule, numbers = Schedule([variant]), read_numbers(rows)
    codes = [schedule.codes(row) for row in rows]
    shared, groups = _plan(rows, codes)

    def run(past: KeyValues, pieces: list[np.ndarray], extra: Any = ()) -> Tensor:
        batch = padded(pieces)  # on the right it needs no mask: nothing that is read comes after it
        return past.extend(batch // LEVELS, [*schedule.hooks(variant, batch % LEVELS), *extra])

    prefix = KeyValues(model)
    if shared:
        run(prefix, [codes[0][:shared]])
    for cut, same_length in groups.items():
        for batch in _batches(dict.fromkeys(same_length, cut - shared), shared, budget):
            prompts = prefix.select([0] * len(batch))
            if cut > shared:
                run(prompts, [codes[group[0]][shared:cut] for group in batch])
            prompt_of = {row: place for place, group in enumerate(batch) for row in group}
            for answers in _batches({row: len(codes[row]) - cut for row in prompt_of}, cut, budget):
                past, captured = prompts.select([prompt_of[row] for row in answers]), dict[str, Tensor]()
                hidden = run(past, [codes[row][cut:] for row in answers], recording(sites, captured))
                where = [(i, at - cut) for i, row in enumerate(answers) for at in rows[row].read]
                index, reads = tuple(torch.tensor(where).T), torch.cat([numbers[row] for row in answers])
                captured = {site: value[index] for site, value in captured.items()}
                yield Readout(number, reads, torch.arange(len(reads)), hidden[index], captured)


def _plan(rows: list[Row], codes: list[np.ndarray]) -> tuple[int, dict[int, list[tuple[int, ...]]]]:
    """The length of the shared prefix, and the groups of rows with one prompt, by that prompt's length."""
    cuts = [max(0, min(row.last_prompt, row.read.start)) for row in rows]
    shared = min(*cuts, *(common_length(codes[0], other) for other in codes))
    by_prompt, groups = defaultdict(list), defaultdict(list)
    for row, cut in enumerate(cuts):
        by_prompt[codes[row][shared:cut].tobytes()].append(row)
    for group in by_prompt.values():
        groups[cuts[group[0]] if len(group) > 1 else shared].append(tuple(group))
    return shared, groups


def _batches(lengths: dict[Any, int], cached: int, budget: int) -> Iterator[list[Any]]:
    """The keys of `lengths`, shortest first, in runs whose padded size and cache fit the budget."""
    batch: list[Any] = []
    for item, length in sorted(lengths.items(), key=lambda pair: pair[1]):
        if batch and (len(batch) + 1) * max(length, (cached + length) / CACHED_PER_NEW_TOKEN) > budget:
            yield batch
            batch = []
        batch.append(item)
    yield batch


def decode(model: Model, drafts: list[list[Draft]], new_tokens: int, budget: int) -> Steps:
    """Continue `drafts`, which are listed by variant and then by prompt, in batches padded on the left."""
    schedule = Schedule([own[0].variant for own in drafts])
    lengths = {draft: len(draft.row.ids) + new_tokens for own in drafts for draft in own}
    for batch in _batches(lengths, 0, CACHED_PER_NEW_TOKEN * budget):
        if can_pad_left(model, lengths[batch[-1]]):
            yield from _finish(model, schedule, batch)
        else:
            for _, alike in groupby(batch, lengths.get):
                yield from _finish(model, schedule, list(alike))


def _finish(model: Model, schedule: Schedule, batch: list[Draft]) -> Steps:
    past, tokens = KeyValues(model), padded([draft.row.ids for draft in batch], -1, "left")
    while batch:
        yield batch, past.extend(tokens, schedule.draft_hooks(batch, tokens.shape[1]))[:, -1]
        kept = [number for number, draft in enumerate(batch) if not draft.done]
        if len(kept) < len(batch):
            batch, past = [batch[number] for number in kept], past.select(kept)
        tokens = torch.tensor([[draft.last] for draft in batch])
