"""Several figures as the lettered panels of one."""

import re
from collections.abc import Sequence
from numbers import Real
from string import ascii_lowercase
from typing import Any

import numpy as np
import plotly.graph_objects as go
from plotly.basedatatypes import BaseFigure

from workbench.plots import colour, parts
from workbench.plots.panel import USUAL_WIDTH, Panel
from workbench.plots.theme import canvas, check_known, escape
from workbench.plots.venues import LEAST

PAGE, COLUMN = 640, 344  # the narrowest of the venues, in pixels. On a wider page the plots grow.
GAP, EDGE = 14, 5  # after a panel, and around it
MOST_STRETCH = 1.75  # of a plot's height, to match its neighbours'
SUBPLOT = re.compile(r"(xaxis|yaxis|coloraxis|legend|scene|polar|ternary|smith|geo|map)(\d*)")
REFERENCE = re.compile(r"(x|y|coloraxis|legend|scene|polar|ternary|smith|geo|map)(\d*)( domain)?")
REFERRING = {"xaxis", "yaxis", "coloraxis", "legend", "scene", "geo", "subplot", "xref", "yref", "axref"}
REFERRING |= {"ayref", "anchor", "overlaying", "matches", "scaleanchor"}


def panels(
    figures: Sequence[Any],
    *,
    columns: int | None = None,
    titles: Sequence[str] | None = None,
    letters: bool = True,
    share: str | Sequence[str] = (),
) -> go.Figure:
    """One ordinary figure that holds copies of several, each with its colour bar, labels and legend.

    Args:
        figures: plotly figures, or results that have one.
        columns: how many stand side by side. By default as many as fit a page, up to three.
        titles: text to follow each letter. By default a figure's `layout.title`; working titles are dropped.
        letters: mark the panels (a), (b) and so on.
        share: "x", "y", "colour", or a list of them. Axes or colour bars of one title get one scale.
    """
    if not isinstance(figures, list | tuple) or not 0 < len(figures) <= len(ascii_lowercase):
        raise ValueError("Panels are made from a list of 1 to 26 figures.")
    if titles is not None and (isinstance(titles, str) or len(titles) != len(figures)):
        raise ValueError(f"There are {len(figures)} panels; give a list with a title for each.")
    if columns is not None:
        check_known("The number of columns", columns, range(1, len(ascii_lowercase) + 1))
    shared = list(share) if isinstance(share, list | tuple) else [share]
    for kind in shared:
        check_known("The scale to share", kind, ["x", "y", "colour", "color"])
    flat = [Panel(figure_of(each, "A panel")) for each in figures]
    sources, widest = [panel.figure for panel in flat], max(panel.left for panel in flat)
    for number, panel in enumerate(flat):
        title = escape(titles[number]) if titles else panel.figure.layout.title.text or ""
        panel.heading = f"<b>({ascii_lowercase[number]})</b> {title}".strip() if letters else title
        if "y" in shared:  # any panel may now have the longest labels
            panel.left = widest
    if {"colour", "color"} & set(shared):
        _share_colours(sources)
    figure = _merge(_arrange(_rows(flat, columns)), sources)
    for letter in {"x", "y"} & set(shared):
        _share_axes(figure, letter)
    return figure


def figure_of(thing: Any, wanted: object) -> go.Figure:
    if isinstance(thing, BaseFigure):
        return thing
    if callable(getattr(thing, "figure", None)):
        return thing.figure()
    raise ValueError(f"{wanted} would hold a figure, but a {type(thing).__name__} has none; give one.")


def _rows(flat: list[Panel], columns: int | None) -> list[list[Panel]]:
    most, rows = columns or (2 if len(flat) == 4 else 3), [flat[:1]]
    for panel in flat[1:]:
        if len(rows[-1]) < most and (columns or _sizes([[*rows[-1], panel]]).sum() <= PAGE):
            rows[-1].append(panel)
        else:
            rows.append([panel])
    return rows


