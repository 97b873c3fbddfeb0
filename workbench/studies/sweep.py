"""Choose settings on validation items under a KL ceiling, and read the test items once."""

import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from workbench import plots
from workbench.checks import check_count, check_positive
from workbench.data import Prompt, Questions, Shorthand, Statements
from workbench.evaluate.drift import DAMAGED_KL, Text, split_passages
from workbench.methods.contract import Method
from workbench.methods.heads import window_for
from workbench.model.classes import Model, check_model
from workbench.storage import folders
from workbench.storage.cache import Cache
from workbench.studies import named
from workbench.studies.fitting import Source, fit
from workbench.studies.folds import Folds, Outcome, curves
from workbench.studies.setting import STRENGTHS, Setting
from workbench.studies.study import Study

KL_CEILING = 0.43  # what NL-ITI's headline row costs in its paper
VALIDATION_PASSAGES = 4  # enough to rank cells; the chosen one is solved again on all the fitting passages
OWN_COLUMNS = {"fold", "chosen", "damaged"}


class Sweep(pd.DataFrame):
    """A table with a row for each fold and cell, and a column for each setting.

    Only a fold's `chosen` cell has test figures. `.attrs` holds the `gain` over all folds, the chosen
    `shifts`, each cell's `points` on the validation items, and the `provenance`.
    """

    def to_frame(self) -> pd.DataFrame:
        """The rows, as a plain table."""
        return pd.DataFrame({name: self[name].to_numpy() for name in self}, self.index).astype(self.dtypes)

    def figure(self) -> plots.Figure:
        """The validation score of all folds against KL, with a curve for each group of settings."""
        figure = plots.mc1_against_kl(pd.DataFrame(self.attrs["points"]))
        return figure.update_layout(yaxis_title_text=f"Validation {figure.layout.yaxis.title.text}")


