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
from workbench.locate.patching import Changes, Masks, by_patching, first_order, gradients, unit_masks
from workbench.locate.prompt_pairs import Answers, Asked, Prompts
from workbench.locate.unit_maps import UnitMap
from workbench.model.classes import Model, check_model, recording
from workbench.model.identity import provenance
from workbench.passes.pairs import Run, map_runs


def blinded(run: Run, ablation: Ablation, inputs: list[str], outputs: list[str]) -> Run:
    """Equation 1 for all readers in one pass: each block gets the unchanged run's inputs, less v."""
    [(_, project_out)], blind = ablation.hooks(), copy.copy(run)
    hooks: Any = [(name, lambda _, hook, x=run.cache[name]: project_out(x, hook)) for name in inputs]
    blind.cache = {}
    run.again(range(len(run.logits)), hooks + recording(outputs, blind.cache))
    return blind


def losses(blind: Run, run: Run, answers: Tensor, masks: Masks, names: list[str], exact: bool) -> Changes:
    """Equation 2 or 3, for the readers whose outputs have these `names`."""
    if exact:
        every = torch.ones(len(masks), len(names), masks.shape[1], dtype=torch.bool)
        return -by_patching(blind, run, answers, masks, names, every)
    layers = zip(names, gradients(run, answers, names, []), strict=True)
    return torch.stack([first_order(run.cache[at], blind.cache[at], g, masks) for at, g in layers], dim=1)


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
    check_model(model)
    direction = checked_direction(model, direction)
    ablation = Ablation(direction.vector.detach())
    ablation.check(model)
    if answers is None and judge is None and prompt is None and not shorthand:
        asked = as_fitted(model, prompts, direction)
    else:
        asked = Asked(model, prompts, answers, judge, Prompt.of(prompt, **shorthand))
    if asked.answer_ids is None:
        raise ValueError("There is no margin to measure; give answers= or judge=.")
    lengths, ids = torch.tensor([len(row.ids) for row in asked.rows]), asked.answer_ids
    check_count("tokens", tokens := int(lengths.max()) if tokens is None else tokens)
    width, cfg = min(int(tokens), int(lengths.max())), model.cfg
    resid, attn, heads, mlps = (
        [site_name(site, layer) for layer in range(cfg.n_layers)]
        for site in ("resid", "attn", "heads", "mlp")
    )
    units = [(heads, cfg.n_heads)] if cfg.attn_only else [(heads, cfg.n_heads), (mlps, 1)]
    inputs, outputs = resid + attn, [name for names, _ in units for name in names]

    def measure(which: slice, run: Run) -> Tensor:
        real = torch.arange(width, 0, -1) <= lengths[which, None]  # a shorter text starts with padding
        blind, own = (
            blinded(run, ablation, inputs, outputs),
            torch.tensor(ids[which], device=run.logits.device),
        )
        return torch.cat([losses(blind, run, own, unit_masks(real, n), at, exact) for at, n in units], dim=2)

    texts = [row.ids for row in asked.rows]
    lost = torch.cat(map_runs(model, [texts], width, measure, inputs + outputs, gradients=not exact))
    by_head, by_mlp = lost[..., : cfg.n_heads], None if cfg.attn_only else lost[..., -1]
    record = provenance(model, tokens=width, exact=bool(exact), **asked.prompt.record())
    return UnitMap(by_head, by_mlp, "Margin lost without the direction", record, prompt=asked.prompt)
