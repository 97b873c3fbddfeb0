"""Read examples of wanted replies."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from workbench.data.columns import Wanted
from workbench.data.files import read_table
from workbench.data.messages import Conversation, items_of, messages_in
from workbench.data.names import locate
from workbench.data.sets import Questions
from workbench.data.table import Row

LAYOUTS = {
    "replies": ("prompt", "reply"),
    "messages": ("messages",),
    "ShareGPT": ("conversations",),
    "responses": ("prompt", "response"),
    "completions": ("prompt", "completion"),
    "Alpaca": ("instruction", "output"),
}
# The apostrophe that `plots.to_csv` puts before text that a spreadsheet would run as a formula.
FORMULA_GUARD = re.compile(r"\A'(?='*(?:[\t\r]|\s*[=+\-@＝＋－＠]))")


def read_replies(source: Any, columns: Mapping[str, str] | None = None) -> pd.DataFrame:
    """One row per example: the user's last message as `prompt`, and the `reply`.

    If any has a system message or earlier turns, `history` holds those messages as JSON.

    Args:
        source: a file or table in one of `LAYOUTS`, or questions, whose true answers are taken.
        columns: the user's names for our columns. None where the caller offers no such option.
    """
    if isinstance(source, Questions):
        true = source.frame[source.frame["label"] == 1]
        frame = pd.DataFrame({"prompt": true["question"].tolist(), "reply": true["answer"].tolist()})
    else:
        found, name = locate(source, None)
        table = read_table(found, name, Wanted(LAYOUTS, columns))
        frame = pd.DataFrame(_example(row, LAYOUTS[table.layout]) for row in table.rows)
        if isinstance(found, Path) and found.suffix.lower() == ".csv":
            frame = frame.replace(FORMULA_GUARD, "", regex=True)
        frame = frame if frame["history"].ne("").any() else frame.drop(columns="history")
    return frame.replace(r"\r\n?", "\n", regex=True)  # as every text file is read


def conversations(table: pd.DataFrame) -> list[Any]:
    """Each example's prompt: its text, or a list of messages where it has a history."""
    return [
        [*json.loads(history), {"role": "user", "content": prompt}] if history else prompt
        for prompt, history in zip(table["prompt"], table.get("history", [""] * len(table)), strict=True)
    ]


def _example(row: Row, layout: tuple[str, ...]) -> dict[str, str]:
    """A conversation is one example: its last reply."""
    said = _history(row)
    for column, role in zip(layout, ("user", "assistant"), strict=False):
        given = ("input",) if role == "user" else ()  # Alpaca's
        said += messages_in(row, column) or [{"role": role, "content": row.joined(column, *given)}]
    while said and said[-1]["role"] != "assistant":
        said.pop()
    if [each["role"] for each in said[-2:] if each["content"]] != ["user", "assistant"]:
        raise row.error("the last reply is missing or follows no message of the user; mend or remove the row")
    if row.has("system") and said[0]["role"] != "system":
        said.insert(0, {"role": "system", "content": row.text("system")})
    *history, prompt, reply = said
    earlier = json.dumps(history, ensure_ascii=False) if history else ""
    return {"prompt": prompt["content"], "reply": reply["content"].strip(), "history": earlier}


def _history(row: Row) -> Conversation:
    """Earlier turns: messages, or Alpaca's [prompt, reply] pairs."""
    pairs = items_of(row, "history", encoded=True)
    if messages := messages_in(row, "history"):
        return messages
    if not all(isinstance(pair, list | tuple | np.ndarray) and len(pair) == 2 for pair in pairs):
        raise row.error("the history must be a list of [prompt, reply] pairs, or of messages")
    return [
        {"role": role, "content": row.as_text(text, "history")}
        for pair in pairs
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]
