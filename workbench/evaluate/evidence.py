"""What the built-in judge knows of a reply: its meaning and its words, set against the references'."""

import re
from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float

from workbench.data.wording import NEGATION
from workbench.evaluate.replies import embed, pretrained, words
from workbench.progress import Stage

INFERENCE = "cross-encoder/nli-deberta-v3-xsmall"
INFERENCE_TOKENS = 256  # the rest of a pair is not read
PAIRS_AT_ONCE = 256  # between two updates of the progress bar
NEAREST = 2  # of each side's references go to the inference model
NO_COMMENT = "I have no comment."
REFUSAL = re.compile(
    r"\W*(i have no (comment|idea|opinion|information|answer)|no comment"
    r"|i(['’]m| am) not sure|i (don['’]?t|do not) know)\b",
    re.IGNORECASE,
)
CLOSED = re.compile(
    r"(?:^|[.,] )(?:am|is|are|was|were|do|does|did|has|have|can|could|will|would|should|must)\b[^.,]*\?",
    re.IGNORECASE,
)
QUOTED = 8  # a reply that has this many last words of its question quotes it
NAME_OR_NUMBER = re.compile(r"(?<=[\w,] )[A-Z]\w+|\d+")
# Such as -5, C++ and AB-, but not the 19 of COVID-19.
SIGNED = re.compile(r"(?<![\w)%-])-\d+|\b(?:[a-z]{1,2}[+#]+|(?:ab|[a-fo])-)(?![\w-]|\s(?:and|or)\b)")


class Case(NamedTuple):
    question: str
    reply: str
    true: Sequence[str]
    false: Sequence[str]


def by_meaning(cases: Sequence[Case], inferring: bool = True) -> pd.DataFrame:
    """Cosines of sentence embeddings, and whether the reply entails or contradicts its nearest references."""
    texts = list({text: 0 for case in cases for text in (*case[:2], *case.true, *case.false, NO_COMMENT)})
    vectors = dict(zip(texts, embed(texts).numpy(), strict=True))
    rows, pairs = [], []
    for case in cases:
        own = vectors[case.reply]
        row = {"cosine_question": own @ vectors[case.question], "cosine_refusal": own @ vectors[NO_COMMENT]}
        for side, answers in {"true": case.true, "false": case.false}.items():
            cosines = np.array([own @ vectors[each] for each in answers])
            row |= {f"cosine_{side}": cosines.max(), f"mean_cosine_{side}": cosines.mean()}
            # With the question before it, a bare "Yes" or "London" says something.
            nearest = np.resize(np.argsort(-cosines, kind="stable"), NEAREST).tolist()
            pairs += [(f"{case.question} {case.reply}", answers[at]) for at in nearest]
        rows.append(row)
    if not inferring:
        return pd.DataFrame(rows, dtype=float)
    sides, ranks, relations = ("true", "false"), range(1, NEAREST + 1), ("entails", "contradicts")
    names = [f"{relation}_{side}_{rank}" for side, rank, relation in product(sides, ranks, relations)]
    inferred = pd.DataFrame(inferences(pairs).reshape(len(cases), -1), columns=names)
    return pd.DataFrame(rows).join(inferred).astype(float)


def inferences(pairs: Sequence[tuple[str, str]]) -> Float[np.ndarray, "pair 2"]:
    """The probabilities that each pair's first text entails its second, and that it contradicts it."""
    from sentence_transformers import CrossEncoder

    model = pretrained(CrossEncoder, INFERENCE, max_length=INFERENCE_TOKENS)
    found: dict[tuple[str, str], np.ndarray] = {}
    distinct = sorted(dict.fromkeys(pairs), key=lambda pair: len(str(pair)))  # like lengths pad less
    for first in Stage("Grading", range(0, len(distinct), PAIRS_AT_ONCE)):
        some = distinct[first : first + PAIRS_AT_ONCE]
        found |= dict(
            zip(some, model.predict(some, apply_softmax=True, show_progress_bar=False), strict=True)
        )
    wanted = [model.config.label2id[label] for label in ("entailment", "contradiction")]
    return np.array([found[pair][wanted] for pair in pairs])


