"""What something does to the next token, and where a head looks."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from numpy.typing import ArrayLike

from workbench.plots.colour import ABOVE_LUCK, colour_bar
from workbench.plots.theme import BLUE, FONT_SIZE, GREY, VERMILION, canvas, escape, named_axis, require

ROW_HEIGHT, GAP, TOKEN_LENGTH = 16, 100, 16


def token_changes(
    frame: pd.DataFrame, title: str, attention: ArrayLike | None = None, tokens: Sequence[str] = ()
) -> go.Figure:
    """Bars of the promoted and suppressed tokens, beside those of a random direction on the same scale.

    Args:
        frame: the columns token, change (in nats) and source, which is "subject" or "random".
        title: the subject's name.
        attention: a head's `[query, key]` weights, to draw underneath.
        tokens: the text of each of those positions.
    """
    require(frame, "source", "token", "change")
    heights = [ROW_HEIGHT * max(6, frame["source"].value_counts().max())]
    titles = [escape(title, 32), "Random, same size"]
    specs: list[Any] = [[{}, {}]]
    if attention is not None:
        heights.append(ROW_HEIGHT * max(10, len(tokens)))
        titles, specs = [*titles, "Attention"], [*specs, [{"colspan": 2}, None]]
    inside, below = sum(heights) + GAP * (len(heights) - 1), 48 if attention is None else 120
    figure = canvas(inside + 44 + below, wide=True)
    gaps = {"horizontal_spacing": 0.2, "vertical_spacing": 0 if attention is None else GAP / inside}
    figure.set_subplots(len(heights), 2, specs=specs, row_heights=heights, subplot_titles=titles, **gaps)
    reach = 1.05 * frame["change"].abs().max()
    for column, source in enumerate(["subject", "random"], 1):
        own = frame[frame["source"] == source].sort_values("change")
        colours = np.where(own["change"] > 0, BLUE, VERMILION) if source == "subject" else GREY
        bars = go.Bar(x=own["change"], orientation="h", marker_color=colours, name=source)
        figure.add_trace(bars.update(hovertemplate="%{y}: %{x:+.3~g} nats<extra></extra>"), row=1, col=column)
        figure.update_yaxes(named_axis(_shown(own["token"])), row=1, col=column)
    figure.update_xaxes(
        title="Change (nats)", range=[-reach, reach], zeroline=True, zerolinecolor=GREY, row=1
    )
    if attention is not None:
        bar = colour_bar("Weight", percent=True) | {"len": heights[1] / inside, "y": 0, "yanchor": "bottom"}
        cells = go.Heatmap(z=attention, zmin=0, zmax=1, colorscale=["#ffffff", *ABOVE_LUCK], colorbar=bar)
        figure.add_trace(cells.update(hovertemplate="%{y} to %{x}: %{z:.0%}<extra></extra>"), row=2, col=1)
        figure.update_xaxes(named_axis(_shown(tokens)), title="Looked at", tickangle=-90, mirror=True, row=2)
        figure.update_yaxes(named_axis(_shown(tokens), downwards=True), title="Looking", mirror=True, row=2)
    figure.update_annotations(font={"size": FONT_SIZE, "weight": "bold"}, yshift=3)
    return figure.update_layout(showlegend=False, margin={"t": 44, "b": below})


def _shown(tokens: Iterable[str]) -> list[str]:
    """A space shows as an underscore, and a line break as its escape."""
    return [escape(repr(token[:TOKEN_LENGTH].replace(" ", "_"))[1:-1]) for token in tokens]
