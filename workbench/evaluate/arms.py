"""The paired runner: several arms meet the same items, under one measure."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import pandas as pd

from workbench.evaluate.paired import Comparison, paired
from workbench.hooks import Intervention

BASE = "Base"

Measure = Callable[[list[Intervention | None], Any], Sequence[pd.DataFrame]]
"""From interventions and their shared context to a frame for each: a row for each item, in one order."""


class Arm(NamedTuple):
    """One way to run the model. With neither field, it is the base model."""

    intervention: Intervention | None = None
    context: Any = None
    """What else sets it apart, such as a rival's prompt. The measure gives it its meaning."""


def run_arms(arms: Mapping[str, Arm], measure: Measure) -> pd.DataFrame:
    """One long table: `arm`, and the measure's columns. Arms of equal context share a call, and so a pass."""
    frames: dict[str, pd.DataFrame] = {}
    for name, arm in arms.items():
        if name not in frames:
            alike = [other for other in arms if arms[other].context == arm.context]
            found = measure([arms[other].intervention for other in alike], arm.context)
            frames.update(zip(alike, found, strict=True))
    table = pd.concat([frames[name] for name in arms], keys=list(arms), names=["arm", None])
    return table.reset_index("arm").reset_index(drop=True)


def gain(table: pd.DataFrame, arm: str, metric: str, over: str = BASE) -> Comparison:
    """How much higher `metric` is in one arm than in another. Items of one `group` count as one unit."""
    before, after = (table[table["arm"] == name] for name in (over, arm))
    found = paired(before[metric], after[metric], metric, before.get("group"))
    return replace(found, low=0.0, high=0.0) if arm == over else found
