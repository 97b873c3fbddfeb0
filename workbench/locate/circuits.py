"""Find the few heads that carry a behaviour, and measure how much of it they keep.

With m the margin, z a head's output and e the embeddings, on the true prompt (t) and the false one (f):

(1) integrated gradient  g = mean over k of dm/dz, at the embeddings e_t + (k + 1/2) / STEPS (e_f - e_t)
(2) a head's score       (z_t - z_f) . g, which is EAP-IG (Hanna et al., 2024) with heads in place of edges
(3) m(C)                 the true prompt's margin when every head outside the circuit C takes z_f
(4) faithfulness         (m(C) - m(no head)) / (m(all heads) - m(no head)), from means over pairs
(5) the path s -> r      (z_r - z_r') . g_r, where z_r' is what r computes when s alone takes z_f and the
                         heads between them are held. To the logits it is that run's loss of margin.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Unpack

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from workbench.checks import check_between, check_count, check_seed, checked_heads
from workbench.data import Prompt, Shorthand
from workbench.data.judge import Judge
from workbench.hooks import Hooks, residual_site, z_site
from workbench.locate.circuit_result import CURVE, Circuit, Faithfulness, ablating_all_but, path_table
from workbench.locate.patching import first_order, gradients, margin, paste, unit_masks, unpatched
from workbench.locate.patching_result import ratio
from workbench.locate.paths import Heads, holding
from workbench.locate.prompt_pairs import LEAST_GAP, Answers, PromptPairs, Prompts
from workbench.model.classes import Model, check_model, recording
from workbench.model.identity import provenance
from workbench.passes.pairs import Run, map_runs
from workbench.passes.run import check_finite

STEPS = 5
ENOUGH = 0.8  # by default, a circuit is the smallest that keeps this share on the pairs that ranked it
PATH_PAIRS = 12  # paths cost a run for each head of the circuit, so they are measured on a sample
Kept = Bool[Tensor, "*pair layer head"]


@dataclass(frozen=True)
class Batch:
    """Both runs of some pairs, with the heads' outputs and the embeddings cached."""

    true: Run
    false: Run
    answers: Tensor
    span: Bool[Tensor, "pair pos"]
    random_ranks: Int[Tensor, "pair layer head"]
    names: list[str]  # each layer's `hook_z`

    def integrated(self) -> list[Tensor]:
        """Equation 1, for each layer."""
        start, total = residual_site(0), [torch.zeros_like(self.true.cache[name]) for name in self.names]
        for step in range(STEPS):
            between = self.true.cache[start].lerp(self.false.cache[start], (step + 0.5) / STEPS)
            hooks: Hooks = [(start, partial(paste, source=between, mask=self.span))]
            found = gradients(self.true, self.answers, self.names, hooks)
            total = [each + own.float() / STEPS for each, own in zip(total, found, strict=True)]
        return total

    def scores(self, others: dict[str, Tensor], gradient: list[Tensor]) -> Float[Tensor, "pair layer head"]:
        """Equation 2, with `others` for z_f."""
        masks, own = unit_masks(self.span, gradient[0].shape[2]), self.true.cache
        layers = zip(self.names, gradient, strict=True)
        return torch.stack(
            [first_order(own[at], others.get(at, own[at]), g, masks) for at, g in layers], dim=1
        )

    def swap(self, layer: int, heads: Bool[Tensor, "*pair head"]) -> tuple[str, Callable[..., Tensor]]:
        """The hook that gives these heads z_f."""
        name, mask = self.names[layer], self.span[..., None] & heads[..., None, :]
        return name, partial(paste, source=self.false.cache[name], mask=mask)

    def margin(self, hooks: Hooks) -> Float[Tensor, " pair"]:
        return margin(self.true.again(range(len(self.span)), hooks), self.answers)

    def keeping(self, kept: Kept) -> Float[Tensor, " pair"]:
        """Equation 3."""
        return self.margin([self.swap(layer, ~heads) for layer, heads in enumerate(kept.unbind(dim=-2))])

    def at_random(self, size: int) -> Float[Tensor, " pair"]:
        return self.keeping(self.random_ranks < size)

    def sums(self) -> Float[Tensor, "pos layer head d_head"]:
        """Of z_f, over the pairs whose span has that position."""
        z = torch.stack([self.false.cache[name].float().cpu() for name in self.names], dim=2)
        return torch.where(self.span[..., None, None, None], z, 0).sum(dim=0)

    def paths(self, senders: Heads) -> Float[Tensor, "pair sender receiver"]:
        """Equation 5. The receivers are the same heads, and then the logits."""
        gradient, rows, found = self.integrated(), torch.arange(len(self.span)), []
        layers, heads = torch.tensor(senders).T
        for layer, head in senders:
            computed: dict[str, Tensor] = {}
            held = holding(self.true, rows, range(layer, len(self.names)), self.true.width)
            sender = self.swap(layer, torch.arange(gradient[0].shape[2]) == head)
            after = self.margin([*recording(self.names[layer + 1 :], computed), *held, sender])
            lost = margin(self.true.logits, self.answers) - after
            found.append(torch.cat([self.scores(computed, gradient)[:, layers, heads], lost[:, None]], dim=1))
        return torch.stack(found, dim=1)


