"""The map that `patch` returns."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float
from torch import Tensor

from workbench import plots
from workbench.checks import check_type
from workbench.data import Prompt
from workbench.probes.maps import HeadMap, check_k, rank_correlation
from workbench.result import Result


@dataclass(frozen=True, eq=False, repr=False)
class Patching(Result):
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
    _: KW_ONLY
    site: str = "resid"
    """What was patched: "heads", "resid", "attn" or "mlp"."""
    exact: bool = True
    """Whether each patch was run, and not estimated by the gradient."""
    prompt: Prompt | None = None
    """The prompts' format."""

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

    def figure(self, beside: HeadMap | None = None) -> plots.Figure:
        """A heat map of the effects.

        Args:
            beside: probes of the same model, at any site, to draw on the left.
        """
        check_type("beside", beside, HeadMap | None, "give the result of wb.probe")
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
        if self.tokens:
            place = {"position": unit - len(self.tokens), "token": [self.tokens[at] for at in unit]}
        effect = self.effect.flatten().double().numpy()
        frame = pd.DataFrame({"layer": layer, **place, "effect": effect, "logits": effect * self.gap})
        return frame.sort_values("effect", ascending=False, kind="stable", ignore_index=True)

    def describe(self) -> str:
        [(layer, unit)] = self.top(1)
        unequal = int((self.pairs["true_length"] != self.pairs["false_length"]).sum())
        aligned = f" ({unequal} of unequal length, aligned at the end)" if unequal else ""
        place = f"layer {layer}, {'position' if self.tokens else 'head'} {unit}"
        return (
            f"{self._setting()}, {len(self.pairs)} pair{'s' * (len(self.pairs) > 1)}{aligned}, "
            f"gap {self.gap:.3g} logits; {place} restores {self.effect.max():.0%}"
        )

    def _setting(self) -> str:
        return f"{self.site}, {'exact' if self.exact else 'by gradient'}"
