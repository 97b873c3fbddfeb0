"""The one look of every figure, and the pieces that figures share.

A figure has a fixed height and takes the width of its container. It is laid out to fit 435 pixels,
which is a phone's screen or, at `PIXELS_PER_INCH`, one column of a paper with 7.3 pt text.
"""

import math
import textwrap
import zlib
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import plotly.graph_objects as go

PIXELS_PER_INCH = 128
FONT_SIZE = 13
LINE_HEIGHT = 17
TOKEN_LETTERS, TOKEN_ROOM = 8, 48  # an upright token's label, and the pixels that it takes
WORKING = "working"  # the name of an annotation that a paper's caption replaces
INK, GREY, GRID = "#1f2328", "#6e7781", "#e8eaed"
# Okabe and Ito's colour-blind safe palette, then four of Paul Tol's.
BLUE, VERMILION, GREEN, ORANGE, SKY, PINK = "#0072b2", "#d55e00", "#009e73", "#e69f00", "#56b4e9", "#cc79a7"
INDIGO, WINE, OLIVE, TEAL = "#332288", "#882255", "#999933", "#44aa99"


class Style(NamedTuple):
    """Shapes differ as well as colours, so a figure still reads in grey."""

    colour: str
    symbol: str
    dash: str = "solid"

    def marker(self, size: int = 9) -> dict[str, Any]:
        return {"color": self.colour, "symbol": self.symbol, "size": size}

    def line(self) -> dict[str, Any]:
        return {"color": self.colour, "dash": self.dash, "width": 1.6}

    def trace(
        self, name: Any, x: Any, y: Any, hover: str = "", size: int = 9, line: bool = False, bars: Any = ()
    ) -> go.Scatter:
        """A marker at each point, perhaps with a line through them, and `bars` from a low y to a high one."""
        return go.Scatter(
            x=x,
            y=y,
            name=escape(name, 40),
            mode="lines+markers" if line else "markers",
            marker=self.marker(size),
            line=self.line(),
            error_y=self.error_bars(y, *bars) if bars else None,
            hovertemplate=f"{hover}<extra></extra>" if hover else None,
        )

    def error_bars(self, value: Any, low: Any, high: Any) -> dict[str, Any]:
        above, below = np.asarray(high - value, float), np.asarray(value - low, float)
        return {"array": above, "arrayminus": below, "color": self.colour, "thickness": 1.2, "width": 3}


METHODS = {
    "Base": Style(INK, "square-open", "dash"),
    "ITI": Style(ORANGE, "square", "dash"),
    "NL-ITI": Style(BLUE, "circle"),
    "Logistic, multi-token": Style(VERMILION, "triangle-up", "dot"),
    "MLP, one token": Style(SKY, "triangle-down", "dashdot"),
    "Truth Forest": Style(GREEN, "diamond", "longdash"),
    "Truth Forest, mean difference": Style(TEAL, "diamond-open", "dot"),
    "CAA": Style(PINK, "cross", "dashdot"),
    "Prompt only": Style(OLIVE, "hourglass", "dot"),
    "Learned shift": Style(INDIGO, "star", "longdashdot"),
    "Causal heads": Style(WINE, "pentagon", "longdash"),
    "Random": Style(GREY, "circle-open", "dot"),
    "Steering": Style(BLUE, "star-diamond"),
    "Few-shot": Style(GREEN, "hexagon2", "dashdot"),
    "Cone": Style(BLUE, "hexagon"),
    "DIM": Style(ORANGE, "diamond-tall", "dash"),
    "Yes-No direction": Style(PINK, "triangle-left", "dashdot"),
    "Inverting direction": Style(GREEN, "triangle-right", "longdash"),
}
COLOURS = (INDIGO, ORANGE, GREEN, SKY, WINE, PINK, OLIVE, VERMILION, TEAL, BLUE)
SYMBOLS = ("circle", "square", "diamond", "triangle-up", "triangle-down", "cross", "pentagon")
SPARE_SYMBOLS = ("bowtie", "hexagram", "diamond-wide", "star-square", "triangle-ne", "x")
DASHED = {"color": INK, "dash": "dash", "width": 1}  # a threshold, or another level to judge by
DASHES = ("solid", "dash", "dot")
ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;", "$": "&#36;", "{": "&#123;"})

_AXIS = {
    "automargin": True,
    "gridcolor": GRID,
    "linecolor": GREY,
    "showline": True,
    "ticks": "outside",
    "ticklen": 3,
    "tickcolor": GREY,
    "zeroline": False,
    "exponentformat": "none",
    "title": {"font": {"size": FONT_SIZE}, "standoff": 8},
}
_LEGEND = {"orientation": "h", "xref": "container", "x": 0.01, "yref": "container", "y": 0}
TEMPLATE = go.layout.Template(
    layout={
        "font": {"family": "Helvetica, Arial, Liberation Sans, sans-serif", "size": FONT_SIZE, "color": INK},
        "colorway": COLOURS,
        "paper_bgcolor": "white",
        "plot_bgcolor": "white",
        "margin": {"l": 56, "r": 12, "t": 12, "b": 48},
        "xaxis": _AXIS | {"showgrid": False},
        "yaxis": _AXIS,
        "legend": _LEGEND | {"tracegroupgap": 0},
        "hovermode": "closest",
        "hoverlabel": {"align": "left", "bgcolor": "white", "font": {"color": INK}},
    }
)


