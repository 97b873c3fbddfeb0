"""A tokenised text, as it goes into a pass."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, slots=True)
class Row:
    ids: NDArray[np.int32]
    last_prompt: int  # the position c of the last prompt token, from which an intervention's start is counted
    read: range  # the positions whose activations are wanted; later tokens are never computed
    asked: str | None = None  # what a gate is shown: the user's own text, with no primer or template


def common_length(first: NDArray[Any], second: NDArray[Any]) -> int:
    """The length of the opening that two sequences share."""
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length
