"""Score the same answers again and again, in batches that fit a backward pass."""

import math
from collections.abc import Sequence
from itertools import compress

import numpy as np
from jaxtyping import Float
from torch import Tensor

from workbench.hooks import STARTS, Intervention
from workbench.model.classes import Model
from workbench.model.rows import Row, common_length
from workbench.passes.run import logprobs
from workbench.passes.tree_pass import Prefix

TOKENS_AT_ONCE = 320  # in a backward pass, which holds every layer's activations

Groups = Sequence[list[int]]  # for each of some questions, the row numbers of its answers


class AnswerScorer:
    """Scores any of `rows`, as often as asked. The prefix that they all share is computed once."""

    def __init__(self, model: Model, rows: Sequence[Row]) -> None:
        self.model, self.rows = model, rows
        self.shared = max(0, min(min(common_length(rows[0].ids, row.ids), row.last_prompt) for row in rows))
        self.prefix = Prefix(rows[0].ids[: self.shared]) if self.shared else None

    def __call__(self, groups: Groups, intervention: Intervention) -> Sequence[Float[Tensor, " answer"]]:
        """Each group's log-probabilities. Differentiable."""
        rows = [self.rows[number] for group in groups for number in group]
        return logprobs(self.model, rows, [intervention], prefix=self.prefix)[0].split([*map(len, groups)])

    def batches(self, groups: Groups, start: str) -> list[Groups]:
        """The groups in even parts that each fit a backward pass, if they are steered from `start` on."""
        tokens = np.ones(len(groups), dtype=int)
        for place, group in enumerate(groups):
            rows = [self.rows[number] for number in group]
            first = int(max(rows[0].last_prompt + STARTS[start][0], self.shared))
            paths = {row.ids[first : at + 1].tobytes() for row in rows for at in range(first, row.read.stop)}
            tokens[place] = max(len(paths), 1)  # answers that open alike share their tokens
        parts = (tokens.cumsum() - tokens / 2) * math.ceil(tokens.sum() / TOKENS_AT_ONCE) // tokens.sum()
        return [list(compress(groups, parts == part)) for part in np.unique(parts)]
