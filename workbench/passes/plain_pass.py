"""The pass that honours any hook: the model's own forward method, on one whole, unpadded text at a time."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from workbench.hooks import Intervention
from workbench.model.classes import Model, context_length, device_of, has_plain_logits, recording, with_hooks
from workbench.model.rows import Row
from workbench.passes.edits import Points
from workbench.passes.schedule import Draft, Readout, Schedule, Steps

BEFORE_THE_LOGITS = ("blocks.", "embed.", "pos_embed.", "hook_embed", "hook_pos_embed")
LOWEST_LOGIT = -1e30  # a hook may ban a token with minus infinity, which elsewhere means a fault


def read(
    model: Model,
    points: Points,
    rows: Sequence[Row],
    variant: Intervention | None,
    number: int,
    sites: Sequence[str],
) -> Iterator[Readout]:
    """Each row's read positions under one variant, which has this `number`."""
    to_logits, first = _needs_logits(model, points, variant), 0
    for row in rows:
        tokens = torch.arange(len(row.read))
        yield Readout(number, first + tokens, tokens, *_run(model, row, variant, sites, to_logits))
        first += len(row.read)


def decode(model: Model, points: Points, drafts: Sequence[Draft]) -> Steps:
    """Continue the drafts of one variant, running the whole text again for each token."""
    to_logits, only = _needs_logits(model, points, drafts[0].variant), torch.arange(1)
    for draft in drafts:
        while not draft.done:
            ids = np.append(draft.row.ids, draft.written).astype(np.int32)
            row = Row(ids, draft.row.last_prompt, range(len(ids) - 1, len(ids)))
            yield [draft], Readout(0, only, only, *_run(model, row, draft.variant, (), to_logits)).final


def _needs_logits(model: Model, points: Points, variant: Intervention | None) -> bool:
    early = {point for name, point in points.named.items() if name.startswith(BEFORE_THE_LOGITS)}
    return not (has_plain_logits(model) and points.hooked | points.of(variant) <= early)


def _run(
    model: Model, row: Row, variant: Intervention | None, sites: Sequence[str], to_logits: bool
) -> tuple[Tensor, dict[str, Tensor], Tensor | None]:
    """The last block's output, the activations at `sites` and perhaps the logits, at the read positions."""
    ids = row.ids[: context_length(model)]  # lm-eval's texts end in one more token, which is only predicted
    tokens, schedule = torch.from_numpy(ids).long()[None].to(device_of(model)), Schedule([variant])
    levels = torch.from_numpy(schedule.levels(np.arange(len(ids)) - row.last_prompt))[None]
    last, seen = f"blocks.{model.cfg.n_layers - 1}.hook_resid_post", dict[str, Tensor]()
    hooks = schedule.hooks(variant, levels) + recording([*sites, last], seen)
    options = {} if to_logits else {"stop_at_layer": model.cfg.n_layers}
    output = with_hooks(model, hooks, lambda: model(tokens, **options))[0, row.read]
    captured = {site: seen[site][0, row.read] for site in sites}
    if not to_logits:
        return output, captured, None
    wide = output.to(torch.promote_types(output.dtype, torch.float32))
    return seen[last][0, row.read], captured, wide.clamp(min=LOWEST_LOGIT)
