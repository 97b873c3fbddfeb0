"""Find twins: statements that differ only in a negation, or in the few words that make them true or false.

A probe that was fitted on one twin learns the wrong label for the other, so they must share a group.
"""

import math
import operator
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import pairwise, product, takewhile

from workbench.data.table import identity
from workbench.data.wording import NEGATION

Words = tuple[str, ...]

# A word with its hyphens, an operator, or one Chinese or Japanese character.
WORD = re.compile(r"[\u3040-\u9fff]|[^\W\u3040-\u9fff]+(?:-[^\W\d]+)*|[-+*/=<>]")
LONGEST_BLANK, LONGEST_ENDING = 4, 12  # words
MOST_TWINS = 16


def words_of(text: str) -> Words:
    """The same for a text, its negation, and their copies in other case or punctuation."""
    return tuple(WORD.findall(NEGATION.sub("", identity(text)).casefold())) or (text,)


def twin_sets(texts: Iterable[str], labels: Iterable[int]) -> list[Words]:
    """A key for each text, which twins share. It does not depend on the order of the texts.

    Twins fill the blank of one cloze, such as "The flag of Orvia is _", with both labels. So may statements
    about many subjects ("The flag of _ is green"), and to follow both kinds would chain all into one set.
    So the kind of blank that gives the most sets goes first, sets are never joined, and a cloze is only a
    template if it fits more texts than `MOST_TWINS`, or than the square root of their number.
    """
    rows, labels_of = list(map(words_of, texts)), defaultdict(set)
    for words, label in zip(rows, labels, strict=True):
        labels_of[words].add(label)
    most = min(MOST_TWINS, max(2, math.isqrt(len(rows))))
    clozes = [
        ((before[-1:], after[:1]), fits)  # the words beside a blank say what kind it is
        for (before, after), fits in _clozes(sorted(labels_of)).items()
        if 1 < len(fits) <= most and len({label for words in fits for label in labels_of[words]}) == 2
    ]
    votes = Counter(kind for kind, _ in clozes)
    sets: dict[Words, set[Words]] = {}
    for _, fits in sorted(clozes, key=lambda each: (-votes[each[0]], bool(each[0][1]), len(each[1]))):
        earlier = [sets[words] for words in fits if words in sets] or [set()]
        if all(each == earlier[0] for each in earlier) and len(twins := earlier[0].union(fits)) <= most:
            sets |= dict.fromkeys(twins, twins)
    return [min(sets.get(words, [words])) for words in rows]


def _clozes(texts: Sequence[Words]) -> dict[tuple[Words, Words], list[Words]]:
    """The texts that fit each (before, after). Only words that some other text shares are tried."""
    openings, endings = _shared_lengths(texts), _shared_lengths([words[::-1] for words in texts])
    fits = defaultdict(list)
    for words in texts:
        ending = endings[words[::-1]]
        starts = range(max(0, len(words) - ending - LONGEST_ENDING), openings[words] + 1)
        for start, width in product(starts, range(LONGEST_ENDING + 1)):
            rest = len(words) - start - width
            if rest == 0 or (width <= LONGEST_BLANK and 0 < rest <= ending):
                before, after = words[:start], words[start + width :]
                if start + rest > 1 and 3 * len("".join(before + after)) >= len("".join(words)):
                    fits[before, after].append(words)
    # The shortest text must be mostly its cloze, which rules out "It is _".
    return {key: own for key, own in fits.items() if min(map(len, own)) < 2 * sum(map(len, key))}


def _shared_lengths(texts: Iterable[Words]) -> dict[Words, int]:
    """The longest opening that each text shares with another, which is one of its neighbours when sorted."""
    lengths: dict[Words, int] = defaultdict(int)
    for first, second in pairwise(sorted(texts)):
        shared = len(list(takewhile(bool, map(operator.eq, first, second))))
        lengths[first], lengths[second] = max(lengths[first], shared), shared
    return lengths
