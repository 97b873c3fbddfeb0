"""Direct attribution: the residual stream is a sum, so a linear reading of it is a sum too.

(1) stream      x = embeddings + biases + sum_h z_h W_O[h] + sum_l mlp_l
(2) reading     r = v . x + a constant
(3) projection  v is the unit direction
(4) margin      v = g * (W_U[a] - W_U[b]) / sigma(x), centred if the final norm centres: model/norms.py
(5) shares      r_h = v . z_h W_O[h], and r_l = v . mlp_l

Sigma keeps its value for the whole stream, so a share leaves out what a part does through later layers.
"""

import re
from dataclasses import replace
from typing import Any, Unpack

import torch
from einops import einsum
from jaxtyping import Float, Int
from torch import Tensor

from workbench.checks import check_size, checked_layer
from workbench.data import Prompt, Shorthand
from workbench.data.judge import SLOT, Judge
from workbench.geometry import Direction, as_direction
from workbench.hooks import residual_site, site_name, z_site
from workbench.locate.detector import Detector
from workbench.locate.patching import margin
from workbench.locate.prompt_pairs import Answers, Asked, Prompts, as_list, fingerprints
from workbench.locate.unit_maps import Attribution
from workbench.model.classes import Model, check_model, logits, unembedding
from workbench.model.examples import text_rows
from workbench.model.identity import provenance
from workbench.model.norms import check_linear, through_norm
from workbench.model.rows import Row
from workbench.origin import check_origin
from workbench.passes.run import check_finite, logit_rows, states

Stream = Float[Tensor, "read d_model"]


def margin_reading(model: Model, x: Stream, answers: Int[Tensor, "read 2"]) -> Stream:
    """Equation 4. A soft cap on the logits shrinks the margin, and so every share, by one factor."""
    (weight, _), norm = unembedding(model), getattr(model, "ln_final", None)
    first, second = weight[answers.to(weight.device)].cpu().double().unbind(dim=1)
    v = through_norm(model, norm, first - second, x)
    if (cap := model.cfg.output_logits_soft_cap) and cap > 0:
        a, b = (
            (through_norm(model, norm, u, x) * x).sum(dim=-1, keepdim=True) / cap for u in (first, second)
        )
        v = v * torch.where(a == b, 1 - a.tanh() ** 2, (a.tanh() - b.tanh()) / (a - b))
    return v


def head_shares(
    model: Model, layer: int, z: Float[Tensor, "read head d_head"], v: Stream
) -> Float[Tensor, "read head"]:
    """Equation 5 for one layer's heads. Gemma-2 and 3 put their sum through a norm of its own."""
    block = model.blocks[layer]
    W_O = block.attn.W_O.cpu().double()
    if (norm := getattr(block, "ln1_post", None)) is not None:
        bias = 0 if block.attn.b_O is None else block.attn.b_O.cpu()
        v = through_norm(model, norm, v, z.flatten(1) @ W_O.flatten(0, 1) + bias)
    return (z * einsum(v, W_O, "read d_model, head d_head d_model -> read head d_head")).sum(dim=-1)


