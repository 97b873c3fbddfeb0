"""Maps of every attention head: layers upwards, heads across."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from numpy.typing import ArrayLike, NDArray

from workbench.plots import colour, theme
from workbench.plots.colour import CHANGES, LUCK_GREY, ROUNDING, anchored, spanning
from workbench.plots.grids import pivoted
from workbench.plots.parts import text_width
from workbench.plots.theme import GREY, INK, LINE_HEIGHT, escape, flagged, require

Heads = Iterable[Sequence[int]]
ACCURACY = "Validation accuracy"
AXIS_ROOM, BAR_ROOM, LEGEND_ROOM = 48, 64, 28
MOST_TOKENS = 24  # that are named


class Map(NamedTuple):
    title: str | None
    values: NDArray[np.float64]
    scale: dict[str, Any]
    label: str = ACCURACY
    percent: bool = True
    chosen: Heads = ()
    luck: float | None = None  # the level at which the scale turns grey
    grey: NDArray[np.bool_] | None = None  # cells to grey, whatever the scale says
    across: str = "Head"
    column_names: Sequence[str] = ()
    interval: tuple[ArrayLike, ArrayLike] | None = None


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
    return _draw([Map(title, grid, scale, label, percent, chosen, luck)])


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
        luck: for some of the names, the luck level. Cells that do not exceed it are grey, and maps whose
            levels differ each get a bar.
        above_luck: for some of the names, a boolean `[layer, head]` array of the cells that keep colour.
    """
    names, grids = list(maps), _grids(maps.values())
    chosen, luck, above_luck = chosen or {}, luck or {}, above_luck or {}
    if unknown := [name for name in (*chosen, *luck, *above_luck) if name not in maps]:
        raise ValueError(f"Heads are marked for {unknown}, which have no map; use the names {names}.")
    every, row = np.stack(grids), []
    for name, grid in zip(names, grids, strict=True):
        title, level = name, luck.get(name)
        scale = _levels(every, None, centre)
        grey: Any = None if level is None else grid <= level + ROUNDING
        if name in above_luck:
            grey = _grids([grid, above_luck[name]])[1] == 0
        if len(luck) == len(maps):  # the scale itself greys what is under each map's level
            scale = colour.greyed(np.append(every, [*luck.values()]), luck[name], min(luck.values()))
            grey &= grid > luck[name] + ROUNDING
        elif level is not None:
            title, level = f"{name}\nGrey up to {level:.0%}", None
        row.append(Map(title, grid, scale, chosen=chosen.get(name, ()), luck=level, grey=grey))
    if difference:
        if len(grids) < 2:
            raise ValueError("A difference needs two maps; give a second one or leave `difference` off.")
        change = 100 * (grids[1] - grids[0])
        title = f"{names[1]} − {names[0]}"
        row.append(Map(title, change, anchored(change, 0, CHANGES), "Change (points)", False))
    return _draw(row)


def head_maps_from_frame(frame: pd.DataFrame, difference: bool = False) -> go.Figure:
    """`head_maps`, with or without its `difference`, from the columns method, layer, head and accuracy.

    The columns chosen, above_luck and luck are optional. Empty cells mean that a method's luck is not known.
    """
    require(frame, "method", "layer", "head", "accuracy")
    maps, chosen, luck, above_luck = {}, {}, {}, {}
    for name, rows in frame.groupby(frame["method"].astype(str), sort=False):
        maps[name] = head_grid(rows, "accuracy")
        chosen[name] = rows.loc[flagged(rows, "chosen"), ["layer", "head"]].to_numpy()
        known = rows.dropna(axis="columns", how="all")
        if "luck" in known:
            luck[name] = float(rows["luck"].max())
        if "above_luck" in known:
            above_luck[name] = head_grid(rows.assign(above=flagged(rows, "above_luck")), "above")
    return head_maps(maps, chosen=chosen, difference=difference, luck=luck, above_luck=above_luck)


