"""Interchange: swap a subspace with a statement of the other label, and see whether the answer follows.

The swap acts on one block's input, at the tail of the prompt: the statement's last token and all after it.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from workbench import plots
from workbench.checks import check_seed, check_size, checked_layer
from workbench.data import Questions, Statements
from workbench.data.judge import Judge
from workbench.evaluate import judging
from workbench.evaluate.decoding import Labels, auc_interval
from workbench.hooks import Ablation, as_rows, direction_of, residual_site
from workbench.hooks.spans import random_basis, swap
from workbench.model.classes import Model
from workbench.model.identity import provenance
from workbench.model.rows import Row, common_length
from workbench.origin import check_origin
from workbench.passes.replay import Replay
from workbench.passes.run import check_finite
from workbench.result import Result

Pairs = Int[np.ndarray, "pair 2"]  # the numbers of a base statement and of its source
Basis = Float[Tensor, "rank d_model"] | None  # None is the whole stream


def tail_width(model: Model, judge: Judge, rows: list[Row]) -> int:
    """The number of tokens from the statement's last to the prompt's last."""
    one, other = (row.ids[::-1] for row in judging.statement_rows(model, judge, ["It is 1", "It is 2"]))
    return min(common_length(one, other) + 1, *(len(row.ids) for row in rows))


class Swaps:
    """Statements in the judge's prompt, captured once for any number of swaps.

    With `calibrate`, a judge that nearly always gives one answer has its threshold fitted on them.
    """

    def __init__(self, model: Model, statements: Statements, judge: Judge, calibrate: bool = False) -> None:
        rows = judging.statement_rows(model, judge, statements.frame["statement"])
        self.model, self.replay = model, Replay(model, rows, tail_width(model, judge, rows))
        answers = statements.frame.join(judging.read_answers(model, judge, rows, self.replay.final, None))
        baseline = judging.Judgement(answers, judge, provenance(model, statements))
        self.baseline = baseline.calibrated() if calibrate and baseline.fault else baseline
        self.judge, self.margin = self.baseline.judge, self.baseline.answers["margin"].to_numpy()
        self.true, self.groups = answers["label"].to_numpy() == 1, answers["group"].to_numpy()

    def pairs(self, rng: np.random.Generator, among: Labels | bool = True) -> Pairs:
        """In random order, each statement `among` these as a base, with a source of the other label."""
        sides = [np.flatnonzero(among & side) for side in (self.true, ~self.true)]
        sources = [np.resize(rng.permutation(other), len(own)) for own, other in (sides, sides[::-1])]
        return rng.permutation(np.stack([np.concatenate(sides), np.concatenate(sources)], axis=1))

    def margins(self, pairs: Pairs, layer: int, basis: Basis) -> Float[Tensor, " pair"]:
        """Each base's margin with its source's coordinates in the subspace. Differentiable."""
        hidden = []
        for base, source in (batch.T for batch in self.replay.batches(pairs)):
            hook = partial(swap, source=self.replay.stream[layer, source], basis=basis)
            hidden.append(self.replay.run(base, [(residual_site(layer), hook)], layer))
        return check_finite(judging.margins(self.model, self.judge, torch.cat(hidden)))

    def score(self, pairs: Pairs, margins: Any) -> dict[str, float]:
        """The AUC by the sources' labels, and the `share` of the way to the sources' margins."""
        (base, source), margins = pairs.T, np.asarray(margins)
        towards = np.where(self.true[source], 1, -1)
        moved, gap = (towards @ (each - self.margin[base]) for each in (margins, self.margin[source]))
        share = float(moved / gap) if gap else np.nan
        return auc_interval(margins, self.true[source], self.groups[base]) | {"share": share}

    def measure(self, pairs: Pairs, layer: int, basis: Basis) -> dict[str, float]:
        return self.score(pairs, self.margins(pairs, layer, basis).tolist())


@dataclass(frozen=True, eq=False, repr=False)
class Interchange(Result):
    """Whether the answer follows the source. An AUC near 1 says always, and one near 0 never."""

    table: pd.DataFrame
    """The `auc`, its interval and the `share` of the gap moved: for the subspace, and for each control."""
    pairs: pd.DataFrame
    """Each base `statement`, its `source`, the source's `label`, and the margin `before` and `after`."""
    layer: int
    """The block at whose input the swap was made."""
    provenance: dict[str, Any]
    """The model, data and settings that made it."""

    @property
    def auc(self) -> float:
        """How well the margins after the swap rank true sources above false ones."""
        return float(self.table["auc"].iloc[0])

    def describe(self) -> str:
        own, *controls = self.table.itertuples()
        return (
            f"AUC {own.auc:.2f} (95% interval {own.low:.2f} to {own.high:.2f}) on {len(self.pairs)} pairs at "
            f"layer {self.layer}, moving {own.share:.0%} of the gap; "
        ) + ", ".join(f"{each.arm.lower()} {each.auc:.2f}" for each in controls)

    def to_frame(self) -> pd.DataFrame:
        return self.table.copy()

    def figure(self) -> plots.Figure:
        """The margins after the swap, by the source's label."""
        after, true = self.pairs["after"], self.pairs["label"] == 1
        margins = {"True source": after[true], "False source": after[~true]}
        return plots.histograms(margins, "Margin after the swap (logits)", threshold=0)


@torch.no_grad()
def interchange(
    model: Model,
    test: Statements | Questions,
    space: Any,
    *,
    layer: int | None = None,
    judge: Judge | None = None,
    statements: int = 256,
    seed: int = 0,
) -> Interchange:
    """Swap a subspace between statements of opposite labels, beside a random one and the whole stream.

    Args:
        model: a TransformerLens model.
        test: held-out statements or contrast pairs.
        space: a subspace, a cone (its whole span), a direction, a detector, a vector, or rows of vectors.
        layer: the block at whose input to swap. By default it is the one that `space` was fitted at.
        judge: how to ask, and how to read the answer. By default it is the one that `space` was fitted with.
        statements: at most this many of them are used.
        seed: sets the sample, the pairs and the random subspace.
    """
    check_seed(seed)
    space = direction_of(space)
    judge = judging.choose_judge(model, judge or getattr(space, "judge", None))
    basis = Ablation(as_rows(space)).basis.detach()
    check_size(basis[0], (model.cfg.d_model,))
    check_origin(getattr(space, "provenance", {}), model, f"This {type(space).__name__}")
    layer = getattr(space, "enters", getattr(space, "layer", None)) if layer is None else layer
    if layer is None:
        raise ValueError("This subspace has no layer of its own; say where to swap it with layer=.")
    layer, sample = checked_layer(layer, model.cfg.n_layers), judging.sampled(test, statements, seed)
    swaps, rng = Swaps(model, sample, judge), np.random.default_rng(seed)
    base, source = (pairs := swaps.pairs(rng)).T
    bases = {"Subspace": basis, "Random": random_basis(basis.shape, rng), "Whole stream": None}
    margins = {arm: swaps.margins(pairs, layer, own).tolist() for arm, own in bases.items()}
    margins["No swap"] = swaps.margin[base].tolist()
    table = pd.DataFrame({"arm": arm} | swaps.score(pairs, own) for arm, own in margins.items())
    texts = sample.frame["statement"].to_numpy()
    each = pd.DataFrame({"statement": texts[base], "source": texts[source], "label": swaps.true[source] * 1})
    each = each.assign(before=margins["No swap"], after=margins["Subspace"])
    return Interchange(table, each, layer, provenance(model, sample, rank=len(basis), seed=seed))
