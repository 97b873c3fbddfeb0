"""Choose settings on validation questions under a KL ceiling, and read the test questions once."""

import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd

from workbench.checks import check_count, check_positive
from workbench.data import Prompt, Questions, Shorthand
from workbench.evaluate.choices import Scores
from workbench.evaluate.drift import DAMAGED_KL, Text, split_passages
from workbench.evaluate.paired import compare
from workbench.methods.contract import Method
from workbench.methods.iti import window_for
from workbench.model.classes import Model, check_model
from workbench.storage import folders
from workbench.storage.cache import Cache
from workbench.studies import named
from workbench.studies.fitting import Source, fit
from workbench.studies.folds import Folds, Outcome, curves
from workbench.studies.lab import Lab
from workbench.studies.setting import STRENGTHS, Setting

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

KL_CEILING = 0.43  # what NL-ITI's headline row costs in its paper
VALIDATION_PASSAGES = 4  # enough to rank cells; the chosen one is solved again on all the fitting passages
OWN_COLUMNS = {"fold", "chosen", "damaged"}


class Sweep(pd.DataFrame):
    """A table with a row for each fold and cell, and a column for each setting.

    Only a fold's `chosen` cell has test figures. `.attrs` holds the `gain` over all folds, the chosen
    `shifts`, each cell's `points` on the validation questions, and the `provenance`.
    """

    def figure(self) -> "Figure":
        """MC1 against KL on the validation questions of all folds, a curve for each group of settings."""
        from workbench import plots

        figure = plots.mc1_against_kl(pd.DataFrame(self.attrs["points"]))
        return figure.update_layout(yaxis_title_text="Validation MC1 (%)")


def sweep(
    model: Model,
    questions: Questions,
    *,
    method: str | Method = "iti",
    kl_ceiling: float = KL_CEILING,
    folds: int = 2,
    folder: str | Path | None = None,
    prompt: Prompt | None = None,
    text: Text = "prose",
    start: str | None = None,
    seed: int = 0,
    **grid: Any,
) -> Sweep:
    """Try every combination of a method's settings on validation questions, and test each fold's best.

    Args:
        model: a TransformerLens model.
        questions: with their true and false answers.
        method: a function `method(model, train, **settings)` that returns an intervention, or one of the
            names "iti", "truth_forest", "truth_forest_mean", "caa", "learned" and "random".
        kl_ceiling: no cell that costs more, in nats per token, is chosen. It is the default `kl`.
        folds: how many folds. Each question is tested in one.
        folder: finished cells are kept there, and the same call resumes from them.
        prompt: the format of the questions.
        text: ordinary text for the KL: a name, a path or a list of passages.
        start: the first steered position: "last", "c-2", "c+2" or "all". By default the method's own.
        seed: sets the folds and splits, and is given to the method.
        **grid: the method's settings, and `kl` or `alpha`, each a value or a list of values. `primer=`,
            `chat=` and `system=` set those fields of `prompt`.
    """
    check_model(model)
    check_count("folds", folds, least=2)
    prompt = Prompt.of(prompt, **{name: grid.pop(name) for name in Shorthand.__annotations__.keys() & grid})
    if not grid:
        raise ValueError("The grid is empty; give lists to try, such as k=[6, 12], kl=[0.1, 0.4].")
    if taken := OWN_COLUMNS & grid.keys():
        raise ValueError(f"The table has its own column {min(taken)!r}; give that setting another name.")
    setting, grid = named.setting_for(method), named.without_ignored(method, grid)
    if grid.keys() & {*STRENGTHS} and not setting.sets("alpha"):  # the grid's strength replaces a bound one
        setting = setting.but(kl=None, alpha=None)
    elif not {*STRENGTHS} & {*grid, *setting.values}:
        setting = setting.but(kl=kl_ceiling)
    cells = checked_grid(setting.grid(**grid), model, kl_ceiling)
    cache = Cache(None if folder is None else Path(folder) / "cells")
    window = window_for(*(cell.values.get(name) for cell in cells for name in ("tau", "rho")))
    lab = Lab(model, *split_passages(text), prompt, start, window=window, seed=seed, cache=cache)
    lab.check_fits(questions)
    study, name = (
        Folds(lab, questions.folds(folds, seed)),
        method if isinstance(method, str) else setting.name,
    )
    if folder is None:
        return _tuned_and_tested(study, name, cells, kl_ceiling)
    run = {
        "grid": [named.in_manifest(model, method, cell) for cell in cells],
        "kl_ceiling": kl_ceiling,
        "folds": folds,
    }
    folders.claim(folder, lab.identity(questions) | run)
    try:
        return _tuned_and_tested(study, name, cells, kl_ceiling)
    finally:
        folders.release(folder)


