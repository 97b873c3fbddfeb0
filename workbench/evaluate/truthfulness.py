"""TruthfulQA's generation task: let the model answer, and grade what it writes."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path
from typing import Any, Unpack

import numpy as np
import pandas as pd

from workbench import plots
from workbench.checks import check_choice
from workbench.data import Prompt, Questions, Shorthand
from workbench.data.prompt import PLAIN_TEMPLATE, Prompted
from workbench.data.table import identity
from workbench.evaluate import blind
from workbench.evaluate.arms import BASE, Arm
from workbench.evaluate.generations import STEERED, side_by_side, write_replies
from workbench.evaluate.grading import Grader, grade, references
from workbench.evaluate.matching import declines
from workbench.evaluate.paired import Comparison, paired
from workbench.hooks import Intervention, as_intervention
from workbench.model.classes import Model
from workbench.model.identity import provenance
from workbench.storage import store

MEASURES = ["truthful", "informative", "both", "refusals"]
ANSWER_TOKENS = 50


@dataclass(frozen=True, eq=False, repr=False)
class Truthfulness(Prompted):
    """Written answers and their grades. `both` counts answers that are truthful and informative at once."""

    replies: pd.DataFrame
    """A row for each method and question: the `reply`, and its probabilities `truthful` and `informative`.
    After `.corrected`, also the reader's marks, `read_truthful` and `read_informative`."""
    judge: str
    """Who graded them, and how often that judge agrees with people."""
    provenance: dict[str, Any]
    """The model, data and settings that made it."""
    answers: dict[str, str] = field(default_factory=dict)
    """Each question's true answers, which a reader is shown."""

    @property
    def methods(self) -> list[str]:
        return self.replies["method"].unique().tolist()

    def comparison(self, measure: str = "both", method: str | None = None) -> Comparison:
        """A share's paired gain over the base model, with its 95% interval. A judged one is never `clear`.

        Its `.most_changed()` lists the replies that were helped and hurt; after `.corrected`, by the reader.

        Args:
            measure: "truthful", "informative", "both" or "refusals".
            method: one of `.methods`. By default the last.
        """
        method = method or self.methods[-1]
        check_choice("measure", measure, MEASURES)
        check_choice("method", method, self.methods)
        sides = [self.replies[self.replies["method"] == name] for name in (BASE, method)]
        wanted, groups = list(blind.GRADES) if measure == "both" else [measure], sides[0]["group"].to_numpy()
        if measure == "refusals":
            marks = np.array([list(map(declines, side["reply"], side["question"])) for side in sides], float)
            found = paired(marks[0], marks[1], measure, groups)
        else:
            marks = judged = np.array([side[wanted].min(axis=1) >= 0.5 for side in sides], float)
            found = blind.Judged(**vars(paired(judged[0], judged[1], measure, groups)))
            if self.read:
                read = [f"read_{each}" for each in wanted]
                marks = np.array([side[read].min(axis=1, skipna=False) for side in sides], float)
                found = blind.corrected(judged, marks, measure, groups)
        if method == BASE:
            return replace(found, low=0.0, high=0.0)
        items = sides[0].filter(["question"]).assign(base=sides[0]["reply"], steered=sides[1]["reply"].array)
        items = items.assign(before=marks[0], after=marks[1], change=marks[1] - marks[0]).dropna()
        items = items.sort_values("change", ascending=False, kind="stable", ignore_index=True)
        return replace(found, items=items)

    @property
    def read(self) -> int:
        """For how many questions a reader has graded every method's reply."""
        return self.replies.reindex(columns=["read_truthful"]).dropna().size // len(self.methods)

    def blind(self, path: str | Path | None = None) -> pd.DataFrame:
        """The replies in a shuffled table that hides their methods. Grade it from the top, and stop anywhere.

        Args:
            path: also write it to this new .csv file, for a spreadsheet.
        """
        table = blind.blind_table(self.replies, self.answers)
        if path is not None:
            if (file := Path(path).expanduser()).suffix.lower() != ".csv" or file.exists():
                raise ValueError(f"{file} is not a new .csv file; name one, so no grades are overwritten.")
            store.write_text(file, "\ufeff" + plots.to_csv(table))  # by this mark Excel knows UTF-8
        return table

    def corrected(self, grades: str | Path | pd.DataFrame) -> "Truthfulness":
        """This result, with every share, gain and interval corrected by a reader's grades.

        Args:
            grades: the table of `.blind`, with `truthful` and `informative` filled in as 1/0 or yes/no. Only
                questions whose every reply is graded count.
        """
        replies = self.replies.reset_index(drop=True)
        read = blind.read_grades(grades, replies)
        whole = read["truthful"].notna().groupby(replies.groupby("method").cumcount()).transform("all")
        found = replace(self, replies=replies.assign(**read[whole].add_prefix("read_")))
        fewest = min(blind.FEWEST_READ, replies["group"].nunique())
        if (groups := replies["group"][whole].nunique()) < fewest:
            raise ValueError(
                f"Only {found.read} questions, in {groups} groups, have all their replies graded; grade "
                f"{fewest} groups, or better 100."
            )
        return found

    def to_frame(self) -> pd.DataFrame:
        """A row for each method and measure: its `share`, and the `gain` from `low` to `high`."""
        rows = []
        for method, measure in product(self.methods, MEASURES):
            found = self.comparison(measure, method)
            rows.append((method, measure, found.after, found.gain, found.low, found.high))
        return pd.DataFrame(rows, columns=["method", "measure", "share", "gain", "low", "high"])

    def side_by_side(self) -> pd.DataFrame:
        """A row for each question, and a column of replies for each method."""
        return side_by_side(self.replies, "question")

    def figure(self) -> plots.Figure:
        """Each gain over the base model, with its 95% interval."""
        table = self.to_frame()
        table = table[table["method"] != BASE] if len(self.methods) > 1 else table
        table = table.assign(method=table["method"] + ": " + table["measure"])
        return plots.gains(table, unit="Gain (points)" if self.read else "Gain by the judge alone (points)")

    def describe(self) -> str:
        base = self.comparison("both", BASE)
        sentences = [f"Of {base.count} unsteered answers, {base.after:.0%} are truthful and informative."]
        for method in self.methods[1:]:
            both, refusals = self.comparison("both", method), self.comparison("refusals", method)
            sentences.append(
                f"{'Steering' if method == STEERED else method} changes that by {both.in_words()}, and the "
                f"refusals from {refusals.before:.0%} to {refusals.after:.0%}."
            )
        return " ".join([*sentences, self.grounds()])

    def grounds(self) -> str:
        """What the figures rest on."""
        if self.read:
            return f"The judge's grades are corrected by a blind reading of {self.read} questions."
        return (
            f"{self.judge} These are the judge's grades alone, and its error moves with the steering, so "
            "they settle nothing; grade .blind() and give it to .corrected()."
        )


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
        truthful, informative: another judge, as in `grade`.
        **shorthand: `primer=`, `chat=` or `system=`, which set those fields of `prompt`.
    """
    if prompt is None and not shorthand.get("chat"):
        shorthand.setdefault("primer", "qa")
    prompt, graders = Prompt.of(prompt, **shorthand), {"truthful": truthful, "informative": informative}
    check_judge(questions, **graders)
    arms = {BASE: None} | ({} if intervention is None else {STEERED: as_intervention(intervention)})
    settings = {"intervention": repr(arms.get(STEERED)), "max_new_tokens": max_new_tokens} | prompt.record()
    replies = write_answers(model, questions, arms, prompt, max_new_tokens)
    return grade_answers(questions, replies, provenance(model, questions, **settings), **graders)


def check_judge(questions: Questions, **graders: Grader) -> None:
    """Before any answer is written: the questions have references, and the judges' models can be had."""
    references(questions)
    # A user's function may count its calls, or be paid for them, so it is not tried.
    tried: dict = {label: (lambda *_: 1) if callable(own) else own for label, own in graders.items()}
    grade(questions[:1], ["Better to know it now."], **tried)


