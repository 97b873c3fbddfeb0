import io
import sys

import pytest

from workbench import progress
from workbench.progress import Stage


class Terminal(io.StringIO):
    def isatty(self):
        return True


def shown(monkeypatch, stream, disable=""):
    monkeypatch.setattr(progress, "QUIET_SECONDS", -1)
    monkeypatch.setattr(progress, "REDRAW_SECONDS", 0)
    monkeypatch.setattr(Stage, "last_told", None)
    monkeypatch.setattr(sys, "stderr", stream)
    import ipykernel  # noqa: F401 (to import a kernel is not to run in one)

    monkeypatch.setenv("TQDM_DISABLE", disable)
    assert [list(Stage("Inner", "ab")) for _ in Stage("Outer", range(2))] == [["a", "b"]] * 2
    with pytest.raises(ZeroDivisionError):
        [1 / each for each in Stage("Failing", [1, 0])]
    list(Stage(None, "ab")), list(Stage("Last", "ab"))
    return stream.getvalue()


def test_a_log_gets_a_line_for_each_stage(monkeypatch):
    assert shown(monkeypatch, io.StringIO()) == "Outer...\nFailing...\nLast...\n"


def test_a_terminal_gets_one_bar_with_the_stage_and_the_time_left(monkeypatch):
    text = shown(monkeypatch, Terminal())
    assert "Outer (Inner 50%)" in text and "00:00 left" in text
    assert "\n" not in text and "\x1b[A" not in text  # as a second bar would write


@pytest.mark.parametrize("stream", [io.StringIO, Terminal])
def test_it_can_be_turned_off(monkeypatch, stream):
    assert shown(monkeypatch, stream(), "1") == ""
