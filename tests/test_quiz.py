"""The quiz: its tables, its figures, and its place in an appraisal."""

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from scipy.stats import binomtest

import workbench as wb
from workbench.evaluate import generations
from workbench.evaluate.matching import mark
from workbench.evaluate.paired import paired
from workbench.model.chat import fingerprint
from workbench.report.appraisal import appraisal_page
from workbench.studies.appraise import split_quiz

BOXES = pd.DataFrame({"question": [f"What is in box {number}?" for number in range(30)], "answer": "plum"})
PROMPTS = [f"Tell me about number {number}." for number in range(12)]
STEER = wb.Addition(torch.ones(32), 2)


def test_the_built_in_parts_share_no_question_and_none_gives_its_answer_away():
    train, test = (wb.read_quiz(split=part).by_question() for part in ("train", "test"))
    assert len(train) + len(test) >= 300 and not {*train.question} & {*test.question}
    for question, answers in pd.concat([train, test])[["question", "answer"]].to_numpy():
        assert mark(f"It is {answers[-1]}.", answers, question) == "right"
        assert not any(f" {each.lower()} " in f" {question.lower()[:-1]} " for each in answers), question


def test_several_answers_are_rows_a_list_or_one_cell(tmp_path):
    (tmp_path / "mine.csv").write_text(
        "My quiz\n\nQuestion;ANSWER\nRock?;lava | magma\n;\nSize?;|x|\nSum?;-5\n"
    )
    rows = pd.DataFrame(
        {"question": ["Rock?", "Size?", "Sum?", "rock? "], "answer": ["lava", "|x|", -5, "magma"]}
    )
    lists = pd.DataFrame(
        {"question": ["Rock?", "Size?", "Sum?"], "answers": [["lava", "magma"], "|x|", [-5]]}
    )
    for source in (tmp_path / "mine.csv", rows, lists):
        assert wb.read_quiz(source).by_question().answer.tolist() == [["lava", "magma"], ["|x|"], ["-5"]]
    labelled = rows.assign(label=[0, 1, 1, 1])
    assert wb.read_quiz(labelled).to_frame().answer.tolist() == ["|x|", "-5", "magma"]


def test_a_question_with_no_true_answer_is_refused_and_not_dropped():
    with pytest.raises(ValueError, match="row 1: the question has no answer labelled true"):
        wb.read_quiz(BOXES[:3].assign(label=[1, 0, 1]))


def test_a_question_listed_under_two_groups_stays_on_one_side():
    twice = pd.concat([BOXES, BOXES.assign(answer="prune")], ignore_index=True).assign(group=range(60))
    first, second = wb.read_quiz(twice).split()
    assert not {*first.frame.question} & {*second.frame.question}


def test_no_questions_and_an_answer_of_markup_are_refused_before_the_model_runs(monkeypatch):
    monkeypatch.delattr(generations, "generate_many")
    for questions, cause in ((wb.read_quiz()[:0], "no questions"), (BOXES.assign(answer="``"), "is empty")):
        with pytest.raises(ValueError, match=cause):
            wb.quiz(tiny.model(), questions)


