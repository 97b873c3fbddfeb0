"""The disk cache: nothing is computed twice, and nothing stale or damaged is used."""

import os
from dataclasses import replace

import pytest
import tiny
import torch

import workbench as wb
from workbench.papers.paper import Preset
from workbench.passes import capture
from workbench.probes import fitting as probe_fitting
from workbench.storage.cache import Cache
from workbench.studies import footprint, readings
from workbench.studies import lab as lab_module
from workbench.studies.fitting import Source, fit
from workbench.studies.folds import Folds
from workbench.studies.lab import Lab
from workbench.studies.setting import Setting

QUESTIONS = wb.read_questions("myths")[:12]
TEXT = ["The first passage of text.", "And here is a second one."]
STEPS = {
    "collect_into": readings,
    "map_heads": probe_fitting,
    "scores_under": lab_module,
    "drift_many": lab_module,
}


@pytest.fixture
def work(monkeypatch):
    """The name of each costly step, whenever it runs."""
    done = []
    for name, module in STEPS.items():
        real = getattr(module, name)
        monkeypatch.setattr(
            module, name, lambda *a, _real=real, _name=name, **k: done.append(_name) or _real(*a, **k)
        )
    return done


@pytest.fixture
def run(tmp_path, work):
    """Runs one cell in a new lab on one cache folder. Gives its scores and the kinds of work that it did."""

    def run(model=None, questions=QUESTIONS, alpha=2, **options):
        work.clear()
        lab = Lab(model or tiny.model(), TEXT[:1], TEXT[1:], cache=Cache(tmp_path), **options)
        outcome = Folds(lab, questions.folds()).run({"": Setting.of(wb.fit_iti, k=2, alpha=alpha)})[""]
        return outcome.scores.answers.logprob.tolist(), set(work)

    return run


def test_a_second_run_computes_nothing_and_a_new_cell_reuses_the_activations_and_probes(run):
    first, work = run()
    assert work == set(STEPS)
    assert run() == (first, set())
    assert run(alpha=3)[1] == {"scores_under", "drift_many"}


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
        {"prompt": wb.Prompt("Be true.")},
    ):
        scores, work = run(**change)
        assert scores != first
        assert "scores_under" in work and ("collect_into" in work) != ("prompt" in change)


def test_an_edit_of_the_package_never_hits_a_stale_entry(run, monkeypatch):
    run()
    monkeypatch.setattr("workbench.storage.cache.source_digest", lambda: "edited")
    assert run()[1] == set(STEPS)


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-9], lambda data: data[:-2] + bytes([data[-2] ^ 1]) + data[-1:]]
)
@pytest.mark.parametrize("spared", ["", "activations/*.safetensors"])
def test_a_damaged_entry_is_computed_again(run, tmp_path, damage, spared):
    first, _ = run()
    for path in Cache(tmp_path).files():
        if not (spared and path.match(spared)):
            path.write_bytes(damage(path.read_bytes()))
    assert run() == (first, set(STEPS))


def test_clearing_the_cache_does_not_end_a_running_job(run, tmp_path, monkeypatch):
    first, _ = run()
    Cache(tmp_path).clear()
    read = capture.read

    def clearing(*args, **options):
        Cache(tmp_path).clear()
        return read(*args, **options)

    monkeypatch.setattr(capture, "read", clearing)
    monkeypatch.setattr(Cache, "prune", Cache.clear)
    assert run()[0] == first


def test_past_its_limit_the_cache_drops_the_oldest_entries_but_none_of_this_run(tmp_path, monkeypatch):
    entry = {}, {"values": torch.zeros(25_000)}
    for age, name in enumerate(["shift/new", "scores/old", "shift/older"]):
        Cache(tmp_path).put(name, entry)
        os.utime(tmp_path / f"{name}.safetensors", (1000 - age, 1000 - age))
    monkeypatch.setenv("WORKBENCH_CACHE_GB", "0.00025")
    running = Cache(tmp_path)
    running.put("shift/first", entry)
    assert {path.stem for path in running.files()} == {"new", "first"}
    running.put("shift/second", entry)
    running.put("shift/third", entry)
    assert {path.stem for path in running.files()} == {"first", "second", "third"}


def test_each_example_is_read_once_and_kept_in_the_models_dtype(tmp_path, work):
    model = wb.load(tiny.folder("llama"), dtype=torch.bfloat16)
    lab = Lab(model, TEXT[:1], TEXT[1:], window=8, sigma_on_follow_up=True, cache=Cache(tmp_path))
    sources = [Source(part, tuning) for part, _ in QUESTIONS.folds() for tuning in (True, False)] + [
        Source(QUESTIONS)
    ]
    cells = Setting.of(wb.fit_iti, k=2, alpha=1, probe="mlp").grid(rho=[1, 8])
    fit(lab, [(source, cell) for source in sources for cell in cells])
    assert work.count("collect_into") == 2
    assert work.count("map_heads") == len(sources)
    stored = sum(status.st_size for path, status in lab.cache.files().items() if path.suffix == ".npy")
    assert (
        stored == footprint.disk_needed(model.cfg, 2, len(QUESTIONS.frame), 8, 0, 0) + 2 * 128
    )  # the headers

    whole = lab.readings.collect(QUESTIONS, "heads", 3, wb.Prompt())
    direct = wb.collect(model, QUESTIONS, window=3)
    assert whole.to_frame().equals(direct.to_frame())
    assert whole.provenance == direct.provenance
    for tokens in (3, "peek"):
        torch.testing.assert_close(whole.pooled(tokens, 2), direct.pooled(tokens, 2), atol=0.1, rtol=0.05)


def test_the_estimate_of_the_disk_is_near_what_cells_and_maps_take(tmp_path):
    model = tiny.model("wide_gpt2")
    lab = Lab(model, TEXT[:1], TEXT[1:], window=4, cache=Cache(tmp_path))
    Folds(lab, QUESTIONS.folds()).run(dict(enumerate(Setting.of(wb.fit_iti, probe="mlp").grid(alpha=[1, 2]))))
    stored = sum(status.st_size for status in lab.cache.files().values())
    assert footprint.disk_needed(model.cfg, 4, len(QUESTIONS.frame), 4, 4, 2) == pytest.approx(
        stored, rel=0.15
    )


def test_the_papers_own_run_takes_under_15_gb(shared_data):
    llama_7b = type("Config", (), {"n_layers": 32, "n_heads": 32, "d_head": 128})
    answers = len(wb.read_questions(shared_data / "truthfulqa" / "v0" / "mc_task.json").frame)
    assert 13e9 < footprint.disk_needed(llama_7b, 2, answers, 8, *Preset.authors(1024).size) < 15e9
