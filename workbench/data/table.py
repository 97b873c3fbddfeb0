"""Rows that know where they came from, so that every error can name the file, the row and the cause."""

import datetime
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from workbench.data import limits
from workbench.data.columns import Wanted

SURROGATE = re.compile("[\ud800-\udfff]")
LABELS = {"1": 1, "true": 1, "yes": 1, "0": 0, "false": 0, "no": 0}

NumberedRows = Iterable[tuple[int, Sequence[Any]]]


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or (pd.api.types.is_scalar(value) and bool(pd.isna(value)))


def identity(text: str) -> str:
    """What makes two texts the same one: not the spaces around them, nor how their accents are stored."""
    return unicodedata.normalize("NFC", text).strip()


def label_key(value: Any) -> str:
    """One spelling per label: "TRUE " is "true", and 1.0, "1,0" and "1e+00" are "1"."""
    key = identity(str(value)).casefold()
    return re.sub(r"^([-+]?\d+)(?:[.,]0+)?(?:e\+?0+)?$", r"\1", key)


def one_spelling(names: pd.Series) -> pd.Series:
    """Groups or categories, with those that differ only in case spelled alike."""
    return names.groupby(names.str.casefold()).transform("min")


def unique_ids(ids: Iterable[str]) -> list[str]:
    """Repeats get "#2", "#3" and so on."""
    unique = pd.Series(list(ids))
    while not unique.is_unique:
        copy = unique.groupby(unique).cumcount() + 1
        unique = unique.where(copy == 1, unique + "#" + copy.astype(str))
    return unique.tolist()


@dataclass(frozen=True)
class Row:
    """One record, keyed by our column names."""

    where: str
    cells: Mapping[str, Any]

    def error(self, cause: str) -> ValueError:
        return ValueError(f"{self.where}: {cause}.")

    def has(self, column: str) -> bool:
        return not is_blank(self.cells.get(column))

    def text(self, column: str) -> str:
        """A cell that must be filled, verbatim."""
        if not self.has(column):
            raise self.error(f"the {column} is empty or missing; fill it in or remove the row")
        return self.as_text(self.cells[column], column)

    def joined(self, column: str, *optional: str) -> str:
        """A cell that must be filled, and those of the others that are, with blank lines between."""
        return "\n\n".join(map(self.text, [column, *filter(self.has, optional)]))

    def tag(self, column: str) -> str:
        """An id, group or category; empty where there is none."""
        value = self.cells.get(column)
        if isinstance(value, float) and value.is_integer():  # pandas makes floats of ints with gaps
            value = int(value)
        return "" if is_blank(value) else identity(self.checked(str(value), column))

    def texts(self, column: str) -> list[str]:
        """A cell that holds a list of texts, or a single one."""
        value = self.cells.get(column)
        if isinstance(value, str) and re.fullmatch(r"""\[['"].*['"]\]""", value, re.DOTALL):
            raise self.error(f"the {column} is a list written out as text; use JSON, or one row per answer")
        items = value if isinstance(value, list | tuple | np.ndarray) else [value]
        return [self.as_text(item, column) for item in items]

    def as_text(self, value: Any, column: str) -> str:
        if is_blank(value):
            return ""
        if isinstance(value, datetime.date | datetime.time | datetime.timedelta):
            raise self.error(f"the {column} is stored as a date or time ({value}); format the column as text")
        if not isinstance(value, str | int | float | np.number | np.bool_):
            raise self.error(f"the {column} must be text, not a {type(value).__name__}")
        text = str(value)
        limits.check(f"{self.where}: the {column}", len(text), limits.MAX_CHARACTERS, "characters")
        if "\0" in text:
            raise self.error(f"the {column} holds a NUL; retype it")
        return self.checked(text, column)

    def checked(self, text: str, column: str) -> str:
        if SURROGATE.search(text):
            raise self.error(f"the {column} holds half of a Unicode character (a lone surrogate); retype it")
        return text


