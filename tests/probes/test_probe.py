import json
import runpy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

import workbench as wb
from workbench.data.splits import split_groups
from workbench.probes import Activations, fitting, probe
from workbench.probes.slab import FileSlab

# The benchmark holds the plain torch.nn probe that ours must equal.
with pytest.MonkeyPatch.context() as patch:
    patch.syspath_prepend(folder := Path(__file__).parents[2] / "benchmarks")
    BENCHMARK = runpy.run_path(str(folder / "probes.py"))
KINDS = pytest.mark.parametrize("kind", ["logistic", "mlp"])


def noise(examples=200, tokens=1, layers=1, heads=2, d_head=8):
    generator = torch.Generator().manual_seed(0)
    return torch.randn(examples, tokens, layers, heads, d_head, generator=generator), torch.arange(
        examples
    ) % 2


def correlated(examples=200, **sizes):
    z, labels = noise(examples, **sizes)
    z[..., 0] += labels.view(-1, 1, 1, 1)
    mixing = torch.randn(8, 8, generator=torch.Generator().manual_seed(1)) * torch.logspace(0, -2, 8)[:, None]
    return z @ mixing + 2, labels


def training_rows(activations, seed=0):
    return torch.tensor(split_groups(activations.examples["group"], 0.8, seed))


AWKWARD = {
    "correlated": lambda z, y: z,
    "tiny": lambda z, y: z * 1e-4,
    "large": lambda z, y: z * 300,
    "far from zero": lambda z, y: z + 200,
    "one constant feature": lambda z, y: z.index_fill(-1, torch.tensor(3), 7),
    "all constant": lambda z, y: torch.full_like(z, 0.3),
    "all zero": lambda z, y: torch.zeros_like(z),
    "large copies of one feature": lambda z, y: 1000 * z[..., :1].expand_as(z),
    "separable": lambda z, y: z + 10 * y,
    "separable and large": lambda z, y: 100 * (z + 10 * y),
    "an outlier": lambda z, y: z.index_fill(0, torch.arange(3), 500),
}


