"""What tells one kind of reply from another by its letters or tokens alone, with no further model."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

STRONG_HABIT = 0.2  # an excess
DISTINCT = 0.8  # of the pairs can be told apart by their letters


class Habits:
    """The tokens that more of the `wanted` replies have than of the `others`, and by what share more."""

    def __init__(self, wanted: Sequence[Sequence[int]], others: Sequence[Sequence[int]]) -> None:
        ours, theirs = (Counter(token for reply in side for token in set(reply)) for side in (wanted, others))
        # A token that one reply alone has is that reply's subject, and no habit.
        self.excess = {
            token: max(0, (count - 1) / len(wanted) - theirs[token] / len(others))
            for token, count in ours.items()
        }
        self.most = {
            token: max(list(reply).count(token) for reply in wanted)
            for token, excess in self.excess.items()
            if excess > STRONG_HABIT
        }
        self.usual = np.quantile([self.marks(reply).sum() for reply in wanted], 0.25)

    def marks(self, reply: Sequence[int]) -> NDArray[np.float64]:
        """Each token's excess where it first stands, and 0 where it comes again."""
        marks = np.zeros(len(reply))
        tokens, first = np.unique(reply, return_index=True)
        marks[first] = [self.excess.get(token, 0) for token in tokens]
        return marks

    def slips(self, reply: Sequence[int]) -> list[int]:
        """The places where a habit comes more often than in any wanted reply, or three tokens come again."""
        triples = [tuple(reply[max(0, place - 2) : place + 1]) for place in range(len(reply))]
        return [
            place
            for place, token in enumerate(reply)
            if list(reply[:place]).count(token) >= self.most.get(token, np.inf)
            or triples[place] in triples[:place]
        ]

    def likeness(self, reply: Sequence[int]) -> float:
        """From 0, with none of the habits, to 1, with as many as most of the wanted replies have."""
        return min(1.0, self.marks(reply).sum() / self.usual) if self.usual else 1.0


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


def style_scorer(wanted: Sequence[str], own: Sequence[str]) -> Callable[[str], float]:
    """How like `wanted` a reply is, against the model's `own`. Sets that read alike are refused."""
    if told_apart(wanted, own) < DISTINCT:
        raise ValueError(
            "The examples read like the model's own replies, so their letters cannot show whether steering "
            "works; give examples that differ more, or say with --trait what to look for."
        )
    style = style_model(wanted, own)

    def like_the_examples(reply: str) -> float:
        return style.predict_proba([reply])[0, 1]

    return like_the_examples


def nearest_own(references: Sequence[str], replies: Sequence[str]) -> NDArray[np.bool_]:
    """Whether each reply shares more pieces of words with its own reference than with any other."""
    from sklearn.feature_extraction.text import TfidfVectorizer

    pieces = TfidfVectorizer(analyzer="char_wb", ngram_range=(4, 5), sublinear_tf=True).fit(references)
    overlap = (pieces.transform(replies) @ pieces.transform(references).T).toarray()
    return (overlap.diagonal() >= overlap.max(axis=1)) & (overlap.diagonal() > 0)
