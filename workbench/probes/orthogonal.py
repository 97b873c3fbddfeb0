"""What Truth Forest's probes find in each head. They are fitted in methods/truth_forest.py."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pandas as pd
from jaxtyping import Float
from torch import Tensor

from workbench.data.prompt import Prompt
from workbench.probes.maps import HeadMap
from workbench.result import Result

if TYPE_CHECKING:
    from plotly.graph_objects import Figure


@dataclass(frozen=True, eq=False, repr=False)
class OrthogonalProbes(Result):
    """Each head's probes, ordered by training loss, and the one axis that they make together."""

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

    def figure(self) -> "Figure":
        """A heat map of the first probes' accuracies."""
        return self.head_map.figure()

    def to_frame(self) -> pd.DataFrame:
        """One row per head, best first, with the largest absolute cosine between two of its probes."""
        frame = self.head_map.to_frame()
        largest = self.cosines.triu(1).abs().amax((-2, -1)).numpy()
        return frame.assign(largest_cosine=largest[frame["layer"], frame["head"]])

    def describe(self) -> str:
        return f"{self.cosines.shape[-1]} a head; {self.head_map.describe()}"
