"""A table for a paper. Users' text stays text, unless they mark it as LaTeX."""

import re
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import is_any_real_numeric_dtype

from workbench.plots.tables import shown, with_named_index
from workbench.plots.theme import check_known

NAMES = (
    "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau upsilon phi "
    "chi psi omega Gamma Delta Theta Lambda Pi Sigma Phi Psi Omega pm leq geq approx neq infty"
)
SYMBOLS = dict(zip("αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΠΣΦΨΩ±≤≥≈≠∞", NAMES.split(), strict=True))
ESCAPES = str.maketrans(
    {character: "\\" + character for character in "&%$#_{}"}
    # Braces keep a row's first character from being read as an option of the `\\` before it.
    | {"[": "{[}", "]": "{]}", "*": "{*}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "−": "$-$"}
    | {character: f"$\\{name}$" for character, name in SYMBOLS.items()}
)
DIGITS = range(16)


class Latex(str):
    """A header or a caption that is LaTeX already, such as `Latex(r"$\\alpha$")`."""


def to_latex(
    frame: Any,
    *,
    columns: Sequence[str] | Mapping[str, str] | None = None,
    digits: int | Mapping[str, int] | None = None,
    percent: Sequence[str] = (),
    best: Mapping[str, str] | None = None,
    caption: str | None = None,
    label: str | None = None,
) -> str:
    """A `tabular` for the booktabs package. With a caption it stands in a `table`.

    The columns low and high join gain as its interval, and X_low and X_high join X.

    Args:
        frame: a DataFrame, or a result.
        columns: those to show, in order, or `{column: header}`. A header may be `Latex(...)`.
        digits: decimals for all floats, or `{column: decimals}`. By default three at most.
        percent: columns of fractions, to show times 100.
        best: `{column: "max" or "min"}`. That value, and any that prints the same, is bold.
        caption: text, or `Latex(...)`.
        label: for `\\ref`. It needs a caption.
    """
    frame = with_named_index(frame)
    if not isinstance(digits, Mapping):
        digits = {} if digits is None else dict.fromkeys(frame.select_dtypes("floating"), digits)
    percent, best, names = _listed(percent), best or {}, _listed(columns or [])
    _check(frame, names, digits, percent, best)
    if label is not None and not (caption and re.fullmatch(r"[\w:./-]+", str(label), re.ASCII)):
        raise ValueError(f"label={label!r} needs a caption, and takes only letters, digits and : . / _ -.")
    joined = [end for name in frame for end in _interval_of(name, frame)]
    rest = [(name, values) for name, values in frame.items() if name not in joined]
    table, alignment = [], ""
    for name, values in [(name, frame[name]) for name in names] or rest:
        if numeric := is_any_real_numeric_dtype(values):
            own, decimals = [values, *(frame[end] for end in _interval_of(name, frame))], digits.get(name)
            if name in percent:
                own, decimals = [100.0 * each for each in own], digits.get(name, 1)
            cells = _numbers(own, decimals, best.get(name), signed=name == "gain")
        else:
            cells = [_text(cell) for cell in shown(values)]
        table.append([_text(columns[name] if isinstance(columns, Mapping) else str(name)), *cells])
        alignment += "r" if numeric else "l"
    header, *body = [" & ".join(row) + r" \\" for row in zip(*table, strict=True)] or [r" \\"]
    start, end = rf"\begin{{tabular}}{{{alignment}}}", r"\end{tabular}"
    lines = [start, r"\toprule", header, r"\midrule", *body, r"\bottomrule", end]
    if caption:
        above = [r"\begin{table}[t]", rf"\caption{{{_text(caption)}}}"]
        above += [rf"\label{{{label}}}"] if label else []
        lines = [*above, r"\smallskip\centering\small", *lines, r"\end{table}"]
    return "\n".join([*lines, ""])


def _listed(names: Any) -> list[Any]:
    return [names] if isinstance(names, str) else list(names)


def _check(frame: pd.DataFrame, columns: list[str], digits: Any, percent: list[str], best: Any) -> None:
    if not isinstance(best, Mapping) or not set(best.values()) <= {"max", "min"}:
        raise ValueError(f'best={best!r} does not say which way; give {{"gain": "max", "kl": "min"}}.')
    numeric = [name for name, values in frame.items() if is_any_real_numeric_dtype(values)]
    for name in columns:
        check_known("The column", name, frame.columns)
    for name in (*digits, *percent, *best):
        check_known("The column of numbers", name, numeric)
    for count in digits.values():
        if isinstance(count, bool) or not isinstance(count, Integral) or count not in DIGITS:
            raise ValueError(f"{count!r} digits cannot be shown; give a whole number from 0 to {DIGITS[-1]}.")


def _interval_of(name: Any, frame: pd.DataFrame) -> list[str]:
    for own in ([f"{name}_low", f"{name}_high"], ["low", "high"] if name == "gain" else []):
        if own and all(each in frame and is_any_real_numeric_dtype(frame[each]) for each in (name, *own)):
            return own
    return []


def _numbers(columns: list[pd.Series], digits: int | None, best: str | None, signed: bool) -> list[str]:
    """The first column's cells, each followed by its interval where there are two more columns."""
    every = pd.concat(columns)
    printed = shown(every)
    if digits is not None:
        printed = [text and f"{number:z.{digits}f}" for text, number in zip(printed, every, strict=True)]
    rows = np.array(printed, dtype=object).reshape(len(columns), -1).T
    values = pd.Series([float(row[0] or "nan") for row in rows])
    cells = []
    for row, bold in zip(rows, values == (values.agg(best) if best else np.nan), strict=True):
        value, *interval = (_math(text, signed) for text in row)
        value = rf"\textbf{{\boldmath {value}}}" if bold else value
        cells.append(f"{value} [{interval[0]}, {interval[1]}]" if interval and all(row) else value)
    return cells


def _math(number: str, signed: bool) -> str:
    """A true minus, and a power of ten in place of an e. Digits stay in the text's font."""
    number = "+" * (signed and float(number or 0) > 0) + number
    value, _, power = number.partition("e")
    value = re.sub("^[+-]", r"$\g<0>$", value).replace("inf", r"$\infty$").replace("$$", "")
    return value + (rf"$\times 10^{{{int(power)}}}$" if power else "")


def _text(text: str) -> str:
    return text if isinstance(text, Latex) else " ".join(str(text).translate(ESCAPES).split())