def layer_curve(
    accuracy: ArrayLike, *, luck: float | None = None, majority: float | None = None, title: str | None = None
) -> go.Figure:
    """One probe's `accuracy` at each layer, under a `title`. The plot is grey up to the `luck` level.

    `majority`, the accuracy of always giving the commoner label, is drawn as a line.
    """
    values = _grids([np.asarray(accuracy)[..., None]])[0][:, 0]
    above = np.full(len(values), True) if luck is None else values > luck + ROUNDING
    figure, ends = theme.subplots([title], 290, gap=0), [-0.5, len(values) - 0.5]
    figure.add_scatter(
        y=values,
        mode="lines+markers",
        line={"color": GREY, "width": 1},
        marker={
            "color": np.where(above, theme.BLUE, LUCK_GREY),
            "size": 8,
            "line": {"color": GREY, "width": 1},
        },
        hovertemplate=f"Layer %{{x}}<br>{ACCURACY}: %{{y:.1%}}<extra></extra>",
        showlegend=False,
    )
    shown = list(values)
    for name, level, dash in [("Luck", luck, "dash"), ("Majority label", majority, "dot")]:
        if level is not None:
            line = {"color": INK, "dash": dash, "width": 1.2}
            figure.add_scatter(x=ends, y=[level] * 2, mode="lines", line=line, name=f"{name}, {level:.0%}")
            shown.append(level)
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
    label: str = "Gap restored",
    percent: bool = True,
    interval: tuple[ArrayLike, ArrayLike] | None = None,
) -> go.Figure:
    """How much of the answer comes back with each patched activation.

    Args:
        effect: a `[layer, head]` or `[layer, position]` array, as fractions of the whole gap.
        tokens: a name for each position. Without them, the columns are heads.
        title: text above the map.
        accuracy: a probe map of the same layers, to draw on the left.
        luck: that map's luck level.
        label: the colour bar's title.
        percent: show the values as percentages.
        interval: each cell's lower and upper end, shown on hover.
    """
    (grid,) = _grids([effect])
    if len(tokens) not in (0, grid.shape[1]):
        raise ValueError(f"There are {grid.shape[1]} positions and {len(tokens)} tokens; give one for each.")
    scale, across = spanning(np.append(grid, 0), 0, CHANGES), "Token" if len(tokens) else "Head"
    patched = Map(title, grid, scale, label, percent, across=across, column_names=tokens, interval=interval)
    if accuracy is None:
        return _draw([patched])
    (probed,) = _grids([accuracy])
    if len(probed) != len(grid):
        raise ValueError(f"The maps have {len(probed)} and {len(grid)} layers; compare maps of one model.")
    probes = Map("Probe", probed, _levels(probed, luck), luck=luck)
    if probed.shape[1] == 1:
        probes = probes._replace(across="", column_names=["Whole layer"])
    return _draw([probes, patched]).update_annotations(name=theme.WORKING)


def head_grid(frame: pd.DataFrame, column: str) -> NDArray[np.float64]:
    """One `column` of a `frame` that has a row for each layer and head, as `[layer, head]`. Gaps are NaN."""
    require(frame, "layer", "head", column)
    table = pivoted(frame.astype({"layer": int, "head": int}), "layer", "head", column)
    layers, heads = (range(axis.max() + 1) for axis in table.axes)
    return table.reindex(index=layers, columns=heads).to_numpy(float, copy=True)


def probe_against_causal(accuracy: ArrayLike, effect: ArrayLike, *, luck: float | None = None) -> go.Figure:
    """What can be decoded from each head, beside what shifting it does. Both maps are `[layer, head]`.

    The probes' `accuracy` is grey up to their `luck` level. The signed `effect` is in nats per sigma.
    """
    probed, causal = _grids([accuracy, effect])
    probes = Map("Probe", probed, _levels(probed, luck), luck=luck)
    shifts = Map("Causal effect", causal, anchored(causal, 0, CHANGES), "Effect (nats per σ)", False)
    figure = _draw([probes, shifts])
    correlation = pd.DataFrame({"a": probed.ravel(), "b": causal.ravel()}).corr("spearman").to_numpy()[0, 1]
    shown = "undefined" if np.isnan(correlation) else f"{correlation:.2f}".replace("-", "−")
    above_titles = {"xref": "paper", "x": 0.5, "yref": "paper", "y": 1, "yanchor": "bottom"}
    note = f"Spearman correlation over heads: {shown}"
    figure.add_annotation(above_titles, text=note, yshift=LINE_HEIGHT + 8, showarrow=False)
    return figure.update_layout(margin_t=figure.layout.margin.t + 22, height=figure.layout.height + 22)


def _grids(maps: Iterable[ArrayLike]) -> list[NDArray[np.float64]]:
    grids = [np.asarray(values, dtype=float) for values in maps]
    shapes = sorted({grid.shape for grid in grids})
    if len(shapes) != 1 or len(shapes[0]) != 2 or 0 in shapes[0]:
        raise ValueError(f"Head maps must share one [layer, head] shape, but the shapes given are {shapes}.")
    return grids


def _levels(accuracy: NDArray[np.float64], luck: float | None, centre: float = 0.5) -> dict[str, Any]:
    return spanning(accuracy, centre) if luck is None else colour.greyed(accuracy, luck)


