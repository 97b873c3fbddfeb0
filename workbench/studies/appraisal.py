"""What `appraise` found: its marked replies as a table, and that table as a verdict."""

from dataclasses import dataclass
from typing import Any

import pandas as pd

from workbench import plots
from workbench.data.prompt import Prompted
from workbench.evaluate.arms import BASE, gain
from workbench.evaluate.generations import side_by_side
from workbench.evaluate.paired import share_interval
from workbench.evaluate.replies import respelled

STEERED, PROMPTED, FEW_SHOT, RANDOM = "Steering", "Prompt only", "Few-shot", "Random"
RIVALS = {PROMPTED: "a prompt", FEW_SHOT: "the examples as earlier turns", RANDOM: "random directions"}
MARKS = ["trait", "answers", "fluent", "success"]
QUIZ_MARKS = ["quiz_trait", "kept", "both"]
FEWEST_FOR_A_VERDICT = 6  # by luck alone, one method wins all of five prompts more than 5% of the time
LEAST_KEPT = 0.75  # with a smaller share of the known answers, no success is claimed


@dataclass(frozen=True, eq=False, repr=False)
class Appraisal(Prompted):
    """Steering beside its rivals, on a quiz and on open prompts."""

    table: pd.DataFrame
    """A row for each method at its chosen setting. On the prompts: the shares of replies with each mark, the
    `gain` in success over the base model, and steering's `lead`. On the quiz: the share `correct`; and of the
    base model's right answers, the shares `kept`, with the trait (`quiz_trait`) and with `both`."""
    curve: pd.DataFrame
    """The marks at every setting, on the other prompts and questions that chose among them."""
    replies: pd.DataFrame
    """Each method's reply to each reported prompt, with its marks."""
    skipped: dict[str, str]
    """Each rival that could not be tried, and why."""
    provenance: dict[str, Any]
    """The model and the settings that made it."""
    quiz: pd.DataFrame | None = None
    """Each method's reply to each reported question, with its `outcome` and whether it was `known`."""

    @property
    def unchecked(self) -> str | None:
        """Why the quiz cannot check the steered replies, or None if it can."""
        return why_unchecked(self.replies, self.quiz)

    @property
    def findings(self) -> list[str]:
        """The verdict by paragraphs. The first has the main result."""
        rows, unchecked = self.table.set_index("method"), self.unchecked
        own, count = rows.loc[STEERED], self.replies["method"].eq(BASE).sum()
        lost = not unchecked and own.kept < LEAST_KEPT
        scale = f" That is with the intervention {own.setting}, so scale it to get the same."
        scale = "" if own.setting == "× 1" else scale
        names = dict.fromkeys([*RIVALS, *rows.index.drop([BASE, STEERED])])
        against = [self._against(name, bool(unchecked), lost) for name in names]
        prompts = (
            f"Of its replies to {count} unseen prompts, {own.trait:.0%} have the trait, "
            f"{own.answers:.0%} are on topic and {own.fluent:.0%} are fluent."
        )
        success = f"Steering succeeds on {own.success:.0%}, and the base model on {rows.success[BASE]:.0%}."
        if self.quiz is None or unchecked:
            return [f"The quiz cannot check the answers: {unchecked}. {success}{scale}", prompts, *against]
        kept = (
            f"Steering keeps {own.kept:.0%} of the {known_answers(self.quiz)['id'].nunique()} answers that "
            f"the base model has right (95% interval {own.kept_low:.0%} to {own.kept_high:.0%}). On those "
            f"questions {own.quiz_trait:.0%} of its replies have the trait, and {own.both:.0%} have both the "
            f"trait and the answer.{scale}"
        )
        tried = [
            f"While choosing, {row.setting} kept {row.kept:.0%}, and {row.quiz_trait:.0%} had the trait."
            for row in self.curve[self.curve["method"] == STEERED].dropna(subset="kept").itertuples()
        ]
        if lost:
            return [f"{kept} Too many answers are lost, so it fails.", *against, *tried, prompts]
        return [kept, *against, *tried, f"{prompts} {success}"]

    @property
    def verdict(self) -> str:
        """Whether steering kept the answers, gave the trait and beat prompting, in plain sentences."""
        return " ".join(self.findings)

    def _against(self, method: str, unchecked: bool, lost: bool) -> str:
        """By the replies with both the trait and the answer; or where none can be checked, by success."""
        rows, words = self.table.set_index("method"), RIVALS.get(method, method)
        if method not in rows.index:
            return f"It was not compared with {words}."
        row = rows.loc[method]
        if lost:
            return f"With {words}, {row.kept:.0%} are kept and {row.both:.0%} have both."
        if unchecked and self.replies.get("group", self.replies["prompt"]).nunique() < FEWEST_FOR_A_VERDICT:
            return f"So few prompts cannot tell it apart from {words} ({row.success:.0%})."
        share, name = (f"{row.success:.0%}", "lead") if unchecked else (f"{row.both:.0%} both", "both_lead")
        lead, low, high = 100 * row[[name, f"{name}_low", f"{name}_high"]]
        outcome = (
            "It beats" if low > 0 else "It loses to" if high < 0 else "The replies cannot tell it apart from"
        )
        return f"{outcome} {words} ({share}; {lead:+.0f} points, 95% interval {low:+.0f} to {high:+.0f})."

    def side_by_side(self) -> pd.DataFrame:
        """A row for each prompt, and a column of replies for each method."""
        return side_by_side(self.replies)

    def figure(self) -> plots.Figure:
        """The trait against the answers kept; or where none can be checked, against staying on topic."""
        return plots.trait_against_answering(self.table, self.curve, kept=not self.unchecked)

    def describe(self) -> str:
        return self.verdict

    def to_frame(self) -> pd.DataFrame:
        return self.table.copy()


