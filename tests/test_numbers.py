"""Any number, given to any public function, gets a finite result or a ValueError, and gets it soon."""

import inspect
import math
import random
import signal
import traceback
import types
import typing
from contextlib import contextmanager
from functools import cache, partial

import calls
import pytest
import torch

import workbench as wb

pytestmark = pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="the time limit needs POSIX")
CPU_SECONDS = 30  # of all threads
AWKWARD = [math.nan, math.inf, -1, 0, 1e80, 1e-40, 2**70]
AS_LONG_AS_ASKED = {"draws", "steps", "epochs"}  # a huge count of these is a fair request for a long run
LONG = {"fit_truth_forest", "learn_shift", "sweep"}  # each value that they accept costs a whole fit
# Where there is no default and 1 will not do.
ORDINARY = {"kl": 0.02, "batch_tokens": 256, "max_length": 64, "folds": 2, "width": 4}
ORDINARY |= {"Activations.split": 0.5, "split": 0.5}
# Numbers that are taken through `**`.
UNNAMED = {
    "compare_generations": ["temperature"],
    "learn_shift": [
        "epochs",
        "batch",
        "step",
        "temperature",
        "wording",
        "other_true",
        "drawn_false",
        "likelihood",
    ],
    "sweep": ["k", "kl", "tau"],
}
OTHERS = {
    "Ablation's strength": lambda w, x: wb.score(w.model, w.test, wb.Ablation(vector(w), x)),
    "Ablation's vector": lambda w, x: wb.score(w.model, w.test, wb.Ablation(vector(w) * float(x))),
    "Addition's layer": lambda w, x: wb.score(w.model, w.test, wb.Addition(vector(w), x)),
    "HeadAblation's layer": lambda w, x: wb.score(w.model, w.test, wb.HeadAblation([(x, 0)])),
    "a factor": lambda w, x: wb.score(w.model, w.test, w.shift * x),
    "Judge's threshold": lambda w, x: wb.judge(w.model, w.statements[:8], wb.Judge.plain(threshold=x)),
    "Cone's alpha": lambda w, x: wb.Cone(w.cone.basis, 1, x).addition(),
    "Cone.samples' n": lambda w, x: w.cone.samples(x),
    "Cone.samples' seed": lambda w, x: w.cone.samples(seed=x),
    "HeadMap.top": lambda w, x: w.map.top(x),
    "Activations.pooled's tokens": lambda w, x: w.activations.pooled(x, 1),
    "Activations.pooled's layer": lambda w, x: w.activations.pooled(1, x),
    "Activations.split": lambda w, x: w.activations.split(x),
    "split": lambda w, x: w.train.split(x),
    "split's seed": lambda w, x: w.train.split(seed=x),
    "folds": lambda w, x: w.train.folds(x),
    "sample": lambda w, x: w.train.sample(x),
}


class Hang(BaseException):
    pass


def vector(w):
    return torch.ones(w.model.cfg.d_model)


@cache
def world():
    return calls.World(calls.load())


@contextmanager
def time_limit():
    def stop(*_):
        raise Hang

    earlier = signal.signal(signal.SIGPROF, stop)
    signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, earlier)


def faults(name, call, ordinary):
    """What goes wrong for each awkward value, and for one drawn from across the floats.

    To refuse them all is right only if the `ordinary` value is then taken.
    """
    draw = random.Random(name)
    found, taken = [], False
    for value in [*AWKWARD, 1.5, draw.choice([-1, 1]) * 10 ** draw.uniform(-45, 45)]:
        if value == 2**70 and name.split()[-1] in AS_LONG_AS_ASKED:
            continue
        try:
            with time_limit():
                calls.assert_finite(call(value))
            taken = True
        except ValueError:
            pass
        except (Exception, Hang) as error:
            ours = [
                each for each in traceback.extract_tb(error.__traceback__) if "/workbench/" in each.filename
            ]
            place = f" at {ours[-1].filename}:{ours[-1].lineno}" if ours else ""
            found.append(f"{name} = {value!r}: {type(error).__name__} {str(error)[:80]}{place}")
    if not taken:
        try:
            calls.assert_finite(call(ordinary))
        except ValueError as error:
            found.append(f"{name} refuses every number, even {ordinary!r}: {error}")
    return found


def is_number(annotation):
    """Also a union that allows one."""
    union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    return any(map(is_number, typing.get_args(annotation))) if union else annotation in (int, float)


def numeric_parameters(case):
    """By their types. Of a variant, only those that it sets and the plain call does not."""
    name = calls.function_of(case)
    parameters = inspect.signature(getattr(wb, name)).parameters.values()
    names = [each.name for each in parameters if is_number(each.annotation)]
    if case == name:
        return names + UNNAMED.get(name, [])
    return [
        each
        for each in names
        if each in calls.CALLS[case](world()).keys() - calls.CALLS[name](world()).keys()
    ]


def changed_call(case, name, value):
    """The usual call with this number, and with whatever else it needs in order to count."""
    needed = {
        "explain: layer": {"thing": vector(world())},
        "fit_detector: head": {"site": "heads"},
        "learn_shift: k": {"heads": world().map},
    }.get(f"{case}: {name}", {})
    rival = {"alpha": "kl", "kl": "alpha"}.get(name)  # a strength is given in one way at a time
    if rival in calls.CALLS[case](world()):
        needed[rival] = None
    return calls.run(case, world(), **needed, **{name: value})


def ordinary_value(case, name):
    """A number that the parameter must take: the usual call's, its default, or one from ORDINARY."""
    default = inspect.signature(getattr(wb, calls.function_of(case))).parameters.get(name)
    choices = [calls.CALLS[case](world()).get(name), default and default.default, ORDINARY.get(name, 1)]
    return next(each for each in choices if isinstance(each, int | float))


@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=[pytest.mark.slow] * (case in LONG)) for case in calls.CALLS]
)
def test_a_functions_numbers(case):
    found = []
    for name in numeric_parameters(case):
        call = partial(changed_call, case, name)
        found += faults(f"{case}: {name}", call, ordinary_value(case, name))
    assert not found, "\n".join(found)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", OTHERS)
def test_a_class_or_methods_number(name):
    found = faults(name, lambda value: OTHERS[name](world(), value), ORDINARY.get(name, 1))
    assert not found, "\n".join(found)


def test_the_numbers_are_found_and_a_fault_is_seen():
    assert numeric_parameters("iti") == ["k", "rho", "alpha", "kl"]
    assert numeric_parameters("iti, at a KL") == ["kl"]
    found = " ".join(faults("inverse", lambda value: 1.0 / value, 1))
    assert "= 0: ZeroDivisionError" in found and "= nan: AssertionError" in found and "= 1.5" not in found


def test_a_function_that_refuses_every_number_is_seen():
    def only_two(value):
        if value != 2:
            raise ValueError("No.")

    assert faults("picky", only_two, 2) == []
    assert faults("picky", only_two, 3) == ["picky refuses every number, even 3: No."]
