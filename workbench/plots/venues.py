"""The measures of conferences' and journals' pages, and what changes in a figure that is printed on one."""

from typing import Any, NamedTuple

import numpy as np
import plotly.graph_objects as go

from workbench.plots import parts
from workbench.plots.theme import FONT_SIZE, PIXELS_PER_INCH


class Venue(NamedTuple):
    column: float
    page: float
    """`\\columnwidth` and `\\textwidth` in inches, from the venue's style file."""
    points: float = 8
    """The size of a figure's text. Only AAAI sets a least one."""

    @property
    def pixels_per_inch(self) -> float:
        return 72 * FONT_SIZE / self.points


NO_VENUE = Venue(3.4, 7.0, 72 * FONT_SIZE / PIXELS_PER_INCH)
VENUES = {
    "icml": Venue(3.25, 6.75),
    "neurips": Venue(5.5, 5.5),
    "iclr": Venue(5.5, 5.5),
    "acl": Venue(7.7 / 2.54, 16 / 2.54),
    "aaai": Venue(3.3125, 7.0, points=9),
    "tmlr": Venue(6.5, 6.5),
}
LABELS, COLOUR_BAR = 60, 76  # about what each takes of the width, in pixels


def for_print(figure: go.Figure, pixels: float) -> go.Figure:
    """A copy `pixels` wide, with no working title, no text under the venue's size, and labels that fit."""
    figure = go.Figure(_legible(figure.to_plotly_json()))
    figure.layout.font.size = max(figure.layout.font.size or 0, FONT_SIZE)
    parts.drop_working_titles(figure)
    beside = [bar for bar, _ in parts.colour_bars(figure) if bar.orientation != "h"]
    width = pixels - LABELS - COLOUR_BAR * bool(beside)
    for axis in parts.axes(figure, "x").values():
        length = width * np.ptp(axis.domain or (0, 1))
        axis.title.text = parts.wrapped(axis.title.text, length + 30)
        if axis.tickangle and axis.ticktext is not None and "plots" not in (figure.layout.meta or ()):
            parts.thin_ticks(axis, length)
    return figure


def _legible(value: Any, name: str = "") -> Any:
    if isinstance(value, list):
        return [_legible(each) for each in value]
    if not isinstance(value, dict):
        return value
    if name.endswith("font") and isinstance(value.get("size"), int | float):
        return value | {"size": max(value["size"], FONT_SIZE)}
    return {key: _legible(each, key) for key, each in value.items()}
