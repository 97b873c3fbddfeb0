"""What steering gains and costs, and how probes compare."""

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from workbench.plots import theme
from workbench.plots.theme import canvas, count_lines, error_bars, escape, method_style, require


def mc1_against_kl(frame: pd.DataFrame) -> go.Figure:
    """A curve for each method, from the columns method, kl, mc1 or asr, low and high; a panel a dataset."""
    y = "asr" if "asr" in frame and "mc1" not in frame else "mc1"
    return _against_kl(frame, y, f"{y.upper()} (%)", f"{y.upper()} %{{y:.1f}}%")


def gain_against_kl(frame: pd.DataFrame) -> go.Figure:
    """`mc1_against_kl` for paired gains: the column gain stands in place of mc1."""
    return _against_kl(frame, "gain", "MC1 gain (points)", "%{y:+.1f} points")


def _against_kl(frame: pd.DataFrame, y: str, title: str, hover: str) -> go.Figure:
    require(frame, "method", "kl", y, "low", "high")
    frame = frame.assign(**{column: 100 * frame[column].astype(float) for column in (y, "low", "high")})
    datasets = (
        list(frame.groupby("dataset", sort=False, dropna=False)) if "dataset" in frame else [(None, frame)]
    )
    legend_rows = (frame["method"].nunique() + 1) // 2
    figure = theme.panels([name for name, _ in datasets], 300 + 20 * legend_rows, gap=0.09)
    listed = set()
    for column, (_, dataset) in enumerate(datasets, 1):
        for method, rows in dataset.sort_values("kl", kind="stable").groupby("method", sort=False):
            style = method_style(method)
            curve = go.Scatter(
                x=rows["kl"].fillna(0) if method == "Base" else rows["kl"],
                y=rows[y],
                error_y=error_bars(rows[y], rows["low"], rows["high"], style),
                customdata=rows[["low", "high"]],
                name=escape(method, 40),
                legendgroup=escape(method),
                legendrank=list(frame["method"].unique()).index(method),
                showlegend=method not in listed,
                hovertemplate=f"{escape(method)}<br>KL %{{x:.3f}} nats<br>"
                f"{hover} (%{{customdata[0]:.1f}} to %{{customdata[1]:.1f}})<extra></extra>",
                **style.curve(),
            )
            figure.add_trace(curve, row=1, col=column)
            listed.add(method)
            if method == "Base":
                line = style.line() | {"width": 1}
                figure.add_hline(rows[y].iloc[0], line=line, row=1, col=column)
    figure.update_xaxes(title_text="KL from base (nats)", tickangle=0)
    return figure.update_layout(yaxis_title_text=title, legend_tracegroupgap=0)


def gains(frame: pd.DataFrame, *, unit: str = "MC1 gain (points)", percent: bool = True) -> go.Figure:
    """A forest plot, from the columns method, gain, low and high. `percent` turns fractions into points."""
    require(frame, "method", "gain", "low", "high")
    numbers = frame[["gain", "low", "high"]].astype(float) * (100 if percent else 1)
    figure = _labelled_rows(frame["method"], unit)
    for position, method in enumerate(frame["method"]):
        style, row = method_style(method), numbers.iloc[[position]]
        gain, low, high = row.iloc[0]
        figure.add_scatter(
            x=[gain],
            y=[position],
            error_x=error_bars(row["gain"], row["low"], row["high"], style),
            name=escape(method),
            mode="markers",
            marker=style.marker(10),
            hovertemplate=f"{escape(method)}<br>{gain:+.3g} ({low:+.3g} to {high:+.3g})<extra></extra>",
        )
    figure.update_xaxes(zeroline=True, zerolinecolor=theme.GREY, zerolinewidth=1.5)
    # Zero stays in view, clear of the axis, even when every interval lies far from it.
    left, right = (limit(np.append(numbers, 0)) for limit in (np.nanmin, np.nanmax))
    room = 0.06 * (right - left) or 1
    return figure.update_layout(showlegend=False, xaxis_range=[left - room, right + room])


def probe_sizes(frame: pd.DataFrame) -> go.Figure:
    """Validation accuracy of each kind of probe, from the columns probe, best, top_k and mean."""
    require(frame, "probe", "best", "top_k", "mean")
    figure = _labelled_rows(frame["probe"], "Validation accuracy (%)")
    summaries = {"best": "Best head", "top_k": "Top K heads", "mean": "All heads"}
    for index, (column, name) in enumerate(summaries.items()):
        figure.add_scatter(
            x=100 * frame[column],
            y=np.arange(len(frame)),
            text=[escape(probe) for probe in frame["probe"]],
            name=name,
            mode="markers",
            marker=theme.series_style(index).marker(),
            hovertemplate=f"%{{text}}<br>{name}: %{{x:.1f}}%<extra></extra>",
        )
    return figure.update_layout(height=figure.layout.height + 30, yaxis_showgrid=True)


def _labelled_rows(labels: pd.Series, unit: str) -> go.Figure:
    """A figure with a row for each label, from the top. Rows are numbered, so labels may repeat."""
    shown, title = [escape(label, 24) for label in labels], escape(unit, 36)
    row_height = max(28, theme.LINE_HEIGHT * max(map(count_lines, shown)) + 2)
    figure = canvas(56 + theme.LINE_HEIGHT * count_lines(title) + row_height * len(shown))
    figure.update_xaxes(title_text=title, showgrid=True, tickangle=0, nticks=7)
    return figure.update_yaxes(
        tickvals=list(range(len(shown))), ticktext=shown, range=[len(shown) - 0.5, -0.5], showgrid=False
    )
