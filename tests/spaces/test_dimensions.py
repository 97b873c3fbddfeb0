"""`dimensions` on planted concepts, and what all three fits refuse."""

import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from planted_rank import DIMENSIONS, rank_three

import workbench as wb


def shuffled(statements):
    labels = np.random.default_rng(0).permutation(statements.frame["label"])
    return replace(statements, frame=statements.frame.assign(label=labels))


@pytest.fixture(scope="module")
def found(toy):
    other = toy.statements.sample(32, seed=1)
    return wb.dimensions(toy.model, toy.train, toy.test, rank=2, topic=other, text=toy.text)


def test_a_planted_rank_of_one(found):
    assert (found.layer, found.decodable, found.causal) == (1, 1, 1)
    assert found.rows("decodable", "Random")["value"].min() == 1
    assert found.rows("causal", "Random")["value"].max() == 0
    assert found.rows("causal", "Other topic")["value"].min() == 1
    assert found.cone and found.rows("cone", "Random")["value"][1] < 0.3
    assert f"(random directions {found.rows('cone', 'Random')['value'][1]:.0%})" in found.verdict
    assert "carried by 1 dimension." in found.verdict and "amplifies" not in found.verdict


def test_on_shuffled_labels_it_says_none(found):
    assert found.verdict.endswith("On shuffled labels none is found.")
    assert found.table.query("arm == 'Shuffled labels'")["value"].between(0.3, 0.7).all()
    leaking = found.table.replace({"arm": {"Random": "Shuffled labels", "Shuffled labels": "Random"}})
    assert "trust none of this" in replace(found, table=leaking).verdict


def test_a_planted_rank_of_three(toy):
    found = wb.dimensions(rank_three(), toy.train, toy.test, steps=10, cones=False)
    assert (found.decodable, found.causal, found.cone) == (3, 3, None)
    np.testing.assert_allclose(found.rows("causal", "Learned")["share"], [1 / 3, 2 / 3, 1, 1], atol=0.03)
    assert found.subspaces[2].basis[:, DIMENSIONS].norm(dim=0).min() > 0.99
    few = wb.dimensions(rank_three(), toy.train, toy.test, rank=2, steps=2, cones=False)
    assert few.causal is None and "Nothing was found to carry the answer in 2 dimensions" in few.verdict
    assert re.search(r"moves the answer 6\d% as far", few.verdict)


def test_before_the_concept_is_computed_there_is_none(toy):
    found = wb.dimensions(toy.model, toy.train, toy.test, rank=1, layer=0, steps=1, text=toy.text)
    assert (found.decodable, found.causal, found.cone) == (0, None, None)
    assert "may be chance" in found.verdict and "cannot be counted" in found.verdict


def test_a_wide_interval_is_not_worded_as_a_failure(found):
    table = found.table.assign(low=found.table["low"].clip(upper=0.45).where(found.table["rank"] > 0, 0.9))
    verdict = replace(found, table=table.assign(value=table["value"].clip(0.8))).verdict
    assert "without 1 dimension with 0.80, which may be chance" in verdict and "cannot be counted" in verdict
    assert "fails" not in verdict and "carr" not in verdict


def test_a_cone_that_switches_only_guesses_does_not_count(found):
    assert replace(found, table=found.table.assign(case="chance")).cone is None


def test_contrast_pairs_are_counted_too(toy):
    found = wb.dimensions(toy.model, *toy.questions.sample(48).split(), rank=1, steps=2, cones=False)
    assert (found.decodable, found.causal) == (1, 1)


def test_the_test_statements_change_no_choice(toy):
    one, other = (
        wb.dimensions(toy.model, toy.train, test, rank=2, steps=2, cones=False).subspaces[-1]
        for test in (toy.test[:16], shuffled(toy.test))
    )
    assert torch.equal(one.basis, other.basis) and one.layer == other.layer


def test_it_is_drawn_saved_and_restored(found, tmp_path):
    assert {trace.name for trace in found.figure().data} == set(found.table["arm"])
    wb.save(found, path := tmp_path / "found.safetensors")
    restored = wb.restore(path)
    assert restored.verdict == found.verdict
    assert torch.equal(restored.subspaces[1].basis, found.subspaces[1].basis)


FITS = {
    "dimensions": lambda toy, train, **own: wb.dimensions(toy.model, train, toy.test, **own),
    "fit_subspace": lambda toy, train, **own: wb.fit_subspace(toy.model, train, **own),
    "fit_eraser": lambda toy, train: wb.fit_eraser(toy.model, train),
}


@pytest.mark.parametrize("name", FITS)
def test_what_cannot_be_answered_is_refused_before_training(toy, name, monkeypatch):
    monkeypatch.setattr(torch.optim, "Adam", None)
    monkeypatch.setattr("workbench.methods.eraser.leace", None)
    true = toy.train.select(toy.train.frame["id"][toy.train.frame["label"] == 1])
    for message, train in {
        "one class": true,
        "at chance": shuffled(toy.train),
        "Too few": toy.train[:8],
    }.items():
        with pytest.raises(ValueError, match=message):
            FITS[name](toy, train)
    if name != "fit_eraser":
        for rank, train in {81: toy.statements.sample(200, seed=1), 24: toy.train.sample(32)}.items():
            with pytest.raises(ValueError, match=r"beyond the model's width .* or the data"):
                FITS[name](toy, train, rank=rank)


def test_training_statements_are_never_tested_on(toy):
    spaced = wb.read_statements(toy.train.frame[:16].assign(statement=lambda rows: rows["statement"] + " "))
    with pytest.raises(ValueError, match="of test is also in train"):
        wb.dimensions(toy.model, toy.train, spaced)
    with pytest.raises(ValueError, match="of topic is also in train"):
        wb.dimensions(toy.model, toy.train, toy.test, topic=toy.train[:16])
