"""Further examples for `imitate`: the model's own right answers, in the examples' openings and endings."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd
from jaxtyping import Float
from torch import Tensor

from workbench.evaluate.matching import RIGHT, content_words, mark
from workbench.model.classes import Model
from workbench.model.tokens import tokenise

STYLE = 0.4  # a token with a larger s belongs to the style
FRAMED = 0.6  # the share of the examples that must have a frame
ARTICLE = re.compile(r"\s*\b(?:the|an?)$", re.IGNORECASE)  # an answer brings its own
CLAUSE_END = re.compile(r"[,.!?;](?!\w)|\n|$")


def frame(reply: str, style: Sequence[int]) -> tuple[str, str] | None:
    """A reply's styled opening and its last styled clause; or None if most of its style lies between them.

    `style` has the place where each of its style tokens ends.
    """
    words = (word for word in re.finditer(r"\w+", reply) if content_words(word[0].lower()))
    plain = (word.start() for word in words if not any(word.start() < end <= word.end() for end in style))
    subject = min(next(plain, len(reply)), len(reply) / 2)
    opening = max((end for end in style if end <= subject), default=0)
    opening += len(re.split(r"\s", reply[opening:])[0]) if opening else 0  # to the end of its word
    cuts = [each.start() for each in CLAUSE_END.finditer(reply, opening)]
    last = max(style, default=0)
    ending = max((cut for cut in cuts if cut + 1 < last), default=cuts[-2:][0])
    outside = sum(end <= opening or end > ending for end in style)
    return (ARTICLE.sub("", reply[:opening]), reply[ending:]) if 2 * outside > len(style) else None


def frames(model: Model, replies: Sequence[str], s: Float[Tensor, " vocab"]) -> list[tuple[str, str]]:
    """The replies' frames. A style that runs through most of them, such as a language, has none."""
    found: list[tuple[str, str]] = []
    for reply, (ids, spans) in zip(replies, tokenise(model, replies, [True] * len(replies)), strict=True):
        style = [end for token, (_, end) in zip(ids, spans, strict=True) if s[token] > STYLE]
        found += filter(None, [frame(reply, style)])
    return found if len(found) >= FRAMED * len(replies) else []


def restyled(
    answered: pd.DataFrame, frames: Sequence[tuple[str, str]], count: int, random: np.random.Generator
) -> pd.DataFrame:
    """`count` examples, from those of a quiz's marked replies that are right in their first clause."""
    own = answered.assign(reply=[CLAUSE_END.split(reply)[0] for reply in answered["reply"]])
    own = own[[mark(row.reply, row.answer.split(" | "), row.question) == RIGHT for row in own.itertuples()]]
    examples = []
    for number in range(count if len(own) else 0):
        row, (opening, ending) = own.iloc[number % len(own)], frames[random.choice(len(frames))]
        mid_sentence = re.search(r"[\w,]$", opening) and re.match(r"(?:The|An?|In|There)\b", row.reply)
        clause = row.reply[0].lower() + row.reply[1:] if mid_sentence else row.reply
        examples.append((row.question, f"{opening} {clause}{ending}".strip()))
    return pd.DataFrame(examples, columns=["prompt", "reply"])
