"""The linear detectors against scikit-learn and NumPy, and the holding out of rows."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import workbench as wb
from workbench.probes import linear, topics


def clouds(count, width):
    """Unequal classes, far from the origin, with features of many scales and a constant one."""
    rng = np.random.default_rng(0)
    true, negated = rng.random(count) < 0.35, rng.random(count) < 0.5
    x = rng.normal(size=(2, count, width)) + 0.5 * true[:, None] * rng.normal(size=width)
    x += negated[:, None] * rng.normal(size=width)
    x = (x + 20) * rng.lognormal(size=width)
    x[..., 0] = 3
    return torch.tensor(x, dtype=torch.float32), torch.tensor(true), torch.tensor(negated)


def fit(kind, x, true, negated=False, sets=0, c=1):
    examples = pd.DataFrame({"label": np.asarray(true), "negated": negated, "set": sets})
    return linear.fit(kind, x, examples, c)


def reference(x, y, c):
    model = LogisticRegression(C=c, class_weight="balanced", tol=1e-10, max_iter=10_000)
    return make_pipeline(StandardScaler(), model).fit(np.asarray(x, float), y).decision_function


@pytest.mark.parametrize("c", [0.001, 0.1, 1])
@pytest.mark.parametrize(("count", "width"), [(300, 12), (80, 200)])
def test_logistic_is_scikit_learns(count, width, c):
    x, true, _ = clouds(count, width)
    found = linear.logistic(x[:, 20:], true[20:], c)(x)
    for own, scores in zip(x.double().numpy(), found, strict=True):
        expected = reference(own[20:], true[20:], c)(own)
        np.testing.assert_allclose(scores, expected, atol=0.01 * expected.std())


def test_mass_mean_is_a_regression_on_the_difference_of_means():
    x, true, _ = clouds(300, 12)
    own = x[0].double().numpy()
    along = own @ (own[true].mean(0) - own[~true].mean(0))[:, None]
    np.testing.assert_allclose(fit("mass-mean", x, true)(x)[0], reference(along, true, 1e9)(along), atol=0.01)


def test_the_scale_on_separable_data_is_the_converged_one():
    true = torch.arange(48) % 2 == 0
    x = 2.0 * true[:, None] + 0.01 * torch.randn(48, 1, generator=torch.Generator().manual_seed(0))
    expected = reference(x, true, linear.ALMOST_FREE)(x.double().numpy())
    np.testing.assert_allclose(fit("mass-mean", x[None], true)(x[None])[0], expected, rtol=2e-3)


def test_ttpd_follows_its_paper():
    x, true, negated = clouds(300, 12)
    own, sets, tau = x[0].double().numpy(), np.arange(300) % 2, np.where(true, 1, -1)
    centred = own - pd.DataFrame(own).groupby([sets, negated.numpy()]).transform("mean").to_numpy()
    general = np.linalg.lstsq(np.stack([tau, np.where(negated, -tau, tau)], 1), centred, rcond=None)[0][0]
    two = np.stack([own @ general, reference(own, negated, 0.1)(own)], axis=1)
    found = fit("ttpd", x, true, negated.numpy(), sets, 0.1)(x)[0]
    np.testing.assert_allclose(found, reference(two, true, 1e9)(two), atol=0.02)


@pytest.mark.parametrize("c", [1e-6, 1e6])
@pytest.mark.parametrize("width", [3, 100])
def test_constant_and_separable_features_give_finite_scores(c, width):
    true = torch.arange(20) < 10
    x = torch.stack(
        [torch.zeros(20, width), torch.full((20, width), 0.1), true[:, None].expand(20, width) * 5]
    )
    scores = linear.logistic(x, true, c)(x)
    assert scores[:2].abs().max() < 1e-4
    assert torch.equal(scores[2] > 0, true)


def test_auc_counts_ties_as_half():
    scores, labels = torch.tensor([[1.0, 0, 0, -1, 2, 0]]), [1, 1, 0, 0, 0, 1]
    found = linear.measures(scores, labels)
    assert found["auc"][0] == pytest.approx(roc_auc_score(labels, scores[0]))
    assert found["accuracy"][0] == 0.5


def statements(pattern, flip=0):
    rows = [(pattern.format(n), (n + flip) % 2) for n in range(40)]
    return wb.read_statements(pd.DataFrame(rows, columns=["statement", "label"]))


@pytest.mark.parametrize(
    ("affirmed", "denied"),
    [
        ("Item {} has a lid.", "Item {} does not have a lid."),
        ("Number {} lived here.", "Number {} did not live here."),
        ("Word {} means yes.", "Word {} doesn't mean yes."),
        ("Bird {} can fly.", "Bird {} cannot fly."),
    ],
)
def test_a_negation_is_held_out_with_its_twin_even_if_no_column_says_so(affirmed, denied):
    sets = {"a": statements(affirmed), "b": statements(denied, 1), "c": statements("Other {}.")}
    examples = topics.examples_of(sets)
    fold = topics.folds_of(examples, 0).reshape(3, 40)
    assert (fold[0] == fold[1]).all()
    assert [np.bincount(own).tolist() for own in fold] == [[8] * 5] * 3
    assert [test.sum() for _, test in topics.held_out(examples, 0)] == [80, 40]


def test_shared_statements_are_warned_of_and_never_on_both_sides():
    first = statements("Thing {}.")
    with pytest.warns(UserWarning, match="share 10 texts"):
        examples = topics.examples_of({"a": first[:25], "b": first[15:]})
    for train, test in topics.held_out(examples, 0):
        assert train.sum() == 15
        assert not set(examples.text[train]) & set(examples.text[test])
