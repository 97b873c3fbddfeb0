"""One figure, made ready for a grid: its legend and colour bars go underneath, and its margins are known."""

from typing import Any

import numpy as np
import plotly.graph_objects as go
from plotly.colors import qualitative

from workbench.plots import colour, parts
from workbench.plots.parts import axes, colour_bars, legends, text_height, text_width, wrapped
from workbench.plots.theme import FONT_SIZE, meta_of

NARROWEST, USUAL_HEIGHT, USUAL_WIDTH = 110, 240, 400  # of a plot, without its labels
BAR, ENTRY, PRINTED_CELL, TITLE_GAP = 24, 19, 30, 8
HEADING = {"xref": "paper", "x": 0, "xanchor": "left", "yref": "paper", "y": 1, "yanchor": "bottom"}
PLOTS = ("polar", "ternary", "smith", "map")


class Panel:
    """Sizes are in pixels. `left`, `right`, `above` and `below` are the room outside the plot."""

    def __init__(self, source: go.Figure) -> None:
        self.figure = figure = parts.copied(source)
        parts.drop_working_titles(figure)
        _state_defaults(figure)
        layout, margin = figure.layout, figure.layout.margin
        outside = (margin.t or 12) + (margin.b or 48)
        self.height = max(layout.height - outside, 60) if layout.height else USUAL_HEIGHT
        self.left, self.right = self._room("y", "left"), self._room("y", "right")
        self.across, self.heading = axes(figure, "x"), ""
        needs = [self._needs(name, axis) / _share(axis) for name, axis in self.across.items()]
        wide = meta_of(layout).get("width") == "page"
        self.width = float(max([USUAL_WIDTH if wide else NARROWEST, *needs]))

    def fit(self, width: float) -> None:
        """Wrap and thin the text for a plot of this width, and put the keys under it."""
        figure = self.figure
        for name, axis in self.across.items():
            length = width * _share(axis)
            axis.title.text = wrapped(axis.title.text, length + 30)
            labels = [text_width(label) + 6 for label in self._labels(name, axis)] or [1]
            if axis.tickangle is None:
                axis.tickangle = -90 if self._named(name, axis) and max(labels) * len(labels) > length else 0
            axis.nticks = min(axis.nticks or 8, max(3, int(length / max(labels))))
            if isinstance(axis.dtick, int | float) and axis.range and axis.type != "date":
                axis.dtick *= int(np.ceil(np.ptp(axis.range) / axis.dtick * max(labels) / length))
            parts.thin_ticks(axis, length)
        titles = [note for note in figure.layout.annotations if note.yref == "paper" and (note.y or 0) >= 1]
        for note in titles:
            note.text = wrapped(note.text, width / sum(other.yshift == note.yshift for other in titles))
        rises = [text_height(note.text) + (note.yshift or 0) + (note.y - 1) * self.height for note in titles]
        self.above = max([self._room("x", "top"), *rises])
        if heading := wrapped(self.heading, self.left + width):
            shifts = {"xshift": -self.left, "yshift": self.above + 2}
            figure.add_annotation(HEADING | shifts, text=heading, align="left", showarrow=False)
            self.above += text_height(heading)
        self.below = self._room("x", "bottom")
        self.below += self._lay_bars(width)
        self.below += self._lay_legends(width)

    def _lay_bars(self, width: float) -> float:
        """Put each colour bar under its plots, one below another, and return the height that they take."""
        depths: dict[tuple[float, float], float] = {}
        for bar, traces in colour_bars(self.figure):
            if bar.orientation == "h" and bar.y is not None and bar.y >= 0:
                continue  # its figure has found it a place
            under = [self.across[each.xaxis].domain or (0, 1) for each in traces if "xaxis" in each]
            ends = (np.min(under), np.max(under)) if under else (0, 1)
            if bar.orientation == "h" and bar.x and bar.len:  # it may serve more plots than its own
                ends = (bar.x - bar.len / 2, bar.x + bar.len / 2)
            colour.lay_down(bar, ends, -(self.below + depths.get(ends, 0) + 6) / self.height)
            if bar.tickvals is None:
                bar.update(_few_ticks(bar, parts.colour_values(traces)))
            bar.title.update(text=wrapped(bar.title.text, width * bar.len + 20), font_size=FONT_SIZE)
            ticks = max(map(text_height, bar.ticktext or ["0"]))
            depths[ends] = depths.get(ends, 0) + BAR + ticks + text_height(bar.title.text)
        return max(depths.values(), default=0)

    def _lay_legends(self, width: float) -> float:
        heights, found = [0.0], legends(self.figure)
        for name, entries in found.items():
            legend = self.figure.layout.update({name: {}})[name]
            inside = all(at is not None and 0 <= at <= 1 for at in (legend.x, legend.y))
            if inside and "container" not in (legend.xref, legend.yref):
                continue
            for entry in entries:
                entry.name = wrapped(entry.name, self.left + width - 44)
            names = [label for each in entries for label in _entries(each)]
            indent = 0 if max(map(text_width, names)) + 44 < width else -self.left / USUAL_WIDTH
            legend.update(x=legend.x if len(found) > 1 and legend.x else indent, xref="paper", xanchor="left")
            legend.update(y=-self.below / self.height, yref="paper", yanchor="top")
            legend.update(orientation="v", tracegroupgap=0, bgcolor="rgba(0,0,0,0)")
            lines = sum(max(ENTRY, text_height(name)) + 1 for name in names)
            heights.append(lines + 1.2 * text_height(legend.title.text) + 10)
        return max(heights)

    def _room(self, letter: str, side: str) -> float:
        """What the tick labels and titles take on one side."""
        rooms, far = [0.0], side in ("right", "top")
        for name, axis in axes(self.figure, letter).items():
            if axis.visible is False or (axis.side in ("right", "top")) != far:
                continue
            labels = self._labels(name, axis)
            upright = letter == "y" or axis.tickangle
            ticks = max(map(text_width if upright else text_height, labels), default=0)
            rooms.append(ticks + 6 + (text_height(axis.title.text) + TITLE_GAP) * bool(axis.title.text))
        return max(rooms)

    def _named(self, name: str, axis: Any) -> list[str]:
        """An axis's labels, if they are words that the figure gives."""
        if axis.ticktext is not None:
            return list(map(str, axis.ticktext))
        values = self._values(name)
        return [] if axis.type == "date" else list(dict.fromkeys(v for v in values if isinstance(v, str)))

    def _labels(self, name: str, axis: Any) -> list[str]:
        """Its labels, or for numbers one that is as long as plotly's will be."""
        if axis.showticklabels is False:
            return []
        if named := self._named(name, axis):
            return named
        numbers = [each for each in self._values(name) if isinstance(each, int | float) and np.isfinite(each)]
        numbers = list(axis.range) if axis.range and None not in axis.range else numbers
        if axis.type in ("log", "date") or not numbers or not np.ptp(numbers):
            return ["0.001"]
        scale = 100 if "%" in (axis.tickformat or "") else 1
        decimals = max(0, -int(np.floor(np.log10(scale * np.ptp(numbers) / 5))))  # plotly's step is no finer
        return [f"{scale * end:.{decimals}f}{'%%' * (scale > 1)}" for end in (min(numbers), max(numbers))]

    def _values(self, name: str) -> list[Any]:
        letter = name[0]
        own = [each for each in self.figure.data if letter in each and "xaxis" in each]
        given = [each[letter] for each in own if (each[f"{letter}axis"] or letter) == name]
        return [value for each in given if each is not None for value in np.ravel(each).tolist()]

    def _needs(self, name: str, axis: Any) -> float:
        """The length at which an x axis shows every label, and a heat map every printed value."""
        maps = [each for each in self.figure.select_traces({"type": "heatmap"}) if each.texttemplate]
        printed = [PRINTED_CELL * np.shape(each.z)[-1] for each in maps if (each.xaxis or "x") == name]
        named = axis.ticktext is not None and len(axis.ticktext) * parts.label_room(axis)
        return max([NARROWEST / 2, named, FONT_SIZE * len(self._named(name, axis)), *printed])


