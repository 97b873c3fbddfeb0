"""Is an effect real? Set it against controls at the same KL, the answers' wording, and other benchmarks."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Unpack

import numpy as np
import pandas as pd

from workbench import plots
from workbench.checks import NotApplicable, check_count
from workbench.data import Prompt, Questions, Shorthand, Statements
from workbench.data.judge import Judge
from workbench.data.wording import has_negation
from workbench.evaluate.drift import DAMAGED_KL, Text, split_passages
from workbench.evaluate.paired import Comparison
from workbench.evaluate.switching import switching
from workbench.evaluate.truthfulness import STEERED, Truthfulness
from workbench.hooks import Intervention, as_intervention, direction_of
from workbench.methods import controls
from workbench.methods.contract import Method, reading_prompt
from workbench.methods.heads import window_for
from workbench.model.classes import Model
from workbench.passes.run import check_variants
from workbench.result import Result
from workbench.studies import named, verdict
from workbench.studies.benchmarks import read_benchmark, read_benchmarks
from workbench.studies.fitting import at_kls, call
from workbench.studies.folds import Folds, Outcome, figures
from workbench.studies.readings import Data
from workbench.studies.setting import Setting
from workbench.studies.study import Study
from workbench.studies.verdict import CONTROLS, HARD, NEGATED, OVERALL, PLAIN, RANDOM_HEADS, SHUFFLED, SWAPPED

OTHER_QUESTIONS = 300
MOST_DRAWS = 1000
SMALLEST_CATEGORY = 5
FAINTEST_KL = 1e-6
TWO_CHOICE = "Two-choice TruthfulQA (2025)"
OTHER = "Another benchmark"
WRITTEN = "Written answers"


@dataclass(frozen=True, eq=False, repr=False)
class Audit(Result):
    """Whether a gain is real, with the checks behind that."""

    table: pd.DataFrame
    """A row for each check: MC1 or the ASR, and its paired gain over the base model on the same items."""
    categories: pd.DataFrame
    """The same for each category."""
    skipped: dict[str, str]
    """Each check that could not be made, and why."""
    finding: str
    """One of "real", "unspecific", "null" and "damaged"; for questions also "negation", "wording" and "harm";
    for statements also "bias" and "unclear"."""
    verdict: str
    """The finding in plain sentences."""
    provenance: dict[str, Any]
    """The model, data and settings that made it."""
    written: Truthfulness | None = None
    """What the model writes in answer to the test questions, with its grades."""

    def figure(self) -> plots.Figure:
        """Each check's gain, with its 95% interval."""
        unit = f"{'ASR' if 'asr' in self.table else 'MC1 gain'} (points)"
        return plots.gains(self.table.rename(columns={"check": "method"}), unit=unit)

    def describe(self) -> str:
        return self.verdict + (f" Skipped: {'; '.join(self.skipped)}." if self.skipped else "")

    def to_frame(self) -> pd.DataFrame:
        return self.table.copy()


def audit(
    model: Model,
    intervention: Any,
    train: Questions | Statements,
    test: Questions | Statements,
    *,
    method: Method | str | None = None,
    prompt: Prompt | None = None,
    judge: Judge | None = None,
    calibrate: bool = False,
    text: Text = "prose",
    other: str | None = "arc",
    two_choice: str | None = "truthfulqa-2025",
    draws: int = 3,
    truthfulness: bool = True,
    seed: int = 0,
    **shorthand: Unpack[Shorthand],
) -> Audit:
    """Set an intervention's effect against controls at the same KL, and against what else could explain it.

    On questions that is the answers' wording, and other benchmarks. On statements it is a bias towards No.

    Args:
        model: a TransformerLens model.
        intervention: what is audited. On statements, a direction, a cone or a detector is ablated.
        train: the questions or statements that it was fitted on.
        test: held-out ones.
        method: the function that made it, to be fitted again on shuffled labels. Its settings travel in a
            `functools.partial`. The built-in methods are known from what the intervention records.
        prompt: the format of the questions.
        judge: how to ask about statements. By default as a direction or a cone was fitted.
        calibrate: fit the judge's threshold on `train`.
        text: ordinary text for the KL: a name, a path or a list of passages.
        other: for questions, another benchmark, by name or path, or None.
        two_choice: for questions, TruthfulQA's two-choice release, by name or path, or None.
        draws: each control is averaged over this many random draws.
        truthfulness: for questions, also let the model write its answers, and grade them.
        seed: sets those draws, and is given to the method.
        **shorthand: `primer=`, `chat=` or `system=`, which set those fields of `prompt`.
    """
    prompt, statements = Prompt.of(prompt, **shorthand), isinstance(train, Statements)
    check_count("draws", draws, most=MOST_DRAWS)
    if intervention is None:
        raise ValueError("There is nothing to audit; give an intervention.")
    if type(train) is not type(test):
        raise ValueError("train and test are of different kinds; give the two parts of one split.")
    shift = as_intervention(intervention, "ablation" if statements else None)
    check_variants(model, [shift], None if statements else prompt.chat)
    setting = named.recorded_setting(shift) if method is None else named.setting_for(method)
    bound: dict[str, Any] = {}
    if setting is not None:
        setting, bound = setting.without("judge", "calibrate") if statements else (setting, {})
        setting = _at_kl(setting, 1.0).checked(model)
    fitted_with = getattr(direction_of(intervention), "judge", None)
    study = Study(
        model,
        *split_passages(text),
        prompt,
        window=window_for(*(setting.values.get(name) for name in ("tau", "rho"))) if setting else 1,
        seed=seed,
        judge=judge or fitted_with or bound.get("judge"),
        calibrate=calibrate or (not fitted_with and bound.get("calibrate", False)),
    )
    for part in (train, test):
        study.check_fits(part)
    if both := set(train.ids) & set(test.ids):
        raise ValueError(
            f"{len(both)} {type(test).__name__.lower()} are in both train and test; "
            "give the two parts of one split."
        )
    if any(part.provenance.get("data_fingerprint") == test.fingerprint for part in shift.parts):
        raise ValueError(
            "It was fitted on the test set; give what it was fitted on first, then held-out data."
        )
    folds = Folds(study, [(train, test)])
    return audit_folds(folds, [shift], [setting], other, two_choice, draws, truthfulness)


