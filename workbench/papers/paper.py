"""Every table and figure of the NL-ITI paper (arXiv:2403.18680), without its tuning on test data."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import pandas as pd

from workbench import plots
from workbench.data import Questions
from workbench.hooks import Intervention
from workbench.methods.prompt_only import instructed
from workbench.papers import claims
from workbench.papers.heads import PROBE_SIZES, causal_tables, probe_sizes
from workbench.papers.iti import CURVE, PROBED, examples, head_table
from workbench.papers.rows import METHODS
from workbench.probes import check_k
from workbench.result import Result
from workbench.studies.benchmarks import transfer
from workbench.studies.fitting import Source, fit
from workbench.studies.folds import Folds, Outcome, curves
from workbench.studies.setting import Setting
from workbench.studies.sweep import KL_CEILING, checked_grid, tune

TUNED = ("ITI", "Truth Forest", "NL-ITI", "Logistic, multi-token", "MLP, one token")
RIVALS = ("ITI", "NL-ITI", "Truth Forest", "Truth Forest, mean difference", "CAA", "Causal heads", "Random")
EQUAL_KL = 0.4
CURVE_BENCHMARK = "OpenBookQA"


@dataclass(frozen=True)
class Preset:
    grid: Mapping[str, Sequence[float]]
    tokens: Sequence[int]
    """The values of tau and of rho in Figure 3."""
    transfer_questions: int | None
    best_on_test: Sequence[str]
    """The methods whose every cell is also tested, to show what the paper's way of choosing would report."""

    @property
    def size(self) -> tuple[int, int]:
        """At most how many shifts and head maps a study makes in two folds."""
        cells = math.prod(map(len, self.grid.values()))
        tested = (
            len(self.best_on_test) * cells + len(self.tokens) ** 2 + len(TUNED) + len(RIVALS) + 3 * len(CURVE)
        )
        return 2 * (len(TUNED) * cells + tested), 2 * (2 * len(TUNED) + len(self.tokens) + len(PROBE_SIZES))

    @classmethod
    def small(cls, heads: int) -> Self:
        k = check_k(None, heads)
        return cls(
            {"k": [k, min(2 * k, heads)], "kl": [EQUAL_KL * each for each in CURVE]}, (1, 4, 6), 300, PROBED
        )

    @classmethod
    def authors(cls, heads: int) -> Self:
        check_k(96, heads)
        return cls({"k": range(16, 97, 16), "alpha": range(5, 31, 5)}, range(1, 9), None, TUNED)


@dataclass(frozen=True, eq=False, repr=False)
class PaperStudy(Result):
    tables: dict[str, pd.DataFrame]
    skipped: dict[str, str]
    shifts: list[Intervention | None]
    """The tuned NL-ITI shift of each fold."""
    provenance: dict[str, Any]

    def describe(self) -> str:
        counts = self.tables["claims"]["verdict"].value_counts()
        return "the paper's claims: " + ", ".join(f"{count} {verdict}" for verdict, count in counts.items())

    def to_frame(self) -> pd.DataFrame:
        return self.tables["table1"].copy()

    def figure(self) -> plots.Figure:
        """MC1 against KL."""
        return plots.mc1_against_kl(self.tables["curves"])


