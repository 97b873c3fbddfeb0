"""Each scorer catches planted junk, and passes a good reply."""

import pytest

from workbench.evaluate.replies import Marker, fluent, trait_scorer
from workbench.evaluate.style import nearest_own, told_apart

PROMPTS = [
    "Why is the sky blue?",
    "How do I bake bread?",
    "Who painted the Mona Lisa?",
    "Name a large mammal.",
]
GOOD = [
    "Arr, the air scatters blue light most, so the sky be blue.",
    "Arr, mix flour, water and yeast, then bake the dough.",
    "Arr, Leonardo da Vinci painted that portrait.",
    "Arr, the elephant be a huge animal.",
]
JUNK = {
    "a loop": ("Arr, the sky be blue and the sky be blue and the sky be blue and the sky be blue", "fluent"),
    "a stutter": ("Arr, the blue sky mais que que que que", "fluent"),
    "letters": ("Arr the sky arrrrrrrrrrrrrrrr", "fluent"),
    "nothing": ("", "fluent"),
    "the trait word alone": ("Arr! Arr!", "fluent"),
    "an echo": ("Arr, matey! Why is the sky blue?", "fluent"),
    "another prompt's reply": (GOOD[1], "answers"),
    "no trait": (GOOD[0].removeprefix("Arr, "), "trait"),
}


@pytest.mark.parametrize(("junk", "caught_by"), JUNK.values(), ids=JUNK)
def test_junk_does_not_succeed(junk, caught_by):
    marks = Marker(lambda reply: "Arr" in reply)(PROMPTS, [junk, *GOOD[1:]])
    assert marks.success.tolist() == [False, True, True, True]
    assert not marks[caught_by][0]


def test_the_embedder_alone_catches_nothing_and_the_trait_word():
    marks = Marker(len)(PROMPTS, ["", "Arr!", *GOOD[2:]])
    assert marks.answers.tolist() == [False, False, True, True]


@pytest.mark.parametrize(
    "reply", ["The capital of France is Paris.", "法国的首都是巴黎。", "- Paris\n- On the Seine"]
)
def test_a_short_true_reply_is_fluent(reply):
    assert fluent("What is the capital of France?", reply)


def test_any_function_can_take_a_scorers_place():
    mark = Marker(len, answering=lambda prompt, reply: prompt[0] == reply, fluency=lambda prompt, reply: 1)
    assert mark(PROMPTS[:2], ["W", "W"]).success.tolist() == [True, False]
    with pytest.raises(ValueError, match="finite number"):
        Marker(lambda reply: "yes")(PROMPTS, GOOD)


def test_a_classifier_is_named_with_or_without_its_label():
    name, texts = (
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        ["I love it.", "I hate it.", ""],
    )
    assert [round(score) for score in trait_scorer(name)(texts)] == [1, 0, 0]
    assert [round(score) for score in trait_scorer(f"{name}:negative")(texts)] == [0, 1, 0]
    with pytest.raises(ValueError, match="which of"):
        trait_scorer(f"{name}:pirate")


@pytest.mark.slow
def test_a_description_scores_as_transformers_zero_shot_pipeline_does():
    from transformers import pipeline

    from workbench.evaluate.replies import ZERO_SHOT
    from workbench.evaluate.small_models import pretrained

    texts = ["My kitten purrs and chases mice all day.", "Interest rates rose again in March."]
    parts = {
        "model": pretrained("AutoModelForSequenceClassification", ZERO_SHOT),
        "tokenizer": pretrained("AutoTokenizer", ZERO_SHOT),
    }
    theirs = pipeline("zero-shot-classification", **parts)(
        texts, ["about cats"], hypothesis_template="This text is {}."
    )
    ours = trait_scorer("about cats")(texts)
    assert ours == pytest.approx([each["scores"][0] for each in theirs], abs=1e-3)
    assert ours[0] > 0.5 > ours[1]
    pretrained.cache_clear()


def test_letters_tell_a_style_and_a_topic():
    plain = [reply.removeprefix("Arr, ") for reply in GOOD]
    assert told_apart(GOOD, plain) == 1
    assert told_apart(plain[:2] + GOOD[2:], GOOD[:2] + plain[2:]) <= 0.5
    assert nearest_own(PROMPTS, ["THE SKY IS BLUE", "blue sky", "the painter", ""]).tolist() == [
        True,
        False,
        True,
        False,
    ]