class Experiment:
    """Pairs of prompts that have been run once and checked. Each measure is then taken on some of them."""

    def __init__(self, model: Model, pairs: PromptPairs, batch_tokens: int | None, seed: int) -> None:
        self.pairs, self.shape = pairs, (model.cfg.n_layers, model.cfg.n_heads)
        self.run = partial(map_runs, model, batch_tokens=batch_tokens)
        baselines = self.run([pairs.true, pairs.false], pairs.width, partial(unpatched, pairs))
        self.table, self.answers = pairs.table(baselines), torch.cat([each["answers"] for each in baselines])
        # Every pair has its own random circuits, so that one pass averages over many.
        drawn = np.random.default_rng(seed).random((len(self.table), *self.shape))
        self.random_ranks = _ranks(torch.from_numpy(drawn))

    def over(self, chosen: Any, measure: Callable[[Batch], Any], gradients: bool = False) -> list[Any]:
        """`measure` of each batch of the pairs with these numbers."""
        numbers, span = torch.tensor(chosen), self.pairs.patchable(None)
        names = [z_site(layer) for layer in range(self.shape[0])]

        def work(which: slice, true: Run, false: Run) -> Any:
            own = numbers[which]
            return measure(Batch(true, false, self.answers[own], span[own], self.random_ranks[own], names))

        sides = [[side[number] for number in chosen] for side in (self.pairs.true, self.pairs.false)]
        return self.run(sides, self.pairs.width, work, [residual_site(0), *names], gradients=gradients)

    def scores_and_means(self, chosen: Any) -> tuple[Float[Tensor, "layer head"], Tensor]:
        """Equation 2 as a share of the gap, and `Circuit.means`."""

        def measure(batch: Batch) -> tuple[Tensor, Tensor]:
            return batch.scores(batch.false.cache, batch.integrated()), batch.sums()

        scores, sums = zip(*self.over(chosen, measure, gradients=True), strict=True)
        counts = self.pairs.patchable(None)[chosen].sum(dim=0)
        return self.of_gap(chosen, scores), (sum(sums) / counts.view(-1, 1, 1, 1))[counts > 0]

    def paths(self, chosen: Any, heads: Heads) -> Float[Tensor, "sender receiver"]:
        """Equation 5 as a share of the gap."""
        return self.of_gap(chosen, self.over(chosen, lambda batch: batch.paths(heads), gradients=True))

    def of_gap(self, chosen: Any, batches: Sequence[Tensor]) -> Tensor:
        gaps = self.table["true_margin"] - self.table["false_margin"]
        return check_finite(torch.cat(list(batches)).mean(dim=0)) / max(
            gaps[chosen].mean(), LEAST_GAP, key=abs
        )

    def shares(self, chosen: Any, margins: Callable[[Batch], list[Tensor]]) -> Float[np.ndarray, "circuit 3"]:
        """Equation 4 and its interval, for each of the circuits whose `margins` these are."""
        none = torch.zeros(self.shape, dtype=torch.bool)
        found = self.over(chosen, lambda batch: torch.stack([batch.keeping(none), *margins(batch)], dim=1))
        empty, kept = np.split(torch.cat(found).numpy(), [1], axis=1)
        whole = self.table["true_margin"].to_numpy()[chosen] - empty[:, 0]
        if abs(whole.mean()) < LEAST_GAP:
            raise ValueError(
                "The margin is the same with no head as with all, so no head carries it; give pairs that "
                "differ before their last token."
            )
        return ratio(kept - empty, whole).T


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
    check_model(model)
    check_seed(seed)
    given = heads.heads if isinstance(heads, Circuit) else heads
    kept = torch.zeros(model.cfg.n_layers, model.cfg.n_heads, dtype=torch.bool)
    chosen = [] if isinstance(given, list) and not given else checked_heads(given, *kept.shape)
    for head in chosen:
        kept[head] = True
    pairs = PromptPairs(model, [true_prompts, false_prompts], answers, judge, Prompt.of(prompt, **shorthand))
    experiment = Experiment(model, pairs, batch_tokens, seed)
    own, random = experiment.shares(
        np.arange(len(pairs.true)), lambda batch: [batch.keeping(kept), batch.at_random(len(chosen))]
    ).tolist()
    record = provenance(model, seed=int(seed), **pairs.prompt.record())
    return Faithfulness(chosen, own[0], own[1], own[2], random[0], experiment.table, record)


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
    check_model(model)
    check_seed(seed)
    check_between("held_out", held_out, 0, 1)
    total = model.cfg.n_layers * model.cfg.n_heads
    if size is not None:
        check_count("size", size, most=total)
    sizes = sorted(
        {min(total, round(2 ** (step / 2))) for step in range(2 * total.bit_length() + 1)} | {int(size or 1)}
    )
    pairs = PromptPairs(model, [true_prompts, false_prompts], answers, judge, Prompt.of(prompt, **shorthand))
    train, test = pairs.split(held_out, seed)
    experiment = Experiment(model, pairs, batch_tokens, seed)
    scores, means = experiment.scores_and_means(train)
    ranks = _ranks(scores)
    if size is None:
        kept = experiment.shares(train, lambda batch: [batch.keeping(ranks < each) for each in sizes])
        size = next(each for each, own in zip(sizes, kept, strict=True) if own[0] >= ENOUGH or each == total)
    heads = [divmod(at, model.cfg.n_heads) for at in ranks.flatten().argsort()[:size].tolist()]
    by_means = [hook for part in ablating_all_but(heads, means) for hook in part.hooks()]

    def margins(batch: Batch) -> list[Tensor]:
        best = [batch.keeping(ranks < each) for each in sizes]
        return [*best, *map(batch.at_random, sizes), batch.margin(by_means)]

    best, random, alone = np.split(experiment.shares(test, margins), [len(sizes), -1])
    curve = pd.DataFrame(np.hstack([best, random]), pd.Index(sizes, name="size"), CURVE).reset_index()
    paths = path_table(heads, experiment.paths(train[:PATH_PAIRS], heads))
    table = experiment.table.assign(held_out=np.isin(experiment.table.index, test))
    record = provenance(model, method="circuit", seed=int(seed), **pairs.prompt.record())
    fields: dict[str, Any] = {"prompt": pairs.prompt, "provenance": record}
    return Circuit(heads, means, scores, curve, paths, table, float(alone[0, 0]), **fields)