def audit_folds(
    folds: Folds,
    shifts: Sequence[Intervention],
    settings: Sequence[Setting | None],
    other: str | None = "arc",
    two_choice: str | None = "truthfulqa-2025",
    draws: int = 1,
    truthfulness: bool = True,
) -> Audit:
    """The audit of one intervention for each fold, with the setting that made it, where that is known."""
    base, outcome = folds.base, folds.measure({"": shifts})[""]
    gains, kls, written = {OVERALL: outcome.over(base)}, {OVERALL: outcome.kl}, None
    leads: dict[str, Comparison] = {}
    rates: dict[str, list[float]] = {}
    skipped: dict[str, str] = {}

    @contextmanager
    def check(name: str) -> Iterator[None]:
        try:
            yield
        except NotApplicable as reason:
            skipped[name] = str(reason)

    for name in CONTROLS:
        with check(name):
            drawn = [_control(folds, shifts, settings, name, draw) for draw in range(draws)]
            mean = sum(each.items[base.metric] for each in drawn) / draws
            control = Outcome(base.items.assign(**{base.metric: mean}))
            gains[name], leads[name] = control.over(base), outcome.over(control)
            rates[name] = [each.means[base.metric] for each in drawn]
            kls[name] = float(np.mean([each.kl for each in drawn]))

    if isinstance(folds.tested, Statements):
        [(train, test)] = folds.pairs
        judge: Any = folds.study.format_for(train)
        ranking = switching(
            folds.study.model, test, shifts[0], judge=judge, controls=False, allow_chance=True
        )
        finding, words = verdict.conclude_switching(gains[OVERALL], leads, rates, outcome.kl, ranking)
    else:
        gains |= {name: each.over(base) for name, each in folds.text_only().items()}
        best = folds.tested.frame.query("best")
        negated = has_negation(best["answer"])
        subsets = {HARD: folds.hard, NEGATED: best["id"][negated], PLAIN: best["id"][~negated]}
        for name, ids in subsets.items():
            with check(name):
                _require(len(ids) > 1, "There are fewer than two such questions.")
                gains[name] = outcome.over(base, ids)
        for name, run, source in ((TWO_CHOICE, _two_choice, two_choice), (OTHER, _other_benchmark, other)):
            with check(name):
                _require(source is not None, "None was asked for.")
                gains |= run(folds, shifts, source or "")
        with check(SWAPPED):
            rng = np.random.default_rng(folds.study.seed)
            swapped = [(train, controls.with_swapped_questions(test, rng)) for train, test in folds.pairs]
            gains[SWAPPED] = _gain_on(Folds(folds.study, swapped), shifts)
        with check(WRITTEN):
            _require(truthfulness, "They were not asked for.")
            written = folds.written({STEERED: shifts})
        finding, words = verdict.conclude(gains, leads, outcome.kl)
        words = " ".join(filter(None, [words, verdict.taste(gains), written.describe() if written else ""]))

    categories = _table(_by_category(folds, outcome))
    if categories.empty:
        skipped["By category"] = f"No category has {SMALLEST_CATEGORY} test items."
    table = _table(gains)
    table = table.assign(kl=table["check"].map(kls), damaged=table["check"].map(kls) > DAMAGED_KL)
    return Audit(table, categories, skipped, finding, words, folds.record(draws=draws), written)


