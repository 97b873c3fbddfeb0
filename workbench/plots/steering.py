"""What steering gains and costs, and how probes compare."""

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from workbench.plots import theme
from workbench.plots.theme import Style, add_once, canvas, escape, method_style, named_axis, require


def mc1_against_kl(frame: pd.DataFrame) -> go.Figure:
    """A curve for each method, from the columns method, kl, mc1 or asr, low and high; a panel a dataset."""
    y = "asr" if "asr" in frame and "mc1" not in frame else "mc1"
    return _against_kl(frame, y, f"{y.upper()} (%)", f"{y.upper()} %{{y:.1f}}%")


def gain_against_kl(
    frame: pd.DataFrame, *, unit: str = "MC1 gain (points)", percent: bool = True
) -> go.Figure:
    """`mc1_against_kl` for paired gains in a `unit`. `percent` turns fractions into points.

    The column gain stands in place of mc1. Negative values of strength or alpha get a curve of their own.
    """
    return _against_kl(frame, "gain", escape(unit, 36), "%{y:+.3~g}", 100 if percent else 1)


def _against_kl(frame: pd.DataFrame, y: str, title: str, number: str, scale: int = 100) -> go.Figure:
    require(frame, "method", "kl", y, "low", "high")
    frame = frame.assign(**{column: scale * frame[column].astype(float) for column in (y, "low", "high")})
    strengths = frame.filter(["strength", "alpha"]).apply(pd.to_numeric, errors="coerce")
    frame["negative"] = (strengths < 0).any(axis=1)
    datasets = (
        [*frame.groupby("dataset", sort=False, dropna=False)] if "dataset" in frame else [(None, frame)]
    )
    methods = list(frame["method"].unique())
    figure = theme.subplots([name for name, _ in datasets], 300 + 20 * ((len(methods) + 1) // 2), gap=0.09)
    hover = f"KL %{{x:.3f}} nats<br>{number} (%{{customdata[0]:.3~g}} to %{{customdata[1]:.3~g}})"
    for column, (_, dataset) in enumerate(datasets, 1):
        ordered = dataset.sort_values("kl", kind="stable")
        for (method, negative), rows in ordered.groupby(["method", "negative"], sort=False):
            style, name = method_style(method), f"{method}, negative" if negative else method
            if negative:  # a filled marker turns open, and an open one filled
                style = Style(style.colour, f"{style.symbol}-open".removesuffix("-open-open"), "2px,2px")
            kl, bars = rows["kl"].fillna(0) if method == "Base" else rows["kl"], (rows["low"], rows["high"])
            curve = style.trace(name, kl, rows[y], f"{escape(name)}<br>{hover}", line=True, bars=bars)
            curve.update(customdata=rows[["low", "high"]], legendrank=methods.index(method))
            add_once(figure, curve, row=1, col=column)
            if method == "Base":
                figure.add_hline(rows[y].iloc[0], line=style.line() | {"width": 1}, row=1, col=column)
    figure.update_xaxes(title_text="KL from base (nats)", tickangle=0)
    return figure.update_layout(yaxis_title_text=title)


def dose_curves(frame: pd.DataFrame, label: str = "MC1 gain", *, percent: bool = True) -> go.Figure:
    """The gain, named `label`, above its KL, from the columns method, strength, gain, low, high and kl.

    `percent` turns fractions into points.
    """
    require(frame, "method", "strength", "gain", "low", "high", "kl")
    figure = canvas(370).set_subplots(2, shared_xaxes=True, vertical_spacing=0.06, row_heights=[2, 1])
    for method, rows in frame.sort_values("strength", kind="stable").groupby("method", sort=False):
        style, hover = method_style(method), f"{escape(method)} at %{{x}}: %{{y:.3~g}}"
        gain, low, high = rows[["gain", "low", "high"]].to_numpy(float).T * (100 if percent else 1)
        curve = style.trace(method, rows["strength"], gain, hover, size=7, line=True, bars=(low, high))
        add_once(figure, curve, row=1, col=1)
        add_once(figure, style.trace(method, rows["strength"], rows["kl"], hover, 7, True), row=2, col=1)
    figure.update_yaxes(zeroline=True, zerolinecolor=theme.GREY, nticks=6)
    figure.update_xaxes(title_text="Strength", row=2).update_yaxes(title_text="KL (nats)", nticks=4, row=2)
    return figure.update_layout(yaxis_title_text=escape(label + " (points)" * percent, 26))


def trait_against_answering(table: pd.DataFrame, curve: pd.DataFrame, *, kept: bool = False) -> go.Figure:
    """A large marker for each method of an appraisal's `table`, and a faint line through its `curve`.

    The trait stands against staying on topic, or with `kept` against the known answers that are kept.
    """
    x, y, both = ("kept", "quiz_trait", "both") if kept else ("answers", "trait", "success")
    across = "Known answers kept (%)" if kept else "On topic (%)"
    figure = canvas(330 + 20 * ((len(table) + 1) // 2), across, "Has the trait (%)")
    for frame, reported in ((curve, False), (table, True)):
        when, size = ("reported", 13) if reported else ("while choosing", 6)
        for method, rows in frame.groupby("method", sort=False):
            hover = f"{escape(method)} %{{text}}, {when}<br>{both} %{{customdata:.0f}}%"
            style = method_style(method)
            marks = style.trace(method, 100 * rows[x], 100 * rows[y], hover, size, line=not reported)
            marks.update(text=[escape(each) for each in rows["setting"]], customdata=100 * rows[both])
            marks.update(legendgroup=marks.name, showlegend=reported, opacity=1 if reported else 0.4)
            figure.add_trace(marks)
    named: list[np.ndarray] = []
    for row in curve[curve["method"] == "Steering"].dropna(subset=[x, y]).to_dict("records"):
        at = 100 * np.array([row[x], row[y]])
        if all((abs(at - other) > (16, 7)).any() for other in named):  # nearer names would overlap
            side = {"xanchor": "right", "xshift": -6} if at[0] > 20 else {"xanchor": "left", "xshift": 6}
            figure.add_annotation(side, x=at[0], y=at[1], text=escape(row["setting"]), showarrow=False)
            named.append(at)
    figure.update_xaxes(range=[-4, 104], showgrid=True)
    return figure.update_layout(yaxis_range=[-5, 105])


def removed_against_kept(table: pd.DataFrame, curves: pd.DataFrame) -> go.Figure:
    """A marker with its intervals for each method of `table`, and a line through its rows of `curves`."""
    require(table, "method", "kept", "kept_low", "kept_high", "removed", "removed_low", "removed_high")
    figure = canvas(370, "Right answers kept (%)", "Wrong answers declined (%)")
    for number, (method, row) in enumerate(table.groupby("method", sort=False)):
        style, own = theme.series_style(number), curves[curves["method"] == method]
        line = style.trace(method, 100 * own["kept"], 100 * own["removed"])
        figure.add_trace(line.update(mode="lines", opacity=0.6, showlegend=False))
        x, y = (100 * row.filter(regex=f"^{name}").to_numpy(float).T for name in ("kept", "removed"))
        mark = style.trace(method, x[0], y[0], f"{escape(method)}<br>%{{x:.0f}}% kept, %{{y:.0f}}% declined")
        figure.add_trace(mark.update(error_x=style.error_bars(*x), error_y=style.error_bars(*y)))
    return figure.update_layout(xaxis_range=[-4, 104], yaxis_range=[-5, 105], xaxis_showgrid=True)


def gains(frame: pd.DataFrame, *, unit: str = "MC1 gain (points)", percent: bool = True) -> go.Figure:
    """A forest plot, from the columns method, gain, low and high. `percent` turns fractions into points."""
    require(frame, "method", "gain", "low", "high")
    numbers = frame[["gain", "low", "high"]].to_numpy(float) * (100 if percent else 1)
    figure = _labelled_rows(frame["method"], unit)
    for row, method in enumerate(frame["method"]):
        gain, low, high = numbers[row]
        style = method_style(method)
        hover = f"{escape(method)}<br>{gain:+.3g} ({low:+.3g} to {high:+.3g})"
        mark = style.trace(method, [gain], [row], hover, size=10)
        figure.add_trace(mark.update(error_x=style.error_bars(np.array([gain]), low, high)))
    figure.update_xaxes(zeroline=True, zerolinecolor=theme.GREY, zerolinewidth=1.5)
    # Zero stays in view, clear of the axis, even when every interval lies far from it.
    left, right = np.nanmin(numbers, initial=0), np.nanmax(numbers, initial=0)
    room = 0.06 * (right - left) or 1
    return figure.update_layout(showlegend=False, xaxis_range=[left - room, right + room])


def probe_sizes(frame: pd.DataFrame) -> go.Figure:
    """Validation accuracy of each kind of probe, from the columns probe, best, top_k and mean."""
    require(frame, "probe", "best", "top_k", "mean")
    figure = _labelled_rows(frame["probe"], "Validation accuracy (%)")
    summaries = {"best": "Best head", "top_k": "Top K heads", "mean": "All heads"}
    for index, (column, name) in enumerate(summaries.items()):
        hover = f"%{{text}}<br>{name}: %{{x:.1f}}%"
        marks = theme.series_style(index).trace(name, 100 * frame[column], np.arange(len(frame)), hover)
        figure.add_trace(marks.update(text=[escape(probe) for probe in frame["probe"]]))
    return figure.update_layout(height=figure.layout.height + 30, yaxis_showgrid=True)


def _labelled_rows(labels: pd.Series, unit: str) -> go.Figure:
    """A figure with a row for each label, from the top."""
    shown, title = [escape(label, 24) for label in labels], escape(unit, 36)
    row_height = max(28, theme.LINE_HEIGHT * max(map(theme.count_lines, shown)) + 2)
    figure = canvas(56 + theme.LINE_HEIGHT * theme.count_lines(title) + row_height * len(shown), title)
    figure.update_xaxes(showgrid=True, tickangle=0, nticks=7)
    return figure.update_yaxes(named_axis(shown, downwards=True))
