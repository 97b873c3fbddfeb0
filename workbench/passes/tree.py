"""Many token sequences as one tree, in which each distinct prefix appears once.

Nodes are numbered depth first. So node j lies on the path to node i exactly when j <= i < end[j], and any
run of nodes needs nothing from before it but the path to its first node.
"""

from collections.abc import Sequence

import numpy as np
import torch
from jaxtyping import Bool, Int
from numpy.typing import NDArray
from torch import Tensor

from workbench.model.rows import common_length


class TokenTree:
    """The tree of some `sequences`, each with a range of positions that it `reads`."""

    code: Int[Tensor, " node"]
    position: Int[Tensor, " node"]
    end: Int[Tensor, " node"]
    """One past the last node below each node."""
    read_node: Int[Tensor, " read"]
    """The node of each position in `reads`, in the order given."""

    def __init__(self, sequences: Sequence[NDArray[np.int32]], reads: Sequence[range]) -> None:
        order = sorted(range(len(sequences)), key=lambda row: sequences[row].tobytes())
        neighbours = [sequences[0][:0], *(sequences[row] for row in order[:-1])]
        shared = [
            common_length(before, sequences[row]) for before, row in zip(neighbours, order, strict=True)
        ]
        size = sum(map(len, sequences)) - sum(shared)
        code, position, end = np.empty((3, size), dtype=np.int64)
        read_nodes = {}
        path, count = np.empty(0, dtype=np.int64), 0
        for row, known in zip(order, shared, strict=True):
            sequence = sequences[row]
            new = np.arange(count, count + len(sequence) - known)
            code[new], position[new] = sequence[known:], np.arange(known, len(sequence))
            path, count = np.concatenate([path[:known], new]), count + len(new)
            end[path] = count
            read_nodes[row] = path[reads[row].start : reads[row].stop].copy()
        self.code, self.position, self.end = map(torch.from_numpy, (code, position, end))
        self.read_node = torch.from_numpy(np.concatenate([read_nodes[row] for row in range(len(sequences))]))

    def __len__(self) -> int:
        return len(self.code)

    def sees(
        self, queries: Int[Tensor, " query"], keys: Int[Tensor, " key"], window: int | None = None
    ) -> Bool[Tensor, "query key"]:
        """Whether each key is the query itself or lies on the path to it, within a `window` of tokens."""
        on_path = (keys <= queries[:, None]) & (queries[:, None] < self.end[keys])
        return on_path & (self.position[queries, None] - self.position[keys] < window) if window else on_path
