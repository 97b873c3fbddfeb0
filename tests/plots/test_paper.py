"""The manual's page of a paper, with the toy in place of its model."""

import runpy
import shutil
import subprocess
from pathlib import Path

import calls
import pandas as pd
import pytest
from plots import printed

import workbench as wb

SCRIPT = Path(__file__).parents[2] / "analyses" / "paper_page.py"


def test_the_page_takes_ten_lines():
    assert len(SCRIPT.read_text("utf-8").partition("import plots\n\n")[2].splitlines()) <= 10


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="LaTeX is absent: install texlive-latex-recommended")
def test_the_page_compiles_and_all_of_it_can_be_read(chrome, tmp_path, monkeypatch):
    toy, patch = calls.toy(), wb.patch
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("workbench.model.loading.load", lambda name: toy.model)
    monkeypatch.setattr("workbench.data.read_questions", lambda name: toy.questions.sample(160))
    monkeypatch.setattr(
        "workbench.locate.patching.patch", lambda model, *_: patch(model, **calls.PAIR, judge=toy.judge)
    )
    runpy.run_path(str(SCRIPT))
    folder = tmp_path / "runs" / "paper_page"
    awkward = pd.DataFrame({"[a] & b_c": ["\\input{x} 5% α ≤ $1 ~^#"], "tiny": [-2e-5]})
    with (folder / "table.tex").open("a", encoding="utf-8") as table:
        table.write(wb.plots.to_latex(awkward, best={"tiny": "min"}, caption="50% of #1"))
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", SCRIPT.with_suffix(".tex")]
    log = subprocess.check_output(command, cwd=folder, text=True)
    assert "Overfull" not in log
    shown = subprocess.check_output(["pdftotext", folder / "paper_page.pdf", "-"], text=True)
    assert all(
        each in shown for each in ["(c)", "Gap restored", "95% intervals", "−0.5", "input{x}", "50% of #1"]
    )
    assert not printed.faults(folder / "figure.pdf") and min(printed.sizes(folder / "figure.pdf")) >= 7
