"""Read unlabelled text: passages and instructions for the KL, and primers."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from workbench.data import limits
from workbench.data.columns import LABELLED_LAYOUTS, OPTIONAL, TEXT_LAYOUTS, Wanted, normalise
from workbench.data.files import READERS, UNREAD_SUFFIXES, decode, grids_of, table_of
from workbench.data.names import BUILTIN, locate
from workbench.data.table import LABELS, Row, Table, check_unicode, is_blank, label_key

PRIMERS: dict[Any, str] = {"qa": "qa_primer.txt", "iti": "iti_primer.txt"}
NAME = re.compile(r"[^\W\d_][^\W_]*(?:[-_.:]+[^\W_]+){0,2}")  # of a column: up to three words, no sentence
WIKITEXT_HEADING = re.compile(r"^ = .* = $", re.MULTILINE)


def read_text(source: Any, *, split: str | None = None) -> list[str]:
    """Passages or instructions with no label. Blank ones are dropped.

    Args:
        source: the name of a set, a list of strings, a text file, or a table. Of a table, the column
            `instruction`, `text` or `statement` is read, or else its one column of text.
        split: the part of a named set, such as "validation".
    """
    found, name = locate(source, ("text",), split)
    if isinstance(found, Sequence | pd.Series | np.ndarray) and all(isinstance(item, str) for item in found):
        texts = list(found)
    elif isinstance(found, Path) and found.suffix.lower() not in (*READERS, *UNREAD_SUFFIXES):
        texts = _passages(decode(found))
    elif name == "wikitext" and isinstance(found, list):  # from the Hub, a line to a row
        texts = _passages("".join(row["text"] for row in found))
    else:
        texts = _from_table(found, name)
    if not (texts := [text for text in texts if text.strip()]):
        raise ValueError(f"The {name} given as text is empty; give at least one passage.")
    limits.check(name, len(texts), limits.MAX_ROWS, "rows")
    for number, text in enumerate(texts, 1):
        check_unicode(f"{name}, text {number}: it", text)
    return texts


def text_column(table: Any) -> list[Any]:
    """One prompt for each row of a table: its only column, or the one that `read_text` reads."""
    frame = table if isinstance(table, pd.DataFrame) else table.to_pandas()
    texts = frame.iloc[:, 0].tolist() if frame.shape[1] == 1 else read_text(frame)
    if len(texts) != len(frame):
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
    path = BUILTIN / PRIMERS[source] if source in PRIMERS else Path(source).expanduser()
    if not os.path.isfile(path):
        raise FileNotFoundError(f"No such primer: {str(source)[:200]!r}. Give a path, or qa, iti, none.")
    # Scoring puts its own blank line after the primer, so an editor's final newline must go.
    return Row(path.name, {}).as_text(decode(path).rstrip("\n"), "primer")


def _from_table(source: Any, name: str) -> list[str]:
    grids, wanted = list(grids_of(source, name)), Wanted(TEXT_LAYOUTS)
    headers = [grid.header for grid in grids]
    if not any(map(wanted.layout, headers)) and (names := _names(headers)):
        wanted = Wanted({"any": names})
    table = table_of(grids, name, wanted)
    column = _text_column(table, names) if table.layout == "any" else table.layout
    if column == "instruction":
        return [row.with_input(column) for row in table.rows if row.has("instruction")]
    # Whole documents may be longer than the limit on a labelled text.
    cells = [(row, row.cells[column]) for row in table.rows if row.has(column)]
    return [cell if isinstance(cell, str) else row.text(column) for row, cell in cells]


def _names(rows: Sequence[Sequence[object]]) -> tuple[str, ...]:
    """The row of names: one with a name that the readers know, or else the first line, however split."""
    cells = [tuple(normalise(cell) for cell in row if not is_blank(cell)) for row in rows]
    letters = [re.sub(r"[\W_]", "", "".join(row)) for row in cells]
    named = [(row, own) for row, own in zip(cells, letters, strict=True) if all(map(NAME.fullmatch, row))]
    known = [row for row, _ in named if Wanted(LABELLED_LAYOUTS).roles & set(row) - set(LABELS)]
    return max(known or [row for row, own in named if own == letters[0]], key=len, default=())


def _text_column(table: Table, names: tuple[str, ...]) -> str:
    def is_text(cell: object) -> bool:
        return isinstance(cell, str) and any(map(str.isalpha, cell)) and label_key(cell) not in LABELS

    free = [name for name in names if name not in (*OPTIONAL, "label", "split")]
    found = [name for name in free if any(is_text(row.cells.get(name)) for row in table.rows)]
    if len(found) != 1:
        shown = ", ".join(found or names)[:200]
        raise ValueError(
            f"{table.name} has {len(found)} columns of text ({shown}); call the right one `text`."
        )
    return found[0]


def _passages(text: str) -> list[str]:
    """Blank lines part passages. Where there is none, and in WikiText, each line is a passage."""
    text, headings = WIKITEXT_HEADING.subn("", text)
    blocks = re.split(r"\n\s*\n", text.strip())
    return [block.strip() for block in (text.split("\n") if headings or len(blocks) == 1 else blocks)]
