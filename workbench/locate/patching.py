"""Activation patching: run the false prompt with one activation a taken from the true prompt's run.

(1) margin  m = logit(true answer) - logit(false answer)
(2) change  D = m(false prompt | a <- a_true) - m(false prompt)
(3) to first order, D = (a_true - a_false) . dm/da, which gives every unit's from one gradient
(4) effect  mean D / mean [m(true prompt) - m(false prompt)], the share of the gap that comes back

A unit is a head, or at the other sites a position. `Patching.effect` is equation 4.
"""

from functools import partial
from typing import Any, Unpack

import torch
from einops import einsum
from jaxtyping import Bool, Float, Int
from torch import Tensor

from workbench.data import Prompt, Shorthand
from workbench.data.judge import Judge
from workbench.hooks import site_name
from workbench.locate.patching_result import Patching
from workbench.locate.prompt_pairs import Answers, PromptPairs, Prompts
from workbench.model.classes import Model, check_model
from workbench.model.identity import provenance
from workbench.passes.pairs import Run, map_pairs
from workbench.passes.run import check_finite
from workbench.progress import Stage

Masks = Bool[Tensor, "pair unit pos head"]
"""What each unit patches. Outside the heads, the last axis has length 1."""


def margin(logits: Float[Tensor, "pair vocab"], answers: Int[Tensor, "pair 2"]) -> Float[Tensor, " pair"]:
    """Equation 1."""
    true, false = logits.gather(1, answers).T
    return (true - false).float().cpu()


def paste(activation: Tensor, hook: Any, *, source: Tensor, mask: Tensor) -> Tensor:
    """Equation 2, as a hook function: `source` where `mask` is true, and elsewhere the activation.

    Args:
        activation: `[batch, pos, d_model]`, or at the heads `[batch, pos, head, d_head]`.
        hook: TransformerLens' hook point.
        source: the other run's activation, of the same shape.
        mask: booleans of shape `[batch, pos]`, or at the heads also `[batch, pos, head]`.
    """
    mask = mask.to(activation.device).reshape(*mask.shape, *[1] * (activation.ndim - mask.ndim))
    return torch.where(mask, source.to(activation), activation)


def first_order(
    true: Float[Tensor, "pair pos ..."], false: Float[Tensor, "pair pos ..."], gradient: Tensor, masks: Masks
) -> Float[Tensor, "pair unit"]:
    """Equation 3 for one layer, from both runs' activations and the gradient of the false run's margin."""
    products = ((true.float() - false.float()) * gradient).sum(dim=-1).float().cpu().view_as(masks[:, 0])
    return einsum(products, masks.float(), "pair pos head, pair unit pos head -> pair unit")


def unit_masks(patchable: Bool[Tensor, "pair pos"], heads: int | None) -> Masks:
    """A head is patched at all the patchable positions together. With no `heads`, each of those is a unit."""
    if heads is None:
        return (patchable[:, None] & torch.eye(patchable.shape[1], dtype=torch.bool))[..., None]
    return patchable[:, None, :, None] & torch.eye(heads, dtype=torch.bool)[:, None]


def by_patching(true: Run, false: Run, answers: Tensor, masks: Masks) -> Float[Tensor, "pair layer unit"]:
    """Equation 2, with one run of the false prompt for each layer and unit."""
    changes, before = torch.zeros(len(masks), len(true.cache), masks.shape[1]), margin(false.logits, answers)
    cells = masks.flatten(2).any(dim=-1).nonzero()
    for layer, (name, source) in Stage("Layers", enumerate(true.cache.items())):
        for pair, unit in (batch.T for batch in cells.split(false.batch_size) if len(batch)):
            hook = partial(paste, source=source[pair], mask=masks[pair, unit])
            after = margin(false.again(pair.tolist(), [(name, hook)]), answers[pair])
            changes[pair, layer, unit] = after - before[pair]
    return changes


def by_gradient(true: Run, false: Run, answers: Tensor, masks: Masks) -> Float[Tensor, "pair layer unit"]:
    """Equation 3, with one backward pass for all layers and units."""
    gradients = torch.autograd.grad(margin(false.logits, answers).sum(), list(false.cache.values()))
    layers = zip(true.cache.values(), false.cache.values(), gradients, strict=True)
    return torch.stack([first_order(*layer, masks).detach() for layer in layers], dim=1)


def patch(
    model: Model,
    true_prompts: Prompts,
    false_prompts: Prompts,
    *,
    site: str = "resid",
    exact: bool = True,
    answers: Answers | None = None,
    judge: Judge | None = None,
    position: int | None = None,
    prompt: Prompt | None = None,
    batch_tokens: int | None = None,
    **shorthand: Unpack[Shorthand],
) -> Patching:
    """Copy each activation of the true prompts into the false ones, and see how much of the answer follows.

    Positions are counted from the end, back to a pair's first differing token. Where one prompt of a pair is
    longer, the first tokens of its differing part have no partner and are not patched.

    Args:
        model: a TransformerLens model.
        true_prompts: texts or conversations that end where the answer comes.
        false_prompts: one for each true prompt, as like it as may be.
        site: "resid", "attn" or "mlp" give a map by layer and position; "heads" gives one by layer and head.
        exact: run each patch. Otherwise one gradient estimates them all, which is far faster but misses
            effects that saturate.
        answers: the true and the false prompts' answers, one token each, as words such as `(" Yes", " No")`
            or as ids; or one such pair for each pair of prompts. By default they are the prompts' likeliest
            next tokens, or where those are the same, the token that each most favours over the other.
        judge: take the prompts as statements, put them in this judge's prompt, and use its two answers.
        position: patch only this token, counted from the end, so -1 is the last. By default a head is
            patched at all positions together.
        prompt: the prompts' format.
        batch_tokens: tokens in a batch. The default suits the device.
        **shorthand: `primer=`, `chat=` or `system=`, which set those fields of `prompt`.
    """
    check_model(model)
    names = [site_name(site, layer) for layer in range(model.cfg.n_layers)]
    pairs = PromptPairs(model, [true_prompts, false_prompts], answers, judge, Prompt.of(prompt, **shorthand))
    masks = unit_masks(pairs.patchable(position), model.cfg.n_heads if site == "heads" else None)
    over_pairs = partial(map_pairs, model, pairs.true, pairs.false, pairs.width, batch_tokens=batch_tokens)

    def unpatched(which: slice, true: Run, false: Run) -> dict[str, Tensor]:
        chosen = pairs.answers(which, true.logits, false.logits)
        distance = (true.logits.softmax(dim=-1) - false.logits.softmax(dim=-1)).abs().sum(dim=-1) / 2
        margins = {"true": margin(true.logits, chosen), "false": margin(false.logits, chosen).detach()}
        return margins | {"answers": chosen, "distance": distance.detach()}

    def patched(which: slice, true: Run, false: Run) -> tuple[dict[str, Tensor], Tensor]:
        before = unpatched(which, true, false)
        return before, (by_patching if exact else by_gradient)(true, false, before["answers"], masks[which])

    # Exact patching is slow, so its prompts are checked first.
    table = pairs.table(over_pairs(unpatched)) if exact else None
    baselines, changes = zip(*over_pairs(patched, names, gradients=not exact), strict=True)
    table = pairs.table(baselines) if table is None else table
    fields: dict[str, Any] = {"site": site, "exact": bool(exact)}
    record = provenance(model, **fields, position=position and int(position), **pairs.prompt.record())
    tokens = [] if site == "heads" else pairs.token_names()
    return Patching(check_finite(torch.cat(changes)), table, tokens, record, prompt=pairs.prompt, **fields)
