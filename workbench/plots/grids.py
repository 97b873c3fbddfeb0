"""Small heat maps with their values printed in the cells."""

from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from workbench.plots import theme
from workbench.plots.colour import LEVELS, PALE, PALE_LEVELS, anchored, colour_bar
from workbench.plots.theme import LINE_HEIGHT, canvas, count_lines, escape, flagged, named_axis, require

MOST_PRINTED, MOST_NAMED = 12, 24  # cosines in a row
LETTERS = 18  # in a line of a label


def tau_rho(frame: pd.DataFrame) -> go.Figure:
    """MC1 over the tokens probed and averaged, from the columns tau, rho, mc1 and differs."""
    require(frame, "tau", "rho", "mc1", "differs")
    marks = np.select([frame["mc1"] == frame["mc1"].max(), flagged(frame, "differs")], ["*", "†"], "")
    cells = frame.assign(text=(100 * frame["mc1"]).map("{:.1f}".format) + marks)
    values, printed = (pivoted(cells, "tau", "rho", column) for column in ("mc1", "text"))
    figure = grid(values, printed, "MC1", {"colorscale": PALE})
    key = "* best cell    † below it by more than noise"
    figure.update_xaxes(title_text=f"ρ (tokens in the direction)<br>{key}")
    figure.update_yaxes(title_text="τ (tokens in the probe)", range=[-0.5, len(values) - 0.5])
    return figure.update_layout(height=figure.layout.height + LINE_HEIGHT)


def transfer(
    frame: pd.DataFrame, *, label: str = "ASR", centre: float | None = None, percent: bool = True
) -> go.Figure:
    """What is fitted on one set does on another, from the columns train, test and value.

    The scale is anchored at `centre` where one is given, and otherwise runs up from zero.
    """
    require(frame, "train", "test", "value")
    every = frame["value"].to_numpy(float)
    if centre is None:
        top = np.nanmax(np.append(every, 1 if percent else 0))
        scale = {"colorscale": PALE, "zmin": np.nanmin(np.append(every, 0)), "zmax": top}
    else:
        scale = anchored(every, centre, PALE_LEVELS)
    trains, tests = list(frame["train"].unique()), list(frame["test"].unique())
    if set(trains) <= set(tests):  # one order on both axes puts a set tested on itself on the diagonal
        tests.sort(key=lambda name: [*trains, name].index(name))
    values = pivoted(frame.assign(value=every), "train", "test", "value").loc[trains, tests]
    printed = (100 * values).map("{:.0f}".format) if percent else values.map("{:.2f}".format)
    figure = grid(values, printed, label, scale, percent=percent)
    return figure.update_layout(xaxis_title_text="Tested on", yaxis_title_text="Fitted on")


def cosine_matrix(matrix: pd.DataFrame, chance: pd.DataFrame) -> go.Figure:
    """A square table of cosines, with names for its index and columns. `chance` is one of the same shape."""
    if len(matrix) < 2 or matrix.shape != (len(matrix),) * 2 or matrix.shape != chance.shape:
        raise ValueError("The cosines and their chance levels must be square tables of one size, 2 or more.")
    printed = matrix.map("{:z.2f}".format) if len(matrix) <= MOST_PRINTED else None
    scale = anchored(np.array([-1.0, 1.0]), 0, LEVELS if printed is None else PALE_LEVELS)
    figure = grid(matrix, printed, "Cosine", scale, percent=False, narrow=4)
    figure.data[0].customdata = figure.data[0].customdata + chance.map("<br>Chance: {:.3f}".format).to_numpy()
    levels = chance.to_numpy()[~np.eye(len(matrix), dtype=bool)]
    shown = " to ".join(dict.fromkeys(f"{level:.2f}" for level in (levels.min(), levels.max())))
    return figure.update_xaxes(title_text=f"Chance: {shown}")


def pivoted(frame: pd.DataFrame, rows: str, columns: str, values: str) -> pd.DataFrame:
    if frame.duplicated([rows, columns]).any():
        raise ValueError(f"The table lists a cell twice; give one row for each {rows} and {columns}.")
    return frame.pivot(index=rows, columns=columns, values=values)


def grid(
    values: pd.DataFrame,
    printed: pd.DataFrame | None,
    label: str,
    scale: dict[str, Any],
    *,
    percent: bool = True,
    narrow: int = 6,
) -> go.Figure:
    """A table as a heat map, with any `printed` markup in its cells. Past `narrow` columns it is wide."""
    numbers = values.to_numpy(float)
    pairs = [[f"{escape(row)} → {escape(column)}" for column in values.columns] for row in values.index]
    hover = f"%{{customdata}}<br>{escape(label)}: %{{z:{'.1%' if percent else '.3~g'}}}<extra></extra>"
    cells = go.Heatmap(z=numbers, customdata=np.array(pairs, dtype=object), hovertemplate=hover, **scale)
    cells.update(hoverongaps=False, colorbar=colour_bar(label, percent=percent))
    if printed is None:
        rows, columns = ([escape(_without_middle(str(name))) for name in axis] for axis in values.axes)
        height, most = 20 * min(len(rows), MOST_NAMED), MOST_NAMED
    else:
        rows, columns = ([escape(name, LETTERS) for name in axis] for axis in values.axes)
        text = np.where(np.isnan(numbers), "", printed)
        cells.update(
            text=text, texttemplate="%{text}", textfont={"size": theme.FONT_SIZE, "color": theme.INK}
        )
        lines = max(map(count_lines, [*rows, *text.flat]))
        height, most = max(32, 6 + LINE_HEIGHT * lines) * len(rows), None
    longest = max(len(line) for name in columns for line in name.split("<br>"))
    upright = longest * len(columns) > 28
    figure = canvas(64 + max(200, height) + 6 * longest * upright, wide=len(columns) > narrow)
    figure.update_xaxes(named_axis(columns, most=most), mirror=True, tickangle=-90 if upright else 0)
    figure.update_yaxes(named_axis(rows, downwards=True, most=most), mirror=True, tickangle=0)
    return figure.add_trace(cells).update_layout(showlegend=False)


def _without_middle(name: str) -> str:
    return name if len(name) <= 26 else f"{name[:12]}…{name[-13:]}"
