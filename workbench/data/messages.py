"""Cells that hold chat messages, as the Hub's preference and fine-tuning sets have them."""

import json
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from workbench.data.table import Row

Conversation = list[dict[str, str]]

SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "model": "assistant"}
ROLES = ("system", "user", "assistant", "developer", "tool")
WRITTEN_OUT = re.compile(r"""\s*\[\s*\{\s*['"](role|content|from|value)['"]\s*:""")


def items_of(row: Row, column: str, encoded: bool = False) -> list[Any]:
    """A cell as a list. A CSV file holds a list as JSON; `encoded` says that any text here is that."""
    value = row.cells.get(column) if row.has(column) else []
    if isinstance(value, str) and (encoded or WRITTEN_OUT.match(value)):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            raise row.error(f"the {column} is a list written out as text; use JSON or Parquet") from None
    return list(value) if isinstance(value, list | tuple | np.ndarray) else [value]


def messages_in(row: Row, column: str) -> Conversation:
    """The messages in a cell, with `role` and `content` or ShareGPT's `from` and `value`. Text has none."""
    items = items_of(row, column)
    if not any(isinstance(each, Mapping) for each in items):
        return []
    return [_message(row, column, each if isinstance(each, Mapping) else {}) for each in items]


def _message(row: Row, column: str, item: Mapping[str, Any]) -> dict[str, str]:
    role, content = item.get("role", item.get("from")), item.get("content", item.get("value"))
    if role is None or content is None:
        raise row.error(f"the {column} holds objects that are not messages; give each a role and a content")
    role = SHAREGPT_ROLES.get(str(role).casefold(), str(role).casefold())
    if role not in ROLES:
        raise row.error(f"the {column} has a message from {role[:40]!r}; use system, user or assistant")
    parts = content if isinstance(content, list | np.ndarray) else [content]  # OpenAI's content parts
    texts = [(part.get("text") or part) if isinstance(part, Mapping) else part for part in parts]
    return {"role": role, "content": "".join(row.as_text(text, column) for text in texts)}
