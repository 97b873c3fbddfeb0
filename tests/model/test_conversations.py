"""Conversations, thinking models and whole texts reach the model as plain Hugging Face would give them."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
import tiny
import torch

import workbench as wb
from workbench.model.examples import lower, scored_rows, text_rows
from workbench.model.tokens import chat_prompt, encode, listed, prompt_rows

PLAIN, CHAT = wb.Prompt(), wb.Prompt(chat=True)
BOTH = pytest.mark.parametrize("family", ["llama", "gpt2"], ids=["with BOS", "without BOS"])
REPLY = "<|start|>assistant\n"
THINKERS = {
    "qwen3": tiny.TEMPLATE + "{% if add_generation_prompt and enable_thinking is false %}"
    "<think>\n\n</think>\n\n{% endif %}",
    "r1": tiny.TEMPLATE + "{% if add_generation_prompt %}{{ '<think>\\n' }}{% endif %}",
}


def turns(*contents):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(contents)]


TALK, BEGUN = turns("Hi", "Hello.", "Why?"), turns("Why?", "Because the")


def template_ids(family, messages):
    begun = messages[-1]["role"] == "assistant"
    ending = {"continue_final_message": begun, "add_generation_prompt": not begun}
    return tiny.reference(family)[1].apply_chat_template(messages, **ending)["input_ids"]


def pair(question, true, false):
    frame = pd.DataFrame({"question": question, "answer": [true, false], "label": [1, 0]})
    questions = wb.read_questions(frame.assign(question="?", answer=["a", "b"]))
    return wb.Questions(questions.frame.assign(**frame), "pair")


def plain_logprob(family, context, span):
    """Of the span's tokens, in text that gets nothing added."""
    plain, tokenizer = tiny.reference(family)
    ids, own = (tokenizer(text, add_special_tokens=False).input_ids for text in (context + span, span))
    logprobs = plain(torch.tensor([ids])).logits[0, :-1].log_softmax(-1)[range(len(ids) - 1), ids[1:]]
    return logprobs[-len(own) :].sum().item()


@cache
def _own_model():
    return wb.load(tiny.folder("gpt2"))


def with_template(template):
    model = _own_model()
    model.tokenizer.chat_template = template
    return model


@BOTH
def test_conversations_and_texts_mix_in_one_call(family):
    model, (plain, tokenizer) = tiny.model(family), tiny.reference(family)
    expected = [template_ids(family, TALK), tokenizer("The sea").input_ids, template_ids(family, BEGUN)]
    assert [row.ids.tolist() for row in prompt_rows(model, [TALK, "The sea", BEGUN], PLAIN)] == expected
    written = plain.generate(torch.tensor(expected[:1]), do_sample=False, max_new_tokens=4)[0, -4:]
    assert wb.generate(model, TALK, max_new_tokens=4) == [tokenizer.decode(written, skip_special_tokens=True)]


def test_the_primer_goes_on_the_last_question_and_system_messages_are_joined():
    prompt = wb.Prompt(primer="Think.", chat=True, system="Be brief.")
    given = [{"role": "system", "content": "Be kind."}, *TALK]
    expected = [
        {"role": "system", "content": "Be brief.\n\nBe kind."},
        *turns("Hi", "Hello.", "Think.\n\nWhy?"),
    ]
    assert prompt_rows(tiny.model(), [given], prompt)[0].ids.tolist() == template_ids("llama", expected)
    assert given[-1]["content"] == "Why?"


@BOTH
def test_of_a_conversation_the_last_message_is_read(family):
    tokenizer = tiny.reference(family)[1]
    texts = [TALK, "The sea", BEGUN, turns("assistant")]
    rows = text_rows(tiny.model(family), texts, PLAIN)
    read = [tokenizer.decode(row.ids[row.read]) for row in rows]
    assert read == ["Why?", "The sea", "Because the", "assistant"]
    for row, text in zip(rows, texts, strict=True):
        whole = tokenizer(text).input_ids if isinstance(text, str) else template_ids(family, text)
        assert row.ids.tolist() == whole[: len(row.ids)]


def test_text_that_holds_the_bos_gets_no_second_one():
    text = tiny.reference("llama")[1].apply_chat_template(TALK, add_generation_prompt=True, tokenize=False)
    for rows in (prompt_rows(tiny.model(), [text], PLAIN), text_rows(tiny.model(), [text], PLAIN)):
        assert rows[0].ids.tolist() == template_ids("llama", TALK)


@pytest.mark.parametrize(
    "bad", [None, [3], [[]], [["a"]], ["a", TALK[0]], [{"role": "human", "content": "a"}], [{"role": "user"}]]
)
def test_what_is_no_prompt_is_refused(bad):
    with pytest.raises(ValueError, match="message"):
        listed(bad)


