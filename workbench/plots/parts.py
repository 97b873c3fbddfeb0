"""The parts of any plotly figure: where they stand, and how many pixels their text takes."""

import base64
import html
import math
import re
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np
import plotly.graph_objects as go

from workbench.plots.theme import FONT_SIZE, LINE_HEIGHT, WORKING, count_lines

TAG = re.compile("<[^>]*>")
Mapper = Callable[[float], float]


def copied(figure: go.Figure) -> go.Figure:
    """A copy whose arrays are arrays. In a figure that was read from JSON they are base64."""
    return go.Figure(_decoded(figure.to_dict()))


def _decoded(value: Any) -> Any:
    if isinstance(value, list):
        return [_decoded(each) for each in value]
    if not isinstance(value, dict):
        return value
    if "bdata" not in value:
        return {key: _decoded(each) for key, each in value.items()}
    flat = np.frombuffer(base64.b64decode(value["bdata"]), value["dtype"])
    return flat.reshape([int(size) for size in str(value.get("shape", -1)).split(",")])


def axis_of(figure: go.Figure, name: str) -> Any:
    """The axis that a trace calls "x2" or "y". It is added to the layout if it is not there."""
    key = f"{name[0]}axis{name[1:]}"
    return figure.layout.update({key: {}})[key]


def axes(figure: go.Figure, letter: str) -> dict[str, Any]:
    """The "x" or the "y" axes, by the names that traces call them."""
    used = [trace[f"{letter}axis"] or letter for trace in figure.data if "xaxis" in trace]
    listed = [key.replace("axis", "") for key in figure.layout.to_plotly_json() if key[:5] == f"{letter}axis"]
    return {name: axis_of(figure, name) for name in dict.fromkeys(used + listed)}


def colour_scales(figure: go.Figure) -> list[tuple[Any, list[Any]]]:
    """Each thing that turns numbers to colours (a trace, a marker or a colour axis), with its traces."""
    found: dict[Any, tuple[Any, list[Any]]] = {}
    for trace in figure.data:
        owner = trace.marker if "marker" in trace and "colorbar" in trace.marker else trace
        if "colorbar" in owner and (owner is trace or _colours(trace).dtype.kind in "fiu"):
            scale = figure.layout.update({owner.coloraxis: {}})[owner.coloraxis] if owner.coloraxis else owner
            found.setdefault(owner.coloraxis or id(trace), (scale, []))[1].append(trace)
    return list(found.values())


def colour_values(traces: list[Any]) -> np.ndarray:
    """The finite numbers that these traces show as colours. Those of a 2D histogram are not known."""
    values = np.hstack([_colours(trace).astype(float) for trace in traces])
    return values[np.isfinite(values)]


def _colours(trace: Any) -> np.ndarray:
    if "colorbar" in trace:
        return np.ravel(getattr(trace, "z", np.nan))
    return np.ravel(trace.marker["colors" if "colors" in trace.marker else "color"])


def colour_bars(figure: go.Figure) -> list[tuple[Any, list[Any]]]:
    """Each colour bar that is shown, with its traces. A marker's is shown only on request."""
    return [
        (scale.colorbar, traces)
        for scale, traces in colour_scales(figure)
        if scale.showscale
        or (scale.showscale is None and (scale.plotly_name != "marker" or scale.colorbar.to_plotly_json()))
    ]


def legends(figure: go.Figure) -> dict[str, list[Any]]:
    """The traces and shapes that each legend lists."""
    traces = [each for each in figure.data if "showlegend" in each and each.showlegend is not False]
    listed = [each for each in traces if each.showlegend or "colorscale" not in each]
    listed += [shape for shape in figure.layout.shapes if shape.showlegend]
    wanted = len(listed) > 1 or any(each.showlegend or each.type == "pie" for each in listed)
    found: dict[str, list[Any]] = {}
    for each in listed if figure.layout.showlegend or (figure.layout.showlegend is None and wanted) else []:
        found.setdefault(each.legend or "legend", []).append(each)
    return found


def stretch(old: Any, new: Any, whole: float) -> Mapper:
    """A map of fractions that takes the pixels `old`, which span their paper, to `new` on a paper of `whole`.

    What lies outside keeps its distance in pixels.
    """

    def to(fraction: float) -> float:
        pixel = fraction * old[-1]
        outside = pixel - np.clip(pixel, 0, old[-1])
        return round(float(np.interp(pixel, old, new) + outside) / float(whole), 6)

    return to


