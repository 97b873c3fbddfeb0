"""The style of `imitate`'s examples: which tokens carry it, how to put it on answers, and how to score it."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from workbench.data import Prompt
from workbench.data.quiz import QuizQuestions
from workbench.evaluate.arms import BASE, Arm
from workbench.evaluate.matching import RIGHT, content_words, mark
from workbench.evaluate.quiz import marked_replies
from workbench.evaluate.replies import fluent
from workbench.hooks import Intervention
from workbench.model.classes import Model, logits
from workbench.model.rows import Row
from workbench.model.tokens import encode, tokenise
from workbench.passes.run import check_finite, states

FEWEST_RESTYLED = 72
CLAUSE_TOKENS, CHECKED_TOKENS = 14, 24
OWN_WORDS = 0.97  # examples are refused if this share of their tokens is the model's own first choice
STYLE = 0.4  # a token with a larger s belongs to the style
FRAMED = 0.6  # the share of the examples that must have a frame
ARTICLE = re.compile(r"\s*\b(?:the|an?)$", re.IGNORECASE)  # an answer brings its own
CLAUSE_END = re.compile(r"[,.!?;](?!\w)|\n|$")


def style_shares(
    replies: Sequence[Int[Tensor, " token"]], expected: Float[Tensor, " vocab"]
) -> Float[Tensor, " vocab"]:
    """s = (1 - expected / count) (1 - 1 / replies): the share of a token's uses that p0 does not explain.

    The second factor is 0 for a word that a single reply has, which is that reply's subject and no style.
    """
    count = torch.cat(list(replies)).bincount(minlength=len(expected))
    having = torch.cat([reply.unique() for reply in replies]).bincount(minlength=len(expected))
    return (1 - expected / count.clamp(min=1)).clamp(min=0) * (1 - 1 / having.clamp(min=1))


@torch.no_grad()
def measured_style(model: Model, rows: Sequence[Row]) -> Float[Tensor, " vocab"]:
    """s, from one pass of the unchanged model. Examples that it would have written itself are refused."""
    [(hidden, _)], replies, expected, own = states(model, rows), list(map(reply_ids, rows)), [], []
    for reply, part in zip(replies, hidden.split(list(map(len, replies))), strict=True):
        p0 = check_finite(logits(model, part)).float().softmax(dim=-1).cpu()
        expected.append(p0.sum(dim=0))
        own += (p0.argmax(dim=-1) == reply)[:-1].tolist()
    if np.mean(own) >= OWN_WORDS:
        raise ValueError(
            "The examples do not differ from the model's own replies, so there is nothing to learn; give "
            "replies that are written as you want it to write."
        )
    return style_shares(replies, torch.stack(expected).sum(dim=0))


def reply_ids(row: Row) -> Int[Tensor, " token"]:
    return torch.from_numpy(row.ids[row.read.start + 1 : row.read.stop + 1]).long()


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


def restyled_answers(
    model: Model,
    questions: QuizQuestions,
    prompt: Prompt,
    frames: Sequence[tuple[str, str]],
    count: int,
    random: np.random.Generator,
) -> pd.DataFrame:
    """At least `count` examples, from the model's replies that are right in their first clause; or none."""
    if not frames:
        return pd.DataFrame()
    answered = marked_replies(model, questions, {BASE: Arm()}, prompt, CLAUSE_TOKENS)
    own = answered.assign(reply=[CLAUSE_END.split(reply)[0] for reply in answered["reply"]])
    own = own[[mark(row.reply, row.answer.split(" | "), row.question) == RIGHT for row in own.itertuples()]]
    examples = []
    for number in range(max(count, FEWEST_RESTYLED) if len(own) else 0):
        row, (opening, ending) = own.iloc[number % len(own)], frames[random.choice(len(frames))]
        mid_sentence = re.search(r"[\w,]$", opening) and re.match(r"(?:The|An?|In|There)\b", row.reply)
        clause = row.reply[0].lower() + row.reply[1:] if mid_sentence else row.reply
        examples.append((row.question, f"{opening} {clause}{ending}".strip()))
    return pd.DataFrame(examples, columns=["prompt", "reply"])


def best_strength(
    model: Model,
    trained: Intervention,
    strengths: Sequence[float],
    questions: QuizQuestions,
    prompt: Prompt,
    s: Float[Tensor, " vocab"],
    examples: Sequence[Row],
) -> float:
    """A fluent reply counts by its style, up to what most examples have, and ten times as much if right."""
    enough = np.quantile([s[reply_ids(row)[:-1].unique()].sum() for row in examples], 0.25)

    def score(strength: float) -> float:
        replies = marked_replies(model, questions, {BASE: Arm(trained * strength)}, prompt, CHECKED_TOKENS)
        worth = list(map(fluent, replies["question"], replies["reply"])) * (1 + 9 * replies["right"])
        style = [float(s[np.unique(ids)].sum()) for ids in encode(model, list(replies["reply"]), chat=True)]
        return np.minimum(style, enough) @ worth

    return float(max(strengths, key=score))
