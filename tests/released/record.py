"""Record the first release's signatures and its answers to `program.py`. Run it only on that release:

git worktree add /tmp/first eaad226 && cd tests && PYTHONPATH=/tmp/first python -m released.record
"""

import dataclasses
import inspect
import json
import os
import tempfile
from pathlib import Path

import typer
from released.answers import HERE

import workbench as wb
from workbench.cli import app


def parameters(function):
    """Each parameter's name, how it may be given, and its default where that is a plain value."""
    found = {}
    function = function.__init__ if inspect.isclass(function) else function
    for name, each in inspect.signature(function).parameters.items():
        if name != "self" and each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL):
            found[name] = {"positional": each.kind != each.KEYWORD_ONLY, "needed": each.default is each.empty}
            if isinstance(each.default, str | int | float):
                found[name]["default"] = each.default
    return found


def commands():
    """Each command's flags."""
    return {
        name: [flag for each in command.params for flag in each.opts + each.secondary_opts if flag[0] == "-"]
        for name, command in typer.main.get_command(app).commands.items()
    }


def surface():
    from workbench.model.toy import Toy

    from workbench.data.check import DataCheck
    from workbench.probes import OrthogonalProbes

    public = {name: getattr(wb, name) for name in wb.__all__}
    classes = [each for each in public.values() if inspect.isclass(each)] + [DataCheck, OrthogonalProbes, Toy]
    found = {
        "names": {name: parameters(each) for name, each in public.items()},
        "methods": {},
        "attributes": {},
    }
    for kind in classes:
        members = {name: getattr(kind, name) for name in dir(kind) if not name.startswith("_")}
        methods = {name: parameters(each) for name, each in members.items() if callable(each)}
        attributes = {field.name for field in dataclasses.fields(kind)} | (members.keys() - methods.keys())
        found["attributes"][kind.__name__] = sorted(
            attributes - {"parts", "slab"}
        )  # `program` asks for these
        if kind.__name__ in public:
            found["methods"][kind.__name__] = methods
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
        write(
            "answers", {name: program.answers(name, tempfile.mkdtemp(dir=home)) for name in program.CHAPTERS}
        )
