"""The edge where a name becomes a method: the names that `sweep` takes, and those that results record."""

import warnings
from dataclasses import fields
from typing import Any

from workbench.checks import check_choice
from workbench.data import Questions, Statements
from workbench.hooks import HeadShift, Intervention
from workbench.methods.caa import caa, checked_caa_settings
from workbench.methods.cone import fit_cone
from workbench.methods.contract import Method
from workbench.methods.controls import random_shift
from workbench.methods.dim import dim
from workbench.methods.fit_iti import fit_iti
from workbench.methods.heads import RANKINGS, checked_head_settings
from workbench.methods.learned import Recipe, learn_shift
from workbench.methods.pca import pca_vectors
from workbench.methods.truth_forest import fit_truth_forest
from workbench.model.classes import Model
from workbench.probes import check_k
from workbench.studies.setting import STRENGTHS, SUPPLIED, Setting

ITI = Setting(fit_iti, linear=True, check=checked_head_settings)
TRUTH_FOREST = Setting(fit_truth_forest, linear=True, check=checked_head_settings)
NAMED = {
    "iti": ITI,
    "truth_forest": TRUTH_FOREST,
    "truth_forest_mean": TRUTH_FOREST.but(direction="mean"),
    "caa": Setting(caa, linear=True, check=checked_caa_settings),
    "learned": Setting(learn_shift, fits=Questions),
    "learn_shift": Setting(learn_shift, fits=Questions),
    "pca_vectors": Setting(pca_vectors, linear=True, fits=Questions),
    "random": Setting(random_shift, linear=True, check=checked_head_settings),
    "dim": Setting(dim, fits=Statements),
    "cone": Setting(fit_cone, fits=Statements),
}
# Every named method accepts these in a grid, though not every one has them.
SHARED = {"probe": "logistic", "tau": 1, "rho": 1, "k": None}


def setting_for(method: str | Method) -> Setting:
    """A name and its function give the same cell."""
    if not isinstance(method, str):
        own = Setting.of(method)
        return next((each.but(**own.values) for each in NAMED.values() if each.method is own.method), own)
    check_choice("method", method, NAMED)
    return NAMED[method]


def without_ignored(method: str | Method, grid: dict[str, Any]) -> dict[str, Any]:
    """A grid less the shared settings that a named method does not have, which would be shown as tried."""
    if not isinstance(method, str):
        return grid
    if ignored := [name for name in SHARED if name in grid and name not in NAMED[method].parameters]:
        warnings.warn(f"{method!r} has no {' or '.join(ignored)}, so that is left out.", stacklevel=3)
    return {name: values for name, values in grid.items() if name not in ignored}


def in_manifest(model: Model, method: str | Method, cell: Setting) -> dict[str, Any]:
    """A cell as an output folder records it. That of a named method is the same in every release."""
    if not isinstance(method, str):
        return {"method": cell.name} | cell.shown()
    shared = SHARED | {"k": check_k(None, model.cfg.n_layers * model.cfg.n_heads), "kl": None, "alpha": None}
    default = NAMED[method].but(kl=1.0).checked(model).shown()
    own = {
        name: value for name, value in cell.shown().items() if name in shared or value != default.get(name)
    }
    return {"method": method} | shared | own


def recorded_setting(intervention: Intervention) -> Setting | None:
    """The method that made an intervention, with its settings, if it is one of ours."""
    record = dict(intervention.provenance.get("settings", {}))
    if (named := NAMED.get(str(record.get("method")))) is None:
        return None
    record |= {"recipe": "paper"} if "hidden" in record and not record.get("recipe") else {}  # format 2
    if named is ITI and record.get("probe") not in RANKINGS and isinstance(intervention, HeadShift):
        record |= {"probe": None, "k": None, "heads": intervention.heads}
    record["primed"] = bool(record.get("primer"))
    names = [*named.parameters, *(field.name for field in fields(Recipe) if named.method is learn_shift)]
    left_out = {*SUPPLIED, *STRENGTHS, "judge"} - {"seed"}
    values = {name: record.get(name) for name in names if name not in left_out}
    return named.but(**{name: value for name, value in values.items() if value is not None})
