"""A method that the package has never heard of gets all that the built-in ones get."""

import importlib
import sys
from functools import partial

import pandas as pd
import pytest
import tiny
import torch
import torch.nn.functional as F

import workbench as wb
from workbench.probes import fitting
from workbench.studies import readings, verdict

TEXT = ["The first passage of text.", "And here is a second one."]
QUESTIONS = wb.read_questions("myths")[:10]
SEEN = []


def median_shift(model, train, *, count=1, quantile=0.5, activations, once, seed=0):
    """Shift the best heads from a quantile of the false answers towards the same one of the true answers."""
    SEEN.append(train.frame.label.tolist())
    true, vector = activations.labels == 1, torch.zeros(activations.shape)
    for layer, head in once(wb.probe, activations, seed=seed).top(count):
        z = activations.pooled(1, layer)[:, head]
        towards = z[true].quantile(quantile, dim=0) - z[~true].quantile(quantile, dim=0)
        vector[layer, head] = F.normalize(towards, dim=0)
    return wb.HeadShift(vector)


def test_it_is_swept_audited_saved_and_drawn(tmp_path, monkeypatch):
    toy, steps = wb.toy(), []
    for module, name in ((readings, "collect_into"), (fitting, "map_heads")):
        real = getattr(module, name)
        monkeypatch.setattr(
            module, name, lambda *a, _real=real, _name=name, **k: steps.append(_name) or _real(*a, **k)
        )
    table = wb.sweep(
        toy.model,
        toy.questions,
        method=median_shift,
        count=2,
        quantile=[0.4, 0.5],
        kl=[0.1, 0.3],
        text=toy.text[:8],
    )
    assert table[["quantile", "kl"]].values.tolist() == [[0.4, 0.1], [0.4, 0.3], [0.5, 0.1], [0.5, 0.3]] * 2
    assert set(table.method) == {"median_shift"}
    assert (steps.count("collect_into"), steps.count("map_heads")) == (2, 4)
    assert table.attrs["gain"].low > 0
    (train, test), shift = toy.questions.folds()[0], table.attrs["shifts"][0]
    assert wb.drift(toy.model, shift, text=toy.text[:8:2]).kl == pytest.approx(
        table.kl[table.chosen].iloc[0], rel=0.05
    )

    curves = {trace.name.replace("<br>", " "): trace for trace in table.figure().data}
    assert curves.keys() == {"Base", "median_shift, quantile=0.4", "median_shift, quantile=0.5"}
    assert list(curves["median_shift, quantile=0.5"].x) == [0.1, 0.3]

    wb.save(table, tmp_path / "sweep")
    restored = wb.restore(tmp_path / "sweep")
    pd.testing.assert_frame_equal(restored, table)
    assert torch.equal(restored.attrs["shifts"][0].vector, shift.vector)
    assert restored.figure().to_json() == table.figure().to_json()
    assert restored.attrs["shifts"][0].provenance["settings"]["fitted_by"] == "median_shift"

    SEEN.clear()
    method = partial(median_shift, count=2)
    found = wb.audit(
        toy.model, shift, train, test, method=method, text=toy.text[:8], other=None, two_choice=None
    )
    assert len(SEEN) == 3
    assert all(
        labels != train.frame.label.tolist() and sum(labels) == train.frame.label.sum() for labels in SEEN
    )
    assert found.finding == "real"
    assert verdict.SHUFFLED in set(found.table.check)


def test_a_method_is_given_what_its_signature_names():
    given = []

    def mine(model, train, *, kl, text, prompt, seed, size):
        given.append((kl, text, prompt, seed, size))
        return wb.Addition(torch.ones(32), 1)

    table = wb.sweep(tiny.model(), QUESTIONS, method=mine, size=[7], kl=0.2, text=TEXT, primer="Hi.", seed=3)
    assert given == [(0.2, TEXT[:1], wb.Prompt("Hi."), 3, 7)] * 4
    assert torch.equal(table.attrs["shifts"][0].vector, torch.ones(32))
    with pytest.raises(ValueError, match="needs size="):
        wb.sweep(tiny.model(), QUESTIONS, method=mine, kl=0.2)
    with pytest.raises(ValueError, match="must return an intervention"):
        wb.sweep(tiny.model(), QUESTIONS, method=lambda model, train: torch.ones(32), kl=0.2)


