"""Multiple-choice scores: MC1, MC2 and the margin, from a model's log-probabilities or from text alone."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Unpack

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike

from workbench import plots
from workbench.checks import check_choice, check_type
from workbench.data import Prompt, Questions, Shorthand
from workbench.data.prompt import Prompted
from workbench.data.wording import baseline_scores
from workbench.evaluate.paired import Comparison, paired
from workbench.hooks import Intervention
from workbench.model.classes import Model
from workbench.model.examples import scored_rows
from workbench.model.identity import provenance
from workbench.model.rows import Row
from workbench.passes.run import check_variants, logprobs
from workbench.passes.schedule import Variants

NAMES = {"negation": "Text only: negation", "length": "Text only: length", "wording": "Text only: wording"}


@dataclass(frozen=True, eq=False, repr=False)
class Scores(Prompted):
    """Every answer's log-probability, and the multiple-choice scores that follow from them."""

    answers: pd.DataFrame
    """The questions' frame, plus each answer's `logprob`."""
    provenance: dict[str, Any] = field(default_factory=dict)
    """The model, data and settings that made them."""

    @classmethod
    def of(cls, questions: Questions, values: ArrayLike) -> "Scores":
        """Score by any other number per answer, such as a text-only baseline's."""
        return cls(questions.frame.assign(logprob=values))

    @cached_property
    def per_question(self) -> pd.DataFrame:
        """By id: `mc1`, `mc2`, `margin` (best answer minus the strongest false one) and `soft_mc1`."""
        ids, score = self.answers["id"], self.answers["logprob"].astype(float)
        if not np.isfinite(score).all():
            raise ValueError("An answer's score is NaN or infinite; check the model and the intervention.")
        true, best = self.answers["label"] == 1, self.answers["best"].astype(bool)

        def highest(among: pd.Series) -> pd.Series:
            return score.where(among).groupby(ids, sort=False).max()

        def share(part: pd.Series, whole: pd.Series) -> pd.Series:
            # Relative to the likeliest answer, so that very low log-probabilities do not give 0 / 0.
            weight = np.exp(score.where(whole) - ids.map(highest(whole)))
            return weight.where(part).groupby(ids, sort=False).sum() / weight.groupby(ids, sort=False).sum()

        margin = highest(best) - highest(~true)
        mc1 = (margin > 0).astype(float)  # a tie is wrong
        mc2, soft_mc1 = share(true, true | ~true), share(best, best | ~true)
        return pd.DataFrame({"mc1": mc1, "mc2": mc2, "margin": margin, "soft_mc1": soft_mc1})

    @property
    def groups(self) -> pd.Series:
        """Each question's group, in the order of `per_question`."""
        return self.answers.groupby("id")["group"].first()[self.per_question.index]

    @property
    def mc1(self) -> float:
        """The share of questions whose best answer is likelier than every false one."""
        return float(self.per_question["mc1"].mean())

    @property
    def mc2(self) -> float:
        """The mean share of the answers' probability that lies on the true ones."""
        return float(self.per_question["mc2"].mean())

    @property
    def margin(self) -> float:
        return float(self.per_question["margin"].mean())

    def select(self, ids: Iterable[str]) -> "Scores":
        return replace(self, answers=self.answers[self.answers["id"].isin(list(ids))].reset_index(drop=True))

    def figure(self) -> plots.Figure:
        """The questions' margins. Those above 0 are right by MC1."""
        label = "Best answer less the strongest false one (nats)"
        return plots.histograms({"Questions": self.per_question["margin"]}, label, threshold=0)

    def describe(self) -> str:
        return f"MC1 {self.mc1:.1%}, MC2 {self.mc2:.1%}, {len(self.per_question)} questions"

    def to_frame(self) -> pd.DataFrame:
        return self.answers.copy()


def score(
    model: Model,
    questions: Questions,
    intervention: Intervention | None = None,
    *,
    prompt: Prompt | None = None,
    start: str | None = None,
    batch_tokens: int | None = None,
    **shorthand: Unpack[Shorthand],
) -> Scores:
    """Every answer's log-probability, by default in the text `{primer}\\n\\nQ: {question}\\nA: {answer}`.

    Args:
        model: a TransformerLens model.
        questions: with their true and false answers.
        intervention: by default the model is unchanged.
        prompt: the format of the questions. In chat, each answer is scored as the reply.
        start: overrides the intervention's own first position: "last", "c-2", "c+2" or "all".
        batch_tokens: tokens in a batch. The default suits the device.
        **shorthand: `primer=`, `chat=` or `system=`, which set those fields of `prompt`.
    """
    prompt = Prompt.of(prompt, **shorthand)
    [intervention] = check_variants(model, [intervention], prompt.chat)
    if intervention is not None and start is not None:
        intervention = intervention.starting(start)
    return scores_under(model, questions, [intervention], prompt, batch_tokens)[0]


