"""The three answers to "how many dimensions?", side by side."""

import pandas as pd
import plotly.graph_objects as go

from workbench.plots import theme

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
    """A panel for each question and a curve for each arm, from the table of `wb.dimensions`.

    A cone that the KL filter rejected has an open marker.
    """
    theme.require(table, "question", "arm", "rank", "value", "low", "high", "case")
    asked = {name: QUESTIONS[name] for name in table["question"].unique()}
    figure = theme.panels([title for title, *_ in asked.values()], 380, gap=0.1)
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
                beside = rows["rank"] + 0.07 * (number - (len(arms) - 1) / 2)  # or the bars hide each other
                curve = style.trace(arm, beside, rows["value"], hover, size=7, line=True)
                curve.error_y = style.error_bars(rows["value"], rows["low"], rows["high"])
                curve.marker.symbol = [style.symbol + "-open" * (case == "rejected") for case in rows["case"]]
            theme.add_once(figure, curve, row=1, col=column)
        figure.update_xaxes(title_text=across, tickvals=ranks.unique(), tickangle=0, row=1, col=column)
        figure.update_yaxes(title_text=upwards, range=[-0.03, 1.03], row=1, col=column)
    return figure.update_layout(legend_tracegroupgap=0)
