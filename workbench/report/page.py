"""A report as one HTML file that opens offline. All text given to it is shown as text."""

import json
import re
from collections.abc import Mapping
from typing import Any, Self

import jinja2
import pandas as pd
import plotly.graph_objects as go
from plotly.offline import get_plotlyjs

from workbench.plots.detection import coloured_text
from workbench.plots.files import BROWSER_CONFIG
from workbench.plots.tables import is_missing, with_named_index
from workbench.plots.theme import natural_width

TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("workbench", "report"), autoescape=True, trim_blocks=True, lstrip_blocks=True
)
# A figure, perhaps with its interval or count: "24.0", "+4.0 (+1.9 to +6.1)", "98% (49 of 50)", or a dash.
FIGURES = re.compile(r"([\d\s.,%±+\-−–—/()\[\]]|to|of|(?<=\d)e){0,32}")
LONG_TEXT = 40


class Page:
    """Blocks appear in the order in which they are added, and each call returns the page.

    Args:
        title: the main heading, and the name of the browser's tab.
        subtitle: a line under it.
        terms: meanings by term. Each is shown under the first finding, note or header that uses its term.
    """

    def __init__(self, title: str, subtitle: str = "", terms: Mapping[str, str] | None = None) -> None:
        self.title, self.subtitle, self._unexplained = title, subtitle, dict(terms or {})
        self._blocks: list[dict[str, Any]] = []

    def heading(self, text: str) -> Self:
        """Start a section.

        Args:
            text: its heading.
        """
        return self._add("heading", text=text)

    def paragraph(self, text: str) -> Self:
        """Add running text.

        Args:
            text: its line breaks are kept.
        """
        return self._add("paragraph", text=text)

    def verdict(self, text: str) -> Self:
        """The finding in plain words, made to stand out.

        Args:
            text: its line breaks are kept.
        """
        return self._add("verdict", text=text)

    def table(self, frame: pd.DataFrame, caption: str = "") -> Self:
        """Cells are shown as given, so round numbers first. A missing value is an empty cell.

        Args:
            frame: the table.
            caption: a note under it.
        """
        frame = with_named_index(frame)
        columns = [
            ["" if is_missing(cell) else str(cell) for cell in column.array] for _, column in frame.items()
        ]
        return self._add(
            "table",
            header=list(frame.columns),
            rows=list(zip(*columns, strict=True)),
            kinds=[_column_kind(cells) for cells in columns],
            caption=caption,
        )

    def figure(self, fig: go.Figure, caption: str = "") -> Self:
        """Add an interactive figure.

        Args:
            fig: any plotly figure.
            caption: a note under it.
        """
        return self._add("figure", plot=json.loads(fig.to_json()), width=natural_width(fig), caption=caption)

    def tokens(self, frame: pd.DataFrame, caption: str = "") -> Self:
        """Add texts whose tokens are coloured by their scores.

        Args:
            frame: with the columns text (its number), token and score.
            caption: a note under them.
        """
        return self._add("tokens", markup=coloured_text(frame), caption=caption)

    def settings(self, settings: Mapping[str, Any]) -> Self:
        """What made the results, as names and values.

        Args:
            settings: each value by its name.
        """
        return self._add("settings", pairs=list(settings.items()))

    def html(self) -> str:
        """The whole page, with plotly inside it if it has a figure."""
        has_figures = any(block["kind"] == "figure" for block in self._blocks)
        return TEMPLATES.get_template("page.html").render(
            title=self.title,
            subtitle=self.subtitle,
            blocks=self._blocks,
            plotly_js=get_plotlyjs() if has_figures else "",
            config=BROWSER_CONFIG,
        )

    def _add(self, kind: str, **content: Any) -> Self:
        self._blocks.append({"kind": kind, **content})
        shown = " ".join(map(str, [content.get("text"), content.get("caption"), *content.get("header", ())]))
        used = [
            term for term in self._unexplained if re.search(rf"(?<![\w-]){re.escape(term)}s?\b", shown, re.I)
        ]
        if used and kind != "heading":
            self._blocks.append(
                {"kind": "terms", "pairs": [(each, self._unexplained.pop(each)) for each in used]}
            )
        return self


def _column_kind(cells: list[str]) -> str:
    """The column's CSS class."""
    if all(FIGURES.fullmatch(cell) for cell in cells):
        return "number"
    return "prose" if max(map(len, cells)) > LONG_TEXT else "label"
