"""Cones under other notebooks' habits, and with careless numbers."""

from dataclasses import replace

import pytest
import torch

import workbench as wb
from workbench.methods.cone import Recipe


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad])
def test_a_cone_is_trained_with_gradients_turned_off_and_from_a_negative_layer(toy, mode):
    options = {"size": 2, "text": toy.text, "steps": 2}
    expected = wb.fit_cone(toy.model, toy.train, toy.direction, **options)
    with mode():
        layer = toy.direction.layer - toy.model.cfg.n_layers
        direction = replace(toy.direction, vector=toy.direction.vector.clone(), layer=layer)
        found = wb.fit_cone(toy.model, toy.train, direction, **options)
        assert not torch.is_grad_enabled()
    assert torch.equal(found.basis, expected.basis) and found.layer == expected.layer


@pytest.mark.parametrize("scale", [1e30, 1e-30])
def test_a_directions_length_plays_no_part_in_its_cone(scale):
    cone = wb.Direction(torch.tensor([3.0, 4.0]) * scale).as_cone()
    torch.testing.assert_close(cone.basis, torch.tensor([[0.6, 0.8]]))
    assert cone.alpha == pytest.approx(5 * scale, rel=1e-6, abs=0)


@pytest.mark.parametrize("seed", [-1, 1.5, 2**70])
def test_a_bad_seed_is_refused(toy, cone, seed):
    for call in (
        lambda: cone.samples(seed=seed),
        lambda: wb.kl_filter(toy.model, cone, seed=seed),
        lambda: wb.fit_cone(toy.model, toy.train, toy.direction, seed=seed),
    ):
        with pytest.raises(ValueError, match="seed="):
            call()


@pytest.mark.parametrize("rate", [0, 1e80, 1e-40, float("nan")])
def test_a_learning_rate_that_cannot_train_is_refused(rate):
    with pytest.raises(ValueError, match="learning_rate="):
        Recipe(learning_rate=rate)