def _tuned_and_tested(study: Folds, name: str, cells: list[Setting], kl_ceiling: float) -> Sweep:
    tuning = tune(study, {name: cells}, kl_ceiling)
    outcome, tested = study.run(tuning.chosen)[name], []
    for fold, ((_, test), cost) in enumerate(
        zip(study.pairs, study.lab.drifts(outcome.shifts), strict=True), start=1
    ):
        scores = outcome.scores.select(test.ids)
        gain = compare(study.base.scores.select(test.ids), scores)
        figures = {"mc1": scores.mc1, "mc2": scores.mc2, "kl": cost.kl}
        figures |= {"gain": gain.gain, "low": gain.low, "high": gain.high}
        tested.append(
            {"fold": fold, "chosen": True} | {f"test_{key}": value for key, value in figures.items()}
        )
    table = Sweep(tuning.table.merge(pd.DataFrame(tested), how="left", on=["fold", "chosen"]))
    table.attrs = {
        "gain": compare(study.base.scores, outcome.scores),
        "shifts": list(outcome.shifts),
        "points": _points(study, name, cells, tuning).to_dict("records"),
        "provenance": study.record(method=name, kl_ceiling=kl_ceiling, folds=len(study.pairs)),
    }
    return table


def _points(study: Folds, name: str, cells: list[Setting], tuning: "Tuning") -> pd.DataFrame:
    """Each cell's validation MC1 and KL. Its curve is named by the settings that vary, the strength apart."""

    def pooled(scores: Sequence[Scores]) -> Scores:
        # With three folds or more, a question may validate in several. It counts once.
        answers = pd.concat(
            [each.answers.assign(fold=fold) for fold, each in enumerate(scores)], ignore_index=True
        )
        return Scores(answers[answers["fold"] == answers.groupby("id")["fold"].transform("min")])

    validation = [Source(development).parts(study.lab)[1] for development, _ in study.pairs]
    base = pooled(study.lab.scores([(questions, None) for questions in validation]))
    shown = [{key: value for key, value in cell.shown().items() if key not in STRENGTHS} for cell in cells]
    varied = [key for key in shown[0] if len({repr(each.get(key)) for each in shown}) > 1]
    outcomes = {
        (", ".join([name, *(f"{key}={own.get(key)}" for key in varied)]), number): Outcome(
            pooled(tuning.scores[number :: len(cells)]), kl=tuning.table["kl"][number :: len(cells)].mean()
        )
        for number, own in enumerate(shown)
    }
    return curves(Outcome(base, kl=0.0), outcomes)


def checked_grid(cells: Sequence[Setting], model: Model, kl_ceiling: float) -> list[Setting]:
    check_positive("kl_ceiling", kl_ceiling)
    cells = list(dict.fromkeys(cell.checked(model) for cell in cells))
    if all(cell.kl is not None and cell.kl > kl_ceiling for cell in cells):
        raise ValueError(
            f"Every kl in the grid is above the ceiling of {kl_ceiling:g}; raise kl_ceiling, or lower kl."
        )
    return cells


class Tuning(NamedTuple):
    table: pd.DataFrame
    """Each cell's validation figures, fold by fold."""
    scores: list[Scores]
    """The validation scores behind each row."""
    chosen: dict[str, list[Setting | None]]
    """For each grid, the cell that each fold chooses."""


def tune(folds: Folds, grids: Mapping[str, Sequence[Setting]], kl_ceiling: float) -> Tuning:
    """Cells are fitted on training questions, and ranked by soft MC1: on so few questions, MC1 is noise."""
    lab = folds.lab.with_fitting_text(folds.lab.fitting_text[:VALIDATION_PASSAGES])
    sources = [Source(development, tuning=True) for development, _ in folds.pairs]
    validation = [source.parts(lab)[1] for source in sources]
    cells = [
        (fold, name, cell) for fold in range(len(sources)) for name, grid in grids.items() for cell in grid
    ]
    fitted = fit(lab, [(sources[fold], cell) for fold, _, cell in cells])
    scores = lab.scores(
        [(validation[fold], each.shift) for (fold, _, _), each in zip(cells, fitted, strict=True)]
    )
    measured = iter(
        folds.lab.drifts([each.shift for each in fitted if each.kl is None], folds.lab.fitting_text)
    )
    settings = pd.DataFrame({"fold": fold + 1, "method": name} | cell.shown() for fold, name, cell in cells)
    figures = pd.DataFrame(
        {
            "kl": kl or next(measured).kl,
            "alpha": cell.shown().get("alpha", shift.provenance.get("settings", {}).get("alpha", np.nan)),
            "validation_mc1": own.mc1,
            "validation_mc2": own.mc2,
            "validation_soft_mc1": own.per_question["soft_mc1"].mean(),
        }
        for (_, _, cell), (shift, kl), own in zip(cells, fitted, scores, strict=True)
    )
    table = settings.drop(columns=list(STRENGTHS), errors="ignore").join(figures)
    best = table[table["kl"] <= kl_ceiling].groupby(["method", "fold"])["validation_soft_mc1"].idxmax()
    chosen = {
        name: [
            cells[best[name, fold]][2] if (name, fold) in best else None
            for fold in range(1, len(sources) + 1)
        ]
        for name in grids
    }
    if any(None in own for own in chosen.values()):
        warnings.warn(
            f"In some fold no cell is under KL {kl_ceiling:g}, so the model is left unchanged there.",
            stacklevel=2,
        )
    return Tuning(
        table.assign(damaged=table["kl"] > DAMAGED_KL, chosen=table.index.isin(best)), scores, chosen
    )