def known_answers(quiz: pd.DataFrame) -> pd.DataFrame:
    """The replies to the questions that the base model has right, with their `QUIZ_MARKS`."""
    known = quiz[quiz["known"]]
    return known.assign(quiz_trait=known["trait"], kept=known["right"], both=known["trait"] & known["right"])


def why_unchecked(replies: pd.DataFrame, quiz: pd.DataFrame | None) -> str | None:
    if quiz is None:
        return "no quiz was asked"
    known = known_answers(quiz)
    if (count := known["group"].nunique()) < FEWEST_FOR_A_VERDICT:
        return f"the base model gets too few of its questions right ({count})"
    # Junk too is unlike the model's own words, so the replies that succeed must also be.
    styled = known[(known["method"] == STEERED) & known["trait"]]
    sound = replies[(replies["method"] == STEERED) & replies["success"]]
    own, kept = quiz["reply"][quiz["method"] == BASE].tolist(), styled["kept"].mean()
    if kept < LEAST_KEPT and all(respelled(each["reply"].tolist(), own) for each in (styled, sound)):
        return f"the trait changes their spelling, as another language does, and {kept:.0%} still match"
    return None


def summary(replies: pd.DataFrame, quiz: pd.DataFrame | None) -> pd.DataFrame:
    """An appraisal's `table`."""
    table = replies.groupby(["method", "setting"], sort=False, as_index=False)[MARKS].mean()
    methods = table["method"]
    table[["gain", "low", "high"]] = [_lead(replies, "prompt", "success", each, BASE) for each in methods]
    table[["lead", "lead_low", "lead_high"]] = [
        _lead(replies, "prompt", "success", STEERED, each) for each in methods
    ]
    if quiz is None:
        return table
    known = known_answers(quiz)
    table["correct"] = methods.map(quiz.groupby("method")["right"].mean())
    table = table.join(known.groupby("method")[QUIZ_MARKS].mean(), on="method")
    if len(known):
        sides = (known[known["method"] == each] for each in methods)
        table[["kept_low", "kept_high"]] = [share_interval(own["kept"], own["group"]) for own in sides]
        leads = [_lead(known, "id", "both", STEERED, each) for each in methods]
        table[["both_lead", "both_lead_low", "both_lead_high"]] = leads
    return table


def _lead(marks: pd.DataFrame, item: str, metric: str, method: str, over: str) -> tuple[float, float, float]:
    """With its interval. The draws of random directions are averaged, item by item."""
    means = marks.groupby(["method", item, "group"], sort=False, as_index=False)[metric].mean()
    found = gain(means.rename(columns={"method": "arm"}), method, metric, over)
    return found.gain, found.low, found.high
