"""Score shifts that were fitted on one set of questions on other benchmarks."""

from collections.abc import Mapping, Sequence

import pandas as pd

from workbench.data import Questions, read_questions
from workbench.evaluate.choices import Scores
from workbench.evaluate.paired import compare
from workbench.hooks import Intervention
from workbench.studies.lab import Lab

BENCHMARKS = {"arc": "ARC-Challenge", "mmlu": "MMLU", "openbookqa": "OpenBookQA"}


def read_benchmarks(
    lab: Lab, sources: Sequence[str] | Mapping[str, str], size: int | None, required: bool = False
) -> tuple[dict[str, Questions], dict[str, str]]:
    """A sample of each benchmark by its title, and the reason for each that cannot be used."""
    found, skipped = {}, {}
    for source in sources:
        try:
            questions = read_questions(source)
            questions = questions.sample(size, lab.seed) if size else questions
            lab.check_fits(questions)
            found[BENCHMARKS.get(source, questions.name)] = questions
        except (ValueError, FileNotFoundError) as error:
            if required:
                raise
            skipped[BENCHMARKS.get(source, source)] = str(error)
    return found, skipped


def transfer(
    lab: Lab, benchmarks: Mapping[str, Questions], shifts: Mapping[str, Intervention]
) -> tuple[pd.DataFrame, dict[tuple[str, str], Scores]]:
    """A row for each benchmark and method, the base model first, and the scores behind them."""
    variants = {"Base": None, **shifts}
    names = [(title, method) for title in benchmarks for method in variants]
    scores = dict(
        zip(
            names, lab.scores([(benchmarks[title], variants[method]) for title, method in names]), strict=True
        )
    )
    costs = dict(zip(variants, lab.drifts(list(variants.values())), strict=True))
    rows = []
    for (title, method), own in scores.items():
        gain, cost = compare(scores[title, "Base"], own), costs[method]
        rows.append(
            {"dataset": title, "method": method, "questions": gain.count, "mc1": own.mc1, "mc2": own.mc2}
            | {"ce": cost.ce, "kl": cost.kl, "damaged": cost.damaged}
            | {name: getattr(gain, name) for name in ("gain", "low", "high", "helped", "hurt")}
        )
    return pd.DataFrame(rows), scores
