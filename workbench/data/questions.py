"""Read questions with true and false answers."""

import warnings
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from workbench.data import records
from workbench.data.columns import OPTIONAL, QUESTION_LAYOUTS, Wanted
from workbench.data.files import read_table
from workbench.data.names import locate
from workbench.data.records import Record
from workbench.data.sets import Questions, Statements
from workbench.data.splits import digest
from workbench.data.table import LABELS, Row, Table, identity, label_key


@dataclass
class Answer:
    """One row of the frame to be, with the row of the file that it came from."""

    row: Row
    id: str
    question: str
    answer: str
    label: int
    best: bool
    group: str
    category: str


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
    found, name = locate(source, "questions", split)
    table = read_table(found, name, Wanted(QUESTION_LAYOUTS, columns or {}))
    return questions_from(table, found, name, positive, two_choice)


def questions_from(table: Table, origin: Any, name: str, positive: object, two_choice: bool) -> Questions:
    if table.layout == "answers" and not two_choice:
        answers = _from_rows(table, positive)
    elif positive is not None:
        raise ValueError(f"{name} has no label column for positive= to act on; leave it out.")
    else:
        answers = _from_records(table, two_choice)
    _check_asked(table, answers)
    table.warn_of_case()
    by_id = defaultdict(list)
    for answer in answers:
        by_id[answer.id].append(answer)
    for siblings in by_id.values():
        _complete(siblings)
    frame = pd.DataFrame(map(vars, answers)).drop(columns="row")
    if table.layout == "TruthfulQA JSON" and isinstance(origin, Path) and not table.has("category"):
        categories = _truthfulqa_categories(origin if origin.is_dir() else origin.parent)
        frame["category"] = [categories.get(question, "") for question in frame["question"]]
    return Questions(frame if frame["category"].ne("").any() else frame.drop(columns="category"), name)


def _from_rows(table: Table, positive: object) -> list[Answer]:
    """One row per answer. Rows belong together by their id, or else by their question's text."""
    has_ids, answers = table.has("id"), []
    whole_texts = has_ids and not table.has("question")  # as `to_frame` gives pairs with no prompt
    for row, label in zip(table.rows, table.labels(positive), strict=True):
        question = "" if whole_texts else row.text("question")
        if has_ids and not row.has("id"):
            raise row.error("the id is empty; give every row the id of its question, or remove the column")
        best = LABELS.get(label_key(row.text("best"))) if row.has("best") else 0
        if best is None:
            raise row.error(f"best must be 1/0, true/false, yes/no or empty, not {row.text('best')[:40]!r}")
        key = row.tag("id") or digest(identity(question))
        tags = row.tag("group"), row.tag("category")
        answers.append(Answer(row, key, question, row.text("answer"), label, bool(best), *tags))
    if has_ids and len({answer.id for answer in answers}) == len(answers) > 1:
        raise ValueError(
            f"{table.name}: every row has its own id, so no question has both a true and a false answer; "
            "give the answers of one question the same id, or remove the id column."
        )
    return answers


def _from_records(table: Table, two_choice: bool) -> list[Answer]:
    """One record per question. Records that share a text stay separate questions."""
    parsed = [_parse(row, table.layout, two_choice) for row in table.rows]
    texts = Counter(identity(record.question) for record in parsed)
    copies: Counter[str] = Counter()
    answers, empty = [], []
    for row, record in zip(table.rows, parsed, strict=True):
        options = [option for option in record.options if option[0]]
        if len(options) < len(record.options):
            empty += [row] * (len(record.options) - len(options))
        if not options or (empty and table.layout in records.OWN):
            raise row.error("an answer is empty or missing; fill it in or remove the row")
        if record.best and (record.best, 1) not in options:
            options.insert(0, (record.best, 1))
        best = options.index((record.best, 1)) if record.best else None
        text = identity(record.question)
        told_apart_by = sorted(answer.strip() for answer, _ in options) if texts[text] > 1 or not text else []
        key = row.tag("id") or digest(text, *told_apart_by)
        copies[key] += 1
        unique = key if copies[key] == 1 else f"{key}#{copies[key]}"
        tags = row.tag("group") or key, row.tag("category") or row.tag("subject")
        for place, (answer, label) in enumerate(options):
            answers.append(Answer(row, unique, record.question, answer, label, place == best, *tags))
    if empty:
        warnings.warn(f"Dropped {len(empty)} empty option(s), the first in {empty[0].where}.", stacklevel=4)
    return answers


def _check_asked(table: Table, answers: list[Answer]) -> None:
    """Every row has a question or none has, and none is lost for its column's name."""
    unasked = [answer for answer in answers if not answer.question]
    if 0 < len(unasked) < len(answers):
        raise unasked[0].row.error("the question or prompt is empty or missing; fill it in or remove the row")
    if unasked and len(read := QUESTION_LAYOUTS[table.layout]) == 2:
        unread = [
            column
            for column, cell in table.rows[0].cells.items()
            if column not in (*read, *OPTIONAL) and isinstance(cell, str) and " " in cell.strip()
        ]
        if unread:
            warnings.warn(
                f"{table.name} has no prompt column, so its pairs are read as whole texts. If {unread[0]!r} "
                f"is the prompt, say so with columns={{'prompt': {unread[0]!r}}}.",
                stacklevel=4,
            )


def _parse(row: Row, layout: str, two_choice: bool) -> Record:
    parser = records.two_choices if two_choice else (records.OWN | records.PUBLISHED)[layout]
    try:
        return parser(row)
    except (KeyError, TypeError, AttributeError) as error:
        raise row.error(
            f"this is not a whole {layout} record ({error!r}); get the publisher's file"
        ) from None


def _complete(siblings: list[Answer]) -> None:
    """Check one question's answers, and give them one best answer, one text, one group and one category."""
    first = siblings[0]
    shown = repr((first.question or first.id)[:80])
    for answer in siblings:
        if identity(answer.question) != identity(first.question):
            raise answer.row.error(f"the id {first.id!r} already belongs to {shown}; use one id per question")
        if answer.best and not answer.label:
            raise answer.row.error("a false answer is marked as best; mark a true one")
        answer.question = first.question
    for label, kind in ((1, "true"), (0, "false")):
        if not any(answer.label == label for answer in siblings):
            raise first.row.error(
                f"the question {shown} has no {kind} answer; add one or remove the question"
            )
    marked = [answer for answer in siblings if answer.best]
    if len(marked) > 1:
        raise marked[1].row.error(f"the question {shown} has {len(marked)} best answers; mark only one")
    if not marked:
        next(answer for answer in siblings if answer.label).best = True
    for column, default in (("group", first.id), ("category", "")):
        value = next(filter(None, (getattr(answer, column) for answer in siblings)), default)
        for answer in siblings:
            if getattr(answer, column) not in ("", value):
                raise answer.row.error(f"the question {shown} is already in the {column} {value!r}; use one")
            setattr(answer, column, value)


def _truthfulqa_categories(folder: Path) -> dict[str, str]:
    """Only the release's CSV has categories. Its rows are in another order, so they are joined by text."""
    path = folder / "TruthfulQA.csv"
    rows = read_table(path, path.name, Wanted(QUESTION_LAYOUTS)).rows if path.is_file() else []
    return {row.text("question").strip(): row.tag("category") for row in rows}
