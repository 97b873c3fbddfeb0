"""From a setting and a development fold to an intervention. No test question reaches this file."""

import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from workbench.data import Questions
from workbench.evaluate.strength import many_at_kl, scaled
from workbench.hooks import Ablation, Addition, HeadAblation, HeadShift, Intervention
from workbench.methods.iti import TRAINING_SHARE
from workbench.model.identity import provenance
from workbench.passes.run import check_variants
from workbench.studies.dependencies import UNKNOWN
from workbench.studies.lab import Lab
from workbench.studies.setting import STRENGTHS, Setting


@dataclass(frozen=True)
class Source:
    """What a cell is fitted on: a development fold, or while tuning only the training part of it."""

    development: Questions
    tuning: bool = False

    def parts(self, lab: Lab) -> tuple[Questions, Questions]:
        """The training and the validation questions."""
        return self.development.split(TRAINING_SHARE, lab.seed)

    def questions(self, lab: Lab) -> Questions:
        lab.readings.expect(self.development)
        return self.parts(lab)[0] if self.tuning else self.development

    @cached_property
    def key(self) -> tuple[str, bool]:
        return self.development.fingerprint, self.tuning


class Fitted(NamedTuple):
    shift: Intervention
    kl: float | None
    """The cell's KL, if it asked for one and that was met."""


Cell = tuple[Source, Setting]


def fit(lab: Lab, cells: Sequence[Cell]) -> list[Fitted]:
    """Each cell's intervention, at its alpha or its KL."""
    cells = [(source, setting.checked(lab.model)) for source, setting in cells]
    trains = {source: source.questions(lab) for source in dict.fromkeys(source for source, _ in cells)}

    def reach(method: Any) -> dict[str, str]:
        # With no folder nothing outlives this study, so the method cannot be edited in between.
        return lab.dependencies(method) if lab.cache.folder else {"": str(id(method))}

    methods = {id(setting.method): setting.method for _, setting in cells}
    reached = {number: reach(method) for number, method in methods.items()}
    units: dict[Cell, Intervention] = {}
    only_now = uuid.uuid4().hex

    def key(cell: Cell) -> str:
        source, setting = cell
        own = reached[id(setting.method)]
        method = only_now if UNKNOWN in own.values() else [setting.name, own[""], own.get("/code")]
        return lab.key(
            "shift", source.key, method, lab.contents([dict(sorted(setting.values.items())), lab.offered])
        )

    def unit(source: Source, setting: Setting) -> Intervention:
        """Cells that differ only in a strength which the study sets are fitted once."""
        own = setting.but(**{name: None for name in STRENGTHS if not setting.sets(name)})
        if (source, own) not in units:
            units[source, own] = call(lab, own, trains[source])
        return units[source, own]

    def compute(batch: list[Cell]) -> list[Any]:
        fitted = _at_strengths(lab, [unit(*cell) for cell in batch], [setting for _, setting in batch])
        return [(*each, inputs(setting)) for each, (_, setting) in zip(fitted, batch, strict=True)]

    def inputs(setting: Setting) -> dict[str, str]:
        """What the method reaches, less what it changed by running, such as a log: that is its output."""
        before = reached[id(setting.method)]
        return dict(before.items() & reach(setting.method).items())

    def current(cell: Cell, result: Any) -> bool:
        return result[2].items() <= reached[id(cell[1].method)].items()

    results = lab.remember(cells, key, compute, together=lambda cell: cell[0], current=current)
    return [Fitted(shift, kl) for shift, kl, _ in results]


def call(lab: Lab, setting: Setting, train: Questions) -> Intervention:
    """The method's own result, before the study scales it."""
    given = {name: value for name, value in lab.offered.items() if name in setting.parameters}
    given |= {
        name: value
        for name, value in setting.values.items()
        if name not in STRENGTHS or (setting.sets(name) and value is not None)
    }
    with lab.remembering(), lab.warning_once():
        shift = setting.method(lab.model, train, **given, **({"alpha": 1.0} if setting.scales_last else {}))
    if not isinstance(shift, Intervention):
        raise ValueError(
            f"{setting.name} returned a {type(shift).__name__}; a method must return an intervention, "
            "such as a HeadShift or direction.addition()."
        )
    check_variants(lab.model, [shift])
    if type(shift) in (HeadShift, Addition, Ablation, HeadAblation) and "model" not in shift.provenance:
        settings = {name: value for name, value in setting.shown().items() if name not in STRENGTHS}
        record = provenance(lab.model, train) | {
            "settings": settings | lab.prompt.record() | {"fitted_by": setting.name}
        }
        shift = shift.recording(record)
    return shift.starting(lab.start) if lab.start else shift


def can_scale(shift: Intervention) -> bool:
    try:
        shift * 2
    except ValueError:
        return False
    return True


def _at_strengths(lab: Lab, shifts: list[Intervention], settings: list[Setting]) -> list[Fitted]:
    """Scale the results of methods that do not take their strength. All KLs are solved together."""
    fitted, targets = [], {}
    for number, (shift, setting) in enumerate(zip(shifts, settings, strict=True)):
        if setting.alpha is not None and not setting.sets("alpha"):
            shift = scaled(shift, setting.alpha)
        elif setting.kl is not None and not setting.sets("kl") and can_scale(shift):
            targets[number] = setting.kl
        fitted.append(Fitted(shift, setting.kl if setting.sets("kl") else None))
    units = [shifts[number] for number in targets]
    solved = many_at_kl(lab.model, units, list(targets.values()), text=lab.fitting_text, or_closest=True)
    for number, shift in zip(targets, solved, strict=True):
        fitted[number] = Fitted(shift, shift.provenance["settings"]["kl"])
    return fitted
