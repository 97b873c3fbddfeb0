"""A circuit: its heads and paths, and the share of a behaviour that it keeps at each size."""

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from workbench.plots.theme import (
    BLUE,
    DASHED,
    GREY,
    VERMILION,
    add_once,
    canvas,
    method_style,
    named_axis,
    require,
)

FOR, AGAINST = ("For the answer", BLUE, "solid"), ("Against it", VERMILION, "dot")
BOW = 0.06  # of the width, so that a path does not hide behind the heads that it passes


def share_against_size(frame: pd.DataFrame, chosen: int | None = None) -> go.Figure:
    """Faithfulness curves, from the columns size, share, low, high, random, random_low and random_high.

    A line marks the `chosen` size.
    """
    require(frame, "size", "share", "low", "high", "random", "random_low", "random_high")
    figure = canvas(330, "Heads kept", "Share of the behaviour kept")
    for name, method, (share, low, high) in [
        ("Best heads", "Steering", ["share", "low", "high"]),
        ("Random heads", "Random", ["random", "random_low", "random_high"]),
    ]:
        style, hover, bars = method_style(method), "%{x} heads keep %{y:.0%}", (frame[low], frame[high])
        figure.add_trace(style.trace(name, frame["size"], frame[share], hover, 7, line=True, bars=bars))
    if chosen is not None:
        ends = [np.nanmin(frame[["low", "random"]]), np.nanmax(frame[["high", "share"]])]
        figure.add_scatter(x=[chosen] * 2, y=ends, mode="lines", line=DASHED, name=f"Circuit of {chosen}")
    ticks = [size for size in frame["size"] if size & (size - 1) == 0]
    return figure.update_xaxes(type="log", tickvals=ticks).update_yaxes(tickformat=".0%")


def circuit_paths(frame: pd.DataFrame) -> go.Figure:
    """Heads by layer and their strongest paths, from the columns sender, receiver and effect.

    A head is named like "L9H6", and the last receiver "logits". It draws each head's strongest path, and
    as many of the strongest overall as there are heads. A path's width is the size of its effect.
    """
    require(frame, "sender", "receiver", "effect")
    frame = frame.replace(r"^L(\d+)H(\d+)$", r"\1.\2", regex=True)
    names = {*frame["sender"], *frame["receiver"]} - {"logits"}
    heads = sorted(tuple(map(int, name.split("."))) for name in names)
    layers = sorted({layer for layer, _ in heads})
    rows = [[f"{layer}.{head}" for own, head in heads if own == layer] for layer in layers] + [["logits"]]
    places = {
        name: ((at + 0.5) / len(row), level) for level, row in enumerate(rows) for at, name in enumerate(row)
    }
    figure = canvas(max(330, 70 + 30 * len(rows)), upwards="Layer")
    ranked = frame.sort_values("effect", key=abs, ascending=False, kind="stable", ignore_index=True)
    strongest = ranked[(ranked.index < len(heads)) | ~ranked["sender"].duplicated()]
    largest = strongest["effect"].abs().max() or 1
    for sender, receiver, effect in strongest[["sender", "receiver", "effect"]].to_numpy():
        x, y = np.linspace(places[sender], places[receiver], 3).T
        x[1] += BOW * (y[2] - y[0] > 1) * np.sign(x[1] - 0.5 or 1)
        name, colour, dash = FOR if effect >= 0 else AGAINST
        line = {"color": colour, "dash": dash, "width": 0.5 + 5 * abs(effect) / largest, "shape": "spline"}
        path = go.Scatter(x=x, y=y, mode="lines", line=line, opacity=0.7, name=name)
        path.hovertemplate = f"{sender} → {receiver}: {effect:.1%} of the gap<extra></extra>"
        add_once(figure, path)
    for name, (x, y) in places.items():
        figure.add_annotation(x=x, y=y, text=name, showarrow=False, bgcolor="white", bordercolor=GREY)
    figure.update_yaxes(named_axis([*map(str, layers), ""]))
    return figure.update_xaxes(visible=False, range=[-0.05, 1.05])
