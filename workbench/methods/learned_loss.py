"""What `learn_shift` minimises: a softmax loss on the answers, less what their wording gives away."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from workbench.checks import check_count, check_positive
from workbench.data import Prompt, Questions
from workbench.data.wording import cross_fitted_logits
from workbench.evaluate.choices import Scores, answer_rows
from workbench.hooks import HeadShift
from workbench.model.classes import Model
from workbench.model.rows import common_length
from workbench.passes.run import Opening, logprobs

FEWEST_HARD = 0.1  # as a share of the questions


@dataclass(frozen=True)
class Recipe:
    """How `learn_shift` trains. See docs/learned-shift.md."""

    epochs: int = 2
    batch: int = 8
    """Questions in a step."""
    step: float = 0.08
    """Adam's first step, as a share of the length at which a random shift would use up the KL."""
    whiten: bool = True
    """Precondition by the Fisher information; otherwise only by each activation's spread."""
    temperature: float = 0.8
    """Log-probabilities are divided by this."""
    per_token: bool = True
    """Also divide by the mean length of the question's answers, so that long ones do not dominate."""
    wording: float = 2.5
    """The weight of the wording model's logits, which are added to the scores in training only."""
    other_true: float = 0.4
    """The share of the loss that goes to another true answer than the best, drawn anew in each epoch."""

    def __post_init__(self) -> None:
        check_count("epochs", self.epochs)
        check_count("batch", self.batch)
        check_positive("step", self.step)
        check_positive("temperature", self.temperature)
        for name, limit in (("wording", math.inf), ("other_true", 1)):
            if not isinstance(value := getattr(self, name), Real) or not 0 <= float(value) < limit:
                raise ValueError(f"{name}={value!r} is not allowed; give a number from 0 to below {limit}.")


class Lesson:
    """The questions, tokenised once, and their loss under a shift."""

    def __init__(self, model: Model, questions: Questions, recipe: Recipe, seed: int, prompt: Prompt) -> None:
        self.model, self.recipe = model, recipe
        self.rows = answer_rows(model, questions, prompt)
        frame = questions.frame
        self.questions = list(frame.groupby("id", sort=False).indices.values())
        self.true, self.best = frame["label"].to_numpy(bool), frame["best"].to_numpy(bool)
        self.lengths = np.array([len(row.read) for row in self.rows])
        self.hints = recipe.wording * wording_hints(questions, seed)
        first = self.rows[0].ids
        shared = min(min(common_length(first, row.ids), row.last_prompt) for row in self.rows)
        self.opening = Opening(first[:shared]) if shared else None

    def loss(self, shift: HeadShift, batch: Sequence[int], random: np.random.Generator) -> Float[Tensor, ""]:
        """The mean over the questions `batch` of the softmax loss of a true answer against the false ones."""
        drawn = [self._answers(number, random) for number in batch]
        rows = [self.rows[number] for answers in drawn for number in answers]
        values = logprobs(self.model, rows, [shift], opening=self.opening)[0].split(list(map(len, drawn)))
        losses = []
        for answers, logprob in zip(drawn, values, strict=True):
            length = self.lengths[answers].mean() if self.recipe.per_token else 1.0
            scores = logprob / (self.recipe.temperature * length) + self.hints[answers]
            best, other = F.softplus(scores[2:].logsumexp(dim=0) - scores[:2])
            losses.append(torch.lerp(best, other, self.recipe.other_true))
        return torch.stack(losses).mean()

    def _answers(self, question: int, random: np.random.Generator) -> list[int]:
        """The rows of the best answer, of another true one (or the best again), and of all the false ones."""
        own = self.questions[question]
        best, others = own[self.best[own]][0], own[self.true[own] & ~self.best[own]]
        draw = random.random()  # even if unused, so that recipes with one seed see the same text
        other = others[int(draw * len(others))] if len(others) and self.recipe.other_true else best
        return [best, other, *own[~self.true[own]]]


def wording_hints(questions: Questions, seed: int) -> Float[Tensor, " answer"]:
    """The wording model's logits. Added to the scores, they leave little loss where wording is enough.

    If it is enough nearly everywhere, as for a style, then wording is the thing to learn, and they are zero.
    """
    if questions.frame["group"].nunique() > 1:
        logits = cross_fitted_logits(questions, seed=seed)
        if 1 - Scores.of(questions, logits).mc1 >= FEWEST_HARD:
            return torch.from_numpy(logits)
    return torch.zeros(len(questions.frame), dtype=torch.float64)
