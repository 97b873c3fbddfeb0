import copy

import numpy as np
import pytest
import tiny
import torch
from scipy import stats

import workbench as wb

PROMPTS = ["The river", "Once there was", "Why is it", "In the morning we", "A small", "They said"]


def compared(scorer=len, prompts=PROMPTS, scale=1.0, **options):
    model = tiny.model("llama")
    shift = tiny.random_shift(model, scale)
    return wb.compare_generations(model, prompts, shift, scorer, max_new_tokens=6, **options)


def test_the_texts_are_hugging_faces_and_the_interval_is_a_paired_t():
    result, (plain, tokenizer) = compared(start="all"), tiny.reference("llama")
    frame = result.to_frame()
    for side, vector in (("base", None), ("steered", tiny.random_shift(tiny.model("llama"), 1.0).vector)):
        for prompt, text in zip(PROMPTS, frame[side], strict=True):
            ids = tokenizer(prompt, return_tensors="pt").input_ids
            with tiny.shifted(plain, vector):
                written = plain.generate(ids, do_sample=False, max_new_tokens=6)[0, ids.shape[1] :]
            assert text == tokenizer.decode(written, skip_special_tokens=True)
    test = stats.ttest_rel(frame.steered.str.len(), frame.base.str.len())
    np.testing.assert_allclose(result.comparison.interval, test.confidence_interval())
    assert frame.prompt.tolist() == PROMPTS and (frame.base != frame.steered).any()
    assert [trace.name for trace in result.figure().data] == ["Base", "Steered"]


def test_both_sides_sample_with_the_same_draws():
    frame = compared(scale=0.0, temperature=1.0, seed=4).to_frame()
    assert frame.base.equals(frame.steered)
    assert not frame.base.equals(compared(scale=0.0, temperature=1.0, seed=5).to_frame().base)


def test_repeating_the_prompts_does_not_narrow_the_interval():
    np.testing.assert_allclose(
        compared(prompts=PROMPTS * 3).comparison.interval, compared().comparison.interval
    )


@pytest.mark.parametrize("value", [True, np.float32(1), torch.tensor(1.0)])
def test_any_one_number_is_a_score(value):
    assert compared(lambda text: value).comparison.after == 1


@pytest.mark.parametrize("value", [float("nan"), float("inf"), None, "0.5", [0.5], torch.ones(2)])
def test_anything_else_is_an_error_that_names_the_prompt(value):
    with pytest.raises(ValueError, match="prompt 1; it must return one finite number"):
        compared(lambda text: value)


def test_missing_prompts_and_scorers_are_named():
    with pytest.raises(ValueError, match="no prompts"):
        compared(prompts=[])
    with pytest.raises(ValueError, match="must be a function"):
        compared("len")


def test_the_result_can_be_saved_and_keeps_text_as_text(tmp_path):
    result = compared(prompts=["<b>bold</b>", "007"])
    wb.save(result, tmp_path / "texts.safetensors")
    restored = wb.restore(tmp_path / "texts.safetensors")
    assert restored.to_frame().equals(result.to_frame())
    assert restored.provenance["settings"]["scorer"] == "len"
    assert "&lt;b&gt;bold" in restored._repr_html_()


def test_a_thought_in_its_own_channel_stays_out_of_the_reply(monkeypatch):
    plain, tokenizer = copy.deepcopy(tiny.reference("gpt2"))
    tokenizer.add_tokens(["<|channel|>", "<|message|>"], special_tokens=True)
    plain.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    tokenizer.chat_template = (
        "{% for m in messages %}<|start|>{{ m.role }}{{ '<|channel|>final' if m.role == 'assistant' }}"
        "<|message|>{{ m.content }}<|end|>{% endfor %}{{ '<|start|>assistant' if add_generation_prompt }}"
    )
    text = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Yes"
    written = tokenizer(text, add_special_tokens=False).input_ids
    monkeypatch.setattr("workbench.passes.generation.write", lambda *_: [[written]])
    thinking = wb.Prompt(chat=True, thinking=True)
    [reply] = wb.generate(wb.load(plain, tokenizer=tokenizer), "Why?", prompt=thinking)
    assert (reply.thought, reply) == ("Hm.", "Yes")