def sweep(
    model: Model,
    questions: Questions | Statements,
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
    """Try every combination of a method's settings on validation items, and test each fold's best.

    Questions are scored by MC1. Statements are scored by the Answer Switching Rate of the true ones, and a
    direction or a cone that the method returns is ablated.

    Args:
        model: a TransformerLens model.
        questions: questions with their true and false answers, or true and false statements.
        method: a function `method(model, train, **settings)` that returns an intervention, or one of the
            names "iti", "truth_forest", "truth_forest_mean", "caa", "learned", "random", "dim" and "cone".
        kl_ceiling: no cell that costs more, in nats per token, is chosen. It is the default `kl`, except on
            statements for a method that takes no strength, whose result is used as it is.
        folds: how many folds. Each item is tested in one.
        folder: finished work is kept there, and the same call resumes from it.
        prompt: the format of the questions.
        text: ordinary text for the KL: a name, a path or a list of passages.
        start: the first steered position: "last", "c-2", "c+2" or "all". By default the method's own.
        seed: sets the folds and splits, and is given to the method.
        **grid: the method's settings, and `kl` or `alpha`, each a value or a list of values. `primer=`,
            `chat=` and `system=` set those fields of `prompt`. For statements, `judge=` says how to ask, and
            `calibrate=True` fits its threshold in each fold.
    """
    check_model(model)
    check_count("folds", folds, least=2)
    prompt = Prompt.of(prompt, **{name: grid.pop(name) for name in Shorthand.__annotations__.keys() & grid})
    setting = named.setting_for(method)
    judged: dict[str, Any] = {}
    if isinstance(questions, Statements):
        setting, judged = setting.without("judge", "calibrate")
        judged |= {name: grid.pop(name) for name in ("judge", "calibrate") if name in grid}
    if not grid:
        raise ValueError("The grid is empty; give lists to try, such as k=[6, 12], kl=[0.1, 0.4].")
    if taken := OWN_COLUMNS & grid.keys():
        raise ValueError(f"The table has its own column {min(taken)!r}; give that setting another name.")
    grid = named.without_ignored(method, grid)
    as_it_is = isinstance(questions, Statements) and "kl" not in setting.parameters
    if grid.keys() & {*STRENGTHS} and not setting.sets("alpha"):  # the grid's strength replaces a bound one
        setting = setting.but(kl=None, alpha=None)
    elif not {*STRENGTHS} & {*grid, *setting.values} and not as_it_is:
        setting = setting.but(kl=kl_ceiling)
    cells = checked_grid(setting.grid(**grid), model, kl_ceiling)
    cache = Cache(None if folder is None else Path(folder) / "cells")
    window = window_for(*(cell.values.get(name) for cell in cells for name in ("tau", "rho")))
    study = Study(
        model, *split_passages(text), prompt, start, window=window, seed=seed, cache=cache, **judged
    )
    study.check_fits(questions)
    name, split = (
        method if isinstance(method, str) else setting.name,
        Folds(study, questions.folds(folds, seed)),
    )
    if folder is None:
        return _tuned_and_tested(split, name, cells, kl_ceiling)
    manifest = [named.in_manifest(model, method, cell) for cell in cells]
    folders.claim(
        folder, study.identity(questions) | {"grid": manifest, "kl_ceiling": kl_ceiling, "folds": folds}
    )
    try:
        return _tuned_and_tested(split, name, cells, kl_ceiling)
    finally:
        folders.release(folder)


def _tuned_and_tested(folds: Folds, name: str, cells: list[Setting], kl_ceiling: float) -> Sweep:
    tuning = tune(folds, {name: cells}, kl_ceiling)
    outcome, tested = folds.run(tuning.chosen)[name], []
    for fold, ((_, test), cost) in enumerate(
        zip(folds.pairs, folds.study.drifts(outcome.shifts), strict=True)
    ):
        own = outcome.select(test.ids)
        gain = outcome.over(folds.base, test.ids)
        found = own.means | {"kl": cost.kl, "gain": gain.gain, "low": gain.low, "high": gain.high}
        tested.append({"fold": fold + 1, "chosen": True} | {f"test_{key}": found[key] for key in found})
    table = Sweep(tuning.table.merge(pd.DataFrame(tested), how="left", on=["fold", "chosen"]))
    table.attrs = {
        "gain": outcome.over(folds.base),
        "shifts": list(outcome.shifts),
        "points": _points(name, cells, tuning).to_dict("records"),
        "provenance": folds.record(method=name, kl_ceiling=kl_ceiling, folds=len(folds.pairs)),
    }
    return table


def _points(name: str, cells: list[Setting], tuning: "Tuning") -> pd.DataFrame:
    """Each cell's validation score and KL. Its curve is named by the other settings that vary."""

    def pooled(outcome: Outcome, kl: float) -> Outcome:
        # With three folds or more, an item may validate in several. It counts once.
        return Outcome(outcome.items.drop_duplicates("id"), kl=kl)

    shown = [{key: value for key, value in cell.shown().items() if key not in STRENGTHS} for cell in cells]
    varied = [key for key in shown[0] if len({repr(each.get(key)) for each in shown}) > 1]
    base = tuning.validation.measure({"": [None] * len(tuning.validation.pairs)}, drift=False)[""]
    outcomes = {
        (", ".join([name, *(f"{key}={own.get(key)}" for key in varied)]), number): pooled(
            tuning.outcomes[number], tuning.table["kl"][number :: len(cells)].mean()
        )
        for number, own in enumerate(shown)
    }
    return curves(pooled(base, 0.0), outcomes)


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
    chosen: dict[str, list[Setting | None]]
    """For each grid, the cell that each fold chooses."""
    validation: Folds
    outcomes: dict[int, Outcome]
    """On the validation items, by the cell's number."""


def tune(folds: Folds, grids: Mapping[str, Sequence[Setting]], kl_ceiling: float) -> Tuning:
    """Cells are fitted on training items and ranked by a smooth score: on so few, MC1 and ASR are noise."""
    study = folds.study.with_fitting_text(folds.study.fitting_text[:VALIDATION_PASSAGES])
    sources = [Source(development, tuning=True) for development, _ in folds.pairs]
    validation = Folds(study, [(source.development, source.parts(study)[1]) for source in sources])
    cells = [(name, cell) for name, grid in grids.items() for cell in grid]
    fitted = fit(study, [(source, cell) for source in sources for _, cell in cells])
    shifts = {number: [each.shift for each in fitted[number :: len(cells)]] for number in range(len(cells))}
    outcomes = validation.measure(shifts, drift=False)
    measured = iter(
        study.drifts([each.shift for each in fitted if each.kl is None], folds.study.fitting_text)
    )
    smooth, settings, scores = f"soft_{outcomes[0].metric}", [], []
    for index, (shift, kl) in enumerate(fitted):
        fold, number = divmod(index, len(cells))
        (name, cell), own = cells[number], Outcome(outcomes[number].items.query(f"fold == {fold + 1}"))
        alpha = cell.shown().get("alpha", shift.provenance.get("settings", {}).get("alpha", np.nan))
        means = own.means | {smooth: own.items[smooth].mean()}
        settings.append({"fold": fold + 1, "method": name} | cell.without(*STRENGTHS)[0].shown())
        scores.append(
            {"kl": kl or next(measured).kl, "alpha": alpha}
            | {f"validation_{key}": means[key] for key in means}
        )
    table = pd.DataFrame(settings).join(pd.DataFrame(scores))
    best = table[table["kl"] <= kl_ceiling].groupby(["method", "fold"])[f"validation_{smooth}"].idxmax()
    chosen = {
        name: [
            cells[best[name, fold] % len(cells)][1] if (name, fold) in best else None
            for fold in range(1, len(sources) + 1)
        ]
        for name in grids
    }
    if any(None in own for own in chosen.values()):
        warnings.warn(
            f"In some fold no cell is under KL {kl_ceiling:g}, so the model is left unchanged there.",
            stacklevel=2,
        )
    table = table.assign(damaged=table["kl"] > DAMAGED_KL, chosen=table.index.isin(best))
    return Tuning(table, chosen, validation, outcomes)