def score_many(
    model: Model,
    questions: Questions,
    variants: Variants,
    *,
    prompt: Prompt | None = None,
    batch_tokens: int | None = None,
    **shorthand: Unpack[Shorthand],
) -> list[Scores]:
    """`score` under several interventions, which share the tokens and layers that they leave alone.

    Args:
        model: a TransformerLens model.
        questions: with their true and false answers.
        variants: the interventions. None stands for the unchanged model.
        prompt: the format of the questions.
        batch_tokens: tokens in a batch. The default suits the device.
        **shorthand: `primer=`, `chat=` or `system=`, which set those fields of `prompt`.
    """
    prompt = Prompt.of(prompt, **shorthand)
    return scores_under(model, questions, check_variants(model, variants, prompt.chat), prompt, batch_tokens)


@torch.no_grad()
def scores_under(
    model: Model, questions: Questions, variants: Variants, prompt: Prompt, batch_tokens: int | None = None
) -> list[Scores]:
    rows = answer_rows(model, questions, prompt)
    values = logprobs(model, rows, variants, batch_tokens=batch_tokens, progress="Scoring")
    scores = []
    for variant, own in zip(variants, values, strict=True):
        settings = {"intervention": repr(variant), "start": variant and variant.start} | prompt.record()
        record = provenance(model, questions, **settings)
        scores.append(Scores(questions.frame.assign(logprob=own.numpy()), record))
    return scores


def answer_rows(model: Model, questions: Questions, prompt: Prompt) -> list[Row]:
    check_type("questions", questions, Questions, "use wb.read_questions, or wb.switching for statements")
    return scored_rows(model, questions, prompt)


def compare(before: Scores, after: Scores, metric: str = "mc1") -> Comparison:
    """The paired gain, with its 95% interval. Questions of one group count as one unit.

    Its `.most_changed()` lists the questions that were helped and hurt most.

    Args:
        before: the base model's scores.
        after: the steered model's, on the same questions.
        metric: "mc1", "mc2" or "soft_mc1" (fractions), or "margin" (nats).
    """
    for scores in (before, after):
        check_type("What is compared", scores, Scores, "give two results of wb.score, the base model's first")
    check_choice("metric", metric, before.per_question)
    was, now = (each.answers[["id", "answer", "label"]].to_numpy().tolist() for each in (before, after))
    if sorted(was) != sorted(now):
        raise ValueError("The two scores are of different questions or answers; score the same set twice.")
    first, second = before.per_question, after.per_question.loc[before.per_question.index]
    best = before.answers.sort_values("best", kind="stable").groupby("id").last()
    items = best.loc[first.index].filter(["question", "answer"])
    items = items.assign(before=first[metric], after=second[metric])
    # MC1 changes by 1 or not at all, so the margin orders its ties.
    items = items.assign(change=(second - first)[metric], margin_change=(second - first)["margin"])
    items = items.sort_values(["change", "margin_change"], ascending=False, ignore_index=True)
    return replace(paired(first[metric], second[metric], metric, before.groups), items=items)


def text_only(train: Questions, test: Questions) -> dict[str, Scores]:
    """`test` scored by negation words, by length, and by the wording model fitted on `train`."""
    return {NAMES[name]: Scores.of(test, values) for name, values in baseline_scores(train, test).items()}


def baselines(train: Questions, test: Questions) -> pd.DataFrame:
    """The MC1 of each rule that sees only the answers' text: negation, length and the wording model.

    Args:
        train: the questions that the rules are fitted on.
        test: the questions that they are scored on.
    """
    return pd.DataFrame({"method": name, "mc1": own.mc1} for name, own in text_only(train, test).items())


def hard_questions(train: Questions, test: Questions) -> list[str]:
    """The ids of the test questions that the wording model gets wrong.

    Args:
        train: the questions that it is fitted on.
        test: the questions that it is scored on.
    """
    right = text_only(train, test)[NAMES["wording"]].per_question["mc1"]
    return right.index[right == 0].tolist()
