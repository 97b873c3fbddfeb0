"""The shared pass that every model can run, through its own forward method and key-value cache.

The prefix that all rows share (the primer) runs once, each prompt once, and then the answers. Prompts are
batched with others of their length, so no padding lies inside a text, where a sliding window would count it.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from workbench.hooks import Intervention
from workbench.model.classes import Model, can_pad_left, new_cache, recording, residual, select_rows
from workbench.model.rows import Row, common_length
from workbench.passes.schedule import LEVELS, Draft, Readout, Schedule, Steps, Variants, rows_alike

CACHED_PER_NEW_TOKEN = 8  # a batch's copy of the cache may hold this many times its budget of tokens


def read(
    model: Model, rows: Sequence[Row], variants: Variants, sites: Sequence[str], budget: int
) -> Iterator[Readout]:
    """The rows' read positions under each variant in turn, in batches of about `budget` tokens."""
    schedule = Schedule(variants)
    codes = [schedule.codes(row) for row in rows]
    first_read = np.cumsum([0] + [len(row.read) for row in rows])
    shared, groups = _plan(rows, codes)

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
        prefix = new_cache(model, 1)
        if shared:
            run(variant, [codes[0][:shared]], 0, prefix)
        for cut, same_length in groups.items():
            for span in batches([cut - shared] * len(same_length), shared, budget):
                batch = same_length[span]
                prompts, sources = prefix, [0] * len(batch)
                if cut > shared:
                    prompts, sources = branch(prefix, sources, shared), list(range(len(batch)))
                    run(variant, [codes[group[0]][shared:cut] for group in batch], shared, prompts)
                answers = [
                    (row, source) for source, group in zip(sources, batch, strict=True) for row in group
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
    """The length of the shared prefix, and the groups of rows with one prompt, by that prompt's length."""
    cuts = [max(0, min(row.last_prompt, row.read.start)) for row in rows]
    shared = min(*cuts, *(common_length(codes[0], other) for other in codes))
    by_prompt = defaultdict(list)
    for row, cut in enumerate(cuts):
        by_prompt[codes[row][shared:cut].tobytes()].append(row)
    groups = defaultdict(list)
    for group in by_prompt.values():
        groups[cuts[group[0]] if len(group) > 1 else shared].append(group)
    return shared, groups


def batches(lengths: list[int], cached: int, budget: int) -> Iterator[slice]:
    """Cut ascending `lengths` into runs whose padded size and cache fit the budget."""
    start = 0
    for end, length in enumerate(lengths):
        rows = end - start + 1
        if rows > 1 and max(rows * length, rows * (cached + length) // CACHED_PER_NEW_TOKEN) > budget:
            yield slice(start, end)
            start = end
    yield slice(start, len(lengths))


def decode(model: Model, drafts: Sequence[Draft], new_tokens: int, budget: int) -> Steps:
    """Continue the drafts in batches, padded on the left, from which finished rows drop out."""
    schedule = Schedule([drafts[rows[0]].variant for rows in rows_alike([each.variant for each in drafts])])
    for batch in _decoding_batches(model, drafts, new_tokens, budget):
        prompts = [torch.from_numpy(schedule.codes(draft.row)).long() for draft in batch]
        codes = pad_sequence(prompts, batch_first=True, padding_value=-1, padding_side="left")
        real, past = codes >= 0, new_cache(model, len(batch))
        tokens, levels = codes.clamp(min=0) // LEVELS, codes.clamp(min=0) % LEVELS
        while True:
            yield batch, residual(model, tokens, real, past, schedule.draft_hooks(batch, levels))[:, -1]
            if not (kept := [number for number, draft in enumerate(batch) if not draft.done]):
                break
            if len(kept) < len(batch):
                batch, past = [batch[number] for number in kept], select_rows(model, past, torch.tensor(kept))
            real = torch.nn.functional.pad(real[kept], (0, 1), value=True)
            tokens = torch.tensor([[draft.last] for draft in batch])
            levels = torch.from_numpy(schedule.levels(np.array([[len(draft.written)] for draft in batch])))


def _decoding_batches(
    model: Model, drafts: Sequence[Draft], new_tokens: int, budget: int
) -> Iterator[list[Draft]]:
    def length(draft: Draft) -> int:
        return len(draft.row.ids) + new_tokens

    ordered = sorted(drafts, key=length)
    for span in batches(list(map(length, ordered)), 0, CACHED_PER_NEW_TOKEN * budget):
        if can_pad_left(model, length(ordered[span][-1])):
            yield ordered[span]
        else:
            yield from (list(alike) for _, alike in groupby(ordered[span], length))
