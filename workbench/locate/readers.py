"""Which heads and MLPs read a direction: ablate it from one reader's input, and leave the stream as it is.

(1) blind reader  a' = reader(x - <x, v> v), where a head reads through its queries, keys and values
(2) loss          D = m - m(a <- a'), for the margin m
(3) to first order in a' - a, D = (a - a') . dm/da, which gives every reader's from one gradient
"""

from functools import partial
from typing import Any, Unpack

import torch
from jaxtyping import Float
from torch import Tensor

from workbench.checks import check_count
from workbench.data import Prompt, Shorthand
from workbench.data.judge import Judge
from workbench.hooks import site_name
from workbench.locate.attribution import as_fitted, checked_direction
from workbench.locate.patching import margin, paste
from workbench.locate.prompt_pairs import Answers, Asked, Prompts
from workbench.locate.unit_maps import UnitMap
from workbench.model.classes import Model, check_model, recording
from workbench.model.identity import provenance
from workbench.passes.pairs import Run, map_texts
from workbench.progress import Stage

Outputs = dict[str, Float[Tensor, "text pos ..."]]
Losses = list[Float[Tensor, "text unit"]]


def blind_outputs(run: Run, v: Float[Tensor, " d_model"], inputs: list[str], outputs: list[str]) -> Outputs:
    """Equation 1 for all readers in one pass: each block gets the unchanged run's inputs, less v."""

    def ablated(name: str, activation: Tensor, hook: Any) -> Tensor:
        x = run.cache[name].float()
        return (x - (x @ v.to(x))[..., None] * v.to(x)).to(activation)

    blind: Outputs = {}
    run.again(
        range(len(run.logits)),
        [(name, partial(ablated, name)) for name in inputs] + recording(outputs, blind),
    )
    return blind


def by_ablating(run: Run, blind: Outputs, answers: Tensor, real: Tensor) -> Losses:
    """Equation 2, with one run for each reader."""
    losses, before = [], margin(run.logits, answers)
    for name, source in Stage("Readers", blind.items()):
        units, after = torch.eye(source.shape[2] if source.ndim == 4 else 1, dtype=torch.bool), []
        for cells in torch.arange(len(real) * len(units)).split(run.batch_size):
            text, unit = cells // len(units), cells % len(units)
            hook = partial(paste, source=source[text], mask=real[text, :, None] & units[unit, None])
            after.append(margin(run.again(text, [(name, hook)]), answers[text]))
        losses.append(before[:, None] - torch.cat(after).view(len(real), -1))
    return losses


def by_gradient(run: Run, blind: Outputs, answers: Tensor, real: Tensor) -> Losses:
    """Equation 3, with one backward pass."""
    nudges = {name: torch.zeros_like(own, requires_grad=True) for name, own in blind.items()}
    hooks: Any = [(name, lambda a, hook, own=own: a + own) for name, own in nudges.items()]
    gradients = torch.autograd.grad(
        margin(run.again(range(len(real)), hooks), answers).sum(), [*nudges.values()]
    )
    terms = [
        (run.cache[name].float() - blind[name]) * own for name, own in zip(blind, gradients, strict=True)
    ]
    return [(own.sum(dim=-1).cpu().view(*real.shape, -1) * real[..., None]).sum(dim=1) for own in terms]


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
            With no `answers`, it is by default the one that the direction was fitted with.
        tokens: change the reader at only this many last tokens, which is faster. By default it is all.
        exact: run the model for each reader. Otherwise only the reader is run, and one gradient estimates
            what the later layers make of its change.
        prompt: the prompts' format.
        **shorthand: `primer=`, `chat=` or `system=`, which set those fields of `prompt`.
    """
    check_model(model)
    direction = checked_direction(model, direction)
    direction.ablation().check(model)
    if answers is not None:
        asked = Asked(model, prompts, answers, judge, Prompt.of(prompt, **shorthand))
    else:
        asked = as_fitted(
            model, prompts, direction, judge, Prompt.of(prompt, **shorthand) if prompt or shorthand else None
        )
    if asked.answer_ids is None:
        raise ValueError("There is no margin to measure; give answers= or judge=.")
    lengths, ids = torch.tensor([len(row.ids) for row in asked.rows]), asked.answer_ids
    check_count("tokens", tokens := int(lengths.max()) if tokens is None else tokens)
    width, layers = min(int(tokens), int(lengths.max())), model.cfg.n_layers
    inputs, outputs = (
        [site_name(site, layer) for layer in range(layers) for site in sites[: 2 - model.cfg.attn_only]]
        for sites in (["resid", "attn"], ["heads", "mlp"])
    )

    def measure(which: slice, run: Run) -> Tensor:
        blind, real = (
            blind_outputs(run, direction.unit.detach(), inputs, outputs),
            torch.arange(width, 0, -1) <= lengths[which, None],
        )
        losses = (by_ablating if exact else by_gradient)(
            run, blind, torch.tensor(ids[which], device=run.logits.device), real
        )
        return torch.cat(losses, dim=1).detach().unflatten(1, (layers, -1))

    texts = [row.ids for row in asked.rows]
    lost = torch.cat(map_texts(model, texts, width, measure, inputs + outputs, gradients=not exact))
    by_head, by_mlp = lost[..., : model.cfg.n_heads], None if model.cfg.attn_only else lost[..., -1]
    record = provenance(model, tokens=width, exact=bool(exact), **asked.prompt.record())
    return UnitMap(by_head, by_mlp, "Margin lost without the direction", record, prompt=asked.prompt)
