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
from workbench.hooks import Hooks, site_name, z_site
from workbench.locate.patching_result import Patching
from workbench.locate.paths import Heads, Path
from workbench.locate.prompt_pairs import Answers, PromptPairs, Prompts
from workbench.model.classes import Model, check_model
from workbench.model.identity import provenance
from workbench.passes.pairs import Run, map_runs
from workbench.passes.run import check_finite
from workbench.progress import Stage

Masks = Bool[Tensor, "pair unit pos head"]
"""What each unit patches. Outside the heads, the last axis has length 1."""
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


def first_order(
    source: Float[Tensor, "pair pos ..."], base: Float[Tensor, "pair pos ..."], gradient: Tensor, masks: Masks
) -> Float[Tensor, "pair unit"]:
    """Equation 3 for one layer, from both runs' activations and the gradient of the margin."""
    products = ((source.float() - base.float()) * gradient).sum(dim=-1).float().cpu().view_as(masks[:, 0])
    return einsum(products, masks.float(), "pair pos head, pair unit pos head -> pair unit")


def unit_masks(patchable: Bool[Tensor, "pair pos"], heads: int | None) -> Masks:
    """A head is patched at all the patchable positions together. With no `heads`, each of those is a unit."""
    if heads is None:
        return (patchable[:, None] & torch.eye(patchable.shape[1], dtype=torch.bool))[..., None]
    return patchable[:, None, :, None] & torch.eye(heads, dtype=torch.bool)[:, None]


def gradients(run: Run, answers: Tensor, names: list[str], hooks: Hooks) -> tuple[Tensor, ...]:
    """dm/da at the points `names`, in a run under `hooks`."""
    seen: dict[str, Tensor] = {}

    def keep(name: str, activation: Tensor, hook: Any) -> Tensor:
        seen[name] = activation.clone().requires_grad_()
        return seen[name]

    scores = run.again(range(len(answers)), [*hooks, *((name, partial(keep, name)) for name in names)])
    return torch.autograd.grad(margin(scores, answers).sum(), [seen[name] for name in names])


def by_patching(
    source: Run,
    base: Run,
    answers: Tensor,
    masks: Masks,
    names: list[str],
    cells: Cells,
    path: Path | None = None,
) -> Changes:
    """Equation 2, with one run of the base prompt for each of the `cells`."""
    changes, before = torch.zeros(cells.shape), margin(base.logits, answers)
    reach = masks.any(dim=-1).cummax(dim=-1).values.sum(dim=-1)  # the positions that a patch can change
    for layer, name in Stage("Layers", enumerate(names)):
        waiting = (cells[:, layer] & (reach > 0)).nonzero()
        waiting = waiting[reach[tuple(waiting.T)].argsort()]
        for pair, unit in (batch.T for batch in waiting.split(base.batch_size) if len(batch)):
            width = int(reach[pair, unit].max())
            hook = partial(paste, source=source.cache[name][pair, -width:], mask=masks[pair, unit, -width:])
            hooks: Hooks = [(name, hook)]
            after = path.follow(base, pair, layer, hooks, width) if path else base.again(pair, hooks, width)
            changes[pair, layer, unit] = margin(after, answers[pair]) - before[pair]
    return changes


def by_gradient(
    source: Run, base: Run, answers: Tensor, masks: Masks, names: list[str], run: Cells
) -> Changes:
    """Equation 3, from one backward pass. A large patch saturates, so those take equation 2 after all.

    They are the cells `run`, and of each pair's other cells the largest, as many as there are layers.
    """
    layers = zip(names, gradients(base, answers, names, []), strict=True)
    estimate = torch.stack(
        [first_order(source.cache[at], base.cache[at], own, masks) for at, own in layers], 1
    )
    largest = (estimate.abs() * ~run).flatten(1).topk(len(names)).indices
    run = run.flatten(1).scatter(1, largest, True).view_as(run)
    return torch.where(run, by_patching(source, base, answers, masks, names, run), estimate)


def unpatched(pairs: PromptPairs, which: slice, true: Run, false: Run) -> dict[str, Tensor]:
    """What `PromptPairs.table` needs of one batch."""
    chosen = pairs.answers(which, true.logits, false.logits)
    distance = (true.logits.softmax(dim=-1) - false.logits.softmax(dim=-1)).abs().sum(dim=-1) / 2
    margins = {"true": margin(true.logits, chosen), "false": margin(false.logits, chosen)}
    return margins | {"answers": chosen, "distance": distance}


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
        to: patch only the paths that end at these (layer, head) pairs, or at the "logits". Paths go through
            MLPs, and through no other head. A cell that lies below no receiver is 0.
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
    check_model(model)
    check_choice("into", into, ["false", "true"])
    layers = range(model.cfg.n_layers)
    names, path = [site_name(site, layer) for layer in layers], Path.checked(model, site, to, via)
    pairs = PromptPairs(model, [true_prompts, false_prompts], answers, judge, Prompt.of(prompt, **shorthand))
    masks = unit_masks(pairs.patchable(position), model.cfg.n_heads if site == "heads" else None)
    over_pairs = partial(map_runs, model, [pairs.true, pairs.false], pairs.width, batch_tokens=batch_tokens)
    exact, cells = bool(exact or path), torch.zeros(len(masks), len(layers), masks.shape[1], dtype=torch.bool)
    if exact:
        cells[:, path.senders(site) if path else layers] = True
    elif site != "heads":
        cells[:] = pairs.differing()[:, None]

    def patched(which: slice, true: Run, false: Run) -> tuple[dict[str, Tensor], Changes]:
        before, runs = (
            unpatched(pairs, which, true, false),
            (true, false) if into == "false" else (false, true),
        )
        method: Any = partial(by_patching, path=path) if exact else by_gradient
        return before, method(*runs, before["answers"], masks[which], names, cells[which])

    # Exact patching is slow, so its prompts are checked first.
    table = pairs.table(over_pairs(partial(unpatched, pairs))) if exact else None
    kept = list(dict.fromkeys([*names, *map(z_site, layers)])) if path else names
    baselines, changes = zip(*over_pairs(patched, kept, gradients=not exact), strict=True)
    table = pairs.table(baselines) if table is None else table
    fields: dict[str, Any] = {"site": site, "exact": exact, "into": into, "path": path and path.describe()}
    record = provenance(model, **fields, position=position and int(position), **pairs.prompt.record())
    tokens = [] if site == "heads" else pairs.token_names()
    return Patching(check_finite(torch.cat(changes)), table, tokens, record, prompt=pairs.prompt, **fields)
