"""What was written against the first release still runs, and gets the same answers."""

import ast
import inspect
import re

import pytest
from released import program, record
from released.answers import HERE, breaks, plain, recorded, words

import workbench as wb

SURFACE = recorded("surface")
SOURCE = (HERE / "program.py").read_text("utf-8")
CALLABLES = [(name, None, parameters) for name, parameters in SURFACE["names"].items()] + [
    (name, method, parameters)
    for name, methods in SURFACE["methods"].items()
    for method, parameters in methods.items()
]
NEEDS = {"harness": "lm_eval", "widget": "anywidget"}


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.slow] * (name == "paper_command"))
        for name in recorded("answers")
    ],
)
def test_the_program_gets_its_recorded_answers(name, tmp_path):
    if name in NEEDS:
        pytest.importorskip(NEEDS[name])
    found = list(breaks(recorded("answers")[name], program.answers(name, tmp_path)))
    assert not found, "\n".join(found)


def test_every_parameter_keeps_its_name_place_and_default():
    for name, method, then in CALLABLES:
        function = getattr(getattr(wb, name), method) if method else getattr(wb, name)
        now, where = record.parameters(function), f"{name}.{method or ''}"
        open_ended = any(
            each.kind == each.VAR_KEYWORD for each in inspect.signature(function).parameters.values()
        )
        places = [key for key in then if then[key]["positional"]]
        assert [key for key in now if now[key]["positional"]][: len(places)] == places, where
        assert open_ended or then.keys() <= now.keys(), where
        assert all(then.get(key, {}).get("needed") for key in now if now[key]["needed"]), where
        for key in then.keys() & now.keys():
            if "default" in then[key] and "default" in now[key]:  # None may stand for the old default
                assert now[key]["default"] == then[key]["default"], f"{where} {key}"


def test_the_program_gives_every_parameter():
    calls = [node for node in ast.walk(ast.parse(SOURCE)) if isinstance(node, ast.Call)]
    missing = []
    for name, method, parameters in CALLABLES:
        ending = f".{method}" if method else f"wb.{name}"
        own = [call for call in calls if ast.unparse(call.func).endswith(ending)]
        given = {each.arg for call in own for each in call.keywords}
        given |= {key for call in own for key in list(parameters)[: len(call.args)]}
        if method not in ("describe", "to_frame") and (
            not own or parameters.keys() - given
        ):  # `plain` calls those
            missing.append((name, method, parameters.keys() - given))
    assert missing == []


def test_every_flag_is_still_there_and_the_program_gives_it():
    today = record.commands()
    for name, flags in SURFACE["commands"].items():
        assert set(flags) <= set(today[name]) & set(re.findall(r"--[\w-]+", SOURCE)), name


@pytest.mark.parametrize(
    ("then", "now", "broken"),
    [
        ({"a": 1.0}, {"a": 1.0001, "b": 2}, False),
        ({"a": 1.0}, {"a": 1.01}, True),
        ({"a": 1.0}, {"b": 1.0}, True),
        ("red", "red.", True),
        (words("MC1 24.0 on 8"), words("MC1 24.1, in chat, on 8"), False),
        (words("MC1 24.0 on 8"), words("MC1 25.0 on 8"), True),
        (words("MC1 24.0 on 8"), words("MC1 24.0"), True),
        ([0.0] * 9 + [1.0, 0.0], [0.0] * 10 + [1.0], True),
        (list("abcdefgh"), list("abcdefgX"), True),
    ],
)
def test_what_counts_as_a_break(then, now, broken):
    assert bool(list(breaks(plain(then), plain(now)))) == broken
