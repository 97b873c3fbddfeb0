"""Any few named series of numbers, as histograms or as curves."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from workbench.plots.theme import DASHED, canvas, escape, series_style

BINS = 24


def histograms(series: Mapping[str, Any], label: str, *, threshold: float | None = None) -> go.Figure:
    """How each of `{name: values}` is spread over an axis named `label`, with a line at `threshold`."""
    shown = {name: np.asarray(values, dtype=float) for name, values in series.items()}
    every = np.concatenate([[], *shown.values()])
    if not np.isfinite(every).any():
        raise ValueError("There are no finite values, so there is nothing to draw; give at least one.")
    edges = np.histogram_bin_edges(every[np.isfinite(every)], BINS)
    figure = canvas(320, escape(label, 50), "Count")
    for number, (name, values) in enumerate(shown.items()):
        look = {"color": series_style(number).colour, "pattern_shape": "/" if number % 2 else ""}
        counts, middles = np.histogram(values, edges)[0], (edges[1:] + edges[:-1]) / 2
        figure.add_bar(x=middles, y=counts, name=escape(name, 40), marker=look, opacity=0.65)
    if lost := int((~np.isfinite(every)).sum()):
        figure.layout.xaxis.title.text += f"<br>({lost} missing or infinite)"
    if threshold is not None:
        figure.add_vline(threshold, line=DASHED)
    return figure.update_layout(barmode="overlay", bargap=0.05, showlegend=len(shown) > 1)


def curves(frame: pd.DataFrame, across: str, upwards: str, *, height: int = 330) -> go.Figure:
    """A curve for each column over the frame's index, on axes named `across` and `upwards`."""
    figure = canvas(height, escape(across), escape(upwards))
    for number, (name, values) in enumerate(frame.items()):
        curve = series_style(number).trace(name, frame.index, values, size=5, line=True)
        figure.add_trace(curve.update(name=escape(name, 24)))
    return figure
