"""What tells one kind of reply from another by its letters or tokens alone, with no further model."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

STRONG_EXCESS = 0.2  # a token with a larger excess can be overused
DISTINCT = 0.8  # the share of pairs that their letters must tell apart


class StyleTokens:
    """The tokens that mark a style. A token's excess is the share of `wanted` replies that have it, less
    that of the `others`."""

    def __init__(self, wanted: Sequence[Sequence[int]], others: Sequence[Sequence[int]]) -> None:
        ours, theirs = (Counter(token for reply in side for token in set(reply)) for side in (wanted, others))
        # One reply is discounted, since a token that only one has is that reply's subject and no style.
        self.excess = {
            token: max(0, (count - 1) / len(wanted) - theirs[token] / len(others))
            for token, count in ours.items()
        }
        self.most_uses = {
            token: max(list(reply).count(token) for reply in wanted)
            for token, excess in self.excess.items()
            if excess > STRONG_EXCESS
        }
        self.lower_quartile = np.quantile([self.excesses(reply).sum() for reply in wanted], 0.25)

    def excesses(self, reply: Sequence[int]) -> NDArray[np.float64]:
        """Each token's excess where it first stands, and 0 where it comes again."""
        found = np.zeros(len(reply))
        tokens, first = np.unique(reply, return_index=True)
        found[first] = [self.excess.get(token, 0) for token in tokens]
        return found

    def repeats(self, reply: Sequence[int]) -> list[int]:
        """The positions where a style token is used more than in any wanted reply, or a trigram recurs."""
        trigrams = [tuple(reply[max(0, place - 2) : place + 1]) for place in range(len(reply))]
        return [
            place
            for place, token in enumerate(reply)
            if list(reply[:place]).count(token) >= self.most_uses.get(token, np.inf)
            or trigrams[place] in trigrams[:place]
        ]

    def score(self, reply: Sequence[int]) -> float:
        """From 0, with no style token, to 1, with as many as three in four of the wanted replies have."""
        return min(1.0, self.excesses(reply).sum() / self.lower_quartile) if self.lower_quartile else 1.0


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
