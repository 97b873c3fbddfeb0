"""Rows that know where they came from, so that every error can name the file, the row and the cause."""

import datetime
import json
import re
import unicodedata
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from workbench.data import limits

LABELS = {"1": 1, "true": 1, "yes": 1, "0": 0, "false": 0, "no": 0}
LIST = list | tuple | np.ndarray
ROLES = ("system", "user", "assistant", "developer", "tool")
SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "model": "assistant"}
MESSAGES_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*['"](role|content|from|value)['"]\s*:""")
SURROGATE = re.compile("[\ud800-\udfff]")


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return pd.api.types.is_scalar(value) and bool(pd.isna(value))


def identity(text: str) -> str:
    """What makes two texts the same one: not the spaces around them, nor how their accents are stored."""
    return unicodedata.normalize("NFC", text).strip()


def label_key(value: Any) -> str:
    """One spelling per label: "TRUE " is "true", and 1.0, "1,0" and "1e+00" are "1"."""
    return re.sub(r"^([-+]?\d+)(?:[.,]0+)?(?:e\+?0+)?$", r"\1", identity(str(value)).casefold())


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


def check_unicode(name: str, text: str) -> None:
    if SURROGATE.search(text):
        raise ValueError(f"{name} holds half of a Unicode character (a lone surrogate); retype it.")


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

    def with_input(self, column: str) -> str:
        """A cell that must be filled, and after a blank line the `input` that Alpaca's rows may have."""
        return self.text(column) + ("\n\n" + self.text("input") if self.has("input") else "")

    def tag(self, column: str) -> str:
        """An id, group or category; empty where there is none."""
        value = self.cells.get(column)
        if isinstance(value, float) and value.is_integer():  # pandas makes floats of ints with gaps
            value = int(value)
        return "" if is_blank(value) else identity(self.as_text(str(value), column))

    def texts(self, column: str) -> list[str]:
        """A cell that holds a list of texts, or a single one."""
        value = self.cells.get(column)
        if isinstance(value, str) and re.fullmatch(r"""\[['"].*['"]\]""", value, re.DOTALL):
            raise self.error(f"the {column} is a list written out as text; use JSON, or one row per answer")
        return [self.as_text(item, column) for item in _listed(value)]

    def items(self, column: str) -> list[Any]:
        """A cell as a list. A CSV file holds messages, and a history, as JSON."""
        value = self.cells[column] if self.has(column) else []
        if isinstance(value, str) and (column == "history" or MESSAGES_AS_TEXT.match(value)):
            try:
                value = json.loads(value)
            except (ValueError, RecursionError):
                raise self.error(f"the {column} is a list written out as text; use JSON or Parquet") from None
        return _listed(value)

    def messages(self, column: str) -> list[dict[str, str]]:
        """Those in a cell, with `role` and `content` or ShareGPT's `from` and `value`. A text has none."""
        items = self.items(column)
        if not any(isinstance(item, Mapping) for item in items):
            return []
        return [self._message(item if isinstance(item, Mapping) else {}, column) for item in items]

    def _message(self, item: Mapping[str, Any], column: str) -> dict[str, str]:
        role, content = item.get("role", item.get("from")), item.get("content", item.get("value"))
        if role is None or content is None:
            raise self.error(f"the {column} holds a broken message; give each a role and a content")
        role = SHAREGPT_ROLES.get(str(role).casefold(), str(role).casefold())
        if role not in ROLES:
            raise self.error(f"the {column} has a message from {role[:40]!r}; use system, user or assistant")
        parts = _listed(content)  # OpenAI's content may be a list of parts
        texts = [(part.get("text") or part) if isinstance(part, Mapping) else part for part in parts]
        return {"role": role, "content": "".join(self.as_text(text, column) for text in texts)}

    def as_text(self, value: Any, column: str) -> str:
        if is_blank(value):
            return ""
        if isinstance(value, datetime.date | datetime.time | datetime.timedelta):
            raise self.error(f"the {column} is stored as a date or time ({value}); format the column as text")
        if not isinstance(value, str | int | float | np.number | np.bool_):
            raise self.error(f"the {column} must be text, not a {type(value).__name__}")
        text, name = str(value), f"{self.where}: the {column}"
        limits.check(name, len(text), limits.MAX_CHARACTERS, "characters")
        check_unicode(name, text)
        if "\0" in text:
            raise self.error(f"the {column} holds a NUL; retype it")
        return text


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, LIST) else [value]


@dataclass(frozen=True)
class Table:
    name: str
    layout: str
    rows: list[Row]
    origin: Any  # the path, frame or records that were read

    def has(self, column: str) -> bool:
        return any(row.has(column) for row in self.rows)

    def tags(self, column: str) -> pd.Series:
        return pd.Series([row.tag(column) for row in self.rows])

    def labels(self, positive: object) -> list[int]:
        """The label column as 1 and 0. `positive` says which of any two values is 1."""
        keys = [label_key(row.text("label")) for row in self.rows]
        seen, true = list(dict.fromkeys(keys)), label_key(1 if positive is None else positive)
        shown = ", ".join(repr(key[:40]) for key in seen[:6])
        if positive is None or {true, *seen} <= set(LABELS):
            meaning = {key: int(value == LABELS[true]) for key, value in LABELS.items()}
        elif true in seen:
            meaning = {true: 1} | dict.fromkeys([key for key in seen if key != true][:1], 0)
        else:
            raise ValueError(f"{self.name} has no label {positive!r}; set positive= to one of {shown}.")
        fix = "labels take two values, not all of" if len(seen) > 2 else "set positive= to the true one of"
        for row, key in zip(self.rows, keys, strict=True):
            if key not in meaning:
                raise row.error(f"the label {key[:40]!r} is not 1/0, true/false or yes/no; {fix} {shown}")
        return [meaning[key] for key in keys]
