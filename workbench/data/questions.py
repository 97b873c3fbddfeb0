"""Read questions with true and false answers."""

import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from workbench.data.columns import OPTIONAL, QUESTION_LAYOUTS, Wanted
from workbench.data.files import read_table
from workbench.data.records import parse
from workbench.data.sets import Questions, Statements
from workbench.data.splits import digest
from workbench.data.table import LABELS, Table, identity, label_key, one_spelling, unique_ids

COLUMNS = ["where", "id", "question", "answer", "label", "best", "group", "category"]


def read_questions(
    source: Any,
    *,
    columns: Mapping[str, str] | None = None,
    positive: object = None,
    split: str | None = None,
    two_choice: bool = False,
) -> Questions:
    """Questions with true and false answers, or contrast pairs. docs/data.md lists the layouts.

    Args:
        source: the name of a set, the path of a file or folder, a DataFrame, a `datasets.Dataset` or a list
            of records.
        columns: your names for our columns, such as `{"question": "My column"}`.
        positive: the label that means true, where labels are not 1/0, true/false or yes/no.
        split: the part of a named benchmark, such as "train".
        two_choice: keep only the best true and the best false answer of TruthfulQA's 2025 release.
    """
    if isinstance(source, Questions):
        return source
    if isinstance(source, Statements):
        raise ValueError(f"{source.name} holds statements, and questions with answers are needed here.")
    table = read_table(source, Wanted(QUESTION_LAYOUTS, columns or {}), "questions", split=split)
    return questions_from(table, positive, two_choice)


def questions_from(table: Table, positive: object, two_choice: bool = False) -> Questions:
    if table.layout == "answers" and not two_choice:
        answers = _from_rows(table, positive)
    elif positive is not None:
        raise ValueError(f"{table.name} has no label column for positive= to act on; leave it out.")
    else:
        answers = _from_records(table, two_choice)
    frame = _completed(pd.DataFrame(list(answers), columns=COLUMNS)).drop(columns="where")
    if "pairs" in table.layout and not frame["question"].iloc[0]:
        _warn_of_unread_prompt(table)
    if table.layout == "TruthfulQA JSON" and isinstance(table.origin, Path) and not table.has("category"):
        # Only the release's CSV has categories. Its rows are in another order, so they are joined by text.
        path = (table.origin if table.origin.is_dir() else table.origin.parent) / "TruthfulQA.csv"
        rows = read_table(path, Wanted(QUESTION_LAYOUTS)).rows if path.is_file() else []
        categories = {row.text("question").strip(): row.tag("category") for row in rows}
        frame["category"] = [categories.get(question, "") for question in frame["question"]]
    return Questions(frame if frame["category"].ne("").any() else frame.drop(columns="category"), table.name)


def _from_rows(table: Table, positive: object) -> Iterator[tuple]:
    """One row per answer. Rows belong together by their id, or else by their question's text."""
    has_ids = table.has("id")
    whole_texts = has_ids and not table.has("question")  # as `to_frame` gives pairs with no prompt
    if has_ids and len(table.rows) > 1 and table.tags("id").is_unique:
        raise ValueError(f"{table.name}: every row has its own id; give a question's answers the same one.")
    for row, label in zip(table.rows, table.labels(positive), strict=True):
        question = "" if whole_texts else row.text("question")
        if has_ids and not row.has("id"):
            raise row.error("the id is empty; give every row the id of its question, or remove the column")
        if (best := LABELS.get(label_key(row.tag("best") or 0))) is None:
            raise row.error(f"best must be 1/0, true/false, yes/no or empty, not {row.tag('best')[:40]!r}")
        key, tags = row.tag("id") or digest(identity(question)), (row.tag("group"), row.tag("category"))
        yield row.where, key, question, row.text("answer"), label, bool(best), *tags


def _from_records(table: Table, two_choice: bool) -> Iterator[tuple]:
    """One record per question. Records that share a text stay separate questions."""
    records = [parse(row, table.layout, two_choice) for row in table.rows]
    texts, keys, empty = Counter(identity(record.question) for record in records), [], []
    for row, (question, options, _) in zip(table.rows, records, strict=True):
        text, answers = identity(question), sorted(answer.strip() for answer, _ in options if answer)
        keys.append(row.tag("id") or (digest(text) if text and texts[text] == 1 else digest(text, *answers)))
    for row, record, key, unique in zip(table.rows, records, keys, unique_ids(keys), strict=True):
        best = record.options.index((record.best, 1)) if record.best else None
        tags = row.tag("group") or key, row.tag("category") or row.tag("subject")
        for place, (answer, label) in enumerate(record.options):
            if answer:
                yield row.where, unique, record.question, answer, label, place == best, *tags
            else:
                empty.append(row.where)
    if empty:
        warnings.warn(f"Dropped {len(empty)} empty option(s), the first in {empty[0]}.", stacklevel=4)


def _completed(frame: pd.DataFrame) -> pd.DataFrame:
    """Check each question's answers, and give them one best answer, one text, one group and one category."""

    def refuse(wrong: pd.Series, cause: str, **values: pd.Series) -> None:
        if wrong.any():
            row = frame.assign(**values)[wrong].iloc[0]
            shown = repr((row["question"] or row["id"])[:80])
            raise ValueError(f"{row['where']}: {cause.format(shown=shown, **row)}.")

    by_id, true, asked = frame.groupby("id"), frame["label"] == 1, frame["question"] != ""
    refuse(~asked & asked.any(), "the question or prompt is empty or missing; fill it in or remove the row")
    first = by_id["question"].transform("first")
    other_text = first.map(identity) != frame["question"].map(identity)
    refuse(other_text, "the id {id!r} already belongs to {shown}; use one id per question", question=first)
    refuse(frame["best"] & ~true, "a false answer is marked as best; mark a true one")
    share = by_id["label"].transform("mean")
    lacking = share.map({0: "true", 1: "false"})
    cause = "the question {shown} has no {lacking} answer; add one or remove the question"
    refuse(lacking.notna(), cause, lacking=lacking)
    marked, extra = by_id["best"].transform("sum"), by_id["best"].cumsum() > 1
    refuse(extra, "the question {shown} has {marked} best answers; mark only one", marked=marked)
    best = frame["best"] | (marked == 0) & true & (by_id["label"].cumsum() == 1)
    for column, default in (("group", frame["id"]), ("category", "")):
        given = one_spelling(frame[column]).replace("", None)
        value = given.groupby(frame["id"]).transform("first").fillna(default)
        cause = f"the question {{shown}} is already in the {column} {{value!r}}; use one"
        refuse(given.notna() & (given != value), cause, value=value)
        frame = frame.assign(**{column: value.astype(str)})
    return frame.assign(question=first, best=best)


def _warn_of_unread_prompt(table: Table) -> None:
    read = (*QUESTION_LAYOUTS[table.layout], *OPTIONAL)
    for column, cell in table.rows[0].cells.items():
        if column not in read and isinstance(cell, str) and " " in cell.strip():
            fix = f"If {column!r} is the prompt, say so with columns={{'prompt': {column!r}}}."
            return warnings.warn(f"The pairs of {table.name} are read as whole texts. {fix}", stacklevel=4)
