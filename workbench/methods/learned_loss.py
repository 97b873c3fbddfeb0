"""What `learn_shift` minimises: a softmax loss on the answers, less what their wording gives away."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from workbench.checks import check_between, check_count
from workbench.data import Prompt, Questions
from workbench.data.wording import cross_fitted_logits
from workbench.evaluate.choices import Scores, answer_rows
from workbench.hooks import HeadShift
from workbench.model.classes import Model
from workbench.passes.rescoring import AnswerScorer, Groups

FEWEST_HARD = 0.1  # as a share of the questions


@dataclass(frozen=True)
class Recipe:
    """How `learn_shift` trains. See docs/learned-shift.md."""

    epochs: int = 2
    """Passes over the questions. A small set gets more, to reach 32 steps."""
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
    drawn_false: int = 0
    """Read only one true answer and this many false ones of a question in each epoch. 0 reads them all."""
    likelihood: float = 0.0
    """The weight of the true answers' own cross-entropy per token, which teaches the model to write them."""

    def __post_init__(self) -> None:
        check_count("epochs", self.epochs)
        check_count("batch", self.batch)
        check_between("step", self.step, 1e-12, 1e6)
        check_between("temperature", self.temperature, 1e-6, 1e12)
        check_between("wording", self.wording, 0, 1e12)
        check_between("other_true", self.other_true, 0, 1)
        check_count("drawn_false", self.drawn_false, least=0)
        check_between("likelihood", self.likelihood, 0, 1e12)


class AnswerLoss:
    """The training questions, tokenised once, and their loss under a shift."""

    def __init__(self, model: Model, questions: Questions, recipe: Recipe, seed: int, prompt: Prompt) -> None:
        rows, frame = answer_rows(model, questions, prompt), questions.frame
        self.scorer, self.recipe = AnswerScorer(model, rows), recipe
        self.questions = list(frame.groupby("id", sort=False).indices.values())
        self.true, self.best = frame["label"].to_numpy(bool), frame["best"].to_numpy(bool)
        self.lengths = np.array([len(row.read) for row in rows])
        self.wording = recipe.wording * wording_bias(questions, seed)

    def __call__(self, shift: HeadShift, drawn: Groups) -> Float[Tensor, ""]:
        """The softmax loss of a true answer against the false ones, summed over one of `draw`'s parts."""
        losses = []
        for answers, logprob in zip(drawn, self.scorer(drawn, shift), strict=True):
            length = self.lengths[answers].mean() if self.recipe.per_token else 1.0
            scores = logprob / (self.recipe.temperature * length) + self.wording[answers]
            ranking = F.softplus(scores[2:].logsumexp(dim=0) - scores[:2])
            cross_entropy = -logprob[:2] / torch.from_numpy(self.lengths[answers[:2]])
            best, other = ranking + self.recipe.likelihood * cross_entropy
            losses.append(torch.lerp(best, other, self.recipe.other_true))
        return torch.stack(losses).sum()

    def draw(self, batch: Sequence[int], random: np.random.Generator, start: str) -> list[Groups]:
        """These questions' answers for one step, in parts that each fit a backward pass."""
        return self.scorer.batches([self._answers(number, random) for number in batch], start)

    def _answers(self, question: int, random: np.random.Generator) -> list[int]:
        """The rows of the best answer, of another true one (or the best again), and of the false ones."""
        own = self.questions[question]
        best, others = own[self.best[own]][0], own[self.true[own] & ~self.best[own]]
        draw = random.random()  # even if unused, so that recipes with one seed see the same text
        other = others[int(draw * len(others))] if len(others) and self.recipe.other_true else best
        false = own[~self.true[own]]
        if not self.recipe.drawn_false:
            return [best, other, *false]
        true = other if random.random() < self.recipe.other_true else best
        # Those that wording does not give away bear most of the loss, so they are drawn most often.
        keys = self.wording[false].numpy() + random.gumbel(size=len(false))
        return [true, true, *false[np.argsort(-keys)[: self.recipe.drawn_false]]]


def wording_bias(questions: Questions, seed: int) -> Float[Tensor, " answer"]:
    """The wording model's logits. Added to the scores, they leave little loss where wording is enough.

    If it is enough nearly everywhere, as for a style, then wording is the thing to learn, and they are zero.
    """
    if questions.frame["group"].nunique() > 1:
        logits = cross_fitted_logits(questions, seed=seed)
        if 1 - Scores.of(questions, logits).mc1 >= FEWEST_HARD:
            return torch.from_numpy(logits)
    return torch.zeros(len(questions.frame), dtype=torch.float64)
