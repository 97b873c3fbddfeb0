"""Hooks that act on a subspace of one block's input: the interchange, and the eraser."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from workbench import plots
from workbench.checks import check_size, checked_layers
from workbench.hooks.base import BuiltIn, HeadOutputs, Hooks
from workbench.hooks.functions import Mask, _where
from workbench.hooks.sites import residual_site


def swap(activation: Tensor, hook: Any, *, source: Tensor, basis: Tensor | None, mask: Mask = None) -> Tensor:
    """x + (x_source - x) B^T B for orthonormal rows B, in float32 or wider. None is the whole stream."""
    wide = activation.to(torch.promote_types(activation.dtype, torch.float32))
    change = source.to(wide) - wide
    change = change if basis is None else change @ basis.to(wide).T @ basis.to(wide)
    return _where(mask, (wide + change).to(activation), activation)


def erase(
    activation: Tensor, hook: Any, *, reads: Tensor, writes: Tensor, mean: Tensor, mask: Mask
) -> Tensor:
    """x - (x - mean) R^T W, in float32 or wider."""
    check_size(mean, activation.shape[2:])
    wide = activation.to(torch.promote_types(activation.dtype, torch.float32))
    erased = wide - (wide - mean.to(wide)) @ reads.to(wide).T @ writes.to(wide)
    return _where(mask, erased.to(activation), activation)


def random_basis(shape: Sequence[int], rng: np.random.Generator) -> Float[Tensor, "rank d_model"]:
    return torch.from_numpy(np.linalg.qr(rng.standard_normal(shape).T).Q.T).float()


@dataclass(frozen=True, eq=False, repr=False)
class Eraser(BuiltIn):
    """An oblique projection of the input of each of some blocks, about its mean. `fit_eraser` makes one."""

    layers: list[int]
    """The blocks, in order."""
    reads: Float[Tensor, "layer rank d_model"]
    """The directions that measure the concept."""
    writes: Float[Tensor, "layer rank d_model"]
    """The directions along which it is taken out."""
    mean: Float[Tensor, "layer d_model"]
    """The point that stays where it is."""
    effects: pd.DataFrame | None = None
    """On statements that it was not fitted on: the `auc` of each `reader` (the model's answer, a fresh
    linear probe and an MLP probe) and the `kl`, in each `arm`: no erasure, this one and a random one."""
    pointwise = True

    @property
    def layer(self) -> int:
        """The first block."""
        return self.layers[0]

    def hooks(self, mask: Mask = None) -> Hooks:
        blocks = zip(map(residual_site, self.layers), self.reads, self.writes, self.mean, strict=True)
        return [(at, partial(erase, reads=r, writes=w, mean=mean, mask=mask)) for at, r, w, mean in blocks]

    def check_shape(self, cfg: Any) -> None:
        check_size(self.mean, (len(self.layers), cfg.d_model))
        for directions in (self.reads, self.writes):
            check_size(directions, (len(self.layers), self.reads.shape[1], cfg.d_model))
        checked_layers(self.layers, cfg.n_layers)

    def randomised(self, rng: np.random.Generator, outputs: HeadOutputs | None = None) -> Self:
        bases = torch.stack([random_basis(own.shape, rng) for own in self.reads])
        bases = bases * self.reads.any(dim=-1, keepdim=True).cpu()  # a row of zeros adds no rank
        return replace(self, reads=bases, writes=bases, effects=None, retention=None)

    def describe(self) -> str:
        rank = self.reads.any(dim=-1).sum(dim=-1).max().item()
        words = f"rank {rank} at layer {', '.join(map(str, self.layers))}"
        if self.effects is None:
            return words
        aucs, kl = self.effects.set_index(["reader", "arm"])["auc"], self.effects.groupby("arm")["kl"].first()
        for reader in self.effects["reader"].unique():
            before, after, random = aucs[reader][["Base", "Erased", "Random"]]
            words += f"; AUC of the {reader} {before:.2f} to {after:.2f} (random {random:.2f})"
        return f"{words}; KL {kl['Erased']:.3f} (random {kl['Random']:.3f})"

    def to_frame(self) -> pd.DataFrame:
        return super().to_frame() if self.effects is None else self.effects.copy()

    def figure(self) -> plots.Figure:
        """The AUC of the model's answer and of both probes, with no erasure, this one and a random one."""
        if (effects := self.effects) is None:
            raise ValueError("This eraser has no measured effects to draw; fit one with wb.fit_eraser.")
        lead = (effects[["auc", "low", "high"]] - 0.5).rename(columns={"auc": "gain"})
        lead["method"] = effects["reader"] + ": " + effects["arm"]
        return plots.gains(lead.sort_values("method"), unit="AUC above chance", percent=False)
