"""A number for every head: how well the concept is decoded there, or how much shifting there matters."""

import warnings
from dataclasses import KW_ONLY, dataclass
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float
from torch import Tensor

from workbench import plots
from workbench.checks import checked_heads
from workbench.data.prompt import Prompt
from workbench.probes.activations import Tokens
from workbench.probes.luck import ROUNDING
from workbench.probes.mlp import network_logits
from workbench.result import Result

DEFAULT_SHARE = 0.045  # the papers steer 48 of 1024 heads
LOPSIDED = 0.7  # from this share of one label up, 50% is no measure of chance


def check_k(k: int | None, heads: int) -> int:
    """How many of a model's `heads` heads to choose: `k`, or by default 4.5% of them."""
    if k is None:
        return max(1, round(DEFAULT_SHARE * heads))
    if not isinstance(k, Integral) or isinstance(k, bool) or not 1 <= k <= heads:
        raise ValueError(f"K is {k}, but the model has {heads} heads; give a whole number from 1 to {heads}.")
    return int(k)


class _Map(Result):
    def top(self, k: int | None = None) -> list[tuple[int, int]]:
        """The (layer, head) of the best units, in the order of `to_frame`.

        Args:
            k: how many units; by default 4.5% of them.
        """
        ranked = self.to_frame()
        chosen = ranked.iloc[: check_k(k, len(ranked))]
        return list(zip(chosen["layer"].tolist(), chosen["head"].tolist(), strict=True))


