"""The measures of conferences' and journals' pages, and what changes in a figure that is printed on one."""

import warnings
from typing import Any, NamedTuple

import numpy as np
import plotly.graph_objects as go

from workbench.plots import parts
from workbench.plots.theme import FONT_SIZE, PIXELS_PER_INCH, meta_of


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
TALLEST = 9  # inches: the text height of these venues, apart from ACL's 9.7
LEAST, LOWEST = 40, 130  # of a panel's plot


def for_print(figure: go.Figure, pixels: float) -> go.Figure:
    """A copy `pixels` wide, with no working title, no text under the venue's size, and labels that fit."""
    figure = parts.copied(go.Figure(_legible(figure.to_dict())))
    figure.layout.font.size = max(figure.layout.font.size or 0, FONT_SIZE)
    parts.drop_working_titles(figure)
    bars = [bar for bar, _ in parts.colour_bars(figure)]
    width = pixels - LABELS - COLOUR_BAR * any(bar.orientation != "h" for bar in bars)
    for axis in parts.axes(figure, "x").values():
        length = width * np.ptp(axis.domain or (0, 1))
        axis.title.text = parts.wrapped(axis.title.text, length + 30)
        if axis.tickangle and "plots_x" not in meta_of(figure.layout):  # panels have thinned their own
            parts.thin_ticks(axis, length)
    for bar in bars:
        if bar.orientation == "h" and bar.title.text:
            # Plotly lowers a title only if it would hit a tick, so a short one is padded until it does.
            padding = "&nbsp;" * int((width * (bar.len or 1) - parts.text_width(bar.title.text)) / 16)
            bar.title.text = f"{padding}{bar.title.text}{padding}"
    for axis in (*parts.axes(figure, "x").values(), *parts.axes(figure, "y").values()):
        if axis.type == "log":  # without a format, its minor labels are a quarter smaller, and crowded
            axis.update(tickformat=axis.tickformat or "~g", nticks=3)
    return figure


def warn_if_too_tall(inches: float) -> None:
    if inches > TALLEST:
        fix = "split it, put more panels in a row, or lower its layout.height"
        warnings.warn(
            f"The figure is {inches:.1f} inches tall, and a page holds {TALLEST}; {fix}.", stacklevel=2
        )


def keep_room(figure: go.Figure, letter: str, pixels: float) -> None:
    """On paper that is smaller than a figure was laid out for, shrink its plots and not its labels' room."""
    ends = meta_of(figure.layout).get(f"plots_{letter}")  # where they begin and end, in pixels
    inside = pixels - sum(figure.layout.margin[side] or 0 for side in ("lr" if letter == "x" else "tb"))
    if ends is None or not 0 < inside < ends[-1] - 2:
        return
    steps = np.diff(ends).astype(float)  # plots and gaps by turns
    spare = inside - steps[1::2].sum()
    least, fix = (LEAST, "use the page, or columns=1") if letter == "x" else (LOWEST, "make it taller")
    if spare < least * len(steps[::2]) and "plots_x" in meta_of(figure.layout):  # a lone map takes any size
        raise ValueError(f"The labels leave no room for the panels; {fix}.")
    steps[::2] *= spare / steps[::2].sum()
    parts.move(figure, letter, parts.stretch(ends, [0, *np.cumsum(steps)], inside))


def _legible(value: Any, name: str = "") -> Any:
    if isinstance(value, list):
        return [_legible(each) for each in value]
    if not isinstance(value, dict):
        return value
    if name.endswith("font") and isinstance(value.get("size"), int | float):
        return value | {"size": max(value["size"], FONT_SIZE)}
    return {key: _legible(each, key) for key, each in value.items()}
