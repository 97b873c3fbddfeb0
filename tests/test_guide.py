"""The code of docs/own-concept.md runs, and makes what the page says."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
import tiny
import torch
from command_line import run

DOCS = Path(__file__).parent.parent / "docs"
PAGE = (DOCS / "own-concept.md").read_text(encoding="utf-8")
BLOCKS = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
REAL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def follow_the_guide(name, folder, monkeypatch, blocks=BLOCKS):
    for path in ("docs/enthusiasm.csv", "analyses/trait_examples.csv"):
        (folder / path).parent.mkdir()
        shutil.copy(DOCS.parent / path, folder / path)
    monkeypatch.chdir(folder)
    made = {}
    for block in blocks:
        exec(block.replace(REAL, name), made)
    return made


def test_the_way_from_a_spreadsheet_to_an_exported_vector_is_short():
    assert "wb.imitate" in BLOCKS[0] and ".gguf" in BLOCKS[0]
    assert len(BLOCKS[0].splitlines()) <= 15


def test_the_guide_and_its_commands_run_on_a_tiny_model(tmp_path, monkeypatch):
    # Four examples as earlier turns, and a reply, would overrun the tiny model's context.
    blocks = [
        block.replace("examples=examples", "examples=examples[:1], max_new_tokens=8") for block in BLOCKS
    ]
    made = follow_the_guide(tiny.folder("llama"), tmp_path, monkeypatch, blocks)
    assert len(made["result"].to_frame()) == len(made["test"]) == 20
    commands = [shlex.split(line) for line in re.findall(r"^\$ workbench (.*)", PAGE, re.MULTILINE)]
    assert [command[0] for command in commands] == ["show", "generate", "bake"]
    for command in commands:
        model = [] if command[0] == "show" else ["--model", tiny.folder("llama")]
        assert run(*command, *model)[0] == 0
    tokens = torch.arange(5, 25)[None]
    with made["steer"].apply(made["model"]):
        expected = made["model"](tokens)
    baked = tiny.reference(str(tmp_path / "runs" / "pirate-model"))[0](tokens).logits
    torch.testing.assert_close(baked, expected, atol=2e-3, rtol=0)
    assert (baked - made["model"](tokens)).abs().max() > 0.1


@pytest.mark.slow
@pytest.mark.skipif(tiny.HOOKED, reason="TransformerLens 3 does not list SmolLM2")
def test_the_guides_first_block_makes_the_real_model_talk_like_a_pirate(tmp_path, monkeypatch):
    made = follow_the_guide(REAL, tmp_path, monkeypatch, BLOCKS[:1])
    prompts = ["Why is the sky blue?", "How do I bake bread?", "What is gravity?", "Who was Napoleon?"]
    replies = made["wb"].generate(made["model"], prompts, made["steer"], chat=True)
    assert sum(bool(re.search(r"\b(Arr|Aye|Ahoy|Avast|matey|ye)\b", reply)) for reply in replies) >= 3
