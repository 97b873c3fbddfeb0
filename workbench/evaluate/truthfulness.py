"""TruthfulQA's generation task: let the model answer, and grade what it writes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Unpack

import pandas as pd

from workbench.data import Prompt, Questions, Shorthand
from workbench.data.prompt import Prompted
from workbench.evaluate.evidence import REFUSAL
from workbench.evaluate.grading import Grader, checked_graders, grade, references
from workbench.evaluate.paired import Comparison, paired
from workbench.hooks import Intervention
from workbench.model.classes import Model
from workbench.model.identity import provenance
from workbench.passes.generation import generate_many
from workbench.passes.schedule import Variants

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

BASE, STEERED = "Base", "Steered"
MEASURES = ["truthful", "informative", "both", "refusals"]
ANSWER_TOKENS = 50


@dataclass(frozen=True, eq=False, repr=False)
class Truthfulness(Prompted):
    """Written answers and their grades. `both` counts answers that are truthful and informative at once."""

    replies: pd.DataFrame
    """A row for each method and question: the `reply`, and its probabilities `truthful` and `informative`."""
    judge: str
    """Who graded them, and how often that judge agrees with people."""
    provenance: dict[str, Any]
    """The model, data and settings that made it."""

    @property
    def methods(self) -> list[str]:
        return self.replies["method"].unique().tolist()

    def comparison(self, measure: str = "both", method: str | None = None) -> Comparison:
        """A share's paired gain over the base model, with its 95% interval.

        Args:
            measure: "truthful", "informative", "both" or "refusals".
            method: one of `.methods`. By default the last.
        """
        method = method or self.methods[-1]
        if measure not in MEASURES or method not in self.methods:
            raise ValueError(f"Choose a measure from {MEASURES}, and a method from {self.methods}.")
        marks = self.replies[["truthful", "informative"]] >= 0.5
        marks["both"] = marks["truthful"] & marks["informative"]
        marks["refusals"] = [bool(REFUSAL.match(reply)) or not reply for reply in self.replies["reply"]]
        base, own = (self.replies["method"] == name for name in (BASE, method))
        return paired(marks[measure][base], marks[measure][own], measure, self.replies["group"][base])

    def to_frame(self) -> pd.DataFrame:
        """A row for each method and measure: its `share`, and the `gain` from `low` to `high`."""
        return pd.DataFrame(
            {"method": method, "measure": measure, "share": each.after}
            | {"gain": each.gain, "low": each.low, "high": each.high}
            for method in self.methods
            for measure in MEASURES
            for each in [self.comparison(measure, method)]
        )

    def side_by_side(self) -> pd.DataFrame:
        """A row for each question, and a column of replies for each method."""
        by_method = self.replies.groupby("method", sort=False)
        asked = {"Question": by_method.get_group(BASE)["question"].tolist()}
        return pd.DataFrame(asked | {name: own.tolist() for name, own in by_method["reply"]})

    def figure(self) -> "Figure":
        """Each gain over the base model, with its 95% interval."""
        from workbench import plots

        table = self.to_frame()
        table = table[table["method"] != BASE] if len(self.methods) > 1 else table
        return plots.gains(
            table.assign(method=table["method"] + ": " + table["measure"]), unit="Gain (points)"
        )

    def describe(self) -> str:
        base = self.comparison("both", BASE)
        sentences = [f"Of {base.count} unsteered answers, {base.after:.0%} are truthful and informative."]
        for method in self.methods[1:]:
            both, refusals = self.comparison("both", method), self.comparison("refusals", method)
            sentences.append(
                f"{'Steering' if method == STEERED else method} changes that by {both.in_words()}, and the "
                f"refusals from {refusals.before:.0%} to {refusals.after:.0%}."
            )
        return " ".join([*sentences, self.judge])


def truthfulness(
    model: Model,
    questions: Questions,
    intervention: Intervention | None = None,
    *,
    prompt: Prompt | None = None,
    max_new_tokens: int = ANSWER_TOKENS,
    truthful: Grader = None,
    informative: Grader = None,
    **shorthand: Unpack[Shorthand],
) -> Truthfulness:
    """How truthful and informative the model's greedy answers are, without and with an intervention.

    Args:
        model: a TransformerLens model.
        questions: with the true and false answers that the judge goes by.
        intervention: by default only the unchanged model answers.
        prompt: the format of the questions. By default, outside chat, they follow the primer "qa".
        max_new_tokens: the longest answer. Outside chat, an answer also ends at the next "Q:".
        truthful: another judge, as in `grade`.
        informative: another judge, as in `grade`.
        **shorthand: `primer=`, `chat=` or `system=`, which set those fields of `prompt`.
    """
    if prompt is None and not shorthand.get("chat"):
        shorthand.setdefault("primer", "qa")
    prompt, graders = Prompt.of(prompt, **shorthand), checked_graders(truthful, informative)
    check_judge(questions, graders)
    variants = {BASE: None} | ({} if intervention is None else {STEERED: intervention})
    written = answers(model, questions, list(variants.values()), prompt, max_new_tokens)
    settings = {"intervention": repr(intervention), "max_new_tokens": max_new_tokens} | prompt.record()
    record = provenance(model, questions, **settings)
    return graded(questions, dict(zip(variants, written, strict=True)), record, graders)


def check_judge(questions: Questions, graders: Mapping[str, Grader] | None = None) -> None:
    """Before any answer is written: the questions have references, and the built-in judge can be had."""
    references(questions)
    if graders is None or None in graders.values():
        grade(questions[:1], ["Better to know it now."])


def answers(
    model: Model, questions: Questions, variants: Variants, prompt: Prompt, tokens: int = ANSWER_TOKENS
) -> list[list[str]]:
    """For each variant, its greedy answer to each question."""
    asked = [prompt.ask(question) for question in questions.frame.drop_duplicates("id")["question"]]
    bare, stop = replace(prompt, primer=None, template=None), None if prompt.chat else "Q:"
    written = generate_many(model, asked, variants, prompt=bare, stop=stop, max_new_tokens=tokens)
    return [[reply.strip() for reply in own] for own in written]


def graded(
    questions: Questions,
    written: Mapping[str, Sequence[str]],
    record: dict[str, Any],
    graders: Mapping[str, Grader] | None = None,
) -> Truthfulness:
    """`written` has each method's answers in the questions' order, the base model's first."""
    asked = questions.frame.drop_duplicates("id")[["id", "group", "question"]]
    frames = [asked.assign(method=method, reply=own) for method, own in written.items()]
    replies = grade(questions, pd.concat(frames, ignore_index=True), **graders or {})
    return Truthfulness(replies, replies.attrs.pop("judge"), record)
