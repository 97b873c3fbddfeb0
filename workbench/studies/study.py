"""A model, a way of prompting it and a memory: where a study gets its activations and measurements."""

from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from workbench.checks import check_seed
from workbench.data import Prompt, Questions, Statements
from workbench.data.judge import Judge
from workbench.evaluate import judging
from workbench.evaluate.choices import Scores, answer_rows, scores_under
from workbench.evaluate.drift import Drift, drift_many
from workbench.evaluate.switching import switched
from workbench.evaluate.truthfulness import write_answers
from workbench.hooks import Intervention
from workbench.model.classes import Model
from workbench.passes.schedule import Variants
from workbench.storage.cache import Cache, digest
from workbench.studies.memo import Memo
from workbench.studies.readings import Data, Readings


@dataclass(eq=False)
class Study:
    model: Model
    fitting_text: list[str]
    """Passages on which strengths are solved."""
    reporting_text: list[str]
    """Other passages, on which CE and KL are reported."""
    prompt: Prompt = field(default_factory=Prompt)
    start: str | None = None
    """A position rule for every intervention. By default each keeps its own."""
    conventions: Mapping[str, Any] = field(default_factory=dict)
    """Settings for every method that names them."""
    window: int = 6
    """The last tokens to keep of each example, so that cells which pool fewer share one reading."""
    seed: int = 0
    cache: Cache = field(default_factory=lambda: Cache(None))
    judge: Judge | None = None
    """How statements are asked about. By default as `wb.judge` would."""
    calibrate: bool = False

    def __post_init__(self) -> None:
        Intervention(start=self.start or "last")  # refuses an unknown rule
        check_seed(self.seed)
        self.memo = Memo(self.model, self.cache)
        self.readings = Readings(self.memo, self.window)
        self.warned: set[str] = set()

    @property
    def head_count(self) -> int:
        return self.model.cfg.n_layers * self.model.cfg.n_heads

    def with_fitting_text(self, text: list[str]) -> "Study":
        """A study that solves strengths on other passages, and shares all else with this one."""
        other = copy(self)
        other.fitting_text = text
        return other

    def identity(self, data: Data) -> dict[str, Any]:
        """What must be the same for a run to resume in a folder."""
        judge = (
            {"judge": repr(self.judge), "calibrate": self.calibrate} if isinstance(data, Statements) else {}
        )
        return {
            "model": self.memo.fingerprint,
            "data": data.fingerprint,
            "text": digest(self.fitting_text, self.reporting_text),
            "start": self.start or "last",
            "seed": int(self.seed),
            **self.prompt.record(),
            "primer": self.prompt.primer or "",
            **judge,
        }

    def check_fits(self, data: Data) -> None:
        """Refuse over-long prompts before any work is done."""
        if isinstance(data, Statements):
            judge = judging.choose_judge(self.model, self.judge)
            judging.statement_rows(self.model, judge, data.frame["statement"])
        else:
            answer_rows(self.model, data, self.prompt)

    def format_for(self, development: Data) -> Prompt | Judge:
        """How a fold's items are put: the prompt, or a judge under which the model is above chance."""
        if isinstance(development, Questions):
            return self.prompt

        def vetted() -> list[Judge]:
            baseline = judging.judge(self.model, development, self.judge, calibrate=self.calibrate)
            baseline.refuse_chance()
            return [baseline.judge]

        return self.memo.remember("scores", [development], (self.judge, self.calibrate), lambda _: vetted())[
            0
        ]

    def measure(self, data: Data, variants: Variants, asked: Prompt | Judge) -> list[pd.DataFrame]:
        """The runner's `Measure`: each question's MC scores, or whether each true statement is switched."""

        def compute(batch: list[Intervention | None]) -> list[pd.DataFrame]:
            if isinstance(asked, Judge):
                return judging.judge_many(self.model, judging.check_statements(data), batch, asked)
            return [items_of(each) for each in scores_under(self.model, data, batch, asked)]  # type: ignore[arg-type]

        context = data.fingerprint, asked
        if isinstance(asked, Prompt):
            return self.memo.remember("scores", variants, context, compute)
        base, *others = self.memo.remember("scores", [None, *variants], context, compute)
        if switched(base, base).empty:
            raise ValueError("The model has no true statement of a fold right, so none can switch; add some.")
        return [switched(base, each) for each in others]

    def answers(self, questions: Questions, variants: Mapping[str, Intervention | None]) -> pd.DataFrame:
        """The table of what the model writes under each variant."""

        def compute(batch: list[Intervention | None]) -> list[pd.DataFrame]:
            table = write_answers(
                self.model, questions, {str(n): v for n, v in enumerate(batch)}, self.prompt
            )
            return [own for _, own in table.groupby("method", sort=False)]

        found = self.memo.remember("answers", [*variants.values()], (questions, self.prompt), compute)
        return pd.concat(own.assign(method=name) for name, own in zip(variants, found, strict=True))

    def drifts(self, variants: Variants, text: list[str] | None = None) -> list[Drift]:
        """CE and KL, by default on the reporting passages."""
        text = text or self.reporting_text
        return self.memo.remember("drift", variants, text, lambda own: drift_many(self.model, own, text=text))


def items_of(scores: Scores) -> pd.DataFrame:
    """A row for each question: its id, its group and its scores."""
    return scores.per_question.assign(group=scores.groups).reset_index()
