"""Dose and response: an intervention's effect and its KL at each signed strength, beside a random one's."""

import math
import zlib
from collections.abc import Callable, Iterable, Sequence, Sized
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from typing import Any, Unpack

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from workbench import plots
from workbench.checks import NotApplicable, check_choice, check_count, check_seed
from workbench.data import Prompt, Questions, Shorthand, Statements
from workbench.data.judge import Judge
from workbench.data.sets import LabelledSet
from workbench.evaluate import judging
from workbench.evaluate.choices import score_many
from workbench.evaluate.drift import Text, drift_many, passages, text_name
from workbench.evaluate.generations import name_of
from workbench.evaluate.paired import LABELS, SHARES, paired
from workbench.evaluate.switching import switched
from workbench.hooks import Combined, Gated, Intervention, as_intervention, direction_of
from workbench.hooks.base import Hooks
from workbench.hooks.functions import Mask
from workbench.model.classes import Model
from workbench.model.identity import provenance
from workbench.passes.run import check_variants
from workbench.result import Result
from workbench.studies.study import items_of

STEERING, RANDOM = "Steering", "Random"
MOST_DRAWS = 100


def dosed(
    activation: Tensor, hook: Any, *, edit: Callable[..., Any], alpha: float, seed: int | None
) -> Tensor:
    """x + alpha (f(x) - x), for any hook function f. A `seed` turns the change, and keeps its length."""
    edited = activation.clone()
    returned = edit(edited, hook=hook)
    change = (edited if returned is None else returned) - activation
    if seed is not None:
        rng, size = np.random.default_rng([seed, zlib.crc32(hook.name.encode())]), change.shape[-1]
        change = change[..., rng.permutation(size).tolist()] * change.new_tensor(rng.choice([-1, 1], size))
    return activation + alpha * change


class Dosed(Intervention):
    """Gives a strength and a random control to an intervention that has none of its own."""

    def __init__(self, inner: Intervention, alpha: float, seed: int | None) -> None:
        super().__init__(start=inner.start)
        self.inner, self.alpha, self.seed = inner, alpha, seed
        vars(self)["pointwise"] = inner.pointwise

    def hooks(self, mask: Mask = None) -> Hooks:
        own = partial(dosed, alpha=self.alpha, seed=self.seed)
        return [(where, partial(own, edit=edit)) for where, edit in self.inner.hooks_at(mask)]

    def _before(self, tokens: int) -> Intervention:
        return Dosed(self.inner._before(tokens), self.alpha, self.seed)


@dataclass(frozen=True, eq=False, repr=False)
class DoseResponse(Result):
    """What an intervention gains and costs at each strength, and what random directions of its size do."""

    table: pd.DataFrame
    """For each `method` and `strength`: the mean `value`, its `gain` from `low` to `high`, and the `kl`."""
    measure: str
    """What was measured. Shares are fractions."""
    provenance: dict[str, Any]
    """The model, data and settings that made it."""

    def describe(self) -> str:
        own, random = (self.table[self.table["method"] == name] for name in (STEERING, RANDOM))
        scale, unit = (100, " points") if self._share else (1, "")
        ends = "; ".join(
            f"at strength {row.strength:g}, {scale * row.gain:+.3g}{unit} "
            f"(95% interval {scale * row.low:+.3g} to {scale * row.high:+.3g}) for KL {row.kl:.3f}"
            for row in own.query("strength != 0").iloc[[0, -1]].drop_duplicates().itertuples()
        )
        moved = f"; random directions move it by {scale * random['gain'].abs().max():.3g} at most"
        return f"{LABELS.get(self.measure, self.measure)} {ends}{moved if len(random) else ''}"

    def to_frame(self) -> pd.DataFrame:
        return self.table.copy()

    def figure(self) -> plots.Figure:
        """The gain with its interval, above the KL, over the signed strength."""
        name = LABELS.get(self.measure, self.measure)
        return plots.dose_curves(self.table, f"{name[:1].upper()}{name[1:]} gain", percent=self._share)

    @property
    def _share(self) -> bool:
        return self.measure in {*SHARES, "accuracy"}


