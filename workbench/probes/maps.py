"""A number for every head: how well the concept is decoded there, or how much shifting there matters."""

from dataclasses import dataclass
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from jaxtyping import Float
from torch import Tensor

from workbench.data.prompt import Prompted
from workbench.probes.activations import Tokens
from workbench.probes.network import network_logits

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

DEFAULT_SHARE = 0.045  # the papers steer 48 of 1024 heads


def check_k(k: int | None, heads: int) -> int:
    """How many of a model's `heads` heads to choose: `k`, or by default 4.5% of them."""
    if k is None:
        return max(1, round(DEFAULT_SHARE * heads))
    if not isinstance(k, Integral) or isinstance(k, bool) or not 1 <= k <= heads:
        raise ValueError(f"K is {k}, but the model has {heads} heads; give a whole number from 1 to {heads}.")
    return int(k)


@dataclass(frozen=True, eq=False, repr=False)
class HeadMap(Prompted):
    """Every head's probe, with its score on validation examples. A head that decodes need not matter."""

    accuracy: Float[Tensor, "layer head"]
    loss: Float[Tensor, "layer head"]
    """Mean cross-entropy, in nats."""
    kind: str
    tau: Tokens
    weights: dict[str, Tensor]
    """Affine maps with ReLUs between them: `weight0` [layer, head, in, out], `bias0`, `weight1`..."""
    provenance: dict[str, Any]

    def top(self, k: int | None = None) -> list[tuple[int, int]]:
        """The (layer, head) of the `k` highest accuracies, best first. Ties go to the lower loss."""
        return _first(self.to_frame(), k)

    def logits(self, z: Float[Tensor, "... d_head"], layer: int, head: int) -> Float[Tensor, "..."]:
        """One head's fitted probe: its log-odds that each `z` comes from a true example."""
        layers, heads, d_head, _ = self.weights["weight0"].shape
        if not (0 <= layer < layers and 0 <= head < heads):
            raise ValueError(
                f"There is no head {head} in layer {layer}; "
                f"layers run from 0 to {layers - 1} and heads from 0 to {heads - 1}."
            )
        if z.shape[-1:] != (d_head,):
            raise ValueError(
                f"The probe reads vectors of {d_head} numbers, but z has shape {tuple(z.shape)}."
            )
        weights = {name: value[layer, head].to(z.device) for name, value in self.weights.items()}
        return network_logits(weights, z.float().reshape(-1, d_head)).reshape(z.shape[:-1])

    def overlap(self, other: "HeadMap | CausalMap", k: int | None = None) -> float:
        """The share of the top `k` heads that both maps choose. Use it to compare seeds."""
        _check_same_shape(self.accuracy, other.accuracy if isinstance(other, HeadMap) else other.effect)
        ours = self.top(k)
        return len(set(ours) & set(other.top(k))) / len(ours)

    def figure(self, k: int | None = None) -> "Figure":
        """A heat map of the accuracies, with the top `k` heads marked."""
        from workbench import plots

        return plots.head_map(_array(self.accuracy), chosen=self.top(k), title=self._setting())

    def to_frame(self) -> pd.DataFrame:
        """One row per head, best first."""
        frame = _frame(accuracy=self.accuracy, loss=self.loss)
        return frame.sort_values(["accuracy", "loss"], ascending=[False, True], ignore_index=True)

    def describe(self) -> str:
        layers, heads = self.accuracy.shape
        layer, head = self.top(1)[0]
        best = f"best {self.accuracy[layer, head]:.1%} at layer {layer}, head {head}"
        return f"{self._setting()}, {layers} layers x {heads} heads, {best}"

    def _setting(self) -> str:
        pooling = "Random Peek" if self.tau == "peek" else f"tau {self.tau}"
        return f"{'MLP' if self.kind == 'mlp' else self.kind} probes, {pooling}"


@dataclass(frozen=True, eq=False, repr=False)
class CausalMap(Prompted):
    """What shifting each head alone would do to the answers."""

    effect: Float[Tensor, "layer head"]
    """The signed, first-order change of the validation margin, in nats per sigma of shift."""
    provenance: dict[str, Any]

    def top(self, k: int | None = None) -> list[tuple[int, int]]:
        """The (layer, head) of the `k` heads that raise the margin most, best first."""
        return _first(self.to_frame(), k)

    def correlation(self, head_map: HeadMap) -> float:
        """Spearman's rank correlation of effect and probe accuracy. NaN if either map is flat."""
        _check_same_shape(self.effect, head_map.accuracy)
        frame = _frame(effect=self.effect, accuracy=head_map.accuracy)
        return float(frame.corr(method="spearman").loc["effect", "accuracy"])

    def figure(self, beside: HeadMap | None = None) -> "Figure":
        """A heat map of the effects, alone or beside the probes' accuracies."""
        from workbench import plots

        effect = _array(self.effect)
        if beside is None:
            return plots.head_map(
                effect, chosen=self.top(), centre=0, label="Effect (nats per σ)", percent=False
            )
        _check_same_shape(self.effect, beside.accuracy)
        return plots.probe_against_causal(_array(beside.accuracy), effect)

    def to_frame(self) -> pd.DataFrame:
        """One row per head, best first."""
        frame = _frame(effect=self.effect)
        return frame.sort_values("effect", ascending=False, kind="stable", ignore_index=True)

    def describe(self) -> str:
        layers, heads = self.effect.shape
        layer, head = self.top(1)[0]
        best = f"best {self.effect[layer, head]:+.3g} nats per sigma at layer {layer}, head {head}"
        return f"{layers} layers x {heads} heads, {best}"


def _array(values: Tensor) -> np.ndarray:
    return values.detach().cpu().double().numpy()


def _frame(**maps: Float[Tensor, "layer head"]) -> pd.DataFrame:
    layer, head = np.indices(next(iter(maps.values())).shape)
    columns = {"layer": layer, "head": head} | {name: _array(values) for name, values in maps.items()}
    return pd.DataFrame({name: values.ravel() for name, values in columns.items()})


def _first(ranked: pd.DataFrame, k: int | None) -> list[tuple[int, int]]:
    chosen = ranked.iloc[: check_k(k, len(ranked))]
    return list(zip(chosen["layer"].tolist(), chosen["head"].tolist(), strict=True))


def _check_same_shape(one: Tensor, other: Tensor) -> None:
    if one.shape != other.shape:
        raise ValueError(
            f"The maps have shapes {tuple(one.shape)} and {tuple(other.shape)}; compare maps of one model."
        )