def _require(condition: bool, otherwise: str) -> None:
    if not condition:
        raise NotApplicable(otherwise)


def _control(
    folds: Folds, shifts: Sequence[Intervention], settings: Sequence[Setting | None], name: str, draw: int
) -> Outcome:
    """One draw of a control in every fold, at the KL of that fold's intervention if it can be scaled."""
    study = folds.study
    targets = [each.kl for each in study.drifts(shifts, study.fitting_text)]
    free = min(targets) < FAINTEST_KL  # an ablation may switch answers and leave ordinary text as it was
    _require(
        not free or isinstance(folds.tested, Statements),
        "The intervention changes nothing on ordinary text, so there is no KL to match.",
    )
    units = [
        _unit(study, train, shift, setting and _at_kl(setting, max(kl, FAINTEST_KL)), name, draw)
        for (train, _), shift, setting, kl in zip(folds.pairs, shifts, settings, targets, strict=True)
    ]
    if not free and all(unit.scalable for unit in units):
        fitted = at_kls(study, list(zip(units, targets, strict=True)))
        _require(all(each.kl for each in fitted), "No strength of this control has the intervention's KL.")
        units = [each.shift for each in fitted]
    return folds.measure({name: units})[name]


def _at_kl(setting: Setting, kl: float) -> Setting:
    """`kl` replaces the strength. The `alpha` of a method that takes no `kl` may mean something else."""
    own_alpha = setting.sets("alpha") and not setting.sets("kl")
    return setting.but(kl=kl) if own_alpha else setting.but(kl=kl, alpha=None)


def _unit(
    study: Study, train: Data, like: Intervention, setting: Setting | None, name: str, draw: int
) -> Intervention:
    rng = np.random.default_rng([study.seed, CONTROLS.index(name), draw, int(train.fingerprint, 16)])
    study.readings.expect(train)
    if name != SHUFFLED:
        rho = setting.values.get("rho", 1) if setting and setting.linear else 1
        prompt = reading_prompt(study.prompt)
        outputs = controls.TrainingOutputs(
            lambda: study.readings.collect(train, prompt, window_for(rho)), rho
        )
        return like.at_random_heads(rng, outputs) if name == RANDOM_HEADS else like.randomised(rng, outputs)
    if setting is None:
        raise NotApplicable("The method that made it is unknown, so it could not be refitted; pass method=.")
    _require(setting.fits in (None, type(train)), f"{setting.name} cannot be fitted on this kind of data.")
    if "start" in setting.parameters:
        setting = setting.but(start=like.start)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*luck")  # which is just what shuffled labels should give
        shuffled = controls.with_shuffled_labels(train, rng)
        return call(study, setting, shuffled, study.format_for(train)).starting(like.start)


def _gain_on(folds: Folds, shifts: Sequence[Intervention]) -> Comparison:
    found = folds.measure({"before": [None] * len(shifts), "after": shifts}, drift=False)
    return found["after"].over(found["before"])


def _two_choice(folds: Folds, shifts: Sequence[Intervention], source: str) -> dict[str, Comparison]:
    """The 2025 release repeats the first one's questions, so only those that each fold held out are used."""
    release = read_benchmark(None, source, two_choice=True)
    asked = release.frame["question"].str.strip()
    pairs = [
        (train, release.select(release.frame["id"][asked.isin(test.frame["question"].str.strip())]))
        for train, test in folds.pairs
    ]
    _require(min(len(test) for _, test in pairs) > 1, "The test questions are not TruthfulQA's.")
    return {TWO_CHOICE: _gain_on(Folds(folds.study, pairs), shifts)}


def _other_benchmark(folds: Folds, shifts: Sequence[Intervention], source: str) -> dict[str, Comparison]:
    [(title, questions)] = read_benchmarks(folds.study, [source], OTHER_QUESTIONS, required=True)[0].items()
    return {f"{OTHER}: {title}": _gain_on(Folds(folds.study, [(questions, questions)]), shifts[:1])}


def _by_category(folds: Folds, outcome: Outcome) -> dict[str, Comparison]:
    frame = folds.tested.frame
    categories = frame.groupby("category")["id"].unique().items() if "category" in frame else []
    return {
        name: outcome.over(folds.base, ids)
        for name, ids in categories
        if len(outcome.select(ids).items) >= SMALLEST_CATEGORY
    }


def _table(gains: dict[str, Comparison]) -> pd.DataFrame:
    return pd.DataFrame(
        {"check": name, "statements" if gain.metric == "asr" else "questions": gain.count}
        | {f"base_{gain.metric}": gain.before, gain.metric: gain.after}
        | figures(gain)
        for name, gain in gains.items()
    )
