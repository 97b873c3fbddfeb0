"""A map knows what luck would give, at every site."""

import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import PredefinedSplit, cross_val_predict

import workbench as wb
from workbench.data.splits import fold_groups, split_groups
from workbench.probes import Activations, luck, orthogonal_probes, probe, topics
from workbench.probes.linear import choose


def noise(examples, layers=4, heads=10, width=4, seed=0):
    return torch.randn(examples, 1, layers, heads, width, generator=torch.Generator().manual_seed(seed))


def unrelated(design, seed):
    """Activations that say nothing of the labels within a group, or nothing at all."""
    rng, z, groups = np.random.default_rng(seed), noise(120, seed=seed), np.arange(120) // 4
    if design == "rows":
        return Activations.from_tensor(z, rng.permutation(120) % 2)
    if design == "copies":  # a shuffle of rows would take the four for independent evidence
        return Activations.from_tensor(z[groups], (rng.permutation(30) % 2)[groups], groups)
    if design == "copied pairs":  # a question's two answers, each three times
        labels = rng.permuted(np.tile([0, 1], (20, 1)), axis=1).repeat(3)
        return Activations.from_tensor(z[np.arange(120) // 3], labels, np.arange(120) // 6)
    if design == "one in four":
        return Activations.from_tensor(
            z, rng.permuted(np.tile([1, 0, 0, 0], (30, 1)), axis=1).ravel(), groups
        )
    labels = rng.permuted(np.tile([1, 1, 0, 0], (30, 1)), axis=1).ravel()
    return Activations.from_tensor(z + 2 * z[groups], labels, groups)


@pytest.mark.parametrize(
    ("design", "options"),
    [(design, {}) for design in ("rows", "copies", "questions", "copied pairs", "one in four")]
    + [("rows", {"kind": "mlp", "recipe": recipe}) for recipe in ("converged", "paper")]
    + [("rows", {"folds": 3})],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:The classes are imbalanced")
def test_few_maps_of_noise_have_a_head_above_luck(design, options):
    maps = [probe(unrelated(design, seed), **options) for seed in range(60)]
    assert sum(bool(each.above_luck.any()) for each in maps) <= 6  # 5% gives more in one run of 30
    # The level is no higher than it needs to be: the best head of noise often comes near it.
    assert np.median([each.luck - each.accuracy.max().item() for each in maps]) < 0.2


def test_the_level_of_one_unit_is_the_hypergeometric_quantile():
    from scipy.stats import hypergeom

    labels, guesses = torch.arange(200.0) % 2, torch.arange(200) < 100
    shuffled = luck.shuffled_labels(labels, np.arange(200), np.random.default_rng(0))
    level = luck.luck_level(luck.right_by_luck(guesses[None, None], shuffled) / 200, cross_validated=False)
    assert level == pytest.approx(hypergeom(200, 100, 100).ppf(0.95) / 100, abs=0.011)


def test_shuffles_keep_the_groups_structure():
    labels, groups = torch.tensor([1.0, 1, 0, 1, 0, 0, 0, 0]), np.array([7, 3, 7, 3, 7, 5, 5, 9])
    shuffled = luck.shuffled_labels(labels, groups, np.random.default_rng(0))
    assert np.allclose(shuffled[:, [0, 2, 4]].unique(dim=0), [[-1 / 3, 2 / 3, 2 / 3], [1, 0, 0]])
    assert (shuffled[:, [1, 5, 7]].sum(1) == 1).all()
    assert torch.equal(shuffled[:, [1, 5]], shuffled[:, [3, 6]])
    assert len(shuffled.unique(dim=0)) == 6


def searched(seed, groups, copies, signal=0.0):
    """`fit_detector`'s search of 12 layers that share half their variance. Returns accuracy and luck."""
    rng, group = np.random.default_rng(seed), np.arange(groups).repeat(copies)
    labels = (rng.permutation(groups) % 2)[group]
    x = (rng.normal(size=(12, groups, 16)) + rng.normal(size=(groups, 16)))[:, group]
    x[7] += signal * labels[:, None]
    examples = pd.DataFrame({"set": "a", "topic": "a", "group": group, "label": labels, "negated": False})
    *_, validation, level = choose(
        "logistic", torch.tensor(x).float(), examples, topics.held_out(examples, 0)
    )
    return validation.accuracy.mean(), level


@pytest.mark.parametrize("copies", [1, 6])
def test_few_detectors_of_30_random_labels_are_above_luck(copies):
    accuracy, level = np.array([searched(seed, 30, copies) for seed in range(40)]).T
    assert accuracy.max() > 0.7 and (accuracy > level + luck.ROUNDING).sum() <= 4
    assert np.subtract(*searched(0, 30, copies, signal=2)) > 0


def test_guessing_each_topics_commoner_label_is_not_above_luck():
    topic, labels = np.arange(200) // 100, np.arange(200) % 5 > 0
    examples = pd.DataFrame({"set": topic, "topic": topic, "group": range(200), "label": labels == topic})
    assert luck.level_of_search(torch.tensor(topic == 1)[None], examples, 0) == pytest.approx(0.8)


@pytest.fixture(scope="module")
def toy():
    return wb.toy()


def test_the_toys_planted_heads_are_above_luck_and_the_non_linear_one_needs_the_mlp(toy):
    activations = wb.collect(toy.model, toy.questions[:600], window=1)
    for kind, names in [("logistic", ["causal", "decodable"]), ("mlp", toy.planted)]:
        heads = probe(activations, kind)
        assert heads.above_luck.dtype == torch.bool
        planted, above = {toy.planted[name] for name in names}, heads.above_luck.nonzero().tolist()
        assert set(heads.top(len(names))) == planted <= set(map(tuple, above))
        # An MLP also learns a few facts by heart from the words that the other heads carry.
        assert kind == "mlp" or "2 of 40 heads above luck, an accuracy of" in repr(heads)
        assert kind == "mlp" or "2 heads tie for the best, 100.0%" in repr(heads)
        assert heads.stability(len(names)) == 1 > heads.stability(10)
        with warnings.catch_warnings(action="error"):
            heads.warn_if_luck()


def test_a_map_of_noise_says_that_it_is_one():
    heads = probe(Activations.from_tensor(noise(400, layers=30, heads=9), torch.arange(400) % 2))
    assert "0 of 270 heads above luck" in heads.describe()
    assert heads.stability() < 0.15 and f"{heads.stability():.0%} of the top 12" in heads.describe()
    assert heads.stability(270) == 1
    with pytest.warns(UserWarning, match="No head of this map is above luck"):
        heads.warn_if_luck()


def test_cross_validation_equals_scikit_learns_and_finds_a_weaker_head():
    z, labels, groups = noise(402), torch.arange(402) % 2, np.arange(402) // 2
    z[:, 0, 2, 5, 0] += 0.8 * labels
    activations = Activations.from_tensor(z, labels, groups)
    single, folded = probe(activations), probe(activations, folds=5)
    split, reference = PredefinedSplit(fold_groups(groups, 5, 0)), LogisticRegression(tol=1e-8)
    theirs = cross_val_predict(reference, z[:, 0, 2, 5].double().numpy(), labels.numpy(), cv=split)
    assert folded.accuracy[2, 5] == pytest.approx((theirs == labels.numpy()).mean())
    assert folded.above_luck.nonzero().tolist() == [[2, 5]]
    assert folded.luck < single.luck and "5 folds" in repr(folded)


@pytest.mark.parametrize("kind", ["logistic", "mlp"])
def test_a_rare_label_does_not_read_as_skill(kind):
    activations = Activations.from_tensor(noise(500), (torch.arange(500) < 60).long())
    with pytest.warns(UserWarning, match="88% of the labels are 0"):
        heads = probe(activations, kind)
    held_out = activations.labels[~split_groups(activations.examples["group"], 0.8, 0)]
    assert heads.majority == pytest.approx(1 - held_out.float().mean())
    assert not heads.above_luck.any()
    assert f"majority rate {heads.majority:.1%}" in repr(heads)
    assert f"{heads.majority:.1%}" in heads.figure().layout.annotations[0].text


def test_a_saved_map_keeps_its_luck_and_an_old_one_says_that_it_has_none(tmp_path):
    heads = probe(unrelated("rows", 0))
    wb.save(heads, tmp_path / "map.safetensors")
    assert wb.restore(tmp_path / "map.safetensors").describe() == heads.describe()

    old = wb.restore(Path(__file__).parents[1] / "fixtures" / "v1" / "HeadMap.safetensors")
    assert (old.luck, old.above_luck, old.stability(), old.site) == (None, None, None, "heads")
    assert "no luck level" in repr(old) and "above_luck" not in old.to_frame()
    np.testing.assert_array_equal(old.figure().data[0].z, old.accuracy)
    with warnings.catch_warnings(action="error"):
        old.warn_if_luck()


@pytest.mark.parametrize(("site", "above"), [("resid", [1, 2, 3]), ("attn", [1, 2]), ("mlp", [0, 2])])
def test_the_other_sites_have_one_probe_a_layer(toy, site, above):
    layers = probe(wb.collect(toy.model, toy.statements[:400], site=site, window=1))
    assert (layers.site, layers.accuracy.shape) == (site, (4, 1))
    assert layers.above_luck[:, 0].nonzero().flatten().tolist() == above
    assert f"{len(above)} of 4 layers above luck" in repr(layers) and "head " not in layers.describe()
    curve, level, _ = layers.figure().data
    assert list(curve.y) == layers.accuracy.flatten().tolist() and level.y[0] == layers.luck


@pytest.mark.parametrize(("examples", "width"), [(100, 4096), (500, 300)])
def test_wide_probes_agree_with_scikit_learn(examples, width):
    z, labels = noise(examples, layers=1, heads=1, width=width), torch.arange(examples) % 2
    z[..., :20] += 0.5 * labels.view(-1, 1, 1, 1, 1)
    z[..., 0] = 300 + 30 * z[..., 0]  # residual streams have a few huge coordinates
    activations = Activations.from_tensor(z, labels)
    x, train = z.flatten(1).double(), split_groups(activations.examples["group"], 0.8, 0)
    x = (x - x.mean(0)).numpy()
    reference = LogisticRegression(solver="newton-cg", tol=1e-10, max_iter=1000).fit(x[train], labels[train])
    ours = probe(activations).logits(z.flatten(1), 0).sigmoid()
    np.testing.assert_allclose(ours, reference.predict_proba(x)[:, 1], atol=3e-3)


def test_orthogonal_probes_know_luck_and_work_in_inference_mode():
    expected = orthogonal_probes(unrelated("rows", 0))
    with torch.inference_mode():
        found = orthogonal_probes(unrelated("rows", 0))
    assert torch.equal(found.axis, expected.axis) and found.head_map.luck == expected.head_map.luck > 0.5


@pytest.mark.parametrize(
    "options",
    [{"folds": value} for value in (1, 2.0, 10**80)]
    + [{"seed": value} for value in (-1, 0.5, 2**64)]
    + [{"validation": value} for value in (float("nan"), 1e-40, 1e80, "0.2")]
    + [{"kind": "mlp", "hidden": (10**80,)}],
    ids=str,
)
def test_bad_numbers_are_refused(options):
    with pytest.raises(ValueError, match=next(reversed(options))):
        probe(unrelated("rows", 0), **options)
