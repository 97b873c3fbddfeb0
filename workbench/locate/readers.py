"""Which heads and MLPs read a direction: ablate it from one reader's input, and leave the stream as it is.

(1) blind reader  a' = reader(x - <x, v> v), where a head reads through its queries, keys and values
(2) loss          D = m - m(a <- a'), for the margin m
(3) to first order in a' - a, D = (a - a') . dm/da, which gives every reader's from one gradient
"""

import copy
from typing import Any, Unpack

import torch
from torch import Tensor

from workbench.checks import check_count
from workbench.data import Prompt, Shorthand
from workbench.data.judge import Judge
from workbench.hooks import Ablation, site_name
from workbench.locate.attribution import as_fitted, checked_direction
from workbench.locate.patching import Changes, by_patching, first_order, gradients
from workbench.locate.prompt_pairs import Answers, Batch, Prompts, fingerprints, unit_masks
from workbench.locate.unit_maps import UnitMap
from workbench.model.classes import Model, recording
from workbench.passes.pairs import Run, map_runs


def blinded(run: Run, ablation: Ablation, inputs: list[str], outputs: list[str]) -> Run:
    """Equation 1 for all readers in one pass: each block gets the unchanged run's inputs, less v."""
    [(_, project_out)], blind = ablation.hooks(), copy.copy(run)
    hooks: Any = [(name, lambda _, hook, x=run.cache[name]: project_out(x, hook)) for name in inputs]
    blind.cache = {}
    run.again(hooks + recording(outputs, blind.cache))
    return blind


def losses(batch: Batch, exact: bool) -> Changes:
    """Equation 2 or 3. The batch's source is the blind run."""
    if exact:
        shape = len(batch.masks), len(batch.names), batch.masks.shape[1]
        return -by_patching(batch, torch.ones(shape, dtype=torch.bool))
    return -first_order(batch, batch.source.cache, gradients(batch, []))


def readers(
    model: Model,
    prompts: Prompts,
    direction: Any,
    *,
    answers: Answers | None = None,
    judge: Judge | None = None,
    tokens: int | None = None,
    exact: bool = True,
    prompt: Prompt | None = None,
    **shorthand: Unpack[Shorthand],
) -> UnitMap:
    """How much of the margin is lost when one head or MLP alone cannot see a direction.

    Args:
        model: a TransformerLens model.
        prompts: texts or conversations, of any lengths, that end where the answer comes.
        direction: a direction, a cone's centre, a detector or a `[d_model]` vector. Every layer is tried.
        answers: two tokens, as words such as `(" Yes", " No")` or as ids; or one such pair for each prompt.
        judge: take the prompts as statements, put them in this judge's prompt, and use its two answers.
            With no answers or format, it is by default the one that the direction was fitted with.
        tokens: change the reader at only this many last tokens, which is faster. By default it is all.
        exact: run the model for each reader. Otherwise only the reader is run, and one gradient estimates
            what the later layers make of its change.
        prompt: the prompts' format.
        **shorthand: `primer=`, `chat=` or `system=`, which set those fields of `prompt`.
    """
    direction = checked_direction(model, direction)
    ablation = Ablation(direction.vector.detach())
    ablation.check(model)
    given = None if prompt is None and not shorthand else Prompt.of(prompt, **shorthand)
    asked = as_fitted(model, prompts, direction, answers, judge, given)
    if (ids := asked.answers) is None:
        raise ValueError("There is no margin to measure; give answers= or judge=.")
    lengths, cfg = torch.tensor(list(map(len, asked.ids))), model.cfg
    width = int(lengths.max())
    if tokens is not None:
        check_count("tokens", tokens)
        width = min(width, int(tokens))
    real = torch.arange(width, 0, -1) <= lengths[:, None]  # a shorter text starts with padding
    units = {"heads": cfg.n_heads} if cfg.attn_only else {"heads": cfg.n_heads, "mlp": 1}
    names = {at: [site_name(at, layer) for layer in range(cfg.n_layers)] for at in ("resid", "attn", *units)}
    inputs, outputs = names["resid"] + names["attn"], [name for site in units for name in names[site]]

    def measure(which: slice, run: Run) -> Tensor:
        blind, own = blinded(run, ablation, inputs, outputs), torch.arange(len(ids))[which]
        pair = ids[own].to(run.logits.device)
        batches = [Batch(blind, run, pair, names[at], unit_masks(real[own], units[at]), own) for at in units]
        return torch.cat([losses(batch, exact) for batch in batches], dim=2)

    lost = torch.cat(map_runs(model, [asked.ids], width, measure, inputs + outputs, gradients=not exact))
    by_head, by_mlp = lost[..., : cfg.n_heads], None if cfg.attn_only else lost[..., -1]
    record, measured = asked.record(tokens=width, exact=bool(exact)), "Margin lost without the direction"
    return UnitMap(by_head, by_mlp, measured, record, prompt=asked.prompt, groups=fingerprints(asked.ids))
