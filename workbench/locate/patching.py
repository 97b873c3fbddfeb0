"""Activation patching: run the false prompt with one activation from the true prompt's run.

The effect is the share of the gap between the two prompts' answers that comes back. Exactly, that takes a
pass for each activation. To first order it is (true - false activation) . gradient, for all of them at once.
"""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Integral
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from workbench.checks import check_count
from workbench.data import Prompt, Shorthand
from workbench.data.judge import Judge
from workbench.data.prompt import Prompted
from workbench.evaluate.judging import answer_ids, choose_judge
from workbench.hooks import Hooks, site_name
from workbench.model.classes import Model, check_model, frozen, logits, new_cache, residual, select_rows
from workbench.model.identity import provenance
from workbench.model.rows import common_length
from workbench.model.tokens import Messages, listed, prompt_rows, tokenizer_of
from workbench.passes.capture import site_shape
from workbench.passes.run import check_finite, halving
from workbench.probes.maps import HeadMap, check_k, rank_correlation
from workbench.progress import Stage

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

Prompts = str | Messages | Sequence[str | Messages]
Answers = tuple[str, str] | Sequence[tuple[str, str]]

LEAST_GAP = 1e-4  # logits; rounding alone gives less
LEAST_CHANGE = 0.01  # of the next token's probability, for the prompts to count as answering differently
NAME_LENGTH = 14
GRADIENT_MEMORY = 4  # a backward pass keeps every layer's activations, so its batches are this much smaller


def paste(activation: Tensor, hook: Any, *, source: Tensor, mask: Tensor) -> Tensor:
    """The hook function of patching: `source` where `mask` is true, and elsewhere the activation.

    Args:
        activation: `[batch, pos, d_model]`, or at the heads `[batch, pos, head, d_head]`.
        hook: TransformerLens' hook point.
        source: the other run's activation, of the same shape.
        mask: booleans of shape `[batch, pos]`, or at the heads also `[batch, pos, head]`.
    """
    mask = mask.to(activation.device).reshape(*mask.shape, *[1] * (activation.ndim - mask.ndim))
    return torch.where(mask, source.to(activation), activation)


