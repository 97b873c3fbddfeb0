"""Write docs/reference.md from the signatures and docstrings of the public names.

python docs/make_reference.py
"""

import ast
import dataclasses
import inspect
import re
import textwrap
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

import workbench as wb

PAGE = Path(__file__).with_name("reference.md")
OPENING = """# Reference

Every name under `import workbench as wb`. `python docs/make_reference.py` writes this page from their
docstrings. [api.md](api.md) groups the names by stage."""
ARGS = re.compile(r"^Args:\n((?:(?: +.*)?\n)+)", re.MULTILINE)
ENTRY = re.compile(r"^ {4}([\w*, ]+?)(?: \(.*?\))?:(.*(?:\n {5,}.*)*)", re.MULTILINE)


def split_docstring(thing: Any) -> tuple[str, dict[str, str]]:
    """The prose, and what `Args:` says of each name."""
    text = (inspect.getdoc(thing) or "") + "\n"
    if inspect.isclass(thing) and text.startswith(f"{thing.__name__}("):  # what a dataclass puts for none
        text = ""
    explained = {
        name.strip("* "): " ".join(words.split())
        for block in ARGS.findall(text)
        for names, words in ENTRY.findall(block)
        for name in names.split(",")
    }
    return ARGS.sub("", text).strip(), explained


def own_classes(kind: type) -> list[type]:
    """It and its bases in this package, the most general first."""
    return [each for each in reversed(kind.__mro__) if each.__module__.startswith("workbench")]


def explanations(thing: Any) -> dict[str, str]:
    """Each parameter's explanation, or "". A dataclass may give one in a docstring under the field."""
    found: dict[str, str] = {}
    for each in own_classes(thing) if inspect.isclass(thing) else [thing]:
        found |= split_docstring(each)[1]
        if dataclasses.is_dataclass(each):
            body = ast.parse(textwrap.dedent(inspect.getsource(each))).body[0].body
            for field, below in pairwise(body):
                if isinstance(field, ast.AnnAssign) and isinstance(below, ast.Expr):
                    found[ast.unparse(field.target)] = " ".join(ast.literal_eval(below.value).split())
    return {each.name: found.get(each.name, "") for each in signature(thing).parameters.values()}


class _Shown(str):
    __repr__ = str.__str__


def signature(thing: Any) -> inspect.Signature:
    """Without types, which an editor shows, and without long defaults."""

    def short(each: inspect.Parameter) -> inspect.Parameter:
        simple = isinstance(each.default, str | int | float | tuple | None) and len(repr(each.default)) < 30
        default = each.default if simple or each.default is each.empty else _Shown("...")
        return each.replace(annotation=each.empty, default=default)

    if inspect.isclass(thing):
        if not any("__init__" in vars(each) for each in own_classes(thing)):  # a library's, such as pandas'
            return inspect.Signature()
        thing = thing.__init__
    parameters = inspect.signature(thing).parameters.values()
    return inspect.Signature([short(each) for each in parameters if each.name != "self"])


def members(kind: type) -> list[str]:
    """A line for each public method and property, with its explained parameters under it."""
    found = {name: each for own in own_classes(kind) for name, each in vars(own).items() if name[0] != "_"}
    lines = []
    for name, each in sorted(found.items()):
        if isinstance(each, property | cached_property):
            call, explained = "", {}
        elif inspect.isroutine(each):
            call, explained = signature(getattr(kind, name)), explanations(getattr(kind, name))
        else:
            continue
        prose = " ".join(split_docstring(getattr(kind, name))[0].split())
        lines.append(f"- `.{name}{call}`" + (f": {prose}" if prose else ""))
        lines += [f"  - `{parameter}`: {words}" for parameter, words in explained.items() if words]
    return lines


def section(name: str) -> str:
    thing = inspect.unwrap(getattr(wb, name))
    call = textwrap.fill(
        f"wb.{name}{signature(thing)}", 100, subsequent_indent="    ", break_on_hyphens=False
    )
    parts = [f"## {name}", f"```text\n{call}\n```", split_docstring(thing)[0]]
    if rows := explanations(thing):
        cells = (f"| `{parameter}` | {words.replace('|', '&#124;')} |" for parameter, words in rows.items())
        heading = "Field" if inspect.isclass(thing) else "Parameter"
        parts.append("\n".join([f"| {heading} | Meaning |", "|---|---|", *cells]))
    if inspect.isclass(thing):
        parts.append("\n".join(members(thing)))
    return "\n\n".join(filter(None, parts))


def anchor(name: str) -> str:
    return f"{'class' if name[0].isupper() else 'function'}-{name.lower()}"


def page() -> str:
    names = sorted(wb.__all__, key=lambda name: (name[0].isupper(), name))
    # `audit` and `Audit` would get one anchor from their headings, so each name is given its own.
    links = [f"[{name}](#{anchor(name)})" for name in names]
    sections = [f'<a id="{anchor(name)}"></a>\n\n{section(name)}' for name in names]
    return "\n\n".join([OPENING, " · ".join(links), *sections]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8", newline="\n")