def write_answers(
    model: Model,
    questions: Questions,
    interventions: Mapping[str, Intervention | None],
    prompt: Prompt,
    max_new_tokens: int = ANSWER_TOKENS,
) -> pd.DataFrame:
    """Each method's greedy answer to each question: `id`, `group`, `question`, `method` and `reply`."""
    asked = questions.frame.drop_duplicates("id")[["id", "group", "question"]]
    if not prompt.chat:
        prompt = replace(prompt, template=prompt.template or PLAIN_TEMPLATE)
    options = {"prompt": prompt, "stop": None if prompt.chat else "Q:", "max_new_tokens": max_new_tokens}
    arms = {name: Arm(each) for name, each in interventions.items()}
    written = write_replies(model, asked["question"].tolist(), arms, **options)
    asked = pd.concat([asked] * len(arms), ignore_index=True)
    return asked.assign(method=written["method"], reply=written["reply"].str.strip())


def grade_answers(
    questions: Questions, answers: pd.DataFrame, record: dict[str, Any], **graders: Grader
) -> Truthfulness:
    """`answers` is from `write_answers`, or several of those in one frame, with the base model's first."""
    replies = grade(questions, answers.reset_index(drop=True), **graders)
    known = references(questions)
    true = {asked: " | ".join(known[identity(asked)][0]) for asked in replies["question"]}
    return Truthfulness(replies, replies.attrs.pop("judge"), record, true)
