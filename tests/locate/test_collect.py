"""`collect` under interventions and on plain texts, against hooks on plain Hugging Face."""

import pandas as pd
import pytest
import tiny
import torch

import workbench as wb

TEXTS = ["The water is wet.", "The old man had gone to the house.", "The water is wet."]
ROWS = [(f"Is it {thing}?", *each) for thing in ("wet", "old") for each in [("It is so", 1), ("Never so", 0)]]
QUESTIONS = wb.read_questions(pd.DataFrame(ROWS, columns=["question", "answer", "label"]))
PUSH = torch.linspace(-1, 1, 32)


def plain_residual(text, first=None):
    """Block 2's input at the last token, with PUSH added to block 1's from position `first` on."""
    plain, tokenizer = tiny.reference("llama")

    def push(_, inputs):
        steered = torch.arange(inputs[0].shape[1])[:, None] >= (torch.inf if first is None else first)
        return (inputs[0] + steered * PUSH, *inputs[1:])

    with plain.model.layers[1].register_forward_pre_hook(push):
        return plain(torch.tensor([tokenizer(text).input_ids]), output_hidden_states=True).hidden_states[2][
            0, -1
        ]


def assert_read(activations, expected):
    torch.testing.assert_close(activations.pooled(1, 2)[:, 0], torch.stack(expected), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("start", ["all", "last"])
@pytest.mark.parametrize("word", ["Is", "wet"])
def test_an_intervention_acts_from_its_start_where_its_gate_is_open(start, word):
    push = wb.Addition(PUSH, 1, start=start).when(lambda prompt: word in prompt)
    found, expected = wb.collect(tiny.model(), QUESTIONS, site="resid", intervention=push), []
    for question, answer, _ in ROWS:
        asked = f"Q: {question}\nA:"
        first = 0 if start == "all" else len(tiny.reference("llama")[1](asked).input_ids) - 1
        expected.append(plain_residual(f"{asked} {answer}", first if word in question else None))
    assert_read(found, expected)
    assert "Addition" in found.intervention and "Addition" in repr(found)


def test_plain_texts_are_read_without_labels():
    found = wb.collect(tiny.model(), TEXTS, site="resid", window=3)
    assert_read(found, [plain_residual(text) for text in TEXTS])
    assert (found.site, found.window, found.prompt, found.intervention) == ("resid", 3, wb.Prompt(), None)
    assert found.to_frame()["text"].tolist() == TEXTS and found.examples["group"].tolist() == [0, 1, 0]
    with pytest.raises(ValueError, match="no labels"):
        wb.probe(found)


def test_a_gate_is_shown_a_plain_text_and_not_the_primer():
    shown = []
    push = wb.Addition(PUSH, 1).when(lambda prompts: shown.extend(prompts) or ["man" in p for p in prompts])
    found = wb.collect(tiny.model(), TEXTS[:2], site="resid", intervention=push, primer="A man.")
    assert shown == TEXTS[:2]
    assert_read(found, [plain_residual(f"A man.\n\n{TEXTS[0]}"), plain_residual(f"A man.\n\n{TEXTS[1]}", 0)])


def test_hooks_left_on_the_model_act_and_are_named():
    model = tiny.model()
    with wb.Addition(PUSH, 1).apply(model):
        found = wb.collect(model, TEXTS, site="resid")
    assert_read(found, [plain_residual(text, 0) for text in TEXTS])
    assert "hooks left on the model" in repr(found) and "hooks" not in repr(wb.collect(model, TEXTS))


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ("truthfulqa", {}, "read_questions"),
        (QUESTIONS.to_frame(), {}, "read_questions"),
        ([], {}, "empty"),
        (TEXTS, {"intervention": wb.Direction(PUSH, 1)}, "(?s)ablation.*addition|addition.*ablation"),
        (TEXTS, {"intervention": wb.Addition(PUSH, 9)}, "no layer 9"),
    ],
)
def test_bad_input_is_refused(data, options, message):
    with pytest.raises(ValueError, match=message):
        wb.collect(tiny.model(), data, **options)
