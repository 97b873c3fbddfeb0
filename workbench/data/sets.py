"""The two shapes of labelled data. The readers build them; everything else slices and splits them."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass, replace
from numbers import Real
from typing import Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from workbench.data.splits import fold_groups, group_ranks, split_groups
from workbench.result import Result


@dataclass(frozen=True, eq=False, repr=False)
class LabelledSet(Result):
    """Rows with an `id`, a `label` and a `group`. Lengths and slices count ids; splits keep groups whole."""

    frame: pd.DataFrame
    name: str

    @property
    def ids(self) -> list[str]:
        """Each id once, in file order."""
        return self.frame["id"].unique().tolist()

    @property
    def fingerprint(self) -> str:
        """A hash of every cell, in order. The name plays no part."""
        cells = {column: self.frame[column].tolist() for column in sorted(self.frame.columns)}
        return hashlib.sha256(json.dumps(cells).encode()).hexdigest()

    def __len__(self) -> int:
        return self.frame["id"].nunique()

    def __getitem__(self, index: int | slice) -> Self:
        return self.select(self.ids[index] if isinstance(index, slice) else [self.ids[index]])

    def to_frame(self) -> pd.DataFrame:
        """A copy of the rows."""
        return self.frame.copy()

    def select(self, ids: Iterable[str]) -> Self:
        """Those of `ids` that this set holds, in file order.

        Args:
            ids: of questions or statements, as `.ids` gives them.
        """
        return self._rows(self.frame["id"].isin([ids] if isinstance(ids, str) else list(map(str, ids))))

    def split(self, fraction: float = 0.5, seed: int = 0) -> tuple[Self, Self]:
        """That fraction of the groups, and the rest.

        Args:
            fraction: the first part's share of the groups, between 0 and 1. It is rounded down.
            seed: chooses the shuffle of the groups.
        """
        first = split_groups(self.frame["group"], fraction, seed)
        return self._rows(first), self._rows(~first)

    def folds(self, count: int = 2, seed: int = 0) -> list[tuple[Self, Self]]:
        """(development, test) pairs in which every group is tested exactly once.

        Args:
            count: how many folds, 2 or more.
            seed: chooses the shuffle of the groups.
        """
        tested_in = fold_groups(self.frame["group"], count, seed)
        return [(self._rows(tested_in != fold), self._rows(tested_in == fold)) for fold in range(count)]

    def sample(self, n: int, seed: int = 0) -> Self:
        """Random whole groups, until they hold `n` items or the set is used up.

        Args:
            n: how many questions or statements.
            seed: chooses the shuffle of the groups.
        """
        if not isinstance(n, Real) or not n >= 1:
            raise ValueError(f"A sample needs a size of at least 1, not {n!r}.")
        ranks = group_ranks(self.frame["group"], seed, purpose="sample")
        items_so_far = self.frame["id"].groupby(ranks).nunique().cumsum()
        return self._rows(ranks <= np.searchsorted(items_so_far, n))

    def _rows(self, mask: ArrayLike) -> Self:
        return replace(self, frame=self.frame[mask].reset_index(drop=True))


@dataclass(frozen=True, eq=False, repr=False)
class Questions(LabelledSet):
    """Questions with true and false answers, from `read_questions`. `len` and slices count questions.

    Args:
        frame: one row per answer: `id`, `question`, `answer`, `label` (1 is true), `best`, `group` and
            perhaps `category`. In pairs of whole texts, the question is "".
        name: what results and messages call the set.
    """

    def describe(self) -> str:
        true = self.frame["label"].sum()
        return f"{self.name}: {len(self):,} questions, {len(self.frame):,} answers, {true:,} of them true"


def single_answers(asked: Iterable[str], answers: Iterable[str]) -> Questions:
    """One answer to each question, with nothing to choose among: for its tokens or its log-probability."""
    frame = pd.DataFrame({"question": list(asked), "answer": list(answers)})
    return Questions(frame.assign(id="", group="", label=1), "examples")


@dataclass(frozen=True, eq=False, repr=False)
class Statements(LabelledSet):
    """Labelled texts, as `read_statements` gives them.

    Args:
        frame: one row per statement: `id`, `statement`, `label` (1 is true), `group` and perhaps `category`.
        name: what results and messages call the set.
    """

    def describe(self) -> str:
        return f"{self.name}: {len(self):,} statements, {self.frame['label'].sum():,} of them true"
