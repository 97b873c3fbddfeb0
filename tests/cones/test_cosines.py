"""Cosines against SciPy and hand calculations, a transfer's directions, and the picture of a cone."""

import numpy as np
import pytest
import tiny
import torch
from scipy.linalg import subspace_angles
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

import workbench as wb
from workbench.studies.cone_picture import places, stream_at

NOISE = torch.randn(8, 32, generator=torch.Generator().manual_seed(5))
FACTS = wb.read_statements("facts")
SETS = {"first": FACTS[:24], "second": FACTS[120:144]}


def cosine(a, b):
    return float(a.flatten() @ b.flatten() / a.norm() / b.norm())


@torch.no_grad()
def plain_stream(data):
    """[layer, statement, d_model] at the last token, from plain Hugging Face."""
    plain, tokenizer = tiny.reference("llama")
    runs = [
        plain(**tokenizer(text, return_tensors="pt"), output_hidden_states=True)
        for text in data.frame.statement
    ]
    return torch.stack([torch.stack(run.hidden_states)[:, 0, -1] for run in runs], dim=1)


def plain_difference(data):
    x, true = plain_stream(data), torch.tensor(data.frame.label.to_numpy() == 1)
    return x[:, true].mean(dim=1) - x[:, ~true].mean(dim=1)


def test_directions_keep_their_sign_and_spans_have_scipys_angles(tmp_path):
    things = {"a": wb.Direction(NOISE[0]), "b": 1e-20 * (NOISE[1] - NOISE[0]).numpy()}
    things |= {
        "cone": wb.Cone(NOISE[2:5]),
        "rows": NOISE[4:],
        "sum": wb.Ablation(NOISE[0]) + wb.Ablation(NOISE[6]),
    }
    wb.save(wb.cosines(things), tmp_path / "cosines")
    found = wb.restore(tmp_path / "cosines")
    assert found.matrix.loc["a", "b"] == pytest.approx(cosine(NOISE[0], NOISE[1] - NOISE[0]))  # below 0
    for name, rows in {"a": NOISE[:1], "cone": NOISE[2:5], "sum": NOISE[[0, 6]]}.items():
        expected = np.sort(subspace_angles(rows.double().T, NOISE[4:].double().T))
        np.testing.assert_allclose(found.angles(name, "rows"), np.degrees(expected), atol=1e-3)
        assert found.matrix.loc["rows", name] == pytest.approx(np.sqrt(np.mean(np.cos(expected) ** 2)))
    row = found.to_frame().set_index(["first", "second"]).loc["cone", "rows"]
    assert row.smallest_angle < 1e-3 < 45 < row.largest_angle  # they share one row
    assert "'a' and 'sum'" in found.describe()


@pytest.mark.parametrize("ranks", [(1, 1), (1, 4), (5, 3)])
def test_the_chance_level_is_what_random_spans_give(ranks):
    draws = torch.randn(300, sum(ranks), 32, generator=torch.Generator().manual_seed(0))
    found = [wb.cosines(dict(zip("ab", each.split(ranks), strict=True))) for each in draws]
    squares = [each.matrix.loc["a", "b"] ** 2 for each in found]
    assert found[0].chance.loc["a", "b"] == pytest.approx(np.sqrt(np.mean(squares)), rel=0.1)


def test_sets_give_their_difference_in_means_at_each_layer():
    found = wb.cosines(SETS | {"own": NOISE[0]}, tiny.model(), layers=[1, -1]).matrix
    expected = [*plain_difference(SETS["first"])[1:3], *plain_difference(SETS["second"])[1:3], NOISE[0]]
    assert list(found) == [f"{name}, layer {layer}" for name in SETS for layer in (1, 2)] + ["own"]
    np.testing.assert_allclose(found, [[cosine(a, b) for b in expected] for a in expected], atol=1e-3)
    # Every statement ends in a full stop, so before any attention there is no difference.
    assert list(wb.cosines({"set": FACTS[:24]}, tiny.model()).matrix) == ["set, layer 1", "set, layer 2"]


def test_shifts_are_compared_at_the_heads_or_by_what_they_write():
    model = tiny.model()
    one, other = tiny.random_shift(model), tiny.random_shift(model, seed=1)
    found = wb.cosines({"one": one, "other": other.vector}).matrix.loc["one", "other"]
    assert found == pytest.approx(cosine(one.vector, other.vector), abs=1e-6)
    outputs = tiny.output_projections(tiny.reference("llama")[0])
    written = sum(each.weight.detach() @ own.flatten() for each, own in zip(outputs, one.vector, strict=True))
    added = wb.Addition(NOISE[0], 1) + wb.Addition(NOISE[1], 2)
    found = wb.cosines({"heads": one, "added": added}, model).matrix
    assert found.loc["heads", "added, layer 2"] == pytest.approx(cosine(written, NOISE[1]), abs=1e-5)


