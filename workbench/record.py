"""Provenance: the record of how a result was made, and the part of it that may be published."""

import re
import reprlib
from collections.abc import Mapping
from pathlib import PureWindowsPath
from typing import Any

SHORT = reprlib.Repr()
SHORT.maxstring = SHORT.maxother = 72

NAME = re.compile(r"\w([\w./:+-]{0,94}\w)?", re.ASCII)  # of a file, a method or an option; never a sentence
USERS_TEXT = {"primer", "template", "system", "instruction"}  # private even if it is one word
SKETCHES = {"model_sketch", "model_sketches"}
OF_THE_MODEL = {"model", "model_hint", *SKETCHES}


class Record(dict[str, Any]):
    """A dictionary that prints long texts and lists cut short. Its values are whole."""

    @classmethod
    def of(cls, value: Any) -> Any:
        """`value`, with each dictionary in it made a `Record`."""
        return cls({key: cls.of(item) for key, item in value.items()}) if isinstance(value, dict) else value

    def __or__(self, other: Any) -> Any:
        return Record({**self, **other})

    def __ror__(self, other: Any) -> Any:
        return Record({**other, **self})

    def __repr__(self) -> str:
        return brief(self)


def brief(value: Any) -> str:
    """Like `repr`, but with long texts and lists cut short, and no sketch of weights."""
    if isinstance(value, dict):
        items = (f"{key!r}: {'...' if key in SKETCHES else brief(item)}" for key, item in value.items())
        return "{" + ", ".join(items) + "}"
    return f"<{type(value).__name__} {list(value.shape)}>" if getattr(value, "ndim", 0) else SHORT.repr(value)


def public(record: Mapping[str, Any]) -> Record:
    """The numbers and names in a record. Free text is left out, and of a path only the last part is kept."""
    kept = Record()
    for key, value in record.items():
        if key in OF_THE_MODEL or value is None:
            kept[key] = value
        elif isinstance(value, dict):
            kept[key] = public(value)
        elif key not in USERS_TEXT and _is_public(value := _without_folders(value)):
            kept[key] = value
    return kept


def _without_folders(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_without_folders(item) for item in value]
    # A Windows path understands both kinds of slash.
    return PureWindowsPath(value).name if isinstance(value, str) and PureWindowsPath(value).root else value


def _is_public(value: Any) -> bool:
    if isinstance(value, list):
        return all(map(_is_public, value))
    return bool(NAME.fullmatch(value)) if isinstance(value, str) else isinstance(value, int | float | None)
