"""Is a gain real? Set it against controls at the same KL, the answers' wording, and other benchmarks."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np
import pandas as pd

from workbench.checks import check_count
from workbench.data import Prompt, Questions, Shorthand, read_questions
from workbench.data.wording import has_negation
from workbench.evaluate.choices import Scores
from workbench.evaluate.drift import DAMAGED_KL, Text, split_passages
from workbench.evaluate.paired import Comparison, compare, paired
from workbench.evaluate.strength import many_at_kl
from workbench.evaluate.truthfulness import STEERED, Truthfulness
from workbench.hooks import Intervention
from workbench.methods import controls
from workbench.methods.contract import Method, reading_prompt
from workbench.methods.iti import window_for
from workbench.model.classes import Model
from workbench.passes.run import check_variants
from workbench.probes import Activations
from workbench.result import Result
from workbench.studies import named, verdict
from workbench.studies.benchmarks import read_benchmarks
from workbench.studies.fitting import call, can_scale
from workbench.studies.folds import Folds, Outcome
from workbench.studies.lab import Lab
from workbench.studies.setting import Setting
from workbench.studies.verdict import (
    CONTROLS,
    HARD,
    NEGATED,
    OVERALL,
    PLAIN,
    RANDOM_HEADS,
    SHUFFLED,
    SWAPPED,
)

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

OTHER_QUESTIONS = 300
MOST_DRAWS = 1000
SMALLEST_CATEGORY = 5
TWO_CHOICE = "Two-choice TruthfulQA (2025)"
OTHER = "Another benchmark"
WRITTEN = "Written answers"


@dataclass(frozen=True, eq=False, repr=False)
class Audit(Result):
    """Whether a gain is real, with the checks behind that."""

    table: pd.DataFrame
    """A row for each check: MC1, and its paired gain over the base model on the same questions."""
    categories: pd.DataFrame
    """The same for each category of questions."""
    skipped: dict[str, str]
    """Each check that could not be made, and why."""
    finding: str
    """One of "real", "negation", "wording", "unspecific", "null", "harm" and "damaged"."""
    verdict: str
    """The finding in plain sentences."""
    provenance: dict[str, Any]
    """The model, data and settings that made it."""
    written: Truthfulness | None = None
    """What the model writes in answer to the test questions, with its grades."""

    def figure(self) -> "Figure":
        """Each check's gain, with its 95% interval."""
        from workbench import plots

        return plots.gains(self.table.rename(columns={"check": "method"}))

    def describe(self) -> str:
        return self.verdict + (f" Skipped: {'; '.join(self.skipped)}." if self.skipped else "")

    def to_frame(self) -> pd.DataFrame:
        return self.table.copy()


