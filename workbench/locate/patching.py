"""Activation patching: run the false prompt with one activation a taken from the true prompt's run.

(1) margin  m = logit(true answer) - logit(false answer)
(2) change  D = m(false prompt | a <- a_true) - m(false prompt)
(3) to first order, D = (a_true - a_false) . dm/da, which gives every unit's from one gradient
(4) effect  mean D / mean [m(true prompt) - m(false prompt)], the share of the gap that comes back

A unit is a head, or at the other sites a position. `Patching.effect` is equation 4. To patch the other way,
exchange "true" and "false" in equations 2 to 4. The patched run is the base, and the other the source.
"""

from functools import partial
from typing import Any, Unpack

import torch
from einops import einsum
from jaxtyping import Bool, Float, Int
from torch import Tensor

from workbench.checks import check_choice
from workbench.data import Prompt, Shorthand
from workbench.data.judge import Judge
from workbench.hooks import Hooks, z_site
from workbench.locate.patching_result import Patching
from workbench.locate.paths import Heads, Path
from workbench.locate.prompt_pairs import Answers, Batch, PromptPairs, Prompts
from workbench.model.classes import Model
from workbench.passes.run import check_finite
from workbench.progress import Stage

Cache = dict[str, Tensor]  # by hook point
Cells = Bool[Tensor, "pair layer unit"]
Changes = Float[Tensor, "pair layer unit"]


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


def by_patching(batch: Batch, cells: Cells, path: Path | None = None) -> Changes:
    """Equation 2, with one run of the base prompt for each of the `cells`."""
    source, base, answers, names, masks, _ = batch
    changes, before = torch.zeros(cells.shape), margin(base.logits, answers)
    for layer, name in Stage("Layers", enumerate(names)):
        for pair, unit, width in base.batches(masks.any(dim=-1) & cells[:, layer, :, None]):
            hook = partial(paste, source=source.cache[name][pair, -width:], mask=masks[pair, unit, -width:])
            hooks: Hooks = [(name, hook)]
            after = path.follow(base, hooks, pair, width, layer) if path else base.again(hooks, pair, width)
            changes[pair, layer, unit] = margin(after, answers[pair]) - before[pair]
    return changes


def gradients(batch: Batch, hooks: Hooks) -> Cache:
    """dm/da in each layer, in the base run under `hooks`."""
    seen: Cache = {}

    def keep(name: str, activation: Tensor, hook: Any) -> Tensor:
        seen[name] = activation.clone().requires_grad_()
        return seen[name]

    logits = batch.base.again([*hooks, *((name, partial(keep, name)) for name in batch.names)])
    found = torch.autograd.grad(margin(logits, batch.answers).sum(), list(seen.values()))
    return dict(zip(seen, found, strict=True))


def first_order(batch: Batch, source: Cache, gradient: Cache) -> Changes:
    """Equation 3, for a patch of the base run from the activations `source`."""
    base, masks = batch.base.cache, batch.masks.float()
    products = [((source[at].float() - base[at].float()) * gradient[at]).sum(dim=-1) for at in batch.names]
    by_place = torch.stack([each.float().cpu().view_as(masks[:, 0]) for each in products])
    return einsum(by_place, masks, "layer pair pos head, pair unit pos head -> pair layer unit")


def by_gradient(batch: Batch, cells: Cells) -> Changes:
    """Equation 3, from one backward pass. A large patch saturates, so those take equation 2 after all.

    They are the `cells`, and of each pair's other cells the largest, as many as there are layers.
    """
    estimate = first_order(batch, batch.source.cache, gradients(batch, []))
    largest = (estimate.abs() * ~cells).flatten(1).topk(len(batch.names)).indices
    cells = cells.flatten(1).scatter(1, largest, True).view_as(cells)
    return torch.where(cells, by_patching(batch, cells), estimate)


def patch(
    model: Model,
    true_prompts: Prompts,
    false_prompts: Prompts,
    *,
    site: str = "resid",
    exact: bool = True,
    into: str = "false",
    to: Heads | str | None = None,
    via: str | None = None,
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
        exact: run each patch. Otherwise one gradient estimates them all, and only those that it would get
            wrong are run: at the tokens that differ, and the largest. Paths are always run.
        into: "false" asks which activations restore the true answer. "true" copies the false prompts'
            activations into the true ones, and asks which remove it.
        to: patch only the paths that end at one or more (layer, head) pairs, or at the "logits". They pass
            MLPs, and no other head. A cell that lies below no receiver is 0.
        via: the receivers' "q", "k" or "v". By default a path enters through all three.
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
    check_choice("into", into, ["false", "true"])
    sides, prompt = [true_prompts, false_prompts], Prompt.of(prompt, **shorthand)
    pairs = PromptPairs(model, sides, answers, judge, prompt, batch_tokens, site, into, position)
    layers, path = range(model.cfg.n_layers), Path.checked(model, site, to, via)
    cells = torch.zeros(len(pairs.masks), len(layers), pairs.masks.shape[1], dtype=torch.bool)
    if exact := bool(exact or path):
        pairs.run()  # refuses prompts with no gap, before the slow part
        cells[:, path.senders(site) if path else layers] = True
        held = [z_site(layer) for layer in layers if path]
        changes = pairs.run(lambda batch: by_patching(batch, cells[batch.numbers], path), also=held)
    else:
        if site != "heads":
            cells[:] = pairs.differing()[:, None]
        changes = pairs.run(lambda batch: by_gradient(batch, cells[batch.numbers]), gradients=True)
    fields: dict[str, Any] = {"site": site, "exact": exact, "into": into, "path": path and path.describe()}
    record = pairs.true.record(**fields, position=position and int(position))
    tokens, found = [] if site == "heads" else pairs.token_names(), check_finite(torch.cat(changes))
    fields |= {"prompt": pairs.true.prompt, "groups": pairs.groups}
    return Patching(found, pairs.table, tokens, record, **fields)
