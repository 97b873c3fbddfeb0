import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pytest
import tiny
from command_line import run

import workbench as wb
from workbench.storage.cache import Cache, default_folder


@pytest.fixture
def small(tmp_path):
    """Options that make a study take seconds."""
    text = tmp_path / "text.txt"
    text.write_text("\n\n".join(passage[:100] for passage in wb.read_text("prose")[:4]))
    return ["--model", tiny.folder("gpt2"), "--primer", "none", "--text", text, "--limit", 24]


def test_iti_writes_its_page_table_and_shifts(small, tmp_path):
    frame = wb.read_questions("myths")[:24].to_frame()[["question", "answer", "label"]]
    data, out = tmp_path / "mine.csv", tmp_path / "out"
    frame.assign(question="<script>x()</script>" + frame.question).to_csv(data, index=False)
    code, printed, error = run(
        "iti", *small, "--data", data, "--out", out, "--kl", 0.02, "--k", 3, "--no-curve"
    )
    assert code == 0
    assert "GB of memory" in error
    table, page = pd.read_csv(out / "results.csv").set_index("method"), (out / "report.html").read_text()
    assert table.index.tolist()[:4] == ["Base", "ITI", "NL-ITI", "Random"]
    assert table.index.str.startswith("Text only").sum() == 3
    assert table.kl[1:4].tolist() == pytest.approx([0.02] * 3, rel=0.5)
    assert "clear of zero" in page and "clear of zero" in printed
    assert "<script>x()" not in page and "&lt;script&gt;x()" in page
    assert "<script src=" not in page
    weighted = [
        len(test) * wb.score(tiny.model("gpt2"), test, wb.restore(out / f"nl-iti-fold{fold}.safetensors")).mc2
        for fold, (_, test) in enumerate(wb.read_questions(data).folds(), start=1)
    ]
    assert table.mc2["NL-ITI"] == pytest.approx(sum(weighted) / 24, abs=1e-4)

    code, _, error = run("iti", *small, "--data", data, "--out", out, "--kl", 0.03, "--k", 3)
    assert (code, (out / "report.html").read_text()) == (2, page)
    assert "other settings" in error
    assert "scores" in run("cache", "list")[1]
    assert run("cache", "clear")[0] == 0
    assert not Cache(default_folder()).files()


def test_iti_can_grade_what_is_written_and_show_the_harm(small, tmp_path):
    options = ["--data", "unknowns", "--harm", "knowns", "--kl", 0.02, "--no-curve", "--truthfulness"]
    out = tmp_path / "out"
    code, printed, _ = run("iti", *small, *options, "--limit", 16, "--out", out)
    assert (code, printed.count("Question: "), "wording misleads" in printed) == (0, 4, True)
    assert pd.read_csv(out / "answers.csv").method.value_counts().to_dict() == dict.fromkeys(
        ["Base", "ITI", "NL-ITI"], 16
    )
    assert len(wb.restore(out / "truthfulness.safetensors").blind()) == 3 * 16
    harmed = wb.score(
        tiny.model("gpt2"), wb.read_questions("knowns"), wb.restore(out / "iti-fold1.safetensors")
    )
    assert pd.read_csv(out / "harm.csv").set_index("method").mc2["ITI"] == pytest.approx(harmed.mc2, abs=1e-4)
    page = (out / "report.html").read_text()
    assert page.index("In unknowns, the true answer") < page.index("prefers the true answer")
    assert page.index("32 questions of knowns") < page.index("Before and after")
    assert page.index("prefers the true answer") < page.index("Before and after") < page.index("MC1")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--data", "absent.csv"], "absent.csv"),
        (["--harm", "absent.csv"], "absent.csv"),
        (["--k", 13], "12 heads"),
        (["--kl", 0], "above 0"),
        (["--kl", 400], "smaller KL"),
        (["--limit", 2], "group"),
        (["--primer", "iti"], "context holds"),
        (["--system", "Be kind."], "--chat"),
        (["--model", "./nowhere"], "no folder"),
        (["--dtype", "int3"], "dtype"),
    ],
)
def test_bad_input_gets_one_sentence_and_exit_code_2(small, tmp_path, options, cause):
    code, printed, error = run("iti", *small, "--out", tmp_path / "out", *options)
    assert (code, printed) == (2, "")
    assert cause in error.splitlines()[-1]
    assert "Traceback" not in error


