"""An ablation of a span, and sums of ablations, against plain Hugging Face with torch hooks."""

import numpy as np
import pytest
import tiny
import torch
import transformers
from plain_ablation import ablated

import workbench as wb

TOKENS = torch.arange(10, 30)[None]
NOISE = torch.randn(3, 32, generator=torch.Generator().manual_seed(4))
ROWS = U, V, W = NOISE.cumsum(dim=0) * torch.tensor([[1e-3], [1.0], [50.0]])  # oblique, of unlike lengths
WAYS = {
    "a basis": wb.Ablation(ROWS),
    "dependent rows": wb.Ablation(torch.stack([U, V, 0 * V, W, 50 * V - W, U])),
    "a list": wb.Ablation([wb.Direction(U), V, W.numpy()]),
    "a sum": wb.Ablation(U) + wb.Ablation(V) + wb.Ablation(W),
    "overlapping spans": wb.Ablation(ROWS[:2]) + wb.Ablation(ROWS[1:]),
    "a cone's span": wb.Ablation(wb.Cone(ROWS).basis),
}


def plain_logits(family, rows=ROWS, share=1.0):
    plain = tiny.reference(family)[0]
    with ablated(plain, rows, share), torch.no_grad():
        return plain(TOKENS).logits


def hooked_logits(family, intervention):
    return tiny.model(family).run_with_hooks(TOKENS, fwd_hooks=intervention.hooks())


@pytest.mark.parametrize("share", [1.0, 0.5])
@pytest.mark.parametrize("way", WAYS)
def test_every_way_to_give_a_span_removes_all_of_it_and_scales_and_saves(way, share, tmp_path):
    wb.save(WAYS[way], tmp_path / "span")
    found = hooked_logits("llama", share * wb.restore(tmp_path / "span"))
    torch.testing.assert_close(found, plain_logits("llama", share=share), atol=3e-4, rtol=0)
    assert (found - plain_logits("llama", ROWS[:2], share)).abs().max() > 0.02


@pytest.mark.parametrize(("family", "way"), [("gpt2", "dependent rows"), ("llama", "a sum")])
def test_a_baked_span_equals_plain_torch_hooks(family, way, tmp_path):
    baked = transformers.AutoModelForCausalLM.from_pretrained(
        wb.bake(tiny.folder(family), WAYS[way], tmp_path)
    )
    torch.testing.assert_close(baked(TOKENS).logits, plain_logits(family), atol=3e-4, rtol=0)


@pytest.mark.parametrize("way", ["a basis", "a sum"])
def test_the_shared_pass_removes_the_span_too(way):
    questions = tiny.awkward_questions()
    with ablated(tiny.reference("llama")[0], ROWS):
        expected = tiny.plain_logprobs("llama", questions)
    np.testing.assert_allclose(
        wb.score(tiny.model(), questions, WAYS[way]).answers.logprob, expected, atol=3e-4
    )


@pytest.mark.parametrize(
    ("both", "gone"),
    [
        (wb.Ablation(U) + wb.Ablation(V, 0.5), [U]),
        (wb.Ablation(U) + wb.Addition(W, 1) + wb.Ablation(V), [U, V]),
        (wb.Ablation(U, start="last") + wb.Ablation(V), [U, V]),
        (wb.Ablation(U).when(lambda text: True) + wb.Ablation(V), [U, V]),
    ],
)
def test_no_later_ablation_brings_back_what_a_whole_one_removed(both, gone):
    seen = []
    watch = ("blocks.2.hook_resid_post", lambda x, hook: seen.append(x))
    tiny.model().run_with_hooks(TOKENS, fwd_hooks=[*both.hooks(torch.ones_like(TOKENS)), watch])
    assert max((seen[0] @ row / row.norm()).abs().max() for row in gone) < 1e-4


def test_ablations_with_other_starts_keep_them():
    questions, late = tiny.awkward_questions(), wb.Ablation(U, start="last")

    def scores(intervention):
        return wb.score(tiny.model(), questions, intervention).answers.logprob

    # What the late one adds to the span is the part of U that V lacks, and that can be removed in turn.
    rest = U - (U @ V) / (V @ V) * V
    in_turn = wb.Ablation(V) + wb.Ablation(rest, 1 - 1e-7, start="last")
    assert (scores(late + wb.Ablation(V)) - scores(wb.Ablation(ROWS[:2]))).abs().max() > 0.01
    assert [(part.start, len(part.basis)) for part in (late + wb.Ablation(V)).acting] == [
        ("all", 1),
        ("last", 2),
    ]
    np.testing.assert_allclose(scores(late + wb.Ablation(V)), scores(in_turn), atol=3e-4)


def test_a_random_control_has_the_rank_of_the_span():
    random = WAYS["dependent rows"].randomised(np.random.default_rng(0))
    assert torch.linalg.matrix_rank(random.vector) == 3 and "3 dimensions" in random.describe()
    assert torch.linalg.matrix_rank(torch.cat([random.vector, NOISE])) == 6


def test_a_cone_stands_for_its_centre():
    cone = wb.Cone(ROWS)
    torch.testing.assert_close(wb.Ablation(cone).basis, cone.basis.sum(dim=0, keepdim=True) / 3**0.5)


def test_an_orthonormal_span_can_be_trained():
    rows = torch.eye(32)[:2].requires_grad_()
    [(_, hook)] = wb.Ablation(rows).hooks()
    [found] = torch.autograd.grad(hook(NOISE[None], None).square().sum(), rows)
    [expected] = torch.autograd.grad((NOISE - NOISE @ torch.linalg.pinv(rows) @ rows).square().sum(), rows)
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: wb.Ablation(torch.zeros(2, 32)), "zero"),
        (lambda: wb.Ablation(torch.ones(2, 2, 32)), "shape"),
        (lambda: wb.Ablation([]), "shape"),
        (lambda: wb.Ablation([U, V[:5]]), "wrong width"),
        (lambda: wb.Ablation(ROWS.T).check(tiny.model()), "wrong width"),
        (lambda: wb.Ablation(ROWS * torch.nan), "NaN"),
    ],
)
def test_bad_spans_are_refused(make, reason):
    with pytest.raises(ValueError, match=reason):
        make()


def test_a_subspace_is_ablated_and_measured_as_its_whole_span(toy):
    rows = torch.stack([toy.direction.unit, torch.eye(len(toy.direction.unit))[-1]])
    space, whole = wb.Subspace(rows, 1, judge=toy.direction.judge), wb.Ablation(rows)
    assert len(wb.Ablation(space).basis) == 2
    found, expected = (wb.switching(toy.model, toy.test, each, controls=False) for each in (space, whole))
    np.testing.assert_allclose(found.answers.margin, expected.answers.margin, atol=1e-4)
    found, expected = (wb.kl_filter(toy.model, each, text=toy.text).retention for each in (space, whole))
    assert found.worst == pytest.approx(expected.worst, abs=1e-5)
