"""`workbench detect`, from files to a report."""

import pandas as pd
import pytest
from command_line import run

import workbench as wb


def test_it_writes_a_report_that_names_an_inversion(tmp_path):
    toy = wb.toy()
    frame = toy.statements[:200].frame
    frame.to_csv(tmp_path / "plain.csv", index=False)
    negated = frame.assign(statement=frame.statement.str.replace(" is ", " is not "), label=1 - frame.label)
    negated.to_csv(tmp_path / "<i>not.csv", index=False)
    (tmp_path / "text.txt").write_text("\n".join(toy.text))
    data = ["--data", tmp_path / "plain.csv", "--data", tmp_path / "<i>not.csv"]
    text = ["--text", tmp_path / "text.txt", "--false-positive-rate", 0.1, "--show", "The lemon is red."]
    code, out, _ = run("detect", "--model", toy.folder, *data, *text, "--out", tmp_path / "run")
    assert code == 0 and "fitted on plain is inverted on <i>not" in out
    page = (tmp_path / "run" / "report.html").read_text("utf-8")
    assert "inverted on &lt;i&gt;not" in page and "<i>not" not in page and "> lemon</span>" in page
    assert "luck level of its search" in out and "vouch for 10% false positives" in page
    assert len(pd.read_csv(tmp_path / "run" / "transfer.csv")) == 2 * 2 * 4
    monitor = wb.restore(tmp_path / "run" / "monitor.safetensors")
    assert monitor.tested["set"].value_counts().tolist() == [40, 40]
    assert monitor.flags(toy.model, "The lemon is red.").shape == (1,)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--kind", "mlp"], "unknown"),
        (["--false-positive-rate", "nan"], "between 0 and 1"),
        (["--data", "facts", "--data", "facts"], "twice"),
        (["--limit", "1"], "too few"),
    ],
)
def test_bad_input_is_refused_before_the_model_loads(arguments, message, tmp_path):
    code, _, error = run("detect", "--model", "never-loaded", "--out", tmp_path / "run", *arguments)
    assert code == 2 and message in error and not (tmp_path / "run").exists()
