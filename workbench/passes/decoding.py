"""The one decoding loop, over whichever pass is exact for each variant."""

from collections.abc import Callable, Sequence

import torch

from workbench.model.classes import Model, logits
from workbench.model.rows import Row
from workbench.model.tokens import end_tokens
from workbench.passes import cached_pass, plain_pass, slots
from workbench.passes.edits import Points
from workbench.passes.families import stack_of
from workbench.passes.gates import by_gates
from workbench.passes.run import check_finite, retry_on_oom
from workbench.passes.sampling import Sampling
from workbench.passes.schedule import Draft, Steps, Variants
from workbench.progress import Stage

VARIANTS_AT_ONCE = 16  # each may need its own keys and values of the primer


@torch.no_grad()
def write(
    model: Model,
    rows: Sequence[Row],
    variants: Variants,
    new_tokens: int,
    sampling: Sampling,
    stopped: Callable[[Draft], bool] | None = None,
    batch_tokens: int | None = None,
) -> list[list[list[int]]]:
    """For each variant and row, the next ids: `new_tokens`, or up to an end token or until `stopped`."""
    draws, ends = sampling.draws(len(rows), new_tokens), end_tokens(model)
    groups = by_gates(model, rows, variants) if rows else []

    def work(budget: int) -> list[list[list[int]]]:
        drafts = [
            [[Draft(at, rows[at], each) for at in numbers] for each in acting] for numbers, acting in groups
        ]
        with Stage("Generating", total=len(variants) * len(rows)) as bar:
            for batch, hidden in (step for own in drafts for step in _steps(model, own, new_tokens, budget)):
                tokens = sampling.choose(logits(model, check_finite(hidden)), batch, draws)
                for draft, token in zip(batch, tokens.tolist(), strict=True):
                    draft.written.append(token)
                    ended = token in ends or len(draft.written) == new_tokens
                    draft.done = ended or (stopped is not None and stopped(draft))
                bar.update(sum(draft.done for draft in batch))
        written: list[list[list[int]]] = [[[] for _ in rows] for _ in variants]
        for group in drafts:
            for own, found in zip(written, group, strict=True):
                for draft in found:
                    own[draft.number] = draft.written
        return written

    return retry_on_oom(model, work, batch_tokens)


def _steps(model: Model, drafts: list[list[Draft]], new_tokens: int, budget: int) -> Steps:
    points, sharing = Points(model), []
    for own in drafts:
        if points.can_share(own[0].variant):
            sharing.append(own)
        else:
            yield from plain_pass.decode(model, points, own)
    for first in range(0, len(sharing), VARIANTS_AT_ONCE):
        some = sharing[first : first + VARIANTS_AT_ONCE]
        if stack := stack_of(model, points, max(len(draft.row.ids) for draft in some[0]) + new_tokens):
            yield from slots.decode(stack, some, new_tokens, budget)
        else:
            yield from cached_pass.decode(model, [draft for own in some for draft in own], new_tokens, budget)