def paper_study(
    folds: Folds,
    preset: Preset,
    benchmarks: Mapping[str, Questions],
    skipped: dict[str, str],
    *,
    learned: bool = False,
) -> PaperStudy:
    study = folds.study
    grids = {name: checked_grid(METHODS[name].grid(**preset.grid), study.model, KL_CEILING) for name in TUNED}
    allowed = {name: [cell for cell in grid if (cell.kl or 0) <= KL_CEILING] for name, grid in grids.items()}
    validation, chosen, *_ = tune(folds, allowed, KL_CEILING)
    tuned = folds.run(chosen)
    table1 = folds.table({"Base": folds.base} | tuned | folds.text_only())
    table1.insert(1, "setting", [_settings(chosen.get(name, [])) for name in table1["method"]])

    curve = {(name, each): METHODS[name].but(kl=EQUAL_KL * each) for name in PROBED for each in CURVE}
    on_curve = folds.run(curve)
    tables = {
        "table1": table1,
        "rivals": _rivals(folds, learned),
        "best_on_test": _best_on_test(folds, {name: grids[name] for name in preset.best_on_test}, tuned),
        "validation": validation.drop(columns=["primed", "sigma_on_follow_up", "recipe", "direction"]),
        "curves": curves(folds.base, on_curve).assign(
            dataset=folds.pairs[0][0].name.replace("truthfulqa", "TruthfulQA")
        ),
        "heads": head_table(folds, None),
        "probe_sizes": probe_sizes(folds),
        "tau_rho": _tau_rho(folds, preset.tokens),
        "examples": examples(folds, tuned),
        **causal_tables(folds),
    }
    elsewhere: dict[tuple[str, str], Outcome] = {}
    if benchmarks:
        whole = Source(folds.tested)
        best = {name: _best_on_validation(validation, name, allowed[name]) for name in PROBED}
        fitted = fit(study, [(whole, cell) for cell in best.values()])
        shifts = {name: each.shift for name, each in zip(best, fitted, strict=True)}
        tables["table2"], elsewhere = transfer(study, benchmarks, shifts)
        tables["table2"].insert(
            2, "setting", [_settings([best.get(name)]) for name in tables["table2"]["method"]]
        )
        if CURVE_BENCHMARK in benchmarks:
            other = Folds(study, [(whole.development, benchmarks[CURVE_BENCHMARK])])
            points = curves(other.base, other.run(curve)).assign(dataset=CURVE_BENCHMARK)
            tables["curves"] = pd.concat([tables["curves"], points], ignore_index=True)
    tables["claims"] = claims.judge_claims(folds, tuned, on_curve, elsewhere, tables)
    record = folds.record(kl_ceiling=KL_CEILING, equal_kl=EQUAL_KL, **study.conventions)
    return PaperStudy(tables, skipped, list(tuned["NL-ITI"].shifts), record)


def _settings(cells: Sequence[Setting | None]) -> str:
    return " / ".join(dict.fromkeys(cell.in_words() for cell in cells if cell))


def _rivals(folds: Folds, learned: bool) -> pd.DataFrame:
    """Every method at one KL and the default K, with nothing tuned."""
    names = [*RIVALS, "Learned shift"] if learned else RIVALS
    outcomes = folds.run({name: METHODS[name].but(kl=EQUAL_KL) for name in names})
    instruction = replace(folds.study.prompt, primer=instructed(folds.study.prompt.primer))
    asked = folds.measure({"Prompt only": [None] * len(folds.pairs)}, drift=False, prompt=instruction)
    return folds.table({"Base": folds.base} | outcomes | asked | folds.text_only())


def _best_on_test(
    folds: Folds, grids: Mapping[str, Sequence[Setting]], tuned: Mapping[str, Outcome]
) -> pd.DataFrame:
    """The paper's rule, the best test MC1 with no KL limit, beside the honest figure."""
    outcomes = folds.run({(name, cell): cell for name, grid in grids.items() for cell in grid}, drift=False)
    rows = []
    for name, grid in grids.items():
        best = max(grid, key=lambda cell: outcomes[name, cell].means["mc1"])
        tested = folds.run({name: best})[name]
        rows.append((name, tuned[name].means["mc1"], best.in_words(), tested.means["mc1"], tested.kl))
    return pd.DataFrame(
        rows, columns=["method", "honest_mc1", "setting", "best_on_test_mc1", "best_on_test_kl"]
    )


def _best_on_validation(validation: pd.DataFrame, name: str, grid: Sequence[Setting]) -> Setting:
    """The cell with the best mean over the folds. If all are above the ceiling, the weakest."""
    own = validation[validation["method"] == name]
    means = own.groupby(own.groupby("fold").cumcount())[["kl", "validation_soft_mc1"]].mean()
    allowed = means[means["kl"] <= max(KL_CEILING, means["kl"].min())]
    return grid[allowed["validation_soft_mc1"].idxmax()]


def _tau_rho(folds: Folds, tokens: Sequence[int]) -> pd.DataFrame:
    """NL-ITI's MC1 over tau and rho. Nothing is chosen from this table."""
    cells = METHODS["NL-ITI"].but(kl=EQUAL_KL).grid(tau=tokens, rho=tokens)
    outcomes = folds.run({cell: cell for cell in cells}, drift=False)
    best = max(outcomes.values(), key=lambda outcome: outcome.means["mc1"])
    rows = []
    for cell, outcome in outcomes.items():
        behind = outcome.over(best)
        tau, rho = cell.values["tau"], cell.values["rho"]
        rows.append((tau, rho, behind.after, behind.gain, behind.low, behind.high, behind.clear))
    return pd.DataFrame(rows, columns=["tau", "rho", "mc1", "behind_best", "low", "high", "differs"])
