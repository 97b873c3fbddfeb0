"""Read examples of wanted replies."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

import pandas as pd

from workbench.data.columns import Wanted
from workbench.data.files import read_table
from workbench.data.sets import Questions
from workbench.data.table import LIST, Row

LAYOUTS = {
    "replies": ("prompt", "reply"),
    "messages": ("messages",),
    "ShareGPT": ("conversations",),
    "responses": ("prompt", "response"),
    "completions": ("prompt", "completion"),
    "Alpaca": ("instruction", "output"),
}
FEWEST_EXAMPLES = 6
# The apostrophe that `plots.to_csv` puts before text that a spreadsheet would run as a formula.
FORMULA_GUARD = re.compile(r"\A'(?='*(?:[\t\r]|\s*[=+\-@＝＋－＠]))")


def read_replies(source: Any, columns: Mapping[str, str] | None = None) -> pd.DataFrame:
    """One row per example: `prompt`, `reply` and, where any has earlier messages, those as JSON in `history`.

    Of questions, the true answers are taken. `columns` is None where the caller offers no such option.
    """
    if isinstance(source, Questions):
        true = source.frame[source.frame["label"] == 1]
        frame = pd.DataFrame({"prompt": true["question"].tolist(), "reply": true["answer"].tolist()})
    else:
        table = read_table(source, Wanted(LAYOUTS, columns), "questions", "statements", "text")
        frame = pd.DataFrame(_example(row, LAYOUTS[table.layout]) for row in table.rows)
        if table.name.lower().endswith(".csv"):
            frame = frame.replace(FORMULA_GUARD, "", regex=True)
        frame = frame if frame["history"].ne("").any() else frame.drop(columns="history")
    return frame.replace(r"\r\n?", "\n", regex=True)  # as every text file is read


def distinct_examples(table: pd.DataFrame) -> pd.DataFrame:
    """Each example once. Too few to train on are refused."""
    if len(table := table.drop_duplicates(ignore_index=True)) < FEWEST_EXAMPLES:
        raise ValueError(f"There are too few examples ({len(table)}); give {FEWEST_EXAMPLES}, or better 16.")
    return table


def conversations(table: pd.DataFrame) -> list[Any]:
    """Each example's prompt: its text, or a list of messages where it has a history."""
    return [
        [*json.loads(history), {"role": "user", "content": prompt}] if history else prompt
        for prompt, history in zip(table["prompt"], table.get("history", [""] * len(table)), strict=True)
    ]


def _example(row: Row, layout: tuple[str, ...]) -> dict[str, str]:
    """A conversation is one example: its last reply."""
    said = row.messages("history") or list(_turns(row))
    said += row.messages(layout[0]) or [{"role": "user", "content": row.with_input(layout[0])}]
    for column in layout[1:]:
        said += row.messages(column) or [{"role": "assistant", "content": row.text(column)}]
    while said and said[-1]["role"] != "assistant":
        said.pop()
    if [each["role"] for each in said[-2:] if each["content"]] != ["user", "assistant"]:
        raise row.error("the last reply is missing or follows no message of the user; mend or remove the row")
    if row.has("system") and said[0]["role"] != "system":
        said.insert(0, {"role": "system", "content": row.text("system")})
    *history, prompt, reply = said
    earlier = json.dumps(history, ensure_ascii=False) if history else ""
    return {"prompt": prompt["content"], "reply": reply["content"].strip(), "history": earlier}


def _turns(row: Row) -> Iterator[dict[str, str]]:
    """Alpaca's history, as messages."""
    for pair in row.items("history"):
        if not isinstance(pair, LIST) or len(pair) != 2:
            raise row.error("the history must be a list of [prompt, reply] pairs, or of messages")
        yield {"role": "user", "content": row.as_text(pair[0], "history")}
        yield {"role": "assistant", "content": row.as_text(pair[1], "history")}
