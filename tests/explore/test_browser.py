"""The widget in real Chromium, on a real JupyterLab that listens on loopback only."""

import json
import os
import secrets
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path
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
DIAL = """
activations = wb.collect(toy.model, toy.questions[:80])
shift = wb.iti(toy.model, activations, [toy.planted["causal"]], alpha=4)
wb.explore(toy.model, shift, prompt="Q: What colour is the lemon?\\nA:", alpha=0.5)
"""
PROGRESS = """
import time
from workbench.model.loading import quietly
from workbench.progress import Stage
from transformers.utils.logging import tqdm

for _ in Stage("Waiting", range(6)):
    time.sleep(0.6)
with quietly():
    for _ in tqdm(range(12), desc="Loading"):
        time.sleep(0.55)
"""
LESSONS = [
    path for path in sorted(Path(__file__).parents[2].glob("analyses/*.ipynb"))
    if "wb.explore(" in path.read_text("utf-8")
]  # fmt: skip
PANEL = "window.jupyterapp?.shell.currentWidget"
KERNEL_IS_READY = f"{PANEL}?.sessionContext?.session?.kernel?.status === 'idle'"
RUN_CELL = """number => {
    jupyterapp.shell.currentWidget.content.activeCellIndex = number;
    return jupyterapp.commands.execute("notebook:run-cell");
}"""
SOURCES = f"{PANEL}.model.sharedModel.cells.map(cell => cell.getSource())"


@contextmanager
def jupyter_lab(home):
    """An address with `{}` for a notebook's name. The user's Jupyter folders are neither read nor written."""
    folders = ["JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR"]
    token = secrets.token_hex()
    environment = os.environ | {name: str(home / name) for name in folders}
    environment |= {"JUPYTER_TOKEN": token, "WORKBENCH_QUICK": "1"}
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
        yield f"http://127.0.0.1:{json.loads(record.read_text())['port']}/doc/tree/{{}}?token={token}"
    finally:
        server.terminate()
        server.wait(PATIENCE)


def run_cell(page, number):
    page.wait_for_function(KERNEL_IS_READY, timeout=PATIENCE * 1000)
    page.evaluate(RUN_CELL, number)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("lab")


@pytest.fixture(scope="module")
def open_notebook(home):
    """Shows cells as a notebook in a new tab. Gives the tab, and every address that it asks for."""
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not chromium:
        pytest.skip("Chromium is not on PATH")
    expect.set_options(timeout=60_000)

    def open_notebook(name, cells):
        kernel = {"name": "python3", "display_name": "Python"}
        nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": kernel}), home / name)
        size, clipboard = {"width": 1400, "height": 1500}, ["clipboard-read", "clipboard-write"]
        page, requests = browser.new_page(viewport=size, permissions=clipboard), []
        page.set_default_timeout(PATIENCE * 1000)
        page.on("request", lambda request: requests.append(request.url))
        page.goto(address.format(name))
        return page, requests

    with jupyter_lab(home) as address, playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium)
        yield open_notebook
        browser.close()


@pytest.fixture(scope="module")
def lab(open_notebook):
    """The page with the widget showing, and every address that the browser asked for."""
    cells = [nbformat.v4.new_code_cell(each) for each in (CELL, MARKUP_AS_REPLY, DIAL, PROGRESS)]
    page, requests = open_notebook("widget.ipynb", cells)
    run_cell(page, 0)
    wait_for_widget(page)
    return page, requests


def wait_for_widget(page):
    with suppress(playwright.TimeoutError):
        page.locator(".wb-explore").wait_for(state="attached", timeout=60_000)
    outputs, log = page.locator(".jp-OutputArea").all_text_contents(), page.console_messages()
    assert page.locator(".wb-explore").count(), f"{outputs[-2:]}\n{log[-9:]}"
    return page.locator(".wb-explore")


@pytest.fixture
def view(lab):
    """The widget, with its controls back where they began."""
    view = lab[0].locator(".wb-explore").first
    view.get_by_label("K", exact=True).fill("2")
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


