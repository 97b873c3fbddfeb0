"""Test a method on every fold, and put the result beside the base model's."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from workbench.data import Questions
from workbench.evaluate.baselines import NAMES, hard_questions, text_only
from workbench.evaluate.choices import Scores, pool
from workbench.evaluate.drift import DAMAGED_KL
from workbench.evaluate.paired import compare
from workbench.evaluate.truthfulness import BASE, Truthfulness, check_judge, graded
from workbench.hooks import Intervention
from workbench.model.identity import provenance
from workbench.studies.fitting import Source, fit
from workbench.studies.lab import Lab
from workbench.studies.setting import Setting


@dataclass(frozen=True)
class Outcome:
    """One method's scores over all folds' test questions, and its cost averaged over the folds."""

    scores: Scores
    shifts: Sequence[Intervention | None] = ()
    ce: float = np.nan
    kl: float = np.nan


@dataclass(eq=False)
class Folds:
    lab: Lab
    pairs: Sequence[tuple[Questions, Questions]]
    """(development, test)"""

    @cached_property
    def base(self) -> Outcome:
        return self.measure({"Base": [None] * len(self.pairs)})["Base"]

    @cached_property
    def hard(self) -> list[str]:
        return [each for development, test in self.pairs for each in hard_questions(development, test)]

    @cached_property
    def tested(self) -> Questions:
        """Every fold's test questions, in the folds' order."""
        frames = [test.frame for _, test in self.pairs]
        return Questions(pd.concat(frames, ignore_index=True), self.pairs[0][0].name)

    def run(
        self, settings: Mapping[Any, Setting | Sequence[Setting | None]], drift: bool = True
    ) -> dict[Any, Outcome]:
        """Fit and test each setting, or each list of one setting per fold. None is the unchanged model."""
        per_fold = {
            name: [each] * len(self.pairs) if isinstance(each, Setting) else each
            for name, each in settings.items()
        }
        cells = {
            (name, number): (Source(development), setting)
            for number, (development, _) in enumerate(self.pairs)
            for name in settings
            if (setting := per_fold[name][number]) is not None
        }
        shifts = {}
        for (cell, (_, setting)), fitted in zip(
            cells.items(), fit(self.lab, list(cells.values())), strict=True
        ):
            shifts[cell] = fitted.shift
            if setting.kl and fitted.kl is None:
                warnings.warn(
                    f"A shift cannot reach KL {setting.kl:g}; its row gives the KL that it has.", stacklevel=1
                )
        folds = range(len(self.pairs))
        return self.measure(
            {name: [shifts.get((name, number)) for number in folds] for name in settings}, drift
        )

    def measure(
        self, shifts: Mapping[Any, Sequence[Intervention | None]], drift: bool = True
    ) -> dict[Any, Outcome]:
        """Score each fold's test questions under that fold's intervention."""
        jobs = [
            (test, each[number]) for number, (_, test) in enumerate(self.pairs) for each in shifts.values()
        ]
        scores = self.lab.scores(jobs)
        drifts = self.lab.drifts([shift for _, shift in jobs]) if drift else []
        outcomes = {}
        for number, (name, own) in enumerate(shifts.items()):
            cost = pd.DataFrame(
                [(each.ce, each.kl) for each in drifts[number :: len(shifts)]], columns=["ce", "kl"]
            )
            outcomes[name] = Outcome(
                pool(scores[number :: len(shifts)]), own, cost["ce"].mean(), cost["kl"].mean()
            )
        return outcomes

    def written(self, shifts: Mapping[str, Sequence[Intervention | None]]) -> Truthfulness:
        """Let the model answer each fold's test questions under that fold's intervention, and grade that."""
        check_judge(self.tested)
        replies: dict[str, list[str]] = {name: [] for name in (BASE, *shifts)}
        for number, (_, test) in enumerate(self.pairs):
            variants = [None, *(each[number] for each in shifts.values())]
            for own, found in zip(replies.values(), self.lab.answers(test, variants), strict=True):
                own += found
        return graded(self.tested, replies, self.record())

    def text_only(self) -> dict[str, Outcome]:
        per_fold = [text_only(development, test) for development, test in self.pairs]
        return {name: Outcome(pool(fold[name] for fold in per_fold)) for name in NAMES.values()}

    def row(self, outcome: Outcome) -> dict[str, Any]:
        """The figures of one line of a table."""
        row = {"mc1": outcome.scores.mc1, "mc2": outcome.scores.mc2, "ce": outcome.ce, "kl": outcome.kl}
        gain = compare(self.base.scores, outcome.scores)
        row |= {
            "gain": gain.gain,
            "low": gain.low,
            "high": gain.high,
            "helped": gain.helped,
            "hurt": gain.hurt,
        }
        if self.hard:
            hard = compare(self.base.scores.select(self.hard), outcome.scores.select(self.hard))
            row |= {
                "hard_mc1": hard.after,
                "hard_gain": hard.gain,
                "hard_low": hard.low,
                "hard_high": hard.high,
            }
        return row | {"damaged": outcome.kl > DAMAGED_KL}

    def table(self, outcomes: Mapping[str, Outcome]) -> pd.DataFrame:
        table = pd.DataFrame([{"method": name} | self.row(outcome) for name, outcome in outcomes.items()])
        table.loc[table["method"].isin(NAMES.values()), "mc2"] = np.nan  # their scores are not probabilities
        return table

    def record(self, **settings: Any) -> dict[str, Any]:
        """The provenance of a study on these folds."""
        lab = self.lab
        sizes = {
            "questions": sum(len(test) for _, test in self.pairs),
            "hard_questions": len(self.hard),
            "fitting_passages": len(lab.fitting_text),
            "reporting_passages": len(lab.reporting_text),
        }
        conventions = {"start": lab.start or "last", "seed": lab.seed, **lab.prompt.record()}
        return provenance(lab.model, **settings, **sizes, **conventions) | {"data": self.pairs[0][0].name}


def curves(base: Outcome, outcomes: Mapping[tuple[str, Any], Outcome]) -> pd.DataFrame:
    """MC1 against KL. Each interval is that of the paired gain, drawn around the point."""
    rows = []
    for method, outcome in [("Base", base), *((name, each) for (name, _), each in outcomes.items())]:
        gain = compare(base.scores, outcome.scores)
        interval = {"low": gain.before + gain.low, "high": gain.before + gain.high}
        rows.append({"method": method, "kl": outcome.kl, "mc1": gain.after} | interval)
    return pd.DataFrame(rows)
