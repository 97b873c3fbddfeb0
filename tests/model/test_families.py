"""docs/models.md: its code runs, and its table is what each family does. WORKBENCH_REWRITE=1 rewrites it."""

import os
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
import transformers

import workbench as wb
from workbench.passes.families import stack_of
from workbench.passes.schedule import Points

PAGE = Path(__file__).parents[2] / "docs" / "models.md"
TABLE = re.compile(r"(?<=<!-- families -->\n).*(?=<!-- /families -->)", re.DOTALL)
HEADS = tiny.SHAPE | {"head_dim": 4}
UNGROUPED = {name: size for name, size in tiny.SHAPE.items() if name != "num_key_value_heads"}
FAMILIES = {
    "GPT-2": tiny.CONFIGS["gpt2"],
    "Pythia (GPT-NeoX)": ("gpt_neox", UNGROUPED | {"num_attention_heads": 4}),
    "OPT": ("opt", UNGROUPED | {"ffn_dim": 48, "word_embed_proj_dim": 32}),
    "Llama, SmolLM2": ("llama", HEADS),
    "Mistral": ("mistral", HEADS | {"sliding_window": None}),
    "Mistral with a sliding window": ("mistral", HEADS | {"sliding_window": 6}),
    "Mixtral": ("mixtral", HEADS | {"num_local_experts": 4}),
    "Qwen2, Qwen2.5": ("qwen2", tiny.SHAPE),
    "Qwen3": ("qwen3", HEADS),
    "Gemma-2": ("gemma2", HEADS | {"sliding_window": 6}),
    "Gemma-3": ("gemma3_text", HEADS | {"sliding_window": 6, "sliding_window_pattern": 2}),
    "Phi-3": ("phi3", tiny.SHAPE),
    "OLMo 2": ("olmo2", tiny.SHAPE),
    "Granite": tiny.CONFIGS["granite"],
}


def save(kind, sizes, folder):
    tokenizer = tiny.new_tokenizer(bos=False)
    ids = {"vocab_size": len(tokenizer), "bos_token_id": 0, "eos_token_id": 2, "pad_token_id": 2}
    torch.manual_seed(0)
    plain = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(kind, **ids, **sizes)
    )
    for parameter in plain.parameters():
        parameter.data += 0.15 * torch.randn_like(parameter)
    plain.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def head_outputs(plain):
    ending = ("attn.c_proj", "attention.dense", "attn.out_proj", "attn.o_proj")
    return [module for name, module in plain.named_modules() if name.endswith(ending)]


def features(source, folder):
    """A wrong number fails the test. Only a refusal is a "no"."""
    model, questions = wb.load(source), tiny.awkward_questions()
    shift, tokens = tiny.random_shift(model), torch.arange(7, 27)[None]

    def score():
        found = wb.score(model, questions, shift).answers.logprob
        np.testing.assert_allclose(found, tiny.plain_logprobs(source, questions, shift.vector), atol=1e-3)

    def train():
        learned = wb.learn_shift(
            model, questions, text=["The sea is wide, and the road is long."] * 4, epochs=2
        )
        before, after = (wb.score(model, questions, each).answers for each in (None, learned))
        gain = (after.logprob - before.logprob).groupby([before.question, before.label]).mean().unstack()
        assert (gain[1] - gain[0]).mean() > 0

    def bake(intervention):
        baked = tiny.reference(str(wb.bake(source, intervention, folder / type(intervention).__name__)))[0]
        with intervention.apply(model):
            torch.testing.assert_close(baked(tokens).logits, model(tokens), atol=2e-3, rtol=0)

    def works(check, *args):
        try:
            check(*args)
        except ValueError as error:
            print(f"{folder.name}: {error}")
            return False
        return True

    return {
        "Score": works(score),
        "Fast pass": stack_of(model, Points(model), 64) is not None,
        "Train": works(train),
        "Bake a `HeadShift`": works(bake, shift),
        "Bake an `Addition`": works(bake, wb.Addition(torch.linspace(-1, 1, 32), 1)),
    }


@pytest.mark.slow
@pytest.mark.skipif(tiny.HOOKED, reason="the table is of the bridge")
def test_the_table_of_families_is_what_they_do(tmp_path, monkeypatch):
    monkeypatch.setattr(tiny, "output_projections", head_outputs)
    rows = [
        {"Family": name, **features(save(*config, tmp_path / name / "source"), tmp_path / name)}
        for name, config in FAMILIES.items()
    ]
    frame = pd.DataFrame(rows).map(lambda cell: {True: "yes", False: "no"}.get(cell, cell))
    lines = [frame.columns, ["---"] * frame.shape[1], *frame.to_numpy()]
    table = "\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines) + "\n"
    if os.environ.get("WORKBENCH_REWRITE"):
        PAGE.write_text(TABLE.sub(table, PAGE.read_text("utf-8")), "utf-8")
    assert TABLE.search(PAGE.read_text("utf-8"))[0] == table


def test_the_pages_code_runs_on_a_tiny_chat_model():
    code = "\n".join(
        re.findall(r"^```py(?:thon)?\n(.*?)^```", PAGE.read_text("utf-8"), re.DOTALL | re.MULTILINE)
    )
    made = {}
    exec(code.replace("HuggingFaceTB/SmolLM2-135M-Instruct", tiny.folder("llama")), made)
    assert len(made["replies"]) == 2 and not any("." in reply for reply in made["replies"])