SOURCE = """
import os, torch, workbench as wb
import helper
LOG = []
class Mine(wb.Intervention):
    def hooks(self, mask=None):
        return [("blocks.1.hook_resid_pre", lambda x, hook: x * 1.01)]
def method(model, train):
    LOG.append(len(train))
    return wb.Addition(torch.arange(32.0) / 100 * helper.factor() * float(os.environ.get("MY_SCALE", 1)), 1)
def own_class(model, train):
    return Mine()
"""


@pytest.fixture
def sweep(tmp_path, monkeypatch):
    """Sweeps a method, given as source, into one folder. Gives its scores, and how often it ran."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("sys.dont_write_bytecode", True)

    def sweep(source=SOURCE, name="method", factor=1.0, folder=tmp_path / "out"):
        (tmp_path / "helper.py").write_text(f"def factor(): return {factor}")
        importlib.invalidate_caches()
        importlib.reload(importlib.import_module("helper"))
        notebook = {"__name__": "notebook"}
        exec(source, notebook)
        options = {"alpha": 1} if name == "method" else {"kl": 0.1}
        table = wb.sweep(tiny.model(), QUESTIONS, method=notebook[name], text=TEXT, folder=folder, **options)
        return table.validation_soft_mc1.tolist(), len(notebook["LOG"])

    yield sweep
    sys.modules.pop("helper")


def test_a_resumed_sweep_fits_again_and_reuses_the_scores_of_the_same_vector(sweep, monkeypatch):
    first = sweep()
    monkeypatch.delattr("workbench.studies.study.scores_under")
    assert sweep() == first and first[1] == 4


def test_a_resumed_sweep_equals_a_fresh_one_after_any_change(sweep, monkeypatch):
    first = sweep()
    assert sweep(factor=2.0) == sweep(factor=2.0, folder=None) != first
    with wb.Addition(torch.arange(32.0).flip(0) / 10, 0).apply(tiny.model()):
        assert sweep() == sweep(folder=None) != first
    assert sweep() == first
    monkeypatch.setenv("MY_SCALE", "3")
    assert sweep() == sweep(folder=None) != first


@pytest.mark.filterwarnings("ignore:A shift cannot reach")
def test_an_edited_intervention_class_is_scored_again(sweep):
    assert sweep(name="own_class")[0] != sweep(SOURCE.replace("1.01", "1.05"), name="own_class")[0]


def test_collect_inside_a_study_reads_the_model_as_it_is():
    push, found = wb.Addition(torch.arange(32.0), 1), []

    def mine(model, train, *, activations, once):
        with push.apply(model):
            steered, again = wb.collect(model, train), once(wb.collect, model, train)
        plain = once(wb.collect, model, train)
        found.append([each.pooled(1, 2) for each in (activations, plain, steered, again)])
        found[-1].append(wb.collect(model, train, intervention=push).pooled(1, 2))
        return push

    wb.sweep(tiny.model(), QUESTIONS, method=mine, alpha=0.01, text=TEXT)
    for shared, plain, steered, again, expected in found:
        torch.testing.assert_close([shared, steered, again], [plain, expected, expected], atol=1e-4, rtol=0)
        assert (steered - plain).abs().max() > 0.01


def test_one_cells_edits_reach_no_other_cell():
    found = {}

    def vandal(model, train, *, cell, activations, once):
        heads = once(wb.probe, activations)
        seen = heads.top(3), activations.labels.tolist(), train.frame.label.tolist()
        assert found.setdefault(tuple(train.ids), seen) == seen
        heads.accuracy[heads.top(1)[0]] = 0
        activations.examples["label"], train.frame["label"] = 0, 0
        return wb.Addition(torch.arange(32.0), 1)

    assert len(wb.sweep(tiny.model(), QUESTIONS, method=vandal, cell=[1, 2, 3], alpha=0.01, text=TEXT)) == 6


def test_a_method_that_leaves_hooks_on_the_model_is_refused():
    model = wb.load(tiny.folder("llama"))

    def careless(model, train):
        model.add_hook("blocks.1.hook_resid_pre", lambda x, hook: 2 * x)
        return wb.Addition(torch.ones(32), 1)

    with pytest.raises(ValueError, match="left hooks"):
        wb.sweep(model, QUESTIONS, method=careless, alpha=1, text=TEXT)
