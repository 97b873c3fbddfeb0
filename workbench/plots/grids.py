"""Small heat maps with their values printed in the cells."""

from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from workbench.plots import theme
from workbench.plots.colour import PALE, PALE_LEVELS, anchored, colour_bar
from workbench.plots.theme import LINE_HEIGHT, canvas, escape, flagged, named_axis, require


def tau_rho(frame: pd.DataFrame) -> go.Figure:
    """MC1 over the tokens probed and averaged, from the columns tau, rho, mc1 and differs."""
    require(frame, "tau", "rho", "mc1", "differs")
    marks = np.select([frame["mc1"] == frame["mc1"].max(), flagged(frame, "differs")], ["*", "†"], "")
    cells = frame.assign(value=frame["mc1"], text=(100 * frame["mc1"]).map("{:.1f}".format) + marks)
    taus, rhos = sorted(frame["tau"].unique()), sorted(frame["rho"].unique())
    figure = _printed_grid(cells, {"tau": taus, "rho": rhos}, "MC1", percent=True, colorscale=PALE)
    key = "* best cell    † below it by more than noise"
    figure.update_xaxes(title_text=f"ρ (tokens in the direction)<br>{key}")
    figure.update_yaxes(title_text="τ (tokens in the probe)")
    return figure.update_layout(height=figure.layout.height + LINE_HEIGHT)


def transfer(
    frame: pd.DataFrame, *, label: str = "ASR", centre: float | None = None, percent: bool = True
) -> go.Figure:
    """What is fitted on one set does on another, from the columns train, test and value.

    The scale is anchored at `centre` where one is given, and otherwise runs up from zero.
    """
    require(frame, "train", "test", "value")
    values = frame["value"].to_numpy(float)
    if centre is None:
        top = np.nanmax(np.append(values, 1 if percent else 0))
        scale = {"colorscale": PALE, "zmin": np.nanmin(np.append(values, 0)), "zmax": top}
    else:
        scale = anchored(values, centre, PALE_LEVELS)
    cells = frame.assign(value=values, text=[f"{100 * v:.0f}" if percent else f"{v:.2f}" for v in values])
    trains, tests = list(frame["train"].unique()), list(frame["test"].unique())
    if set(trains) <= set(tests):  # one order on both axes puts a set tested on itself on the diagonal
        tests.sort(key=lambda name: [*trains, name].index(name))
    figure = _printed_grid(cells, {"train": trains, "test": tests}, label, percent=percent, **scale)
    figure.update_xaxes(title_text="Tested on")
    figure.update_yaxes(title_text="Fitted on", range=[len(trains) - 0.5, -0.5])
    longest = min(max(len(str(name)) for name in tests), 18)
    if longest * len(tests) > 28:
        figure.update_layout(xaxis_tickangle=-90, height=figure.layout.height + 6 * longest)
    return figure


def _printed_grid(
    cells: pd.DataFrame, axes: dict[str, list[Any]], label: str, *, percent: bool, **scale: Any
) -> go.Figure:
    """`cells` has the columns value and text. `axes` names its row and column keys, each with its order."""
    (row_key, rows), (column_key, columns) = axes.items()
    if cells.duplicated([row_key, column_key]).any():
        raise ValueError(f"The table lists a cell twice; give one row for each {row_key} and {column_key}.")
    places = pd.MultiIndex.from_product([rows, columns])
    grid = cells.set_index([row_key, column_key]).reindex(places)
    shape = (len(rows), len(columns))
    number = ".1%" if percent else ".3~g"
    names = [f"{row_key} {escape(row)}, {column_key} {escape(column)}" for row, column in places]
    row_labels, column_labels = ([escape(name, 18) for name in axis] for axis in (rows, columns))
    row_height = max(32, 4 + LINE_HEIGHT * max(map(theme.count_lines, row_labels)))
    figure = canvas(64 + max(200, row_height * len(rows)), wide=len(columns) > 6)
    figure.add_heatmap(
        z=grid["value"].to_numpy(float).reshape(shape),
        text=grid["text"].where(grid["value"].notna(), "").to_numpy(object).reshape(shape),
        texttemplate="%{text}",
        textfont={"size": theme.FONT_SIZE, "color": theme.INK},
        customdata=np.array(names, dtype=object).reshape(shape),
        hovertemplate=f"%{{customdata}}<br>{escape(label)}: %{{z:{number}}}<extra></extra>",
        hoverongaps=False,
        colorbar=colour_bar(label, percent=percent),
        **scale,
    )
    figure.update_xaxes(named_axis(column_labels), mirror=True, tickangle=0)
    figure.update_yaxes(named_axis(row_labels), mirror=True, tickangle=0)
    return figure.update_layout(showlegend=False)
