"""Read short questions with answers that can be checked by matching."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import pandas as pd

from workbench.data.columns import Wanted
from workbench.data.files import read_table
from workbench.data.sets import LabelledSet, Questions
from workbench.data.splits import digest
from workbench.data.table import Row, identity, one_spelling

LAYOUTS = {"answer": ("question", "answer"), "answers": ("question", "answers")}


@dataclass(frozen=True, eq=False, repr=False)
class QuizQuestions(LabelledSet):
    """Questions with their accepted answers, from `read_quiz`. `len` and slices count questions.

    Args:
        frame: one row per accepted answer: `id`, `question`, `answer`, `group` and perhaps `category`.
        name: what results and messages call the set.
    """

    def by_question(self) -> pd.DataFrame:
        """One row per question, with a list as its `answer`."""
        ways = dict.fromkeys(self.frame.columns.drop("id"), "first") | {"answer": list}
        return self.frame.groupby("id", sort=False, as_index=False).agg(ways)

    def describe(self) -> str:
        return f"{self.name}: {len(self):,} questions, {len(self.frame):,} accepted answers"


def read_quiz(
    source: Any = "quiz", *, columns: Mapping[str, str] | None = None, split: str | None = None
) -> QuizQuestions:
    """A table of `question` and `answer`. Several accepted answers are rows, a list, or "a|b" or "a; b".

    Args:
        source: "quiz" for the built-in questions, a path, a DataFrame, a `datasets.Dataset` or a list of
            records; or `Questions`. Where there is a `label`, only the true answers are accepted.
        columns: your names for our columns, such as `{"answer": "My column"}`.
        split: the built-in quiz's part: "test", the default, or "train" for whatever is fitted.
    """
    if isinstance(source, QuizQuestions):
        if not len(source):
            raise ValueError(f"This part of {source.name} has no questions; give at least one.")
        return source
    own = source.frame if isinstance(source, Questions) else source
    table = read_table(own, Wanted(LAYOUTS, columns or {}), "quiz questions", split=split)
    frame = pd.DataFrame({"question": [row.text("question") for row in table.rows]})
    frame["answer"] = [_accepted(row, table.layout) for row in table.rows]
    hashes = frame["question"].map(identity).str.casefold().map(digest)
    frame.insert(0, "id", (table.tags("id") + " " + hashes).str.strip())
    frame["group"] = one_spelling(table.tags("group").replace("", None).fillna(hashes))
    if table.has("category"):
        frame["category"] = one_spelling(table.tags("category"))
    frame["group"] = frame.groupby("id")["group"].transform("first")  # or a split could cut a question in two
    if table.has("label"):
        true = pd.Series(table.labels(None)) == 1
        if not (answered := true.groupby(frame["id"]).transform("any")).all():
            raise table.rows[answered.argmin()].error("the question has no answer labelled true; give it one")
        frame = frame[true]
    frame = frame.explode("answer").drop_duplicates(["id", "answer"], ignore_index=True)
    return QuizQuestions(frame, source.name if isinstance(source, Questions) else table.name)


def _accepted(row: Row, column: str) -> list[str]:
    answers: list[str] = []
    for text in filter(None, map(str.strip, row.texts(column))):
        pieces = [piece.strip() for piece in re.split(r"[|;]", text)]
        answers += pieces if all(pieces) else [text]  # "|x|" is one answer
    if not answers:
        raise row.error("the answer is empty or missing; fill it in or remove the row")
    return answers