def _share(axis: Any) -> float:
    return float(np.ptp(axis.domain or (0, 1)))


def _few_ticks(bar: Any, values: np.ndarray) -> dict[str, Any]:
    scale, letter = bar.parent, "z" if "zmin" in bar.parent else "c"
    low, high = scale[f"{letter}min"], scale[f"{letter}max"]
    if None in (low, high):
        low, high = (values.min(), values.max()) if values.size else (0, 0)
    return colour.centred_ticks({"zmin": low, "zmax": high, "zmid": bar.tick0 or 0}, 1) if low < high else {}


def _entries(listed: Any) -> list[str]:
    if listed.type != "pie":
        return [listed.name or "trace"]
    return list(dict.fromkeys(map(str, listed.values if listed.labels is None else listed.labels)))


def _state_defaults(figure: go.Figure) -> None:
    """Write out what plotly would take from the template or from a part's number, which both change."""
    layout, template = figure.layout, figure.layout.template
    colours = layout.colorway or template.layout.colorway or qualitative.Plotly
    for number, trace in enumerate(figure.data):
        if "xaxis" in trace:
            trace.update(xaxis=trace.xaxis or "x", yaxis=trace.yaxis or "y")
        elif key := next((key for key in ("scene", "geo", "subplot") if key in trace), None):
            trace[key] = trace[key] or next((kind for kind in PLOTS if kind in trace.type), key)
            box = layout.update({trace[key]: {}})[trace[key]].domain
            box.x = box.x or (0, 1)
        plain = "marker" in trace and "color" in trace.marker and trace.marker.color is None
        line_colour = getattr(getattr(trace, "line", None), "color", None)
        if plain and line_colour is None and "colorscale" not in trace:
            trace.marker.color = colours[number % len(colours)]
    for pair in sorted({(trace.xaxis, trace.yaxis) for trace in figure.data if "xaxis" in trace}):
        for own, other in (pair, pair[::-1]):
            axis = parts.axis_of(figure, own)
            axis.anchor = axis.anchor or other
    for scale, _ in parts.colour_scales(figure):
        scale.colorscale = scale.colorscale or template.layout.colorscale.sequential
    for item in (*layout.annotations, *layout.shapes, *layout.images):
        on_paper = "source" in item or not axes(figure, "x")
        item.update({f"{each}ref": item[f"{each}ref"] or ("paper" if on_paper else each) for each in "xy"})
    for axis in (*axes(figure, "x").values(), *axes(figure, "y").values()):
        axis.title.standoff = TITLE_GAP
