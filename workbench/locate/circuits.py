"""Find the few heads that carry a behaviour, and measure how much of it they keep.

With m the margin, z a head's output and e the embeddings, on the true prompt (t) and the false one (f):

(1) integrated gradient  g = mean over k of dm/dz, at the embeddings e_t + (k + 1/2) / STEPS (e_f - e_t)
(2) a head's score       (z_t - z_f) . g, which is EAP-IG (Hanna et al., 2024) with heads in place of edges
(3) m(C)                 the true prompt's margin when every head outside the circuit C takes z_f
(4) faithfulness         (m(C) - m(no head)) / (m(all heads) - m(no head)), from means over pairs
(5) the path s -> r      (z_r - z_r') . g_r, where z_r' is what r computes when s alone takes z_f and the
                         heads between them are held. To the logits it is that run's loss of margin.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, Unpack

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from workbench.checks import check_between, check_count, check_seed
from workbench.data import Prompt, Shorthand
from workbench.data.judge import Judge
from workbench.hooks import Hooks, residual_site
from workbench.locate.circuit_result import CURVE, Circuit, Faithfulness, ablating_all_but, path_table
from workbench.locate.patching import Cache, first_order, gradients, margin, paste
from workbench.locate.patching_result import ratio
from workbench.locate.paths import Heads, chosen_heads, holding
from workbench.locate.prompt_pairs import LEAST_GAP, Answers, Batch, PromptPairs, Prompts
from workbench.model.classes import Model, recording
from workbench.passes.pairs import Rows
from workbench.passes.run import check_finite

STEPS = 5
ENOUGH = 0.8  # by default, a circuit is the smallest that keeps this share on the pairs that ranked it
PATH_PAIRS = 12  # paths cost a run for each head of the circuit, so they are measured on a sample
EMBEDDINGS = residual_site(0)


def integrated(batch: Batch) -> Cache:
    """Equation 1. Here a batch's base run is the true prompts', and its source the false ones'."""
    e_t, e_f = batch.base.cache[EMBEDDINGS], batch.source.cache[EMBEDDINGS]
    g: Cache = {}
    for k in range(STEPS):
        between = partial(paste, source=e_t.lerp(e_f, (k + 0.5) / STEPS), mask=batch.span)
        for name, gradient in gradients(batch, [(EMBEDDINGS, between)]).items():
            g[name] = g.get(name, 0) + gradient.float() / STEPS
    return g


def scores_of(batch: Batch) -> Float[Tensor, "pair layer head"]:
    """Equation 2."""
    return -first_order(batch, batch.source.cache, integrated(batch))


def keeping(batch: Batch, kept: Bool[Tensor, "*pair layer head"]) -> Hooks:
    """The hooks of equation 3."""
    outside = batch.span[:, None, :, None] & ~kept[..., None, :]
    return [
        (name, partial(paste, source=batch.source.cache[name], mask=outside[:, layer]))
        for layer, name in enumerate(batch.names)
    ]


def shares(
    pairs: PromptPairs, chosen: Rows, circuits: Callable[[Batch], list[Hooks]]
) -> Float[np.ndarray, "circuit 3"]:
    """Equation 4 and its interval on the `chosen` pairs, for each of the `circuits`' hooks."""

    def margins(batch: Batch) -> Float[Tensor, "pair circuit"]:
        no_head = keeping(batch, torch.zeros(len(batch.names), 1, dtype=torch.bool))
        runs = (batch.base.again(hooks) for hooks in (no_head, *circuits(batch)))
        return torch.stack([margin(logits, batch.answers) for logits in runs], dim=1)

    found = torch.cat(pairs.run(margins, chosen))
    empty, kept = found[:, :1], found[:, 1:]
    whole = pairs.margins[chosen, None]
    if (whole - empty).mean().abs() < LEAST_GAP:
        raise ValueError(
            "The margin is the same with no head as with all, so no head carries it; give pairs that "
            "differ before their last token."
        )
    groups = [pairs.groups[number] for number in chosen]
    return ratio((kept - empty).numpy(), (whole - empty).flatten().numpy(), groups).T


