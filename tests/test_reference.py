"""The API as a reader and an editor see it."""

import inspect
import re
import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import workbench as wb

ROOT = Path(__file__).parent.parent
reference = SimpleNamespace(**runpy.run_path(str(ROOT / "docs" / "make_reference.py")))


def test_the_page_is_current():
    assert reference.PAGE.read_text("utf-8") == reference.page(), "run python docs/make_reference.py"


@pytest.mark.parametrize("name", wb.__all__)
def test_every_parameter_is_explained(name):
    thing = inspect.unwrap(getattr(wb, name))
    assert reference.split_docstring(thing)[0]
    assert [parameter for parameter, words in reference.explanations(thing).items() if not words] == []


def test_a_parameter_that_is_left_out_shows():
    def method(model, kl, **settings):
        """Steer.

        Args:
            kl: in nats, such as
                model: 0.4.
            **settings: the rest.

        It ends here.
        """

    assert reference.explanations(method) == {
        "model": "",
        "kl": "in nats, such as model: 0.4.",
        "settings": "the rest.",
    }
    assert reference.split_docstring(method)[0] == "Steer.\n\nIt ends here."


@pytest.mark.slow
def test_mypy_sees_each_names_real_type(tmp_path):
    pytest.importorskip("mypy")
    program = "\n".join(["import workbench as wb", *(f"reveal_type(wb.{name})" for name in wb.__all__)])
    (tmp_path / "program.py").write_text(program)
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", tmp_path / "program.py"]
    printed = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    types = re.findall(r'Revealed type is "(.*)"', printed)
    assert len(types) == len(wb.__all__), printed
    assert [
        name
        for name, each in zip(wb.__all__, types, strict=True)
        if not each.startswith(("def ", "Overload"))
    ] == []