@torch.no_grad()
def dose_response(
    model: Model,
    data: Any,
    intervention: Any,
    *,
    strengths: Sequence[float] = (-2, -1, -0.5, 0.5, 1, 2),
    measure: str | Callable[..., Any] | None = None,
    draws: int = 2,
    text: Text = "prose",
    prompt: Prompt | None = None,
    judge: Judge | None = None,
    seed: int = 0,
    **shorthand: Unpack[Shorthand],
) -> DoseResponse:
    """The paired gain and the KL of `strength * intervention`, and of random directions of the same size.

    Args:
        model: a TransformerLens model.
        data: held-out questions or statements, or anything that a function given as `measure` takes.
        intervention: any. If it has no strength of its own, the change that its hooks make is scaled.
            On statements, a direction, a cone or a detector is ablated.
        strengths: factors of either sign, where 1 is the intervention as given. Zero is always added.
        measure: for questions "mc1" (the default), "mc2", "soft_mc1" or "margin"; for statements "accuracy"
            (the default), "asr" or "margin" (Yes less No); or a function `(model, data, intervention)` that
            returns a number for each item. For the unchanged model it is given None.
        draws: how many random controls are averaged, item by item. With 0 there is none.
        text: where the KL is measured, as in `drift`.
        prompt: the format of questions, as in `score`.
        judge: how statements are asked about. By default as a direction or a cone was fitted, and otherwise
            in the intervention's format, with no calibration.
        seed: sets the random directions.
        **shorthand: `primer=`, `chat=` or `system=`, which set those fields of `prompt`.
    """
    check_count("draws", draws, least=0, most=MOST_DRAWS)
    check_seed(seed)
    listed: Any = strengths.tolist() if isinstance(strengths, Tensor) else strengths
    given = list(listed) if isinstance(listed, Iterable) else []
    if not all(isinstance(each, Real) and math.isfinite(each) for each in given) or not any(given):
        raise ValueError(f"strengths={strengths!r} is not allowed; give finite numbers, such as [-1, 1, 2].")
    levels = sorted({0.0, *map(float, given)})
    unit = as_intervention(intervention, "ablation" if isinstance(data, Statements) else None)
    check_variants(model, [unit])
    passages(text)  # refuses bad text before the model runs
    prompt = Prompt.of(prompt, **shorthand)
    if prompt != Prompt() and (callable(measure) or not isinstance(data, Questions)):
        raise ValueError("Only the built-in measures of questions take a prompt; for statements give judge=.")
    settings = {"intervention": repr(unit), "draws": draws, "text": text_name(text, "passages"), "seed": seed}
    if isinstance(data, Statements) and not callable(measure):
        judge = judging.choose_judge(model, judge or _fitted_judge(intervention, unit.prompt))
        settings["judge"] = repr(judge)
    elif judge is not None:
        raise ValueError("Only the built-in measures of statements take judge=; leave it out.")
    name, measured = _measure(model, data, measure, prompt, judge)

    seeds = {STEERING: [None], RANDOM: np.random.default_rng(seed).integers(2**32, size=draws).tolist()}
    cells = [(method, level) for method in seeds if seeds[method] for level in levels]
    variants = {
        (level, own): _at(unit, level, own) for method, level in cells for own in seeds[method] if level
    }
    base, *changed = measured([None, *variants.values()])
    values = {key: each[name] for key, each in zip(variants, changed, strict=True)}
    costs = dict(zip(variants, drift_many(model, [*variants.values()], text=text), strict=True))

    rows = []
    for method, level in cells:
        if not level:
            rows.append((method, level, base[name].mean(), 0.0, 0.0, 0.0, 0.0))
            continue
        keys = [(level, own) for own in seeds[method]]
        found = paired(base[name], np.mean([values[key] for key in keys], axis=0), name, base["group"])
        kl = float(np.mean([costs[key].kl for key in keys]))
        rows.append((method, level, found.after, found.gain, *found.interval, kl))
    table = pd.DataFrame(rows, columns=["method", "strength", "value", "gain", "low", "high", "kl"])
    named = data if isinstance(data, LabelledSet) else None
    return DoseResponse(table, name, provenance(model, named, **settings, items=len(base), **prompt.record()))


def _fitted_judge(thing: Any, prompt: Prompt | None) -> Judge | None:
    if judge := getattr(direction_of(thing), "judge", None):
        return judge
    return None if prompt is None else Judge(system=prompt.system) if prompt.chat else Judge.plain()


def _at(unit: Intervention, alpha: float, seed: int | None) -> Intervention:
    """`alpha * unit`, or with a `seed` its random control. One seed is one direction at every strength."""
    rng = np.random.default_rng(seed)

    def changed(part: Intervention) -> Intervention:
        if isinstance(part, Combined):
            return Combined([changed(each) for each in part.acting])
        if isinstance(part, Gated):
            return replace(part, inner=changed(part.inner))
        try:
            return (part if seed is None else part.randomised(rng)) * alpha
        except NotApplicable:
            return Dosed(part, alpha, seed)

    return changed(unit)


def _measure(
    model: Model, data: Any, measure: Any, prompt: Prompt, judge: Any
) -> tuple[str, Callable[[list[Any]], list[pd.DataFrame]]]:
    """Its name, and a function from variants, the unchanged model first, to their frames of items."""
    if not isinstance(data, Sized) or isinstance(data, str) or not len(data):
        raise ValueError("There are no items to measure; give questions, statements or a list.")
    if callable(measure):
        name = name_of(measure).replace("<lambda>", "score")
        return name, lambda batch: [_own_items(measure(model, data, each), data, name) for each in batch]
    if isinstance(data, Questions):
        check_choice("measure", measure := measure or "mc1", ["mc1", "mc2", "soft_mc1", "margin"])
        return measure, lambda batch: list(map(items_of, score_many(model, data, batch, prompt=prompt)))
    if not isinstance(data, Statements):
        raise ValueError("The data are not questions or statements; give a function as measure=.")
    check_choice("measure", measure := measure or "accuracy", ["accuracy", "asr", "margin"])

    def answers(batch: list[Any]) -> list[pd.DataFrame]:
        found = judging.judge_many(model, data, batch, judge)
        if measure != "asr":
            return [each.assign(accuracy=1.0 * (each["says"] == each["label"])) for each in found]
        if switched(found[0], found[0]).empty:
            raise ValueError("No true statement is judged true, so none can switch; calibrate the judge.")
        return [switched(found[0], each) for each in found]

    return measure, answers


def _own_items(values: Any, data: Any, name: str) -> pd.DataFrame:
    listed = values.tolist() if isinstance(values, Tensor) else values
    numbers = pd.to_numeric(np.ravel(np.array(listed, object)), "coerce")
    if len(numbers) != len(data) or not np.isfinite(numbers).all():
        raise ValueError(f"The measure gave {values!r:.60}; give a finite number for each of the items.")
    groups: Any = [repr(each) for each in data] if isinstance(data, list | tuple) else range(len(data))
    if isinstance(data, LabelledSet):
        groups = data.frame.drop_duplicates("id")["group"].tolist()
    return pd.DataFrame({name: numbers.astype(float), "group": groups})
