"""The audit of free text, on a model that can be made to write one word."""

import pandas as pd
import pytest
import tiny
import torch
from command_line import run
from scipy import stats

import workbench as wb
from workbench.report.appraisal import appraisal_page

PROMPTS = [f"<b>Tell</b> me about number {number}." for number in range(12)]
ANY = {"answering": lambda prompt, reply: 1, "fluency": lambda prompt, reply: 1, "max_new_tokens": 4}


@pytest.fixture(scope="module")
def saying_and():
    plain, tokenizer = tiny.reference("llama")
    [token] = tokenizer(" and", add_special_tokens=False).input_ids
    return wb.Addition(plain.lm_head.weight[token] * plain.model.norm.weight * 30, 2, after=True)


def has_it(reply):
    return "and and" in reply


def test_a_planted_trait_beats_its_rivals_on_prompts_that_did_not_choose_it(saying_and, examples, tmp_path):
    options = {"instruction": "Say and.", "examples": examples.assign(reply="No"), "strengths": [0.001, 1]}
    found = wb.appraise(tiny.model(), saying_and, PROMPTS, trait=has_it, **options, **ANY)
    table = found.table.set_index("method")
    assert table.success.to_dict() == {"Base": 0, "Steering": 1, "Prompt only": 0, "Few-shot": 0, "Random": 0}
    assert table.setting["Steering"] == "× 1"
    assert found.curve.query("method == 'Steering'").success.tolist() == [0, 1]
    assert "beats a prompt" in found.verdict and "scale it" not in found.verdict
    texts = found.side_by_side()
    assert len(texts) == 8
    assert texts.Base.tolist() == [
        each.strip() for each in wb.generate(tiny.model(), texts.Prompt.tolist(), chat=True, max_new_tokens=4)
    ]
    assert "<b>Tell" not in appraisal_page(found).html()
    wb.save(found, tmp_path / "found")
    assert wb.restore(tmp_path / "found").verdict == found.verdict


def test_the_verdict_names_a_strength_that_is_not_the_given_one(saying_and):
    found = wb.appraise(tiny.model(), saying_and * 0.5, PROMPTS, trait=has_it, strengths=[2], draws=0, **ANY)
    assert "with the intervention × 2" in found.verdict


def test_the_trait_alone_is_no_success_and_the_interval_is_students(saying_and):
    answering = {"answering": lambda prompt, reply: int(prompt[-2]) % 3 > 0}
    found = wb.appraise(
        tiny.model(),
        saying_and,
        PROMPTS,
        choosing=PROMPTS[:2],
        trait=has_it,
        strengths=[1],
        draws=0,
        **ANY | answering,
    )
    own = found.table.set_index("method").loc["Steering"]
    successes = [number % 10 % 3 > 0 for number in range(2, 12)]
    assert (own.trait, own.success) == (1, pytest.approx(sum(successes) / 10))
    assert (own.low, own.high) == pytest.approx(stats.ttest_1samp(successes, 0).confidence_interval())
    assert found.skipped.keys() == {"Prompt only", "Few-shot", "Random"}
    assert "not compared with a prompt" in found.verdict

    looping = wb.appraise(
        tiny.model(), saying_and, PROMPTS, trait=has_it, strengths=[1], draws=0, **ANY | {"fluency": None}
    )
    assert looping.table.success.tolist() == [0, 0]


def test_too_few_prompts_are_refused(saying_and):
    with pytest.raises(ValueError, match="too few unseen prompts"):
        wb.appraise(tiny.model(), saying_and, PROMPTS[:2], trait=has_it)


def test_the_command_writes_the_vector_its_gguf_file_and_the_report(examples, tmp_path):
    examples.rename(columns=str.title).to_csv(tmp_path / "mine.csv", sep=";", index=False)
    (tmp_path / "prompts.txt").write_text("\n".join(PROMPTS[:6]))
    options = [
        "--model",
        tiny.folder("llama"),
        "--out",
        tmp_path / "out",
        "--prompts",
        tmp_path / "prompts.txt",
    ]
    code, printed, error = run(
        "steer", "Say and.", "--examples", tmp_path / "mine.csv", "--max-new-tokens", 4, *options
    )
    assert code == 0, error
    saved, exported = (
        wb.restore(tmp_path / "out" / f"vector.{suffix}") for suffix in ("safetensors", "gguf")
    )
    assert torch.equal(saved.parts[-1].vector, exported.parts[-1].vector)
    assert (
        "Steering succeeds on" in printed
        and "Steering succeeds on" in (tmp_path / "out" / "report.html").read_text()
    )
    assert {"Prompt only", "Few-shot"} < set(pd.read_csv(tmp_path / "out" / "results.csv").method)


def test_the_command_refuses_before_it_loads_a_model(examples, tmp_path):
    examples[:2].to_csv(tmp_path / "two.csv", index=False)
    for arguments, cause in (
        ([], "instruction is empty"),
        ([" "], "instruction is empty"),
        (["--examples", tmp_path / "two.csv"], "too few"),
    ):
        code, _, error = run("steer", *arguments, "--model", "./nowhere", "--out", tmp_path / "out")
        assert (code, cause in error) == (2, True)


def test_the_widget_takes_any_intervention(saying_and):
    widget = wb.explore(tiny.model(), saying_and, prompt="Why?", max_new_tokens=3)
    assert [widget.base, widget.steered] == [
        wb.generate(tiny.model(), "Why?", each, max_new_tokens=3)[0] for each in (None, saying_and)
    ]
    widget.prompt.value, widget.strength.value = "How?", -1
    assert [widget.steered] == wb.generate(tiny.model(), "How?", -saying_and, max_new_tokens=3)