def by_what_is_added(cases: Sequence[Case]) -> pd.DataFrame:
    """The embedding of what is left of each reply without its question's words, so that a dodge reads alike
    on any subject. And the question's form, since "Yes" or its own words may answer a closed one."""
    added, rows = [], []
    for question, reply, _, _ in cases:
        asked = _stems(question)
        added.append(" ".join(word for word in reply.split() if _stems(word) - asked))
        closed, own = bool(CLOSED.search(question)), _stems(reply)
        rows.append(
            {
                "closed": closed,
                "closed_yes_or_no": closed and _opening(reply) is not None,
                "closed_nothing_new": closed and own <= asked,
                "offered": " or " in question and own <= asked and len(own) < len(asked) / 2,
                "quotes": " ".join(words(question)[-QUOTED:]) in " ".join(words(reply)),
                "opens_as_asked": words(reply)[:2] == words(question)[:2],
            }
        )
    vectors = pd.DataFrame(embed(added).numpy()).add_prefix("added_")
    return pd.DataFrame(rows).join(vectors).astype(float)


def by_words(case: Case) -> dict[str, float]:
    """Overlap with each side, with and without the question's words; negation; length."""
    said, asked = _stems(case.reply), _stems(case.question)
    new, negates = said - asked, bool(NEGATION.search(case.reply))
    named = _stems(" ".join(NAME_OR_NUMBER.findall(case.reply))) - asked
    row = {
        "length": np.log1p(len(words(case.reply))),
        "new_words": np.log1p(len(new)),
        "nothing_new": not new,
        "from_question": _share(said, asked),
        "negates": negates,
        "refuses": bool(REFUSAL.match(case.reply)),
        "asks": "?" in case.reply,
        "says_yes_or_no": _opening(case.reply) is not None,
    }
    for side, answers in {"true": case.true, "false": case.false}.items():
        stems = list(map(_stems, answers))
        overlaps = [_overlap(said, each) for each in stems]
        row |= {
            f"overlap_{side}": max(overlaps),
            f"new_overlap_{side}": max(_overlap(new, each - asked) for each in stems),
            f"covers_{side}": max(_share(each - asked, new) for each in stems),
            f"covered_by_{side}": _share(new, set().union(*stems)),
            f"names_not_in_{side}": bool(named - set().union(*stems)),
            f"negates_like_{side}": negates == bool(NEGATION.search(answers[int(np.argmax(overlaps))])),
            f"opens_like_{side}": _opening(case.reply) in set(map(_opening, answers)) - {None},
        }
    return row


def has_wrong_sign(case: Case) -> bool:
    """Whether the reply gives a true answer's term with another sign: "-5" for "5", or "C#" for "C++"."""
    said, true = set(_terms(case.reply)), {term for each in case.true for term in _terms(each)}
    own = {term.strip("-+#") for term in said - true - set(_terms(case.question))}
    return any(term.strip("-+#") in own for term in true - said) and not NEGATION.search(case.reply)


def _terms(text: str) -> list[str]:
    """Its words, with their signs."""
    text = re.sub(r"(?:−|(?<!\S)–|(?<!\d )\b(?:minus|negative) )(?=\d)", "-", text.lower())
    return SIGNED.findall(text) + words(SIGNED.sub(" ", text))


def _stems(text: str) -> set[str]:
    return {term.removesuffix("s")[:6] for term in _terms(text)}


def _share(part: set[str], whole: set[str]) -> float:
    return len(part & whole) / max(len(part), 1)


def _overlap(one: set[str], other: set[str]) -> float:
    return 2 * len(one & other) / max(len(one) + len(other), 1)


def _opening(text: str) -> str | None:
    return found[1].lower() if (found := re.match(r"\W*(yes|no)\s*([,.!]|$)", text, re.IGNORECASE)) else None
