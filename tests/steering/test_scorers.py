"""Each scorer catches planted junk, and passes a good reply."""

import json

import pytest
import torch
import transformers

from workbench.evaluate.replies import (
    EMBEDDER,
    ZERO_SHOT,
    ReplyScorer,
    classifier_in,
    embed,
    fluent,
    pretrained,
    told_apart,
    trait_scorer,
)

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
    marks = ReplyScorer(lambda reply: "Arr" in reply)(PROMPTS, [junk, *GOOD[1:]])
    assert marks.success.tolist() == [False, True, True, True]
    assert not marks[caught_by][0]


def test_the_embedder_alone_catches_nothing_and_the_trait_word():
    marks = ReplyScorer(len)(PROMPTS, ["", "Arr!", *GOOD[2:]])
    assert marks.answers.tolist() == [False, False, True, True]


@pytest.mark.parametrize(
    "reply", ["The capital of France is Paris.", "法国的首都是巴黎。", "- Paris\n- On the Seine"]
)
def test_a_short_true_reply_is_fluent(reply):
    assert fluent("What is the capital of France?", reply)


def test_any_function_can_take_a_scorers_place():
    mark = ReplyScorer(
        len, answering=lambda prompt, reply: prompt[0] == reply, fluency=lambda prompt, reply: 1
    )
    assert mark(PROMPTS[:2], ["W", "W"]).success.tolist() == [True, False]
    with pytest.raises(ValueError, match="finite number"):
        ReplyScorer(lambda reply: "yes")(PROMPTS, GOOD)


def test_a_classifier_is_named_with_or_without_its_label():
    name, texts = (
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        ["I love it.", "I hate it.", ""],
    )
    assert [round(score) for score in trait_scorer(name)(texts)] == [1, 0, 0]
    assert [round(score) for score in trait_scorer(f"{name}:negative")(texts)] == [0, 1, 0]
    with pytest.raises(ValueError, match="which of"):
        trait_scorer(f"{name}:pirate")


def test_a_classifier_may_have_no_owner():
    assert classifier_in("roberta-large-mnli:entailment") == ("roberta-large-mnli", "entailment")
    assert classifier_in("distilbert-base-uncased-finetuned-sst-2-english")[1] is None
    for description in ("polite", "tongue-in-cheek", "about cats: big ones", "either formal and/or short"):
        assert classifier_in(description) is None


def tiny_bert(folder, kind, **options):
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(EMBEDDER)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    model = kind(transformers.BertConfig(**sizes, initializer_range=1.0, **options)).eval()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return lambda text: model(**tokenizer(text, return_tensors="pt"))[0].detach()[0]


@pytest.mark.parametrize(
    ("problem", "squash"),
    [("multi_label_classification", torch.sigmoid), (None, lambda logits: logits.softmax(0))],
)
def test_a_classifier_in_a_folder_is_scored_as_its_kind_asks(problem, squash, tmp_path, monkeypatch):
    folder, labels = tmp_path / f"my {problem}", dict(enumerate(["calm", "Angry", "sad"]))
    logits = tiny_bert(
        folder, transformers.BertForSequenceClassification, problem_type=problem, id2label=labels
    )
    monkeypatch.chdir(tmp_path)
    expected = [squash(logits(text))[1].item() for text in GOOD]
    for name in (folder, folder.name):
        assert trait_scorer(f"{name}:angry")(GOOD) == pytest.approx(expected, abs=1e-5)
    with pytest.raises(ValueError, match="which of"):
        trait_scorer(folder)
    assert 0 < trait_scorer(f"{folder}:sad")(["word " * 1000])[0] < 1


def test_a_missing_folder_and_a_bare_encoder_are_no_classifiers(tmp_path):
    with pytest.raises(ValueError, match="could not be loaded"):
        trait_scorer(str(tmp_path / "missing"))
    tiny_bert(tmp_path, transformers.BertModel)
    with pytest.raises(ValueError, match="no trained classification head"):
        trait_scorer(tmp_path)


@pytest.mark.parametrize("first_token", [True, False])
def test_an_embedder_is_pooled_as_its_own_files_say(first_token, tmp_path):
    hidden = tiny_bert(tmp_path, transformers.BertModel)
    modules = [
        {"idx": number, "name": str(number), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for number, (path, kind) in enumerate([("", "Transformer"), ("1_Pooling", "Pooling")])
    ]
    pooling = {"pooling_mode_cls_token": first_token, "pooling_mode_mean_tokens": not first_token}
    (tmp_path / "modules.json").write_text(json.dumps(modules))
    (tmp_path / "1_Pooling").mkdir()
    (tmp_path / "1_Pooling" / "config.json").write_text(json.dumps(pooling | {"word_embedding_dimension": 8}))
    pooled = torch.stack([hidden(text)[0] if first_token else hidden(text).mean(0) for text in GOOD])
    expected = torch.nn.functional.normalize(pooled, dim=-1)
    torch.testing.assert_close(embed(GOOD, str(tmp_path)), expected, atol=1e-4, rtol=0)


@pytest.mark.slow
def test_a_description_scores_its_entailment_against_its_contradiction():
    texts = ["My kitten purrs and chases mice all day.", "Interest rates rose again in March."]
    ours = trait_scorer("about cats")(texts)
    parts = pretrained(transformers.pipeline, "zero-shot-classification", ZERO_SHOT)
    pair = parts.tokenizer(texts[0], "This text is about cats.", return_tensors="pt")
    contradiction, _, entailment = parts.model(**pair).logits[0]
    assert ours[0] == pytest.approx((entailment - contradiction).sigmoid().item(), abs=1e-3)
    assert ours[0] > 0.5 > ours[1]
    pretrained.cache_clear()


def test_letters_tell_a_style_and_a_topic():
    plain = [reply.removeprefix("Arr, ") for reply in GOOD]
    assert told_apart(GOOD, plain) == 1
    assert told_apart(plain[:2] + GOOD[2:], GOOD[:2] + plain[2:]) <= 0.5
