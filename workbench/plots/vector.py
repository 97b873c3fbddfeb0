"""Heat maps as vector shapes.

Plotly draws a heat map as a bitmap with one pixel a cell, which some PDF viewers blur. A bar for each cell
looks the same, takes the same colour scale, and stays a rectangle in SVG and PDF.
"""

from typing import Any

import numpy as np
import plotly.graph_objects as go
from numpy.typing import NDArray

from workbench.plots.parts import axis_of, copied


def with_vector_cells(figure: go.Figure) -> go.Figure:
    """A copy of `figure` in which every plain heat map is made of rectangles."""
    copy = copied(figure)
    traces = [_cells(each, copy) if _is_plain(each, copy) else each for each in copy.data]
    return go.Figure(traces, copy.layout)


def _is_plain(trace: Any, figure: go.Figure) -> bool:
    """A heat map of rows and columns. Named cells get numbers, so nothing else may be placed by name."""
    if trace.type != "heatmap" or np.ndim(trace.z) != 2 or trace.transpose:
        return False
    others = [each for each in figure.data if "xaxis" in each and each.type != "heatmap"]
    for letter in (letter for letter in "xy" if _is_named(trace[letter])):
        used = [each[f"{letter}axis"] or letter for each in others]
        used += [each[f"{letter}ref"] or letter for each in figure.layout.annotations + figure.layout.shapes]
        if (trace[f"{letter}axis"] or letter) in used:
            return False
    return True


def _is_named(places: Any) -> bool:
    return places is not None and not np.issubdtype(np.asarray(places).dtype, np.number)


def _cells(heatmap: go.Heatmap, figure: go.Figure) -> go.Bar:
    values = np.asarray(heatmap.z, dtype=float)
    x_edges = _edges(heatmap, "x", values.shape[1], figure)
    y_edges = _edges(heatmap, "y", values.shape[0], figure)
    rows, columns = np.nonzero(np.isfinite(values))
    colours = {"color": values[rows, columns], "coloraxis": heatmap.coloraxis}
    if not heatmap.coloraxis:
        colours |= {"colorscale": heatmap.colorscale, "reversescale": heatmap.reversescale}
        colours |= {"cmin": heatmap.zmin, "cmid": heatmap.zmid, "cmax": heatmap.zmax}
    # An outline in the cell's own colour closes the hairline that viewers leave between neighbours.
    marker = colours | {"line": colours | {"width": 0.5}}
    if not heatmap.coloraxis:
        marker |= {"showscale": heatmap.showscale is not False, "colorbar": heatmap.colorbar.to_plotly_json()}
    widths = np.abs(np.diff(x_edges))[columns]
    return go.Bar(
        x=(x_edges[columns] + x_edges[columns + 1]) / 2,
        width=widths,
        offset=-widths / 2,  # with an offset and a base, a bar is neither grouped nor stacked
        base=y_edges[rows].tolist(),
        y=np.diff(y_edges)[rows],
        xaxis=heatmap.xaxis,
        yaxis=heatmap.yaxis,
        marker=marker,
        showlegend=False,
        text=np.asarray(heatmap.text)[rows, columns] if np.ndim(heatmap.text) == 2 else None,
        texttemplate=(heatmap.texttemplate or "").replace("%{z", "%{marker.color"),
        textposition="inside" if heatmap.texttemplate else "none",
        textfont={"size": heatmap.textfont.size, "color": heatmap.textfont.color},
        textangle=0,
        insidetextanchor="middle",
        constraintext="none",
    )


def _edges(heatmap: go.Heatmap, letter: str, count: int, figure: go.Figure) -> NDArray[np.float64]:
    """Where the cells begin and end along one axis. Named cells are numbered, with their names as ticks."""
    axis, given = axis_of(figure, heatmap[f"{letter}axis"] or letter), heatmap[letter]
    if given is None:
        places = (heatmap[f"{letter}0"] or 0) + (heatmap[f"d{letter}"] or 1) * np.arange(count, dtype=float)
    elif not _is_named(given):
        places = np.asarray(given, dtype=float)
    else:
        places = np.arange(count, dtype=float)
        axis.update(type="linear", tickvals=places, ticktext=[str(label) for label in given])
    if len(places) == count:
        steps = np.diff(places) if count > 1 else np.ones(1)
        places = np.append(places - np.append(steps[0], steps)[:count] / 2, places[-1] + steps[-1] / 2)
    if axis.range is None:
        span = [places.min(), places.max()]
        axis.update(range=span[::-1] if axis.autorange == "reversed" else span, autorange=False)
    return places
