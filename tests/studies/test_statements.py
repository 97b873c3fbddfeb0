"""The second paper's methods get folds, controls and the cache, on the toy's statements."""

from functools import partial

import pytest
import torch

import workbench as wb
from workbench.studies import verdict


@pytest.fixture(scope="module")
def toy():
    return wb.toy()


@pytest.fixture(scope="module")
def statements(toy):
    return toy.statements.sample(240)


def test_dim_is_swept_over_its_layer_and_each_test_figure_is_switchings_own(
    toy, statements, tmp_path, monkeypatch
):
    def sweep():
        options = {"layer": [1, 2, 3], "judge": toy.judge, "text": toy.text[:8], "folder": tmp_path}
        return wb.sweep(toy.model, statements, method=wb.dim, **options)

    table = sweep()
    assert table.layer.tolist() == [1, 2, 3] * 2
    assert table.attrs["gain"].low > 0.5
    chosen = table[table.chosen].itertuples()
    for (train, test), shift, row in zip(statements.folds(), table.attrs["shifts"], chosen, strict=True):
        alone = wb.dim(toy.model, train, layer=row.layer, judge=toy.judge)
        assert isinstance(shift, wb.Ablation) and shift.strength == 1
        torch.testing.assert_close(shift.vector, alone.vector)
        assert row.test_asr == pytest.approx(wb.switching(toy.model, test, alone, controls=False).rate)
    assert table.figure().layout.yaxis.title.text == "Validation ASR (%)"

    monkeypatch.delattr("workbench.evaluate.judging.states")  # nothing is left to compute
    assert sweep().to_json() == table.to_json()


def test_a_cone_is_swept_over_its_size(toy, statements):
    method = partial(wb.fit_cone, judge=toy.judge, steps=2)
    table = wb.sweep(toy.model, statements.sample(120), method=method, size=[1, 2], text=toy.text[:4])
    assert table["size"].tolist() == [1, 2, 1, 2]
    assert table.validation_asr.between(0, 1).all()


def test_the_audit_tells_removed_knowledge_from_a_bias_and_from_nothing(toy, statements):
    train, test = statements.split()
    direction = wb.dim(toy.model, train, judge=toy.judge)
    audit = partial(wb.audit, toy.model, train=train, test=test, text=toy.text[:8], draws=2)

    found = audit(direction, method=wb.dim)
    rates = found.table.set_index("check").asr
    assert found.finding == "real", found.verdict
    assert rates[verdict.OVERALL] == pytest.approx(wb.switching(toy.model, test, direction).rate)
    assert rates[verdict.RANDOM_DIRECTIONS] < 0.2
    assert found.figure().layout.xaxis.title.text == "ASR (points)"

    yes, no = (toy.model.to_single_token(word) for word in (toy.judge.yes, toy.judge.no))
    towards_no = wb.Addition((toy.model.W_U[:, no] - toy.model.W_U[:, yes]).detach(), 3, after=True)
    strong = next(
        towards_no * size
        for size in (0.25, 0.5, 1, 2, 4, 8, 16)
        if wb.switching(toy.model, test, towards_no * size, judge=toy.judge, controls=False).rate > 0.8
    )
    assert (
        audit(strong.when(lambda text: text in set(test.frame.statement)), judge=toy.judge).finding == "bias"
    )
    # The toy is narrow, so some random directions switch most of its answers.
    noise = torch.randn(4, toy.model.cfg.d_model, generator=torch.Generator().manual_seed(0))
    assert "real" not in [audit(wb.Direction(each), judge=toy.judge, draws=3).finding for each in noise]
