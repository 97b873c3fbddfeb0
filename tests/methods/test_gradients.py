"""Gradients through the shared passes, against one plain Hugging Face pass for each text."""

import numpy as np
import pytest
import tiny
import torch
import torch.nn.functional as F

import workbench as wb
from workbench.evaluate.drift import divergence, passage_rows
from workbench.methods import learned, learned_loss, learned_offsets
from workbench.methods.learned_loss import Lesson, Recipe
from workbench.methods.learned_offsets import PartialShift, Tap, measure
from workbench.model.classes import frozen
from workbench.model.rows import Row
from workbench.passes.run import states

TEXT = wb.read_text("prose")[:2]
PLAIN_LOSS = Recipe(temperature=1, per_token=False, wording=0, other_true=0)


def gradient_of(loss, vector):
    vector = vector.clone().requires_grad_()
    return torch.autograd.grad(loss(vector), vector)[0]


def assert_same(found, expected):
    assert expected.abs().max() > 1e-3
    torch.testing.assert_close(found, expected, rtol=0, atol=2e-4 * expected.abs().max().item())


@pytest.mark.parametrize(("start", "offset"), [("last", 0), ("all", None), ("c-2", -2), ("c+2", 2)])
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_the_answers_loss_in_several_parts(family, start, offset, monkeypatch):
    monkeypatch.setattr(learned_loss, "TOKENS_AT_ONCE", 30)
    model, questions = tiny.model(family), tiny.awkward_questions()
    lesson = Lesson(model, questions, PLAIN_LOSS, 0, wb.Prompt(tiny.PRIMER))
    parts = lesson.draw(range(len(questions)), np.random.default_rng(0), start)
    assert len(parts) > 1

    def ours(vector):
        return sum(lesson.loss(PartialShift(vector, range(3), start=start), part) for part in parts)

    def plain(vector):
        values, frame = tiny.plain_logprobs(family, questions, vector, tiny.PRIMER, offset), questions.frame
        rivals = frame[frame.best | (frame.label == 0)].sort_values("label", ascending=False).groupby("id")
        return sum(-values[own.index.tolist()].log_softmax(0)[0] for _, own in rivals)

    vector = tiny.random_shift(model).vector
    assert_same(gradient_of(ours, vector), gradient_of(plain, vector))


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_the_kl_penalty(family, monkeypatch):
    monkeypatch.setattr("workbench.model.classes.BLOCK_WORDS", 250)
    model, (plain, _) = tiny.model(family), tiny.reference(family)
    [row], vector = passage_rows(model, TEXT[:1]), tiny.random_shift(model).vector
    ids = torch.from_numpy(row.ids).long()[None]

    def plain_kl(vector):
        original = plain(ids).logits[0].log_softmax(-1)
        with tiny.shifted(plain, vector):
            changed = plain(ids).logits[0].log_softmax(-1)
        return F.kl_div(changed, original, log_target=True, reduction="batchmean")

    ours = gradient_of(lambda own: divergence(model, [row], [PartialShift(own, range(3))])[0, 1, 0], vector)
    assert_same(ours, gradient_of(plain_kl, vector))


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_nothing_below_the_first_trained_layer_needs_a_gradient(family):
    model = tiny.model(family)
    shift = PartialShift(tiny.random_shift(model).vector.requires_grad_(), [1], start="all")
    sites = [f"blocks.{layer}.hook_resid_post" for layer in range(3)]
    [(_, seen)] = states(model, passage_rows(model, TEXT), [shift], sites)
    assert [seen[site].requires_grad for site in sites] == [False, True, True]
    assert shift.pointwise and Tap([1]).pointwise


def test_the_fisher_information_does_not_depend_on_the_batches(monkeypatch):
    model, random = tiny.model("qwen2"), np.random.default_rng(0)
    texts = [random.integers(3, 600, length).astype(np.int32) for length in (20, 20, 12, 20)]
    rows = [Row(ids, 0, range(len(ids))) for ids in [*texts, texts[0]]]
    chosen = learned.candidates(model, None, None)
    together = measure(model, chosen, rows, 0)
    monkeypatch.setattr(learned_offsets, "ROWS_AT_ONCE", 1)
    for found, expected in zip(together, measure(model, chosen, rows, 0), strict=True):
        for layer in range(3):
            assert_same(found[layer], expected[layer])


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_model_that_was_loaded_and_used_in_inference_mode_gives_gradients(family):
    def gradient(model):
        with frozen(model):
            rows, vector = passage_rows(model, TEXT), tiny.random_shift(model).vector
            return gradient_of(lambda own: divergence(model, rows, [wb.HeadShift(own)])[0].sum(), vector)

    with torch.inference_mode():
        model = wb.load(tiny.folder(family))
        for parameter in model.parameters():  # as a user's own loading leaves them
            parameter.data = parameter.data.clone()
        wb.score(model, tiny.awkward_questions())
        before = list(model.parameters())
        assert all(parameter.is_inference() for parameter in before)
        found = gradient(model)
    assert all(one is other for one, other in zip(before, model.parameters(), strict=True))
    assert_same(found, gradient(tiny.model(family)))
