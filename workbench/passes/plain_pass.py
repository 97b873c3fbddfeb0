"""The pass that honours any hook: the model's own forward method, on one whole, unpadded text at a time."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from workbench.hooks import Intervention
from workbench.hooks.positions import before_answer
from workbench.model.classes import Model, context_length, forward, has_plain_logits, recording
from workbench.model.rows import Row
from workbench.passes.schedule import Draft, Points, Schedule, Steps

BEFORE_THE_LOGITS = ("blocks.", "embed.", "pos_embed.", "hook_embed", "hook_pos_embed")
LOWEST_LOGIT = -1e30  # a hook may ban a token with minus infinity, which elsewhere means a fault


def read(
    model: Model, points: Points, row: Row, variant: Intervention | None, sites: Sequence[str] = ()
) -> tuple[Tensor, dict[str, Tensor]]:
    """A `Readout`'s `final` and `captured`, at the row's read positions."""
    ids = row.ids[: context_length(model)]  # lm-eval's texts end in one more token, which is only predicted
    if row.read.start <= row.last_prompt:  # otherwise the whole text is what is read, as in `collect`
        variant = before_answer(variant, len(ids) - 1 - row.last_prompt)
    tokens, schedule = torch.from_numpy(ids).long()[None], Schedule([variant])
    levels = torch.from_numpy(schedule.levels(np.arange(len(ids)) - row.last_prompt))[None]
    last, seen = f"blocks.{model.cfg.n_layers - 1}.hook_resid_post", dict[str, Tensor]()
    hooks = schedule.hooks(variant, levels) + recording([*sites, last], seen)
    early = {point for name, point in points.named.items() if name.startswith(BEFORE_THE_LOGITS)}
    if has_plain_logits(model) and points.hooked | points.of(variant) <= early:
        final = forward(model, tokens, hooks)[0, row.read]
    else:
        logits = forward(model, tokens, hooks, to_logits=True)[0, row.read]
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32)).clamp(min=LOWEST_LOGIT)
        final = torch.cat([seen[last][0, row.read].to(logits), logits], dim=-1)
    return final, {site: seen[site][0, row.read] for site in sites}


def decode(model: Model, points: Points, drafts: Sequence[Draft]) -> Steps:
    """Continue the drafts, running the whole text again for each token."""
    for draft in drafts:
        while not draft.done:
            ids = np.append(draft.row.ids, draft.written).astype(np.int32)
            row = Row(ids, draft.row.last_prompt, range(len(ids) - 1, len(ids)))
            yield [draft], read(model, points, row, before_answer(draft.variant, len(draft.written)))[0]