def _sizes(rows: list[list[Panel]]) -> np.ndarray:
    """For each column of these rows: the room on its left, its plot's least width, and the room after it."""
    sizes = [[(each.left + EDGE, each.width, each.right + GAP) for each in row] for row in rows]
    return np.max(sizes, axis=0).astype(float)


def _edges(row: list[Panel], rows: list[list[Panel]], page: int) -> np.ndarray:
    """Where each plot of `row` begins and ends. Rows of one length line up, if there is room for that."""
    sizes = _sizes([other for other in rows if len(other) == len(row)])
    sizes = sizes if sizes.sum() <= page else _sizes([row])
    if (spare := page - sizes[:, ::2].sum() - LEAST * len(row)) < 0:
        raise ValueError(f"The labels of {len(row)} panels leave no room for their plots; use fewer columns.")
    equal = sizes[:, 1].max() <= LEAST + spare / len(row)
    sizes[:, 1] = LEAST + spare * (1 / len(row) if equal else sizes[:, 1] / sizes[:, 1].sum())
    for panel, left in zip(row, sizes[:, 0], strict=True):
        panel.left = left - EDGE  # so that the letters line up too
    return np.cumsum(sizes).reshape(-1, 3)[:, :2]


def _arrange(rows: list[list[Panel]]) -> go.Figure:
    """Move each panel to its place, and return the empty figure that they fit."""
    longest = max(rows, key=len)
    page = COLUMN if len(longest) == 1 and _sizes(rows).sum() <= COLUMN else PAGE
    across: dict[Panel, np.ndarray] = {}  # where each plot begins and ends, in pixels from the left
    down: dict[Panel, np.ndarray] = {}  # and from the top
    height, bands = 0.0, []
    for row in rows:
        across.update(zip(row, _edges(row, rows, page), strict=True))
        for panel in row:
            panel.fit(np.ptp(across[panel]))
        top, tallest = height + max(each.above for each in row) + EDGE, max(each.height for each in row)
        down |= {each: np.array([top, top + min(tallest, MOST_STRETCH * each.height)]) for each in row}
        bands += [top, top + tallest]
        height = max(down[panel][1] + panel.below for panel in row) + EDGE
    left, right, top, bottom = np.min([*across.values()]), np.max([*across.values()]), bands[0], bands[-1]
    for panel in across:
        parts.move(panel.figure, "x", parts.stretch([0, USUAL_WIDTH], across[panel] - left, right - left))
        upwards = bottom - down[panel][::-1]
        parts.move(panel.figure, "y", parts.stretch([0, panel.height], upwards, bottom - top))
    figure = canvas(round(height), wide=page == PAGE)
    margin = {"l": round(left), "r": round(page - right), "t": round(top), "b": round(height - bottom)}
    edges = np.r_[left, np.ravel([across[panel] for panel in longest])[1:-1], right]
    plots = {"plots_x": (edges - left).tolist(), "plots_y": (bottom - np.flip(bands)).tolist()}
    return figure.update_layout(margin=margin, meta=figure.layout.meta | plots)  # for `venues.keep_room`


def _merge(figure: go.Figure, sources: list[go.Figure]) -> go.Figure:
    """Add the sources' parts, with their axes and legends numbered on from the last source's."""
    taken: dict[str, int] = {}
    _agree_on_bars(figure, sources)
    data, layout = [], figure.layout.to_plotly_json()
    for number, source in enumerate(sources):
        listed = [entry for entries in parts.legends(source).values() for entry in entries]
        for each in (*source.select_traces(lambda trace: "showlegend" in trace), *source.layout.shapes):
            each.showlegend = any(each is entry for entry in listed)
            each.legend = each.legend or "legend" if each.showlegend else None
            each.legendgroup = each.legendgroup and f"{number} {each.legendgroup}"
        own = source.layout.to_plotly_json()
        data += [_renumbered(trace.to_plotly_json(), taken) for trace in source.data]
        for key in ("annotations", "shapes", "images"):
            layout[key] = layout.get(key, []) + [_renumbered(each, taken) for each in own.get(key, [])]
        counts = dict(taken)
        for found in filter(None, map(SUBPLOT.fullmatch, own)):
            kind = re.sub("^([xy])axis", r"\1", found[1])
            place = taken.get(kind, 0) + int(found[2] or 1)
            layout[f"{found[1]}{place if place > 1 else ''}"] = _renumbered(own[found[0]], taken)
            counts[kind] = max(counts.get(kind, 0), place)
        taken = counts
    return go.Figure(data, layout)


