import asyncio
import re
import struct
import sys
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import plotly.graph_objects as go
import pytest
from plots import examples, printed

from workbench import plots
from workbench.plots.vector import with_vector_cells

TITLE = "<b>$x$</b> %{z} & co"


@pytest.fixture(scope="module")
def exported(chrome, tmp_path_factory):
    """One Chrome draws for all the tests, from inside a running event loop, as in a notebook."""
    folder = tmp_path_factory.mktemp("figures")
    heads = plots.head_map(examples.accuracy(32, 32), title=TITLE)
    files = dict.fromkeys(["heads.pdf", "heads.svg", "heads.png"], heads)
    files["curves.pdf"] = plots.mc1_against_kl(examples.curves())
    files["printed.svg"] = plots.tau_rho(examples.tau_rho())

    async def notebook_cell():
        plots.export_all({folder / name: figure for name, figure in files.items()})

    asyncio.run(notebook_cell())
    return folder


def svg_texts(path):
    return ["".join(node.itertext()) for node in ElementTree.parse(path).findall(".//{*}text")]


def test_a_large_head_map_is_exported_as_shapes_with_no_bitmap(exported):
    svg = (exported / "heads.svg").read_text(encoding="utf-8")
    assert "<image" not in svg
    assert svg.count('class="point"') >= 32 * 32
    assert not re.search(rb"/Subtype\s*/Image", (exported / "heads.pdf").read_bytes())


def test_pictures_have_their_printed_width(exported):
    assert printed.inches(exported / "heads.pdf")[0] == pytest.approx(3.4, abs=0.02)
    assert printed.inches(exported / "curves.pdf")[0] == pytest.approx(7, abs=0.02)
    assert struct.unpack(">I", (exported / "heads.png").read_bytes()[16:20])[0] == pytest.approx(1020, abs=2)


@pytest.mark.parametrize(("name", "word"), [("heads.pdf", "Head"), ("curves.pdf", "Random")])
def test_a_pdf_has_whole_readable_text_and_no_loading_message(exported, name, word):
    words = dict(printed.words(exported / name))
    assert not any("Loading" in found for found in words)
    _, top, _, bottom = words[word]
    line_per_point = 1.11  # Helvetica's ascent plus descent
    assert (bottom - top) / line_per_point >= 7
    assert bottom < 72 * printed.inches(exported / name)[1]


def test_users_text_and_printed_values_reach_the_picture(exported):
    assert TITLE in svg_texts(exported / "heads.svg")
    assert {"24.6†", "26.6", "29.0*"} <= set(svg_texts(exported / "printed.svg"))


def test_each_cell_becomes_a_rectangle_in_its_place_on_the_same_scale():
    figure = plots.head_map([[0.5, 0.6, np.nan], [0.7, 0.8, 0.9]])
    bars = with_vector_cells(figure).data[0]
    cells = {
        (base + height / 2, x): z
        for base, height, x, z in zip(bars.base, bars.y, bars.x, bars.marker.color, strict=True)
    }
    assert cells == {(0, 0): 0.5, (0, 1): 0.6, (1, 0): 0.7, (1, 1): 0.8, (1, 2): 0.9}
    original = figure.data[0]
    assert original.type == "heatmap"
    assert (bars.marker.cmin, bars.marker.cmax) == (original.zmin, original.zmax)
    assert bars.marker.colorscale == original.colorscale


def test_a_users_own_heat_map_keeps_its_names_and_direction():
    figure = go.Figure(
        go.Heatmap(z=[[1, 2], [3, 4]], x=["a", "b"], y=[10, 20]), {"yaxis_autorange": "reversed"}
    )
    vector = with_vector_cells(figure)
    assert vector.layout.xaxis.ticktext == ("a", "b")
    assert (vector.layout.yaxis.range, vector.data[0].base) == ((25, 5), (5, 5, 15, 15))


def test_without_chrome_the_fix_is_named_and_html_still_works(tmp_path, monkeypatch):
    pytest.importorskip("kaleido", reason="kaleido is absent: install the export extra")
    monkeypatch.setattr("choreographer.browsers.Chromium.find_browser", lambda **_: None)
    figure, earlier = plots.head_map([[0.625]]), tmp_path / "map.pdf"
    earlier.write_bytes(b"earlier")
    with pytest.raises(RuntimeError, match="plotly_get_chrome"):
        plots.export(figure, earlier)
    assert earlier.read_bytes() == b"earlier"
    page = plots.export(figure, tmp_path / "map.html").read_text(encoding="utf-8")
    assert "plotly.js v" in page
    assert not re.search("<script[^>]* src=", page)


def test_without_kaleido_the_fix_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "kaleido", None)
    with pytest.raises(RuntimeError, match="pip install 'kaleido"):
        plots.export(plots.head_map([[0.6]]), tmp_path / "map.svg")
    assert not list(tmp_path.iterdir())


def test_a_failed_write_leaves_the_earlier_file_whole(tmp_path, monkeypatch):
    path = plots.export(pd.DataFrame({"a": [1]}), tmp_path / "table.csv")

    def fill_the_disk(file, content):
        file.write_text("half")
        raise OSError("No space left on device")

    monkeypatch.setattr(Path, "write_bytes", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        plots.export(pd.DataFrame({"a": [2]}), path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["a\n1\n"]


def test_a_result_gives_its_table_or_its_figure_as_the_suffix_asks(tmp_path):
    frame = examples.gains()
    result = SimpleNamespace(to_frame=lambda: frame, figure=lambda: plots.gains(frame, unit="My unit"))
    tex, markdown, page = plots.export_all({tmp_path / f"a.{end}": result for end in ("tex", "MD", "html")})
    assert (tex.read_text(), markdown.read_text()) == (plots.to_latex(frame), plots.to_markdown(frame))
    assert "My unit" in page.read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("thing", "name", "width", "cause"),
    [
        (go.Figure(), "a.jpg", None, "which format"),
        (go.Figure(), "a.csv", None, "would hold a table"),
        (pd.DataFrame({"figure": [1]}), "a.pdf", None, "would hold a figure"),
        (go.Figure(), "a.pdf", "wide", "inches"),
        (go.Figure(), "a.pdf", 800, "inches"),
    ],
)
def test_a_bad_export_is_refused_with_the_cause(tmp_path, thing, name, width, cause):
    with pytest.raises(ValueError, match=cause):
        plots.export(thing, tmp_path / name, width=width)


def test_a_heat_map_that_rectangles_would_get_wrong_stays_as_it_is():
    named = go.Heatmap(z=[[1, 2]], x=["a", "b"])
    for traces in ([named, go.Scatter(x=["b"], y=[0])], [go.Heatmap(x=[0, 1], y=[0, 0], z=[1, 2])]):
        kept = with_vector_cells(go.Figure(traces))
        assert kept.data[0].type == "heatmap" and kept.layout.xaxis.type is None
