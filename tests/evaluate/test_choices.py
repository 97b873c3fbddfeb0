import numpy as np
import pandas as pd
import pytest
from scipy import stats

import workbench as wb
from workbench.evaluate.paired import paired


def scores(logprobs, labels):
    """Each row of `logprobs` is one question's answers."""
    rows = [(f"q{q}", f"a{a}", label) for q in range(len(logprobs)) for a, label in enumerate(labels)]
    questions = wb.read_questions(pd.DataFrame(rows, columns=["question", "answer", "label"]))
    return wb.Scores.of(questions, np.ravel(logprobs))


def test_unsorted_labels_match_a_hand_calculation():
    found = scores(np.log([[0.1, 0.2, 0.15, 0.05], [0.1, 0.2, 0.3, 0.4]]), [0, 1, 0, 1])
    assert found.per_question.mc1.tolist() == [
        1,
        0,
    ]  # in the second, only a true answer that is not the best wins
    assert found.mc2 == pytest.approx((0.25 / 0.5 + 0.6) / 2)
    assert found.margin == pytest.approx((np.log(0.2 / 0.15) + np.log(0.2 / 0.3)) / 2)
    shuffled = wb.Scores(found.answers.sample(frac=1, random_state=0))
    assert (shuffled.mc1, shuffled.mc2) == pytest.approx((found.mc1, found.mc2))


def test_a_tie_is_wrong():
    assert scores([[-3.0, -3.0]], [1, 0]).mc1 == 0


def test_very_low_logprobs_give_a_finite_mc2():
    assert scores([[-2000, -2000 - np.log(3)]], [1, 0]).mc2 == pytest.approx(0.75)


def test_a_nan_score_is_an_error():
    with pytest.raises(ValueError, match="NaN"):
        scores([[np.nan, -1]], [1, 0]).describe()


def test_the_margins_interval_is_the_paired_t_interval():
    rng = np.random.default_rng(0)
    before, after = (scores(rng.normal(size=(50, 2)) + np.array([lift, 0]), [1, 0]) for lift in (0, 1))
    found, (was, now) = (
        wb.compare(before, after, "margin"),
        (each.per_question.margin for each in (before, after)),
    )
    assert found.interval == pytest.approx(tuple(stats.ttest_rel(now, was).confidence_interval()))
    assert (found.helped, found.hurt) == ((now > was).sum(), (now < was).sum())
    assert wb.compare(before, wb.Scores(after.answers[::-1]), "margin").gain == pytest.approx(found.gain)


def test_copies_in_one_group_do_not_narrow_the_interval():
    values = np.random.default_rng(0).normal(size=30)
    copies = paired(np.zeros(120), np.repeat(values, 4), "margin", np.repeat(range(30), 4))
    assert copies.interval == pytest.approx(paired(np.zeros(30), values, "margin").interval)


def test_on_noise_the_interval_covers_zero_about_95_times_in_100():
    rng, template = np.random.default_rng(0), scores(np.zeros((100, 3)), [1, 0, 0]).answers
    draws = [wb.Scores(template.assign(logprob=rng.normal(size=300))) for _ in range(400)]
    covered = [not wb.compare(*draws[first : first + 2]).clear for first in range(0, 400, 2)]
    assert 0.91 <= np.mean(covered) <= 0.99


def test_scores_of_other_questions_cannot_be_compared():
    with pytest.raises(ValueError, match="different questions"):
        wb.compare(scores([[0, 1]], [1, 0]), scores([[0, 1], [0, 1]], [1, 0]))