def _renumbered(part: dict[str, Any], taken: dict[str, int]) -> dict[str, Any]:
    changed = {}
    for key, value in part.items():
        if key in REFERRING and isinstance(value, str) and (found := REFERENCE.fullmatch(value)):
            place = taken.get(found[1], 0) + int(found[2] or 1)
            value = f"{found[1]}{place if place > 1 else ''}{found[3] or ''}"
        changed[key] = _renumbered(value, taken) if isinstance(value, dict) else value
    return changed


def _agree_on_bars(figure: go.Figure, sources: list[go.Figure]) -> None:
    """A figure has one way to stack bars, so each source's own way is written into its traces."""
    bars = [[each for each in source.data if each.type in ("bar", "histogram")] for source in sources]
    modes = [source.layout.barmode or "group" for source in sources]
    several = [mode for mode, own in zip(modes, bars, strict=True) if len(own) > 1]
    stacked = [mode for mode in several if mode in ("stack", "relative")]
    for number, (source, mode, own) in enumerate(zip(sources, modes, bars, strict=True)):
        overlaid = stacked and mode == "overlay" and len(own) > 1
        if source.layout.barnorm or (overlaid and any(each.type == "histogram" for each in own)):
            raise ValueError(
                "One figure cannot hold normalised bars beside others, or overlaid histograms beside stacked "
                f"bars; work out the heights for panel {number + 1}, and draw them with go.Bar."
            )
        for place, trace in enumerate(own):
            trace.offsetgroup = f"{number} {trace.offsetgroup or place * (mode == 'group')}"
            if overlaid and trace.base is None:
                trace.base = 0
        for name in ("bargap", "boxmode", "violinmode"):
            figure.layout[name] = source.layout[name] if figure.layout[name] is None else figure.layout[name]
    figure.layout.barmode = stacked[0] if stacked else "group"


def _alike(titled: list[tuple[Any, Any]], what: str) -> list[list[Any]]:
    groups = [[each for own, each in titled if own == title] for title in dict(titled)]
    if all(len(group) < 2 for group in groups):
        raise ValueError(f"No two {what} have the same title, so none share a scale; give them one title.")
    return [group for group in groups if len(group) > 1]


def _share_axes(figure: go.Figure, letter: str) -> None:
    own = {name: axis for name, axis in parts.axes(figure, letter).items() if not axis.matches}
    for names in _alike([(axis.title.text, name) for name, axis in own.items()], f"{letter} axes"):
        ranges, ends = [own[name].range for name in names], None
        if all(ranges):
            ends = sorted([np.min(ranges), np.max(ranges)], reverse=bool(ranges[0][0] > ranges[0][1]))
        step = max((own[name].dtick for name in names if isinstance(own[name].dtick, Real)), default=None)
        for name in names:
            own[name].update(range=ends, dtick=step, matches=names[0], overwrite=True)
        own[names[0]].matches = None


def _share_colours(sources: list[go.Figure]) -> None:
    found = [each for source in sources for each in parts.colour_scales(source)]
    # The grey that covers some cells is no scale of numbers.
    found = [(scale, own) for scale, own in found if own[0].name != "Luck" and parts.colour_values(own).size]
    for group in _alike([(scale.colorbar.title.text, (scale, own)) for scale, own in found], "colour bars"):
        values = parts.colour_values([trace for _, own in group for trace in own])
        colour.share([scale for scale, _ in group], values)
