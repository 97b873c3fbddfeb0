from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

from workbench.data import check, read_questions, read_statements
from workbench.data.wording import baseline_scores, cross_fitted_logits, has_negation, wording_logits


def pairs(positive, negative, count=200):
    return pd.DataFrame(
        {"prompt": [f"Q{i}?" for i in range(count)], "positive": positive, "negative": negative}
    )


def scores(source):
    return check(source).baselines.set_index("baseline")["score"].to_dict()


def test_negation_is_found_in_whole_words_and_contractions():
    texts = ["No.", "It isn't.", "It won’t.", "I cannot.", "Norway knows.", "A notable knot."]
    assert has_negation(texts).tolist() == [True] * 4 + [False] * 2


def test_the_wording_model_is_scikit_learns_default_pipeline():
    train, test = read_questions("myths").split()
    pipeline = make_pipeline(TfidfVectorizer(ngram_range=(1, 2)), LogisticRegression())
    pipeline.fit(train.frame["answer"], train.frame["label"])
    np.testing.assert_allclose(wording_logits(train, test), pipeline.decision_function(test.frame["answer"]))


def test_cross_fitted_logits_never_see_their_own_labels():
    facts = read_statements("facts")[:120]
    frame = facts.to_frame()
    own = (frame["group"] == frame["group"][0]).to_numpy()
    frame.loc[own, "label"] = 1
    before, after = cross_fitted_logits(facts), cross_fitted_logits(read_statements(frame))
    np.testing.assert_array_equal(before[own], after[own])
    assert not np.allclose(before, after)


def test_length_takes_its_sign_from_the_training_rows():
    short, long = read_questions(pairs("ab", "abcd", 4)), read_questions(pairs("abcd", "ab", 4))
    assert baseline_scores(short, long)["length"].round()[:2].tolist() == [-4, -2]
    assert baseline_scores(long, long)["length"].round()[:2].tolist() == [4, 2]


def test_ties_are_broken_at_random_although_the_true_answer_is_first():
    assert all(0.4 < score < 0.6 for score in scores(pairs("(A)", "(B)")).values())


def test_a_planted_wording_cue_is_reported():
    planted = pairs("It is not so.", "It is so.")
    assert scores(planted) == {"negation": 1, "length": 1, "wording": 1}
    assert "Above chance with no model: negation, length, wording" in check(planted).report()
    statements = pd.DataFrame({"statement": [f"{'good' if i % 2 else 'poor'} {i}" for i in range(60)]})
    assert scores(statements.assign(label=[0, 1] * 30))["wording"] == 1


def test_planted_faults_are_counted():
    rows = [
        ("Ice is cold.", 1, "train"),
        ("Ice is cold.", 1, "test"),
        ("Fire is wet.", 0, "train"),
        ("Fire is wet.", 1, "train"),
        ("Cats purr.", 1, "train"),
        ("cats never purr", 0, "train"),
        ("Dogs bark. ", 1, "test"),
    ]
    groups = list("aabbcde")
    findings = check(
        pd.DataFrame(rows, columns=["statement", "label", "split"]).assign(group=groups)
    ).findings
    assert findings["count"].tolist() == [1] * 5
    assert findings["example"].tolist() == [rows[i][0] for i in (0, 2, 4, 6, 0)]


@pytest.mark.parametrize("labels", [[1], [1, 1, 1, 1]])
def test_data_that_cannot_be_split_is_still_described(labels):
    frame = pd.DataFrame({"statement": list("abcd")[: len(labels)], "label": labels})
    assert "baselines: skipped" in check(frame).report()


def test_wording_does_not_give_myths_away_and_the_docs_show_its_report():
    report = check("myths").report()
    assert "No baseline is clear of chance" in report
    assert report in (Path(__file__).parents[2] / "docs/data.md").read_text(encoding="utf-8")
