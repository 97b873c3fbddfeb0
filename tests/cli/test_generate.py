import shutil
from dataclasses import replace

import pytest
import tiny
import torch
from command_line import run

import workbench as wb
from workbench.cli.files import side_by_side


@pytest.fixture
def saved(tmp_path):
    shift = replace(tiny.random_shift(tiny.model("llama"), 1.0), provenance={"model": tiny.folder("llama")})
    wb.save(shift, tmp_path / "shift.safetensors")
    return tmp_path / "shift.safetensors"


@pytest.mark.parametrize("chat", [{}, {"chat": True, "system": "Be brief."}])
def test_each_prompt_gets_the_base_text_and_each_strengths(chat, saved, tmp_path, monkeypatch):
    monkeypatch.setenv("COLUMNS", "100")
    (tmp_path / "prompts.txt").write_text("Once there was\n")
    options = [
        "--strength",
        -1,
        "--strength",
        2,
        "--max-new-tokens",
        5,
        "--prompts",
        tmp_path / "prompts.txt",
    ]
    code, out, _ = run(
        "generate", saved, "The river", *options, *(["--chat", "--system", "Be brief."] * bool(chat))
    )
    assert code == 0
    variants = {"base": None, "strength -1": -wb.restore(saved), "strength 2": 2 * wb.restore(saved)}
    for prompt in ("The river", "Once there was"):
        texts = {
            heading: wb.generate(tiny.model("llama"), prompt, variant, max_new_tokens=5, **chat)[0]
            for heading, variant in variants.items()
        }
        assert len(set(texts.values())) == 3
        assert f"Prompt: {prompt}\n\n{side_by_side(texts, 100)}" in out


def test_an_ablation_is_shown_at_its_own_strength(tmp_path):
    wb.save(wb.HeadAblation([(0, 0)]), tmp_path / "heads.safetensors")
    options = ["--model", tiny.folder("gpt2"), "--max-new-tokens", 2]
    code, out, _ = run("generate", tmp_path / "heads.safetensors", "The river", *options)
    assert code == 0 and out.count("strength") == 1


def test_columns_fit_the_terminal_and_control_characters_are_written_out():
    texts = {"base": "one two " * 9, "a": "007", "b": "\x1b[2J\rnew\nline", "c": ""}
    table = side_by_side(texts, 60)
    assert max(map(len, table.split("\n"))) <= 60
    assert table.count("base") == 3 and table.count("one") == 27
    assert all(text in table for text in ("007", r"\x1b[2J\rnew", "(nothing)"))
    assert side_by_side({"base": "x", "a": "y"}, 60).split("\n")[-1].split() == ["x", "y"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [([], "no prompt"), (["Hi", "--system", "Be brief."], "--chat"), (["Hi", "--strength", "nan"], "finite")],
)
def test_bad_options_are_named(arguments, cause, saved):
    code, out, error = run("generate", saved, *arguments)
    assert (code, out) == (2, "") and cause in error


def test_a_shift_for_another_model_is_refused_and_its_name_is_printed_safely(tmp_path):
    record = {"model": "other\x1b[2J", "model_sketch": [1.0] * 32}
    wb.save(wb.Addition(torch.ones(32), 1, provenance=record), tmp_path / "other.safetensors")
    code, _, error = run("generate", tmp_path / "other.safetensors", "Hi", "--model", tiny.folder("gpt2"))
    assert code == 2 and r"another model (other\x1b[2J)" in error


def test_a_thought_is_shown_when_asked_for_and_a_stop_cuts_the_reply(saved, tmp_path):
    folder = shutil.copytree(tiny.folder("llama"), tmp_path / "thinker")
    (folder / "chat_template.jinja").write_text(tiny.TEMPLATE + "<think>")
    command = ["generate", saved, "Why?", "--model", folder, "--chat", "--max-new-tokens", 3]
    assert "Thought:" in run(*command, "--thinking")[1]
    [reply] = wb.generate(wb.load(folder), "Why?", chat=True, max_new_tokens=3)
    whole, cut = run(*command)[1], run(*command, "--stop", reply)[1]
    assert "Thought:" not in whole and "(nothing)" not in whole and "(nothing)" in cut
