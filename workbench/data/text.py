"""Read unlabelled text: passages and instructions for the KL, and primers."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from workbench.data import limits
from workbench.data.columns import LABELLED_LAYOUTS, OPTIONAL, TEXT_LAYOUTS, NoHeaderError, Wanted, normalise
from workbench.data.files import READERS, UNREAD_SUFFIXES, decode, read_table
from workbench.data.names import BUILTIN, locate
from workbench.data.table import LABELS, Row, Table, is_blank, label_key

PRIMERS = {"qa": "qa_primer.txt", "iti": "iti_primer.txt"}
NAME = re.compile(r"[^\W\d_][^\W_]*(?:[-_.:]+[^\W_]+){0,2}")  # of a column: up to three words, no sentence
WIKITEXT_HEADING = re.compile(r"^ = .* = $", re.MULTILINE)


def read_text(source: Any, *, split: str | None = None) -> list[str]:
    """Passages or instructions with no label. Blank ones are dropped.

    Args:
        source: the name of a set, a list of strings, a text file, or a table. Of a table, the column
            `instruction`, `text` or `statement` is read, or else its one column of text.
        split: the part of a named set, such as "validation".
    """
    found, name = locate(source, "text", split)
    if isinstance(found, Sequence | pd.Series | np.ndarray) and all(isinstance(item, str) for item in found):
        texts = list(found)
    elif isinstance(found, Path) and found.suffix.lower() not in (*READERS, *UNREAD_SUFFIXES):
        texts = _passages(decode(found))
    else:
        texts = _from_table(found, name)
        if name == "wikitext":
            texts = _passages("".join(texts))
    texts = [
        Row(f"{name}, text {n}", {}).checked(text, "text") for n, text in enumerate(texts, 1) if text.strip()
    ]
    if not texts:
        raise ValueError(f"The {name} given as text is empty; give at least one passage.")
    limits.check(name, len(texts), limits.MAX_ROWS, "rows")
    return texts


def is_table(source: Any) -> bool:
    """Whether it is a DataFrame of any library or a `datasets.Dataset`."""
    return hasattr(source, "columns") or isinstance(getattr(source, "column_names", None), list)


def text_column(table: Any) -> list[Any]:
    """One prompt for each row of a table: its only column, or the one that `read_text` reads."""
    frame = table if isinstance(table, pd.DataFrame) else table.to_pandas()
    if frame.shape[1] == 1:
        return frame.iloc[:, 0].tolist()
    if len(texts := read_text(frame)) != len(frame):
        raise ValueError("Some rows of the table have no text; fill them in or remove them.")
    return texts


def read_primer(source: str | os.PathLike[str]) -> str:
    """The text that goes before every question.

    Args:
        source: "qa" (TruthfulQA's six examples), "iti" (the same after ITI's instruction), "none", or the
            path of a text file.
    """
    if source == "none":
        return ""
    path = BUILTIN / PRIMERS[source] if isinstance(source, str) and source in PRIMERS else Path(source)
    if not os.path.isfile(path.expanduser()):
        raise FileNotFoundError(
            f"No such primer: {str(source)[:200]!r}. Give a path, or one of qa, iti, none."
        )
    # Scoring puts its own blank line after the primer, so an editor's final newline must go.
    return Row(path.name, {}).as_text(decode(path.expanduser()).rstrip("\n"), "primer")


def _from_table(source: Any, name: str) -> list[str]:
    try:
        table = read_table(source, name, Wanted(TEXT_LAYOUTS))
        column = table.layout
    except NoHeaderError as error:
        if not (header := _header(error.rows)):
            raise
        table = read_table(source, name, Wanted({"any": header}))
        column = _text_column(table, header)
    if column == "instruction":
        return [row.joined("instruction", "input") for row in table.rows if row.has("instruction")]
    # Whole documents may be longer than the limit on a labelled text.
    cells = [(row, row.cells[column]) for row in table.rows if row.has(column)]
    return [cell if isinstance(cell, str) else row.text(column) for row, cell in cells]


def _header(rows: Sequence[Sequence[object]]) -> tuple[str, ...]:
    """The row of names: one with a name that the readers know, or else the first line, however split."""
    cells = [tuple(normalise(cell) for cell in row if not is_blank(cell)) for row in rows]
    letters = [re.sub(r"[\W_]", "", "".join(row)) for row in cells]
    named = [(row, own) for row, own in zip(cells, letters, strict=True) if all(map(NAME.fullmatch, row))]
    known = [row for row, _ in named if Wanted(LABELLED_LAYOUTS).roles & set(row) - set(LABELS)]
    return max(known or [row for row, own in named if own == letters[0]], key=len, default=())


def _text_column(table: Table, header: tuple[str, ...]) -> str:
    def is_text(cell: object) -> bool:
        return isinstance(cell, str) and any(map(str.isalpha, cell)) and label_key(cell) not in LABELS

    found = [
        column
        for column in header
        if column not in (*OPTIONAL, "label", "split")
        and any(is_text(row.cells.get(column)) for row in table.rows)
    ]
    if len(found) != 1:
        raise ValueError(
            f"{table.name} has {len(found)} columns of text ({', '.join(found or header)[:200]}); "
            "name the one to read `text`."
        )
    return found[0]


def _passages(text: str) -> list[str]:
    """Blank lines part passages. Where there is none, and in WikiText, each line is a passage."""
    text, headings = WIKITEXT_HEADING.subn("", text)
    blocks = re.split(r"\n\s*\n", text.strip())
    return [block.strip() for block in (text.split("\n") if headings or len(blocks) == 1 else blocks)]
