"""Test a method on every fold, and put the result beside the base model's."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd

from workbench.data import Prompt
from workbench.evaluate.arms import BASE, Arm, gain, run_arms
from workbench.evaluate.choices import NAMES, hard_questions, text_only
from workbench.evaluate.drift import DAMAGED_KL
from workbench.evaluate.paired import Comparison
from workbench.evaluate.truthfulness import Truthfulness, check_judge, grade_answers
from workbench.hooks import Intervention
from workbench.model.identity import provenance
from workbench.studies.fitting import Source, fit
from workbench.studies.setting import Setting
from workbench.studies.study import Study, items_of

GAIN = ("gain", "low", "high", "helped", "hurt")
Shifts = Sequence[Intervention | None]
"""One for each fold. None is the unchanged model."""
Settings = Mapping[Any, Setting | Sequence[Setting | None]]
"""By name: a setting for all folds, or likewise one for each."""


@dataclass(frozen=True)
class Outcome:
    """One method on all folds' test items, and its cost averaged over the folds."""

    items: pd.DataFrame
    """A row for each question or statement: its `id`, its `group` and its scores."""
    shifts: Shifts = ()
    ce: float = np.nan
    kl: float = np.nan

    @property
    def metric(self) -> str:
        """What gains are in: MC1 for questions, and the Answer Switching Rate for statements."""
        return "asr" if "asr" in self.items else "mc1"

    @property
    def means(self) -> dict[str, float]:
        return {name: float(self.items[name].mean()) for name in ("mc1", "mc2", "asr") if name in self.items}

    def select(self, ids: Iterable[str]) -> "Outcome":
        return replace(self, items=self.items[self.items["id"].isin(list(ids))])

    def over(self, other: "Outcome", ids: Iterable[str] | None = None) -> Comparison:
        """The paired gain over another outcome on the same items, or on those of `ids`."""
        arms = {"own": self.items} | ({} if other is self else {BASE: other.items})
        table = pd.concat(items.assign(arm=name) for name, items in arms.items())
        table = table if ids is None else table[table["id"].isin(list(ids))]
        return gain(table, "own", self.metric, over=list(arms)[-1])


def figures(comparison: Comparison) -> dict[str, Any]:
    return {name: getattr(comparison, name) for name in GAIN}


@dataclass(eq=False)
class Folds:
    study: Study
    pairs: Sequence[tuple[Any, Any]]
    """(development, test), of questions or of statements."""

    @cached_property
    def base(self) -> Outcome:
        return self.measure({BASE: [None] * len(self.pairs)})[BASE]

    @cached_property
    def hard(self) -> list[str]:
        """The test questions that the wording model gets wrong."""
        pairs = self.pairs if self.base.metric == "mc1" else []
        return [each for development, test in pairs for each in hard_questions(development, test)]

    @cached_property
    def tested(self) -> Any:
        """Every fold's test items, in the folds' order."""
        return replace(
            self.pairs[0][0], frame=pd.concat([test.frame for _, test in self.pairs], ignore_index=True)
        )

    def run(self, settings: Settings, drift: bool = True) -> dict[Any, Outcome]:
        """Fit each on every fold's development items, and test it on the others."""
        return self.measure(self.shifts(settings), drift)

    def shifts(self, settings: Settings) -> dict[Any, Shifts]:
        cells = {
            (name, fold): (Source(development), setting)
            for fold, (development, _) in enumerate(self.pairs)
            for name, each in settings.items()
            if (setting := each if isinstance(each, Setting) else each[fold]) is not None
        }
        shifts = {}
        for (cell, (_, setting)), fitted in zip(
            cells.items(), fit(self.study, [*cells.values()]), strict=True
        ):
            shifts[cell] = fitted.shift
            if setting.kl and fitted.kl is None:
                warnings.warn(
                    f"A shift cannot reach KL {setting.kl:g}; its row gives the KL that it has.", stacklevel=1
                )
        return {name: [shifts.get((name, fold)) for fold in range(len(self.pairs))] for name in settings}

    def measure(
        self, shifts: Mapping[Any, Shifts], drift: bool = True, prompt: Prompt | None = None
    ) -> dict[Any, Outcome]:
        """Each fold's test items under that fold's intervention. `prompt` replaces the study's."""
        tables, costs = [], []
        for fold, (development, test) in enumerate(self.pairs):
            asked, variants = (
                prompt or self.study.format_for(development),
                [own[fold] for own in shifts.values()],
            )
            arms = {str(number): Arm(variant, asked) for number, variant in enumerate(variants)}
            tables.append(run_arms(arms, partial(self.study.measure, test)).assign(fold=fold + 1))
            found = [(each.ce, each.kl) for each in self.study.drifts(variants)] if drift else []
            costs.append(found or [(np.nan, np.nan)] * len(variants))
        by_arm, cost = pd.concat(tables).groupby("arm"), np.mean(costs, axis=0)
        return {
            name: Outcome(by_arm.get_group(str(number)).reset_index(drop=True), own, *cost[number].tolist())
            for number, (name, own) in enumerate(shifts.items())
        }

    def written(self, shifts: Mapping[str, Shifts]) -> Truthfulness:
        """Let the model answer each fold's test questions under that fold's intervention, and grade that."""
        check_judge(self.tested)
        tables = [
            self.study.answers(test, {BASE: None} | {name: own[fold] for name, own in shifts.items()})
            for fold, (_, test) in enumerate(self.pairs)
        ]
        by_method = pd.concat(own for _, own in pd.concat(tables).groupby("method", sort=False))
        return grade_answers(self.tested, by_method, self.record())

    def text_only(self) -> dict[str, Outcome]:
        per_fold = [text_only(development, test) for development, test in self.pairs]
        return {name: Outcome(pd.concat(items_of(own[name]) for own in per_fold)) for name in NAMES.values()}

    def row(self, outcome: Outcome) -> dict[str, Any]:
        """The figures of one line of a table."""
        row = outcome.means | {"ce": outcome.ce, "kl": outcome.kl} | figures(outcome.over(self.base))
        if len(self.hard) > 1:  # one question can show nothing
            hard = outcome.over(self.base, self.hard)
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
        study = self.study
        sizes = {
            type(self.tested).__name__.lower(): len(self.tested),
            "hard_questions": len(self.hard),
            "fitting_passages": len(study.fitting_text),
            "reporting_passages": len(study.reporting_text),
        }
        conventions = {"start": study.start or "last", "seed": study.seed, **study.prompt.record()}
        return provenance(study.model, **settings, **sizes, **conventions) | {"data": self.tested.name}


def curves(base: Outcome, outcomes: Mapping[tuple[str, Any], Outcome]) -> pd.DataFrame:
    """The score against KL. Each interval is that of the paired gain, drawn around the point."""
    rows = []
    for method, outcome in [(BASE, base), *((name, each) for (name, _), each in outcomes.items())]:
        own = outcome.over(base)
        interval = {"low": max(0.0, own.before + own.low), "high": min(1.0, own.before + own.high)}
        rows.append({"method": method, "kl": outcome.kl, base.metric: own.after} | interval)
    return pd.DataFrame(rows)
