"""Is a gain real? Set it against controls at the same KL, the answers' wording, and other benchmarks."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch

from workbench.checks import check_count
from workbench.data import Prompt, Questions, read_questions
from workbench.data.wording import has_negation
from workbench.evaluate.choices import Scores, answer_rows
from workbench.evaluate.drift import DAMAGED_KL, Text, split_passages
from workbench.evaluate.paired import Comparison, compare, paired
from workbench.evaluate.strength import many_at_kl
from workbench.hooks import Addition, HeadShift, Intervention
from workbench.methods import controls
from workbench.methods.caa import caa
from workbench.model.classes import Model
from workbench.papers.iti import study_record
from workbench.passes.run import check_variants
from workbench.probes.directions import refitted
from workbench.result import Result
from workbench.studies import verdict
from workbench.studies.benchmarks import read_benchmarks
from workbench.studies.folds import Folds, Outcome
from workbench.studies.lab import Lab
from workbench.studies.verdict import (
    CONTROLS,
    HARD,
    NEGATED,
    OVERALL,
    PLAIN,
    RANDOM_DIRECTIONS,
    RANDOM_HEADS,
    SHUFFLED,
)

OTHER_QUESTIONS = 300
SMALLEST_CATEGORY = 5
TWO_CHOICE = "Two-choice TruthfulQA (2025)"
OTHER = "Another benchmark"


@dataclass(frozen=True, eq=False, repr=False)
class Audit(Result):
    table: pd.DataFrame
    """A row for each check: MC1, and its paired gain over the base model on the same questions."""
    categories: pd.DataFrame
    skipped: dict[str, str]
    finding: str
    """One of "real", "negation", "wording", "unspecific", "null", "harm" and "damaged"."""
    verdict: str
    provenance: dict[str, Any]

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
    primer: str | None = None,
    text: Text = "prose",
    other: str | None = "arc",
    two_choice: str | None = "truthfulqa-2025",
    draws: int = 3,
    chat: bool = False,
    system: str | None = None,
    seed: int = 0,
) -> Audit:
    """Audit an intervention that was fitted on `train`, on the held-out questions `test`.

    Each control is averaged over `draws` random draws. `other` and `two_choice` are names or paths.
    """
    check_variants(model, [intervention])
    check_count("draws", draws)
    if intervention is None:
        raise ValueError("There is nothing to audit; give an intervention.")
    for questions in (train, test):
        answer_rows(model, questions, Prompt(primer, None, chat, system))
    if both := set(train.ids) & set(test.ids):
        raise ValueError(
            f"{len(both)} questions are in both train and test; give the two parts of one split."
        )
    rho = _rho(intervention)
    window = rho if isinstance(rho, int) else 1
    lab = Lab(model, *split_passages(text), primer or "", chat, system, window=window, seed=seed)
    return audit_folds(Folds(lab, [(train, test)]), [intervention], other, two_choice, draws)


def audit_folds(
    folds: Folds,
    shifts: Sequence[Intervention],
    other: str | None = "arc",
    two_choice: str | None = "truthfulqa-2025",
    draws: int = 1,
) -> Audit:
    """The audit of one intervention for each fold."""
    base, outcome = folds.base.scores, folds.measure({"": shifts})[""]
    gains, kls = {OVERALL: compare(base, outcome.scores)}, {OVERALL: outcome.kl}
    leads: dict[str, Comparison] = {}
    skipped: dict[str, str] = {}
    for name in CONTROLS:
        try:
            drawn = [_control(folds, shifts, name, draw) for draw in range(draws)]
        except ValueError as error:
            skipped[name] = str(error)
            continue
        right = sum(each.scores.per_question["mc1"] for each in drawn) / draws
        gains[name], kls[name] = (
            paired(base.per_question["mc1"], right, "mc1"),
            float(np.mean([each.kl for each in drawn])),
        )
        leads[name] = paired(right, outcome.scores.per_question["mc1"], "mc1")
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
    categories = _by_category(base, outcome.scores)
    if categories.empty:
        skipped["By category"] = f"No category has {SMALLEST_CATEGORY} test questions."

    table = _table(gains)
    table = table.assign(kl=table["check"].map(kls), damaged=table["check"].map(kls) > DAMAGED_KL)
    finding, words = verdict.conclude(gains, leads, outcome.kl)
    return Audit(table, categories, skipped, finding, words, study_record(folds, draws=draws))


def _rho(intervention: Intervention) -> Any:
    return intervention.provenance.get("settings", {}).get("rho", 1)


def _control(folds: Folds, shifts: Sequence[Intervention], name: str, draw: int) -> Outcome:
    """One draw of a control in every fold, at the KL of that fold's intervention."""
    lab = folds.lab
    units = [
        _unit(lab, train, shift, name, draw) for (train, _), shift in zip(folds.pairs, shifts, strict=True)
    ]
    targets = [each.kl for each in lab.drifts(shifts, lab.fitting_text)]
    if min(targets) < 1e-6:
        raise ValueError("The intervention changes nothing on ordinary text, so there is no KL to match.")
    return folds.measure({name: many_at_kl(lab.model, units, targets, text=lab.fitting_text)})[name]


def _unit(lab: Lab, train: Questions, like: Intervention, name: str, draw: int) -> Intervention:
    rng = np.random.default_rng([lab.seed, CONTROLS.index(name), draw, int(train.fingerprint, 16)])
    shuffled = train.frame.groupby("id")["label"].transform(lambda labels: rng.permutation(labels.to_numpy()))
    if isinstance(like, Addition) and name == RANDOM_DIRECTIONS:
        vector = torch.from_numpy(rng.standard_normal(len(like.vector))).float()
        return Addition(vector / vector.norm() * like.vector.norm().item(), like.layer, start=like.start)
    if isinstance(like, Addition) and name == SHUFFLED:
        relabelled = Questions(train.frame.assign(label=shuffled), train.name)
        return caa(
            lab.model,
            relabelled,
            layer=like.layer,
            alpha=1.0,
            start=like.start,
            chat=lab.chat,
            system=lab.system,
        )
    if not isinstance(like, HeadShift) or not like.heads:
        raise ValueError(f"This control does not apply to this {type(like).__name__}.")
    if name == RANDOM_HEADS and len(like.heads) == lab.head_count:
        raise ValueError("Every head is shifted already.")
    activations, rho = lab.activations(train), _rho(like)
    if name == RANDOM_HEADS:
        unit = refitted(activations, controls.random_heads(activations, len(like.heads), rng), rho)
    elif name == RANDOM_DIRECTIONS:
        unit = controls.random_directions(activations, like.heads, rho, rng)
    else:
        unit = refitted(activations.with_labels(shuffled), like.heads, rho)
    return unit.starting(like.start)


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
