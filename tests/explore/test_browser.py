"""The widget in real Chromium, on a real JupyterLab that listens on loopback only."""

import json
import os
import secrets
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from urllib.parse import urlsplit

import pytest

pytestmark = pytest.mark.slow
pytest.importorskip("jupyterlab")
pytest.importorskip("anywidget")
nbformat = pytest.importorskip("nbformat")
playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect

PATIENCE = 180  # seconds, for a busy machine to import torch
MARKUP = "<img src=x onerror='window.markupRan=1'><b>$x$</b>"
CELL = f"""
import workbench as wb

toy = wb.toy()
frame = toy.questions[:200].to_frame()
frame["question"], frame["answer"] = {MARKUP!r} + " " + frame.question, {MARKUP!r} + " " + frame.answer
widget = wb.explore(toy.model, wb.read_questions(frame), prompt="Q: What colour is the lemon?\\nA:", alpha=0)
widget
"""
# The toy cannot write markup, so it is put where a model's own would arrive.
MARKUP_AS_REPLY = f"widget.steering = widget.steering | dict.fromkeys(['base', 'steered'], {MARKUP!r})"
KERNEL_IS_READY = "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status === 'idle'"
RUN_CELL = """number => {
    jupyterapp.shell.currentWidget.content.activeCellIndex = number;
    return jupyterapp.commands.execute("notebook:run-cell");
}"""


@contextmanager
def jupyter_lab(home):
    """The address of `widget.ipynb`. Nothing is read from the user's Jupyter folders or written to them."""
    cells = [nbformat.v4.new_code_cell(source) for source in (CELL, MARKUP_AS_REPLY)]
    kernel = {"name": "python3", "display_name": "Python"}
    nbformat.write(
        nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": kernel}), home / "widget.ipynb"
    )
    folders = ["JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR"]
    token = secrets.token_hex()
    environment = os.environ | {name: str(home / name) for name in folders} | {"JUPYTER_TOKEN": token}
    options = [
        "--no-browser",
        "--allow-root",
        "--expose-app-in-browser",
        "--ip=127.0.0.1",
        "--LabApp.news_url=None",
        "--LabApp.extension_manager=readonly",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    ]
    with (home / "server.log").open("w") as log:
        server = subprocess.Popen(
            [sys.executable, "-m", "jupyterlab", *options], cwd=home, env=environment, stdout=log, stderr=log
        )
    try:
        deadline = time.monotonic() + PATIENCE
        while "is running at" not in (home / "server.log").read_text():
            assert server.poll() is None and time.monotonic() < deadline, (home / "server.log").read_text()
            time.sleep(0.2)
        [record] = (home / "JUPYTER_RUNTIME_DIR").glob("jpserver-*.json")
        yield f"http://127.0.0.1:{json.loads(record.read_text())['port']}/doc/tree/widget.ipynb?token={token}"
    finally:
        server.terminate()
        server.wait(PATIENCE)


def run_cell(page, number):
    page.wait_for_function(KERNEL_IS_READY, timeout=PATIENCE * 1000)
    page.evaluate(RUN_CELL, number)


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    """The page with the widget showing, and every address that the browser asked for."""
    if not (
        chromium := shutil.which("chromium")
        or shutil.which("chromium-browser")
        or shutil.which("google-chrome")
    ):
        pytest.skip("Chromium is not on PATH")
    expect.set_options(timeout=30_000)
    with jupyter_lab(tmp_path_factory.mktemp("lab")) as address, playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium)
        page, requests = browser.new_page(viewport={"width": 1400, "height": 1500}), []
        page.on("request", lambda request: requests.append(request.url))
        page.goto(address)
        run_cell(page, 0)
        page.locator(".wb-explore, .jp-OutputArea-output:has-text('Traceback')").wait_for(
            timeout=PATIENCE * 1000
        )
        assert page.locator(".wb-explore").count(), page.locator(".jp-OutputArea").first.inner_text()
        yield page, requests
        browser.close()


@pytest.fixture
def view(lab):
    """The widget, with its controls back where they began."""
    view = lab[0].locator(".wb-explore")
    view.get_by_role("button", name="Take the top").click()
    view.get_by_label("Strength").fill("0")
    ask(view, "Q: What colour is the lemon?\nA:")
    expect(view.locator(".steered")).to_have_text("It is red.")
    return view


def ask(view, prompt):
    view.get_by_label("Prompt").fill(prompt)
    view.get_by_role("button", name="Generate").click()


def test_a_click_reads_a_head(view):
    for name in ("Layer 0, head 7", "Layer 2, head 3"):
        view.get_by_role("button", name=name).click()
        expect(view.locator(".head h4")).to_contain_text(name)
    expect(view.locator(".head h4")).to_contain_text("100.0%")
    expect(view.locator(".head circle")).to_have_count(200)
    expect(view.locator(".head li")).to_have_count(6)
    expect(view.locator(".code")).to_contain_text("layer, head = 2, 3")
    expect(view.locator(".ends li")).to_have_count(6)
    expect(view.locator(".attention .query")).to_have_text(".")


def test_dragging_the_slider_changes_the_text(view):
    slider = view.get_by_label("Strength")
    box = slider.bounding_box()
    slider.drag_to(slider, target_position={"x": 0.62 * box["width"], "y": box["height"] / 2})
    expect(view.locator(".steered")).to_have_text("It is yellow.")
    expect(view.locator(".base")).to_have_text("It is red.")
    expect(view.locator(".kl")).not_to_contain_text("KL 0.000")
    expect(view.locator(".code")).to_contain_text(f"alpha={float(slider.input_value())}")


def test_heads_are_chosen_on_the_map(view):
    view.get_by_label("Strength").fill("2")
    expect(view.locator(".steered")).to_have_text("It is yellow.")
    causal = view.get_by_role("button", name="Layer 2, head 3")
    causal.click(modifiers=["Shift"])
    expect(view.locator(".steered")).to_have_text("It is red.")
    causal.click()
    expect(view.locator(".head h4")).to_contain_text("Layer 2, head 3")
    view.get_by_label("Steer this head").check()
    expect(view.locator(".steered")).to_have_text("It is yellow.")


def test_an_overlong_prompt_shows_its_error_as_text(view):
    ask(view, "x" * 2000 + MARKUP)
    expect(view.get_by_role("alert")).to_contain_text("context holds 1024")
    expect(view.get_by_role("alert")).to_contain_text(MARKUP)


def test_markup_stays_text(lab, view):
    page, _ = lab
    ask(view, MARKUP)
    expect(view.locator(".code")).to_contain_text(MARKUP)
    expect(view.locator(".tokens").first).to_contain_text(MARKUP)
    assert view.locator(".head li").first.text_content().count(MARKUP) == 2  # the question and the answer
    expect(view.locator(".ends li").first).to_contain_text(MARKUP)
    run_cell(page, 1)
    expect(view.locator(".texts pre")).to_have_text([MARKUP, MARKUP])
    assert view.locator("img, li b, pre b, mjx-container").count() == 0
    assert page.evaluate("window.markupRan") is None


def test_nothing_is_fetched_from_elsewhere(lab):
    hosts = {urlsplit(url).hostname for url in lab[1] if url.startswith("http")}
    assert hosts == {"127.0.0.1"}
