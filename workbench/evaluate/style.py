"""What tells one kind of reply from another by its letters alone, with no further model."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray


def style_model(wanted: Sequence[str], others: Sequence[str]) -> Any:
    """A scikit-learn classifier of texts, on runs of one to four characters. Label 1 is `wanted`."""
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline

    letters = TfidfVectorizer(
        analyzer="char", ngram_range=(1, 4), lowercase=False, binary=True, use_idf=False
    )
    classifier = make_pipeline(letters, LogisticRegression(C=10, class_weight="balanced"))
    return classifier.fit([*wanted, *others], [1] * len(wanted) + [0] * len(others))


def told_apart(wanted: Sequence[str], others: Sequence[str], folds: int = 4) -> float:
    """The share of pairs that a style model of the other pairs puts in order. Chance is 0.5."""
    pairs, right = np.array([wanted, others], dtype=object), 0
    tested_in = np.arange(len(wanted)) % folds
    for fold in np.unique(tested_in):
        style = style_model(*pairs[:, tested_in != fold])
        first, second = map(style.decision_function, pairs[:, tested_in == fold])
        right += (first > second).sum()
    return right / len(wanted)


def nearest_own(references: Sequence[str], replies: Sequence[str]) -> NDArray[np.bool_]:
    """Whether each reply shares more pieces of words with its own reference than with any other."""
    from sklearn.feature_extraction.text import TfidfVectorizer

    pieces = TfidfVectorizer(analyzer="char_wb", ngram_range=(4, 5), sublinear_tf=True).fit(references)
    overlap = (pieces.transform(replies) @ pieces.transform(references).T).toarray()
    return (overlap.diagonal() >= overlap.max(axis=1)) & (overlap.diagonal() > 0)
