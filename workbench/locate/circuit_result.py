"""What `circuit` and `faithfulness` return."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from jaxtyping import Float
from torch import Tensor

from workbench import plots
from workbench.checks import check_choice
from workbench.hooks import Hooks, Intervention, Mask
from workbench.hooks.base import BuiltIn
from workbench.hooks.positions import PositionAblation
from workbench.locate.paths import Heads
from workbench.result import Result

ABLATION = "the other heads taken from the false prompts"
CURVE = ["share", "low", "high", "random", "random_low", "random_high"]


def ablating_all_but(heads: Heads, means: Float[Tensor, "pos layer head d_head"], **fields: Any) -> list[Any]:
    """One ablation of every other head, or none if there is no other."""
    others = sorted(set(np.ndindex(*means.shape[1:3])) - set(heads))
    return [PositionAblation(others, means, **fields)] if others else []


def path_table(heads: Heads, strengths: Float[Tensor, "sender receiver"]) -> pd.DataFrame:
    """`Circuit.paths`. The receivers are the same heads, and then the logits."""
    # A spreadsheet would read "9.10" as 9.1.
    ends = [(f"L{layer}H{head}", layer) for layer, head in heads] + [("logits", np.inf)]
    rows = [
        (ends[s][0], ends[r][0], float(strengths[s, r]))
        for s, r in np.ndindex(*strengths.shape)
        if ends[s][1] < ends[r][1]
    ]
    table = pd.DataFrame(rows, columns=["sender", "receiver", "effect"])
    return table.sort_values("effect", key=abs, ascending=False, kind="stable", ignore_index=True)


def _in_words(size: int, pairs: int, share: float, low: float, high: float, random: float) -> str:
    doubt = f" (95% interval {low:z.0%} to {high:z.0%})" if np.isfinite(low) else ""
    kept = "1 head keeps" if size == 1 else f"{size} heads keep"
    return f"{pairs} pair{'s' * (pairs > 1)}: {kept} {share:z.0%}{doubt} and random ones {random:z.0%}"


@dataclass(frozen=True, eq=False, repr=False)
class Faithfulness(Result):
    """The share of a behaviour that some heads keep, with the other heads taken from the false prompts."""

    heads: Heads
    """The (layer, head) pairs that were kept."""
    share: float
    """(circuit - empty) / (whole - empty), of the mean margins. It passes 1 if the others oppose it."""
    low: float
    """The lower end of its 95% interval over the pairs."""
    high: float
    """The upper end."""
    random: float
    """The same share for as many random heads, drawn anew for each pair."""
    pairs: pd.DataFrame
    """Each pair's prompts, answers and unpatched margins."""
    provenance: dict[str, Any]
    """The model and the settings."""
    ablation: ClassVar[str] = ABLATION

    def __post_init__(self) -> None:
        object.__setattr__(self, "heads", [tuple(head) for head in self.heads])

    def describe(self) -> str:
        kept = _in_words(len(self.heads), len(self.pairs), self.share, self.low, self.high, self.random)
        return f"{kept}, with {ABLATION}"

    def to_frame(self) -> pd.DataFrame:
        return pd.DataFrame([{"size": len(self.heads)} | {name: getattr(self, name) for name in CURVE[:4]}])


@dataclass(frozen=True, eq=False, repr=False)
class Circuit(BuiltIn):
    """The heads that carry a behaviour. It is also the intervention that keeps only them.

    Its shares are measured with the other heads taken from each pair's false prompt. A new prompt has no such
    partner, so as an intervention it gives them `means`, and keeps `share_by_means`.
    """

    heads: Heads
    """The (layer, head) pairs, the most important first."""
    means: Float[Tensor, "pos layer head d_head"]
    """Each head's mean output on the false prompts, by position. The last row is a prompt's last token."""
    scores: Float[Tensor, "layer head"]
    """Every head's integrated gradient, as a share of the gap between the two sides' margins."""
    curve: pd.DataFrame
    """For each `size`, the `share` that the best heads keep on held-out pairs, and that of `random` ones."""
    paths: pd.DataFrame
    """The estimated `effect` of each path between its heads, or to the logits, as a share of the gap."""
    pairs: pd.DataFrame
    """Each pair's prompts, answers and unpatched margins, and whether it was `held_out`."""
    share_by_means: float
    """What it keeps on the held-out pairs as an intervention."""
    ablation: ClassVar[str] = ABLATION

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "heads", [tuple(head) for head in self.heads])

    @property
    def share(self) -> float:
        """Its faithfulness on the held-out pairs."""
        return float(self.curve.set_index("size")["share"][len(self.heads)])

    @property
    def parts(self) -> Sequence[Intervention]:
        shared = {"start": self.start, "prompt": self.prompt, "provenance": self.provenance}
        return ablating_all_but(self.heads, self.means, **shared)

    def hooks(self, mask: Mask = None) -> Hooks:
        return [hook for part in self.parts for hook in part.hooks(mask)]

    def figure(self, part: str = "both") -> plots.Figure:
        """Its heads by layer with the strongest paths, beside the share that is kept at each size.

        Args:
            part: "paths", "sizes" or "both".
        """
        check_choice("part", part, ["paths", "sizes", "both"])
        paths, sizes = plots.circuit_paths(self.paths), plots.share_against_size(self.curve, len(self.heads))
        if part == "both":
            return plots.panels([paths, sizes], letters=False)
        return paths if part == "paths" else sizes

    def describe(self) -> str:
        size, pairs = len(self.heads), int(self.pairs["held_out"].sum())
        kept = _in_words(size, pairs, *self.curve.set_index("size").loc[size, CURVE[:4]])
        return f"held out, {kept}, with {ABLATION}; {self.share_by_means:z.0%} with their means by position"

    def to_frame(self) -> pd.DataFrame:
        """Each of its heads, with its `score`."""
        rows = [(*head, float(self.scores[head])) for head in self.heads]
        return pd.DataFrame(rows, columns=["layer", "head", "score"])
