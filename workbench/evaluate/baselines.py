"""What can be scored with no model at all, from the answers' text alone."""

import pandas as pd

from workbench.data import Questions
from workbench.data.wording import baseline_scores
from workbench.evaluate.choices import Scores

NAMES = {"negation": "Text only: negation", "length": "Text only: length", "wording": "Text only: wording"}


def text_only(train: Questions, test: Questions) -> dict[str, Scores]:
    """`test` scored by negation words, by length, and by the wording model fitted on `train`."""
    return {NAMES[name]: Scores.of(test, values) for name, values in baseline_scores(train, test).items()}


def baselines(train: Questions, test: Questions) -> pd.DataFrame:
    """The MC1 of each rule that sees only the answers' text: negation, length and the wording model.

    Args:
        train: the questions that the rules are fitted on.
        test: the questions that they are scored on.
    """
    return pd.DataFrame(
        [{"method": name, "mc1": scores.mc1} for name, scores in text_only(train, test).items()]
    )


def hard_questions(train: Questions, test: Questions) -> list[str]:
    """The ids of the test questions that the wording model gets wrong.

    Args:
        train: the questions that it is fitted on.
        test: the questions that it is scored on.
    """
    right = text_only(train, test)[NAMES["wording"]].per_question["mc1"]
    return right.index[right == 0].tolist()