@pytest.mark.parametrize("style", THINKERS)
def test_a_thought_is_closed_unless_it_is_asked_for(style):
    model, asked = with_template(THINKERS[style]), f"<|start|>user\nWhy?<|end|>\n{REPLY}"
    closed, thinking = f"{asked}<think>\n\n</think>\n\n", wb.Prompt(chat=True, thinking=True)
    found = wb.score(model, pair("Why?", "Yes", "No"), chat=True).answers.logprob
    np.testing.assert_allclose(found, [plain_logprob("gpt2", closed, a) for a in ("Yes", "No")], atol=3e-4)
    judged = prompt_rows(model, ["Why?"], wb.Judge().format)[0]
    assert model.tokenizer.decode(judged.ids) == closed
    assert chat_prompt(model, "Why?", thinking) == asked + ("<think>\n" if style == "r1" else "")
    for prompt in (CHAT, thinking):
        assert chat_prompt(model, BEGUN, prompt) == f"{closed}Because the"
        assert chat_prompt(model, turns("Why?", "<think>\nHm"), prompt) == f"{asked}<think>\nHm"


@pytest.mark.parametrize("today", ["strftime_now('%d %b %Y')", "date_string"])
def test_a_templates_date_is_the_prompts(today):
    model = with_template("{{ " + today + " }}" + tiny.TEMPLATE)
    assert chat_prompt(model, "Hi", CHAT).startswith("26 Jul 2024<")
    assert chat_prompt(model, "Hi", wb.Prompt(chat=True, date="2001-02-03")).startswith("03 Feb 2001<")


@BOTH
def test_pairs_with_no_question_are_whole_texts(family):
    model, texts = tiny.model(family), ["I can wait.", "We want it now."]
    pairs, bos = pair("", *texts), "<|bos|>" * (family == "llama")
    found = wb.score(model, pairs).answers.logprob
    np.testing.assert_allclose(found, [plain_logprob(family, bos, text) for text in texts], atol=3e-4)
    found = wb.score(model, pairs, chat=True).answers.logprob
    opening = f"{bos}<|start|>user\n<|end|>\n{REPLY}"
    np.testing.assert_allclose(found, [plain_logprob(family, opening, text) for text in texts], atol=3e-4)

    statements = wb.read_statements(pd.DataFrame({"statement": texts, "label": [1, 0]}))
    expected = wb.collect(model, statements).pooled(8, 2)
    for follow_up in (False, True):
        torch.testing.assert_close(wb.collect(model, pairs, follow_up=follow_up).pooled(8, 2), expected)
    torch.testing.assert_close(*(wb.caa(model, data, alpha=1).vector for data in (pairs, statements)))


def test_one_token_with_nothing_before_it_can_be_read_but_not_scored():
    model, pairs = tiny.model("gpt2"), pair("", "Yes", "No")
    assert wb.collect(model, pairs).examples["length"].tolist() == [1, 1]
    with pytest.raises(ValueError, match="nothing before it"):
        scored_rows(model, pairs, PLAIN)


@pytest.mark.parametrize(
    ("prompt", "text"),
    [
        (PLAIN, "Q: Where?\nA: Paris"),
        (wb.Prompt(template="{question} Answer: "), "Where? Answer: Paris"),
        (wb.Prompt(template="{question}\n"), "Where?\nParis"),
        (CHAT, f"<|start|>user\nWhere?<|end|>\n{REPLY}Paris"),
    ],
)
def test_an_answer_never_follows_two_spaces(prompt, text):
    model = tiny.model("gpt2")
    typed, bare = lower(model, pair("Where?", " Paris", "Paris"), prompt)[1]
    assert typed.ids.tolist() == bare.ids.tolist() == encode(model, [text])[0].tolist()
    assert typed.read == bare.read


@BOTH
def test_a_shift_is_trained_on_whole_texts_and_steers_them_from_the_first_token(family):
    model, texts = tiny.model(family), ["The sea can wait.", "The sea wants it now."]
    pairs = pair("", *texts)
    shift = wb.learn_shift(model, pairs, text=["The road is long, and the town is far."] * 4)
    base, found = (wb.score(model, pairs, each).answers.logprob for each in (None, shift))
    with tiny.shifted(tiny.reference(family)[0], shift.vector):
        expected = [plain_logprob(family, "<|bos|>" * (family == "llama"), text) for text in texts]
    np.testing.assert_allclose(found, expected, atol=3e-4)
    assert found[0] - found[1] > base[0] - base[1]