@dataclass(frozen=True)
class Table:
    name: str
    layout: str
    rows: list[Row]

    def __post_init__(self) -> None:
        if not self.rows:
            raise ValueError(f"{self.name} has a header but no rows; add some.")

    def has(self, column: str) -> bool:
        return any(row.has(column) for row in self.rows)

    def tags(self, column: str) -> pd.Series:
        return pd.Series([row.tag(column) for row in self.rows])

    def labels(self, positive: object = None) -> list[int]:
        """The label column as 1 and 0. `positive` says which of any two values is 1."""
        keys = [label_key(row.text("label")) for row in self.rows]
        seen = list(dict.fromkeys(keys))
        shown = ", ".join(repr(key[:40]) for key in seen[:6])
        if positive is None:
            meaning = LABELS
        elif label_key(positive) in LABELS and set(seen) <= set(LABELS):
            meaning = {key: int(value == LABELS[label_key(positive)]) for key, value in LABELS.items()}
        elif label_key(positive) in seen:
            negative = [key for key in seen if key != label_key(positive)][:1]
            meaning = {label_key(positive): 1} | dict.fromkeys(negative, 0)
        else:
            raise ValueError(f"{self.name} has no label {positive!r}; set positive= to one of {shown}.")
        fix = f"say which of {shown} is the true one with positive="
        if len(seen) > 2:
            fix = f"labels take two values, such as 1 and 0, and this table has {shown}"
        for row, key in zip(self.rows, keys, strict=True):
            if key not in meaning:
                raise row.error(f"the label {key[:40]!r} is not 1/0, true/false or yes/no; {fix}")
        return [meaning[key] for key in keys]


def from_grid(name: str, header: Sequence[Any], body: NumberedRows, wanted: Wanted, unit: str) -> Table:
    """The rows under a header. Empty rows and repeats of the header are skipped; ragged ones are refused."""
    limits.check(name, len(header), limits.MAX_COLUMNS, "columns")
    layout = wanted.layout(header)
    if layout is None:
        raise wanted.not_found(name, [header])
    positions = wanted.positions(header)
    for column, places in positions.items():
        if len(places) > 1 and column in wanted.roles:
            raise ValueError(f"{name} has {len(places)} columns named {column!r}; rename or remove one.")
    width = 1 + max(place for place, cell in enumerate(header) if not is_blank(cell))
    needed = 1 + max(places[0] for column, places in positions.items() if column in wanted.roles)
    titles = [str(cell).strip() for cell in header]
    rows: list[Row] = []
    for number, cells in body:
        repeats_header = all(
            isinstance(cell, str) and cell.strip("\ufeff ") == title
            for cell, title in zip(cells, titles, strict=False)
        )
        if all(map(is_blank, cells)) or (repeats_header and len(cells) >= width):
            continue
        where = f"{name}, {unit} {number}"
        if len(cells) < needed or not all(map(is_blank, cells[width:])):
            raise ValueError(
                f"{where}: {len(cells)} cell(s) under a header of {width}; complete or remove the row, and "
                "put quotes around any text that holds the separator."
            )
        rows.append(Row(where, {key: cells[at[0]] for key, at in positions.items() if at[0] < len(cells)}))
        limits.check(name, len(rows), limits.MAX_ROWS, "rows")
    return Table(name, layout, rows)


def from_frame(name: str, frame: pd.DataFrame, wanted: Wanted) -> Table:
    """A DataFrame's rows, counted from 0 as `iloc` does. A named index is a column too."""
    limits.check(name, len(frame), limits.MAX_ROWS, "rows")
    named = [level for level in frame.index.names if level is not None and level not in frame.columns]
    frame = frame.reset_index(named) if named else frame
    return from_grid(name, list(frame.columns), enumerate(frame.astype(object).to_numpy()), wanted, "row")


def from_records(name: str, records: Iterable[tuple[int, Any]], wanted: Wanted, unit: str) -> Table:
    """Numbered JSON objects, which need not all have the same keys."""
    numbered = list(records)
    for number, record in numbered:
        if not isinstance(record, Mapping):
            raise ValueError(f"{name}, {unit} {number}: expected an object with named fields, in braces.")
    header = list(dict.fromkeys(key for _, record in numbered for key in record))
    body = ((number, [record.get(key) for key in header]) for number, record in numbered)
    return from_grid(name, header, body, wanted, unit)
