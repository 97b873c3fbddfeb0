"""Directions and cones in the residual stream."""

from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from workbench.plots import theme
from workbench.plots.theme import GREY, Style, canvas, error_bars, escape, flagged, method_style, require

CLASSES = [(1, "True", Style(theme.BLUE, "circle")), (0, "False", Style(theme.ORANGE, "x"))]
CANDIDATE_PANELS = {
    "separation": "Separation<br>(σ)",
    "ablation_margin": "Ablated margin<br>(logits)",
    "addition_margin": "Added margin<br>(logits)",
    "kl": "KL<br>(nats)",
}


def candidates_by_layer(frame: pd.DataFrame) -> go.Figure:
    """DIM's candidates, from the columns layer, position, separation and chosen.

    The shortlist's ablation_margin, addition_margin and kl each get a panel underneath.
    """
    require(frame, "layer", "position", "separation", "chosen")
    columns = [column for column in CANDIDATE_PANELS if column in frame and frame[column].notna().any()]
    figure = canvas(190 + 110 * len(columns))
    heights = [1.7 if column == "separation" else 1 for column in columns]
    make_subplots(len(columns), figure=figure, shared_xaxes=True, vertical_spacing=0.035, row_heights=heights)
    by_position = list(frame.sort_values("layer").groupby("position"))[::-1]
    chosen = frame[flagged(frame, "chosen")]
    for panel, column in enumerate(columns, 1):
        for index, (position, rows) in enumerate(by_position):
            style, name, rows = theme.series_style(index), f"Position {position}", rows.dropna(subset=column)
            figure.add_scatter(
                x=rows["layer"],
                y=rows[column],
                name=name.replace("-", "−"),
                legendgroup=name,
                showlegend=panel == 1,
                mode="lines+markers" if column == "separation" else "markers",
                marker=style.marker(5 if column == "separation" else 7),
                line=style.line(),
                hovertemplate=f"Layer %{{x}}, position {position}: %{{y:.3~g}}<extra></extra>",
                row=panel,
                col=1,
            )
        ring = _overlay(chosen["layer"], chosen[column], "Chosen", "circle-open", theme.INK)
        figure.add_trace(ring.update(showlegend=panel == 1), row=panel, col=1)
        figure.update_yaxes(title_text=CANDIDATE_PANELS[column], nticks=5, row=panel)
    figure.update_xaxes(dtick=max(1, int(frame["layer"].max()) // 8), showgrid=True)
    figure.update_xaxes(title_text="Layer", row=len(columns))
    return figure.update_layout(legend_tracegroupgap=0)


def asr_against_size(frame: pd.DataFrame) -> go.Figure:
    """Answer Switching Rate, from the columns method, size, asr, asr_min, asr_max and rejected.

    The rows of "Cone" form a curve, with bars from the worst sample to the best. Others stand beside it.
    """
    require(frame, "method", "size", "asr", "asr_min", "asr_max")
    figure, frame = _by_size(frame)
    frame[["asr", "asr_min", "asr_max"]] = 100 * frame[["asr", "asr_min", "asr_max"]].astype(float)
    for method, rows in frame.groupby("method", sort=False):
        spread = error_bars(rows["asr"], rows["asr_min"], rows["asr_max"], method_style(method))
        figure.add_trace(_method_marks(method, rows, "asr", "ASR %{y:.1f}%", spread))
    _cross_out_rejected(figure, frame, "asr")
    title = "Answer Switching Rate (%)<br>bars: range over samples"
    return figure.update_yaxes(title_text=title, range=[-5, 105])


def kl_against_size(frame: pd.DataFrame, limit: float = 0.1) -> go.Figure:
    """KL against the filter's `limit`, from the columns method, size, kl, kl_worst and rejected."""
    require(frame, "method", "size", "kl", "kl_worst")
    figure, frame = _by_size(frame)
    frame[["kl", "kl_worst"]] = frame[["kl", "kl_worst"]].astype(float)
    for method, rows in frame.groupby("method", sort=False):
        # The worst sample is measured on more instructions than the mean, and can come out below it.
        spread = error_bars(rows["kl"], rows["kl"], rows["kl_worst"].clip(rows["kl"]), method_style(method))
        figure.add_trace(_method_marks(method, rows, "kl", "KL %{y:.3~g} nats", spread))
    _cross_out_rejected(figure, frame, "kl")
    line = {"color": theme.INK, "dash": "dash", "width": 1}
    across = {"type": "line", "xref": "paper", "x0": 0, "x1": 1, "y0": limit, "y1": limit}
    figure.add_shape(across, line=line, name=f"Limit, {limit:g}", showlegend=True)

    shown = pd.concat([frame["kl"], frame["kl_worst"], pd.Series([limit])]).dropna()
    # A control can cost a hundred times as much as a cone, which would flatten the cones on a linear axis.
    if shown.min() > 0 and shown.max() > 5 * limit:
        low, high = np.log10(shown.min()) - 0.2, np.log10(shown.max()) + 0.2
        steps = (1, 3) if high - low < 4 else (1,)
        ticks = [step * 10.0**power for power in range(int(low) - 1, int(high) + 1) for step in steps]
        figure.update_yaxes(type="log", range=[low, high], tickvals=ticks, ticktext=[f"{t:g}" for t in ticks])
        return figure.update_yaxes(title_text="KL (nats, log scale)<br>bars: up to the worst sample")
    span = [-0.04 * shown.max(), 1.1 * shown.max()]
    return figure.update_yaxes(title_text="KL (nats)<br>bars: up to the worst sample", range=span)


def cosines(frame: pd.DataFrame) -> go.Figure:
    """Each basis vector's cosine to DIM, from the columns size, vector, cosine, chance and rejected."""
    require(frame, "size", "vector", "cosine", "chance")
    step = 0.75 / frame["size"].max()
    frame = frame.assign(x=frame["size"] + step * (frame["vector"] - (frame["size"] + 1) / 2), panel="x")
    figure = _size_axis(canvas(340), frame["size"])
    for vector, rows in frame.groupby("vector"):
        style = theme.series_style(int(vector) - 1)
        stems = error_bars(rows["cosine"], rows["cosine"].clip(upper=0), rows["cosine"].clip(lower=0), style)
        figure.add_scatter(
            x=rows["x"],
            y=rows["cosine"],
            error_y=stems | {"width": 0},
            customdata=rows["size"],
            name=f"b{int(vector)}",
            mode="markers",
            marker=style.marker(8),
            hovertemplate=f"Size %{{customdata}}, vector {int(vector)}: %{{y:.3f}}<extra></extra>",
        )
    _cross_out_rejected(figure, frame, "cosine")
    chance = float(frame["chance"].abs().max())
    band = {"fillcolor": GREY, "opacity": 0.2, "line_width": 0, "layer": "below"}
    figure.add_hrect(-chance, chance, name=f"Chance, ±{chance:.2g}", showlegend=True, **band)
    return figure.update_yaxes(title_text="Cosine of basis vector to DIM", zeroline=True, zerolinecolor=GREY)


def projection(frame: pd.DataFrame, *, axes: tuple[str, str] = ("b1", "b2")) -> go.Figure:
    """Examples along two directions, from the columns x, y, label (1 for true) and text."""
    require(frame, "x", "y", "label", "text")
    if not frame["label"].isin([0, 1]).all():
        raise ValueError("The label column holds other values than 1 and 0; use 1 for true and 0 for false.")
    figure = canvas(360)
    for label, name, style in CLASSES:
        rows = frame[frame["label"] == label]
        figure.add_scatter(
            x=rows["x"],
            y=rows["y"],
            text=[escape(text, 45) for text in rows["text"]],
            name=name,
            mode="markers",
            marker=style.marker(7) | {"opacity": 0.8},
            hovertemplate=f"%{{text}}<extra>{name}</extra>",
        )
    across, upwards = (escape(f"Projection on {axis}", 40) for axis in axes)
    return figure.update_layout(xaxis={"title_text": across, "showgrid": True}, yaxis_title_text=upwards)


def _by_size(frame: pd.DataFrame) -> tuple[go.Figure, pd.DataFrame]:
    """A figure with the cones over their size and the controls in a panel beside; the rows with their `x`."""
    frame = frame.assign(size=frame["size"].fillna(1)).reset_index(drop=True)
    frame = frame.sort_values("size", kind="stable")
    is_cone = frame["method"] == "Cone"
    places, controls = pd.factorize(frame["method"].mask(is_cone))
    frame["x"], frame["panel"] = frame["size"].where(is_cone, places), np.where(is_cone, "x", "x2")
    figure = _size_axis(canvas(320 + 20 * (frame["method"].nunique() // 2)), frame["size"])
    figure.update_xaxes(range=[frame["size"].min() - 0.4, frame["size"].max() + 0.4])
    if len(controls):
        beside = {"anchor": "y", "title_text": "Others", "tickvals": [], "range": [-0.7, len(controls) - 0.3]}
        figure.update_layout(xaxis_domain=[0, 0.58], xaxis2=beside | {"domain": [0.64, 1]})
    return figure, frame


def _size_axis(figure: go.Figure, sizes: pd.Series) -> go.Figure:
    return figure.update_xaxes(title_text="Cone size (basis vectors)", tickvals=sorted(sizes.unique()))


def _method_marks(method: object, rows: pd.DataFrame, column: str, hover: str, spread: Any) -> go.Scatter:
    style = method_style(method)
    return go.Scatter(
        x=rows["x"],
        y=rows[column],
        xaxis=rows["panel"].iloc[0],
        error_y=spread if method == "Cone" else None,
        customdata=rows["size"],
        name=escape(method, 40),
        mode="lines+markers" if method == "Cone" else "markers",
        marker=style.marker(10),
        line=style.line(),
        hovertemplate=f"{escape(method)}, size %{{customdata}}<br>{hover}<extra></extra>",
    )


def _cross_out_rejected(figure: go.Figure, frame: pd.DataFrame, column: str) -> None:
    rejected = frame[flagged(frame, "rejected")]
    for number, (panel, rows) in enumerate(rejected.groupby("panel")):
        cross = _overlay(rows["x"], rows[column], "Rejected on KL", "x-thin-open", theme.VERMILION)
        figure.add_trace(cross.update(legendrank=2000, xaxis=panel, showlegend=not number))
        # Drawn first, the cross leaves the marker's shape visible.
        figure.data = figure.data[-1:] + figure.data[:-1]


def _overlay(x: pd.Series, y: pd.Series, name: str, symbol: str, colour: str) -> go.Scatter:
    """A large open mark, centred on points that are already there."""
    marker: dict[str, Any] = {"symbol": symbol, "size": 15, "color": colour, "line": {"width": 1.6}}
    return go.Scatter(x=x, y=y, name=name, legendgroup=name, mode="markers", marker=marker, hoverinfo="skip")
