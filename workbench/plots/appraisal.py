"""What free text gains in a trait, against what it keeps of its answers."""

import pandas as pd
import plotly.graph_objects as go

from workbench.plots.theme import canvas, escape, method_style, require


def trait_against_answering(table: pd.DataFrame, curve: pd.DataFrame) -> go.Figure:
    """A large marker for each method of `table`, and a faint line through its settings in `curve`.

    Both have the columns method, setting, trait, answers and success.
    """
    require(table, "method", "setting", "trait", "answers", "success")
    figure = canvas(330 + 20 * ((len(table) + 1) // 2))
    for frame, reported in ((curve, False), (table, True)):
        for method, rows in frame.groupby("method", sort=False):
            style = method_style(method)
            figure.add_scatter(
                x=100 * rows["answers"],
                y=100 * rows["trait"],
                customdata=100 * rows["success"],
                text=[escape(setting) for setting in rows["setting"]],
                name=escape(method, 40),
                legendgroup=escape(method),
                showlegend=reported,
                mode="markers" if reported else "lines+markers",
                marker=style.marker(13 if reported else 6),
                line=style.line(),
                opacity=1 if reported else 0.4,
                hovertemplate=f"{escape(method)} %{{text}}, {'reported' if reported else 'while choosing'}"
                "<br>success %{customdata:.0f}%<extra></extra>",
            )
    figure.update_xaxes(title_text="Still answers (%)", range=[-4, 104], showgrid=True)
    return figure.update_layout(
        yaxis_title_text="Has the trait (%)", yaxis_range=[-5, 105], legend_tracegroupgap=0
    )
