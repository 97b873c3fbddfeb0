"""Maps of every attention head: layers upwards, heads across."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from numpy.typing import ArrayLike, NDArray

from workbench.plots import colour
from workbench.plots.colour import CHANGES, LUCK_GREY, ROUNDING, anchored, spanning
from workbench.plots.theme import BLUE, GREY, INK, LINE_HEIGHT, escape, flagged, panels, require

Heads = Iterable[Sequence[int]]
ACCURACY = "Validation accuracy"
AXIS_ROOM, BAR_ROOM, LEGEND_ROOM = 48, 64, 28


class Panel(NamedTuple):
    title: str | None
    values: NDArray[np.float64]
    scale: dict[str, Any]
    label: str
    percent: bool
    chosen: Heads = ()
    luck: float | None = None
    """The level at which the scale turns grey."""
    grey: NDArray[np.bool_] | None = None
    """Cells to grey, whatever the scale says."""
    across: str = "Head"
    names: Sequence[str] = ()
    """Of the columns, if they are not numbered from 0."""


def head_map(
    values: ArrayLike,
    *,
    chosen: Heads = (),
    centre: float = 0.5,
    label: str = ACCURACY,
    percent: bool = True,
    title: str | None = None,
    luck: float | None = None,
) -> go.Figure:
    """One value for each head.

    Args:
        values: a `[layer, head]` array.
        chosen: the (layer, head) pairs to dot.
        centre: the value that is drawn white, where there is no `luck`.
        label: the colour bar's title.
        percent: show the values, which are then fractions, as percentages.
        title: text above the map.
        luck: an accuracy to mark on the colour bar. Cells that do not exceed it are grey.
    """
    (grid,) = _grids([values])
    scale = _levels(grid, luck, centre) if centre or luck is not None else anchored(grid, 0, CHANGES)
    return _draw([Panel(title, grid, scale, label, percent, chosen, luck)])


def head_maps(
    maps: Mapping[str, ArrayLike],
    *,
    chosen: Mapping[str, Heads] | None = None,
    centre: float = 0.5,
    difference: bool = False,
    luck: Mapping[str, float] | None = None,
    above_luck: Mapping[str, ArrayLike] | None = None,
) -> go.Figure:
    """Accuracy maps on one colour scale.

    Args:
        maps: a `[layer, head]` array of fractions under each name.
        chosen: for some of the names, the (layer, head) pairs to dot.
        centre: the accuracy that is drawn white, unless every map has a luck level.
        difference: add the second map minus the first, on its own scale.
        luck: for some of the names, the luck level. Cells that do not exceed it are grey.
        above_luck: for some of the names, a boolean `[layer, head]` array of the cells that keep colour.
    """
    names, grids = list(maps), _grids(maps.values())
    chosen, luck, above_luck = chosen or {}, luck or {}, above_luck or {}
    if unknown := [name for name in (*chosen, *luck, *above_luck) if name not in maps]:
        raise ValueError(f"Heads are marked for {unknown}, which have no map; use the names {names}.")
    lowest = min(luck.values()) if len(luck) == len(maps) else None
    scale, row = _levels(np.stack(grids), lowest, centre), []
    for name, grid in zip(names, grids, strict=True):
        grey = grid <= luck[name] + ROUNDING if name in luck else None
        if name in above_luck:
            grey = _grids([grid, above_luck[name]])[1] == 0
        title = f"{name}\nLuck {luck[name]:.0%}" if name in luck else name
        row.append(Panel(title, grid, scale, ACCURACY, True, chosen.get(name, ()), lowest, grey))
    if difference:
        if len(grids) < 2:
            raise ValueError("A difference needs two maps; give a second one or leave `difference` off.")
        change = 100 * (grids[1] - grids[0])
        title = f"{names[1]} − {names[0]}"
        row.append(Panel(title, change, anchored(change, 0, CHANGES), "Change (points)", False))
    return _draw(row)


def head_maps_from_frame(frame: pd.DataFrame, difference: bool = False) -> go.Figure:
    """`head_maps` from a table.

    Args:
        frame: one row per method and head, with method, layer, head, accuracy and, optionally, chosen,
            above_luck and luck. Empty cells in the last two mean that the method's luck is not known.
        difference: add the second method's map minus the first's.
    """
    require(frame, "method", "layer", "head", "accuracy")
    methods = {str(name): rows for name, rows in frame.groupby("method", sort=False)}

    def with_column(column: str) -> Iterable[tuple[str, pd.DataFrame]]:
        return [
            (name, rows) for name, rows in methods.items() if column in rows and rows[column].notna().any()
        ]

    return head_maps(
        {name: head_grid(rows, "accuracy") for name, rows in methods.items()},
        chosen={
            name: rows.loc[flagged(rows, "chosen"), ["layer", "head"]].to_numpy()
            for name, rows in with_column("chosen")
        },
        difference=difference,
        luck={name: float(rows["luck"].max()) for name, rows in with_column("luck")},
        above_luck={
            name: head_grid(rows.assign(above=flagged(rows, "above_luck")), "above")
            for name, rows in with_column("above_luck")
        },
    )


def layer_curve(
    accuracy: ArrayLike, *, luck: float | None = None, majority: float | None = None, title: str | None = None
) -> go.Figure:
    """One probe's accuracy at each layer.

    Args:
        accuracy: a fraction for each layer.
        luck: an accuracy up to which the plot and its points are grey.
        majority: the accuracy of always giving the commoner label, drawn as a line.
        title: text above the plot.
    """
    values = _grids([np.asarray(accuracy)[..., None]])[0][:, 0]
    above = np.full(len(values), True) if luck is None else values > luck + ROUNDING
    figure, ends = panels([title], 290, gap=0), [-0.5, len(values) - 0.5]
    figure.add_scatter(
        y=values,
        mode="lines+markers",
        line={"color": GREY, "width": 1},
        marker={"color": np.where(above, BLUE, LUCK_GREY), "size": 8, "line": {"color": GREY, "width": 1}},
        hovertemplate=f"Layer %{{x}}<br>{ACCURACY}: %{{y:.1%}}<extra></extra>",
        showlegend=False,
    )
    for name, level, dash in [("Luck", luck, "dash"), ("Majority label", majority, "dot")]:
        if level is not None:
            line = {"color": INK, "dash": dash, "width": 1.2}
            figure.add_scatter(x=ends, y=[level] * 2, mode="lines", line=line, name=f"{name}, {level:.0%}")
    shown = np.array([*values, *(level for level in (luck, majority) if level is not None)])
    low, high = np.nanmin(shown) - 0.03, np.nanmax(shown) + 0.03
    if luck is not None:
        figure.add_hrect(low, luck, fillcolor=LUCK_GREY, opacity=0.25, line_width=0, layer="below")
    figure.update_xaxes(title_text="Layer", range=ends, tick0=0, dtick=_tick_step(len(values), most=12))
    return figure.update_yaxes(title_text=ACCURACY, tickformat=".0%", range=[low, high])


def patching_map(
    effect: ArrayLike,
    tokens: Sequence[str] = (),
    *,
    title: str | None = None,
    accuracy: ArrayLike | None = None,
    luck: float | None = None,
) -> go.Figure:
    """How much of the answer comes back with each patched activation.

    Args:
        effect: a `[layer, head]` or `[layer, position]` array, as fractions of the whole gap.
        tokens: a name for each position. Without them, the columns are heads.
        title: text above the map.
        accuracy: a probe map of the same layers, to draw on the left.
        luck: that map's luck level.
    """
    (grid,) = _grids([effect])
    if len(tokens) not in (0, grid.shape[1]):
        raise ValueError(f"There are {grid.shape[1]} positions and {len(tokens)} tokens; give one for each.")
    scale, across = spanning(np.append(grid, 0), 0, CHANGES), "Token" if len(tokens) else "Head"
    row = [Panel(title, grid, scale, "Gap restored", True, across=across, names=tokens)]
    if accuracy is not None:
        (probed,) = _grids([accuracy])
        if len(probed) != len(grid):
            raise ValueError(
                f"The maps have {len(probed)} and {len(grid)} layers; compare maps of one model."
            )
        whole: dict[str, Any] = {"across": "", "names": ["Whole layer"]} if probed.shape[1] == 1 else {}
        row.insert(
            0, Panel("Probe", probed, _levels(probed, luck), ACCURACY, True, luck=luck)._replace(**whole)
        )
    return _draw(row)


def head_grid(frame: pd.DataFrame, column: str) -> NDArray[np.float64]:
    """One column of a table, as `[layer, head]`. A head with no row is NaN.

    Args:
        frame: one row per head, with the columns layer and head.
        column: the name of the column to take.
    """
    require(frame, "layer", "head", column)
    if frame.duplicated(["layer", "head"]).any():
        raise ValueError("The table lists a head twice; give one row for each layer and head.")
    layers, heads = frame["layer"].to_numpy(int), frame["head"].to_numpy(int)
    grid = np.full((layers.max() + 1, heads.max() + 1), np.nan)
    grid[layers, heads] = frame[column]
    return grid


def probe_against_causal(accuracy: ArrayLike, effect: ArrayLike, *, luck: float | None = None) -> go.Figure:
    """What can be decoded from each head, beside what shifting it does.

    Args:
        accuracy: the probes' `[layer, head]` accuracies, as fractions.
        effect: the signed `[layer, head]` effects, in nats per sigma.
        luck: the probes' luck level. Cells that do not exceed it are grey.
    """
    probed, causal = _grids([accuracy, effect])
    ranked = pd.DataFrame({"accuracy": probed.ravel(), "effect": causal.ravel()}).corr("spearman")
    correlation = ranked.to_numpy()[0, 1]
    figure = _draw(
        [
            Panel("Probe", probed, _levels(probed, luck), ACCURACY, True, luck=luck),
            Panel("Causal effect", causal, anchored(causal, 0, CHANGES), "Effect (nats per σ)", False),
        ]
    )
    shown = "undefined" if np.isnan(correlation) else f"{correlation:.2f}".replace("-", "−")
    figure.add_annotation(
        text=f"Spearman correlation over heads: {shown}",
        xref="paper",
        yref="paper",
        x=0.5,
        y=1,
        yanchor="bottom",
        yshift=LINE_HEIGHT + 8,
        showarrow=False,
    )
    return figure.update_layout(margin_t=figure.layout.margin.t + 22, height=figure.layout.height + 22)


def _grids(maps: Iterable[ArrayLike]) -> list[NDArray[np.float64]]:
    grids = [np.asarray(values, dtype=float) for values in maps]
    shapes = sorted({grid.shape for grid in grids})
    if len(shapes) != 1 or len(shapes[0]) != 2 or 0 in shapes[0]:
        raise ValueError(f"Head maps must share one [layer, head] shape, but the shapes given are {shapes}.")
    return grids


def _levels(accuracy: NDArray[np.float64], luck: float | None, centre: float = 0.5) -> dict[str, Any]:
    if luck is not None and not 0 <= luck <= 1:
        raise ValueError(f"luck={luck!r} is not an accuracy; give a fraction from 0 to 1.")
    return spanning(accuracy, centre) if luck is None else colour.greyed(accuracy, luck)


def _draw(row: list[Panel]) -> go.Figure:
    layers, widest = len(row[0].values), max(panel.values.shape[1] for panel in row)
    plot_height = int(np.clip(24 * layers, 180, max(300, 6 * layers)))
    figure = panels([panel.title for panel in row], plot_height, gap=0.035, shared_y=True)
    look, name_room = {"showgrid": False, "mirror": True, "tick0": 0, "tickangle": 0}, 0
    for column, panel in enumerate(row, 1):
        count, number = panel.values.shape[1], "%{z:.1%}" if panel.percent else "%{z:.3~g}"
        place = "%{x}" if panel.names else "head %{x}"
        cells = go.Heatmap(
            z=panel.values,
            name=escape(panel.title or ""),
            hovertemplate=f"Layer %{{y}}, {place}<br>{escape(panel.label)}: {number}<extra></extra>",
            hoverongaps=False,
            showscale=False,
            **panel.scale,
        )
        figure.add_trace(cells, row=1, col=column)
        ticks: dict[str, Any] = {"dtick": _tick_step(count, most=12 if len(row) == 1 else 14 // len(row) + 1)}
        if panel.names:
            shown = range(count)[:: -_tick_step(count, most=24)]
            ticks = {"tickvals": list(shown), "ticktext": [escape(panel.names[at]) for at in shown]}
            if count > 1:
                ticks["tickangle"], name_room = -90, 6 * max(map(len, panel.names))
        figure.update_xaxes(look | ticks, title_text=panel.across, range=[-0.5, count - 0.5], col=column)
    axis_room = AXIS_ROOM + name_room
    _add_colour_bars(figure, row, -(axis_room + 6) / plot_height)
    _add_grey(figure, row)
    marked = _add_marks(figure, row, size=5 if max(layers, widest) > 16 else 8)

    figure.update_yaxes(range=[-0.5, layers - 0.5], dtick=_tick_step(layers, most=12), **look)
    below = axis_room + BAR_ROOM * (len(row) > 1)
    return figure.update_layout(
        yaxis_title_text="Layer",
        margin={"l": 48, "b": below + LEGEND_ROOM * marked},
        height=figure.layout.height + below + LEGEND_ROOM * marked,
        legend={"xref": "paper", "x": 0, "yref": "paper", "y": -below / plot_height, "yanchor": "top"},
        showlegend=marked,
    )


def _tick_step(count: int, most: int) -> int:
    return next((step for step in (1, 2, 5, 10, 20, 50) if count <= most * step), 100)


def _add_colour_bars(figure: go.Figure, row: list[Panel], top: float) -> None:
    """One bar for each scale: beside a single map, or else under the panels that share it."""
    for label in dict.fromkeys(panel.label for panel in row):
        sharing = [index for index, panel in enumerate(row) if panel.label == label]
        first, narrow = row[sharing[0]], len(sharing) == 1 and len(row) > 1
        bar = colour.colour_bar(label, percent=first.percent)
        if first.luck is None:
            bar |= colour.centred_ticks(first.scale, 1 if narrow else 2)
        else:
            bar |= colour.luck_ticks(
                first.scale, first.luck, room=0.3 if narrow else 0.15, upright=len(row) == 1
            )
        if len(row) > 1:
            left = figure.get_subplot(1, sharing[0] + 1).xaxis.domain[0]
            right = figure.get_subplot(1, sharing[-1] + 1).xaxis.domain[1]
            bar["title"]["side"] = "bottom"
            bar |= {"orientation": "h", "x": (left + right) / 2, "len": right - left, "xpad": 10}
            bar |= {"y": top, "yanchor": "top", "tickangle": 0}
        figure.data[sharing[0]].update(showscale=True, colorbar=bar)


def _add_grey(figure: go.Figure, row: list[Panel]) -> None:
    """Cover the cells that are within their own map's luck, but that the shared scale would colour."""
    for column, panel in enumerate(row, 1):
        if panel.grey is not None:
            coloured = panel.values > (-np.inf if panel.luck is None else panel.luck + ROUNDING)
            cover = go.Heatmap(z=np.where(panel.grey & coloured, 0.0, np.nan), zmin=0, zmax=1, name="Luck")
            cover.update(colorscale=[LUCK_GREY, LUCK_GREY], showscale=False, hoverinfo="skip")
            if (panel.grey & coloured).any():
                figure.add_trace(cover, row=1, col=column)


