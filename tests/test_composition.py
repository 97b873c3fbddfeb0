"""Scaled, negated and combined interventions, against plain Hugging Face with torch hooks."""

from contextlib import ExitStack

import numpy as np
import pytest
import tiny
import torch

import workbench as wb

TOKENS = torch.arange(5, 25)[None]
DIRECTION = torch.randn(32, generator=torch.Generator().manual_seed(3))


def logprobs(family, intervention):
    return wb.score(tiny.model(family), tiny.awkward_questions(), intervention).answers.logprob


def added_everywhere(family, vector, layer):
    plain = tiny.reference(family)[0]
    block = (plain.transformer.h if family == "gpt2" else plain.model.layers)[layer]
    return block.register_forward_pre_hook(lambda _, inputs: (inputs[0] + vector, *inputs[1:]))


@pytest.mark.parametrize(
    ("compose", "factor"),
    [
        (lambda shift: 2 * shift, 2),
        (lambda shift: shift * np.float32(0.5), 0.5),
        (lambda shift: -shift, -1),
        (lambda shift: shift * 0, 0),
        (lambda shift: shift + shift + shift, 3),
        (lambda shift: shift - shift, 0),
        (lambda shift: -0.5 * (shift + 2 * shift), -1.5),
    ],
)
def test_arithmetic_on_a_shift_is_arithmetic_on_its_vector(compose, factor):
    shift = tiny.random_shift(tiny.model("llama"))
    before = shift.vector.clone()
    expected = tiny.plain_logprobs("llama", tiny.awkward_questions(), factor * shift.vector)
    np.testing.assert_allclose(logprobs("llama", compose(shift)), expected, atol=3e-4)
    assert torch.equal(shift.vector, before)


@pytest.mark.parametrize("factor", [-1, 0, 2.5])
def test_an_addition_scales(factor):
    with added_everywhere("llama", factor * DIRECTION, 1):
        expected = tiny.plain_logprobs("llama", tiny.awkward_questions())
    np.testing.assert_allclose(logprobs("llama", factor * wb.Addition(DIRECTION, 1)), expected, atol=3e-4)


@pytest.mark.parametrize("factor", [1, 0.5, -1])
def test_a_scaled_ablation_removes_that_share_of_the_direction(factor):
    model, seen = tiny.model("llama"), []
    watch = [("blocks.0.hook_resid_pre", lambda stream, hook: seen.append(stream @ DIRECTION))]
    model.run_with_hooks(TOKENS, fwd_hooks=watch)
    model.run_with_hooks(TOKENS, fwd_hooks=(factor * wb.Ablation(DIRECTION)).hooks() + watch)
    torch.testing.assert_close(seen[1], (1 - factor) * seen[0], atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_combined_kinds_each_keep_their_own_start(family, tmp_path):
    shift, questions = tiny.random_shift(tiny.model(family), start="c+2"), tiny.awkward_questions()
    both = shift + wb.Addition(DIRECTION, 1)
    with added_everywhere(family, DIRECTION, 1):
        expected = tiny.plain_logprobs(family, questions, shift.vector, offset=2)
        all_at_once = tiny.plain_logprobs(family, questions, shift.vector, offset=None)
    wb.save(both, tmp_path / "both.safetensors")
    for same in (both, wb.Addition(DIRECTION, 1) + shift, wb.restore(tmp_path / "both.safetensors")):
        np.testing.assert_allclose(logprobs(family, same), expected, atol=3e-4)
    np.testing.assert_allclose(logprobs(family, both.starting("all")), all_at_once, atol=3e-4)
    assert (expected - all_at_once).abs().max() > 0.1


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_a_with_block_changes_every_use_of_the_model_and_then_nothing(family):
    model, plain = tiny.model(family), tiny.reference(family)[0]
    shift, base = tiny.random_shift(model), model(TOKENS)
    with tiny.shifted(plain, shift.vector):
        expected = plain(TOKENS).logits
    with shift.apply(model):
        found, inside = model(TOKENS), logprobs(family, None)
        torch.testing.assert_close(model(TOKENS), found)  # scoring has not removed the block's hooks
    torch.testing.assert_close(found, expected, atol=3e-4, rtol=0)
    np.testing.assert_allclose(inside, logprobs(family, shift.starting("all")), atol=3e-4)
    assert torch.equal(model(TOKENS), base)


def test_nested_blocks_add_up_and_end_one_at_a_time():
    model = tiny.model("llama")
    shift = tiny.random_shift(model)
    with shift.apply(model):
        once = model(TOKENS)
        with shift.apply(model):
            twice = model(TOKENS)
        assert torch.equal(model(TOKENS), once)
    torch.testing.assert_close(
        twice, model.run_with_hooks(TOKENS, fwd_hooks=(2 * shift).hooks()), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("failure", [RuntimeError, KeyboardInterrupt])
def test_a_with_block_cleans_up_after_an_exception(failure):
    model = tiny.model("llama")
    base, hooks = model(TOKENS), tiny.hook_count(model)
    with pytest.raises(failure), ExitStack() as stack:
        stack.enter_context((tiny.random_shift(model) + wb.Ablation(DIRECTION)).apply(model))
        assert tiny.hook_count(model) > hooks
        raise failure
    assert tiny.hook_count(model) == hooks
    assert torch.equal(model(TOKENS), base)


def test_a_block_with_one_misfit_part_adds_no_hook():
    model = tiny.model("llama")
    hooks = tiny.hook_count(model)
    with pytest.raises(ValueError, match="no layer 9"):
        (tiny.random_shift(model) + wb.Addition(DIRECTION, 9)).apply(model)
    assert tiny.hook_count(model) == hooks


@pytest.mark.parametrize("factor", [float("nan"), float("inf"), "2"])
def test_only_a_finite_number_scales(factor):
    with pytest.raises(ValueError, match="finite number"):
        wb.Addition(DIRECTION, 1) * factor


def test_an_addition_that_was_scaled_to_nothing_can_be_scaled_again():
    nothing = wb.Addition(DIRECTION, 1) * 0 * 2
    assert not nothing.vector.any()
    assert (wb.Addition(DIRECTION, 1) * 3 * 2).provenance["scaled_by"] == 6