@dataclass(frozen=True, eq=False, repr=False)
class Patching(Prompted):
    """What each activation of the true prompts does to the answers of the false ones."""

    changes: Float[Tensor, "pair layer unit"]
    """In each pair, how far patching one unit (a head or a position) moves the margin, in logits."""
    pairs: pd.DataFrame
    """Each pair's prompts, answers and lengths in tokens, and each prompt's unpatched margin:
    logit(true answer) - logit(false answer)."""
    tokens: list[str]
    """The first pair's tokens at the patched positions, as "false → true" where they differ; or none."""
    provenance: dict[str, Any]
    """The model and the settings."""

    @property
    def site(self) -> str:
        """What was patched: "heads", "resid", "attn" or "mlp"."""
        return self.provenance["settings"]["site"]

    @property
    def gap(self) -> float:
        """The true prompts' mean margin minus the false prompts', in logits."""
        return float((self.pairs["true_margin"] - self.pairs["false_margin"]).mean())

    @property
    def effect(self) -> Float[Tensor, "layer unit"]:
        """The share of the gap that comes back: 0 is none, 1 is all. The last position is the last column."""
        return self.changes.mean(dim=0) / self.gap

    def top(self, k: int | None = None) -> list[tuple[int, int]]:
        """The largest effects, as (layer, head) or as (layer, position counted from the end).

        Args:
            k: how many; by default 4.5% of the cells.
        """
        best = self.to_frame().iloc[: check_k(k, self.effect.numel())]
        return list(zip(best["layer"].tolist(), best.iloc[:, 1].tolist(), strict=True))

    def correlation(self, other: "Patching | HeadMap") -> float:
        """Spearman's rank correlation with another map of the same shape.

        Args:
            other: a patching, such as the exact one, or the probes' accuracies.
        """
        return rank_correlation(self.effect, other.accuracy if isinstance(other, HeadMap) else other.effect)

    def figure(self, beside: HeadMap | None = None) -> "Figure":
        """A heat map of the effects.

        Args:
            beside: probes of the same model, at any site, to draw on the left.
        """
        from workbench import plots

        if not isinstance(beside, HeadMap | None):
            raise ValueError(f"beside is a {type(beside).__name__}; give the result of wb.probe.")
        return plots.patching_map(
            self.effect.numpy(),
            [f"{name} ({at})" for at, name in enumerate(self.tokens, -len(self.tokens))],
            title=f"Patching {self._setting()}",
            accuracy=None if beside is None else beside.accuracy.cpu().numpy(),
            luck=None if beside is None else beside.luck,
        )

    def to_frame(self) -> pd.DataFrame:
        """One row per layer and head or position, largest `effect` first. `logits` is the same in logits."""
        layer, unit = (axis.ravel() for axis in np.indices(self.effect.shape))
        place: dict[str, Any] = {"head": unit}
        if self.site != "heads":
            place = {"position": unit - len(self.tokens), "token": [self.tokens[at] for at in unit]}
        effect = self.effect.flatten().double().numpy()
        frame = pd.DataFrame({"layer": layer, **place, "effect": effect, "logits": effect * self.gap})
        return frame.sort_values("effect", ascending=False, kind="stable", ignore_index=True)

    def describe(self) -> str:
        [(layer, unit)] = self.top(1)
        unequal = int((self.pairs["true_length"] != self.pairs["false_length"]).sum())
        aligned = f" ({unequal} of unequal length, aligned at the end)" if unequal else ""
        place = f"layer {layer}, {'head' if self.site == 'heads' else 'position'} {unit}"
        return (
            f"{self._setting()}, {len(self.pairs)} pair{'s' * (len(self.pairs) > 1)}{aligned}, "
            f"gap {self.gap:.3g} logits; {place} restores {self.effect.max():.0%}"
        )

    def _setting(self) -> str:
        return f"{self.site}, {'exact' if self.provenance['settings']['exact'] else 'by gradient'}"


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
        answers: the true and the false prompts' answers, one token each, such as `(" Yes", " No")`; or one
            such pair for each pair of prompts. By default they are the prompts' own likeliest next tokens,
            or where those are the same, the token that each prompt most favours over the other.
        judge: take the prompts as statements, put them in this judge's prompt, and use its two answers.
        position: patch only this token, counted from the end, so -1 is the last. By default a head is
            patched at all positions together.
        prompt: the prompts' format.
        batch_tokens: tokens in a batch. The default suits the device.
        **shorthand: `primer=`, `chat=` or `system=`, which set those fields of `prompt`.
    """
    check_model(model)
    site_name(site, 0)
    if batch_tokens is not None:
        check_count("batch_tokens", batch_tokens)
    prompt, sides = Prompt.of(prompt, **shorthand), [listed(true_prompts), listed(false_prompts)]
    if not len(sides[0]) == len(sides[1]) > 0:
        raise ValueError(
            f"There are {len(sides[0])} true and {len(sides[1])} false prompts; give one or more pairs."
        )
    asked = sides
    if judge is not None:
        judge = choose_judge(model, judge)
        if (
            answers is not None
            or prompt != Prompt()
            or not all(isinstance(s, str) for s in sides[0] + sides[1])
        ):
            raise ValueError(
                "A judge has its own prompt and answers; give it statements as text, and no more."
            )
        asked = [[judge.ask(statement) for statement in side] for side in sides]
        prompt, answers = judge.format, (judge.yes, judge.no)
    true, false = ([row.ids for row in prompt_rows(model, side, prompt)] for side in asked)
    wanted = None if answers is None else _answer_tokens(model, answers, len(true))
    spans = [_span(*pair) for pair in zip(true, false, strict=True)]
    if position is not None and (not isinstance(position, Integral) or not -max(spans) <= position < 0):
        raise ValueError(
            f"position={position!r} is not where the prompts differ, or after it; give -{max(spans)} to -1."
        )

    def work(budget: int) -> list[Tensor]:
        shared = min(len(ids) - span for side in (true, false) for ids, span in zip(side, spans, strict=True))
        shared = min(shared, *(common_length(true[0], ids) for ids in true + false))
        run = _Runner(model, true[0][:shared])
        tokens = budget if exact else budget // GRADIENT_MEMORY
        at_once = max(1, tokens // (max(map(len, true + false)) - shared))

        def over_batches(measure: Callable[[_Batch, Tensor], Tensor]) -> list[Tensor]:
            found = []
            for first in Stage("Patching", range(0, len(true), at_once)):
                own = slice(first, first + at_once)
                given = None if wanted is None else wanted[own]
                batch = _Batch(run, site, true[own], false[own], given, gradients=not exact)
                changes = measure(batch, batch.masks(spans[own], max(spans), position))
                found.append((changes, batch.margins, batch.answers, batch.moved))
            return [torch.cat(part) for part in zip(*found, strict=True)]

        # Exact patching is slow, so it waits until the prompts are known to answer differently.
        changes, margins, chosen, moved = over_batches(
            (lambda batch, _: batch.margins) if exact else _Batch.by_gradient
        )
        _check_gap(
            (margins[:, 0] - margins[:, 1]).mean().item(), moved.mean().item() if wanted is None else 1
        )
        if exact:
            changes = over_batches(partial(_Batch.exactly, at_once=at_once))[0]
        return [changes, margins, chosen]

    with frozen(model):
        changes, margins, chosen = halving(model, work, batch_tokens)
    decode = tokenizer_of(model).decode
    pairs = pd.DataFrame()
    for side, (name, ids) in enumerate([("true", true), ("false", false)]):
        pairs[name] = [each if isinstance(each, str) else each[-1]["content"] for each in sides[side]]
        pairs[f"{name}_answer"] = [decode([token]) for token in chosen[:, side].tolist()]
        pairs[f"{name}_margin"], pairs[f"{name}_length"] = margins[:, side].tolist(), list(map(len, ids))
    tokens = [] if site == "heads" else _token_names(model, true, false, max(spans))
    settings = {"site": site, "exact": bool(exact), "position": position and int(position), **prompt.record()}
    return Patching(check_finite(changes), pairs, tokens, provenance(model, **settings))


class _Runner:
    """Runs texts after the opening that they all share, which is computed once."""

    def __init__(self, model: Model, opening: np.ndarray) -> None:
        self.model, self.shared, self.past = model, len(opening), new_cache(model, 1)
        if self.shared:
            tokens = torch.from_numpy(opening).long()[None]
            residual(model, tokens, torch.ones_like(tokens, dtype=torch.bool), self.past, [])

    def __call__(self, texts: Sequence[np.ndarray], hooks: Hooks) -> Float[Tensor, "text vocab"]:
        """The logits after each text. Hooks see the tokens after the opening, padded on the right."""
        own = [torch.from_numpy(ids[self.shared :]).long() for ids in texts]
        tokens, copies = pad_sequence(own, batch_first=True), torch.zeros(len(own), dtype=torch.long)
        past = select_rows(self.model, self.past, copies) if self.shared else new_cache(self.model, len(own))
        real = torch.ones(len(own), self.shared + tokens.shape[1], dtype=torch.bool)
        hidden = residual(self.model, tokens, real, past, hooks)
        return logits(self.model, hidden[range(len(own)), [len(ids) - 1 for ids in own]])


class _Batch:
    """Some pairs, with both prompts' unpatched runs."""

    def __init__(
        self,
        run: _Runner,
        site: str,
        true: list[np.ndarray],
        false: list[np.ndarray],
        answers: Int[Tensor, "pair 2"] | None,
        gradients: bool,
    ) -> None:
        self.run, self.site, self.false = run, site, false
        self.names = [site_name(site, layer) for layer in range(run.model.cfg.n_layers)]
        sources: dict[str, Tensor] = {}
        self.seen: dict[str, Tensor] = {}
        true_logits = run(true, self._keeping(sources, False))
        false_logits = run(false, self._keeping(self.seen, gradients))
        gain = check_finite(true_logits.softmax(dim=-1) - false_logits.detach().softmax(dim=-1))
        self.moved = gain.clamp(min=0).sum(dim=-1).cpu()
        if answers is None:
            tops = torch.stack([true_logits.argmax(dim=-1), false_logits.argmax(dim=-1)], dim=-1)
            favoured = torch.stack([gain.argmax(dim=-1), gain.argmin(dim=-1)], dim=-1)
            answers = torch.where(tops[:, :1] != tops[:, 1:], tops, favoured).cpu()
        self.answers, self.false_margin = answers, _margin(false_logits, answers)
        self.margins = torch.stack([_margin(true_logits, answers), self.false_margin.detach()], dim=-1)

        # Each position of a false prompt, counted from its end, and the true prompt's position that matches.
        true_end, false_end = (
            torch.tensor([len(ids) - run.shared for ids in side]) for side in (true, false)
        )
        self.from_end = torch.arange(int(false_end.max())) - false_end[:, None]
        partner = (true_end[:, None] + self.from_end).clamp(0, int(true_end.max()) - 1)
        self.sources = {name: own[torch.arange(len(true))[:, None], partner] for name, own in sources.items()}

    def _keeping(self, into: dict[str, Tensor], gradients: bool) -> Hooks:
        def keep(activation: Tensor, hook: Any, *, name: str) -> Tensor:
            into[name] = activation.clone().requires_grad_(gradients or activation.requires_grad)
            return into[name]

        return [(name, partial(keep, name=name)) for name in self.names]

    def masks(
        self, spans: list[int], widest: int, position: int | None
    ) -> Bool[Tensor, "pair unit pos head"]:
        """What each unit patches. Outside the heads, the last axis has length 1."""
        patched = (self.from_end < 0) & (self.from_end >= -torch.tensor(spans)[:, None])
        if position is not None:
            patched &= self.from_end == position
        if self.site == "heads":
            heads = site_shape(self.run.model, "heads")[1]
            return patched[:, None, :, None] & torch.eye(heads, dtype=torch.bool)[:, None]
        return (patched[:, None] & (self.from_end[:, None] == torch.arange(-widest, 0)[:, None]))[..., None]

    def exactly(
        self, masks: Bool[Tensor, "pair unit pos head"], at_once: int
    ) -> Float[Tensor, "pair layer unit"]:
        changes = torch.zeros(len(masks), len(self.names), masks.shape[1])
        for layer, name in Stage("Layers", enumerate(self.names)):
            for pair, unit in (cells.T for cells in masks.flatten(2).any(dim=-1).nonzero().split(at_once)):
                texts = [self.false[number] for number in pair.tolist()]
                length = max(map(len, texts)) - self.run.shared
                hook = partial(
                    paste, source=self.sources[name][pair, :length], mask=masks[pair, unit, :length]
                )
                margin = _margin(self.run(texts, [(name, hook)]), self.answers[pair])
                changes[pair, layer, unit] = margin - self.false_margin[pair]
        return changes

    def by_gradient(self, masks: Bool[Tensor, "pair unit pos head"]) -> Float[Tensor, "pair layer unit"]:
        gradients = torch.autograd.grad(self.false_margin.sum(), [self.seen[name] for name in self.names])
        products = [
            ((self.sources[name].float() - self.seen[name].detach().float()) * gradient).sum(dim=-1).cpu()
            for name, gradient in zip(self.names, gradients, strict=True)
        ]
        each = torch.stack(products).float().reshape(len(self.names), len(masks), *masks.shape[2:])
        return torch.einsum("lpth,puth->plu", each, masks.float())


