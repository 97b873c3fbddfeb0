"""Directions and cones in the residual stream."""

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from plotly.colors import sample_colorscale

from workbench.plots import theme
from workbench.plots.colour import colour_bar
from workbench.plots.theme import GREY, Style, add_once, canvas, escape, flagged, method_style, require

SIZE = "Cone size (basis vectors)"
CLASSES = [(1, "True", Style(theme.BLUE, "circle")), (0, "False", Style(theme.ORANGE, "x"))]
RAYS = [[0, "rgb(199, 233, 192)"], [1, "rgb(0, 68, 27)"]]  # green, which neither class has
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
    figure.set_subplots(len(columns), shared_xaxes=True, vertical_spacing=0.035, row_heights=heights)
    by_position = list(frame.sort_values("layer").groupby("position"))[::-1]
    chosen = frame[flagged(frame, "chosen")]
    for panel, column in enumerate(columns, 1):
        size, joined = (5, True) if column == "separation" else (7, False)
        for index, (position, rows) in enumerate(by_position):
            name, rows = f"Position {position}".replace("-", "−"), rows.dropna(subset=column)
            hover = f"Layer %{{x}}, position {position}: %{{y:.3~g}}"
            marks = theme.series_style(index).trace(name, rows["layer"], rows[column], hover, size, joined)
            add_once(figure, marks, row=panel, col=1)
        ring = _overlay(chosen["layer"], chosen[column], "Chosen", Style(theme.INK, "circle-open"))
        add_once(figure, ring, row=panel, col=1)
        figure.update_yaxes(title_text=CANDIDATE_PANELS[column], nticks=5, row=panel)
    figure.update_xaxes(dtick=max(1, int(frame["layer"].max()) // 8), showgrid=True)
    return figure.update_xaxes(title_text="Layer", row=len(columns))


def asr_against_size(frame: pd.DataFrame) -> go.Figure:
    """Answer Switching Rate, from the columns method, size, asr, asr_min, asr_max and rejected.

    The rows of "Cone" form a curve, with bars from the worst sample to the best. Others stand beside it.
    """
    require(frame, "method", "size", "asr", "asr_min", "asr_max")
    asr, low, high = (100 * frame[column].astype(float) for column in ("asr", "asr_min", "asr_max"))
    figure = _against_size(frame.assign(y=asr, low=low, high=high), "ASR %{y:.1f}%")
    return figure.update_yaxes(title="Answer Switching Rate (%)<br>bars: range over samples", range=[-5, 105])


def kl_against_size(frame: pd.DataFrame, limit: float = 0.1) -> go.Figure:
    """KL against the filter's `limit`, from the columns method, size, kl, kl_worst and rejected."""
    require(frame, "method", "size", "kl", "kl_worst")
    kl, worst = frame["kl"].astype(float), frame["kl_worst"].astype(float)
    # The worst sample is measured on more instructions than the mean, and can come out below it.
    figure = _against_size(frame.assign(y=kl, low=kl, high=worst.clip(kl)), "KL %{y:.3~g} nats")
    across = {"type": "line", "xref": "paper", "x0": 0, "x1": 1, "y0": limit, "y1": limit}
    figure.add_shape(across, line=theme.DASHED, name=f"Limit, {limit:g}", showlegend=True)

    shown = pd.concat([kl, worst, pd.Series([limit])]).dropna()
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
    frame = frame.assign(x=frame["size"] + step * (frame["vector"] - (frame["size"] + 1) / 2))
    figure = canvas(340, SIZE, "Cosine of basis vector to DIM")
    figure.update_xaxes(tickvals=np.unique(frame["size"]))
    for vector, rows in frame.astype({"vector": int}).groupby("vector"):
        style, cosine = theme.series_style(vector - 1), rows["cosine"]
        hover = f"Size %{{customdata}}, vector {vector}: %{{y:.3f}}"
        marks = style.trace(f"b{vector}", rows["x"], cosine, hover, size=8)
        stems = style.error_bars(cosine, cosine.clip(upper=0), cosine.clip(lower=0)) | {"width": 0}
        figure.add_trace(marks.update(error_y=stems, customdata=rows["size"]))
    cross_out(figure, frame[flagged(frame, "rejected")], "cosine")
    chance = float(frame["chance"].abs().max())
    band = {"fillcolor": GREY, "opacity": 0.2, "line_width": 0, "layer": "below"}
    figure.add_hrect(-chance, chance, name=f"Chance, ±{chance:.2g}", showlegend=True, **band)
    return figure.update_yaxes(zeroline=True, zerolinecolor=GREY)


def projection(frame: pd.DataFrame, *, axes: tuple[str, str] = ("b1", "b2")) -> go.Figure:
    """Examples along two directions, from the columns x, y, label (1 for true) and text."""
    figure = canvas(360, *(escape(f"Projection on {axis}", 40) for axis in axes))
    return figure.add_traces(_statements(frame, "y")).update_xaxes(showgrid=True)


def cone(points: pd.DataFrame, rays: pd.DataFrame) -> go.Figure:
    """A cone's rays among statements. Both tables have x, y and perhaps z, which gets a panel of its own.

    `points` also has label and text, and `rays` has ray and asr. The ray named DIM is drawn to scale.
    """
    require(points, "x", "y")
    require(rays, "x", "y", "ray", "asr")
    dim, rays = rays[rays["ray"] == "DIM"], rays[rays["ray"] != "DIM"]
    upwards = {"y": "b2" if len(rays) > 1 else "the rest of DIM"} | ({"z": "b3"} if "z" in rays else {})
    reach = 1.15 * (pd.concat([points, dim])[["x", *upwards]].abs().max(axis=None) or 1)
    figure = theme.subplots([None] * len(upwards), 400, gap=0.13)
    for panel, (y, title) in enumerate(upwards.items(), 1):
        hover, across = "%{text}: ASR %{marker.color:.0%}", f"x{panel}".rstrip("1")
        tips = Style(GREY, "square").trace("Ray", reach * rays["x"], reach * rays[y], hover, 8)
        tips.update(text=rays["ray"].map(escape), marker={"color": rays["asr"], "coloraxis": "coloraxis"})
        for right, up, asr in zip(tips.x, tips.y, rays["asr"], strict=True):
            line = {"color": GREY if pd.isna(asr) else sample_colorscale(RAYS, [asr])[0], "width": 2}
            ray = go.Scatter(x=[0, right], y=[0, up], mode="lines", line=line, hoverinfo="skip", name="Ray")
            figure.add_trace(ray, row=1, col=panel)
        arrow = Style(theme.INK, "arrow").trace("DIM", [0, *dim["x"]], [0, *dim[y]], "DIM", line=True)
        arrow.update(marker={"size": [0, 13], "angleref": "previous", "opacity": 1}, line_width=3)
        for trace in [tips, *_statements(points, y), arrow]:
            add_once(figure, trace, row=1, col=panel)
        figure.update_yaxes(title_text=f"Along {title}", scaleanchor=across, col=panel)
    bar = colour_bar("ASR of the ray", percent=True)
    figure.update_traces(showlegend=False, selector={"name": "Ray"})
    figure.update_layout(coloraxis={"colorscale": RAYS, "cmin": 0, "cmax": 1, "colorbar": bar})
    return figure.update_xaxes(title_text="Along b1", showgrid=True)


def _statements(frame: pd.DataFrame, y: str) -> list[go.Scatter]:
    require(frame, "x", y, "label", "text")
    if not frame["label"].isin([0, 1]).all():
        raise ValueError("The label column holds other values than 1 and 0; use 1 for true and 0 for false.")
    traces = []
    for label, name, style in CLASSES:
        rows = frame[frame["label"] == label]
        marks = style.trace(name, rows["x"], rows[y], size=7)
        marks.update(text=[escape(text, 45) for text in rows["text"]], marker_opacity=0.8)
        traces.append(marks.update(hovertemplate=f"%{{text}}<extra>{name}</extra>"))
    return traces


def _against_size(frame: pd.DataFrame, hover: str) -> go.Figure:
    """The column y, from low to high, of the cones over their size; and of the controls in a panel beside."""
    frame = frame.fillna({"size": 1}).sort_values("size", kind="stable", ignore_index=True)
    sizes, is_cone = frame["size"], frame["method"] == "Cone"
    places, controls = pd.factorize(frame["method"].mask(is_cone))
    frame["x"] = sizes.where(is_cone, places)
    figure = canvas(320 + 20 * (frame["method"].nunique() // 2), SIZE)
    figure.update_xaxes(tickvals=sizes.unique(), range=[sizes.min() - 0.4, sizes.max() + 0.4])
    if len(controls):
        beside = {"anchor": "y", "title_text": "Others", "tickvals": [], "range": [-0.7, len(controls) - 0.3]}
        figure.update_layout(xaxis_domain=[0, 0.58], xaxis2=beside | {"domain": [0.64, 1]})
    for method, rows in frame.groupby("method", sort=False):
        own = method == "Cone"
        note, bars = f"{escape(method)}, size %{{customdata}}<br>{hover}", (rows["low"], rows["high"])
        marks = method_style(method).trace(method, rows["x"], rows["y"], note, 10, own, bars if own else ())
        figure.add_trace(marks.update(xaxis="x" if own else "x2", customdata=rows["size"]))
        cross_out(figure, rows[flagged(rows, "rejected")], "y", xaxis=marks.xaxis)
    return figure


def cross_out(figure: go.Figure, rejected: pd.DataFrame, y: str, **axes: str) -> None:
    """Put a cross on each row that the KL filter rejected, at its columns x and `y`."""
    if len(rejected):
        cross = _overlay(rejected["x"], rejected[y], "Rejected on KL", Style(theme.VERMILION, "x-thin-open"))
        add_once(figure, cross.update(axes, legendrank=2000))
        # Drawn first, the cross leaves the marker's shape visible.
        figure.data = figure.data[-1:] + figure.data[:-1]


def _overlay(x: pd.Series, y: pd.Series, name: str, style: Style) -> go.Scatter:
    """A large open mark, centred on points that are already there."""
    return style.trace(name, x, y, size=15).update(marker_line_width=1.6, hoverinfo="skip")
