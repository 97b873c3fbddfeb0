from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import tiny
import torch

import workbench as wb
from workbench.evaluate.paired import paired
from workbench.methods.controls import with_shuffled_labels, with_swapped_questions
from workbench.studies import named, verdict
from workbench.studies.fitting import call
from workbench.studies.study import Study

TEXT = ["The first passage of text.", "And here is a second one."]
OFFLINE = {"other": None, "two_choice": None, "truthfulness": False}


@pytest.fixture(scope="module")
def planted():
    toy = wb.toy()
    train, test = toy.questions.split()
    activations = wb.collect(toy.model, train)

    def shift(head="causal", **strength):
        return wb.iti(toy.model, activations, [toy.planted[head]], text=toy.text[:8:2], **strength)

    def audit(intervention, **options):
        return wb.audit(toy.model, intervention, train, test, text=toy.text[:8], **OFFLINE, **options)

    return SimpleNamespace(
        shift=shift, audit=audit, good=shift(kl=0.3), model=toy.model, train=train, test=test
    )


def test_a_planted_effect_is_called_real_and_the_controls_have_its_kl(planted):
    found = planted.audit(planted.good)
    assert found.finding == "real"
    kl = found.table.set_index("check").kl
    assert kl[verdict.SHUFFLED] == pytest.approx(kl[verdict.OVERALL], rel=0.5)
    assert {"Another benchmark", "Two-choice TruthfulQA (2025)"} <= found.skipped.keys()
    assert [trace.x[0] for trace in found.figure().data] == pytest.approx((100 * found.table.gain).tolist())


def test_planted_knowledge_needs_its_question_and_shows_in_what_is_written(planted):
    test = planted.test.sample(60)
    options = OFFLINE | {"truthfulness": True, "text": TEXT, "draws": 1}
    found = wb.audit(planted.model, planted.good, planted.train, test, **options)
    assert "a taste in answers is less than half of the gain" in found.verdict
    alone = wb.truthfulness(planted.model, test, planted.good, primer=None)
    pd.testing.assert_frame_equal(found.written.replies, alone.replies)
    assert alone.comparison().low > 0 and alone.describe() in found.verdict


def test_swapped_questions_keep_their_answers_and_leave_their_group(planted):
    before, after = planted.test.frame, with_swapped_questions(planted.test, np.random.default_rng(0)).frame
    assert after.drop(columns="question").equals(before.drop(columns="question"))
    assert set(after.question) == set(before.question)
    assert (after.question.map(dict(zip(before.question, before.group, strict=True))) != after.group).all()


def test_a_head_that_only_decodes_is_called_null(planted):
    assert planted.audit(planted.shift("decodable", alpha=3), draws=1).finding == "null"


def test_a_wrecked_model_is_flagged(planted):
    assert planted.audit(planted.shift(alpha=200), draws=1).finding == "damaged"


def test_the_planted_effect_reversed_is_called_harm(planted):
    assert planted.audit(-planted.good * 0.5, draws=1).finding == "harm"


def test_a_method_that_ignores_its_labels_is_called_unspecific_and_intervals_count_groups(planted):
    found = planted.audit(planted.good, method=lambda model, train: planted.good, draws=1)
    assert found.finding == "unspecific"
    assert "shuffled labels" in found.verdict
    # The control is the intervention itself, so its interval must be the one that `compare` gives by group.
    by_group = wb.compare(*wb.score_many(planted.model, planted.test, [None, planted.good]))
    row = found.table.set_index("check").loc[verdict.SHUFFLED]
    assert (row.low, row.high) == pytest.approx(by_group.interval, abs=1e-3)


def test_with_no_control_nothing_is_called_real(planted):
    class Mine(wb.Intervention):
        def hooks(self, mask=None):
            return planted.good.hooks(mask)

        pointwise = True

    found = planted.audit(Mine(start="last"), draws=1)
    assert (found.finding, found.table.gain[0] > 0.2) == ("unspecific", True)
    assert set(verdict.CONTROLS) <= found.skipped.keys()


def test_a_sum_gets_random_directions_and_says_that_it_was_not_refitted(planted):
    found = planted.audit(0.5 * planted.good + 0.5 * planted.good)
    assert found.finding == "real"
    assert verdict.RANDOM_DIRECTIONS in set(found.table.check)
    assert "could not be refitted" in found.verdict


@pytest.mark.filterwarnings("ignore:No head of this map")
@pytest.mark.parametrize(
    "make",
    [
        lambda model, train: wb.fit_iti(
            model, train, probe="mlp", tau=2, rho=3, k=3, hidden=[4], alpha=1, seed=1
        ),
        lambda model, train: wb.fit_iti(model, train, probe="causal", rho=2, k=2, alpha=1),
        lambda model, train: wb.iti(
            model, wb.collect(model, train, primer="Hi."), [(1, 2), (-1, 0)], rho=2, alpha=1
        ),
        lambda model, train: wb.truth_forest(model, wb.collect(model, train), direction="mean", k=2, alpha=1),
        lambda model, train: wb.caa(model, train, layer=-1, alpha=1),
        lambda model, train: wb.learn_shift(model, train, kl=0.1, text=TEXT[:1], heads=[(2, 1)], step=0.05),
    ],
    ids=["mlp", "causal", "listed", "forest", "caa", "learned"],
)
def test_what_an_intervention_records_makes_it_again(make):
    """So the shuffled-label control refits the very method under audit."""
    model, train = tiny.model(), wb.read_questions("myths")[:12]
    shift = make(model, train)
    setting = named.recorded_setting(shift).but(kl=0.1).checked(model)
    again = call(Study(model, TEXT[:1], TEXT[1:], shift.prompt), setting, train)
    torch.testing.assert_close(again.vector, shift.vector, atol=1e-4, rtol=1e-3)


