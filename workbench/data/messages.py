"""Cells that hold chat messages, as preference sets on the Hub have them."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from workbench.data.table import Row

EXCHANGES = (["user"], ["assistant"], ["user", "assistant"])
WRITTEN_OUT = re.compile(r"""\s*\[\s*\{\s*['"](role|content)['"]\s*:""")


def exchange(row: Row, column: str) -> tuple[str, str] | None:
    """The user's message and the reply in a cell, each "" if absent. None if it holds no messages."""
    value = row.cells.get(column)
    if isinstance(value, str) and WRITTEN_OUT.match(value):
        raise row.error(f"the {column} is a list of messages written out as text; use JSON or Parquet")
    messages: list[Any] = list(value) if isinstance(value, list | tuple | np.ndarray) else [value]
    if not any(isinstance(each, Mapping) for each in messages):
        return None
    if not all(isinstance(each, Mapping) and {"role", "content"} <= each.keys() for each in messages):
        raise row.error(f"the {column} holds objects that are not messages; give each a role and a content")
    roles = [str(each["role"]) for each in messages]
    if roles not in EXCHANGES:
        raise row.error(
            f"the {column} is a conversation ({', '.join(roles)[:80]}), and a question is one user's message "
            "with its replies; keep single exchanges, and give a system message through wb.Prompt"
        )
    said = {each["role"]: row.as_text(each["content"], column) for each in messages}
    return said.get("user", ""), said.get("assistant", "")
