"""Every notebook runs from top to bottom, and every exercise's check tells right from wrong."""

import re
from itertools import pairwise
from pathlib import Path

import pytest

from workbench.explore.exercises import NOT_YET, PASSED, WRONG

nbformat = pytest.importorskip("nbformat")

ANALYSES = Path(__file__).parent.parent / "analyses"
NOTEBOOKS = sorted(path.stem for path in ANALYSES.glob("*.ipynb"))
# For each exercise, mistakes that a student might make: (a piece of the solution, what is written instead).
MISTAKES = {
    "lesson1_hooks": [
        [("z[0, :, head]", "z[0, :, 0]"), ("z[0, :, head]", "z[0, -1, head]"), ("return seen[0]", "pass")],
        [("W_O[head]", "W_O[0]")],
        [
            ("z[:, :, head] = 0", "z[:, head] = 0"),
            ("z[:, :, head] = 0", "z[:] = 0"),
            ("return z\n", "pass\n"),
        ],
    ],
    "lesson2_probes": [
        [("z[0, -1]", "z[0, -2]")],
        [("score(new_z, new_labels)", "score(z, labels)")],
        [("z[:, 0] * z[:, 1]", "z[:, 0] + z[:, 1]")],
        [("+=", "="), ("z[:, :, head]", "z[:, -1, head]")],
    ],
    "lesson3_iti": [
        [("alpha * sigma", "alpha"), ("theta / theta.norm()", "theta"), ("labels == 1", "labels == 0")],
        [("z[:, first:]", "z[:, :]"), ("z[:, first:]", "z[:, first + 1 :]"), ("hook.layer()", "-1")],
        [("log_p, log_q =", "log_q, log_p =")],
    ],
    "lesson4_cones": [
        [(" - x[labels == 0].mean(dim=0)", ""), ("x[0, -1]", "x[0, 0]")],
        [("vector / vector.norm()", "vector")],
        [(" & (before > 0)", ""), ("(labels == 1) & ", "")],
        [(".abs()", ""), ("v / v.norm()", "v"), ("torch.randn", "torch.ones")],
    ],
    "lesson5_controls": [
        [
            ("test_gains[validation_gains.argmax()]", f"{gains}.max()")
            for gains in ("test_gains", "validation_gains")
        ],
        [("idxmax", "idxmin")],
        [("x + vector", "x - vector"), ("hook_resid_pre", "hook_resid_post")],
        [(" + (gaps == 0).mean() / 2", "")],
    ],
    "lesson6_inversion": [
        [("1 - frame.label", "frame.label")],
        [("(tau * pi)", "pi")],
        [("1 - rate", "rate"), ("targets >", "targets >=")],
    ],
    "lesson7_dimensions": [
        [("torch.linalg.qr(rows.T).Q.T", each) for each in ("rows", "rows / rows.norm(dim=1, keepdim=True)")],
        [("(source - base)", "source"), ("(source - base)", "(base - source)")],
        [("torch.linalg.svdvals(a @ b.T)", "(a @ b.T).diagonal()")],
    ],
    "lesson8_circuits": [
        [
            ("z[:, :, head] = z_true[layer][:, :, head]", "z[:] = z_true[layer]"),
            ("margin(false", "margin(true"),
        ],
        [("in range(4)", "in [layer]"), ("= z_true[layer]", "= z_false[layer]")],
        [("(keeping(kept) - empty)", "keeping(kept)"), ("(margin(true) - empty)", "margin(true)")],
    ],
}
# What a student might return from any exercise. None of it may end in a raw error.
ODD_RESULTS = ["None", "[__import__('torch').ones(2, 3)]", "__import__('torch').ones(2, 3, 7)"]


def read(name):
    return nbformat.read(ANALYSES / f"{name}.ipynb", as_version=4)


def tagged(notebook, tag):
    return [cell for cell in notebook.cells if tag in cell.metadata.get("tags", [])]


def with_attempts(notebook, mistakes):
    """Put each mistake and then the solution before its exercise. Returns how every check should end.

    The unfinished exercise comes last, so the rest of the lesson runs as it does for a student who skips it.
    """
    outcomes = []
    parts = (tagged(notebook, tag) for tag in ("exercise", "check", "solution"))
    for stub, check, folded, own in zip(*parts, mistakes, strict=True):
        solution = re.search(r"<details>.*```python\n(.*)```.*</details>", folded.source, re.DOTALL)[1]
        assert own and all(piece in solution for piece, _ in own)
        odd = [stub.source.replace("raise NotImplementedError", f"return {each}") for each in ODD_RESULTS]
        for attempt in [*odd, *(solution.replace(*mistake) for mistake in own), solution]:
            at = notebook.cells.index(stub)
            again = nbformat.v4.new_code_cell(check.source, metadata=check.metadata)
            notebook.cells[at:at] = [nbformat.v4.new_code_cell(attempt), again]
        outcomes += [WRONG] * len(odd + own) + [PASSED, NOT_YET]
    return outcomes


def run(notebook):
    """In a kernel of this very Python, whatever kernels the user has installed."""
    nbclient = pytest.importorskip("nbclient")
    from jupyter_client import AsyncKernelManager
    from jupyter_client.kernelspec import KernelSpecManager

    manager = AsyncKernelManager(kernel_name="python3", kernel_spec_manager=KernelSpecManager(kernel_dirs=[]))
    client = nbclient.NotebookClient(
        notebook, manager, timeout=600, resources={"metadata": {"path": ANALYSES}}
    )
    client.execute(cleanup_kc=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", NOTEBOOKS)
def test_it_runs_and_its_checks_tell_right_from_wrong(name, monkeypatch):
    monkeypatch.setenv("WORKBENCH_QUICK", "1")
    notebook = read(name)
    expected = with_attempts(notebook, MISTAKES.get(name, []))
    run(notebook)
    printed = [
        "".join(output.text for output in cell.outputs if output.get("name") == "stdout")
        for cell in tagged(notebook, "check")
    ]
    assert [line.partition(":")[0] for line in printed] == expected, "".join(printed)
    attempts = [cell for cell, after in pairwise(notebook.cells) if "check" in after.metadata.get("tags", [])]
    for attempt, line in zip(attempts, printed, strict=True):
        assert not (" raised " in line and any(f"return {each}" in attempt.source for each in ODD_RESULTS))

    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    if any("QUICK" in cell.source for cell in notebook.cells):
        assert any("The toy and its own data stand in" in output.get("text", "") for output in outputs)
    if name.startswith("research"):
        tables = "".join(output.get("data", {}).get("text/html", "") for output in outputs)
        assert not re.findall(r"<td>[^<]*\.\.\.</td>|<th>[^<]*_[^<]*</th>", tables)


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_its_links_stay_in_the_folder_that_jupyter_serves(name):
    text = "".join(cell.source for cell in read(name).cells if cell.cell_type == "markdown")
    for link in re.findall(r"\]\((?!https?:)([^)#\s]+\.\w+)", text):
        assert ".." not in link and (ANALYSES / link).exists()


@pytest.mark.parametrize("name", MISTAKES)
def test_a_lesson_has_aims_and_predictions_and_no_outputs(name):
    notebook = read(name)
    nbformat.validate(notebook)
    assert "**Aims.**" in notebook.cells[0].source
    assert tagged(notebook, "prediction")
    assert not any(cell.get("outputs") for cell in notebook.cells)