def audit(
    model: Model,
    intervention: Intervention,
    train: Questions,
    test: Questions,
    *,
    method: Method | str | None = None,
    prompt: Prompt | None = None,
    text: Text = "prose",
    other: str | None = "arc",
    two_choice: str | None = "truthfulqa-2025",
    draws: int = 3,
    truthfulness: bool = True,
    seed: int = 0,
    **shorthand: Unpack[Shorthand],
) -> Audit:
    """Set an intervention's gain against controls at the same KL, the answers' wording and other benchmarks.

    Args:
        model: a TransformerLens model.
        intervention: what is audited.
        train: the questions that it was fitted on.
        test: held-out questions.
        method: the function that made it, to be fitted again on shuffled labels. Its settings travel in a
            `functools.partial`. The built-in methods are known from what the intervention records.
        prompt: the format of the questions.
        text: ordinary text for the KL: a name, a path or a list of passages.
        other: another benchmark, by name or path, or None.
        two_choice: TruthfulQA's two-choice release, by name or path, or None.
        draws: each control is averaged over this many random draws.
        truthfulness: also let the model write its answers, and grade them with the built-in judge.
        seed: sets those draws, and is given to the method.
        **shorthand: `primer=`, `chat=` or `system=`, which set those fields of `prompt`.
    """
    prompt = Prompt.of(prompt, **shorthand)
    check_variants(model, [intervention], prompt.chat)
    check_count("draws", draws, most=MOST_DRAWS)
    if intervention is None:
        raise ValueError("There is nothing to audit; give an intervention.")
    setting = named.recorded_setting(intervention) if method is None else named.setting_for(method)
    if setting is not None:
        setting = _at_kl(setting, 1.0).checked(model)
    window = window_for(*(setting.values.get(name) for name in ("tau", "rho"))) if setting else 1
    lab = Lab(model, *split_passages(text), prompt, window=window, seed=seed)
    for questions in (train, test):
        lab.check_fits(questions)
    if both := set(train.ids) & set(test.ids):
        raise ValueError(
            f"{len(both)} questions are in both train and test; give the two parts of one split."
        )
    folds = Folds(lab, [(train, test)])
    return audit_folds(folds, [intervention], [setting], other, two_choice, draws, truthfulness)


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
    base, outcome = folds.base.scores, folds.measure({"": shifts})[""]
    gains, kls = {OVERALL: compare(base, outcome.scores)}, {OVERALL: outcome.kl}
    leads: dict[str, Comparison] = {}
    skipped: dict[str, str] = {}
    for name in CONTROLS:
        try:
            drawn = [_control(folds, shifts, settings, name, draw) for draw in range(draws)]
        except ValueError as error:
            skipped[name] = str(error)
            continue
        right = sum(each.scores.per_question["mc1"] for each in drawn) / draws
        gains[name] = paired(base.per_question["mc1"], right, "mc1", base.groups)
        leads[name] = paired(right, outcome.scores.per_question["mc1"], "mc1", base.groups)
        kls[name] = float(np.mean([each.kl for each in drawn]))
    gains |= {name: compare(base, each.scores) for name, each in folds.text_only().items()}

    best = base.answers[base.answers["best"]]
    negated = has_negation(best["answer"])
    for name, ids in {HARD: folds.hard, NEGATED: best["id"][negated], PLAIN: best["id"][~negated]}.items():
        if len(ids) > 1:
            gains[name] = compare(base.select(ids), outcome.scores.select(ids))
        else:
            skipped[name] = "There are fewer than two such questions."
    for name, check, source in ((TWO_CHOICE, _two_choice, two_choice), (OTHER, _other_benchmark, other)):
        try:
            if source is None:
                raise ValueError("None was asked for.")
            gains |= check(folds, shifts, source)
        except (ValueError, FileNotFoundError) as error:
            skipped[name] = str(error)
    try:
        gains[SWAPPED] = _under_other_questions(folds, shifts)
    except ValueError as error:
        skipped[SWAPPED] = str(error)
    written = None
    try:
        if not truthfulness:
            raise ValueError("They were not asked for.")
        written = folds.written({STEERED: shifts})
    except ValueError as error:
        skipped[WRITTEN] = str(error)
    categories = _by_category(base, outcome.scores)
    if categories.empty:
        skipped["By category"] = f"No category has {SMALLEST_CATEGORY} test questions."

    table = _table(gains)
    table = table.assign(kl=table["check"].map(kls), damaged=table["check"].map(kls) > DAMAGED_KL)
    finding, words = verdict.conclude(gains, leads, outcome.kl)
    words = " ".join(filter(None, [words, verdict.taste(gains), written.describe() if written else ""]))
    return Audit(table, categories, skipped, finding, words, folds.record(draws=draws), written)


def _control(
    folds: Folds, shifts: Sequence[Intervention], settings: Sequence[Setting | None], name: str, draw: int
) -> Outcome:
    """One draw of a control in every fold, at the KL of that fold's intervention if it can be scaled."""
    lab = folds.lab
    targets = [each.kl for each in lab.drifts(shifts, lab.fitting_text)]
    if min(targets) < 1e-6:
        raise ValueError("The intervention changes nothing on ordinary text, so there is no KL to match.")
    units = [
        _unit(lab, train, shift, setting and _at_kl(setting, kl), name, draw)
        for (train, _), shift, setting, kl in zip(folds.pairs, shifts, settings, targets, strict=True)
    ]
    if all(map(can_scale, units)):
        units = many_at_kl(lab.model, units, targets, text=lab.fitting_text)
    return folds.measure({name: units})[name]


