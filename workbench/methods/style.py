"""The style of `imitate`'s examples: which tokens carry it, and how strongly to apply it."""

from collections.abc import Sequence

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from workbench.data import Prompt
from workbench.data.quiz import QuizQuestions
from workbench.evaluate.arms import BASE, Arm
from workbench.evaluate.quiz import marked_replies
from workbench.evaluate.replies import fluent
from workbench.hooks import Intervention
from workbench.model.classes import Model, logits
from workbench.model.rows import Row
from workbench.model.tokens import encode
from workbench.passes.run import check_finite, states

CHECKED_TOKENS = 24
OWN_WORDS = 0.97  # examples are refused if this share of their tokens is the model's own first choice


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
