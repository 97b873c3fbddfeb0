"""From a setting and a development fold to an intervention. No test item reaches this file."""

import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from workbench.data import Statements
from workbench.data.judge import Judge
from workbench.evaluate.strength import scaled, solve_strengths
from workbench.hooks import Intervention, as_intervention
from workbench.methods.contract import reading_prompt
from workbench.methods.fit_iti import TRAINING_SHARE
from workbench.methods.heads import window_for
from workbench.model.classes import hooked_modules
from workbench.model.identity import provenance
from workbench.passes.capture import WINDOW
from workbench.passes.run import check_variants
from workbench.record import public
from workbench.studies.memo import is_ours
from workbench.studies.readings import Data
from workbench.studies.setting import STRENGTHS, Setting
from workbench.studies.study import Study


@dataclass(frozen=True)
class Source:
    """What a cell is fitted on: a development fold, or while tuning only the training part of it."""

    development: Data
    tuning: bool = False

    def parts(self, study: Study) -> tuple[Data, Data]:
        """The training and the validation items."""
        return self.development.split(TRAINING_SHARE, study.seed)

    def train(self, study: Study) -> Data:
        study.readings.expect(self.development)
        return self.parts(study)[0] if self.tuning else self.development


class Fitted(NamedTuple):
    shift: Intervention
    kl: float | None
    """The cell's KL, if it asked for one and that was met."""


Cell = tuple[Source, Setting]


def fit(study: Study, cells: Sequence[Cell]) -> list[Fitted]:
    """Each cell's intervention, at its alpha or its KL. Cells that differ only in a scale share one fit."""
    cells = [(source, setting.checked(study.model)) for source, setting in cells]
    unscaled = [
        (source, setting.but(**{name: None for name in STRENGTHS if not setting.sets(name)}))
        for source, setting in cells
    ]
    trains = {source: source.train(study) for source in dict.fromkeys(source for source, _ in cells)}
    units: dict[Cell, Intervention] = {}
    for source, train in trains.items():
        settings = [setting for own, setting in dict.fromkeys(unscaled) if own == source]
        found = _fit_each(study, settings, train, study.format_for(source.development))
        units |= {(source, setting): unit for setting, unit in found.items()}

    fitted, targets = [], {}
    for number, (cell, (_, setting)) in enumerate(zip(unscaled, cells, strict=True)):
        shift = units[cell]
        if setting.alpha is not None and not setting.sets("alpha"):
            shift = scaled(shift, setting.alpha)
        elif setting.kl is not None and not setting.sets("kl") and shift.scalable:
            targets[number] = shift, setting.kl
        fitted.append(Fitted(shift, setting.kl if setting.sets("kl") else None))
    for number, solved in zip(targets, at_kls(study, list(targets.values())), strict=True):
        fitted[number] = solved
    return fitted


def at_kls(study: Study, jobs: Sequence[tuple[Intervention, float]]) -> list[Fitted]:
    """Each intervention at its KL on the fitting passages, or as near to it as it gets."""

    def solve(batch: list[tuple[Intervention, float]]) -> list[tuple[float, bool]]:
        units, kls = zip(*batch, strict=True)
        return solve_strengths(study.model, units, kls, study.fitting_text)

    solved = study.memo.remember("shift", jobs, study.fitting_text, solve)
    return [
        Fitted(scaled(unit, alpha, kl), kl) if met else Fitted(scaled(unit, alpha), None)
        for (unit, kl), (alpha, met) in zip(jobs, solved, strict=True)
    ]


def _fit_each(study: Study, settings: list[Setting], train: Data, asked: Any) -> dict[Setting, Intervention]:
    """The package's own methods are kept. The user's, or a file that one reads, may have changed since."""

    def compute(batch: list[Setting]) -> list[Intervention]:
        return [call(study, setting, train, asked) for setting in batch]

    ours = [each for each in settings if is_ours(each.method) and "text" not in each.values]
    others = [each for each in settings if each not in ours]
    context = train, asked, study.fitting_text, study.prompt, study.start, study.seed, dict(study.conventions)
    kept = study.memo.remember("shift", ours, context, compute, at_once=1)
    return dict(zip(ours + others, kept + compute(others), strict=True))


def _given(study: Study, setting: Setting, asked: Any) -> dict[str, Any]:
    """The method's keywords, apart from the shared work."""
    offered = {"text": list(study.fitting_text), "prompt": study.prompt, "seed": int(study.seed)}
    offered |= {"start": study.start} if study.start else {}
    offered |= {"judge": asked} if isinstance(asked, Judge) else {}
    own = {
        name: value
        for name, value in setting.values.items()
        if name not in STRENGTHS or (setting.sets(name) and value is not None)
    }
    named = setting.parameters
    if "text" in named and named["text"].default == "instructions":  # which passages cannot stand in for
        del offered["text"]
    given = {name: value for name, value in offered.items() if name in named} | own
    given |= {name: value for name, value in study.conventions.items() if name in named}
    return given | ({"alpha": 1.0} if setting.linear else {})


def call(study: Study, setting: Setting, train: Data, asked: Any = None) -> Intervention:
    """The method's own result, before the study scales it. `asked` is the fold's judge, if it has one."""
    model, given = study.model, _given(study, setting, asked)
    if "once" in setting.parameters:
        given["once"] = study.memo.once
    if "activations" in setting.parameters and "activations" not in given:
        pooled = [given[name] for name in ("tau", "rho", "window") if name in given]
        window = window_for(*pooled) if pooled or setting.linear else WINDOW
        prompt = reading_prompt(given.get("prompt", study.prompt), given.get("primed", False))
        given["activations"] = study.readings.collect(train, prompt, window, given.get("site", "heads"))
    hooked = hooked_modules(model)
    with _warning_once(study.warned):
        made = setting.method(model, replace(train, frame=train.to_frame()), **given)
    if hooked_modules(model) != hooked:
        raise ValueError(
            f"{setting.name} left hooks on the model; add them in a `with` block, or remove them."
        )
    if not isinstance(made, Intervention) and not {"ablation", "direction"} & {*dir(made)}:
        raise ValueError(
            f"{setting.name} returned a {type(made).__name__}; a method must return an intervention, "
            "such as a HeadShift, or a direction."
        )
    shift = as_intervention(made, "ablation" if isinstance(train, Statements) else None)
    check_variants(model, [shift])
    if is_ours(type(shift)) and not shift.provenance:
        settings = {name: value for name, value in setting.shown().items() if name not in STRENGTHS}
        record = provenance(model, train, **study.prompt.record())
        record["settings"] |= public(settings) | {"fitted_by": setting.name}
        shift = shift.recording(record)._with(
            "prompt", asked.format if isinstance(asked, Judge) else study.prompt
        )
    return shift.starting(study.start) if study.start else shift


@contextmanager
def _warning_once(warned: set[str]) -> Iterator[None]:
    """Of the warnings that differ only in their numbers, as from cell to cell, pass on the first."""
    with warnings.catch_warnings(record=True) as caught:
        yield
    for each in caught:
        if (words := re.sub(r"[\d.]+", "", str(each.message))) not in warned:
            warned.add(words)
            warnings.warn_explicit(each.message, each.category, each.filename, each.lineno)
