"""Tables as Markdown and CSV, in which users' text stays text."""

import re
from functools import partial
from numbers import Number
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import is_any_real_numeric_dtype, is_float_dtype, is_numeric_dtype

MARKDOWN = str.maketrans(
    {character: "\\" + character for character in "\\`*_[]|~$"} | {"&": "&amp;", "<": "&lt;", ">": "&gt;"}
)
FORMULA = re.compile(r"'*(?:[\t\r]|\s*[=+\-@＝＋－＠])")
PLAIN_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?%?")


def to_markdown(frame: pd.DataFrame) -> str:
    """A pipe table."""
    frame = with_named_index(frame)
    columns = [[str(name), *shown(column)] for name, column in frame.items()]
    cells = [["<br>".join(cell.translate(MARKDOWN).splitlines()) for cell in column] for column in columns]
    header, *body = list(zip(*cells, strict=True)) or [()]
    rule = ["---:" if is_any_real_numeric_dtype(dtype) else "---" for dtype in frame.dtypes]
    return "".join(f"| {' | '.join(row)} |\n" for row in [header, rule, *body])


def to_csv(frame: pd.DataFrame) -> str:
    """CSV with numbers in full. Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    frame = with_named_index(frame).copy()
    for index, dtype in enumerate(frame.dtypes):
        if not is_numeric_dtype(dtype):
            frame.isetitem(index, np.array([_inert(cell) for cell in frame.iloc[:, index]], dtype=object))
    write = partial(frame.to_csv, index=False, header=[_inert(name) for name in frame.columns])
    text = write(lineterminator="\n")
    # A cell with a carriage return is quoted only if lines end in one; unquoted, it would start a new row.
    return write(lineterminator="\r\n") if "\r" in text else text


def with_named_index(thing: Any) -> pd.DataFrame:
    """A table, or a result's. A named index holds data, so it becomes columns; any other is left out."""
    frame = thing if isinstance(thing, pd.DataFrame) or not hasattr(thing, "to_frame") else thing.to_frame()
    if not isinstance(frame, pd.DataFrame):
        raise ValueError(f"This would hold a table, but a {type(thing).__name__} has none; give a DataFrame.")
    return frame.reset_index(allow_duplicates=True) if any(frame.index.names) else frame


def as_text(column: pd.Series) -> list[str]:
    """Each cell as it is given. A missing value is empty."""
    return ["" if missing else str(cell) for cell, missing in zip(column.array, column.isna(), strict=True)]


def _inert(cell: object) -> object:
    if isinstance(cell, Number) or pd.isna(cell) is True:
        return cell
    text = str(cell)
    return f"'{text}" if FORMULA.match(text) and not PLAIN_NUMBER.fullmatch(text) else text


def shown(column: pd.Series) -> list[str]:
    """Floats get the fewest decimals that show the column, three at most; one too small for that, a power."""
    if not is_float_dtype(column):
        return as_text(column)
    numbers = column.to_numpy(float, na_value=np.nan)
    exact = (n for n in range(3) if np.allclose(numbers, numbers.round(n), rtol=1e-7, atol=0, equal_nan=True))
    decimals = next(exact, 3)
    return [
        "" if np.isnan(x) else f"{x:.1e}" if 0 < abs(x) < 0.0005 else f"{x:.{decimals}f}" for x in numbers
    ]