@torch.no_grad()
def attribute(
    model: Model,
    prompts: Prompts,
    *,
    answers: Answers | None = None,
    judge: Judge | None = None,
    onto: Any = None,
    prompt: Prompt | None = None,
    **shorthand: Unpack[Shorthand],
) -> Attribution:
    """What each head and MLP adds directly to the margin between two answers, or writes along a direction.

    Args:
        model: a TransformerLens model.
        prompts: texts or conversations, of any lengths, that end where the answer comes.
        answers: two tokens, as words such as `(" Yes", " No")` or as ids; or one such pair for each prompt.
            The margin is the first one's logit minus the second's.
        judge: take the prompts as statements, put them in this judge's prompt, and use its two answers.
        onto: in place of answers, a direction, a cone's centre, a detector or a `[d_model]` vector. The
            stream is projected on its unit vector at the layer and tokens, and in the format, that it was
            fitted at. A bare vector is read after the last block, at the last token.
        prompt: the prompts' format.
        **shorthand: `primer=`, `chat=` or `system=`, which set those fields of `prompt`.
    """
    check_model(model)
    check_linear(model)
    if (answers is None and judge is None) if onto is None else answers is not None:
        raise ValueError("Give answers= or judge= to attribute a margin, or else onto= for a direction.")
    given = None if prompt is None and not shorthand else Prompt.of(prompt, **shorthand)
    depth = layers = model.cfg.n_layers
    if onto is None:
        asked = Asked(model, prompts, answers, judge, given or Prompt())
        rows, prompt = asked.rows, asked.prompt
    else:
        direction = checked_direction(model, onto)
        rows, prompt = _where_fitted(model, prompts, onto, direction, judge, given)
        depth = layers if direction.layer is None else direction.layer
    mlps = [] if model.cfg.attn_only else [site_name("mlp", layer) for layer in range(depth)]
    sites = [*map(z_site, range(depth)), *mlps, *[residual_site(depth)] * (depth < layers)]
    [(final, seen)] = states(model, rows, sites=sites)
    x = check_finite(seen.get(residual_site(depth), final[:, : model.cfg.d_model]).cpu().double())
    if onto is None:
        assert asked.answers is not None
        v, totals = margin_reading(model, x, asked.answers), margins(model, final, asked.answers)
    else:
        v = direction.unit.cpu().double().expand_as(x)
        totals = (v * x).sum(dim=-1)

    by_head, by_mlp = x.new_zeros(len(x), layers, model.cfg.n_heads), x.new_zeros(len(x), layers)
    for layer in range(depth):
        by_head[:, layer] = head_shares(model, layer, seen[z_site(layer)].cpu().double(), v)
    for layer, name in enumerate(mlps):
        by_mlp[:, layer] = (v * seen[name].cpu()).sum(dim=-1)
    by_head, by_mlp, totals = (
        torch.stack([own.mean(dim=0) for own in each.split([len(row.read) for row in rows])]).float()
        for each in (by_head, by_mlp, totals)
    )
    measure = "Share of the margin (logits)" if onto is None else "Share of the projection"
    record = provenance(model, layer=depth, **prompt.record())
    groups = fingerprints([row.ids for row in rows])
    return Attribution(by_head, by_mlp, measure, record, totals, prompt=prompt, groups=groups)


def margins(model: Model, hidden: Tensor, answers: Int[Tensor, "read 2"]) -> Float[Tensor, " read"]:
    """The model's own logit(first answer) - logit(second), from final residuals."""
    size = logit_rows(model)
    parts = zip((logits(model, own) for own in hidden.split(size)), answers.split(size), strict=True)
    return torch.cat([margin(scores, ids.to(scores.device)) for scores, ids in parts])


def checked_direction(model: Model, thing: Any) -> Direction:
    check_model(model)
    if isinstance(thing, Detector) and thing.head is not None:
        raise ValueError("This detector reads one head, and not the stream; fit it with site='resid'.")
    if getattr(thing, "rank", 1) > 1:
        raise ValueError("A subspace has several directions; give wb.Direction(space.basis[i], space.layer).")
    direction = as_direction(thing)
    check_size(direction.vector, (model.cfg.d_model,))
    check_origin(direction.provenance, model, "This direction")
    if direction.layer in (None, model.cfg.n_layers):  # both are read after the last block
        return direction
    return replace(direction, layer=checked_layer(direction.layer, model.cfg.n_layers))


def as_fitted(
    model: Model,
    prompts: Prompts,
    direction: Direction,
    answers: Answers | None,
    judge: Judge | None,
    prompt: Prompt | None,
) -> Asked:
    """With no answers, judge or format, each statement is put in the direction's judge's prompt, once."""
    if answers is not None or judge is not None or prompt is not None or (judge := direction.judge) is None:
        return Asked(model, prompts, answers, judge, prompt or Prompt())
    before, _, after = judge.prompt.partition(SLOT)
    texts = as_list(prompts)
    if not all(isinstance(own, str) for own in texts):  # a conversation is a whole prompt
        return Asked(model, texts, (judge.yes, judge.no), None, judge.format)
    whole = re.compile(f"{re.escape(before)}(.*){re.escape(after)}", re.DOTALL)
    statements = [found[1] if (found := whole.fullmatch(own)) else own for own in texts]
    return Asked(model, statements, None, judge, Prompt())


def _where_fitted(
    model: Model, prompts: Prompts, onto: Any, direction: Direction, judge: Judge | None, given: Prompt | None
) -> tuple[list[Row], Prompt]:
    """Rows that read a detector's last tokens, or a direction's position."""
    if direction.prompt and not (judge or direction.judge):
        prompt = given or direction.prompt
        rows = text_rows(model, prompts, prompt)  # the texts' own tokens, which in chat are not the last
    else:
        asked = as_fitted(model, prompts, direction, None, judge, given)
        rows, prompt = [replace(row, read=range(len(row.ids))) for row in asked.rows], asked.prompt
    if isinstance(onto, Detector):
        return [replace(row, read=row.read[-onto.window :]) for row in rows], prompt
    if not all(-len(row.read) <= direction.position < 0 for row in rows):
        raise ValueError(f"A prompt has no position {direction.position} from its end; give longer ones.")
    return [replace(row, read=row.read[direction.position :][:1]) for row in rows], prompt
