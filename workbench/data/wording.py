"""Text-only baselines: how well the label can be told with no model, and without reading the question."""

import re
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from workbench.data.sets import Questions, Statements
from workbench.data.splits import digest, fold_groups

Labelled = Questions | Statements

NEGATION = re.compile(
    r"\b(?:no|not|never|none|nothing|nobody|nowhere|neither|nor|cannot)\b|n['’]t\b", re.IGNORECASE
)
JITTER = 1e-3  # far below one character or one negation, and still visible in float32


def labelled_texts(data: Labelled) -> list[str]:
    """The answers or the statements, one per row."""
    return data.frame["answer" if isinstance(data, Questions) else "statement"].tolist()


def has_negation(texts: Iterable[str]) -> NDArray[np.bool_]:
    """Whether each text holds an English negation word."""
    return np.array([NEGATION.search(text) is not None for text in texts], dtype=bool)


def wording_logits(train: Labelled, test: Labelled) -> NDArray[np.float64]:
    """One logit per test row, from a logistic regression on the TF-IDF of words and word pairs."""
    return fit_and_score(labelled_texts(train), train.frame["label"].to_numpy(), labelled_texts(test))


def cross_fitted_logits(data: Labelled, folds: int = 5, seed: int = 0) -> NDArray[np.float64]:
    """One logit per row, each from a wording model that never saw the row's group."""
    groups, labels = data.frame["group"], data.frame["label"].to_numpy()
    tested_in = fold_groups(groups, min(folds, max(groups.nunique(), 2)), seed)
    texts = np.array(labelled_texts(data), dtype=object)
    logits = np.zeros(len(texts))
    for fold in np.unique(tested_in):
        held = tested_in == fold
        logits[held] = fit_and_score(texts[~held].tolist(), labels[~held], texts[held].tolist())
    return logits


def baseline_scores(train: Labelled, test: Labelled) -> dict[str, NDArray[np.float64]]:
    """One score per test row, higher for "true", from negation, from length and from wording."""
    wording, texts = wording_logits(train, test), labelled_texts(test)
    lengths = train.frame.assign(length=list(map(len, labelled_texts(train))))
    if isinstance(train, Questions):  # answers compete only with those of their own question
        lengths["length"] -= lengths.groupby("id")["length"].transform("mean")
    false, true = lengths.groupby("label")["length"].mean()
    return {
        "negation": has_negation(texts) + tie_breaks(test, "negation"),
        "length": (1 if true >= false else -1) * np.array(list(map(len, texts))) + tie_breaks(test, "length"),
        "wording": wording,
    }


def tie_breaks(data: Labelled, purpose: str) -> NDArray[np.float64]:
    """Tiny random scores that follow each row's text, because the true answer is often listed first."""
    rows = zip(data.frame["id"], labelled_texts(data), strict=True)
    return JITTER * np.array([int(digest(purpose, *row), 16) / 16**16 for row in rows])


def fit_and_score(train: list[str], labels: NDArray[np.int64], test: list[str]) -> NDArray[np.float64]:
    """The wording model's logits for the texts `test`, after fitting on `train` and their labels."""
    from sklearn.feature_extraction.text import TfidfVectorizer  # a second to import, so only when needed
    from sklearn.linear_model import LogisticRegression

    if len(np.unique(labels)) < 2:
        raise ValueError("The text-only baselines need true and false rows to train on; add both kinds.")
    vectorizer = TfidfVectorizer(ngram_range=(1, 2))
    if not test or not any(map(vectorizer.build_analyzer(), train)):
        return np.zeros(len(test))  # answers such as "(A)" and "(B)" hold no word to learn from
    model = LogisticRegression().fit(vectorizer.fit_transform(train), labels)
    return model.decision_function(vectorizer.transform(test))
