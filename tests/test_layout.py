"""A room imports only from the rooms below it."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import pytest

import workbench as wb

ROOMS = [
    "__main__",
    "cli",
    "explore",
    "report",
    "shipping",
    "papers",
    "studies",
    "methods",
    "locate",
    "evaluate",
    "planted",
    "passes",
    "model",
    "probes",
    "geometry",
    "hooks",
    "data",
    "plots",
    "storage",
    "origin",
    "record",
    "progress",
    "checks",
    "result",
    "__init__",
]
PACKAGE = Path(wb.__file__).parent


def imported_rooms(path, package):
    """Also by `from workbench import room`, by a relative import, and through a public name."""
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom):
            home = path.relative_to(package.parent).parts[: -node.level] if node.level else ()
            modules = [".".join([*home, *filter(None, [node.module]), each.name]) for each in node.names]
        else:
            modules = [each.name for each in node.names] if isinstance(node, ast.Import) else []
        for parts in (module.split(".") for module in modules):
            if parts[0] == "workbench":
                yield parts[1] if parts[1:] and parts[1] in ROOMS else "cli"  # which alone may use the API


def upward_imports(package):
    found = []
    for path in sorted(package.rglob("*.py")):
        room = path.relative_to(package).parts[0].removesuffix(".py")
        found += [
            (room, other) for other in imported_rooms(path, package) if ROOMS.index(other) < ROOMS.index(room)
        ]
    return found


def test_no_room_imports_from_one_above_it():
    assert upward_imports(PACKAGE) == []


@pytest.mark.parametrize(
    "line",
    [
        "from workbench.studies.sweep import sweep",
        "from workbench import methods",
        "import workbench.locate.causal",
        "from ..evaluate import choices",
        "import workbench as wb",
        "def late():\n    from workbench.planted import toy",
    ],
)
def test_a_planted_upward_import_is_found(line, tmp_path):
    (room := tmp_path / "workbench" / "passes").mkdir(parents=True)
    (room / "run.py").write_text(f"from workbench.model import rows\n{line}\n")
    assert len(upward_imports(tmp_path / "workbench")) == 1


def test_every_public_name_loads():
    assert [name for name in wb.__all__ if not callable(getattr(wb, name))] == []


def test_importing_the_package_loads_no_heavy_library():
    script = "import sys, workbench; print(*{'torch', 'pandas', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == ""


def test_no_modules_import_each_other_in_a_circle():
    needs = {}
    for path in PACKAGE.rglob("*.py"):
        if path.name != "__init__.py":
            nodes = [node for node in ast.walk(ast.parse(path.read_text("utf-8"))) if hasattr(node, "module")]
            names = {
                f"{node.module}{own}" for node in nodes for own in ("", *(f".{n.name}" for n in node.names))
            }
            needs[".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts)] = names
    assert "workbench.methods.iti" in needs["workbench.methods.fit_iti"]
    graphlib.TopologicalSorter(needs).prepare()
