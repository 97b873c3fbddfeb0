"""Colour scales of heat maps: near white at the centre, amber below it, and dark above it."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from plotly.colors import hex_to_rgb, label_rgb, sample_colorscale

from workbench.plots.theme import FONT_SIZE, escape, meta_of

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
    ends = {"zmid": centre, "zmin": centre - reach, "zmax": centre + reach}
    return {"colorscale": colours, "meta": {"colours": colours}} | ends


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


def greyed(values: NDArray[np.float64], luck: float, lowest: float | None = None) -> dict[str, Any]:
    """A scale that spans the values and the luck level, and turns from grey to blue just above that level.

    The blues are counted from the `lowest` luck of several maps, so that one accuracy has one blue in all.
    """
    if not 0 <= luck <= 1:
        raise ValueError(f"luck={luck!r} is not an accuracy; give a fraction from 0 to 1.")
    lowest = luck if lowest is None else lowest
    finite = np.append(values[np.isfinite(values)], luck)
    low, high = float(min(finite.min(), lowest - 0.01)), float(finite.max())
    start, turn = (min(1.0, (level + ROUNDING - low) / (high - low)) for level in (lowest, luck))
    stops = [turn, *(stop for stop in np.linspace(start, 1, len(ABOVE_LUCK)).tolist() if stop > turn)]
    blues = sample_colorscale(
        [label_rgb(hex_to_rgb(each)) for each in ABOVE_LUCK], np.interp(stops, [start, 1], [0, 1]).tolist()
    )
    colours = [(0, PALEST_GREY), (turn, LUCK_GREY), *(zip(stops, blues, strict=True) if turn < 1 else [])]
    return {"colorscale": colours, "zmin": low, "zmax": high, "meta": {"luck": luck}}


def share(scales: list[Any], values: NDArray[np.float64]) -> None:
    """Give heat maps, markers or colour axes one scale over `values`. Each keeps its own luck level."""
    notes = [meta_of(each) for each in scales]
    lucks = [note["luck"] for note in notes if "luck" in note]
    if 0 < len(lucks) < len(scales):
        raise ValueError("Only some of the maps have a luck level; share a scale among maps of one kind.")
    common = {"colorscale": scales[0].colorscale, "zmin": values.min(), "zmax": values.max()}
    if "colours" in notes[0]:
        common = spanning(np.append(values, scales[0].zmid), scales[0].zmid, notes[0]["colours"])
    for each, note in zip(scales, notes, strict=True):
        own = greyed(np.append(values, lucks), note["luck"], min(lucks)) if lucks else common
        letter = "z" if "zmin" in each else "c"
        each.colorscale = own["colorscale"]
        each[f"{letter}min"], each[f"{letter}max"] = own["zmin"], own["zmax"]
        if lucks:
            each.colorbar.update(luck_ticks(own, note["luck"], upright=False), overwrite=True)


def luck_ticks(scale: dict[str, Any], luck: float, upright: bool) -> dict[str, Any]:
    """Colour-bar ticks at the luck level and the ends. On an upright bar, an end that is near gives way."""
    low, high = scale["zmin"], scale["zmax"]
    ends = {end: f"{end:.0%}" for end in (low, high) if not upright or abs(end - luck) > 0.15 * (high - low)}
    ticks = dict(sorted((ends | {luck: f"Luck<br>{luck:.0%}"}).items()))
    return {"tickvals": list(ticks), "ticktext": list(ticks.values())}


def centred_ticks(scale: dict[str, Any], per_side: int) -> dict[str, Any]:
    """Colour-bar ticks at the centre of an anchored scale, and at about `per_side` round steps from it."""
    limit = (scale["zmax"] - scale["zmin"]) / (2 * per_side)
    power = 10 ** np.floor(np.log10(limit))
    return {"tick0": scale["zmid"], "dtick": float(power * np.floor(limit / power + ROUNDING))}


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


def lay_down(bar: Any, ends: Any, top: float) -> None:
    """Put a colour bar under its plot. The luck level's label gets a line of its own, under the others."""
    bar.update(orientation="h", thickness=12, xpad=10, ypad=0, tickangle=0, title_side="bottom")
    bar.update(x=np.mean(ends), xanchor="center", len=np.ptp(ends), lenmode="fraction")
    bar.update(y=top, yanchor="top")
    if bar.ticktext is not None:
        bar.ticktext = [str(tick).replace("Luck<br>", "&nbsp;<br>Luck ") for tick in bar.ticktext]
