"""Distributed alignment search (DAS; Geiger et al., arXiv:2303.02536): learn the subspace that is swapped.

The swap is x + (x_source - x) B^T B, `swap` in hooks/spans.py. The margin m is logit(Yes) - logit(No).
"""

from bisect import bisect_left
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor

from workbench import plots
from workbench.checks import NotApplicable, check_count, check_seed, checked_layer
from workbench.data import Questions, Statements
from workbench.data.judge import Judge
from workbench.evaluate.decoding import quarters
from workbench.evaluate.interchange import Pairs, Swaps
from workbench.evaluate.judging import choose_judge, margin_unit, sampled
from workbench.geometry import Cone, orthonormal
from workbench.hooks import Ablation
from workbench.methods.dim import mean_difference
from workbench.model.classes import Model, frozen
from workbench.model.identity import provenance
from workbench.progress import Stage

MOST = 0.9  # of the whole effect, for a block or a subspace to carry the answer
VARIANCE = 0.99
PAIRS = 16  # in a step
STEP = 0.25  # how far Adam first moves a unit vector


def counterfactual_loss(m: Float[Tensor, " pair"], source_true: Bool[Tensor, " pair"]) -> Float[Tensor, ""]:
    """The cross-entropy of the source's label after the swap, where the model says Yes with sigmoid(m)."""
    return F.binary_cross_entropy_with_logits(m, source_true.to(m))


def leading_differences(
    x: Float[Tensor, "statement position d_model"], true: np.ndarray
) -> Float[Tensor, "d_model d_model"]:
    """The right singular vectors of the positions' mean differences, the largest first."""
    return torch.linalg.svd(mean_difference(x, torch.tensor(true)).double()).Vh.float()


def principal_axes(
    x: Float[Tensor, "statement position d_model"],
) -> tuple[Float[Tensor, "d_model d_model"], int]:
    """The axes along which statements differ, the widest first, and how many of them hold `VARIANCE`.

    The search keeps to those. Along the others it could write to a path that the model leaves dormant, and so
    make any readable direction look causal (Makelov et al., arXiv:2311.17030).
    """
    centred = (x - x.mean(dim=0)).flatten(0, 1).double()
    spreads, axes = (each.flip(-1) for each in torch.linalg.eigh(centred.T @ centred))
    return axes.T.float(), int((spreads.cumsum(0) < VARIANCE * spreads.sum()).sum()) + 1


@dataclass(frozen=True, eq=False, repr=False)
class Subspace(Cone):
    """An orthonormal basis, and the block at whose input its span carries the answer.

    `losses` holds, for each rank up to its own, the training `loss` and the swap's `auc` on validation pairs.
    """

    @property
    def rank(self) -> int:
        """The number of basis vectors."""
        return self.size

    def ablation(self, which: int | Tensor | None = None) -> Ablation:
        """Remove the whole span from the residual stream.

        Args:
            which: a basis vector's number from 0, or a vector, to remove that one alone.
        """
        return Ablation(self.basis, **self._handed_on()) if which is None else super().ablation(which)

    def _unit(self, which: int | Tensor | None) -> Float[Tensor, " d_model"]:
        if which is None and self.rank > 1:  # a cone's centre would depend on the basis, which is arbitrary
            raise ValueError(
                "A subspace has several directions; give wb.Direction(space.basis[i], space.layer)."
            )
        return super()._unit(which)

    def describe(self) -> str:
        tested = "" if self.losses is None else f", AUC {self.losses['auc'].iloc[-1]:.2f} on validation pairs"
        return f"rank {self.rank} in width {self.basis.shape[1]} at layer {self.layer}{tested}"

    def to_frame(self) -> pd.DataFrame:
        return super().to_frame() if self.losses is None else self.losses.copy()

    def figure(self) -> plots.Figure:
        """The training loss and the validation AUC, rank by rank."""
        if self.losses is None:
            raise ValueError("This subspace has no training to draw; fit one with wb.fit_subspace.")
        return plots.curves(self.losses.set_index("rank")[["loss", "auc"]], "Rank", "Loss, or AUC")


