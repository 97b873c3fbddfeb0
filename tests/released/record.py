"""Record release 0.1.0's signatures and its answers to `program.py`. Run it only on that release:

git worktree add ../released a21b373 && cd tests && PYTHONPATH=../../released python -m released.record

Chapters that are named after the command are recorded alone, and the others keep their answers.
"""

import dataclasses
import inspect
import json
import os
import sys
import tempfile
from pathlib import Path

import typer
from released.answers import HERE, recorded

import workbench as wb
from workbench.cli import app


def parameters(function):
    """Each parameter's name, how it may be given, and its default where that is a plain value.

    Further keywords, such as `primer=`, stand as "**".
    """
    found = {}
    function = function.__init__ if inspect.isclass(function) else function
    for name, each in inspect.signature(function).parameters.items():
        if each.kind == each.VAR_KEYWORD:
            found["**"] = {"positional": False, "needed": False}
        elif name != "self" and each.kind != each.VAR_POSITIONAL:
            found[name] = {"positional": each.kind != each.KEYWORD_ONLY, "needed": each.default is each.empty}
            if isinstance(each.default, str | int | float | tuple | None):
                found[name]["default"] = repr(each.default)
    return found


def commands():
    """Each command's flags."""
    return {
        name: [flag for each in command.params for flag in each.opts + each.secondary_opts if flag[0] == "-"]
        for name, command in typer.main.get_command(app).commands.items()
    }


def own_members(kind):
    """Its public members, without those of a library's class that it extends."""
    bases = [each for each in kind.__mro__ if each.__module__.startswith("workbench")]
    return {name: getattr(kind, name) for each in bases for name in vars(each) if not name.startswith("_")}


def surface():
    public = {name: getattr(wb, name) for name in wb.__all__}
    found = {
        "names": {name: parameters(each) for name, each in public.items()},
        "methods": {},
        "attributes": {},
    }
    found["names"]["Sweep"] = {}  # its parameters are pandas'
    for name, kind in public.items():
        if inspect.isclass(kind):
            members = own_members(kind)
            methods = {key: parameters(each) for key, each in members.items() if callable(each)}
            fields = (
                [each.name for each in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
            )
            found["methods"][name] = methods
            # `program` asks for these two: one holds the result itself, and the other is a store.
            found["attributes"][name] = sorted({*fields, *members} - methods.keys() - {"parts", "slab"})
    del found["attributes"]["Sweep"]
    return found | {"commands": commands()}


def write(name, parts):
    """A line for each entry, so that a change can be read."""
    blocks = [
        f"{json.dumps(part)}: {{\n"
        + ",\n".join(f" {json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
        + "\n}"
        for part, entries in parts.items()
    ]
    (HERE / f"{name}.json").write_text("{\n" + ",\n".join(blocks) + "\n}\n", encoding="utf-8")


if __name__ == "__main__":
    if Path(wb.__file__).is_relative_to(HERE.parent.parent):
        raise SystemExit(__doc__)
    write("surface", surface())
    from released import program

    with tempfile.TemporaryDirectory() as home:
        os.environ["WORKBENCH_CACHE"] = f"{home}/cache"
        answers = recorded("answers") if sys.argv[1:] else {}
        for name in sys.argv[1:] or program.CHAPTERS:
            answers[name] = program.answers(name, tempfile.mkdtemp(dir=home))
        write("answers", {name: answers[name] for name in program.CHAPTERS})
