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
from workbench.plots.panel import Panel
from workbench.plots.theme import canvas, check_known, escape

PAGE, COLUMN = 640, 344  # the narrowest of the venues, in pixels. On a wider page the plots grow.
GAP, EDGE, LEAST = 14, 5, 40  # after a panel, around it, and of its plot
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
    flat = [Panel(figure_of(each, "A panel")) for each in figures]
    for number, panel in enumerate(flat):
        title = escape(titles[number]) if titles else panel.figure.layout.title.text or ""
        panel.heading = f"<b>({ascii_lowercase[number]})</b> {title}".strip() if letters else title
    figure = _merge(_arrange(_rows(flat, columns)), [panel.figure for panel in flat])
    for kind in share if isinstance(share, list | tuple) else [share]:
        check_known("The scale to share", kind, ["x", "y", "colour", "color"])
        if kind in ("x", "y"):
            _share_axes(figure, kind)
        else:
            _share_colours(figure)
    return figure


def figure_of(thing: Any, wanted: object) -> go.Figure:
    if isinstance(thing, BaseFigure):
        return thing
    if callable(getattr(thing, "figure", None)):
        return thing.figure()
    raise ValueError(
        f"{wanted} would hold a figure, but a {type(thing).__name__} has none; give a plotly one."
    )


def squeeze(figure: go.Figure, pixels: float) -> None:
    """Keep the room between panels, on paper that is narrower than a page."""
    meta = figure.layout.meta
    if isinstance(meta, dict) and len(meta.get("plots", ())) > 2 and pixels < PAGE:
        ends, outside = np.array(meta["plots"]), figure.layout.margin.l + figure.layout.margin.r
        steps = np.diff(ends)
        steps[1::2] *= (PAGE - outside) / (pixels - outside)
        if (spare := 1 - steps[1::2].sum()) * (pixels - outside) < LEAST * len(steps[::2]):
            raise ValueError("The panels do not fit side by side in this width; use the page, or columns=1.")
        steps[::2] *= spare / steps[::2].sum()
        moved = [-9, 0, *np.cumsum(steps).round(6), 10]
        parts.move(figure, lambda x: float(np.interp(x, [-9, *ends, 10], moved)), lambda y: y)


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
    return np.cumsum(sizes).reshape(-1, 3)[:, :2]


def _arrange(rows: list[list[Panel]]) -> go.Figure:
    """Move each panel to its place, and return the empty figure that they fit."""
    longest = max(rows, key=len)
    page = COLUMN if len(longest) == 1 and _sizes(rows).sum() <= COLUMN else PAGE
    height, boxes = 0.0, {}
    for row in rows:
        edges = _edges(row, rows, page)
        for panel, (start, end) in zip(row, edges, strict=True):
            panel.fit(end - start)
        top, tallest = height + max(each.above for each in row) + EDGE, max(each.height for each in row)
        for panel, ends in zip(row, edges, strict=True):
            boxes[panel] = (*ends, top + min(tallest, MOST_STRETCH * panel.height), top)
        height = max(boxes[panel][2] + panel.below for panel in row) + EDGE
    (left, _, _, top), (_, right, bottom, _) = np.min([*boxes.values()], 0), np.max([*boxes.values()], 0)
    for panel, box in boxes.items():
        panel.place(np.array(box[:2]) - left, bottom - np.array(box[2:]), (right - left, bottom - top))
    figure = canvas(round(height), wide=page == PAGE)
    gaps = (_edges(longest, rows, page).ravel()[1:-1] - left) / (right - left)
    margin = {"l": round(left), "r": round(page - right), "t": round(top), "b": round(height - bottom)}
    return figure.update_layout(margin=margin, meta=figure.layout.meta | {"plots": [0, *gaps.tolist(), 1]})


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
    stacked = [
        mode for mode, own in zip(modes, bars, strict=True) if mode in ("stack", "relative") and own[1:]
    ]
    for number, (source, mode, own) in enumerate(zip(sources, modes, bars, strict=True)):
        for place, trace in enumerate(own):
            trace.offsetgroup = f"{number} {trace.offsetgroup or place * (mode == 'group')}"
            if stacked and mode == "overlay" and trace.type == "bar" and trace.base is None:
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


def _share_colours(figure: go.Figure) -> None:
    # The grey that covers some cells is no scale of numbers.
    found = [each for each in parts.colour_scales(figure) if each[1][0].hoverinfo != "skip"]
    for group in _alike([(scale.colorbar.title.text, (scale, own)) for scale, own in found], "colour bars"):
        values = parts.colour_values([trace for _, own in group for trace in own])
        colour.share([scale for scale, _ in group], values)
