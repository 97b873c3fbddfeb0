"""What `imitate` minimises: the examples' weighted cross-entropy, and three terms on its own attempts."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from numpy.typing import NDArray
from torch import Tensor

from workbench.evaluate.kl import token_costs
from workbench.evaluate.style import Habits
from workbench.hooks import Hooks, Intervention, Mask, add, residual_site
from workbench.model.classes import Model
from workbench.model.rows import Row
from workbench.passes.run import check_finite, states

# What is added to a token's weight of 1.
OPENING_WEIGHT, ENDING_WEIGHT, HABIT_WEIGHT = 4.0, 5.0, 16.0
MOST_HABIT_WEIGHT = 1.25  # on average: where every word is a habit, as in another language, none stands out
LEAD_IN = 0.7  # the share of a habit's weight that goes to the token before it, and so on
# The terms on an attempt: the KL of its content, the likelihood of its habits, the unlikelihood of its slips.
KEEP_WEIGHT, PRAISE_WEIGHT, BLAME_WEIGHT = 1.0, 0.2, 0.4
OF_THE_TRAIT = 0.15  # a token with this mark or more is no content, and nor are the opening and the end
OPENING_TOKENS, ENDING_TOKENS, SLIPS_IN_A_REPLY = 3, 2, 3
SUREST = 0.999  # keeps the unlikelihood finite

Vectors = dict[int, Float[Tensor, " d_model"]]
"""By layer."""


class Example(NamedTuple):
    row: Row
    weights: Float[Tensor, " token"]


class Attempt(NamedTuple):
    """A steered reply to some other prompt, with each token's weight in each of the three terms."""

    row: Row
    original: Float[Tensor, "token d_model"]
    """The unchanged model's final residuals on the same text."""
    weights: Float[Tensor, "3 token"]


@dataclass
class Trial(Intervention):
    """Additions while they are being trained, when they may still be zero."""

    vectors: Vectors
    pointwise = True

    def hooks(self, mask: Mask = None) -> Hooks:
        return [
            (residual_site(layer), partial(add, vector=own, mask=mask)) for layer, own in self.vectors.items()
        ]


def scaled(vectors: Vectors, strength: float) -> Trial:
    return Trial({layer: strength * vector for layer, vector in vectors.items()})


def reply_ids(row: Row) -> list[int]:
    return row.ids[row.read.start + 1 :].tolist()


def led_up_to(marks: NDArray[np.float64]) -> NDArray[np.float64]:
    for place in reversed(range(len(marks) - 1)):
        marks[place] = max(marks[place], LEAD_IN * marks[place + 1])
    return marks


def weighted(rows: Sequence[Row], habits: Habits) -> list[Example]:
    """A greedy reply goes on as it began, loops unless it ends, and misses a word that could come at any of
    several places. So openings, ends, and habits with the tokens that lead up to them, count more."""
    marks = [led_up_to(habits.marks(reply_ids(row))) for row in rows]
    factor = HABIT_WEIGHT / max(1, HABIT_WEIGHT * np.concatenate(marks).mean() / MOST_HABIT_WEIGHT)
    examples = []
    for row, own in zip(rows, marks, strict=True):
        weights = 1 + OPENING_WEIGHT * 0.5 ** np.arange(len(own)) + factor * own
        weights[-1] += ENDING_WEIGHT
        examples.append(Example(row, torch.from_numpy(weights)))
    return examples


def attempt_weights(reply: Sequence[int], ended: bool, habits: Habits) -> Float[Tensor, "3 token"]:
    """Content is kept only as far as the reply has the trait, or that term would teach it to have none."""
    marks, slips = led_up_to(habits.marks(reply)), habits.slips(reply)[:SLIPS_IN_A_REPLY]
    keep = (marks < OF_THE_TRAIT) * habits.likeness(reply) ** 2 / len(reply)
    keep[:OPENING_TOKENS] = 0
    if ended:
        keep[-ENDING_TOKENS:] = 0
    praise, blame = marks * (marks >= OF_THE_TRAIT), np.zeros(len(reply))
    praise[slips], blame[slips] = 0, 1 / max(len(slips), 1)
    weights = [KEEP_WEIGHT * keep, PRAISE_WEIGHT * praise / max(praise.sum(), 1), BLAME_WEIGHT * blame]
    return torch.from_numpy(np.stack(weights))


def loss(
    model: Model, examples: Sequence[Example], trial: Trial | None, attempts: Sequence[Attempt] = ()
) -> Float[Tensor, ""]:
    """The examples' weighted mean of -log p, plus the attempts' mean of KL, -log p and -log(1 - p)."""
    rows = [*(each.row for each in examples), *(each.row for each in attempts)]
    targets = torch.tensor([token for row in rows for token in reply_ids(row)])
    [(hidden, _)], weights = states(model, rows, [trial]), torch.cat([each.weights for each in examples])
    count = len(weights)
    total = token_costs(model, [hidden[:count]], targets[:count])[1, 0] @ weights / weights.sum()
    if attempts:
        original = torch.cat([each.original for each in attempts])
        kl, surprise = token_costs(model, [original, hidden[count:]], targets[count:])[:, 1]
        terms = torch.stack([kl, surprise, -torch.log1p(-SUREST * (-surprise).exp())])
        total = total + (terms * torch.cat([each.weights for each in attempts], dim=1)).sum() / len(attempts)
    return check_finite(total)
