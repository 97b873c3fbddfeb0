import pytest
import tiny
import torch

import workbench as wb

TOKENS = torch.tensor([[5, 80, 33, 7, 120]])


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_hooks_work_in_a_users_own_run_and_follow_the_mask(family):
    model, (plain, _) = tiny.model(family), tiny.reference(family)
    shift = tiny.random_shift(model)
    for first, mask in [(0, None), (3, torch.arange(5)[None] >= 3)]:
        with tiny.shifted(plain, shift.vector, first):
            expected = plain(TOKENS).logits
        ours = model.run_with_hooks(TOKENS, fwd_hooks=shift.hooks(mask))
        torch.testing.assert_close(ours, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_one_head_moves_alone_and_before_the_output_projection(family):
    model = tiny.model(family)
    vector = torch.zeros(model.cfg.n_layers, model.cfg.n_heads, model.cfg.d_head)
    vector[1, 2] = torch.arange(1.0, model.cfg.d_head + 1)
    _, before = model.run_with_cache(TOKENS)
    with wb.HeadShift(vector).apply(model):
        _, after = model.run_with_cache(TOKENS)
    moved = after["blocks.1.attn.hook_z"] - before["blocks.1.attn.hook_z"]
    torch.testing.assert_close(moved[0], vector[1].expand(5, -1, -1), atol=1e-5, rtol=0)
    written = after["blocks.1.hook_attn_out"] - before["blocks.1.hook_attn_out"]
    expected = vector[1, 2] @ model.blocks[1].attn.W_O[2]
    torch.testing.assert_close(written[0], expected.expand(5, -1), atol=1e-4, rtol=0)


@pytest.mark.parametrize("length", [1e-30, 1e19, 1e37])
def test_an_ablation_does_not_depend_on_its_vectors_length(length):
    model, vector = tiny.model(), torch.arange(32.0)
    expected, found = (
        model.run_with_hooks(TOKENS, fwd_hooks=wb.Ablation(own).hooks()) for own in (vector, vector * length)
    )
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    assert not torch.allclose(found, model(TOKENS), atol=0.01)


def test_the_repr_names_the_start_and_holds_no_tensor():
    shift = wb.HeadShift(torch.ones(2, 3, 4))
    assert (shift.start, wb.Addition(torch.ones(4), 0).start, wb.Ablation(torch.ones(4)).start) == (
        "last",
        "all",
        "all",
    )
    assert "last prompt token" in repr(shift)
    assert "tensor" not in repr(shift) + shift._repr_html_()


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: wb.HeadShift(torch.ones(3, 4)), r"\[layer, head, d_head\]"),
        (lambda: wb.HeadShift(torch.full((1, 1, 1), torch.nan)), "NaN"),
        (lambda: wb.HeadShift(torch.ones(1, 1, 1), start="first"), "position rule"),
        (lambda: wb.Ablation(torch.zeros(4)), "zero"),
        (lambda: wb.Addition(torch.zeros(4), 0), "zero"),
        (lambda: wb.Addition(torch.ones(4), -1), "not a layer"),
        (lambda: wb.HeadAblation([]), "No heads"),
        (lambda: wb.Ablation(torch.ones(4), strength=float("nan")), "finite"),
        (lambda: wb.Ablation(torch.ones(4)) * 1e200 * 1e200, "finite"),
        (lambda: wb.HeadShift(torch.ones(1, 1, 1)) * float("inf"), "finite"),
    ],
)
def test_a_bad_intervention_is_refused(make, cause):
    with pytest.raises(ValueError, match=cause):
        make()


@pytest.mark.parametrize(
    ("intervention", "cause"),
    [
        (wb.HeadShift(torch.ones(2, 2, 2)), "another model"),
        (wb.Ablation(torch.ones(5)), "wrong width"),
        (wb.Addition(torch.ones(32), 3), "no layer 3"),
        (wb.HeadAblation([(0, 99)]), "no head 99"),
        (torch.ones(32), "not an intervention"),
    ],
)
def test_an_intervention_that_does_not_fit_the_model_is_refused(intervention, cause):
    with pytest.raises(ValueError, match=cause):
        wb.score(tiny.model(), tiny.awkward_questions(), intervention)
