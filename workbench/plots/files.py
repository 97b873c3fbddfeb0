"""Figures and tables as files. The file's suffix chooses the format."""

import asyncio
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from numbers import Real
from pathlib import Path
from typing import Any

import plotly.graph_objects as go

from workbench.plots.compose import figure_of
from workbench.plots.latex import to_latex
from workbench.plots.parts import copied
from workbench.plots.tables import to_csv, to_markdown
from workbench.plots.theme import check_known, natural_width
from workbench.plots.vector import with_vector_cells
from workbench.plots.venues import NO_VENUE, VENUES, Venue, for_print, keep_room, warn_if_too_tall
from workbench.storage.store import atomic

# Dots per inch of each picture format. SVG and PDF count in CSS pixels, which are 96 to the inch.
PICTURES = {".pdf": 96, ".svg": 96, ".png": 300}
NARROWEST, WIDEST = 2, 50
ROUNDING = 0.01  # inches. Chrome rounds a page up, and LaTeX would call it overfull.
BROWSER_CONFIG = {"displayModeBar": False, "responsive": True, "typesetMath": False}


def export(
    thing: Any, path: str | Path, *, width: str | float | None = None, venue: str | None = None, **table: Any
) -> Path:
    """Write a figure as .pdf, .svg, .png or offline .html, or a DataFrame as .tex, .md or .csv.

    Args:
        thing: a figure or a table. A result gives its `.figure()` or its `.to_frame()`, as the suffix asks.
        path: the file.
        width: "column", "page" or a number of inches. By default a column for one panel, else the page.
        venue: "icml", "neurips", "iclr", "acl", "aaai" or "tmlr". It sets those widths and the text's size,
            and drops working titles.
        **table: for a .tex file, the options of `plots.to_latex`.
    """
    return export_all({path: thing}, width=width, venue=venue, **table)[0]


def export_all(
    things: Mapping[Any, Any], *, width: str | float | None = None, venue: str | None = None, **table: Any
) -> list[Path]:
    """`export` each of `{path: thing}`, starting Chrome once. Nothing is written until all are drawn."""
    if venue is not None:
        check_known("The venue", str(venue).lower(), VENUES)
    paper = VENUES[venue.lower()] if venue else NO_VENUE
    inches = getattr(paper, width) if width in ("column", "page") else width
    if inches is not None and not (isinstance(inches, Real) and NARROWEST <= float(inches) <= WIDEST):
        raise ValueError(f'The width is {width!r}; give "column", "page" or {NARROWEST} to {WIDEST} inches.')
    if table and not any(Path(name).suffix.lower() == ".tex" for name in things):
        raise ValueError(f"{min(table)}= is not an option of these files; only a .tex table takes options.")
    tables: dict[str, Any] = {".tex": partial(to_latex, **table), ".md": to_markdown, ".csv": to_csv}
    contents, pictures = {}, {}
    for name, thing in things.items():
        path = Path(name)
        suffix = path.suffix.lower()
        if suffix in tables:
            contents[path] = tables[suffix](thing).encode()
        elif suffix == ".html":
            contents[path] = _html(figure_of(thing, path), inches, paper).encode()
        elif suffix in PICTURES:
            pictures[path] = _picture(figure_of(thing, path), suffix, inches, paper)
        else:
            known = ", ".join([*PICTURES, ".html", *tables])
            raise ValueError(f"The name {path} does not say which format to write; end it in one of {known}.")
    if pictures:
        # A notebook already runs an event loop, so ours gets a thread of its own.
        with ThreadPoolExecutor(1) as thread:
            contents |= thread.submit(asyncio.run, _render(pictures)).result()
    for path, content in contents.items():
        with atomic(path) as temporary:
            temporary.write_bytes(content)
    return [Path(name) for name in things]


def _html(figure: go.Figure, inches: Any, paper: Venue) -> str:
    width = "100%"
    if inches is not None or paper is not NO_VENUE:
        figure, pixels = _sized(figure, inches, paper)
        width = f"{pixels}px"
    return figure.to_html(include_plotlyjs=True, config=BROWSER_CONFIG, default_width=width)


def _picture(figure: go.Figure, suffix: str, inches: Any, paper: Venue) -> tuple[dict[str, Any], ...]:
    """The figure to draw and kaleido's options. Text keeps its size in points, whatever the width."""
    figure, pixels = _sized(figure, inches, paper)
    height = figure.layout.height or round(0.7 * pixels)
    scale = PICTURES[suffix] / paper.pixels_per_inch
    options = {"width": pixels, "height": height, "format": suffix[1:], "scale": scale}
    return with_vector_cells(figure).to_dict(), options


def _sized(figure: go.Figure, inches: Any, paper: Venue) -> tuple[go.Figure, int]:
    inches = float(inches or getattr(paper, natural_width(figure))) - ROUNDING * (paper is not NO_VENUE)
    pixels = int(inches * paper.pixels_per_inch)
    figure = copied(figure) if paper is NO_VENUE else for_print(figure, pixels)
    keep_room(figure, "x", pixels)
    keep_room(figure, "y", height := figure.layout.height or 0.7 * pixels)
    if paper is not NO_VENUE:
        warn_if_too_tall(height / paper.pixels_per_inch)
    return figure, pixels


async def _render(pictures: dict[Path, Any]) -> dict[Path, bytes]:
    try:
        from choreographer.errors import BrowserDepsError, BrowserFailedError, ChromeNotFoundError
        from kaleido import Kaleido, PageGenerator
    except ImportError as error:
        raise RuntimeError(
            "PDF, SVG and PNG need kaleido; run `pip install 'kaleido>=1'`, or export to .html instead."
        ) from error
    # MathJax would be fetched from the network, and can leave its "Loading" message in a PDF.
    page = PageGenerator(mathjax=False)
    # Kaleido prints with a margin, which would shrink the text and cut off the foot of a wide figure.
    page.header += "<style>@page { margin: 0 } img { display: block }</style>"
    try:
        async with Kaleido(page_generator=page) as chrome:
            return {path: await chrome.calc_fig(fig, opts=opts) for path, (fig, opts) in pictures.items()}
    except (ChromeNotFoundError, BrowserDepsError, BrowserFailedError) as error:
        raise RuntimeError(
            "PDF, SVG and PNG need Chrome, which is absent or did not start; run `plotly_get_chrome`, "
            "set BROWSER_PATH to a Chrome or Chromium, or export to .html instead."
        ) from error
