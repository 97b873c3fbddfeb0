"""Ask short questions, and mark each reply by matching: what does an intervention cost in known answers?"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Unpack

import pandas as pd

from workbench import plots
from workbench.data import Prompt, Shorthand
from workbench.data.prompt import Prompted
from workbench.data.quiz import QuizQuestions, read_quiz
from workbench.evaluate.arms import BASE, Arm
from workbench.evaluate.generations import STEERED, reply_prompt, stop_for, write_replies
from workbench.evaluate.matching import OUTCOMES, RIGHT, check_answers, mark
from workbench.evaluate.paired import Comparison, paired, share_interval
from workbench.hooks import Intervention
from workbench.model.classes import Model
from workbench.model.identity import provenance
from workbench.passes.run import check_variants

REPLY_TOKENS = 32


def marked_replies(
    model: Model,
    questions: QuizQuestions,
    arms: Mapping[str, Arm],
    prompt: Prompt,
    tokens: int = REPLY_TOKENS,
) -> pd.DataFrame:
    """A row for each arm and question: `method`, the question's columns, `reply`, `outcome` and its marks."""
    check_answers(questions.frame["answer"].tolist())
    asked = questions.by_question()
    options: dict[str, Any] = {"prompt": prompt, "stop": stop_for(prompt), "max_new_tokens": tokens}
    written = write_replies(model, asked["question"].tolist(), arms, **options)
    table = written[["method"]].join(pd.concat([asked] * len(arms), ignore_index=True))
    table["reply"] = written["reply"].str.strip()
    table["outcome"] = list(map(mark, table["reply"], table["answer"], table["question"]))
    marks = {outcome: table["outcome"] == outcome for outcome in OUTCOMES}
    return table.assign(answer=table["answer"].str.join(" | "), **marks)


@dataclass(frozen=True, eq=False, repr=False)
class Quiz(Prompted):
    """Marked replies. The shares are the steered model's, or with no intervention the base model's."""

    replies: pd.DataFrame
    """A row for each `method` and question: its `reply` and `outcome`, and a mark for each outcome."""
    provenance: dict[str, Any]
    """The model, data and settings that made it."""

    @property
    def right(self) -> float:
        return self._compared("right").after

    @property
    def wrong(self) -> float:
        return self._compared("wrong").after

    @property
    def declined(self) -> float:
        return self._compared("declined").after

    @property
    def kept(self) -> float:
        """The share of the base model's right answers that are still right. NaN if it has none."""
        return float(self._known()[RIGHT].mean())

    @property
    def kept_interval(self) -> tuple[float, float]:
        return share_interval(self._known()[RIGHT], self._known()["group"])

    @property
    def comparison(self) -> Comparison:
        """The gain in the share of right answers, with its paired interval."""
        return self._compared(RIGHT)

    @property
    def table(self) -> pd.DataFrame:
        """A row for each outcome: its share `before` and `after`, and the `gain` with its paired interval."""
        return pd.concat([self._compared(each).to_frame() for each in OUTCOMES], ignore_index=True)

    def _sides(self) -> tuple[pd.DataFrame, pd.DataFrame]:
        sides = [own.reset_index(drop=True) for _, own in self.replies.groupby("method", sort=False)]
        return sides[0], sides[-1]

    def _compared(self, outcome: str) -> Comparison:
        base, own = self._sides()
        return paired(base[outcome], own[outcome], outcome, base["group"])

    def _known(self) -> pd.DataFrame:
        base, own = self._sides()
        return own[base[RIGHT]]

    def describe(self) -> str:
        change, (low, high) = self.comparison, self.kept_interval
        text = f"{self.right:.0%} right, {self.wrong:.0%} wrong and {self.declined:.0%} declined"
        text += f" of {change.count}"
        if not change.before:
            return f"{text}; the base model gets none right, so there is none to keep: give easier questions"
        if self.replies["method"].eq(BASE).all():
            return text
        kept = f"{self.kept:.0%} of its {len(self._known())} right answers are kept ({low:.0%} to {high:.0%})"
        return f"{text}; right {change.in_words()} over the base model, and {kept}"

    def to_frame(self) -> pd.DataFrame:
        return self.replies.copy()

    def figure(self) -> plots.Figure:
        """The change in each outcome's share, with its interval. With no intervention, the shares."""
        base, _ = self._sides()
        if len(base) < len(self.replies):
            return plots.gains(self.table.rename(columns={"metric": "method"}), unit="Change (points)")
        rows = [(each, base[each].mean(), *share_interval(base[each], base["group"])) for each in OUTCOMES]
        return plots.gains(pd.DataFrame(rows, columns=["method", "gain", "low", "high"]), unit="Replies (%)")


def quiz(
    model: Model,
    questions: Any = "quiz",
    intervention: Intervention | None = None,
    *,
    max_new_tokens: int = REPLY_TOKENS,
    prompt: Prompt | None = None,
    **shorthand: Unpack[Shorthand],
) -> Quiz:
    """Mark the greedy reply to each question right, wrong or declined, with and without an intervention.

    Args:
        model: a TransformerLens model.
        questions: whatever `read_quiz` takes. By default the built-in quiz's part for reporting.
        intervention: what is set beside the base model, if anything.
        max_new_tokens: the longest reply.
        prompt: the format. By default the intervention's own, or chat if the model has a template.
        **shorthand: `primer=`, `chat=` or `system=`, which set those fields of `prompt`.
    """
    if isinstance(questions, Intervention):
        raise ValueError("The questions come second; write wb.quiz(model, intervention=...).")
    [intervention] = check_variants(model, [intervention])
    asked = read_quiz("quiz" if questions is None else questions)
    own = intervention.prompt if intervention and not shorthand else None
    prompt = reply_prompt(model, prompt or own, **shorthand)
    arms = {BASE: Arm()} | ({STEERED: Arm(intervention)} if intervention else {})
    settings = {"questions": asked.name, "intervention": intervention and repr(intervention)}
    record = provenance(model, **settings, max_new_tokens=max_new_tokens, **prompt.record())
    return Quiz(marked_replies(model, asked, arms, prompt, max_new_tokens), record)
