"""A report as one HTML file that opens offline. All text given to it is shown as text."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Self

import jinja2
import pandas as pd
import plotly.graph_objects as go
from plotly.offline import get_plotlyjs

from workbench.plots.detection import coloured_text
from workbench.plots.files import BROWSER_CONFIG
from workbench.plots.tables import as_text, to_csv, with_named_index
from workbench.plots.theme import natural_width
from workbench.plots.vector import with_vector_cells

TEMPLATE = jinja2.Environment(
    loader=jinja2.PackageLoader("workbench", "report"), autoescape=True, trim_blocks=True, lstrip_blocks=True
).get_template("page.html")
# A figure, perhaps with its interval or count: "24.0", "+4.0 (+1.9 to +6.1)", "98% (49 of 50)", or a dash.
FIGURES = re.compile(r"([\d\s.,%±+\-−–—/()\[\]]|to|of|(?<=\d)e){0,32}")
LONG_TEXT = 40


class Page:
    """Blocks appear in the order in which they are added, and each call returns the page.

    The reader can save each table as CSV and each figure as SVG.

    Args:
        title: the main heading, and the name of the browser's tab.
        subtitle: a line under it.
        terms: meanings by term. Each is shown under the first finding, note or header that uses its term.
    """

    def __init__(self, title: str, subtitle: str = "", terms: Mapping[str, str] | None = None) -> None:
        self.title, self.subtitle, self._terms = title, subtitle, dict(terms or {})
        self.blocks: list[dict[str, Any]] = []

    def heading(self, text: str) -> Self:
        """Start a section, with `text` as its heading."""
        return self._add("heading", text=text)

    def paragraph(self, text: str) -> Self:
        """Add running `text`. Its line breaks are kept."""
        return self._add("paragraph", text=text)

    def verdict(self, text: str) -> Self:
        """Add a finding in plain words, made to stand out. The line breaks of `text` are kept."""
        return self._add("verdict", text=text)

    def table(self, frame: pd.DataFrame, caption: str = "") -> Self:
        """Add `frame` over its `caption`. Cells are shown as given, and a missing value as an empty one."""
        frame = with_named_index(frame)
        columns = [as_text(column) for _, column in frame.items()]
        rows = list(zip(*columns, strict=True))
        kinds = [_column_kind(cells) for cells in columns]
        shown = {"header": list(frame.columns), "rows": rows, "kinds": kinds}
        return self._add("table", **shown, csv=to_csv(frame), caption=caption)

    def figure(self, fig: go.Figure, caption: str = "") -> Self:
        """Add `fig`, which is any plotly figure and stays interactive, over its `caption`."""
        plot, vector = json.loads(fig.to_json()), None
        if any(trace.type == "heatmap" for trace in fig.data):
            with suppress(ValueError):  # an unusual heat map is saved as plotly draws it
                vector = json.loads(with_vector_cells(fig).to_json())
        return self._add("figure", plot=plot, vector=vector, width=natural_width(fig), caption=caption)

    def tokens(self, frame: pd.DataFrame, caption: str = "") -> Self:
        """Add coloured texts over a `caption`. `frame` has the columns text (its number), token and score."""
        return self._add("tokens", markup=coloured_text(frame), csv=to_csv(frame), caption=caption)

    def settings(self, settings: Mapping[str, Any]) -> Self:
        """Add what made the results: each value of `settings`, beside its name."""
        return self._add("settings", pairs=list(settings.items()))

    def html(self) -> str:
        """The whole page, with plotly inside it if it has a figure."""
        plotly_js = get_plotlyjs() if any(block["kind"] == "figure" for block in self.blocks) else ""
        return TEMPLATE.render(page=self, plotly_js=plotly_js, config=BROWSER_CONFIG)

    def _add(self, kind: str, **content: Any) -> Self:
        self.blocks.append({"kind": kind, **content})
        shown = " ".join(map(str, [content.get("text"), content.get("caption"), *content.get("header", ())]))
        used = [term for term in self._terms if re.search(rf"(?<![\w-]){re.escape(term)}s?\b", shown, re.I)]
        if used and kind != "heading":
            self.blocks.append({"kind": "terms", "pairs": [(each, self._terms.pop(each)) for each in used]})
        return self


def _column_kind(cells: list[str]) -> str:
    """The column's CSS class."""
    if all(FIGURES.fullmatch(cell) for cell in cells):
        return "number"
    return "prose" if max(map(len, cells)) > LONG_TEXT else "label"