def test_a_transfer_exposes_each_sets_probe(tmp_path):
    model, second = tiny.model(), SETS["second"]
    wb.save(wb.transfer(model, SETS, "mass-mean"), tmp_path / "transfer")
    means = wb.restore(tmp_path / "transfer").directions(-1)["second"]
    torch.testing.assert_close(means.vector, plain_difference(second)[2], atol=1e-3, rtol=0)
    assert means.layer == 2

    scaler = StandardScaler().fit(x := plain_stream(second)[1].numpy())
    probe = LogisticRegression(C=0.1, class_weight="balanced").fit(scaler.transform(x), second.frame.label)
    found = wb.cosines(wb.transfer(model, SETS).directions(1) | {"sklearn": probe.coef_ / scaler.scale_})
    assert found.matrix.loc["second", "sklearn"] > 0.999 > found.matrix.loc["first", "sklearn"]

    heads = wb.transfer(model, SETS, "mass-mean", site="heads")
    assert heads.directions()["first"].heads == [(heads.layer, heads.head)]


@pytest.mark.parametrize(
    ("things", "options", "reason"),
    [
        ([NOISE[0], NOISE[1]], {}, "by name"),
        ({"a": NOISE[0]}, {}, "two or more"),
        ({1: NOISE[0], "1": NOISE[1], "b": NOISE[2]}, {}, "name of its own"),
        ({"a": NOISE[0], "b": 0 * NOISE}, {}, "'b' is zero"),
        ({"a": NOISE[0], "b": NOISE[1, :5]}, {}, "one model"),
        ({"a": NOISE[0], "b": torch.ones(3, 8, 4)}, {}, "give model="),
        ({"a": NOISE[0], "b": wb.HeadAblation([(0, 0)])}, {}, "no vector"),
        ({"a": NOISE[0], "b": "text"}, {}, "no vector"),
        ({"a": NOISE[0], "b": NOISE[1]}, {"layers": [1]}, "layers="),
        (SETS, {}, "give model="),
    ],
)
def test_what_cannot_be_compared_is_refused(things, options, reason):
    with pytest.raises(ValueError, match=reason):
        wb.cosines(things, **options)


def test_the_picture_places_each_ray_with_its_own_asr(toy):
    # The planted direction switches every answer, and the two others none.
    cone = wb.Cone([toy.direction, *torch.eye(len(toy.direction.vector))[-2:]], judge=toy.direction.judge)
    result = wb.switching(toy.model, toy.test, cone, samples=3, controls=False, seed=2)
    x = stream_at(toy.model, result.baseline, toy.direction)
    points, rays = places(x, result, cone, toy.direction, 3, 2)
    rays = rays.set_index("ray")
    for name, ray in rays.drop("DIM").iterrows():
        ablation = wb.Ablation(torch.tensor(ray[["x", "y", "z"]].tolist()).float() @ cone.basis)
        assert ray.asr == wb.switching(toy.model, toy.test, ablation, controls=False).rate, name
    assert (rays.asr["b1"], rays.asr["b3"]) == (1, 0)
    means = points.groupby("label")["x"].mean()
    assert means[0] == pytest.approx(0, abs=1e-4) and means[1] == pytest.approx(rays.x["DIM"], rel=0.05)
    figure = wb.cone_picture(toy.model, toy.test, cone, toy.direction, samples=3, seed=2)
    tips = [trace for trace in figure.data if trace.marker.coloraxis]
    assert len(tips) == 2 and list(tips[1].marker.color) == rays.asr[:-1].tolist()
    np.testing.assert_allclose(tips[1].y / tips[1].x[0], rays.z[:-1], atol=1e-5)


def test_a_cone_of_one_vector_is_drawn_against_the_rest_of_dim(toy):
    unit, judge = toy.direction.unit, toy.direction.judge
    tilted = wb.Cone([unit + torch.eye(len(unit))[-1]], judge=judge)
    [dim] = wb.cone_picture(toy.model, toy.test, tilted, toy.direction).select_traces({"name": "DIM"})
    assert np.hypot(dim.x[1], dim.y[1]) == pytest.approx(toy.direction.length) and dim.y[1] > 0.5 * dim.x[1]


def test_contrast_pairs_give_the_cone_of_the_statements_that_they_spell(toy):
    frame = toy.train.frame
    words = frame.statement.str.rsplit(n=1)
    pairs = wb.read_questions(frame[["label", "group"]].assign(question=words.str[0], answer=words.str[1]))
    found, expected = (
        wb.fit_cone(toy.model, each, size=1, steps=3, text=toy.text) for each in (pairs, toy.train)
    )
    torch.testing.assert_close(found.basis, expected.basis, atol=1e-4, rtol=0)
