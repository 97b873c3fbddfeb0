"""Small heat maps with their values printed in the cells."""

from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from workbench.plots.colour import PALE, PALE_LEVELS, anchored, colour_bar
from workbench.plots.theme import FONT_SIZE, INK, LINE_HEIGHT, canvas, count_lines, escape, flagged, require


def tau_rho(frame: pd.DataFrame) -> go.Figure:
    """MC1 over the tokens probed and averaged, from the columns tau, rho, mc1 and differs."""
    require(frame, "tau", "rho", "mc1", "differs")
    marks = np.select([frame["mc1"] == frame["mc1"].max(), flagged(frame, "differs")], ["*", "†"], "")
    cells = frame.assign(
        value=frame["mc1"],
        text=[f"{100 * mc1:.1f}{mark}" for mc1, mark in zip(frame["mc1"], marks, strict=True)],
    )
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
    trains = list(frame["train"].unique())
    # Sets on both axes keep one order, so that a set tested on itself lies on the diagonal.
    tests = list(frame["test"].unique())
    if set(trains) <= set(tests):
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
    values = grid["value"].to_numpy(float).reshape(shape)
    names = [f"{row_key} {escape(row)}, {column_key} {escape(column)}" for row, column in places]
    row_labels, column_labels = ([escape(name, 18) for name in axis] for axis in (rows, columns))
    number = ".1%" if percent else ".3~g"
    row_height = max(32, 4 + LINE_HEIGHT * max(map(count_lines, row_labels)))

    figure = canvas(64 + max(200, row_height * len(rows)), wide=len(columns) > 6)
    figure.add_heatmap(
        z=values,
        text=grid["text"].where(grid["value"].notna(), "").to_numpy(object).reshape(shape),
        texttemplate="%{text}",
        textfont={"size": FONT_SIZE, "color": INK},
        customdata=np.array(names, dtype=object).reshape(shape),
        hovertemplate=f"%{{customdata}}<br>{escape(label)}: %{{z:{number}}}<extra></extra>",
        hoverongaps=False,
        colorbar=colour_bar(label, percent=percent),
        **scale,
    )
    for update, labels in [(figure.update_yaxes, row_labels), (figure.update_xaxes, column_labels)]:
        update(tickvals=list(range(len(labels))), ticktext=labels, range=[-0.5, len(labels) - 0.5])
        update(showgrid=False, mirror=True, tickangle=0)
    return figure.update_layout(showlegend=False)
