"""The three answers to "how many dimensions?", side by side."""

import pandas as pd
import plotly.graph_objects as go

from workbench.plots import theme
from workbench.plots.cones import cross_out

QUESTIONS = {
    "decodable": ("Probe", "Rank removed", "Probe's AUC"),
    "causal": ("Swap", "Rank swapped", "AUC by the source"),
    "cone": ("Cone", "Size", "ASR"),
}
ARMS = {
    "Learned": theme.Style(theme.INDIGO, "star"),
    "Mean differences": theme.METHODS["DIM"],
    "Other topic": theme.Style(theme.GREEN, "triangle-up", "dashdot"),
    "Shuffled labels": theme.Style(theme.PINK, "x", "dot"),
    "Whole stream": theme.METHODS["Base"],
}


def by_rank(table: pd.DataFrame) -> go.Figure:
    """A panel for each question and a curve for each arm, from the table of `wb.dimensions`."""
    theme.require(table, "question", "arm", "rank", "value", "low", "high", "case")
    asked = {name: QUESTIONS[name] for name in table["question"].unique()}
    figure = theme.subplots([title for title, *_ in asked.values()], 380, gap=0.1)
    for column, (name, (_, across, upwards)) in enumerate(asked.items(), 1):
        arms = table[table["question"] == name].groupby("arm", sort=False)
        ranks = table.query("question == @name and arm != 'Whole stream'")["rank"]
        for number, (arm, rows) in enumerate(arms):
            style = ARMS.get(str(arm), theme.method_style(arm))
            hover = f"{theme.escape(arm)}<br>%{{y:.2f}}"
            if arm == "Whole stream":
                ends = [ranks.min() - 0.3, ranks.max() + 0.3]
                curve = style.trace(arm, ends, [rows["value"].iloc[0]] * 2, hover).update(mode="lines")
            else:
                # Arms stand a little apart, or their bars would hide each other.
                rows = rows.assign(x=rows["rank"] + 0.07 * (number - (len(arms) - 1) / 2))
                bars = rows["low"], rows["high"]
                curve = style.trace(arm, rows["x"], rows["value"], hover, 7, line=True, bars=bars)
                axes = {"xaxis": f"x{column}", "yaxis": f"y{column}"}
                cross_out(figure, rows[rows["case"] == "rejected"], "value", **axes)
            theme.add_once(figure, curve, row=1, col=column)
        figure.update_xaxes(title_text=across, tickvals=ranks.unique(), tickangle=0, row=1, col=column)
        figure.update_yaxes(title_text=upwards, range=[-0.03, 1.03], row=1, col=column)
    return figure