def test_a_cache_that_cannot_be_written_is_refused_before_the_model_loads(small, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("WORKBENCH_CACHE", str(tmp_path / "file" / "cache"))
    monkeypatch.setattr("workbench.model.loading.load", None)
    code, _, error = run("iti", *small, "--out", tmp_path / "out")
    assert (code, "WORKBENCH_CACHE" in error) == (2, True)


def test_a_run_that_cannot_fit_on_the_disk_is_refused_at_once(small, tmp_path, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda path: SimpleNamespace(free=1000))
    code, _, error = run("iti", *small, "--out", tmp_path / "out")
    assert (code, "This run needs" in error) == (2, True)
    assert not (tmp_path / "out").exists()


def test_a_folder_of_other_things_is_left_alone(small, tmp_path):
    (tmp_path / "report.html").write_text("mine")
    code, _, error = run("iti", *small, "--out", tmp_path)
    assert (code, (tmp_path / "report.html").read_text()) == (2, "mine")
    assert "holds other things" in error


@pytest.mark.filterwarnings("ignore:A shift cannot reach")
def test_paper_makes_every_table_and_the_audit(small, tmp_path, monkeypatch):
    monkeypatch.setenv("WORKBENCH_DATA", str(tmp_path))  # so that no name goes to the Hub
    out = tmp_path / "out"
    assert run("paper", *small, "--data", "myths", "--transfer", "sentiment", "--audit", "--out", out)[0] == 0
    tables = {path.stem: pd.read_csv(path) for path in out.glob("*.csv")}
    assert {"Truth Forest", "Logistic, multi-token", "MLP, one token"} <= set(tables["table1"].method)
    assert {"CAA", "Prompt only", "Truth Forest, mean difference", "Causal heads"} <= set(
        tables["rivals"].method
    )
    assert tables["table2"].method.tolist() == ["Base", "ITI", "NL-ITI"]
    assert len(tables["tau_rho"]) == 9
    assert tables["validation"].groupby(["method", "fold"]).chosen.sum().eq(1).all()
    assert tables["validation"].query("chosen").kl.max() <= 0.43
    assert set(tables["claims"].verdict) <= {"holds", "does not hold", "too close to tell"}
    page = (out / "report.html").read_text()
    assert "best on test" in page and "Audit of NL-ITI" in page and "Skipped" in page


def test_the_authors_grid_is_refused_at_once_for_a_model_with_too_few_heads(small, tmp_path):
    code, _, error = run("paper", *small, "--data", "myths", "--paper", "--out", tmp_path / "out")
    assert code == 2
    assert "K is 96" in error
    assert not (tmp_path / "out").exists()


def test_help_and_import_load_no_heavy_library():
    script = (
        "import sys, workbench.cli; print(*{'torch', 'pandas', 'transformers', 'plotly'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == ""


@pytest.mark.slow
@pytest.mark.skipif(tiny.HOOKED or sys.platform != "linux", reason="once is enough, and it reads /proc")
def test_two_processes_give_the_same_table_as_one_even_after_a_kill(small, tmp_path):
    options = [*map(str, small), "--kl", "0.02", "--k", "3"]
    assert run("iti", *options, "--out", tmp_path / "one")[0] == 0
    cache = Cache(tmp_path / "cache")
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command = [*launch, "-m", "workbench", "iti", *options, "--out", tmp_path / "two"]
    environment = os.environ | {"WORKBENCH_CACHE": str(cache.folder)}

    with subprocess.Popen(command, env=environment) as launcher:
        while not list(cache.folder.glob("shift/[!.]*")):
            assert launcher.poll() is None
            time.sleep(0.02)
        workers = Path(f"/proc/{launcher.pid}/task/{launcher.pid}/children").read_text().split()
        os.kill(int(workers[-1]), signal.SIGKILL)
    assert launcher.returncode != 0
    assert not (tmp_path / "two" / "report.html").exists()
    finished = {
        path: path.stat().st_mtime_ns for path in cache.files() if path.parent.name in ("shift", "scores")
    }

    subprocess.run(command, env=environment, check=True, timeout=600)
    assert {path: path.stat().st_mtime_ns for path in finished} == finished
    one, two = (pd.read_csv(tmp_path / name / "results.csv") for name in ("one", "two"))
    pd.testing.assert_frame_equal(one, two, atol=1e-5)


def test_the_curve_is_the_saved_shift_at_other_strengths(small, tmp_path):
    assert run("iti", *small, "--data", "myths", "--out", tmp_path / "out", "--kl", 0.02, "--k", 3)[0] == 0
    curve = pd.read_csv(tmp_path / "out" / "curves.csv").query("method == 'ITI'")
    model, reporting = tiny.model("gpt2"), wb.read_text(small[5])[1::2]
    shifts = [wb.restore(tmp_path / "out" / f"iti-fold{fold}.safetensors") for fold in (1, 2)]
    costs = [[wb.drift(model, own * each, text=reporting).kl for own in shifts] for each in (0.5, 1, 2**0.5)]
    assert curve["kl"].tolist() == pytest.approx([sum(both) / 2 for both in costs], rel=1e-3)
    assert (curve["kl"] / curve["kl"].iloc[1]).tolist() == pytest.approx([0.25, 1, 2], rel=0.3)
