"""Colour scales of heat maps: near white at the centre, amber below it, and dark above it."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from plotly.colors import hex_to_rgb, label_rgb, sample_colorscale

from workbench.plots.theme import FONT_SIZE, escape

LEVELS = [
    [0, "#c77700"],
    [0.25, "#f3c478"],
    [0.5, "#f7f7f7"],
    [0.67, "#9ecae1"],
    [0.84, "#2b7bba"],
    [1, "#08275c"],
]
CHANGES = [[0, "#b35806"], [0.25, "#fdb863"], [0.5, "#f7f7f7"], [0.75, "#998ec3"], [1, "#2d004b"]]
# Cells with printed values stay light enough for dark text.
PALE = [[0, "#fbfdff"], [1, "#4f9fd6"]]
PALE_LEVELS = [[0, "#eda63a"], [0.5, "#f7f7f7"], [1, "#4f9fd6"]]
# Grey up to the luck level, and blue above it.
PALEST_GREY, LUCK_GREY = "#f6f6f6", "#c9c9c9"
ABOVE_LUCK = ["#8cc4ea", "#2b7bba", "#08275c"]
ROUNDING = 1e-6  # a float32 accuracy that equals the luck level is not above it


def anchored(values: NDArray[np.float64], centre: float, colours: list[Any] = LEVELS) -> dict[str, Any]:
    """Heat-map settings for a scale that reaches equally far on both sides of `centre`."""
    reach = float(np.abs(values[np.isfinite(values)] - centre).max(initial=0)) or 0.5
    return {"colorscale": colours, "zmid": centre, "zmin": centre - reach, "zmax": centre + reach}


def spanning(values: NDArray[np.float64], centre: float, colours: list[Any] = LEVELS) -> dict[str, Any]:
    """The part of the anchored scale that lies between the least and the greatest value."""
    whole, finite = anchored(values, centre, colours), values[np.isfinite(values)]
    if not finite.size or finite.min() == finite.max():
        return whole
    ends = np.interp([finite.min(), finite.max()], [whole["zmin"], whole["zmax"]], [0, 1])
    stops = [ends[0], *(stop for stop, _ in colours if ends[0] < stop < ends[1]), ends[1]]
    in_rgb = [[stop, label_rgb(hex_to_rgb(colour))] for stop, colour in colours]
    kept = zip(np.interp(stops, ends, [0, 1]).tolist(), sample_colorscale(in_rgb, stops), strict=True)
    return whole | {"colorscale": list(kept), "zmin": float(finite.min()), "zmax": float(finite.max())}


def greyed(values: NDArray[np.float64], luck: float) -> dict[str, Any]:
    """A scale that spans the values and the luck level, and turns from grey to blue just above that level."""
    finite = np.append(values[np.isfinite(values)], luck)
    low, high = float(min(finite.min(), luck - 0.01)), float(finite.max())
    turn = min(1.0, (luck + ROUNDING - low) / (high - low))
    blues = zip(np.linspace(turn, 1, len(ABOVE_LUCK)).tolist(), ABOVE_LUCK, strict=True) if turn < 1 else []
    return {"colorscale": [(0, PALEST_GREY), (turn, LUCK_GREY), *blues], "zmin": low, "zmax": high}


def luck_ticks(scale: dict[str, Any], luck: float, room: float, upright: bool) -> dict[str, Any]:
    """Colour-bar ticks at the luck level, and at each end that is more than `room` of the bar from it."""
    low, high = scale["zmin"], scale["zmax"]
    ends = {end: f"{end:.0%}" for end in (low, high) if abs(end - luck) > room * (high - low)}
    ticks = dict(sorted((ends | {luck: f"Luck{'<br>' if upright else ' '}{luck:.0%}"}).items()))
    return {"tickvals": list(ticks), "ticktext": list(ticks.values())}


def centred_ticks(scale: dict[str, Any], per_side: int) -> dict[str, Any]:
    """Colour-bar ticks at the centre of an anchored scale, and at about `per_side` round steps from it."""
    limit = (scale["zmax"] - scale["zmin"]) / (2 * per_side)
    power = 10 ** np.floor(np.log10(limit))
    return {"tick0": scale["zmid"], "dtick": float(power * max(limit // power, 1))}


def colour_bar(label: str, *, percent: bool) -> dict[str, Any]:
    """An upright colour bar at the right of the plot."""
    return {
        "title": {"text": escape(label, 34), "side": "right", "font": {"size": FONT_SIZE}},
        "tickformat": ".2~%" if percent else ".3~g",
        "thickness": 12,
        "outlinewidth": 0,
        "ticks": "outside",
        "ticklen": 3,
        "xpad": 4,
        "ypad": 0,
    }