def _add_marks(figure: go.Figure, row: list[Panel], size: int) -> bool:
    """Dot the chosen heads, and put a minus on low cells, which in grey would look like high ones."""
    dot = {"size": size, "color": "white", "line": {"color": INK, "width": 1}}
    minus = {"size": size - 1, "symbol": "line-ew", "line": {"color": INK, "width": 1}}
    listed: set[str] = set()
    for column, panel in enumerate(row, 1):
        centre = panel.scale.get("zmid", panel.scale["zmin"])  # a scale with a luck level has no low side
        reach = max(centre - panel.scale["zmin"], panel.scale["zmax"] - centre)
        low = np.argwhere((panel.values < centre - reach / 4) & (panel.grey is None))
        below = f"Well below {centre:.0%}" if panel.percent else f"Well below {centre:g}"
        for name, cells, marker in [("Chosen head", _checked_heads(panel), dot), (below, low, minus)]:
            if len(cells):
                marks = go.Scatter(x=cells[:, 1], y=cells[:, 0], mode="markers", marker=marker, name=name)
                marks.update(hoverinfo="skip", legendgroup=name, showlegend=name not in listed)
                figure.add_trace(marks, row=1, col=column)
                listed.add(name)
    return bool(listed)


def _checked_heads(panel: Panel) -> NDArray[np.int64]:
    layers, heads = panel.values.shape
    pairs = [(int(layer), int(head)) for layer, head in panel.chosen]
    for layer, head in pairs:
        if not (0 <= layer < layers and 0 <= head < heads):
            raise ValueError(
                f"Head {(layer, head)} is outside {layers} layers of {heads} heads; give (layer, head) pairs."
            )
    return np.array(pairs, dtype=np.int64)
