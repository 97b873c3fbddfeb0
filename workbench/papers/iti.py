"""ITI, NL-ITI and a random control at one KL, in two folds."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd

from workbench.data import Prompt
from workbench.evaluate.paired import Comparison, compare
from workbench.evaluate.strength import out_of_reach
from workbench.hooks import Intervention
from workbench.model.identity import provenance
from workbench.passes.generation import generate
from workbench.result import Result
from workbench.studies.fitting import Source, fit, head_map
from workbench.studies.folds import Folds, Outcome
from workbench.studies.setting import METHODS

PROBED = ("ITI", "NL-ITI")
CURVE = (0.25, 1.0, 2.0)
SHOWN_QUESTIONS = 4
SHOWN_TOKENS = 24


@dataclass(frozen=True, eq=False, repr=False)
class ItiStudy(Result):
    table: pd.DataFrame
    curves: pd.DataFrame
    heads: pd.DataFrame
    stability: pd.DataFrame
    generations: pd.DataFrame
    comparisons: dict[str, Comparison]
    shifts: dict[str, list[Intervention]]
    """By method, one for each fold."""
    provenance: dict[str, Any]

    def describe(self) -> str:
        return "; ".join(f"{name} {self.comparisons[name].in_words()}" for name in PROBED)

    def to_frame(self) -> pd.DataFrame:
        return self.table.copy()


def iti_study(
    folds: Folds, *, kl: float = 0.4, k: int | None = None, curve: Sequence[float] = CURVE
) -> ItiStudy:
    """`curve` holds the multiples of `kl` at which MC1 is also measured."""
    lab = folds.lab
    cells = {
        (name, each): replace(METHODS[name], k=k, kl=kl * each)
        for name in PROBED
        for each in sorted({1.0, *curve})
    }
    wanted = [(Source(development), cells[name, 1.0]) for development, _ in folds.pairs for name in PROBED]
    if any(shift.provenance["settings"]["kl"] is None for shift in fit(lab, wanted)):
        raise out_of_reach(kl)
    outcomes = folds.run(cells | {("Random", 1.0): replace(METHODS["Random"], k=k, kl=kl)})
    main = {name: outcome for (name, each), outcome in outcomes.items() if each == 1}
    comparisons = {name: compare(folds.base.scores, outcome.scores) for name, outcome in main.items()}
    for better, worse in [("ITI", "Random"), ("NL-ITI", "Random"), ("NL-ITI", "ITI")]:
        comparisons[f"{better} over {worse}"] = compare(main[worse].scores, main[better].scores)
    return ItiStudy(
        table=folds.table({"Base": folds.base} | main | folds.text_only()),
        curves=folds.curves(outcomes),
        heads=head_table(folds, k),
        stability=_stability(folds, k),
        generations=_generations(folds, main),
        comparisons=comparisons,
        shifts={name: [shift for shift in outcome.shifts if shift] for name, outcome in main.items()},
        provenance=study_record(folds, kl=kl, k=cells["ITI", 1.0].checked(lab.head_count).k),
    )


def study_record(folds: Folds, **settings: Any) -> dict[str, Any]:
    lab = folds.lab
    sizes = {
        "questions": sum(len(test) for _, test in folds.pairs),
        "hard_questions": len(folds.hard),
        "fitting_passages": len(lab.fitting_text),
        "reporting_passages": len(lab.reporting_text),
    }
    record = provenance(lab.model, **settings, **sizes, start=lab.start, seed=lab.seed, **lab.prompting)
    return record | {"data": folds.pairs[0][0].name}


def head_table(folds: Folds, k: int | None) -> pd.DataFrame:
    """The first fold's head maps: method, layer, head, accuracy, chosen."""
    frames = []
    for name in PROBED:
        found = head_map(folds.lab, Source(folds.pairs[0][0]), METHODS[name].probe, METHODS[name].tau)
        frame = found.to_frame()
        frames.append(
            frame.assign(method=name, chosen=frame.index < len(found.top(k))).sort_values(["layer", "head"])
        )
    return pd.concat(frames, ignore_index=True)[["method", "layer", "head", "accuracy", "chosen"]]


def _stability(folds: Folds, k: int | None) -> pd.DataFrame:
    """How many of the chosen heads are chosen again with another seed, and in the other fold."""
    first, second = (Source(development) for development, _ in folds.pairs[:2])
    rows = []
    for name in PROBED:
        kind, tau = METHODS[name].probe, METHODS[name].tau
        found = head_map(folds.lab, first, kind, tau)
        rows.append(
            {
                "method": name,
                "best_accuracy": found.accuracy.max().item(),
                "overlap_other_seed": found.overlap(head_map(folds.lab, first, kind, tau, seed=1), k),
                "overlap_other_fold": found.overlap(head_map(folds.lab, second, kind, tau), k),
            }
        )
    return pd.DataFrame(rows)


def _generations(folds: Folds, outcomes: dict[str, Outcome]) -> pd.DataFrame:
    """Greedy answers to short test questions of the first fold, which leave room in the context."""
    lab = folds.lab
    questions = sorted(folds.pairs[0][1].sample(3 * SHOWN_QUESTIONS).frame["question"].unique(), key=len)[
        :SHOWN_QUESTIONS
    ]
    prompts = [Prompt(**lab.prompting).ask(question) for question in questions]
    options: dict[str, Any] = {"chat": lab.chat, "system": lab.system, "stop": None if lab.chat else "\nQ:"}
    columns = {"Question": questions}
    for name, shift in [("Base", None), *((name, outcomes[name].shifts[0]) for name in PROBED)]:
        texts = generate(lab.model, prompts, shift, max_new_tokens=SHOWN_TOKENS, **options)
        columns[name] = [text.strip() for text in texts]
    return pd.DataFrame(columns)