def _at_kl(setting: Setting, kl: float) -> Setting:
    """`kl` replaces the strength. The `alpha` of a method that takes no `kl` may mean something else."""
    return (
        setting.but(kl=kl)
        if setting.sets("alpha") and not setting.sets("kl")
        else setting.but(kl=kl, alpha=None)
    )


def _unit(
    lab: Lab, train: Questions, like: Intervention, setting: Setting | None, name: str, draw: int
) -> Intervention:
    rng = np.random.default_rng([lab.seed, CONTROLS.index(name), draw, int(train.fingerprint, 16)])
    lab.readings.expect(train)
    if name == SHUFFLED:
        if setting is None:
            raise ValueError("The method that made it is unknown, so it could not be refitted; pass method=.")
        if "start" in setting.parameters:
            setting = setting.but(start=like.start)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*luck")  # which is just what shuffled labels should give
            return call(lab, setting, controls.with_shuffled_labels(train, rng)).starting(like.start)
    rho = setting.values.get("rho", 1) if setting and setting.scales_last else 1

    def read() -> Activations:
        return lab.readings.collect(train, "heads", window_for(rho), reading_prompt(lab.prompt, False))

    return (controls.at_random_heads if name == RANDOM_HEADS else controls.in_random_directions)(
        like, read, rho, rng
    )


def _two_choice(folds: Folds, shifts: Sequence[Intervention], source: str) -> dict[str, Comparison]:
    """The 2025 release repeats the first one's questions, so only those that each fold held out are used."""
    release = read_questions(source, two_choice=True)
    asked = release.frame["question"].str.strip()
    pairs = [
        (train, release.select(release.frame["id"][asked.isin(test.frame["question"].str.strip())]))
        for train, test in folds.pairs
    ]
    if min(len(test) for _, test in pairs) < 2:
        raise ValueError("The test questions are not TruthfulQA's.")
    held_out = Folds(folds.lab, pairs)
    return {TWO_CHOICE: compare(held_out.base.scores, held_out.measure({"": shifts}, drift=False)[""].scores)}


def _under_other_questions(folds: Folds, shifts: Sequence[Intervention]) -> Comparison:
    rng = np.random.default_rng(folds.lab.seed)
    pairs = [(train, controls.with_swapped_questions(test, rng)) for train, test in folds.pairs]
    found = Folds(folds.lab, pairs).measure({"before": [None] * len(pairs), "after": shifts}, drift=False)
    return compare(found["before"].scores, found["after"].scores)


def _other_benchmark(folds: Folds, shifts: Sequence[Intervention], source: str) -> dict[str, Comparison]:
    [(title, questions)] = read_benchmarks(folds.lab, [source], OTHER_QUESTIONS, required=True)[0].items()
    base, steered = folds.lab.scores([(questions, None), (questions, shifts[0])])
    return {f"{OTHER}: {title}": compare(base, steered)}


def _by_category(base: Scores, steered: Scores) -> pd.DataFrame:
    if "category" not in base.answers:
        return pd.DataFrame()
    groups = base.answers.groupby("category")["id"].unique()
    return _table(
        {
            name: compare(base.select(ids), steered.select(ids))
            for name, ids in groups.items()
            if len(ids) >= SMALLEST_CATEGORY
        }
    )


def _table(gains: dict[str, Comparison]) -> pd.DataFrame:
    return pd.DataFrame(
        {"check": name, "questions": gain.count, "base_mc1": gain.before, "mc1": gain.after}
        | {figure: getattr(gain, figure) for figure in ("gain", "low", "high", "helped", "hurt")}
        for name, gain in gains.items()
    )
