"""The disk cache: nothing is computed twice, and nothing stale or damaged is used."""

from dataclasses import replace

import pytest
import tiny
import torch

import workbench as wb
from workbench.storage.cache import Cache
from workbench.studies import lab as lab_module
from workbench.studies.folds import Folds
from workbench.studies.lab import Lab
from workbench.studies.setting import Setting

QUESTIONS = wb.read_questions("myths")[:12]
TEXT = ["The first passage of text.", "And here is a second one."]


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs one cell in a new lab on one cache folder. Gives its scores and the kinds of work that it did."""
    work = []
    for name in ("collect", "score_many", "drift_many"):
        real = getattr(lab_module, name)
        monkeypatch.setattr(
            lab_module, name, lambda *a, _real=real, _name=name, **k: work.append(_name) or _real(*a, **k)
        )

    def run(model=None, questions=QUESTIONS, alpha=2, **options):
        work.clear()
        lab = Lab(model or tiny.model(), TEXT[:1], TEXT[1:], cache=Cache(tmp_path), **options)
        outcome = Folds(lab, questions.folds()).run({"": Setting(k=2, alpha=alpha)})[""]
        return outcome.scores.answers.logprob.tolist(), set(work)

    return run


def test_a_second_run_computes_nothing_and_a_new_cell_reuses_the_activations(run):
    first, work = run()
    assert work == {"collect", "score_many", "drift_many"}
    assert run() == (first, set())
    assert run(alpha=3)[1] == {"score_many", "drift_many"}


def test_a_changed_weight_dtype_row_or_primer_never_hits_a_stale_entry(run):
    first, _ = run()
    nudged = wb.load(tiny.folder("llama"))
    nudged.blocks[1].attn.W_O.data[3, 1, 5] += 0.1
    frame = QUESTIONS.to_frame()
    frame.loc[3, "answer"] = "Something else."
    for change in (
        {"model": nudged},
        {"model": wb.load(tiny.folder("llama"), dtype=torch.bfloat16)},
        {"questions": replace(QUESTIONS, frame=frame)},
        {"primer": "Be true."},
    ):
        scores, work = run(**change)
        assert scores != first
        assert "score_many" in work and ("collect" in work) != ("primer" in change)


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-9], lambda data: data[:-2] + bytes([data[-2] ^ 1]) + data[-1:]]
)
@pytest.mark.parametrize("spared", ["", "activations/*.safetensors"])
def test_a_damaged_entry_is_computed_again(run, tmp_path, damage, spared):
    first, _ = run()
    for path in Cache(tmp_path).files():
        if not (spared and path.match(spared)):
            path.write_bytes(damage(path.read_bytes()))
    assert run() == (first, {"collect", "score_many", "drift_many"})
