"""The one look of every figure, and the pieces that figures share.

A figure has a fixed height and takes the width of its container. It is laid out to fit 435 pixels,
which is a phone's screen or, at `PIXELS_PER_INCH`, one column of a paper with 7.3 pt text.
"""

import textwrap
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import pandas as pd
import plotly.graph_objects as go
from plotly.subplots import make_subplots

PIXELS_PER_INCH = 128
FONT_SIZE = 13
LINE_HEIGHT = 17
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

    def curve(self, size: int = 9) -> dict[str, Any]:
        return {"mode": "lines+markers", "marker": self.marker(size), "line": self.line()}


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
TEMPLATE = go.layout.Template(
    layout={
        "font": {"family": "Helvetica, Arial, Liberation Sans, sans-serif", "size": FONT_SIZE, "color": INK},
        "colorway": COLOURS,
        "paper_bgcolor": "white",
        "plot_bgcolor": "white",
        "margin": {"l": 56, "r": 12, "t": 12, "b": 48},
        "xaxis": _AXIS | {"showgrid": False},
        "yaxis": _AXIS,
        "legend": {"orientation": "h", "xref": "container", "x": 0.01, "yref": "container", "y": 0},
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


def canvas(height: int, *, wide: bool = False) -> go.Figure:
    """An empty themed figure. A `wide` one is exported at page width unless told otherwise."""
    meta = {"width": "page" if wide else "column"}
    return go.Figure(layout={"template": TEMPLATE, "height": height, "showlegend": True, "meta": meta})


def natural_width(figure: go.Figure) -> str:
    """Whether `figure` was laid out for a "column" or a "page"."""
    meta = figure.layout.meta
    return "column" if isinstance(meta, dict) and meta.get("width") == "column" else "page"


def panels(titles: Sequence[object], height: int, *, gap: float, shared_y: bool = False) -> go.Figure:
    """A row of panels under users' titles, with room for the titles added to `height`."""
    count = len(titles)
    shown = [escape(title, max(50 // count, 12)) if title is not None else "" for title in titles]
    top = 12 + max(LINE_HEIGHT * count_lines(title) if title else 0 for title in shown)
    figure = make_subplots(
        cols=count,
        figure=canvas(height + top, wide=count > 1),
        subplot_titles=shown,
        shared_yaxes=shared_y,
        horizontal_spacing=min(gap, 0.4 / count),
    )
    figure.update_annotations(font={"size": FONT_SIZE, "weight": "bold"}, yshift=3)
    return figure.update_layout(margin_t=top)


def error_bars(value: pd.Series, low: pd.Series, high: pd.Series, style: Style) -> dict[str, Any]:
    return {
        "array": (high - value).to_numpy(float),
        "arrayminus": (value - low).to_numpy(float),
        "color": style.colour,
        "thickness": 1.2,
        "width": 3,
    }


def require(frame: pd.DataFrame, *columns: str) -> None:
    """Refuse a table that has no rows or lacks one of `columns`."""
    missing = [column for column in columns if column not in frame.columns]
    if missing:
        raise ValueError(f"The table lacks {', '.join(missing)}; give it the columns {', '.join(columns)}.")
    if frame.empty:
        raise ValueError("The table has no rows, so there is nothing to draw; give at least one.")


def flagged(frame: pd.DataFrame, column: str) -> pd.Series:
    """Which rows have `column` true. An empty cell or an absent column counts as false."""
    return frame[column].isin([True]) if column in frame else pd.Series(False, index=frame.index)
