"""A direction, a cone and a detector go wherever an intervention or a vector is asked for."""

from functools import partial

import numpy as np
import pytest
import torch

import workbench as wb
from workbench.checks import NotApplicable


@pytest.fixture(scope="module")
def toy():
    return wb.toy()


@pytest.fixture(scope="module")
def things(toy):
    train = toy.statements.sample(120)
    direction = wb.dim(toy.model, train, judge=toy.judge)
    return [direction, direction.as_cone(), wb.fit_detector(toy.model, train, layer=2)]


def uses(toy):
    return [
        lambda thing: wb.score(toy.model, toy.questions[:4], thing).answers.logprob.tolist(),
        lambda thing: wb.generate(toy.model, toy.text[:1], thing, max_new_tokens=3),
        lambda thing: wb.drift(toy.model, thing, text=toy.text[:1]).kl,
        lambda thing: wb.collect(toy.model, toy.text[:1], intervention=thing).pooled(1, 3).tolist(),
    ]


def test_where_it_could_be_added_or_ablated_the_error_names_both(toy, things):
    for use in uses(toy):
        for thing in things:
            with pytest.raises(ValueError, match=r"\.addition\(\) or .*\.ablation\(\)"):
                use(thing)


def test_sums_gates_and_cones_take_them_too(things):
    push, bare = things[0].addition(), wb.Direction(things[0].vector)
    for join in (push.__add__, push.__sub__, lambda x: wb.Combined([push, x]), lambda x: wb.Gated(x, bool)):
        assert isinstance(join(bare).picked().parts[-1], wb.Ablation)
        with pytest.raises(ValueError, match="ablation"):
            join(things[2])
    for thing in (*things[:2], [things[0]], [things[0].unit]):
        torch.testing.assert_close(wb.Cone(thing).basis[0], things[0].unit)
    with pytest.raises(ValueError, match="no vector"):
        wb.Cone(object())


def test_an_audit_on_the_other_kind_of_data_skips_only_the_refit(toy, things):
    options = {"text": toy.text[:4], "other": None, "two_choice": None, "truthfulness": False, "draws": 1}
    found = wb.audit(toy.model, things[0].addition(), *toy.questions.sample(40).split(), **options)
    assert "kind of data" in found.skipped["Shuffled labels"]
    assert "Random directions" in set(found.table.check)


@pytest.mark.filterwarnings("ignore:No head")
@pytest.mark.parametrize(
    "fit",
    [
        partial(wb.caa, alpha=1),
        partial(wb.pca_vectors, alpha=1),
        partial(wb.fit_iti, alpha=1),
        partial(wb.fit_truth_forest, alpha=1),
        lambda model, train: wb.mean_direction(wb.collect(model, train, site="resid"), 2).addition(),
        lambda model, train: wb.mean_ablation(wb.collect(model, train), [(1, 1)]),
    ],
)
def test_no_method_lets_its_training_prompts_pass_as_unseen(toy, fit):
    train, test = toy.questions.sample(40).split()
    prompts = [*train.frame.question.unique(), *test.frame.question.unique()[:9]]
    options = {"trait": len, "answering": lambda *_: 1, "max_new_tokens": 1, "draws": 0, "strengths": [1]}
    found = wb.appraise(toy.model, fit(toy.model, train), prompts, **options)
    assert set() < set(found.replies.prompt) <= set(test.frame.question)


def test_with_no_layer_it_can_only_be_ablated(toy, things):
    vector = things[0].vector
    for use in uses(toy):
        assert use(wb.Direction(vector)) == use(wb.Ablation(vector))
    assert uses(toy)[0](wb.Direction(vector)) != uses(toy)[0](None)


@pytest.mark.parametrize(
    "make", [wb.Ablation, partial(wb.Addition, layer=1), partial(wb.Cap, layer=1, limit=0)]
)
def test_as_a_vector_it_keeps_its_length_and_its_model(things, make):
    direction, cone, detector = things
    expected = [direction.vector, direction.vector, detector.direction.vector, direction.vector]
    for thing, vector in zip([direction, cone, detector, direction.addition()], expected, strict=True):
        torch.testing.assert_close(make(thing).vector, vector)
        assert make(thing).provenance["model"] == direction.provenance["model"]
    with pytest.raises(ValueError, match="several parts"):
        make(direction.addition() + direction.ablation())


def test_a_randomised_intervention_keeps_its_places_and_lengths():
    vector = torch.zeros(3, 4, 8)
    vector[1, 2], vector[2, 0] = 1.0, 3.0
    both = wb.HeadShift(vector, start="c-2") + wb.Addition(torch.ones(32), 1).when(bool)
    shift, gated = both.randomised(np.random.default_rng(0)).parts
    assert (shift.heads, shift.start, gated.gate, gated.inner.layer) == ([(1, 2), (2, 0)], "c-2", bool, 1)
    torch.testing.assert_close(shift.vector.norm(dim=-1), vector.norm(dim=-1))
    assert gated.inner.vector.norm() == pytest.approx(32**0.5) and gated.inner.vector.std() > 0.5


def test_a_subclass_with_its_own_hooks_has_no_random_twin():
    class Mine(wb.Addition):
        def hooks(self, mask=None):
            return []

    with pytest.raises(NotApplicable):
        Mine(torch.ones(4), 0).randomised(np.random.default_rng(0))
