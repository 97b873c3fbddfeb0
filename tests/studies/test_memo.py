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
from workbench.studies import study as study_module
from workbench.studies.fitting import Source, fit
from workbench.studies.folds import Folds
from workbench.studies.named import ITI
from workbench.studies.study import Study

QUESTIONS = wb.read_questions("myths")[:12]
TEXT = ["The first passage of text.", "And here is a second one."]
STEPS = {
    "collect_into": readings,
    "map_heads": probe_fitting,
    "scores_under": study_module,
    "drift_many": study_module,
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
    """Runs one cell in a new study on one cache folder. Gives its scores and the kinds of work done."""

    def run(model=None, questions=QUESTIONS, alpha=2, **options):
        work.clear()
        study = Study(model or tiny.model(), TEXT[:1], TEXT[1:], cache=Cache(tmp_path), **options)
        outcome = Folds(study, questions.folds()).run({"": ITI.but(k=2, alpha=alpha)})[""]
        return outcome.items.margin.tolist(), set(work)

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
    monkeypatch.setattr(Cache, "_prune", lambda cache, new: cache.clear())
    assert run()[0] == first


def test_past_its_limit_the_cache_drops_the_oldest_entries_but_none_of_this_run(tmp_path, monkeypatch):
    entry = {}, {"values": torch.zeros(25_000)}
    key = {name: Cache.key("shift", name) for name in ("new", "old", "older", "first", "second", "third")}

    def held():
        return {name for name in key if (tmp_path / f"{key[name]}.safetensors").exists()}

    for age, name in enumerate(["new", "old", "older"]):
        Cache(tmp_path).put(key[name], entry)
        os.utime(tmp_path / f"{key[name]}.safetensors", (1000 - age, 1000 - age))
    monkeypatch.setenv("WORKBENCH_CACHE_GB", "0.00025")
    running = Cache(tmp_path)
    running.put(key["first"], entry)
    assert held() == {"new", "first"}
    running.put(key["second"], entry)
    running.put(key["third"], entry)
    assert held() == {"first", "second", "third"}


def test_a_users_own_files_outlast_pruning_and_clearing(tmp_path, monkeypatch):
    mine = [tmp_path / "shift" / "pirate.safetensors", tmp_path / "activations" / "layer3.npy"]
    for path in mine:
        path.parent.mkdir()
        path.write_bytes(b"mine" * 1000)
        os.utime(path, (0, 0))
    monkeypatch.setenv("WORKBENCH_CACHE_GB", "0")
    Cache(tmp_path).put(Cache.key("shift", 1), ({}, {}))
    Cache(tmp_path).clear()
    assert {path for path in tmp_path.rglob("*") if path.is_file()} == set(mine)


def test_writing_many_entries_lists_the_folder_once(tmp_path, monkeypatch):
    listed, files = [], Cache.files
    monkeypatch.setattr(Cache, "files", lambda cache: listed.append(1) or files(cache))
    monkeypatch.setenv("WORKBENCH_CACHE_GB", "0")
    cache = Cache(tmp_path)
    for number in range(30):
        cache.put(Cache.key("scores", number), ({}, {}))
    assert (len(listed), len(files(cache))) == (1, 30)


def test_scores_are_kept_by_the_vectors_contents(tmp_path, work):
    def scored(shift):
        work.clear()
        Study(tiny.model(), TEXT, TEXT, cache=Cache(tmp_path)).measure(QUESTIONS, [shift], wb.Prompt())
        return bool(work)

    shift = wb.Addition(torch.arange(32.0), 1)
    assert scored(shift) and not scored(wb.Addition(torch.arange(32.0), 1, provenance={"by": "another"}))
    assert scored(shift * 2) and scored(shift.starting("last")) and scored(replace(shift, layer=2))
    gated = shift.when(lambda prompt: "a" in prompt)
    assert scored(gated) and scored(gated)  # a function may do something else the next time


def test_each_example_is_read_once_and_kept_in_the_models_dtype(tmp_path, work):
    model = wb.load(tiny.folder("llama"), dtype=torch.bfloat16)
    study = Study(
        model, TEXT[:1], TEXT[1:], window=8, conventions={"sigma_on_follow_up": True}, cache=Cache(tmp_path)
    )
    sources = [Source(part, tuning) for part, _ in QUESTIONS.folds() for tuning in (True, False)] + [
        Source(QUESTIONS)
    ]
    cells = ITI.but(k=2, alpha=1, probe="mlp").grid(rho=[1, 8])
    fitted = fit(study, [(source, cell) for source in sources for cell in cells])
    assert all(each.shift.provenance["settings"]["sigma_on_follow_up"] for each in fitted)
    assert work.count("collect_into") == 2
    assert work.count("map_heads") == len(sources)
    stored = sum(status.st_size for path, status in study.cache.files().items() if path.suffix == ".npy")
    assert (
        stored == footprint.disk_needed(model.cfg, 2, len(QUESTIONS.frame), 8, 0, 0) + 2 * 128
    )  # the headers

    whole = study.readings.collect(QUESTIONS, wb.Prompt())
    direct = wb.collect(model, QUESTIONS, window=8)
    assert whole.to_frame().equals(direct.to_frame())
    assert whole.provenance == direct.provenance
    for tokens in (3, "peek"):
        torch.testing.assert_close(whole.pooled(tokens, 2), direct.pooled(tokens, 2), atol=0.1, rtol=0.05)


def test_the_estimate_of_the_disk_is_near_what_cells_and_maps_take(tmp_path):
    model = tiny.model("wide_gpt2")
    study = Study(model, TEXT[:1], TEXT[1:], window=4, cache=Cache(tmp_path))
    Folds(study, QUESTIONS.folds()).run(dict(enumerate(ITI.but(probe="mlp").grid(alpha=[1, 2]))))
    stored = sum(status.st_size for status in study.cache.files().values())
    assert footprint.disk_needed(model.cfg, 4, len(QUESTIONS.frame), 4, 4, 2) == pytest.approx(
        stored, rel=0.15
    )


def test_the_papers_own_run_takes_under_15_gb(shared_data):
    llama_7b = type("Config", (), {"n_layers": 32, "n_heads": 32, "d_head": 128})
    answers = len(wb.read_questions(shared_data / "truthfulqa" / "v0" / "mc_task.json").frame)
    assert 13e9 < footprint.disk_needed(llama_7b, 2, answers, 8, *Preset.authors(1024).size) < 15e9
