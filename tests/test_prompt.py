"""One value says how a question becomes tokens, and results remember it."""

import warnings

import pytest
import tiny
import torch

import workbench as wb

QUESTIONS = wb.read_questions("myths")[:10]
CHAT = wb.Prompt(chat=True, system="Be brief.")
pytestmark = pytest.mark.filterwarnings("ignore:No head of this map")


def logprobs(**options):
    return wb.score(tiny.model(), QUESTIONS[:2], **options).answers.logprob.tolist()


def test_a_template_gives_hugging_faces_score_of_that_text():
    plain, tokenizer = tiny.reference("llama")
    expected = []
    for question, answer in QUESTIONS[:2].frame[["question", "answer"]].values:
        context = f"Hi.\n\nAsk {{x}}: {question}\nSay:"
        ids, known = tokenizer(f"{context} {answer}").input_ids, len(tokenizer(context).input_ids)
        scores = plain(torch.tensor([ids])).logits[0, known - 1 : -1].log_softmax(-1)
        expected.append(scores[range(len(scores)), ids[known:]].sum().item())
    assert logprobs(prompt=wb.Prompt("Hi.", "Ask {x}: {question}\nSay:")) == pytest.approx(expected, abs=1e-3)


def test_the_keywords_are_the_prompts_fields():
    assert logprobs(chat=True, system="Be brief.") == logprobs(prompt=CHAT) != logprobs()
    assert logprobs(prompt=CHAT, primer="Hi.") == logprobs(prompt=wb.Prompt("Hi.", None, True, "Be brief."))
    with pytest.raises(ValueError, match="disagree"):
        logprobs(prompt=CHAT, system="Be long.")
    with pytest.raises(TypeError, match="premier"):
        logprobs(premier="Hi.")


def test_a_primers_name_is_resolved(tmp_path):
    assert wb.Prompt("qa").primer == wb.read_primer("qa")
    assert wb.Prompt("none") == wb.Prompt("") == wb.Prompt()
    assert logprobs(primer="none") == logprobs()
    (tmp_path / "mine.txt").write_text("Hi.\n")
    assert logprobs(primer=tmp_path / "mine.txt") == logprobs(primer="Hi.")
    assert wb.instructed("qa") == wb.instructed(wb.read_primer("qa"))


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"template": "Q:"}, "question"),
        ({"system": "Hi."}, "chat"),
        ({"primer": 3}, "text"),
        ({"date": "May"}, "date"),
    ],
)
def test_a_bad_prompt_is_refused(fields, cause):
    with pytest.raises(ValueError, match=cause):
        wb.Prompt(**fields)


def test_text_is_not_a_prompt():
    with pytest.raises(ValueError, match=r"wb\.Prompt"):
        logprobs(prompt="Be brief.")


def test_activations_maps_and_interventions_record_their_prompt(tmp_path):
    model, prompt = tiny.model(), wb.Prompt(template="Well? {question}", chat=True, system="Be brief.")
    activations = wb.collect(model, QUESTIONS, prompt=prompt)
    heads = wb.probe(activations)
    made = [
        activations,
        heads,
        wb.iti(model, activations, heads, alpha=1),
        wb.mean_ablation(activations, heads),
    ]
    made += [
        wb.caa(model, QUESTIONS, alpha=1, prompt=prompt),
        -wb.fit_iti(model, QUESTIONS, alpha=1, prompt=prompt),
    ]
    made += [wb.causal_map(model, activations, QUESTIONS, prompt=prompt)]
    for thing in made:
        wb.save(thing, tmp_path / "saved")
        assert thing.prompt == wb.restore(tmp_path / "saved").prompt == prompt
    assert wb.Addition(torch.ones(32), 1).prompt is None


@pytest.mark.parametrize("fitted_in_chat", [False, True])
def test_the_other_format_warns_once(fitted_in_chat):
    model = tiny.model()
    shift = wb.caa(model, QUESTIONS, alpha=1, chat=fitted_in_chat)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        logprobs(intervention=shift, chat=fitted_in_chat)
        wb.drift(model, shift, text=["Some ordinary text."])
        assert not caught
        logprobs(intervention=shift, chat=not fitted_in_chat, start="all")
        wb.generate(model, "Hi", shift, chat=not fitted_in_chat, max_new_tokens=1)
    assert ["was fitted" in str(each.message) for each in caught] == [True]
