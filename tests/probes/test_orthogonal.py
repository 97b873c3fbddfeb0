import pytest
import torch
from torch.nn.functional import binary_cross_entropy_with_logits, normalize

from workbench.data.splits import split_groups
from workbench.methods.truth_forest import fit_orthogonal, forest_loss
from workbench.probes import Activations, orthogonal_probes
from workbench.probes.lbfgs import minimise
from workbench.probes.logistic import with_intercept


@pytest.fixture
def planted():
    """Layer 1, head 2 separates the classes along (1, ..., 1)."""
    z, labels = (
        torch.randn(400, 1, 2, 3, 8, generator=torch.Generator().manual_seed(0)),
        torch.arange(400) % 2,
    )
    z[:, 0, 1, 2] += labels[:, None]
    return z, labels


def plain_loss(coefficients, features, labels):
    weights = coefficients[:, :-1]
    fit = sum(
        binary_cross_entropy_with_logits(features.to(one) @ one, labels.to(one)) for one in coefficients
    )
    overlap = sum(abs(weights[i] @ weights[j]) for j in range(len(weights)) for i in range(j))
    return fit + 0.05 * overlap + 1e-4 * (weights**2).sum()


def test_the_loss_and_its_gradient_equal_autograds(planted):
    z, labels = planted
    features, _ = with_intercept(z[:, 0, 1].transpose(0, 1))
    coefficients = torch.randn(3, 4, 9, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    loss, gradient = forest_loss(coefficients, features, labels.float())
    coefficients.requires_grad_()
    expected = torch.stack([plain_loss(coefficients[head], features[head], labels) for head in range(3)])
    expected.sum().backward()
    torch.testing.assert_close((loss, gradient), (expected.detach(), coefficients.grad), atol=1e-5, rtol=0)


def test_the_fit_is_about_as_good_as_torchs_lbfgs_head_by_head(planted):
    z, labels = planted
    features, _ = with_intercept(z[:, 0, 1].transpose(0, 1))
    ours = fit_orthogonal(features, labels.float(), 3, seed=0)

    def torch_fit(features):
        point = (torch.randn(3, 9, generator=torch.Generator().manual_seed(0)) / 5).requires_grad_()
        optimiser = torch.optim.LBFGS([point], line_search_fn="strong_wolfe")

        def closure():
            optimiser.zero_grad()
            loss = plain_loss(point, features, labels)
            loss.backward()
            return loss

        optimiser.step(closure)
        return closure().item()

    for head in range(3):
        assert plain_loss(ours[head], features[head], labels) < 1.05 * torch_fit(features[head])


def test_the_planted_head_and_direction_are_found(planted):
    found = orthogonal_probes(Activations.from_tensor(*planted))
    assert found.head_map.top(1) == [(1, 2)]
    assert found.head_map.tau == "peek"
    torch.testing.assert_close(found.axis.norm(dim=-1), torch.ones(2, 3))
    assert found.axis[1, 2] @ normalize(torch.ones(8), dim=0) > 0.7
    assert found.to_frame()["largest_cosine"][0] == found.cosines[1, 2].triu(1).abs().max()


def test_the_penalty_makes_the_probes_of_a_faint_signal_orthogonal(planted, monkeypatch):
    z, labels = planted
    faint = Activations.from_tensor(z / 5, labels)
    torch.testing.assert_close(orthogonal_probes(faint).cosines[1, 2], torch.eye(3), atol=0.1, rtol=0)
    monkeypatch.setattr("workbench.methods.truth_forest.ORTHOGONALITY", 0)
    assert orthogonal_probes(faint).cosines[1, 2].min() > 0.99


def test_cosines_show_when_a_strong_signal_outweighs_the_penalty(planted):
    z, labels = planted
    assert orthogonal_probes(Activations.from_tensor(z * 3, labels)).cosines[1, 2].min() > 0.9


def test_the_axis_weights_the_unit_probes_by_their_rank(planted):
    z, labels = planted
    train = torch.tensor(split_groups(range(400), 0.8, 0))
    features, _ = with_intercept(z[train, 0].flatten(1, 2).transpose(0, 1))
    probes = fit_orthogonal(features, labels[train].float(), 3, seed=0)[5].float()
    losses = [binary_cross_entropy_with_logits(features[5] @ one, labels[train].float()) for one in probes]
    assert losses == sorted(losses)
    axis = normalize(torch.tensor([0.665, 0.245, 0.090]) @ normalize(probes[:, :-1]), dim=0)
    found = orthogonal_probes(Activations.from_tensor(z, labels))
    torch.testing.assert_close(found.axis[1, 2], axis, atol=2e-3, rtol=0)


def test_a_dead_head_still_gets_a_unit_axis(planted):
    z, labels = planted
    found = orthogonal_probes(Activations.from_tensor(torch.zeros_like(z), labels), count=1)
    torch.testing.assert_close(found.axis.norm(dim=-1), torch.ones(2, 3))


@pytest.mark.parametrize("count", [0, 9])
def test_more_probes_than_dimensions_are_refused(planted, count):
    with pytest.raises(ValueError, match="from 1 to 8"):
        orthogonal_probes(Activations.from_tensor(*planted), count=count)


def test_lbfgs_solves_each_rosenbrock_problem_as_it_would_alone():
    def rosenbrock(points):
        x, y = points.T
        gradient = torch.stack([2 * (x - 1) - 400 * x * (y - x**2), 200 * (y - x**2)], dim=1)
        return 1 + (1 - x) ** 2 + 100 * (y - x**2) ** 2, gradient

    starts = torch.tensor([[0.0, 0], [1, 1], [3, -2]], dtype=torch.float64)
    points, finished = minimise(rosenbrock, starts, iterations=200, tolerance=1e-14)
    assert finished.all()
    torch.testing.assert_close(points, torch.ones_like(starts), atol=1e-4, rtol=0)
    alone, _ = minimise(rosenbrock, starts[:1], iterations=200, tolerance=1e-14)
    assert torch.equal(alone[0], points[0])
