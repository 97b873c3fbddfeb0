"""Every public function works in a notebook that begins as TransformerLens' tutorials do."""

from functools import cache

import calls
import pytest
import torch

every_call = pytest.mark.parametrize("case", calls.CALLS)


@cache
def world(habit):
    """Each habit has its own, so that the model and all that is made from it come from under that habit."""
    calls.toy()
    with habit():
        return calls.World(calls.load())


@every_call
@pytest.mark.parametrize("habit", [torch.inference_mode, torch.no_grad], ids=lambda habit: habit.__name__)
def test_all_is_made_and_run_without_gradients(habit, case):
    wanted, made = calls.expected(case), world(habit)
    with habit():  # no_grad is the same switch as torch.set_grad_enabled(False)
        calls.assert_agrees(case, calls.run(case, made), wanted)
        assert not torch.is_grad_enabled()


@pytest.mark.parametrize("case", sorted(calls.DIFFERENTIATE))
@pytest.mark.parametrize("inside", ["the inputs", "the call"])
def test_gradients_are_taken_across_the_edge_of_inference_mode(inside, case):
    wanted = calls.expected(case)
    made = world(torch.inference_mode if inside == "the inputs" else torch.enable_grad)
    with torch.inference_mode(inside == "the inputs"):
        calls.CALLS[case](made)
    with torch.inference_mode(inside == "the call"):
        calls.assert_agrees(case, calls.run(case, made), wanted)
