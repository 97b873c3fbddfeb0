"""What declining removes, against what it costs."""

import pandas as pd
import plotly.graph_objects as go

from workbench.plots.theme import canvas, escape, require, series_style


def removed_against_kept(table: pd.DataFrame, curves: pd.DataFrame) -> go.Figure:
    """A marker with its intervals for each method of `table`, and a line through its rows of `curves`."""
    require(table, "method", "kept", "kept_low", "kept_high", "removed", "removed_low", "removed_high")
    figure = canvas(370, "Right answers kept (%)", "Wrong answers declined (%)")
    for number, (method, row) in enumerate(table.groupby("method", sort=False)):
        style, own = series_style(number), curves[curves["method"] == method]
        line = style.trace(method, 100 * own["kept"], 100 * own["removed"], "")
        figure.add_trace(line.update(mode="lines", opacity=0.6, showlegend=False))
        x, y = (100 * row.filter(regex=f"^{name}").to_numpy(float).T for name in ("kept", "removed"))
        mark = style.trace(method, x[0], y[0], f"{escape(method)}<br>%{{x:.0f}}% kept, %{{y:.0f}}% declined")
        figure.add_trace(mark.update(error_x=style.error_bars(*x), error_y=style.error_bars(*y)))
    return figure.update_layout(xaxis_range=[-4, 104], yaxis_range=[-5, 105], xaxis_showgrid=True)