def escape(text: object, wrap: int | None = None) -> str:
    """`text` as plotly markup that shows tags, `$` and `%{}` literally, in lines of `wrap` characters."""
    lines = str(text).splitlines()
    if wrap:
        lines = [part for line in lines for part in textwrap.wrap(line, wrap) or [""]]
    return "<br>".join(line.translate(ENTITIES) for line in lines)


def shortened(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most - 1]}…"


def count_lines(markup: str) -> int:
    return markup.count("<br>") + 1


def method_style(name: object) -> Style:
    """A method's colour and marker. An unknown name gets the same ones in every figure and every run."""
    code = zlib.crc32(str(name).encode())
    spare = Style(COLOURS[code % len(COLOURS)], SPARE_SYMBOLS[code % len(SPARE_SYMBOLS)], DASHES[code % 3])
    return METHODS.get(str(name), spare)


def series_style(index: int) -> Style:
    """The style of the `index`th series that is not a method, such as a basis vector."""
    return Style(COLOURS[index % len(COLOURS)], SYMBOLS[index % len(SYMBOLS)], DASHES[index % len(DASHES)])


def canvas(height: int, across: str = "", upwards: str = "", *, wide: bool = False) -> go.Figure:
    """An empty themed figure with its axes' titles. A `wide` one is exported at page width by default."""
    meta = {"width": "page" if wide else "column"}
    figure = go.Figure(layout={"template": TEMPLATE, "height": height, "showlegend": True, "meta": meta})
    return figure.update_layout(xaxis_title_text=across or None, yaxis_title_text=upwards or None)


def meta_of(thing: Any) -> dict[str, Any]:
    """What we noted on a figure or a trace. A user's `meta` may be anything."""
    return thing.meta if isinstance(getattr(thing, "meta", None), dict) else {}


def natural_width(figure: go.Figure) -> str:
    """Whether `figure` was laid out for a "column" or a "page"."""
    return "column" if meta_of(figure.layout).get("width") == "column" else "page"


def subplots(titles: Sequence[object], height: int, *, gap: float, shared_y: bool = False) -> go.Figure:
    """A row of plots under users' titles, with room added to `height`. A lone title is a working one."""
    count = len(titles)
    shown = [escape(title, max(50 // count, 12)) if title is not None else "" for title in titles]
    top = 12 + max(LINE_HEIGHT * count_lines(title) if title else 0 for title in shown)
    gap = min(gap, 0.4 / count)
    figure = canvas(height + top, wide=count > 1)
    figure.set_subplots(1, count, subplot_titles=shown, shared_yaxes=shared_y, horizontal_spacing=gap)
    figure.update_annotations(font={"size": FONT_SIZE, "weight": "bold"}, yshift=3)
    figure.update_annotations(name=WORKING if count == 1 else None)
    return figure.update_layout(margin_t=top)


def add_once(figure: go.Figure, trace: go.Scatter, **panel: int) -> None:
    """Add a trace that shares one entry in the legend with all others of its name."""
    listed = any(other.legendgroup == trace.name for other in figure.data)
    figure.add_trace(trace.update(legendgroup=trace.name, showlegend=not listed), **panel)


def named_axis(names: Sequence[str], downwards: bool = False, most: int | None = None) -> dict[str, Any]:
    """An axis with a name at each whole number, so that names may repeat. At `most` so many are shown."""
    step = math.ceil(len(names) / most) if most and names else 1
    places = list(range((len(names) - 1) % step, len(names), step))  # the last is always among them
    ends = [len(names) - 0.5, -0.5] if downwards else [-0.5, len(names) - 0.5]
    return {"tickvals": places, "ticktext": [names[at] for at in places], "range": ends, "showgrid": False}


def token_axis(tokens: Sequence[str], most: int) -> dict[str, Any]:
    """An x axis of upright tokens, each cut short so that the labels leave the height to the plot."""
    labels = []
    for token in tokens:
        sides = token.split(" → ", 1)  # where two prompts differ
        letters = TOKEN_LETTERS if len(sides) == 1 else TOKEN_LETTERS - 2
        labels.append(escape("→".join(shortened(side, letters) for side in sides)))
    return named_axis(labels, most=most) | {"tickangle": -90}


def require(frame: pd.DataFrame, *columns: str) -> None:
    """Refuse a table that has no rows or lacks one of `columns`."""
    if missing := [column for column in columns if column not in frame.columns]:
        raise ValueError(f"The table lacks {', '.join(missing)}; give it the columns {', '.join(columns)}.")
    if frame.empty:
        raise ValueError("The table has no rows, so there is nothing to draw; give at least one.")


def check_known(what: str, value: Any, known: Iterable[Any]) -> None:
    """`checks.check_choice`, without its import of torch."""
    if value not in (listed := list(known)):
        raise ValueError(f"{what} {value!r} is unknown; use one of {listed}.")


def flagged(frame: pd.DataFrame, column: str) -> pd.Series:
    """Which rows have `column` true. An empty cell or an absent column counts as false."""
    return frame[column].isin([True]) if column in frame else pd.Series(False, index=frame.index)
