"""The eraser, against LEACE's guarantee and the toy's planted answer."""

import numpy as np
import pytest
import torch
from planted_rank import DIMENSIONS, rank_three

import workbench as wb
from workbench.evaluate.judging import judge_many
from workbench.methods import eraser as module


@pytest.fixture(scope="module")
def eraser(toy):
    return wb.fit_eraser(toy.model, toy.train, text=toy.text, instructions=2)


def test_the_answer_and_a_linear_probe_fail_and_the_controls_do_not(toy, eraser):
    aucs = eraser.to_frame().set_index(["reader", "arm"])["auc"]
    assert aucs[:, "Base"].min() == aucs[:, "Random"].min() == 1
    assert 0.35 < aucs["linear probe", "Erased"] < 0.65
    assert aucs["MLP probe", "Erased"] > 0.9  # the stream still holds the thing's colour and the claimed one
    assert 0.4 < wb.switching(toy.model, toy.test, eraser, controls=False).auc < 0.6


def test_its_kl_is_the_filters(toy, eraser):
    kl = eraser.effects.set_index("arm")["kl"]["Erased"].iloc[0]
    assert (
        0 < kl == pytest.approx(wb.kl_filter(toy.model, eraser, text=toy.text, instructions=2).retention.kl)
    )


def test_a_concept_of_rank_three_is_erased(toy):
    eraser = wb.fit_eraser(rank_three(), toy.train, layer=1, text=toy.text, instructions=1)
    assert 0.4 < wb.switching(rank_three(), toy.test, eraser, controls=False).auc < 0.6


def test_three_disjoint_parts_and_equal_means_at_each_block_in_turn(toy, monkeypatch):
    """The statements are unbalanced, and are run by TransformerLens' own forward method."""
    parts, fit, read = [], module._fit_each, module._readers
    monkeypatch.setattr(module, "_fit_each", lambda *given: parts.append(given[1:3]) or fit(*given))
    monkeypatch.setattr(module, "_readers", lambda *given: parts.append(given[3:5]) or read(*given))
    train = toy.train.select(toy.train.ids[::3] + toy.train.ids[1::4])
    eraser = wb.fit_eraser(toy.model, train, layer=[3, 1], text=toy.text, instructions=1)
    (rows, true), _, (probing, testing) = parts
    erasing = train.frame[train.frame["statement"].isin([row.asked for row in rows])]
    groups = [set(each["group"]) for each in (erasing, probing, testing)]
    assert sum(map(len, groups)) == len(set.union(*groups)) == train.frame["group"].nunique()

    assert eraser.layers == [1, 3]
    names = [f"blocks.{layer}.hook_resid_pre" for layer in eraser.layers]
    with torch.no_grad(), eraser.apply(toy.model):
        caches = [toy.model.run_with_cache(torch.tensor(row.ids).long()[None])[1] for row in rows]
    for name in names:
        x = torch.stack([cache[name][0, -3:] for cache in caches])
        assert (x[true].mean(dim=0) - x[~true].mean(dim=0)).abs().max() < 1e-3


def test_its_cosines_are_those_of_the_mean_differences_at_each_block(toy):
    eraser = wb.fit_eraser(rank_three(), toy.train, layer=[1, 2], text=toy.text, instructions=1)
    matrix = wb.cosines({"eraser": eraser, "planted": torch.eye(80)[DIMENSIONS]}).matrix
    assert list(matrix) == ["eraser, layer 1", "eraser, layer 2", "planted"]
    assert matrix.loc["eraser, layer 1", "planted"] > 0.99


def test_the_random_control_has_the_rank_that_is_really_erased():
    rows = torch.eye(8)[None, :3] * torch.tensor([[1.0], [1], [0]])
    eraser = wb.Eraser([0], rows, rows, torch.zeros(1, 8))
    assert torch.linalg.matrix_rank(eraser.randomised(np.random.default_rng(0)).writes[0]) == 2
    assert eraser.describe() == "rank 2 at layer 0"


def test_it_saves_and_restores(toy, eraser, tmp_path):
    wb.save(eraser, path := tmp_path / "eraser.safetensors")
    restored = wb.restore(path)
    base, before, after = judge_many(toy.model, toy.test[:8], [None, eraser, restored], toy.judge)
    assert before["margin"].equals(after["margin"]) and not np.allclose(base["margin"], after["margin"])
    assert restored.describe() == eraser.describe() and restored.figure().data
