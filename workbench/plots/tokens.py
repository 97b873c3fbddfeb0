"""What something does to the next token, and where a head looks."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from numpy.typing import ArrayLike

from workbench.plots.reading import ROW_HEIGHT, add_pattern, pattern_height, shown_tokens
from workbench.plots.theme import BLUE, FONT_SIZE, GREY, VERMILION, canvas, escape, named_axis, require

GAP = 100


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
    if not frame.empty:  # something may change no token
        require(frame, "source", "token", "change")
    heights = [ROW_HEIGHT * max([6, *frame["source"].value_counts()])]
    titles = [escape(title, 32), "Random, same size"]
    specs: list[Any] = [[{}, {}]]
    if attention is not None:
        heights.append(pattern_height(tokens))
        titles, specs = [*titles, "Attention"], [*specs, [{"colspan": 2}, None]]
    inside, below = sum(heights) + GAP * (len(heights) - 1), 48 if attention is None else 120
    figure = canvas(inside + 44 + below, wide=True)
    gaps = {"horizontal_spacing": 0.2, "vertical_spacing": 0 if attention is None else GAP / inside}
    figure.set_subplots(len(heights), 2, specs=specs, row_heights=heights, subplot_titles=titles, **gaps)
    reach = 1.05 * max(frame["change"].abs(), default=1)
    for column, source in enumerate(["subject", "random"], 1):
        own = frame[frame["source"] == source].sort_values("change")
        colours = np.where(own["change"] > 0, BLUE, VERMILION) if source == "subject" else GREY
        bars = go.Bar(x=own["change"], orientation="h", marker_color=colours, name=source)
        figure.add_trace(bars.update(hovertemplate="%{y}: %{x:+.3~g} nats<extra></extra>"), row=1, col=column)
        figure.update_yaxes(named_axis(shown_tokens(own["token"])), row=1, col=column)
    figure.update_xaxes(
        title="Change (nats)", range=[-reach, reach], zeroline=True, zerolinecolor=GREY, row=1
    )
    if attention is not None:
        bar = {"len": heights[1] / inside, "y": 0, "yanchor": "bottom"}
        add_pattern(figure, attention, tokens, 2, 1, colorbar=bar)
        figure.update_xaxes(title="Looked at", row=2).update_yaxes(title="Looking", row=2)
    figure.update_annotations(font={"size": FONT_SIZE, "weight": "bold"}, yshift=3)
    return figure.update_layout(showlegend=False, margin={"t": 44, "b": below})
