"""For MkDocs: README and changelog are pages, linked files come along, and notebooks and the gallery run."""

import ast
import os
import posixpath
import re
from pathlib import Path

import nbformat
from mkdocs.structure.files import File
from nbclient import NotebookClient
from nbconvert import HTMLExporter
from plotly.offline import get_plotlyjs

from workbench.plots.files import BROWSER_CONFIG
from workbench.plots.theme import natural_width

ROOT = Path(__file__).parent.parent
OUTSIDE = {ROOT / "README.md": "index.md", ROOT / "CHANGELOG.md": "changelog.md"}
LINK = re.compile(r"(?<=\]\()(?!https?:)[^)#\s]+")
SOLUTION = re.compile(r"```python\n(.*)```", re.DOTALL)
CODE = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
WARNED_FROM = re.compile(r"^\S+\.py:\d+: (?=\w*Warning: )", re.MULTILINE)


def source_of(page: File) -> Path:
    return Path(page.abs_src_path)


def place_of(path: Path) -> str:
    """Where a file of the repository stands in the site."""
    if path in OUTSIDE:
        return OUTSIDE[path]
    if path.is_relative_to(ROOT / "docs"):
        return path.relative_to(ROOT / "docs").as_posix()
    name = path.relative_to(ROOT).as_posix()
    if path.suffix == ".ipynb":
        return name.removesuffix(".ipynb") + ".html"
    return name if path.suffix in (".svg", ".png", ".csv") else f"{name}.txt"


def with_outputs(path: Path) -> str:
    """A lesson as a page. Each exercise's check is run on its solution, which stays folded."""
    notebook = nbformat.read(path, as_version=4)
    stubs, solutions = (
        [cell for cell in notebook.cells if tag in cell.metadata.get("tags", [])]
        for tag in ("exercise", "solution")
    )
    unsolved = [cell.source for cell in stubs]
    for stub, solution in zip(stubs, solutions, strict=True):
        stub.source = SOLUTION.search(solution.source)[1]
    os.environ["PLOTLY_RENDERER"] = "notebook"
    NotebookClient(notebook, timeout=1200, resources={"metadata": {"path": path.parent}}).execute()
    for stub, source in zip(stubs, unsolved, strict=True):
        stub.source = source
    for output in (each for cell in notebook.cells for each in cell.get("outputs", []) if "text" in each):
        output.text = WARNED_FROM.sub("", output.text)  # a path on the machine that built the site
    exporter = HTMLExporter(exclude_input_prompt=True, exclude_output_prompt=True)
    return exporter.from_notebook_node(notebook, {"metadata": {"name": path.stem}})[0]


def with_figures(markdown: str) -> str:
    """The gallery's code is run in order. Where a block ends in an expression, that figure follows it."""
    variables: dict = {}

    def drawn(block: re.Match) -> str:
        *_, last = statements = ast.parse(block[1]).body
        shown = statements.pop() if isinstance(last, ast.Expr) else None
        exec(compile(ast.Module(statements, []), "gallery", "exec"), variables)
        if shown is None:
            return block[0]
        figure = eval(compile(ast.Expression(shown.value), "gallery", "eval"), variables)
        page = figure.to_html(full_html=False, include_plotlyjs=False, config=BROWSER_CONFIG)
        width = "max-width: 435px" if natural_width(figure) == "column" else "min-width: 640px"
        frame = "overflow-x: auto; margin-bottom: 24px"
        return f'{block[0]}\n\n<div style="{frame}"><div style="{width}">{page}</div></div>'

    return CODE.sub(drawn, markdown).replace("\n", '\n\n<script src="plotly.js"></script>\n', 1)


def on_files(files, config):
    files.append(File.generated(config, "plotly.js", content=get_plotlyjs()))
    for path, place in OUTSIDE.items():
        files.append(File.generated(config, place, abs_src_path=str(path)))
    for source in map(source_of, list(files.documentation_pages())):
        for link in LINK.findall(source.read_text("utf-8")):
            path = (source.parent / link).resolve()
            if path.is_file() and place_of(path) not in files.src_uris:
                content = with_outputs(path) if path.suffix == ".ipynb" else path.read_bytes()
                files.append(File.generated(config, place_of(path), content=content))
    return files


def on_page_markdown(markdown, page, **_):
    def moved(link: re.Match) -> str:
        target = place_of((source_of(page.file).parent / link[0]).resolve())
        return posixpath.relpath(target, posixpath.dirname(page.file.src_uri) or ".")

    markdown = LINK.sub(moved, markdown)
    return with_figures(markdown) if page.file.src_uri == "gallery.md" else markdown
