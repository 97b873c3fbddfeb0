"""Choose settings on validation questions under a KL ceiling, and read the test questions once."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import pandas as pd

from workbench.checks import check_positive
from workbench.data import Questions
from workbench.evaluate.drift import DAMAGED_KL, Text, split_passages
from workbench.evaluate.paired import compare
from workbench.model.classes import Model, check_model
from workbench.storage import folders
from workbench.storage.cache import Cache
from workbench.studies.fitting import Source, fit
from workbench.studies.folds import Folds
from workbench.studies.lab import Lab
from workbench.studies.setting import Setting

KL_CEILING = 0.43  # what NL-ITI's headline row costs in its paper
VALIDATION_PASSAGES = 4  # enough to rank cells; the chosen one is solved again on all the fitting passages


def sweep(
    model: Model,
    questions: Questions,
    *,
    method: str = "iti",
    kl_ceiling: float = KL_CEILING,
    folds: int = 2,
    folder: str | Path | None = None,
    primer: str | None = None,
    text: Text = "prose",
    chat: bool = False,
    system: str | None = None,
    start: str = "last",
    seed: int = 0,
    **grid: Any,
) -> pd.DataFrame:
    """Try every combination of `k`, `kl` or `alpha`, `tau`, `rho` and `probe`, each a value or a list.

    The table has a row for each fold and cell. Only a fold's `chosen` cell has test figures, and `.attrs`
    holds the `gain` over all folds and the chosen `shifts`. With `folder`, finished cells are kept there, and
    the same call resumes from them.
    """
    check_model(model)
    if not grid:
        raise ValueError("The grid is empty; give lists to try, such as k=[6, 12], kl=[0.1, 0.4].")
    strength = {} if grid.keys() & {"kl", "alpha"} else {"kl": kl_ceiling}
    cells = checked_grid(
        Setting(method).grid(**grid, **strength), model.cfg.n_layers * model.cfg.n_heads, kl_ceiling
    )
    cache = Cache(None if folder is None else Path(folder) / "cells")
    window = max(max(cell.tau, cell.rho) for cell in cells)
    lab = Lab(
        model, *split_passages(text), primer or "", chat, system, start, window=window, seed=seed, cache=cache
    )
    lab.check_fits(questions)
    study = Folds(lab, questions.folds(folds, seed))
    if folder is not None:
        run = {"grid": [asdict(cell) for cell in cells], "kl_ceiling": kl_ceiling, "folds": folds}
        folders.claim(folder, lab.identity(questions) | run)

    table, chosen = tune(study, {method: cells}, kl_ceiling)
    outcome = study.run(chosen)[method]
    tested = []
    for number, ((_, test), cost) in enumerate(
        zip(study.pairs, lab.drifts(outcome.shifts), strict=True), start=1
    ):
        scores = outcome.scores.select(test.ids)
        gain = compare(study.base.scores.select(test.ids), scores)
        figures = {
            "mc1": scores.mc1,
            "mc2": scores.mc2,
            "kl": cost.kl,
            "gain": gain.gain,
            "low": gain.low,
            "high": gain.high,
        }
        tested.append(
            {"fold": number, "chosen": True} | {f"test_{name}": value for name, value in figures.items()}
        )
    table = table.merge(pd.DataFrame(tested), how="left", on=["fold", "chosen"])
    table.attrs = {"gain": compare(study.base.scores, outcome.scores), "shifts": list(outcome.shifts)}
    return table


def checked_grid(cells: Sequence[Setting], heads: int, kl_ceiling: float) -> list[Setting]:
    check_positive("kl_ceiling", kl_ceiling)
    cells = list(dict.fromkeys(cell.checked(heads) for cell in cells))
    if all(cell.kl is not None and cell.kl > kl_ceiling for cell in cells):
        raise ValueError(
            f"Every kl in the grid is above the ceiling of {kl_ceiling:g}; raise kl_ceiling, or lower kl."
        )
    return cells


def tune(
    folds: Folds, grids: Mapping[str, Sequence[Setting]], kl_ceiling: float
) -> tuple[pd.DataFrame, dict[str, list[Setting | None]]]:
    """Each cell's validation figures, and for each grid the cell that each fold chooses.

    Cells are fitted on training questions and ranked by soft MC1, since MC1 on so few questions is noise.
    """
    lab = folds.lab.with_fitting_text(folds.lab.fitting_text[:VALIDATION_PASSAGES])
    sources = [Source(development, tuning=True) for development, _ in folds.pairs]
    validation = [source.parts(lab)[1] for source in sources]
    cells = [
        (fold, name, cell) for fold in range(len(sources)) for name, grid in grids.items() for cell in grid
    ]
    shifts = fit(lab, [(sources[fold], cell) for fold, _, cell in cells])
    scores = lab.scores(
        [(validation[fold], shift) for (fold, _, _), shift in zip(cells, shifts, strict=True)]
    )
    unsolved = [shift for shift in shifts if shift.provenance["settings"]["kl"] is None]
    measured = iter(folds.lab.drifts(unsolved, folds.lab.fitting_text))
    table = pd.DataFrame(
        {"fold": fold + 1}
        | asdict(cell)
        | {
            "method": name,
            "alpha": shift.provenance["settings"]["alpha"],
            "kl": shift.provenance["settings"]["kl"] or next(measured).kl,
            "validation_mc1": own.mc1,
            "validation_mc2": own.mc2,
            "validation_soft_mc1": own.per_question["soft_mc1"].mean(),
        }
        for (fold, name, cell), shift, own in zip(cells, shifts, scores, strict=True)
    )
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
    return table.assign(damaged=table["kl"] > DAMAGED_KL, chosen=table.index.isin(best)), chosen
