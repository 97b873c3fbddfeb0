"""The map that `patch` returns."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float
from numpy.typing import ArrayLike
from scipy import special
from torch import Tensor

from workbench import plots
from workbench.checks import check_type
from workbench.data import Prompt
from workbench.probes.maps import HeadMap, check_k, rank_correlation
from workbench.result import Result

VERBS = {"false": ("restores", "restored"), "true": ("removes", "removed")}  # by the side that is patched


def ratio(parts: ArrayLike, wholes: ArrayLike, groups: list[str] | None) -> Float[np.ndarray, "3 ..."]:
    """mean(parts) / mean(wholes) over pairs, and its 95% interval by the delta method. One group gives NaN.

    `parts` is `[pair, ...]` and `wholes` is `[pair]`. With no `groups`, each pair is its own.
    """
    part, whole = np.moveaxis(np.asarray(parts, dtype=float), 0, -1), np.asarray(wholes, dtype=float)
    share = part.mean(axis=-1) / whole.mean()
    residuals = pd.DataFrame((part - share[..., None] * whole).reshape(-1, len(whole)).T)
    by_group = residuals.groupby(np.array(groups or residuals.index)).sum().to_numpy()
    squares, count = (by_group**2).sum(axis=0).reshape(share.shape), len(by_group)
    error = np.sqrt(squares * count / max(count - 1, 1)) / abs(whole.sum())
    half = special.stdtrit(count - 1, 0.975) * error
    return np.stack([share, share - half, share + half])


@dataclass(frozen=True, eq=False, repr=False)
class Patching(Result):
    """What each activation of one side's prompts does to the answers of the other's."""

    changes: Float[Tensor, "pair layer unit"]
    """In each pair, how far patching one unit (a head or a position) moves the margin, in logits."""
    pairs: pd.DataFrame
    """Each pair's prompts, answers and lengths in tokens, and each prompt's unpatched margin:
    logit(true answer) - logit(false answer)."""
    tokens: list[str]
    """What the pairs have at each patched position, as "false → true" where a pair differs, with "|" between
    alternatives. A map of heads has none."""
    provenance: dict[str, Any]
    """The model and the settings."""
    _: KW_ONLY
    site: str = "resid"
    """What was patched: "heads", "resid", "attn" or "mlp"."""
    exact: bool = True
    """Whether each patch was run, and not estimated by the gradient."""
    into: str = "false"
    """The prompts that were patched, with the other side's activations."""
    path: str | None = None
    """Where a path patch ended, in words."""
    prompt: Prompt | None = None
    """The prompts' format."""
    groups: list[str] | None = None
    """A fingerprint of each pair. Repeats and mirror images share one, and count once in an interval."""

    @property
    def gap(self) -> float:
        """The true prompts' mean margin minus the false prompts', in logits."""
        return float((self.pairs["true_margin"] - self.pairs["false_margin"]).mean())

    @property
    def effect(self) -> Float[Tensor, "layer unit"]:
        """The share of the gap that is restored, or `into="true"` removed: 0 is none and 1 is all.

        The last position is the last column.
        """
        return self.changes.mean(dim=0) / (self.gap if self.into == "false" else -self.gap)

    @property
    def interval(self) -> Float[np.ndarray, "2 layer unit"]:
        """The ends of each effect's 95% interval over the pairs."""
        gaps = self.pairs["true_margin"] - self.pairs["false_margin"]
        return ratio(self.changes.numpy(), gaps if self.into == "false" else -gaps, self.groups)[1:]

    def top(self, k: int | None = None) -> list[tuple[int, int]]:
        """The largest effects of either sign, as (layer, head) or (layer, position counted from the end).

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
        if not isinstance(other, HeadMap) and not hasattr(other, "effect"):
            raise ValueError(
                f"A {type(other).__name__} is no map; give a patching, or the result of wb.probe."
            )
        return rank_correlation(self.effect, other.accuracy if isinstance(other, HeadMap) else other.effect)

    def figure(self, beside: HeadMap | None = None) -> plots.Figure:
        """A heat map of the effects.

        Args:
            beside: probes of the same model, at any site, to draw on the left.
        """
        check_type("beside", beside, HeadMap | None, "give the result of wb.probe")
        return plots.patching_map(
            self.effect.numpy(),
            self.tokens,
            title=f"Patching {self._setting()}",
            accuracy=None if beside is None else beside.accuracy.cpu().numpy(),
            luck=None if beside is None else beside.luck,
            label=f"Gap {VERBS[self.into][1]}",
            interval=(self.interval[0], self.interval[1]),
        )

    def to_frame(self) -> pd.DataFrame:
        """One row per cell, by the size of its `effect`, which lies from `low` to `high`; and in `logits`."""
        layer, unit = (axis.ravel() for axis in np.indices(self.effect.shape))
        place: dict[str, Any] = {"head": unit}
        if self.tokens:
            place = {"position": unit - len(self.tokens), "token": [self.tokens[at] for at in unit]}
        effect = self.effect.flatten().double().numpy()
        low, high = self.interval.reshape(2, -1)
        sizes = {"effect": effect, "low": low, "high": high, "logits": effect * self.gap}
        frame = pd.DataFrame({"layer": layer, **place, **sizes})
        return frame.sort_values("effect", key=abs, ascending=False, kind="stable", ignore_index=True)

    def describe(self) -> str:
        [(layer, unit)] = self.top(1)
        low, high = self.interval[:, layer, unit]
        doubt = f" (95% interval {low:z.0%} to {high:z.0%})" if np.isfinite(low) else ""
        unequal = int((self.pairs["true_length"] != self.pairs["false_length"]).sum())
        aligned = f" ({unequal} of unequal length, aligned at the end)" if unequal else ""
        place = f"layer {layer}, {'position' if self.tokens else 'head'} {unit}"
        return (
            f"{self._setting()}, {len(self.pairs)} pair{'s' * (len(self.pairs) > 1)}{aligned}, "
            f"gap {self.gap:.3g} logits; {place} {VERBS[self.into][0]} {self.effect[layer, unit]:z.0%}{doubt}"
        )

    def _setting(self) -> str:
        way = "true into false" if self.into == "false" else "false into true"
        path = f" to {self.path}" if self.path else ""
        return f"{self.site}{path}, {way}, {'exact' if self.exact else 'by gradient'}"
