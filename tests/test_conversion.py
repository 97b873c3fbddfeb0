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