class Search:
    """Learns subspaces on three quarters of the statements. The last quarter gives the validation pairs."""

    def __init__(
        self, model: Model, train: Statements, judge: Judge, rank: int, layer: int | None, seed: int
    ) -> None:
        self.quarter, self.rank, self.rng = quarters(train, seed), rank, np.random.default_rng(seed)
        check_count("rank", rank)
        width, fitting = model.cfg.d_model, (self.quarter < 3).sum()
        if rank > min(width, fitting - 1):
            raise NotApplicable(
                f"rank={rank} is beyond the model's width ({width}) or the data ({fitting} statements to "
                f"fit on); give {min(width, fitting - 1)} or less."
            )
        layer = None if layer is None else checked_layer(layer, model.cfg.n_layers)
        self.swaps = Swaps(model, train, judge, calibrate=True)
        if fault := self.swaps.baseline.fault:
            raise NotApplicable(f"{fault} Of its dimensions, none carries these labels to the answer.")
        self.validation = self.swaps.pairs(self.rng, self.quarter == 3)
        # Before the first block that carries it, the answer is still in the statement's earlier tokens.
        blocks = range(model.cfg.n_layers - 1)
        self.layer = bisect_left(blocks, True, key=self._carries) if layer is None else layer

    def _carries(self, layer: int) -> bool:
        return self.swaps.measure(self.validation, layer, None)["share"] >= MOST

    def grow(self, swaps: Swaps, steps: int, record: dict[str, Any]) -> list[Subspace]:
        """A subspace of each rank, which starts as the one before and the largest difference outside it."""
        fitting, unit = self.quarter < 3, margin_unit(swaps.baseline.answers)
        x = swaps.replay.stream[self.layer, torch.tensor(fitting)].float()
        axes, varying = principal_axes(x)
        used, every_pair = axes[: max(varying, self.rank)], swaps.pairs(self.rng, fitting)

        def loss(basis: Tensor, pairs: Pairs) -> Tensor:
            m = swaps.margins(pairs, self.layer, basis) / unit
            return counterfactual_loss(m, torch.tensor(swaps.true[pairs[:, 1]]))

        kept, least, found, history = torch.zeros(0, len(used)), np.inf, [], []
        for rank in range(1, self.rank + 1):
            outside = torch.linalg.svd(kept).Vh[len(kept) :]
            new = leading_differences(x @ (outside @ used).T, swaps.true[fitting])[: rank - len(kept)]
            free = torch.cat([kept, new @ outside]).requires_grad_()  # in the coordinates of `used`
            optimiser = torch.optim.Adam([free], STEP / len(used) ** 0.5)
            schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1.0, 0.0, steps)
            for _ in Stage(f"Learning a subspace of rank {rank}", range(steps)):
                optimiser.zero_grad()
                loss(torch.linalg.qr(free.T).Q.T @ used, swaps.pairs(self.rng, fitting)[:PAIRS]).backward()
                optimiser.step()
                schedule.step()
            basis = orthonormal(free) @ used
            if (reached := loss(basis, every_pair).item()) < least:
                kept, least = orthonormal(free), reached
            else:  # the axes that vary least add nothing to the smaller subspace's swap
                basis = orthonormal(torch.cat([kept @ used, axes[len(kept) - rank :]]))
                reached = loss(basis, every_pair).item()
            validated = swaps.measure(self.validation, self.layer, basis)
            history.append({"rank": rank, "loss": reached} | validated)
            known: dict[str, Any] = {"judge": swaps.judge, "prompt": swaps.judge.format, "provenance": record}
            found.append(Subspace(basis, self.layer, losses=pd.DataFrame(history), **known))
        return found


def fit_subspace(
    model: Model,
    train: Statements | Questions,
    rank: int = 1,
    *,
    layer: int | None = None,
    judge: Judge | None = None,
    steps: int = 20,
    statements: int = 256,
    seed: int = 0,
) -> Subspace:
    """Learn the subspace whose swap makes the model answer for the source. `wb.interchange` tests it.

    Args:
        model: a TransformerLens model, whose weights stay as they are.
        train: true and false statements, or contrast pairs.
        rank: the number of dimensions: at most the model's width, and fewer than the statements.
        layer: the block at whose input to swap. By default it is the first at which a swap of the whole
            stream moves 90% of the gap between the validation pairs' margins.
        judge: how to ask, and how to read the answer. If it is biased, its threshold is fitted on `train`.
        steps: the number of optimiser steps for each rank.
        statements: at most this many of them are used.
        seed: sets the sample, its split and the pairs.
    """
    check_count("steps", steps)
    check_seed(seed)
    judge, train = choose_judge(model, judge), sampled(train, statements, seed)
    with frozen(model):
        search = Search(model, train, judge, rank, layer, seed)
        record = provenance(model, train, method="das", steps=steps, seed=seed, **judge.format.record())
        return search.grow(search.swaps, steps, record)[-1]