def move(figure: go.Figure, letter: str, to: Mapper) -> None:
    """Map every "x", or every "y", that is a fraction of the paper. To move across, colour bars must lie."""
    layout = figure.layout
    for axis in axes(figure, letter).values():
        axis.domain = [to(end) for end in axis.domain or (0, 1)]
    for axis in axes(figure, "y" if letter == "x" else "x").values():
        axis.position = to(axis.position or 0) if axis.anchor == "free" else None
    for each in (*figure.data, *(layout[key] for key in layout.to_plotly_json())):
        if hasattr(getattr(each, "domain", None), "x"):  # a pie or a 3D plot has a box where others have axes
            each.domain[letter] = [to(end) for end in each.domain[letter] or (0, 1)]
    for bar, _ in colour_bars(figure):
        middle = 0.5 if bar[letter] is None else bar[letter]
        bar[letter] = to(middle)
        if letter == "x" and bar.lenmode != "pixels":
            bar.len = to(middle + (bar.len or 1) / 2) - to(middle - (bar.len or 1) / 2)
    for name in legends(figure):
        layout[name][letter] = to(layout[name][letter] or 0)
    for item in (*layout.annotations, *layout.shapes, *layout.images):
        if item[f"{letter}ref"] == "paper":
            _move_item(item, letter, to)


def _move_item(item: Any, letter: str, to: Mapper) -> None:
    if f"size{letter}" in item:  # an image
        item[f"size{letter}"] = (item[f"size{letter}"] or 0) * (to(1) - to(0))
    if "path" not in item:
        item[letter] = to(0.5 if item[letter] is None else item[letter])
    elif item.path or item[f"{letter}sizemode"] == "pixel":
        raise ValueError("A path, or a shape sized in pixels, cannot leave its paper; tie it to the axes.")
    else:
        item.update({end: to(item[end]) for end in (f"{letter}0", f"{letter}1")})


def text_width(markup: Any) -> float:
    """About what its longest line takes in Helvetica."""

    def ems(letter: str) -> float:
        if letter in " .,:;!'|()[]/fijlrtI":
            return 0.3
        return 0.95 if letter in "%@mwMW…→" or letter > "−" else 0.7 if letter.isupper() else 0.56

    lines = (html.unescape(TAG.sub("", line)) for line in str(markup).split("<br>"))
    return FONT_SIZE * max(sum(map(ems, line)) for line in lines)


def text_height(markup: str | None) -> int:
    return LINE_HEIGHT * count_lines(markup) if markup else 0


def wrapped(markup: str | None, pixels: float) -> str | None:
    """`markup` with a line break in place of each space at which a line would grow past `pixels`."""
    if not markup or text_width(markup) <= pixels:
        return markup
    text, *words = re.split(" (?![^<]*>)", markup)
    for word in words:
        line = f"{text.rpartition('<br>')[2]} {word.partition('<br>')[0]}"
        text += f"{' ' if text_width(line) <= pixels else '<br>'}{word}"
    return text


def thin_ticks(axis: Any, pixels: float) -> None:
    """On an axis `pixels` long, keep as many of the labels as fit side by side, counting from the last."""
    if axis.tickvals is not None and axis.ticktext is not None and len(axis.ticktext):
        step = math.ceil(len(axis.ticktext) * label_room(axis) / max(pixels, 1) - 1e-9)
        axis.tickvals, axis.ticktext = axis.tickvals[::-step][::-1], axis.ticktext[::-step][::-1]


def label_room(axis: Any) -> float:
    """The length of an x axis that each of its named ticks needs, if they are evenly spaced."""
    if axis.tickangle:
        return FONT_SIZE * max(count_lines(str(label)) for label in axis.ticktext)
    widths = [text_width(label) for label in axis.ticktext]
    return max(map(sum, pairwise(widths)), default=2 * widths[0]) / 2 + 3


def drop_working_titles(figure: go.Figure) -> None:
    """Remove them, and the room that they took."""
    layout = figure.layout
    room = sum(text_height(note.text) for note in layout.annotations if note.name == WORKING and note.y == 1)
    layout.annotations = [note for note in layout.annotations if note.name != WORKING]
    if room and layout.height and (layout.margin.t or 0) > room:
        layout.update(height=layout.height - room, margin_t=layout.margin.t - room)