def _margin(scores: Float[Tensor, "text vocab"], answers: Int[Tensor, "text 2"]) -> Float[Tensor, " text"]:
    true, false = scores.gather(1, answers.to(scores.device, copy=True)).cpu().T
    return (true - false).float()


def _span(true: np.ndarray, false: np.ndarray) -> int:
    """How many last positions can be patched: those that both prompts have after their common opening."""
    if np.array_equal(true, false):
        raise ValueError(
            "A true and a false prompt are the same, so nothing can be patched; make them differ."
        )
    return max(1, min(len(true), len(false)) - common_length(true, false))


def _answer_tokens(model: Model, answers: Answers, count: int) -> Int[Tensor, "pair 2"]:
    given: list[Any] = list(answers) if isinstance(answers, list | tuple) else []
    given = [given] * count if all(isinstance(each, str) for each in given) else given
    if len(given) != count or not all(isinstance(each, list | tuple) and len(each) == 2 for each in given):
        raise ValueError(
            'Give answers=(" Yes", " No"), or a list with one such pair for each pair of prompts.'
        )
    return torch.tensor([answer_ids(model, Judge.plain(yes=yes, no=no)) for yes, no in given])


def _token_names(model: Model, true: list[np.ndarray], false: list[np.ndarray], count: int) -> list[str]:
    def name(ids: np.ndarray, back: int) -> str:
        text = tokenizer_of(model).decode(ids[-back:][:1].tolist()) if back <= len(ids) else ""
        return (text.strip() or repr(text)[1:-1]).replace("\n", "\\n")[:NAME_LENGTH]

    pairs = [(name(false[0], back), name(true[0], back)) for back in range(count, 0, -1)]
    return [old if old == new else f"{old} → {new}" for old, new in pairs]


def _check_gap(gap: float, moved: float) -> None:
    fix = "end the prompts where the answer comes, or pass judge=wb.Judge() to have statements judged"
    if abs(gap) < LEAST_GAP:
        raise ValueError(
            f"The true and the false prompts give the same answers, with no gap to restore; {fix}."
        )
    if gap < 0:
        warnings.warn(
            "The false prompts favour the true answer more than the true prompts do, so the map shows what "
            "carries that; check the order of the prompts and of the answers.",
            stacklevel=5,
        )
    elif moved < LEAST_CHANGE:
        warnings.warn(
            f"The true and the false prompts predict nearly the same next token; {fix}.", stacklevel=5
        )