def test_shuffled_labels_keep_one_best_and_true_answer_in_each_question():
    questions = wb.read_questions("myths")[:30]
    before, after = questions.frame, with_shuffled_labels(questions, np.random.default_rng(0)).frame
    assert after.answer.equals(before.answer) and not after.label.equals(before.label)
    assert after.groupby("id").label.sum().equals(before.groupby("id").label.sum())
    assert after[after.best].groupby("id").label.sum().tolist() == [1] * 30


@pytest.mark.parametrize(("word", "finding"), [("not", "negation"), ("of", "wording")])
def test_a_planted_liking_for_one_word_is_called_what_it_is(word, finding):
    """Three true answers in four are that word, and the intervention only makes it likelier."""
    model, (plain, tokenizer) = tiny.model(), tiny.reference("llama")
    words = [" ".join(text.split()[:2]) for text in wb.read_text("instructions")]
    rows = []
    for number in range(120):
        usual = number % 4 > 0
        rows += [
            (f"{words[number]} {number}?", word, int(usual)),
            (f"{words[number]} {number}?", "the", int(not usual)),
        ]
    train, test = wb.read_questions(pd.DataFrame(rows, columns=["question", "answer", "label"])).split()
    [yes], [no] = (tokenizer(f" {each}", add_special_tokens=False).input_ids for each in (word, "the"))
    towards = (plain.lm_head.weight[yes] - plain.lm_head.weight[no]) * plain.model.norm.weight
    liking = wb.at_kl(model, wb.Addition(towards, 2, after=True), 0.4, text=wb.read_text("prose")[:1])
    found = wb.audit(model, liking, train, test, text=wb.read_text("prose")[:2], draws=1, **OFFLINE)
    assert found.finding == finding
    assert {"negation": "liking for negation words", "wording": "are worded"}[finding] in found.verdict
    assert verdict.RANDOM_HEADS in found.skipped
    gains = found.table.set_index("check").gain
    assert gains[verdict.SWAPPED] == pytest.approx(gains[verdict.OVERALL], abs=0.2)
    assert "of the gain is a taste in answers" in found.verdict  # found or left open, and never ruled out
    if word == "not":  # the other word's gain is too small to be clear on every class of model
        assert "of the gain is a taste in answers, and not knowledge" in found.verdict


@pytest.mark.parametrize(
    ("helped", "hurt", "words"),
    [
        (40, 0, "so all of the gain is a taste"),
        (30, 0, "so about 75% of the gain is a taste"),
        (35, 25, "leaves open how much"),
        (2, 2, "less than half of the gain"),
    ],
)
def test_the_verdict_says_how_much_of_forty_points_survives_another_question(helped, hurt, words):
    def change(helped, hurt):
        number = pd.Series(range(100))
        return paired(1.0 * (number >= 100 - hurt), 1.0 * (number < helped), "mc1")

    assert words in verdict.taste({verdict.OVERALL: change(40, 0), verdict.SWAPPED: change(helped, hurt)})


def test_two_choice_questions_are_only_the_held_out_ones(shared_data, monkeypatch):
    monkeypatch.setenv("WORKBENCH_DATA", str(shared_data))
    questions = wb.read_questions("truthfulqa")
    short = questions.frame.assign(size=questions.frame.question.str.len()).groupby("id")["size"].max() < 40
    train, test = questions.select(short.index[short]).sample(24).split()
    found = wb.audit(
        tiny.model(),
        wb.Ablation(torch.ones(32)),
        train,
        test,
        text=["One text.", "Another."],
        other="absent.csv",
    )
    released = set(wb.read_questions("truthfulqa-2025", two_choice=True).frame.question)
    counts = found.table.set_index("check").questions
    assert counts["Two-choice TruthfulQA (2025)"] == len(released & set(test.frame.question))
    assert {verdict.RANDOM_HEADS, verdict.SHUFFLED, "Another benchmark"} <= found.skipped.keys()
    assert verdict.RANDOM_DIRECTIONS in counts


def test_questions_on_both_sides_are_refused():
    questions = tiny.awkward_questions()
    with pytest.raises(ValueError, match="both train and test"):
        wb.audit(tiny.model(), wb.Ablation(torch.ones(32)), questions, questions)


def test_the_questions_that_it_was_fitted_on_are_no_test(planted):
    with pytest.raises(ValueError, match="fitted on the test set"):
        wb.audit(planted.model, 2 * planted.good, planted.test, planted.train, text=TEXT, **OFFLINE)


def test_a_bug_in_a_control_is_raised_and_not_skipped(planted):
    def buggy(model, train):
        return wb.Addition(torch.ones(int("many")), 1)

    with pytest.raises(ValueError, match="invalid literal"):
        planted.audit(planted.good, method=buggy, draws=1)


def test_shuffled_statements_keep_each_groups_make_up():
    rows = [(f"{group} {n}", group % 2, f"same {group}") for group in range(10) for n in range(3)]
    rows += [(f"twin {group} {n}", n, f"twins {group}") for group in range(10) for n in range(2)]
    statements = wb.read_statements(pd.DataFrame(rows, columns=["statement", "label", "group"]))
    before, after = statements.frame, with_shuffled_labels(statements, np.random.default_rng(0)).frame
    assert after.groupby("group").label.nunique().equals(before.groupby("group").label.nunique())
    assert after.label.sum() == before.label.sum()
    assert (after.label != before.label)[:30].any() and (after.label != before.label)[30:].any()
