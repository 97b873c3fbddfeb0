"""Score shifts that were fitted on one set of questions on other benchmarks."""

from collections.abc import Iterable, Mapping
from typing import Any

import pandas as pd

from workbench.checks import NotApplicable
from workbench.data import Questions, read_questions
from workbench.evaluate.arms import BASE
from workbench.evaluate.drift import DAMAGED_KL
from workbench.hooks import Intervention
from workbench.studies.folds import Folds, Outcome, figures
from workbench.studies.study import Study

BENCHMARKS = {"arc": "ARC-Challenge", "mmlu": "MMLU", "openbookqa": "OpenBookQA"}


def read_benchmark(study: Study | None, source: str, size: int | None = None, **options: Any) -> Questions:
    """A benchmark's sample. One that cannot be had, or does not fit the model, is `NotApplicable`."""
    try:
        questions = read_questions(source, **options)
        if study is not None:
            questions = questions.sample(size, study.seed) if size else questions
            study.check_fits(questions)
    except (ValueError, FileNotFoundError) as error:
        raise NotApplicable(str(error)) from error
    return questions


def read_benchmarks(
    study: Study, sources: Iterable[str], size: int | None, required: bool = False
) -> tuple[dict[str, Questions], dict[str, str]]:
    """A sample of each benchmark by its title, and the reason for each that cannot be used."""
    found, skipped = {}, {}
    for source in sources:
        try:
            questions = read_benchmark(study, source, size)
            found[BENCHMARKS.get(source, questions.name)] = questions
        except NotApplicable as error:
            if required:
                raise
            skipped[BENCHMARKS.get(source, source)] = str(error)
    return found, skipped


def transfer(
    study: Study, benchmarks: Mapping[str, Questions], shifts: Mapping[str, Intervention]
) -> tuple[pd.DataFrame, dict[tuple[str, str], Outcome]]:
    """A row for each benchmark and method, the base model first, and the outcomes behind them."""
    variants: dict[str, Any] = {BASE: [None]} | {name: [shift] for name, shift in shifts.items()}
    outcomes = {
        (title, method): outcome
        for title, questions in benchmarks.items()
        for method, outcome in Folds(study, [(questions, questions)]).measure(variants).items()
    }
    rows = [
        {"dataset": title, "method": method, "questions": len(own.items)}
        | own.means
        | {"ce": own.ce, "kl": own.kl, "damaged": own.kl > DAMAGED_KL}
        | figures(own.over(outcomes[title, BASE]))
        for (title, method), own in outcomes.items()
    ]
    return pd.DataFrame(rows), outcomes
