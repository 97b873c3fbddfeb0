"""Gradients through the shared passes, against one plain Hugging Face pass for each text."""

import numpy as np
import pytest
import tiny
import torch
import torch.nn.functional as F

import workbench as wb
from workbench.evaluate.drift import divergence, passage_rows
from workbench.methods import learned
from workbench.methods.learned import AnswerLoss, Recipe
from workbench.methods.learned_offsets import HeadRecorder, PartialShift, fisher_information
from workbench.model.classes import frozen
from workbench.passes import rescoring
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
    monkeypatch.setattr(rescoring, "TOKENS_AT_ONCE", 30)
    model, questions = tiny.model(family), tiny.awkward_questions()
    objective = AnswerLoss(model, questions, PLAIN_LOSS, 0, wb.Prompt(tiny.PRIMER))
    drawn = [objective.draw(number, np.random.default_rng(0)) for number in range(len(questions))]
    parts = objective.scorer.batches(drawn, start)
    assert len(parts) > 1

    def ours(vector):
        return sum(objective(PartialShift(vector, range(3), start=start), part) for part in parts)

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
    assert shift.pointwise and HeadRecorder([1]).pointwise


def test_the_fisher_information_is_that_of_hugging_faces_gradients():
    model, (plain, _) = tiny.model("qwen2"), tiny.reference("qwen2")
    rows, generator = passage_rows(model, TEXT), torch.Generator().manual_seed(0)
    outputs, slopes = [], []

    def keep(_, inputs):
        outputs.append(inputs[0].detach().requires_grad_())
        return outputs[-1]

    with tiny.output_projections(plain)[1].register_forward_pre_hook(keep):
        for row in rows:
            logprobs = plain(torch.from_numpy(row.ids).long()[None]).logits[0].log_softmax(-1)
            draws = torch.rand(len(logprobs), 1, generator=generator)
            sampled = (logprobs.exp().cumsum(-1) < draws).sum(-1, keepdim=True)
            slopes += torch.autograd.grad(logprobs.gather(1, sampled).sum(), outputs[-1])
    z, slope = torch.cat(outputs, 1)[0].detach(), torch.cat(slopes, 1)[0]
    spreads, fishers = fisher_information(model, learned.trainable_heads(model, None, None), rows, 0)
    assert_same(spreads[1], z.std(0, correction=0))
    assert_same(fishers[1], slope.T @ slope / len(slope))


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
