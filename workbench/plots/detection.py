"""Where a probe transfers and where it fails, and a detector's scores as coloured text."""

import html
import textwrap

import pandas as pd
import plotly.graph_objects as go

from workbench.plots import colour, theme
from workbench.plots.grids import grid, pivoted
from workbench.plots.series import curves
from workbench.plots.theme import BLUE, GREY, INK, ORANGE, Style, canvas, check_known, escape

MEASURES = {"auc": "AUC", "accuracy": "Accuracy"}
PLANES = {
    "truth": {"truth": "General truth direction", "polarity": "Polarity-sensitive direction"},
    "pca": {"pc1": "First principal component", "pc2": "Second principal component"},
}


def transfer_matrix(cells: pd.DataFrame, measure: str = "auc") -> go.Figure:
    """Each probe on each set, with the wording model in brackets and the log-probability's AUC below."""
    check_known("The measure", measure, MEASURES)
    names = cells["train"].unique().tolist()
    values, words, logprob = (
        pivoted(cells, "train", "test", column).loc[names, names].astype(float)
        for column in (measure, f"wording_{measure}", "logprob_auc")
    )
    printed = (100 * values).map("<b>{:.0f}</b>".format) + (100 * words).map("<br>({:.0f})".format)
    last = logprob.head(1).set_axis(["Log-probability\n(AUC)"])
    values, printed = pd.concat([values, last]), pd.concat([printed, (100 * last).map("{:.0f}".format)])
    label = f"{MEASURES[measure]} at layer {cells['layer'].iloc[0]}"
    figure = grid(values, printed, label, {"colorscale": colour.PALE_LEVELS, "zmin": 0, "zmax": 1})
    figure.add_hline(len(names) - 0.5, line={"color": INK, "width": 1.5})
    figure.update_xaxes(title_text="Tested on<br>(in brackets: the wording model)")
    return figure.update_layout(yaxis_title_text="Fitted on", height=figure.layout.height + 30)


def transfer_by_layer(table: pd.DataFrame, train: str | None = None, measure: str = "auc") -> go.Figure:
    """The probe of the set `train`, by default the first, on every set, layer by layer."""
    check_known("The measure", measure, MEASURES)
    names = table["train"].unique().tolist()
    if (train := names[0] if train is None else train) not in names:
        raise ValueError(f"No probe was fitted on {train!r}; choose from {names}.")
    wide = table[table["train"] == train].pivot(index="layer", columns="test", values=measure)[names]
    title = f"{MEASURES[measure]} of the probe fitted on\n{textwrap.fill(train, 30)}"
    figure = _by_layer(wide, title, height=320 + 20 * -(-len(names) // 2))
    return figure.update_traces(line_width=3, selector=names.index(train))


def validation_by_layer(candidates: pd.DataFrame, chosen: int) -> go.Figure:
    """A detector's validation figures at each layer; at the heads, those of the layer's best head."""
    best = candidates.loc[candidates.groupby("layer")["accuracy"].idxmax()].set_index("layer")
    figure = _by_layer(best[list(MEASURES)].rename(columns=MEASURES), "On held-out data", height=330)
    figure.add_vline(chosen, line={"color": GREY, "width": 1})
    return figure.add_annotation(x=chosen, y=0.08, text="chosen", showarrow=False, bgcolor="white")


def plane(points: pd.DataFrame, kind: str | None = None) -> go.Figure:
    """Examples in two dimensions. Colour gives the label, and an open marker a negation."""
    kind = ("truth" if "truth" in points else "pca") if kind is None else kind
    check_known("The kind", kind, PLANES)
    if kind == "truth" and kind not in points:
        raise ValueError("The truth-polarity plane needs statements with and without negation; use 'pca'.")
    (x, x_title), (y, y_title) = PLANES[kind].items()
    figure = canvas(450, x_title, y_title)
    for (negated, label), rows in points.groupby(["negated", "label"]):
        style = Style(BLUE, "circle") if label else Style(theme.VERMILION, "diamond")
        marks = style.trace(f"Label {label}", rows[x], rows[y], "%{text}", size=6)
        marks.text = [f"{escape(row.text, 50)}<br><i>{escape(row.set)}</i>" for row in rows.itertuples()]
        if negated:
            marks.update(name=f"Label {label}, negated", marker_symbol=f"{style.symbol}-open")
        figure.add_trace(marks.update(marker_opacity=0.75))
    return figure


def coloured_text(tokens: pd.DataFrame) -> str:
    """HTML with a line for each text: blue where a token's score is above 0, and amber where it is below."""
    theme.require(tokens, "text", "token", "score")
    plain = theme.flagged(tokens, "opening")
    reach = float(tokens["score"][~plain | plain.all()].abs().quantile(0.9)) or 1.0

    def span(token: str, score: float, plain: bool = False) -> str:
        shade = f"{BLUE if score > 0 else ORANGE}{round(140 * min(abs(score) / reach, 1) * (not plain)):02x}"
        return f'<span style="background:{shade}" title="{score:+.2f}">{html.escape(token)}</span>'

    lines = [
        f'<div style="margin:0.3em 0">{"".join(map(span, rows["token"], rows["score"], plain[rows.index]))}'
        f'<small style="color:{GREY}">  {rows["score"].iloc[-1]:+.2f}</small></div>'
        for _, rows in tokens.groupby("text")
    ]
    key = f"{span(f' label 0: {-reach:.1f} ', -reach)} {span(f' label 1: +{reach:.1f} ', reach)}"
    lines.append(f"<small>{key}</small>")
    style = f"white-space:pre-wrap;overflow-wrap:anywhere;background:white;color:{INK}"
    # Without these classes, notebooks typeset users' dollar signs as mathematics.
    return f'<div class="tex2jax_ignore mathjax_ignore" style="{style}">{"".join(lines)}</div>'


def _by_layer(wide: pd.DataFrame, title: str, height: int) -> go.Figure:
    figure = curves(wide, "Layer", title, height=height)
    figure.add_hline(0.5, line={"color": GREY, "width": 1, "dash": "dot"})
    figure.update_xaxes(dtick=1 if len(wide) < 8 else None)
    return figure.update_yaxes(range=[-0.03, 1.03], tickformat=".0%")
