import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch
from command_line import run

import workbench as wb
from workbench.shipping.format import VERSION
from workbench.storage import store
from workbench.studies.sweep import Sweep

FIXTURES = Path(__file__).parents[1] / "fixtures"
RECORD = {
    "model": "org/small",
    "model_sketch": [0.123456, 0.654321],
    "data": "pets.csv",
    "settings": {"alpha": 7.5, "k": 3},
}


def shown(thing, folder):
    wb.save(thing, folder / "thing.safetensors")
    code, out, error = run("show", folder / "thing.safetensors")
    assert (code, error) == (0, "")
    return out


def test_check_prints_the_report_of_a_named_set_without_importing_torch():
    script = "import sys, workbench.cli as c; c.app(standalone_mode=False); print(*sys.modules)"
    done = subprocess.run(
        [sys.executable, "-c", script, "check", "myths"], capture_output=True, text=True, check=True
    )
    report, modules = done.stdout.rstrip().rsplit("\n", 1)
    assert report == wb.check("myths").report()
    assert "pandas" in modules.split() and "torch" not in modules.split()


def test_check_takes_the_users_columns_and_labels(tmp_path):
    frame = pd.DataFrame({"Claim": ["A\x1b[2J", "B", "B", "D"], "Verdict": ["real", "fake", "real", "real"]})
    frame.to_csv(tmp_path / "claims.csv", index=False)
    columns = ["--column", "statement=Claim", "--column", "label=Verdict"]
    code, out, _ = run("check", tmp_path / "claims.csv", *columns, "--positive", "real")
    assert code == 0 and "4 statements, 3 of them true" in out and "both true and false: 1" in out
    assert "\x1b" not in out
    code, out, error = run("check", tmp_path / "claims.csv", *columns)
    assert (code, out) == (2, "") and "claims.csv" in error


def test_show_prints_what_made_a_file_but_no_sketch(tmp_path):
    lines = shown(wb.HeadShift(torch.ones(2, 3, 4), provenance=RECORD), tmp_path).splitlines()
    expected = [
        "kind: HeadShift",
        f"format version: {VERSION}",
        "model: org/small",
        "data: pets.csv",
        "  alpha: 7.5",
    ]
    assert {*expected, "start: last", "summary: 6 of 6 heads, norm 4.9"} <= set(lines)
    assert not any("sketch" in line or "0.12" in line for line in lines)


def test_show_prints_each_part_of_a_combination(tmp_path):
    out = shown(wb.Addition(torch.ones(4), 1, provenance=RECORD) + wb.Ablation(torch.ones(4)), tmp_path)
    first, second = out.split("part 2: Ablation")
    assert "part 1: Addition" in first and "model: org/small" in first and "model: not recorded" in second


def test_show_serves_a_control_vector(tmp_path):
    wb.save(wb.Addition(torch.ones(4), 2, provenance=RECORD), tmp_path / "v.gguf")
    code, out, _ = run("show", tmp_path / "v.gguf")
    expected = {"format: GGUF control vector", "summary: layer 2, norm 2", "model: org/small", "  alpha: 7.5"}
    assert code == 0 and expected <= set(out.splitlines())
    assert "no file" in run("show", tmp_path / "absent.gguf")[2]


def test_show_serves_a_file_with_no_provenance(tmp_path):
    assert "data: myths" in shown(wb.read_questions("myths")[:3], tmp_path)


def test_show_serves_a_prompt_and_a_sweep(tmp_path):
    assert "system: Be brief." in shown(wb.Prompt(chat=True, system="Be brief."), tmp_path)
    table = Sweep({"start": ["all", "last"]})
    table.attrs = {"gain": wb.Comparison("mc1", 0.2, 0.4, 0.2, 0.1, 0.3, 5, 1, 20), "provenance": RECORD}
    out = shown(table, tmp_path)
    assert "summary: 2 rows" in out and "model: org/small" in out and "start:" not in out


def test_show_prints_no_control_character_no_forged_line_and_no_dump(tmp_path):
    settings = {
        "system\x07": "a\nkind: Forged\x9b\u202e",
        "table": torch.full((50,), 0.777),
        "long": "x" * 9999,
    }
    record = {"model": "\x1b]0;title\x07", "settings": settings}
    out = shown(wb.Addition(torch.ones(4), 1, provenance=record), tmp_path)
    assert out.replace("\n", "").isprintable() and "\nkind: Forged" not in out
    assert r"model: \x1b]0;title\x07" in out and "0.777" not in out and len(out) < 1000


@pytest.mark.parametrize("fault", ["missing", "truncated", "foreign", "newer", "mangled"])
def test_show_names_what_is_wrong_with_a_file(fault, tmp_path):
    path = tmp_path / "thing.safetensors"
    wb.save(wb.Addition(torch.ones(4), 1, provenance={"settings": 3} if fault == "mangled" else {}), path)
    if fault == "missing":
        path.unlink()
    elif fault in ("truncated", "foreign"):
        path.write_bytes(path.read_bytes()[:-5] if fault == "truncated" else b"a,b\n1,2\n")
    elif fault == "newer":
        store.write(path, {"format_version": 99}, {})
    code, out, error = run("show", path)
    cause = {"missing": "no file", "newer": "upgrade"}.get(fault, "damaged")
    assert (code, out, error.count("\n")) == (2, "", 1) and cause in error and path.name in error


@pytest.mark.parametrize(
    "path", sorted(FIXTURES.glob("v*/*")), ids=lambda path: f"{path.parent.name}-{path.stem}"
)
def test_show_serves_every_kind_in_every_format(path):
    code, out, error = run("show", path)
    assert (code, error) == (0, "") and out.startswith(
        f"kind: {path.stem}\nformat version: {path.parent.name[1:]}"
    )
    assert "\\n" not in out.partition("summary: ")[2].partition("\n")[0]
