"""What `attribute`, `readers` and `head_scores` return: a number for each head and prompt."""

from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
from jaxtyping import Float
from torch import Tensor

from workbench import plots
from workbench.checks import check_type
from workbench.data import Prompt
from workbench.data.splits import digest
from workbench.locate.patching_result import ratio
from workbench.plots.reading import unit_map
from workbench.probes.maps import HeadMap, check_k
from workbench.result import Result


@dataclass(frozen=True, eq=False, repr=False)
class UnitMap(Result):
    """A number for each head, and perhaps each MLP. Subtract one map from another to pair their prompts."""

    by_head: Float[Tensor, "prompt layer head"]
    """Each prompt's own values."""
    by_mlp: Float[Tensor, "prompt layer"] | None
    """The same for the MLPs, if they have any."""
    measure: str
    """What the values are."""
    provenance: dict[str, Any]
    """The model and the settings."""
    _: KW_ONLY
    prompt: Prompt | None = None
    """The prompts' format."""
    groups: list[str] | None = None
    """A fingerprint of each prompt. Repeats share one, and count once in an interval."""

    @property
    def heads(self) -> Float[Tensor, "layer head"]:
        """The heads' means over the prompts."""
        return self.by_head.mean(dim=0)

    effect = heads  # its name in the other maps

    @property
    def mlps(self) -> Float[Tensor, " layer"] | None:
        """The MLPs' means over the prompts."""
        return None if self.by_mlp is None else self.by_mlp.mean(dim=0)

    def top(self, k: int | None = None) -> list[tuple[int, int]]:
        """The (layer, head) of the largest values, of either sign.

        Args:
            k: how many heads; by default 4.5% of them.
        """
        order = self.heads.abs().flatten().argsort(descending=True, stable=True).tolist()
        return [divmod(index, self.heads.shape[1]) for index in order[: check_k(k, len(order))]]

    def figure(self, beside: HeadMap | None = None) -> plots.Figure:
        """A heat map of the heads, with the MLPs in a last column.

        Args:
            beside: probes of the same model, at any site, to draw on the left.
        """
        check_type("beside", beside, HeadMap | None, "give the result of wb.probe")
        probes: Any = {} if beside is None else {"accuracy": beside.accuracy.tolist(), "luck": beside.luck}
        return unit_map(self.heads, self.measure, mlps=self.mlps, **probes)

    def to_frame(self) -> pd.DataFrame:
        """One row per head and MLP, largest first, with Student's 95% interval over the prompts."""
        values, units = self.by_head.double().numpy(), list[Any](range(self.by_head.shape[2]))
        if self.by_mlp is not None:
            values, units = np.dstack([values, self.by_mlp.numpy()]), [*units, "MLP"]
        places = pd.MultiIndex.from_product([range(values.shape[1]), units], names=["layer", "head"])
        means = ratio(values.reshape(len(values), -1), np.ones(len(values)), self.groups)
        table = pd.DataFrame(means.T, places, ["value", "value_low", "value_high"])
        return table.sort_values("value", key=abs, ascending=False, kind="stable").reset_index()

    def describe(self) -> str:
        largest = self.to_frame()[["layer", "head", "value"]][:3].itertuples(index=False)
        named = ", ".join(f"{layer}.{head} {value:+.3g}" for layer, head, value in largest)
        return f"{self.measure} on {len(self.by_head)} prompt{'s' * (len(self.by_head) > 1)}: {named}"

    def __sub__(self, other: Self) -> Self:
        alike = type(other) is type(self) and other.measure == self.measure
        if not alike or other.by_head.shape != self.by_head.shape:
            raise ValueError("Maps are subtracted prompt by prompt; give two of one kind and one size.")
        values = {name: own for name, own in vars(self).items() if isinstance(own, Tensor)}
        changes: dict[str, Any] = {name: own - getattr(other, name) for name, own in values.items()}
        groups = self.groups and other.groups and list(map(digest, self.groups, other.groups))
        return replace(self, **changes, groups=groups)


@dataclass(frozen=True, eq=False, repr=False)
class Attribution(UnitMap):
    """Each head's and MLP's direct share of a margin or a projection. With `rest`, they add up to `total`."""

    totals: Float[Tensor, " prompt"]
    """Each prompt's margin, in logits, or its projection, in the residual stream's units."""

    @property
    def total(self) -> float:
        """The mean margin or projection."""
        return self.totals.mean().item()

    @property
    def rest(self) -> float:
        """What no head or MLP wrote: the share of the embeddings and the biases."""
        assert self.mlps is not None
        return self.total - (self.heads.sum() + self.mlps.sum()).item()

    def describe(self) -> str:
        return f"{super().describe()}, of {self.total:+.3g} in all; embeddings and biases {self.rest:+.3g}"
