import math

import pytest
import torch

import workbench as wb


def random(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("size", [1, 5, 64])
def test_a_basis_is_orthonormal_and_its_samples_are_unit_vectors_inside_it(size):
    cone = wb.Cone(random(size, 64))
    torch.testing.assert_close(cone.basis @ cone.basis.T, torch.eye(size), atol=1e-5, rtol=0)
    samples = cone.samples(50, seed=3)
    weights = samples @ cone.basis.T
    assert (weights >= -1e-6).all()
    torch.testing.assert_close(weights @ cone.basis, samples)
    torch.testing.assert_close(samples.norm(dim=-1), torch.ones(50))


def test_samples_follow_their_seed():
    cone = wb.Cone(random(3, 8))
    assert torch.equal(cone.samples(4, 1), cone.samples(4, 1))
    assert not torch.equal(cone.samples(4, 1), cone.samples(4, 2))


def test_gram_schmidt_keeps_each_vectors_sign():
    cone = wb.Cone(torch.tensor([[2.0, 0, 0], [1, -3, 0]]))
    torch.testing.assert_close(cone.basis, torch.tensor([[1.0, 0, 0], [0, -1, 0]]))


def test_cosines_match_a_hand_calculation():
    table = wb.Cone(torch.eye(4)[:2]).cosines(wb.Direction(torch.tensor([3.0, -4, 12, 0])))
    assert table["cosine"].tolist() == pytest.approx([3 / 13, -4 / 13])
    assert table.loc[0, ["chance", "span_share", "span_chance"]].tolist() == pytest.approx(
        [0.5, 5 / 13, math.sqrt(0.5)]
    )


def test_a_cone_intervenes_with_one_direction():
    cone = wb.Cone(torch.eye(4)[:2], layer=1, alpha=3.0)
    assert cone.addition(1).vector.tolist() == [0, 3, 0, 0]
    assert cone.addition(1).layer == 1
    assert cone.ablation().vector.tolist() == pytest.approx([0.5**0.5, 0.5**0.5, 0, 0])
    assert cone.vector.tolist() == pytest.approx([4.5**0.5, 4.5**0.5, 0, 0])


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: wb.Direction(torch.zeros(4)), "zero"),
        (lambda: wb.Cone(torch.zeros(1, 4)), "zero"),
        (lambda: wb.Cone(torch.ones(2, 4)), "combination"),
        (lambda: wb.Cone(random(5, 4)), "does not fit"),
        (lambda: wb.Cone(torch.ones(4)), "shape"),
        (lambda: wb.Cone(torch.eye(4)).cosines(torch.ones(5)), "wrong width"),
        (lambda: wb.Cone(torch.eye(4)).addition(), "no layer"),
        (lambda: wb.Cone(torch.eye(4)).ablation(4), "no basis vector"),
        (lambda: wb.Judge("No slot"), "statement"),
        (lambda: wb.Judge(yes="No"), "different"),
        (lambda: wb.Judge.plain(system="Be brief."), "chat template"),
    ],
)
def test_bad_input_is_refused(make, words):
    with pytest.raises(ValueError, match=words):
        make()