@dataclass(frozen=True, eq=False, repr=False)
class HeadMap(_Map):
    """Every unit's probe, with its score on held-out examples. A unit that decodes need not matter.

    A unit is a head, or at the other sites a whole layer, which then counts as head 0.
    """

    accuracy: Float[Tensor, "layer head"]
    """The share of the held-out examples that each probe gets right."""
    loss: Float[Tensor, "layer head"]
    """Mean cross-entropy, in nats."""
    kind: str
    """The kind of probe: "logistic", "mlp" or "orthogonal"."""
    tau: Tokens
    """How many last tokens the probes average, or "peek"."""
    weights: dict[str, Tensor]
    """Affine maps with ReLUs between them: `weight0` [layer, head, in, out], `bias0`, `weight1`..."""
    provenance: dict[str, Any]
    """The model, the data and the settings."""
    luck: float | None = None
    """The accuracy that the best unit exceeds on only 5% of shuffled labels; at least `majority`.
    None, like the next two, in a map made by hand or saved by an earlier release."""
    majority: float | None = None
    """The accuracy of always giving the label that is commoner among the held-out examples."""
    agreement: Float[Tensor, " k"] | None = None
    """`stability(k)` for every k from 1 up."""
    _: KW_ONLY
    site: str = "heads"
    """Where the probes read: "heads", "resid", "attn" or "mlp"."""
    prompt: Prompt | None = None
    """The format of the examples. None, like the next two, in a map made by hand."""
    fingerprint: str | None = None
    """That of the activations which were probed."""
    seed: int | None = None
    """What set the split."""
    folds: int | None = None
    """In how many folds it was cross-validated, or None for a single split."""
    recipe: str | None = None
    """How MLP probes were trained: "converged" or "paper". None for the other kinds."""

    @property
    def hidden(self) -> list[int]:
        """The widths of the probes' hidden layers. A linear probe has none."""
        return [self.weights[f"bias{depth}"].shape[-1] for depth in range(len(self.weights) // 2 - 1)]

    @property
    def above_luck(self) -> Bool[Tensor, "layer head"] | None:
        """Which units beat the luck level, or None if the map has none."""
        return None if self.luck is None else self.accuracy > self.luck + ROUNDING

    def stability(self, k: int | None = None) -> float | None:
        """The share of the top `k` that two random halves of the held-out groups agree on, if it is known.

        Args:
            k: how many units; by default 4.5% of them. Noise gives about k over their number.
        """
        k = check_k(k, self.accuracy.numel())
        return None if self.agreement is None else self.agreement[k - 1].item()

    def warn_if_luck(self) -> None:
        """Warn if it is known that no unit is above luck."""
        if self.above_luck is not None and not self.above_luck.any():
            warnings.warn(
                f"No {self._unit} of this map is above luck: the best scores {self.accuracy.max():.1%}, and "
                f"shuffled labels reach {self.luck:.1%}. Its top {self._unit}s may be noise; add examples, "
                "or cross-validate with probe(..., folds=5).",
                stacklevel=3,
            )

    def logits(self, z: Float[Tensor, "... d_head"], layer: int, head: int = 0) -> Float[Tensor, "..."]:
        """One unit's fitted probe: its log-odds that each `z` comes from a true example.

        Args:
            z: that unit's activations.
            layer: the block, counted from 0.
            head: the head in that block. The other sites have only 0.
        """
        layers, heads, d_head, _ = self.weights["weight0"].shape
        [(layer, head)] = checked_heads([(layer, head)], layers, heads)
        if z.shape[-1:] != (d_head,):
            raise ValueError(f"The probe reads vectors of {d_head} numbers, but z has shape {list(z.shape)}.")
        weights = {name: value[layer, head].to(z.device) for name, value in self.weights.items()}
        return network_logits(weights, z.float().reshape(-1, d_head)).reshape(z.shape[:-1])

    def overlap(self, other: "HeadMap | CausalMap", k: int | None = None) -> float:
        """The share of the top units that both maps choose. Use it to compare seeds.

        Args:
            other: a map of the same model and site.
            k: how many units; by default 4.5% of them.
        """
        if self.accuracy.shape != (other.accuracy if isinstance(other, HeadMap) else other.effect).shape:
            raise ValueError("The maps have different shapes; compare maps of one model.")
        ours = self.top(k)
        return len(set(ours) & set(other.top(k))) / len(ours)

    def figure(self, k: int | None = None) -> plots.Figure:
        """A heat map of the heads' accuracies, or a curve over the layers. What luck could give is grey.

        Args:
            k: how many top heads are marked; by default 4.5% of them.
        """
        chosen, accuracy = self.top(k), np.array(self.accuracy.tolist())
        title = self._setting() if self.luck is None else f"{self._setting()}\n{self._count()}"
        if self.site != "heads":
            return plots.layer_curve(accuracy[:, 0], luck=self.luck, majority=self.majority, title=title)
        if self.majority is not None and self.majority >= LOPSIDED:
            title += f"\nThe majority label alone scores {self.majority:.1%}"
        return plots.head_map(accuracy, chosen=chosen, luck=self.luck, title=title)

    def to_frame(self) -> pd.DataFrame:
        """One row per unit, by accuracy and then by lower loss, with `above_luck` and `majority` if known."""
        frame = _frame(accuracy=self.accuracy, loss=self.loss)
        if self.above_luck is not None:
            frame = frame.assign(above_luck=self.above_luck.flatten().tolist(), majority=self.majority)
        return frame.sort_values(["accuracy", "loss"], ascending=[False, True], ignore_index=True)

    def describe(self) -> str:
        layers, heads = self.accuracy.shape
        layer, head = self.top(1)[0]
        size, place = (f" x {heads} heads", f", head {head}") if self.site == "heads" else ("", "")
        best = f"best {self.accuracy[layer, head]:.1%} at layer {layer}{place}"
        if (tied := int((self.accuracy >= self.accuracy.max() - ROUNDING).sum())) > 1:
            tie = f"{tied} {self._unit}s tie for the best, {self.accuracy.max():.1%}"
            best = f"{tie}, with the lowest loss at layer {layer}{place}"
        found = f"{self._setting()}, {layers} layers{size}, {best}"
        if self.luck is None or self.agreement is None:
            return f"{found}; no luck level is known, so probe again to get one"
        k = check_k(None, layers * heads)
        share = f"{self.stability():.0%}"
        top = f"{share} of the top {k}" if k > 1 else f"the best {share} of the time"
        return (
            f"{found} (majority rate {self.majority:.1%}); {self._count()}; "
            f"stability: resampled halves of the held-out groups agree on {top}"
        )

    @property
    def _unit(self) -> str:
        return "head" if self.site == "heads" else "layer"

    def _count(self) -> str:
        above = 0 if self.above_luck is None else int(self.above_luck.sum())
        return f"{above} of {self.accuracy.numel()} {self._unit}s above luck, an accuracy of {self.luck:.1%}"

    def _setting(self) -> str:
        pooling = "Random Peek" if self.tau == "peek" else f"tau {self.tau}"
        site = "" if self.site == "heads" else f" on {self.site}"
        split = f", {self.folds} folds" if self.folds else ""
        return f"{'MLP' if self.kind == 'mlp' else self.kind} probes{site}, {pooling}{split}"


@dataclass(frozen=True, eq=False, repr=False)
class CausalMap(_Map):
    """What shifting each head alone would do to the answers."""

    effect: Float[Tensor, "layer head"]
    """The signed, first-order change of the validation margin, in nats per sigma of shift."""
    provenance: dict[str, Any]
    """The model, the data and the settings."""
    _: KW_ONLY
    prompt: Prompt | None = None
    """The format of the questions, or None in a map made by hand."""

    def correlation(self, head_map: HeadMap) -> float:
        """Spearman's rank correlation of effect and probe accuracy. NaN if either map is flat.

        Args:
            head_map: probes of the same model's heads.
        """
        return rank_correlation(self.effect, head_map.accuracy)

    def figure(self, beside: HeadMap | None = None) -> plots.Figure:
        """A heat map of the effects.

        Args:
            beside: probes of the same model's heads, to draw on the left.
        """
        effect, label = self.effect.tolist(), "Effect (nats per σ)"
        if beside is None:
            return plots.head_map(effect, chosen=self.top(), centre=0, label=label, percent=False)
        return plots.probe_against_causal(beside.accuracy.tolist(), effect, luck=beside.luck)

    def to_frame(self) -> pd.DataFrame:
        """One row per head. The first raises the margin most."""
        frame = _frame(effect=self.effect)
        return frame.sort_values("effect", ascending=False, kind="stable", ignore_index=True)

    def describe(self) -> str:
        layers, heads = self.effect.shape
        layer, head = self.top(1)[0]
        best = f"best {self.effect[layer, head]:+.3g} nats per sigma at layer {layer}, head {head}"
        return f"{layers} layers x {heads} heads, {best}"


@dataclass(frozen=True, eq=False, repr=False)
class OrthogonalProbes(Result):
    """Each head's probes, ordered by training loss, and the one axis that they make in Truth Forest."""

    head_map: HeadMap
    """Each head's first probe, with its validation accuracy."""
    axis: Float[Tensor, "layer head d_head"]
    """The unit vector along sum_j exp(-j) w_j / ||w_j||."""
    cosines: Float[Tensor, "layer head probe probe"]
    """Shrinking the weights also lowers the penalty, so these show whether the probes are orthogonal."""
    provenance: dict[str, Any]
    """The model, the data and the settings."""

    @property
    def prompt(self) -> Prompt | None:
        """The format of the examples."""
        return self.head_map.prompt

    def figure(self) -> plots.Figure:
        """A heat map of the first probes' accuracies."""
        return self.head_map.figure()

    def to_frame(self) -> pd.DataFrame:
        """One row per head, best first, with the largest absolute cosine between two of its probes."""
        frame = self.head_map.to_frame()
        largest = self.cosines.triu(1).abs().amax((-2, -1)).numpy()
        return frame.assign(largest_cosine=largest[frame["layer"], frame["head"]])

    def describe(self) -> str:
        return f"{self.cosines.shape[-1]} a head; {self.head_map.describe()}"


def rank_correlation(one: Float[Tensor, "layer unit"], other: Float[Tensor, "layer unit"]) -> float:
    """Spearman's, over the cells of two maps."""
    return float(_frame(one=one, other=other).corr(method="spearman").loc["one", "other"])


def _frame(**maps: Float[Tensor, "layer head"]) -> pd.DataFrame:
    shapes = [tuple(values.shape) for values in maps.values()]
    if len(set(shapes)) > 1:
        raise ValueError(f"The maps have shapes {shapes[0]} and {shapes[1]}; compare maps of one model.")
    layer, head = np.indices(shapes[0]).reshape(2, -1)
    columns = {name: values.flatten().tolist() for name, values in maps.items()}
    return pd.DataFrame({"layer": layer, "head": head, **columns})
