import json
import re
import shutil
from html import unescape
from xml.etree import ElementTree

import pandas as pd
import plotly.graph_objects as go
import pytest
from plots import examples

from workbench import plots
from workbench.report.page import Page

MARKUP = "</script><!-- <i>$x$</i> {{ 7 * 7 }} &amp;"
CUT_WORDS = r"""cells => cells.flatMap(({ firstChild: text }) =>
  [...text.data.matchAll(/\w+/g)].filter(word => {
    const range = new Range();
    range.setStart(text, word.index);
    range.setEnd(text, word.index + word[0].length);
    return range.getClientRects().length > 1;
}).map(String))"""


def contents(html, tag):
    return [unescape(text) for text in re.findall(rf"<{tag}\b[^>]*>(.*?)</{tag}>", html, re.DOTALL)]


def full_page(text):
    page = Page(text, text).verdict(text).heading(text).paragraph(text).settings({text: text})
    page.table(pd.DataFrame({text: [text]}), text)
    return page.figure(plots.gains(examples.gains([text])), text)


def test_blocks_appear_in_order_and_a_page_without_figures_has_no_script():
    html = Page("Title", "Sub").verdict("Finding").heading("Part").paragraph("Words").html()
    assert re.findall(r">(\w+)</(?:h1|h2|p)>", html) == ["Title", "Sub", "Finding", "Part", "Words"]
    assert "<script" not in html


def test_cells_are_shown_as_given():
    frame = pd.DataFrame({"k": [12, 48], "kl": [0.123456789, None], "text": ["007", "Q: a\nA: " + "b" * 500]})
    html = Page("Title").table(frame).html()
    assert contents(html, "th") == ["k", "kl", "text"]
    assert contents(html, "td") == ["12", "0.123456789", "007", "48", "", frame["text"][1]]
    assert re.findall('<th class="(.+?)"', html) == ["number", "number", "prose"]


def test_users_text_stays_text_in_every_block():
    html = full_page(MARKUP).html()
    for tag in ("title", "h1", "h2", "p", "dt", "dd", "th", "td", "figcaption"):
        assert set(contents(html.split("</main>")[0], tag)) == {MARKUP}
    assert "<i>$x$" not in html


def test_a_figures_data_cannot_end_its_script():
    html = Page("Title").figure(go.Figure(go.Scatter(y=[1, 2], name=MARKUP))).html()
    (data,) = re.findall('<script type="application/json">(.*?)</script>', html)
    assert json.loads(data)[0]["data"][0]["name"] == MARKUP


def test_plotly_is_inside_the_page_once():
    figure = plots.head_map([[0.6]])
    html = Page("Title").figure(figure).figure(figure).html()
    assert html.count("* plotly.js v") == 1
    assert not re.search("<script[^>]* src=", html)


def test_a_heat_map_that_has_no_vector_form_is_still_shown():
    assert '"transpose": true' in Page("Title").figure(go.Figure(go.Heatmap(z=[[1]], transpose=True))).html()


@pytest.fixture(scope="module")
def show(tmp_path_factory):
    """Opens a page offline, at a width. It must fetch nothing and raise nothing."""
    playwright = pytest.importorskip(
        "playwright.sync_api", reason="playwright is absent: install the dev extra"
    )
    chrome = shutil.which("chromium") or shutil.which("google-chrome")
    if not chrome:
        pytest.skip("Chrome is absent: install chromium")
    path, requests, errors = tmp_path_factory.mktemp("page") / "page.html", set(), []

    def show(page, width):
        path.write_text(page.html(), encoding="utf-8")
        tab = browser.new_page(viewport={"width": width, "height": 800}, offline=True)
        tab.on("request", lambda request: requests.add(request.url))
        tab.on("pageerror", lambda error: errors.append(error))
        tab.goto(path.as_uri())
        return tab

    with playwright.sync_playwright() as driver, driver.chromium.launch(executable_path=chrome) as browser:
        yield show
    assert ({url for url in requests if not url.startswith("blob:")}, errors) == ({path.as_uri()}, [])


@pytest.mark.slow
@pytest.mark.parametrize("width", [1100, 390])
def test_the_page_draws_offline_and_fits_a_laptop_and_a_phone(show, width):
    page = full_page(MARKUP).figure(plots.head_maps_from_frame(examples.heads(), difference=True))
    page.table(pd.DataFrame({"prompt": ["a\nb " * 30], "answer": ["x" * 300]}))
    page.table(pd.DataFrame({name: ["an uncharacteristically long reply " * 3] for name in "ABCD"}))
    tab = show(page, width)
    tab.wait_for_function("document.querySelectorAll('.hm image').length == 3")
    assert tab.locator(".ytick text").first.text_content().replace(" ", "") == MARKUP.replace(" ", "")
    overflowing = "all => all.filter(box => box.scrollWidth > box.clientWidth).length"
    assert tab.locator("html, .scroll").evaluate_all(overflowing) == 0
    assert tab.locator("table").last.locator("td").evaluate_all(CUT_WORDS) == []


@pytest.mark.slow
def test_the_reader_saves_tables_as_csv_and_figures_as_vectors(show):
    frame = pd.DataFrame({"τ, #1": ['50% "é" & <b>\nmore', "=1+1"], "kl": [0.123456789, None]})
    page = Page("Title").table(frame).figure(plots.head_map([[0.6, 0.9, 0.7], [0.5, 0.8, 1.0]]))
    tab, saved = show(page.figure(plots.gains(examples.gains(["$x$ costs $5"]))), 390), {}
    for link in tab.get_by_text("Save as").all():
        with tab.expect_download() as download:
            link.click()
        saved[download.value.suggested_filename] = download.value.path()
    assert list(saved) == ["table-1.csv", "figure-1.svg", "figure-2.svg"]
    pd.testing.assert_frame_equal(pd.read_csv(saved["table-1.csv"]), frame.replace("=1+1", "'=1+1"))
    cells, gains = (ElementTree.parse(saved[f"figure-{number}.svg"]).getroot() for number in (1, 2))
    assert not cells.findall(".//{*}image") and len(cells.findall(".//{*}g[@class='point']")) >= 6
    assert "$x$ costs $5" in "".join(gains.itertext())


def test_a_term_is_explained_once_where_it_first_appears():
    page = Page("A title", terms={"ITI": "one meaning", "KL": "another", "head": "never used"})
    page.verdict("NL-ITI is ahead.").paragraph("So is ITI.").table(pd.DataFrame({"KL": [1]}), "Of ITI.")
    html = page.html()
    assert (
        html.index("So is ITI.") < html.index("one meaning") < html.index("Of ITI.") < html.index("another")
    )
    assert (html.count("one meaning"), "never used" in html) == (1, False)