def _draw(row: list[Map]) -> go.Figure:
    layers, widest = len(row[0].values), max(panel.values.shape[1] for panel in row)
    plot_height = int(np.clip(24 * layers, 180, max(300, 6 * layers)))
    tokens = theme.token_axis(row[-1].column_names, MOST_TOKENS)
    token_room = round(max(map(text_width, tokens["ticktext"]), default=0))
    plot_height = max(plot_height, 3 * token_room)
    figure = theme.subplots([panel.title for panel in row], plot_height, gap=0.035, shared_y=True)
    look, axis_room = {"showgrid": False, "mirror": True, "tick0": 0, "tickangle": 0}, AXIS_ROOM
    for column, panel in enumerate(row, 1):
        count, names = panel.values.shape[1], list(panel.column_names)
        places = [escape(name) + f" ({at})" * (count > 1) for at, name in enumerate(names, -count)]
        number = "%{z:.1%}" if panel.percent else "%{z:.3~g}"
        place = "%{customdata}" if names else "head %{x}"
        hover = f"Layer %{{y}}, {place}<br>{escape(panel.label)}: {number}{'%{text}' * bool(panel.interval)}"
        cells = go.Heatmap(z=panel.values, hovertemplate=f"{hover}<extra></extra>", hoverongaps=False)
        cells.update(panel.scale, showscale=False, colorbar_title_text=escape(panel.label, 34))
        cells.update(name=escape(panel.title or ""), customdata=[places] * layers if names else None)
        if panel.interval:
            low, high = _grids([panel.values, *panel.interval])[1:]
            form = " ({:.1%} to {:.1%})" if panel.percent else " ({:.3g} to {:.3g})"
            cells.text = np.where(np.isnan(low), "", np.vectorize(form.format)(low, high))
        figure.add_trace(cells, row=1, col=column)
        ticks: dict[str, Any] = {"dtick": _tick_step(count, most=8 if len(row) == 1 else 14 // len(row) + 1)}
        if count > 1 and names:
            ticks, axis_room = tokens, AXIS_ROOM - LINE_HEIGHT + token_room
        elif names:
            ticks = {"tickvals": [0], "ticktext": [escape(names[0])]}
        figure.update_xaxes(look | ticks, title_text=panel.across, range=[-0.5, count - 0.5], col=column)
    _add_colour_bars(figure, row, -(axis_room + 6) / plot_height)
    for column, panel in enumerate(row, 1):
        _add_marks(figure, panel, column, size=5 if max(layers, widest) > 16 else 8)
    marked = any(trace.showlegend for trace in figure.data)

    figure.update_yaxes(range=[-0.5, layers - 0.5], dtick=_tick_step(layers, most=12), **look)
    lucky = any(panel.luck is not None for panel in row)
    below = axis_room + (BAR_ROOM + LINE_HEIGHT * lucky) * (len(row) > 1)
    return figure.update_layout(
        yaxis_title_text="Layer",
        margin={"l": 48, "b": below + LEGEND_ROOM * marked},
        height=figure.layout.height + below + LEGEND_ROOM * marked,
        legend={"xref": "paper", "x": 0, "yref": "paper", "y": -below / plot_height, "yanchor": "top"},
        showlegend=marked,
        meta=figure.layout.meta | {"plots_y": [0, plot_height]},  # for `venues.keep_room`
    )


def _tick_step(count: int, most: int) -> int:
    return next((step for step in (1, 2, 5, 10, 20, 50) if count <= most * step), 100)


def _add_colour_bars(figure: go.Figure, row: list[Map], top: float) -> None:
    """One bar for each scale and luck level: beside a single map, or else under the panels that share it."""
    said = [(panel.label, f"{panel.luck or 0:.0%}") for panel in row]
    for (label, _), run in groupby(range(len(row)), said.__getitem__):
        sharing = list(run)
        first, narrow = row[sharing[0]], len(sharing) == 1 and len(row) > 1
        bar = colour.colour_bar(label, percent=first.percent)
        if first.luck is None:
            bar |= colour.centred_ticks(first.scale, 1 if narrow else 2)
        else:
            bar |= colour.luck_ticks(first.scale, first.luck, upright=len(row) == 1)
        cells = figure.data[sharing[0]].update(showscale=True, colorbar=bar)
        if len(row) > 1:
            ends = [figure.get_subplot(1, at + 1).xaxis.domain for at in sharing]
            colour.lay_down(cells.colorbar, (ends[0][0], ends[-1][1]), top)


def _add_marks(figure: go.Figure, panel: Map, column: int, size: int) -> None:
    """Grey what is luck, dot the chosen heads, and put a minus on low cells, which print like high ones."""
    if panel.grey is not None and panel.grey.any():
        cover = go.Heatmap(z=np.where(panel.grey, 0.0, np.nan), zmin=0, zmax=1, name="Luck")
        cover.update(colorscale=[LUCK_GREY, LUCK_GREY], showscale=False, hoverinfo="skip")
        figure.add_trace(cover, row=1, col=column)
    layers, heads = panel.values.shape
    chosen = [(int(layer), int(head)) for layer, head in panel.chosen]
    if outside := [pair for pair in chosen if not (0 <= pair[0] < layers and 0 <= pair[1] < heads)]:
        raise ValueError(f"{outside} are outside {layers} layers of {heads} heads; give (layer, head) pairs.")
    centre = panel.scale.get("zmid", panel.scale["zmin"])  # a scale with a luck level has no low side
    reach = max(centre - panel.scale["zmin"], panel.scale["zmax"] - centre)
    low = np.argwhere((panel.values < centre - reach / 4) & (panel.grey is None))
    below = f"Well below {centre:.0%}" if panel.percent else f"Well below {centre:g}"
    dot, minus = {"size": size, "color": "white"}, {"size": size - 1, "symbol": "line-ew"}
    for name, cells, marker in [("Chosen head", np.array(chosen), dot), (below, low, minus)]:
        if len(cells):
            marks = go.Scatter(x=cells[:, 1], y=cells[:, 0], mode="markers", marker=marker, name=name)
            marks.update(marker_line={"color": INK, "width": 1}, hoverinfo="skip")
            theme.add_once(figure, marks, row=1, col=column)
