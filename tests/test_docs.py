"""The manual's code runs and gives what its comments say, and what its pages name exists.

The toy model and its data stand in for the large ones.
"""

import ast
import re
import shutil
from functools import cache, partial
from pathlib import Path

import calls
import pytest
import tiny
from tokenizers import Regex, normalizers
from transformers import AutoTokenizer

import workbench as wb
from workbench.model.classes import has_hooked_transformer

ROOT = Path(__file__).parent.parent
CODE = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
LESSONS = sorted((ROOT / "analyses").glob("*.ipynb"))
# test_guide.py and tests/data run the pages that read files of their own, and the site runs the gallery.
RUN_ELSEWHERE = {"own-concept.md", "data.md", "gallery.md"}
TEMPLATE = "{{ bos_token }}{% for message in messages %}{{ message.content }}\n{% endfor %}Answer:"
# What a page's code finds on the toy, in terms of its own variables.
KNOWN = {
    "README.md": lambda v: v["heads"].accuracy[2, 3] == 1 and (2, 3) in v["shift"].heads,
    "cones.md": lambda v: v["direction"].judge.chat and v["direction"].layer == 3,
    "detecting.md": lambda v: v["detector"].accuracy == 1 and v["monitor"].recall > 0.9,
    "learned-shift.md": lambda v: 0 < wb.drift(v["model"], v["shift"]).kl < 0.12,
    "methods.md": lambda v: v["first"].mc1 > v["base"].mc1 + 0.1 and v["causal"].top(1) == [(2, 3)],
    "adding-a-method.md": lambda v: v["table"].attrs["gain"].low > 0,
}
SOURCE_FILE = r"(?:[\w.-]+/)*[\w-]+\.(?:py|pyi|ipynb)"
IN_THE_REPOSITORY = r"(?:workbench|docs|tests|analyses|benchmarks|figures)/[\w./-]*[\w/]"
NAMED_PATH = re.compile(rf"(?<![\w./-])({SOURCE_FILE}|{IN_THE_REPOSITORY})(?![\w*/-]|\.\w)(?:: ([\w.]+)`)?")


def name_of(page):
    return str(page.relative_to(ROOT))


@cache
def chat_toy():
    """The toy, with a chat template."""
    folder = Path(tiny.FOLDER.name) / "chat-toy"
    shutil.copytree(calls.toy().folder, folder)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.chat_template = TEMPLATE
    # The toy's words for an answer have a space before them, and those of the default chat judge have none.
    spaced = [normalizers.Replace(Regex(rf"\A{word}\z"), f" {word}") for word in ("Yes", "No")]
    tokenizer.backend_tokenizer.normalizer = normalizers.Sequence(spaced)
    tokenizer.save_pretrained(folder)
    return wb.load(folder)


def checked_generate(generate, model, prompts, *arguments, chat=False, **options):
    """A page's `wb.generate`. In chat it must write what it does on the template, filled in by hand."""
    replies = generate(model, prompts, *arguments, chat=chat, **options)
    if chat:
        by_hand = [f"{prompt}\nAnswer:" for prompt in prompts]
        assert replies == generate(model, by_hand, *arguments, **options)
    return replies


def claim(line):
    """The value with which a line's comment opens, as in `heads.top(1)  # [(2, 3)]; words`, in a list."""
    try:
        return [ast.literal_eval(line.partition("  # ")[2].partition(";")[0])]
    except (SyntaxError, ValueError):
        return []


def run_as_a_notebook(code):
    """The variables afterwards. Each expression's value is shown, is finite, and is what its comment says."""
    variables, lines = {"__name__": "__main__"}, code.splitlines()
    for statement in ast.parse(code).body:
        if not isinstance(statement, ast.Expr):
            exec(compile(ast.Module([statement], []), "page", "exec"), variables)
            continue
        line = lines[statement.end_lineno - 1]
        value = eval(compile(ast.Expression(statement.value), "page", "eval"), variables)
        calls.assert_finite(value)
        assert "object at 0x" not in repr(value) or "Page" in repr(value), line
        assert all(value == each for each in claim(line)), f"{line} gives {value!r}"
    return variables


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if page.name not in RUN_ELSEWHERE and CODE.search(page.read_text("utf-8"))],
    ids=name_of,
)
def test_a_pages_code_gives_what_it_says(page, tmp_path, monkeypatch, capsys):
    toy, model = calls.toy(), chat_toy()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("workbench.model.loading.load", lambda *args, **options: model)
    monkeypatch.setattr("workbench.data.read_questions", lambda *args, **options: toy.questions.sample(100))
    monkeypatch.setattr("workbench.data.read_statements", lambda *args, **options: toy.statements)
    # In chat the toy says Yes or No, so it gets half of this quiz right.
    asked = [{"question": each, "answer": "Yes"} for each in toy.statements[:100].frame["statement"]]
    parts = dict(zip(["train", "test"], wb.read_quiz(asked).split(), strict=True))
    monkeypatch.setattr(wb, "read_quiz", lambda split="test": parts[split])
    monkeypatch.setattr(wb, "generate", partial(checked_generate, wb.generate))
    code = "\n".join(CODE.findall(page.read_text("utf-8")))
    variables = run_as_a_notebook(code.replace('"openwebtext"', '"prose"'))
    printed = capsys.readouterr().out
    assert printed.strip() or "print(" not in code
    assert not re.search(r"\b(nan|inf)\b|object at 0x", printed), printed
    assert KNOWN.get(page.name, bool)(variables)


@pytest.mark.parametrize("code", ["1 + 1  # 3", "float('nan')", "object()", "'a', 'b'  # 'a', 'c'; words"])
def test_a_wrong_output_is_seen(code):
    with pytest.raises(AssertionError):
        run_as_a_notebook(code)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_a_pages_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text("utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []


def missing(text):
    """Each named path that is neither in the repository nor in the package, or lacks the name after it."""
    found = []
    for path, name in NAMED_PATH.findall(re.sub(r"\[[^]]*\]\([^)]*\)|https?://\S+", "", text)):
        files = [folder / path for folder in (ROOT, ROOT / "workbench") if (folder / path).exists()]
        if not files:
            found.append(path)
        elif not all(
            re.search(rf"(def|class) {part}\b", files[0].read_text("utf-8"))
            for part in name.split(".")
            if part
        ):
            found.append(f"{path}: {name}")
    return found


@pytest.mark.parametrize("page", PAGES + LESSONS, ids=name_of)
def test_the_files_that_a_page_names_exist(page):
    assert missing(page.read_text("utf-8")) == []


def test_a_missing_file_or_function_is_seen():
    there = "`methods/iti.py: iti`, `figures/tables/`, `python docs/make_reference.py`."
    gone = "`methods/old.py`, `methods/iti.py: old` and figures/tables/old.csv."
    assert missing(there + gone) == ["methods/old.py", "methods/iti.py: old", "figures/tables/old.csv"]


@pytest.mark.slow
@pytest.mark.skipif(has_hooked_transformer(), reason="TransformerLens 3 does not list SmolLM2")
def test_the_readme_prints_what_it_shows(capsys):
    page = (ROOT / "README.md").read_text("utf-8")
    exec(CODE.search(page)[1], {})
    assert capsys.readouterr().out == re.search(r"```text\n(.*?)```", page, re.DOTALL)[1]
