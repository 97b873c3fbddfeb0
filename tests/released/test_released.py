"""What was written against release 0.1.0 still runs, and gets the same answers, unless they were wrong."""

import ast
import re

import calls
import pytest
from released import program, record
from released.answers import HERE, breaks, plain, recorded, words
from released.corrected import CORRECTED, DEFAULTS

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
        pytest.param(name, marks=[pytest.mark.slow] * (name in ("paper_command", "steer_command")))
        for name in recorded("answers")
    ],
)
def test_the_program_gets_its_recorded_answers(name, tmp_path):
    if name in NEEDS:
        pytest.importorskip(NEEDS[name])
    found = list(breaks(recorded("answers")[name], program.answers(name, tmp_path), name))
    allowed = [place for places in CORRECTED.values() for place in places if place.startswith(f"{name}/")]
    unlisted = [each for each in found if not any(covers(place, each) for place in allowed)]
    assert not unlisted, "\n".join(unlisted)
    assert [place for place in allowed if not any(covers(place, each) for each in found)] == []


def covers(place, found):
    """Whether a break lies at or under a listed place. An answer that is lost is never a correction."""
    return found.startswith((f"{place}/", f"{place}[", f"{place} ")) and not found.endswith(" is gone")


def changes(then, function):
    """Each way in which a call that suited the parameters `then` might fail on `function`, or differ."""
    now = record.parameters(function)
    found = [f"{key} is gone" for key in then if key not in now]
    found += [f"{key} is needed" for key in now if now[key]["needed"] and not then.get(key, {}).get("needed")]
    places, today = ([key for key in each if each[key]["positional"]] for each in (then, now))
    if today[: len(places)] != places:
        found.append(f"the order was {places}")
    for key in then.keys() & now.keys():
        if "default" in then[key] and now[key].get("default") != then[key]["default"]:
            found.append(f"{key} was {then[key]['default']}")
    return found


def test_every_parameter_keeps_its_name_place_and_default():
    found = []
    for name, method, then in CALLABLES:
        function = getattr(getattr(wb, name), method) if method else getattr(wb, name)
        found += [f"{name}.{method or ''}: {each}" for each in changes(then, function)]
    assert sorted(found) == DEFAULTS


@pytest.mark.parametrize(
    ("now", "change"),
    [
        (lambda model, k=None, *, rho=1, more=0, **shorthand: 0, None),
        (lambda model, k=None, **shorthand: 0, "rho is gone"),
        (lambda model, k=None, *, rho=1: 0, "** is gone"),
        (lambda model, k=None, *, rho=None, **shorthand: 0, "rho was 1"),
        (lambda model, k=None, *, rho=1, more, **shorthand: 0, "more is needed"),
        (lambda model, *, k=None, rho=1, **shorthand: 0, "the order was ['model', 'k']"),
    ],
)
def test_a_changed_signature_is_seen_behind_further_keywords(now, change):
    then = record.parameters(lambda model, k=None, *, rho=1, **shorthand: 0)
    assert changes(then, now) == [change] * bool(change)


def test_the_program_gives_every_parameter():
    calls = [node for node in ast.walk(ast.parse(SOURCE)) if isinstance(node, ast.Call)]
    missing = []
    for name, method, parameters in CALLABLES:
        ending = f".{method}" if method else f"wb.{name}"
        own = [call for call in calls if ast.unparse(call.func).endswith(ending)]
        given = {"**"} | {each.arg for call in own for each in call.keywords}
        given |= {key for call in own for key in list(parameters)[: len(call.args)]}
        if method not in ("describe", "to_frame") and (
            not own or parameters.keys() - given
        ):  # `plain` calls those
            missing.append((name, method, parameters.keys() - given))
    assert missing == []


def test_further_keywords_are_still_understood():
    """No signature shows what `**` takes, so each function that took a prompt's fields is given them."""
    world = calls.World(calls.load())
    for name, parameters in SURFACE["names"].items():
        if {"**", "prompt"} <= parameters.keys():
            with pytest.raises(ValueError, match="disagree"):
                calls.run(name, world, prompt=wb.Prompt(primer="One."), primer="Another.")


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
