"""What is read off a model's insides: each head's share, the logit lens, promoted tokens and attention."""

import html
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from numpy.typing import ArrayLike

from workbench.plots import theme
from workbench.plots.colour import ABOVE_LUCK, PALE, colour_bar
from workbench.plots.heads import patching_map
from workbench.plots.theme import BLUE, GREY, TOKEN_ROOM, escape, method_style, named_axis, token_axis

ROW_HEIGHT, TOKEN_LENGTH, GAP = 16, 16, 100
MOST_LABELS = 32  # on one axis of an attention pattern
# Each token holds its weights by position. The paragraph is coloured by those of the one pointed at.
ON_HOVER = (
    "const w = JSON.parse(event.target.dataset.w || 'null'); if (w) [...this.children].forEach("
    f"(own, at) => own.style.background = `color-mix(in srgb, {BLUE} ${{70 * (w[at] || 0)}}%, transparent)`)"
)


def unit_map(
    values: ArrayLike,
    label: str,
    *,
    mlps: ArrayLike | None = None,
    accuracy: ArrayLike | None = None,
    luck: float | None = None,
) -> go.Figure:
    """`[layer, head]` values under a `label`, with the `mlps`' in a last column on the same scale.

    The probes' `accuracy`, grey up to their `luck` level, is drawn on the left.
    """
    grid = values if mlps is None else np.column_stack([values, mlps])
    figure = patching_map(grid, label=label, percent=False, accuracy=accuracy, luck=luck)
    if mlps is not None:
        column, count = 1 + (accuracy is not None), np.shape(values)[1]
        ticks = [*range(0, count - count // 8, math.ceil(count / 6))]
        figure.update_xaxes(tickvals=[*ticks, count], ticktext=[*map(str, ticks), "MLP"], col=column)
        figure.add_vline(count - 0.5, line={"color": GREY, "width": 1}, row=1, col=column)
    return figure


def lens_by_layer(margins: pd.DataFrame, tokens: pd.DataFrame) -> go.Figure:
    """Each run's margin (columns run, layer, margin), beside its tokens (also rank, token, probability)."""
    runs, layers = list(margins["run"].unique()), int(margins["layer"].max())
    height = 100 + ROW_HEIGHT * max(layers + 1, 8)
    figure = theme.subplots(["Mean margin", *runs], height, gap=0.02, shared_y=True)
    for column, run in enumerate(runs, 2):
        own, style = margins[margins["run"] == run], method_style("Base" if column == 2 else "Steering")
        curve = style.trace(run, own["margin"], own["layer"], "Layer %{y}: %{x:+.3~g}", size=5, line=True)
        grid = tokens.query("run == @run and rank <= 3").pivot(index="layer", columns="rank")
        cells = go.Heatmap(z=grid["probability"], x=grid["token"].columns, zmin=0, zmax=1, colorscale=PALE)
        cells.update(text=[_shown_tokens(row, 9) for row in grid["token"].to_numpy()], texttemplate="%{text}")
        cells.update(textfont={"size": theme.FONT_SIZE, "color": theme.INK}, showscale=column == 2)
        cells.update(colorbar=colour_bar("Probability", percent=True))
        figure.add_trace(curve, row=1, col=1)
        figure.add_trace(cells.update(hovertemplate="%{text}: %{z:.1%}<extra></extra>"), row=1, col=column)
        figure.update_xaxes(title_text="Token's rank", dtick=1, col=column)
    figure.update_xaxes(title_text="Logits", zeroline=True, zerolinecolor=GREY, col=1)
    ticks = [*range(0, layers, 1 + layers // 20)]
    figure.update_yaxes(tickvals=[*ticks, layers], ticktext=[*ticks, "out"], range=[-0.5, layers + 0.5])
    return figure.update_layout(yaxis_title_text="Layer", showlegend=len(runs) > 1)


def attention_maps(patterns: Mapping[str, ArrayLike], tokens: Sequence[str]) -> go.Figure:
    """A `[query, key]` heat map under each name, two to a row."""
    columns, rows = min(len(patterns), 2), math.ceil(len(patterns) / 2)
    step = _pattern_height(tokens) + 30
    figure = theme.canvas(rows * step + 2 * TOKEN_ROOM, wide=columns > 1)
    full = rows * columns == len(patterns)  # only then can the last row label every column
    gap = 30 if full else 30 + 2 * TOKEN_ROOM
    layout = {"horizontal_spacing": 0.02, "vertical_spacing": gap / (rows * step), "shared_xaxes": full}
    figure.set_subplots(rows, columns, subplot_titles=[*map(escape, patterns)], shared_yaxes=True, **layout)
    for number, pattern in enumerate(patterns.values()):
        _add_pattern(figure, pattern, tokens, number // 2 + 1, number % 2 + 1, showscale=number == 0)
    figure.update_xaxes(title_text="Looked at", row=rows).update_yaxes(title_text="Looking", col=1)
    figure.update_annotations(font={"size": theme.FONT_SIZE, "weight": "bold"}, yshift=3)
    return figure.update_layout(showlegend=False, margin_t=30)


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
        theme.require(frame, "source", "token", "change")
    heights = [ROW_HEIGHT * max([6, *frame["source"].value_counts()])]
    titles = [escape(title, 32), "Random, same size"]
    specs: list[Any] = [[{}, {}]]
    if attention is not None:
        heights.append(_pattern_height(tokens))
        titles, specs = [*titles, "Attention"], [*specs, [{"colspan": 2}, None]]
    inside, below = sum(heights) + GAP * (len(heights) - 1), 48 if attention is None else 120
    figure = theme.canvas(inside + 44 + below, wide=True)
    gaps = {"horizontal_spacing": 0.2, "vertical_spacing": 0 if attention is None else GAP / inside}
    figure.set_subplots(len(heights), 2, specs=specs, row_heights=heights, subplot_titles=titles, **gaps)
    reach = 1.05 * max(frame["change"].abs(), default=1)
    for column, source in enumerate(["subject", "random"], 1):
        own = frame[frame["source"] == source].sort_values("change")
        colours = np.where(own["change"] > 0, BLUE, theme.VERMILION) if source == "subject" else GREY
        bars = go.Bar(x=own["change"], orientation="h", marker_color=colours, name=source)
        figure.add_trace(bars.update(hovertemplate="%{y}: %{x:+.3~g} nats<extra></extra>"), row=1, col=column)
        figure.update_yaxes(named_axis(_shown_tokens(own["token"])), row=1, col=column)
    figure.update_xaxes(title="Change (nats)", range=[-reach, reach], row=1)
    figure.update_xaxes(zeroline=True, zerolinecolor=GREY, row=1)
    if attention is not None:
        bar = {"len": heights[1] / inside, "y": 0, "yanchor": "bottom"}
        _add_pattern(figure, attention, tokens, 2, 1, colorbar=bar)
        figure.update_xaxes(title="Looked at", row=2).update_yaxes(title="Looking", row=2)
    figure.update_annotations(font={"size": theme.FONT_SIZE, "weight": "bold"}, yshift=3)
    return figure.update_layout(showlegend=False, margin={"t": 44, "b": below})


def _pattern_height(tokens: Sequence[str]) -> int:
    return ROW_HEIGHT * int(np.clip(len(tokens), 10, MOST_LABELS))


def _add_pattern(
    figure: go.Figure, pattern: ArrayLike, tokens: Sequence[str], row: int, col: int, **look: Any
) -> None:
    """One whole pattern. A long one has a label at every few tokens, and each of them on hover."""
    names, weights = _shown_tokens(tokens), np.asarray(pattern, float)
    seen = np.tri(len(names), dtype=bool)
    pairs = [[f"{query} to {key}" for key in names[: at + 1]] for at, query in enumerate(names)]
    cells = go.Heatmap(z=np.where(seen, weights, np.nan), zmin=0, zmax=1, colorscale=["#f6f6f6", *ABOVE_LUCK])
    cells.update(customdata=pairs, hovertemplate="%{customdata}: %{z:.0%}<extra></extra>", hoverongaps=False)
    figure.add_trace(cells.update(colorbar=colour_bar("Weight", percent=True)).update(look), row=row, col=col)
    across = token_axis([_visible(token) for token in tokens], MOST_LABELS)
    figure.update_xaxes(across, mirror=True, row=row, col=col)
    figure.update_yaxes(named_axis(names, downwards=True, most=MOST_LABELS), mirror=True, row=row, col=col)


def attention_html(patterns: Mapping[str, ArrayLike], tokens: Sequence[str]) -> str:
    """The text once for each name, coloured by where its last token looks, or the one that is pointed at."""

    def span(weights: np.ndarray, query: int) -> str:
        own = pd.Series(weights[query], dtype=float).round(2)
        own = own[own > 0].sort_values(ascending=False)
        most = ", ".join(f"{tokens[key]!r} {own[key]:.0%}" for key in own.index[:3])
        look = f"white-space:pre-wrap;background:{BLUE}{round(180 * weights[-1, query]):02x}"
        about = f'title="Looks at {html.escape(most)}" data-w="{html.escape(own.to_json())}"'
        return f'<span style="{look}" {about}>{html.escape(repr(tokens[query])[1:-1])}</span>'

    lines = [
        f'<b>{html.escape(name)}</b><p onmouseover="{ON_HOVER}">'
        f"{''.join(span(np.asarray(weights), query) for query in range(len(tokens)))}</p>"
        for name, weights in patterns.items()
    ]
    # Without these classes, notebooks typeset users' dollar signs as mathematics.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(lines)}</div>'


def _shown_tokens(tokens: Iterable[str], length: int = TOKEN_LENGTH) -> list[str]:
    return [escape(_visible(theme.shortened(own, length))) for own in tokens]


def _visible(token: str) -> str:
    """A space shows as an underscore, and a line break as its escape."""
    return repr(token.replace(" ", "_"))[1:-1]
