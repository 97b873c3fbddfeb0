"""Read examples of wanted replies."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from workbench.data.columns import Wanted
from workbench.data.files import read_table
from workbench.data.names import locate
from workbench.data.sets import Questions

LAYOUTS = {
    "replies": ("prompt", "reply"),
    "responses": ("prompt", "response"),
    "completions": ("prompt", "completion"),
    "outputs": ("instruction", "output"),
}


def read_replies(source: Any, columns: Mapping[str, str] | None = None) -> pd.DataFrame:
    """A frame of `prompt` and `reply`: from a file or a table of those, or questions' true answers."""
    if isinstance(source, Questions):
        true = source.frame[source.frame["label"] == 1]
        return pd.DataFrame({"prompt": true["question"].tolist(), "reply": true["answer"].tolist()})
    table = read_table(*locate(source, None), Wanted(LAYOUTS, columns or {}))
    asked, said = LAYOUTS[table.layout]
    rows = [
        (
            "\n\n".join([row.text(asked), *([row.text("input")] if row.has("input") else [])]),
            row.text(said).strip(),
        )
        for row in table.rows
    ]
    return pd.DataFrame(rows, columns=["prompt", "reply"])