def test_keys_work_the_controls_and_leave_the_notebook_alone(lab, view):
    page, _ = lab
    cells, exact, box = page.evaluate(SOURCES), view.get_by_label("Exact alpha"), view.get_by_label("Prompt")
    view.get_by_label("Strength").focus()
    for key in ("ArrowRight", "ArrowUp", "ArrowRight", "ArrowLeft"):
        page.keyboard.press(key)
    expect(view.locator(".code")).to_contain_text("alpha=0.5")

    exact.click(click_count=3)
    page.keyboard.type("2\n")
    expect(view.locator(".steered")).to_have_text("It is yellow.")

    box.click()
    page.keyboard.press("ControlOrMeta+a")
    page.keyboard.type("Q: What colour is the frog?\nA:")
    expect(box).to_have_value("Q: What colour is the frog?\nA:")
    page.keyboard.press("Control+Enter")
    expect(view.locator(".steered")).to_have_text("It is green.")

    view.get_by_label("K", exact=True).click(click_count=3)
    page.keyboard.type("3\n")
    expect(view.locator(".chips button")).to_have_count(3)

    head = view.get_by_role("button", name="Layer 0, head 7")
    for clicked in (head, view.locator(".map h4"), view.get_by_text("Code for this view")):
        clicked.click()
        page.keyboard.type("bxdd")
    head.focus()
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(view.locator(".head h4")).to_contain_text("Layer 0, head 8")
    assert page.evaluate(SOURCES) == cells
    expect(view.get_by_role("status")).to_be_hidden()

    page.keyboard.press("Escape")
    page.keyboard.press("b")
    page.wait_for_function(f"{SOURCES}.length === {len(cells) + 1}")
    page.keyboard.type("dd")
    page.wait_for_function(f"{SOURCES}.length === {len(cells)}")


def test_the_dial_keeps_its_alpha_and_line_break_and_takes_keys(lab):
    page, _ = lab
    run_cell(page, 2)
    dial = page.locator(".wb-explore").nth(1)
    expect(dial.get_by_label("Exact alpha")).to_have_value("0.5")
    expect(dial.get_by_label("Prompt")).to_have_value("Q: What colour is the lemon?\nA:")
    expect(dial.locator(".steered")).to_have_text("It is yellow.")
    dial.get_by_label("Strength").press("End")
    expect(dial.locator(".kl")).to_contain_text("the model is damaged")


def test_progress_shows_and_leaves_no_widget_in_the_saved_notebook(lab, home):
    page, _ = lab
    page.wait_for_function(KERNEL_IS_READY)
    page.evaluate(f"() => {{ ({RUN_CELL})(3) }}")  # without waiting for its end
    output = page.locator(".jp-Cell:has-text('Stage(') .jp-OutputArea")
    for stage in ("Waiting", "Loading"):
        expect(output).to_contain_text(stage)
    page.wait_for_function(KERNEL_IS_READY)
    expect(output).to_have_text("")
    page.evaluate(f"{PANEL}.context.save()")
    saved = nbformat.read(home / "widget.ipynb", as_version=4).cells[3].outputs
    assert [each.get("data") for each in saved] == [{}, {}]


@pytest.mark.parametrize("path", LESSONS, ids=lambda path: path.stem)
def test_the_copied_code_runs_in_its_lesson_and_a_restart_is_announced(path, open_notebook):
    cells = [cell for cell in nbformat.read(path, as_version=4).cells if cell.cell_type == "code"]
    last = next(at for at, cell in enumerate(cells) if "wb.explore(" in cell.source)
    page, _ = open_notebook(path.name, [*cells[: last + 1], nbformat.v4.new_code_cell()])
    for number in range(last + 1):
        run_cell(page, number)
    view = wait_for_widget(page)
    ask(view, "Q: What colour is the frog?\nA:")
    expect(view.locator(".code")).to_contain_text("frog")
    view.get_by_text("Code for this view").click()
    view.locator(".code").click()
    page.keyboard.press("ControlOrMeta+c")
    pasted = page.locator(".jp-Cell").last
    pasted.locator(".cm-content").click()
    page.keyboard.press("ControlOrMeta+v")
    page.keyboard.press("Control+Enter")
    shown = tuple(view.locator(name).text_content() for name in (".base", ".steered"))
    expect(pasted.locator(".jp-OutputArea")).to_contain_text(repr(shown)[:-1])

    page.evaluate(f"{PANEL}.sessionContext.restartKernel()")
    ask(view, "Q: What colour is the swan?\nA:")
    expect(view.get_by_role("status")).to_contain_text("restarted")
    expect(view.locator(".texts")).to_have_css("opacity", "0.4")
    page.evaluate(f"{PANEL}.sessionContext.shutdown()")


def test_nothing_is_fetched_from_elsewhere(lab):
    hosts = {urlsplit(url).hostname for url in lab[1] if url.startswith("http")}
    assert hosts == {"127.0.0.1"}