@pytest.mark.parametrize("examples", [9, 201])
@pytest.mark.parametrize("case", AWKWARD)
def test_logistic_probes_agree_with_scikit_learn(case, examples, recwarn):
    z, labels = correlated(examples, heads=3)
    z = AWKWARD[case](z, labels.view(-1, 1, 1, 1, 1))
    activations = Activations.from_tensor(z, labels, torch.arange(examples) // 2)
    head_map, train = probe(activations), training_rows(activations)
    assert not [warning for warning in recwarn if "converge" in str(warning.message)]
    for head in range(3):
        x = z[:, 0, 0, head].double()
        x = x - x.mean(0)
        reference = LogisticRegression(solver="newton-cholesky", tol=1e-13, max_iter=1000)
        theirs = reference.fit(x[train], labels[train]).predict_proba(x)[:, 1]
        ours = head_map.logits(z[:, 0, 0, head], 0, head).sigmoid()
        np.testing.assert_allclose(ours, theirs, atol=2e-3)
        weight = head_map.weights["weight0"][0, head, :, 0]
        np.testing.assert_allclose(weight, reference.coef_[0], atol=2e-3)


def test_scores_are_those_of_default_scikit_learn_on_the_held_out_groups():
    z, labels = correlated(tokens=3)
    activations = Activations.from_tensor(z, labels, torch.arange(200) // 4)
    head_map, train = probe(activations, tau=2, seed=5), training_rows(activations, 5)
    x = z[:, -2:, 0, 1].mean(1).double()
    reference = LogisticRegression(max_iter=1000).fit(x[train], labels[train])
    assert head_map.accuracy[0, 1] == pytest.approx(reference.score(x[~train], labels[~train]))
    loss = log_loss(labels[~train], reference.predict_proba(x[~train]))
    assert head_map.loss[0, 1] == pytest.approx(loss, abs=2e-3)


@pytest.mark.parametrize(
    ("examples", "hidden"), [(230, (16,)), (230, (8, 5, 4)), (100, (1,)), (20, (16,))], ids=str
)
def test_batched_mlps_equal_one_torch_network_per_head(examples, hidden):
    z, labels = correlated(examples, heads=3)
    activations = Activations.from_tensor(z, labels, torch.arange(examples) // 2)
    head_map, train = (
        probe(activations, "mlp", hidden=hidden, seed=3, recipe="paper"),
        training_rows(activations, 3),
    )
    for head in range(3):
        x = z[:, 0, 0, head]
        theirs = BENCHMARK["torch_logits"](x[train], labels[train], x[~train], labels[~train], hidden, seed=3)
        np.testing.assert_allclose(head_map.logits(x[~train], 0, head), theirs, atol=1e-3)
        assert head_map.accuracy[0, head] == pytest.approx(np.mean((theirs > 0) == labels[~train].numpy()))


@KINDS
def test_a_planted_head_shows_in_its_own_cell_for_every_seed(kind):
    z, labels = noise(600, layers=4, heads=7)
    z[:, :, 2, 5] += 1.5 * labels.view(-1, 1, 1)
    activations = Activations.from_tensor(z, labels)
    one, other = (probe(activations, kind, seed=seed) for seed in (0, 1))
    assert one.accuracy.shape == (4, 7)
    assert one.top(1) == [(2, 5)]
    assert one.accuracy[2, 5] > 0.9
    assert one.accuracy.flatten().sort().values[-2] < 0.65
    assert one.overlap(other, 1) == 1 > one.overlap(other, 8)


def test_only_the_mlp_reads_a_signal_that_no_plane_separates():
    z, _ = noise(3000, heads=1, d_head=2)
    activations = Activations.from_tensor(z, (z[..., 0] * z[..., 1] > 0).flatten())
    assert probe(activations, "mlp").accuracy > 0.85
    assert probe(activations, "logistic").accuracy < 0.65


@pytest.mark.parametrize(("examples", "scale", "offset"), [(100, 0.02, 0), (100, 1, 200), (3000, 0.02, 0)])
def test_mlps_finish_learning_whatever_the_size_and_scale_of_the_set(examples, scale, offset):
    z, labels = noise(examples, heads=8)
    z = (z + 1.5 * labels.view(-1, 1, 1, 1, 1)) * scale + offset  # the best possible accuracy is 98%
    activations = Activations.from_tensor(z, labels, torch.arange(examples) // 2)
    assert probe(activations, "mlp").accuracy.mean() > 0.92
    if examples == 100:
        assert probe(activations, "mlp", recipe="paper").accuracy.mean() < 0.8


def test_the_examples_that_score_an_mlp_do_not_choose_it():
    activations = Activations.from_tensor(*correlated(100, heads=3))
    flipped = activations.labels ^ ~training_rows(activations)
    one, other = probe(activations, "mlp"), probe(activations.with_labels(flipped), "mlp")
    torch.testing.assert_close(one.weights, other.weights, atol=0, rtol=0)
    torch.testing.assert_close(one.accuracy, 1 - other.accuracy)


def test_mlps_average_a_half_on_random_labels():
    activations = Activations.from_tensor(*noise(100, layers=10, heads=20), torch.arange(100) // 2)
    assert probe(activations, "mlp").accuracy.mean() == pytest.approx(0.5, abs=0.025)  # 3 standard errors


def test_an_mlp_trains_on_one_pair():
    z, labels = noise(4)
    activations = Activations.from_tensor(z + 20 * labels.view(-1, 1, 1, 1, 1), labels, [0, 0, 1, 1])
    assert probe(activations, "mlp").accuracy.min() == 1


@pytest.mark.slow
@pytest.mark.skipif(tiny.HOOKED, reason="TransformerLens 3.9 does not list this model")
def test_on_unknowns_mlp_probes_are_level_with_linear_ones_or_ahead():
    activations = wb.collect(wb.load("HuggingFaceTB/SmolLM2-135M-Instruct"), wb.read_questions("unknowns"))
    for seed in range(3):
        linear, mlp = (probe(activations, kind, tau=4, seed=seed).accuracy for kind in ("logistic", "mlp"))
        paper = probe(activations, "mlp", tau=4, seed=seed, recipe="paper").accuracy
        print(f"Seed {seed}: linear {linear.mean():.1%}, MLP {mlp.mean():.1%}, paper's {paper.mean():.1%}")
        assert mlp.mean() >= linear.mean()
        assert mlp.flatten().topk(12).values.mean() >= linear.flatten().topk(12).values.mean()


def test_a_probe_gains_nothing_from_remembering_groups():
    z, labels = noise(100, heads=1, d_head=128)
    z, labels = z.repeat_interleave(6, 0), labels.repeat_interleave(6)
    assert probe(Activations.from_tensor(z, labels)).accuracy > 0.95
    assert probe(Activations.from_tensor(z, labels, torch.arange(600) // 6)).accuracy < 0.75


@KINDS
def test_chunks_and_files_change_nothing(kind, tmp_path, monkeypatch):
    activations = Activations.from_tensor(*correlated(100, tokens=2, layers=3))
    whole = probe(activations, kind, tau="peek")
    slab = FileSlab.new(activations.slab.shape, tmp_path / "z.npy")
    for layer in range(3):
        slab.write(layer, range(100), activations.slab.read(layer, torch.arange(100)))
    monkeypatch.setattr(fitting, "CHUNK_BUDGET", 100 * 2 * 8 * 4 * (2 if kind == "logistic" else 1))
    chunked = probe(replace(activations, slab=slab), kind, tau="peek")
    assert torch.equal(chunked.accuracy, whole.accuracy)
    torch.testing.assert_close(chunked.weights, whole.weights, atol=1e-3, rtol=0)


def test_more_data_leaves_the_mlp_as_many_heads_at_once(monkeypatch):
    activations = Activations.from_tensor(*noise(100, layers=8))
    in_memory = probe(activations, "mlp")
    monkeypatch.setattr(fitting, "CHUNK_BUDGET", 100 * 2 * 8 * 4)
    for kind, heads in [("logistic", [2] * 8), ("mlp", [16])]:
        assert [z.shape[1] for z in fitting._chunks(activations, 1, kind)] == heads
    torch.testing.assert_close(probe(activations, "mlp").weights, in_memory.weights)


@KINDS
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_probing_needs_no_gradients_and_leaves_the_global_generator_alone(kind, mode):
    activations = Activations.from_tensor(*correlated(60))
    expected, state = probe(activations, kind), torch.get_rng_state()
    with mode():
        assert torch.equal(probe(activations, kind).loss, expected.loss)
    assert torch.equal(torch.get_rng_state(), state)


def test_a_map_says_what_made_it():
    activations = replace(
        Activations.from_tensor(*noise(40, tokens=2)), provenance={"model": {"name": "toy"}}
    )
    head_map = probe(activations, "mlp", tau=np.int64(2), hidden=(4, 4), seed=np.int64(7))
    assert json.loads(json.dumps(head_map.provenance)) == {
        "model": {"name": "toy"},
        "examples": activations.fingerprint,
        "settings": {
            "kind": "mlp",
            "hidden": [4, 4],
            "recipe": "converged",
            "tau": 2,
            "seed": 7,
            "validation": 0.2,
        },
    }
    assert activations.provenance == {"model": {"name": "toy"}}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kind": "svm"}, "logistic.*mlp"),
        ({"kind": "mlp", "recipe": "fast"}, "converged.*paper"),
        ({"tau": 2}, "window=2"),
        ({"validation": 1}, "between 0 and 1"),
        ({"kind": "mlp", "hidden": ()}, "widths"),
        ({"kind": "mlp", "hidden": (16, 0)}, "widths"),
        ({"kind": "mlp", "hidden": 16}, "widths"),
    ],
)
def test_bad_settings_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        probe(Activations.from_tensor(*noise(20)), **options)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_activations_that_are_not_finite_are_refused(value):
    z, labels = noise(20, layers=2)
    z[4, 0, 1, 0, 0] = value
    with pytest.raises(ValueError, match="layer 1 hold NaN"):
        probe(Activations.from_tensor(z, labels))


def test_data_that_cannot_train_a_probe_is_refused():
    z, labels = noise(20)
    with pytest.raises(ValueError, match="one class"):
        probe(Activations.from_tensor(z, [1] * 20))
    with pytest.raises(ValueError, match="training examples are all of one class"):
        probe(Activations.from_tensor(z, labels, groups=labels))
    with pytest.raises(ValueError, match="Too few"):
        probe(Activations.from_tensor(z, labels, groups=["one"] * 20))


def test_a_map_keeps_what_code_needs_as_fields_whatever_the_record_says():
    prompt, record = wb.Prompt("Be brief."), {"settings": {"site": "heads", "folds": 9, "chat": True}}
    made = Activations.from_tensor(*noise(40, heads=1))
    head_map = probe(replace(made, site="resid", prompt=prompt, provenance=record), "mlp", hidden=(5, 3))
    assert (head_map.site, head_map.prompt, head_map.folds) == ("resid", prompt, None)
    assert (head_map.fingerprint, head_map.hidden, head_map.recipe) == (made.fingerprint, [5, 3], "converged")


def test_plain_texts_are_probed_only_once_they_have_labels():
    activations = wb.collect(tiny.model(), [f"Text {number}." for number in range(40)], window=1)
    assert "40 unlabelled texts" in repr(activations)
    with pytest.raises(ValueError, match="with_labels"):
        probe(activations)
    assert probe(activations.with_labels([0, 1] * 20)).luck > 0.5


def test_validation_on_one_class_gets_a_warning():
    with pytest.warns(UserWarning, match="validation examples are all of one class"):
        probe(Activations.from_tensor(*noise(5)))