def path_effects(batch: Batch, heads: Heads) -> Float[Tensor, "pair sender receiver"]:
    """Equation 5 among these `heads`. The last receiver is the logits."""
    source, base, answers, names, masks, _ = batch
    g, receivers, found = integrated(batch), torch.tensor(heads), []
    for layer, head in heads:
        computed = dict(base.cache)  # each later head's z_r', which is recorded before it is held
        held = holding(base, base.rows, range(layer, len(names)), base.width)
        sender = partial(paste, source=source.cache[names[layer]], mask=masks[:, head])
        after = base.again([*recording(names[layer + 1 :], computed), *held, (names[layer], sender)])
        to_heads = -first_order(batch, computed, g)[:, receivers[:, 0], receivers[:, 1]]
        found.append(torch.column_stack([to_heads, margin(base.logits, answers) - margin(after, answers)]))
    return torch.stack(found, dim=1)


def _scores_and_means(pairs: PromptPairs, chosen: Rows) -> tuple[Tensor, Tensor]:
    """`Circuit.scores` and `Circuit.means`. A position's mean is over the pairs whose span has it."""

    def measure(batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        z_f = torch.stack([batch.source.cache[name].float().cpu() for name in batch.names], dim=2)
        return scores_of(batch), z_f.where(batch.span[..., None, None, None], 0).sum(dim=0), batch.span

    scores, sums, spans = zip(*pairs.run(measure, chosen, also=[EMBEDDINGS], gradients=True), strict=True)
    counts = torch.cat(spans).sum(dim=0)
    return _of_gap(pairs, chosen, torch.cat(scores)), (sum(sums) / counts.view(-1, 1, 1, 1))[counts > 0]


def _of_gap(pairs: PromptPairs, chosen: Rows, changes: Float[Tensor, "pair ..."]) -> Tensor:
    return check_finite(changes.mean(dim=0)) / max(pairs.gaps[chosen].mean().item(), LEAST_GAP, key=abs)


def _random_ranks(model: Model, pairs: PromptPairs, seed: int) -> Int[Tensor, "pair layer head"]:
    """Every pair has its own random circuits, so that one pass averages over many."""
    check_seed(seed)
    shape = len(pairs.spans), model.cfg.n_layers, model.cfg.n_heads
    return _ranks(torch.from_numpy(np.random.default_rng(seed).random(shape)))


def _ranks(scores: Float[Tensor, "*pair layer head"]) -> Int[Tensor, "*pair layer head"]:
    """0 for the score of the largest size, 1 for the next, and so on."""
    return scores.abs().flatten(-2).argsort(descending=True, stable=True).argsort().view_as(scores)


def faithfulness(
    model: Model,
    true_prompts: Prompts,
    false_prompts: Prompts,
    heads: Heads | Circuit,
    *,
    answers: Answers | None = None,
    judge: Judge | None = None,
    seed: int = 0,
    prompt: Prompt | None = None,
    batch_tokens: int | None = None,
    **shorthand: Unpack[Shorthand],
) -> Faithfulness:
    """How much of the true prompts' margin some heads keep, when all others get the false prompts' outputs.

    MLPs are never replaced. The prompts of a pair are aligned at the end, as in `patch`.

    Args:
        model: a TransformerLens model.
        true_prompts: texts or conversations that end where the answer comes.
        false_prompts: one for each true prompt, as like it as may be.
        heads: the (layer, head) pairs to keep, or a circuit.
        answers: the right and the wrong answer, one token each, for all pairs or for each; as in `patch`.
        judge: take the prompts as statements, put them in this judge's prompt, and use its two answers.
        seed: draws the random circuits of the same size that stand beside it.
        prompt: the prompts' format.
        batch_tokens: tokens in a batch. The default suits the device.
        **shorthand: `primer=`, `chat=` or `system=`, which set those fields of `prompt`.
    """
    sides, prompt = [true_prompts, false_prompts], Prompt.of(prompt, **shorthand)
    pairs = PromptPairs(model, sides, answers, judge, prompt, batch_tokens)
    heads = [] if isinstance(heads, list | tuple) and not heads else chosen_heads(model, heads)
    kept = torch.zeros(model.cfg.n_layers, model.cfg.n_heads, dtype=torch.bool)
    for head in heads:
        kept[head] = True
    at_random = _random_ranks(model, pairs, seed) < len(heads)
    pairs.run()

    def both(batch: Batch) -> list[Hooks]:
        return [keeping(batch, kept), keeping(batch, at_random[batch.numbers])]

    (share, low, high), (random, _, _) = shares(pairs, torch.arange(len(pairs.spans)), both).tolist()
    return Faithfulness(heads, share, low, high, random, pairs.table, pairs.true.record(seed=int(seed)))


def circuit(
    model: Model,
    true_prompts: Prompts,
    false_prompts: Prompts,
    *,
    size: int | None = None,
    answers: Answers | None = None,
    judge: Judge | None = None,
    held_out: float = 1 / 3,
    seed: int = 0,
    prompt: Prompt | None = None,
    batch_tokens: int | None = None,
    **shorthand: Unpack[Shorthand],
) -> Circuit:
    """Rank the heads by integrated gradients on some pairs, and measure the best ones on the others.

    Heads that work against the answer rank as high as those that work for it.

    Args:
        model: a TransformerLens model.
        true_prompts: texts or conversations that end where the answer comes.
        false_prompts: one for each true prompt, as like it as may be. A head that does the same on both is
            never found, so they decide what the circuit explains.
        size: how many heads. By default it is the least of 1, 2, 3, 4, 6, 8, 11, 16, ... that keeps 80% of
            the margin on the pairs that ranked them.
        answers: the right and the wrong answer, one token each, for all pairs or for each; as in `patch`.
        judge: take the prompts as statements, put them in this judge's prompt, and use its two answers.
        held_out: the share of the pairs that only measure the result.
        seed: draws those pairs, and the random circuits.
        prompt: the prompts' format.
        batch_tokens: tokens in a batch. The default suits the device.
        **shorthand: `primer=`, `chat=` or `system=`, which set those fields of `prompt`.
    """
    check_between("held_out", held_out, 0, 1)
    sides, prompt = [true_prompts, false_prompts], Prompt.of(prompt, **shorthand)
    pairs = PromptPairs(model, sides, answers, judge, prompt, batch_tokens)
    total = model.cfg.n_layers * model.cfg.n_heads
    if size is not None:
        check_count("size", size, most=total)
    ladder = (min(total, round(2 ** (step / 2))) for step in range(2 * total.bit_length() + 1))
    sizes, random_ranks = sorted({*ladder, int(size or 1)}), _random_ranks(model, pairs, seed)
    train, test = pairs.split(held_out, seed)
    pairs.run()

    scores, means = _scores_and_means(pairs, train)
    ranks = _ranks(scores)
    if size is None:
        kept = shares(pairs, train, lambda batch: [keeping(batch, ranks < each) for each in sizes[:-1]])
        size = next((each for each, own in zip(sizes, kept, strict=False) if own[0] >= ENOUGH), total)
    heads = [divmod(at, model.cfg.n_heads) for at in ranks.flatten().argsort()[:size].tolist()]
    sample = train[:PATH_PAIRS]
    effects = pairs.run(partial(path_effects, heads=heads), sample, also=[EMBEDDINGS], gradients=True)
    paths = path_table(heads, _of_gap(pairs, sample, torch.cat(effects)))

    def tested(batch: Batch) -> list[Hooks]:
        rankings = ranks, random_ranks[batch.numbers]
        curves = [keeping(batch, own < each) for own in rankings for each in sizes]
        return [*curves, [hook for part in ablating_all_but(heads, means) for hook in part.hooks()]]

    best, random, by_means = np.split(shares(pairs, test, tested), [len(sizes), -1])
    curve = pd.DataFrame(np.hstack([best, random]), pd.Index(sizes, name="size"), CURVE).reset_index()
    table = pairs.table.assign(held_out=np.isin(pairs.table.index, test))
    record = pairs.true.record(method="circuit", seed=int(seed))
    fields: dict[str, Any] = {"prompt": pairs.true.prompt, "provenance": record}
    return Circuit(heads, means, scores, curve, paths, table, float(by_means[0, 0]), **fields)
