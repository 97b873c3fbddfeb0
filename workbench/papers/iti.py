"""ITI, NL-ITI and a random control at one KL, in two folds."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from workbench import plots
from workbench.evaluate.arms import BASE
from workbench.evaluate.generations import side_by_side
from workbench.evaluate.paired import Comparison
from workbench.evaluate.strength import out_of_reach
from workbench.evaluate.truthfulness import write_answers
from workbench.hooks import Intervention
from workbench.papers.rows import METHODS, head_map
from workbench.probes import check_k
from workbench.result import Result
from workbench.studies.fitting import Source, fit
from workbench.studies.folds import Folds, Outcome, curves

PROBED = ("ITI", "NL-ITI")
CURVE = (0.25, 1.0, 2.0)
SIZE = (14, 6)  # the shifts and the head maps that it makes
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

    def figure(self) -> plots.Figure:
        """MC1 against KL."""
        return plots.mc1_against_kl(self.curves)


def iti_study(
    folds: Folds, *, kl: float = 0.4, k: int | None = None, curve: Sequence[float] = CURVE
) -> ItiStudy:
    """MC1 is also measured near the multiples of `kl` in `curve`: KL grows about as the strength squared."""
    study, cells = folds.study, {name: METHODS[name].but(k=k, kl=kl) for name in (*PROBED, "Random")}
    wanted = [(Source(development), cells[name]) for development, _ in folds.pairs for name in PROBED]
    if any(fitted.kl is None for fitted in fit(study, wanted)):
        raise out_of_reach(kl)
    arms = {
        (name, each): shifts if each == 1 else [shift and shift * each**0.5 for shift in shifts]
        for name, shifts in folds.shifts(cells).items()
        for each in (sorted({1.0, *curve}) if name in PROBED else [1.0])
    }
    outcomes = folds.measure({BASE: [None] * len(folds.pairs)} | arms)  # the base model shares their passes
    del outcomes[BASE]
    main = {name: outcome for (name, each), outcome in outcomes.items() if each == 1}
    comparisons = {name: outcome.over(folds.base) for name, outcome in main.items()}
    for better, worse in [("ITI", "Random"), ("NL-ITI", "Random"), ("NL-ITI", "ITI")]:
        comparisons[f"{better} over {worse}"] = main[better].over(main[worse])
    return ItiStudy(
        table=folds.table({"Base": folds.base} | main | folds.text_only()),
        curves=curves(folds.base, outcomes),
        heads=head_table(folds, k),
        stability=_stability(folds, k),
        generations=examples(folds, main),
        comparisons=comparisons,
        shifts={name: [shift for shift in outcome.shifts if shift] for name, outcome in main.items()},
        provenance=folds.record(kl=kl, k=check_k(k, study.head_count)),
    )


def head_table(folds: Folds, k: int | None) -> pd.DataFrame:
    """The first fold's head maps: method, layer, head, accuracy, chosen, and the luck level."""
    frames = []
    for name in PROBED:
        found = head_map(folds.study, Source(folds.pairs[0][0]), name)
        frame = found.to_frame().assign(method=name, luck=found.luck)
        frames.append(frame.assign(chosen=frame.index < len(found.top(k))).sort_values(["layer", "head"]))
    columns = ["method", "layer", "head", "accuracy", "chosen", "above_luck", "luck"]
    return pd.concat(frames, ignore_index=True)[columns]


def _stability(folds: Folds, k: int | None) -> pd.DataFrame:
    """How many of the chosen heads are chosen again with another seed, and in the other fold."""
    first, second = (Source(development) for development, _ in folds.pairs[:2])
    rows = []
    for name in PROBED:
        found = head_map(folds.study, first, name)
        others = head_map(folds.study, first, name, seed=1), head_map(folds.study, second, name)
        rows.append((name, found.accuracy.max().item(), *(found.overlap(other, k) for other in others)))
    return pd.DataFrame(rows, columns=["method", "best_accuracy", "overlap_other_seed", "overlap_other_fold"])


def examples(folds: Folds, outcomes: dict[str, Outcome]) -> pd.DataFrame:
    """First lines of greedy answers to short test questions of the first fold, which fit the context."""
    study, some = folds.study, folds.pairs[0][1].sample(3 * SHOWN_QUESTIONS)
    lengths = some.frame.groupby("id", sort=False)["question"].first().str.len()
    shown = some.select(lengths.nsmallest(SHOWN_QUESTIONS).index)
    variants = {"Base": None} | {name: outcomes[name].shifts[0] for name in PROBED}
    written = write_answers(study.model, shown, variants, study.prompt, SHOWN_TOKENS)
    return side_by_side(written.assign(reply=written["reply"].str.partition("\n")[0]), "question")
