"""The exactness that the tiny models show, on real weights and real tokenizers."""

import numpy as np
import pytest
import tiny

import workbench as wb
from workbench.model.tokens import chat_prompt, encode

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
bridge_only = pytest.mark.skipif(tiny.HOOKED, reason="TransformerLens 3 does not list SmolLM2")


@pytest.mark.parametrize("name", ["distilbert/distilgpt2", pytest.param(SMOL, marks=bridge_only)])
def test_scores_equal_one_plain_pass_per_answer(name):
    model, questions = wb.load(name), tiny.awkward_questions()
    assert type(model).__name__ == ("HookedTransformer" if tiny.HOOKED else "TransformerBridge")
    for shift in (None, tiny.random_shift(model, scale=0.05)):
        ours = wb.score(model, questions, shift, primer=tiny.PRIMER).answers.logprob
        theirs = tiny.plain_logprobs(name, questions, shift and shift.vector, tiny.PRIMER)
        np.testing.assert_allclose(ours, theirs, atol=2e-3)
    if name == SMOL:
        expected = tiny.reference(name)[1].apply_chat_template(
            [{"role": "user", "content": "Hi"}], add_generation_prompt=True
        )
        assert (
            encode(model, [chat_prompt(model, "Hi", wb.Prompt(chat=True))], chat=True)[0].tolist()
            == expected["input_ids"]
        )


@pytest.mark.skipif(not tiny.HOOKED, reason="the bridge loads any name")
def test_an_unlisted_name_is_refused_with_the_fix():
    with pytest.raises(ValueError, match="openai-community/gpt2"):
        wb.load(SMOL)
