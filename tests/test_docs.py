"""The manual's code runs, with the toy model and its data standing in for the large ones."""

import re
from pathlib import Path

import pytest

import workbench as wb
import workbench.model.examples  # before a stub is put in what it imports
from workbench.model.classes import has_hooked_transformer

ROOT = Path(__file__).parent.parent
CODE = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
# These pages read files of their own, so test_guide.py and tests/data run their code.
RUN_ELSEWHERE = {"own-concept.md", "data.md"}


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if page.name not in RUN_ELSEWHERE and CODE.search(page.read_text("utf-8"))],
    ids=lambda page: str(page.relative_to(ROOT)),
)
def test_a_pages_code_runs(page, tmp_path, monkeypatch):
    toy = wb.toy()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("workbench.model.loading.load", lambda *args, **options: toy.model)
    monkeypatch.setattr("workbench.data.read_questions", lambda *args, **options: toy.questions.sample(100))
    monkeypatch.setattr("workbench.data.read_statements", lambda *args, **options: toy.statements)
    monkeypatch.setattr("workbench.model.tokens.chat_prompt", lambda model, message, prompt: message)
    monkeypatch.setattr("plotly.graph_objects.Figure.show", lambda figure: None)
    code = "\n".join(CODE.findall(page.read_text("utf-8")))
    exec(code.replace('"openwebtext"', '"prose"'), {"__name__": "__main__"})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_a_pages_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text("utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []


@pytest.mark.slow
@pytest.mark.skipif(has_hooked_transformer(), reason="TransformerLens 3 does not list SmolLM2")
def test_the_readme_prints_what_it_shows(capsys):
    page = (ROOT / "README.md").read_text("utf-8")
    exec(CODE.search(page)[1], {})
    assert capsys.readouterr().out == re.search(r"```text\n(.*?)```", page, re.DOTALL)[1]