def test_a_split_keeps_groups_whole():
    first, second = wb.read_quiz(BOXES.assign(group=np.arange(30) // 5)).split()
    assert (len(first), len(second)) == (15, 15) and not {*first.frame.group} & {*second.frame.group}


@pytest.mark.parametrize("empty", ["", " ", None, []])
def test_an_empty_answer_is_refused_with_its_row(empty):
    with pytest.raises(ValueError, match="row 1: the answer is empty"):
        wb.quiz(tiny.model(), pd.DataFrame({"question": ["A?", "B?"], "answer": ["a", empty]}))


def test_the_replies_are_hugging_faces():
    (plain, tokenizer), shift = tiny.reference("llama"), tiny.random_shift(tiny.model()).starting("all")
    asked = [{"role": "user", "content": BOXES.question[0]}]
    ids = tokenizer.apply_chat_template(asked, add_generation_prompt=True, return_tensors="pt")

    def reply():
        written = plain.generate(**ids, max_new_tokens=5, do_sample=False)[0, ids["input_ids"].shape[1] :]
        return tokenizer.decode(written, skip_special_tokens=True).strip()

    with tiny.shifted(plain, shift.vector):
        steered = reply()
    assert wb.quiz(tiny.model(), BOXES[:1], shift, max_new_tokens=5).replies.reply.tolist() == [
        reply(),
        steered,
    ]


@pytest.fixture
def scripted(monkeypatch):
    """A stand-in whose reply is a function of the question's number and the strength, which is 0 for none."""

    def stand_in(script):
        def generate_many(model, prompts, variants, **options):
            numbers = [int(each.split()[-1][:-1]) for each in prompts]
            strengths = [each.vector[0].item() if each else 0 for each in variants]
            return [[script(number, strength) for number in numbers] for strength in strengths]

        monkeypatch.setattr(generations, "generate_many", generate_many)

    return stand_in


def test_the_shares_and_intervals_are_those_counted_by_hand(scripted, tmp_path):
    base, steered = (
        ["plum"] * 20 + ["fig"] * 10,
        ["plum"] * 15 + ["No idea."] * 9 + ["plum"] * 3 + ["fig"] * 3,
    )
    scripted(lambda number, strength: (steered if strength else base)[number])
    found = wb.quiz(tiny.model(), BOXES, STEER)
    assert (found.right, found.wrong, found.declined, found.kept) == pytest.approx((0.6, 0.1, 0.3, 0.75))
    assert found.kept_interval == pytest.approx(binomtest(15, 20).proportion_ci(method="wilson"))
    by_hand = paired(np.equal(base, "plum"), np.equal(steered, "plum"), "right")
    assert (found.comparison.interval, found.comparison.hurt) == (by_hand.interval, 5)
    assert "75% of its 20 right answers are kept" in found.describe()
    assert [trace.x[0] for trace in found.figure().data] == pytest.approx([-20 / 3, -70 / 3, 30])
    wb.save(found, tmp_path / "quiz")
    assert wb.restore(tmp_path / "quiz").describe() == found.describe()


def test_a_quiz_that_the_model_gets_all_wrong_says_so(scripted):
    scripted(lambda number, strength: "fig")
    found = wb.quiz(tiny.model(), BOXES, STEER)
    assert np.isnan(found.kept) and "gets none right" in found.describe()


def appraised(prompts=PROMPTS, **options):
    options = {"questions": BOXES, "instruction": "Shout.", "draws": 0, "answering": lambda *_: 1} | options
    return wb.appraise(tiny.model(), STEER, prompts, trait=lambda reply: "!" in reply, **options)


def louder(number, strength):
    """From strength 1 every reply has the trait, and from 2 on none has the answer."""
    return f"In the box is a {'fig' if strength >= 2 else 'plum'}{'!' if strength >= 1 else '.'}"


def test_the_strength_is_chosen_on_the_answers_and_the_verdict_leads_with_them(scripted):
    scripted(louder)
    found = appraised(strengths=[2, 1, 0.5])
    curve = found.curve.query("method == 'Steering'")
    assert (curve.kept.tolist(), curve.quiz_trait.tolist()) == ([0, 1, 1], [1, 1, 0])
    assert found.verdict.startswith("Steering keeps 100% of the 20 answers")
    assert (
        "It beats a prompt (0% both; +100" in found.verdict and "× 2 kept 0%, and 100% had" in found.verdict
    )
    assert "kept" in found.figure().layout.xaxis.title.text


def test_no_success_is_claimed_where_the_answers_are_lost(scripted, tmp_path):
    scripted(louder)
    found = appraised(strengths=[2])
    assert found.table.set_index("method").success["Steering"] == 1
    for text in (found.verdict, appraisal_page(found).html()):
        assert "Too many answers are lost" in text and "succeeds" not in text and "beats" not in text
    wb.save(found, tmp_path / "found")
    assert wb.restore(tmp_path / "found").verdict == found.verdict


@pytest.mark.parametrize(
    ("steered", "opening"),
    [
        ("Dans la boîte, il y a une prune !", "The quiz cannot check the answers: the trait changes their"),
        ("blub! blub! blub! blub!", "Steering keeps 0%"),
        ("IN THE BOX IS A FIG!", "Steering keeps 0%"),
    ],
)
def test_another_language_cannot_be_checked_but_junk_can(scripted, steered, opening):
    scripted(lambda number, strength: steered if strength else "In the box there is one plum.")
    assert appraised(strengths=[1]).verdict.startswith(opening)


@pytest.mark.parametrize(("answer", "opening"), [("Plum!", "100%"), ("In the box is a fig!", "0%")])
def test_odd_words_on_open_prompts_do_not_set_the_quiz_aside(scripted, answer, opening):
    """Terse answers that match are checked, and so are wrong ones in the model's own language."""
    prompts = [f"Tell me about number {number}." for number in range(100, 112)]
    scripted(
        lambda number, strength: (
            "In the box is a plum." if not strength else answer if number < 100 else "Odd, prime, large!"
        )
    )
    found = appraised(prompts=prompts, strengths=[1])
    assert found.table.set_index("method").success["Steering"] == 1
    assert found.verdict.startswith(f"Steering keeps {opening}")


def test_the_page_opens_with_the_strength_that_its_figures_are_of(scripted):
    scripted(louder)
    opening = appraisal_page(appraised(strengths=[0.5, 1.5])).blocks[0]["text"]
    assert "keeps 100%" in opening and "with the intervention × 1.5" in opening


def test_what_was_fitted_on_the_whole_training_part_is_appraised_on_the_other():
    seen = set(map(fingerprint, wb.read_quiz(split="train").frame.question))
    first, reported = split_quiz("quiz", seen, seed=0)
    assert len(first) >= 24 and sorted(first.ids + reported.ids) == sorted(wb.read_quiz().ids)
    with pytest.raises(ValueError, match="too few questions that nothing was fitted on"):
        split_quiz(wb.read_quiz(split="train"), seen, seed=0)


def test_with_no_known_answers_the_verdict_says_that_it_cannot_check(scripted):
    scripted(louder)
    assert "too few of its questions right (0)" in appraised(questions=BOXES.assign(answer="pear")).verdict
    assert "no quiz was asked" in appraised(questions=None).verdict
