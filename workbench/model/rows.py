"""A tokenised text, as it goes into a pass."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, slots=True)
class Row:
    """One tokenised text."""

    ids: NDArray[np.int32]
    """The whole text's token ids."""
    last_prompt: int
    """The position c of the last prompt token, from which an intervention's start is counted."""
    read: range
    """The positions whose activations are wanted. Later tokens are never computed."""
    asked: str | None = None
    """What a gate is shown: the user's own text or last message, with no primer or template."""


def common_length(first: NDArray[Any], second: NDArray[Any]) -> int:
    """The length of the opening that two sequences share."""
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length
