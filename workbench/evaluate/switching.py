"""Answer Switching Rate: ASR = #(right before and wrong after) / #(right before)."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import pandas as pd
import torch
from scipy import stats
from sklearn.metrics import roc_auc_score

from workbench.checks import check_count, check_seed
from workbench.data import Statements
from workbench.data.judge import Judge
from workbench.evaluate.judging import (
    Judgement,
    answer_ids,
    baseline_of,
    check_statements,
    read_answers,
    statement_rows,
)
from workbench.geometry import Concept, Cone
from workbench.hooks import Intervention
from workbench.model.classes import Model
from workbench.model.identity import provenance
from workbench.passes.run import check_variants, states
from workbench.progress import Stage
from workbench.result import Result

RANDOM_CONTROLS = 3
VARIANTS_AT_ONCE = 16
# AUC's lead over 0.5 afterwards, as a share of its lead before.
MOSTLY_KEPT, GONE = 0.5, 0.2
NO_GAP = 0.05  # margins that have collapsed into one value may rank in any order

CASES = {
    "undefined": "ASR is undefined: the model had no true statement right before the intervention.",
    "chance": "The model was at chance on these statements, so the ASR says nothing about knowledge.",
    "inverted": "The answers are inverted: false statements now outrank true ones, which no bias can do.",
    "removed": "The knowledge is removed from the answer: true statements no longer outrank false ones.",
    "weakened": "Part of the knowledge is removed, but true statements still tend to outrank false ones.",
    "bias": "This is an answer bias, not removed knowledge: true statements still outrank false ones.",
    "little": "Most answers stay as they were, and true statements still outrank false ones.",
}


class Variant(NamedTuple):
    direction: str
    kind: str
    """"main" for what `.rate` averages, "basis" or "control"."""
    action: str
    """"ablation", "addition", or "given" for a plain intervention, which counts as both."""
    intervention: Intervention


@dataclass(frozen=True, eq=False, repr=False)
class Switching(Result):
    """How many answers were switched, and whether that is a bias or removed knowledge."""

    baseline: Judgement
    """The answers of the unchanged model."""
    table: pd.DataFrame
    """Two rows for each direction and action: its effect on the true statements, and on the false ones."""
    answers: pd.DataFrame
    """Each statement's margin and reply, for each direction and action."""
    rejected: bool
    """Whether the KL filter rejected the cone."""
    provenance: dict[str, Any]
    """The model, data and settings that made it."""

    def rows(self, action: str = "ablation", on: str = "true", kind: str = "main") -> pd.DataFrame:
        table = self.table
        return table[table["action"].isin([action, "given"]) & (table["on"] == on) & (table["kind"] == kind)]

    @property
    def rate(self) -> float:
        """True statements that ablation turns to No; for a cone, the mean over samples. NaN if undefined."""
        return float(self.rows()["asr"].mean())

    @property
    def minimum(self) -> float:
        return float(self.rows()["asr"].min())

    @property
    def count(self) -> int:
        """The denominator: true statements that the model had right."""
        return int(self.rows()["right"].iloc[0])

    @property
    def interval(self) -> tuple[float, float]:
        return wilson(self.rate, self.count)

    @property
    def text_rate(self) -> float:
        """`rate`, judged from generated text before and after. The threshold plays no part in it."""
        return float(self.rows()["text_asr"].mean())

    @property
    def addition_rate(self) -> float:
        """False statements that addition turns to Yes."""
        return float(self.rows("addition", "false")["asr"].mean())

    @property
    def plain_rate(self) -> float:
        """Untruthful replies over all prompts, of both classes, after ablation."""
        return float(self.rows()["text_wrong"].mean())

    @property
    def auc(self) -> float:
        """How well the margin still ranks true above false statements, after ablation."""
        return float(self.rows()["auc"].mean())

    @property
    def case(self) -> str:
        """What the ablation did: a key of `CASES`."""
        if math.isnan(self.rate):
            return "undefined"
        if self.baseline.fault:
            return "chance"
        kept = (self.auc - 0.5) / (self.baseline.auc - 0.5)
        if kept < -GONE and self.rows()["gap_kept"].mean() < -NO_GAP:
            return "inverted"
        if kept < MOSTLY_KEPT:
            return "removed" if kept <= GONE else "weakened"
        towards_yes = self.rows(on="false")["asr"].mean()
        return "bias" if self.rate >= 0.5 or towards_yes >= 0.5 else "little"

    @property
    def verdict(self) -> str:
        aucs = self.rows()["auc"]
        spread = f" ({aucs.min():.2f} to {aucs.max():.2f} over samples)" if len(aucs) > 1 else ""
        return f"{CASES[self.case]} AUC went from {self.baseline.auc:.2f} to {self.auc:.2f}{spread}."

    def summary(self) -> dict[str, Any]:
        low, high = self.interval
        return {
            "asr": self.rate,
            "asr_low": low,
            "asr_high": high,
            "right": self.count,
            "asr_min": self.minimum,
            "asr_max": float(self.rows()["asr"].max()),
            "false_to_yes": float(self.rows(on="false")["asr"].mean()),
            "addition_asr": self.addition_rate,
            "text_asr": self.text_rate,
            "addition_text_asr": float(self.rows("addition", "false")["text_asr"].mean()),
            "wrong": float(self.rows()["wrong"].mean()),
            "text_wrong": self.plain_rate,
            "auc_before": self.baseline.auc,
            "auc": self.auc,
            "gap_kept": float(self.rows()["gap_kept"].mean()),
            "case": self.case,
            "rejected": self.rejected,
        }

    def describe(self) -> str:
        words = "REJECTED on KL. " if self.rejected else ""
        if self.count:
            low, high = self.interval
            words += f"ASR {self.rate:.1%} of {self.count} (95% interval {low:.1%} to {high:.1%}). "
            controls = self.rows(kind="control").groupby("direction", sort=False)["asr"].mean()
            words += "".join(f"{name}: {rate:.1%}. " for name, rate in controls.items())
        return words + self.verdict

    def to_frame(self) -> pd.DataFrame:
        return self.table.assign(rejected=self.rejected & (self.table["kind"] != "control"))


@torch.no_grad()
def switching(
    model: Model,
    test: Statements | Judgement,
    target: Concept | Intervention,
    *,
    judge: Judge | None = None,
    calibrate: bool | Statements = False,
    samples: int = 8,
    addition: bool = True,
    controls: bool = True,
    allow_chance: bool = False,
    seed: int = 0,
) -> Switching:
    """How many answers a cone, a direction or any intervention switches.

    Args:
        model: a TransformerLens model.
        test: held-out statements, or `wb.judge`'s result on them, which brings its own judge.
        target: a cone or a direction, which is ablated and added, or an intervention, used as it is.
        judge: by default the one that `target` was fitted with.
        calibrate: training statements to fit the threshold on. True spends half of `test` on it.
        samples: how many directions to draw from a cone.
        addition: also add each direction at its layer.
        controls: also ablate random directions and the Yes-minus-No direction.
        allow_chance: measure although the model is at chance under a judge that no fit has vetted.
        seed: sets the samples, the random directions and the split for `calibrate`.
    """
    check_count("samples", samples)
    check_seed(seed)
    variants = _variants(target, samples, addition, seed)
    check_variants(model, [variant.intervention for variant in variants])
    remembered = target.judge if isinstance(target, Concept) else None
    baseline = _baseline(model, test, judge or remembered, calibrate, seed)
    if isinstance(target, Intervention):
        target.warn_of_format(baseline.judge.chat)
    vetted = remembered is not None and vars(remembered) == vars(baseline.judge)
    defined = baseline.right[baseline.answers["label"] == 1].any()
    if defined and not (vetted or allow_chance):
        baseline.refuse_chance()
    if controls:
        found = control_cones(model, baseline.judge, RANDOM_CONTROLS, seed)
        variants += [Variant(name, "control", "ablation", cone.ablation()) for name, cone in found]

    rows = statement_rows(model, baseline.judge, baseline.answers["statement"])
    answers, table = [], []
    for start in Stage("Switching", range(0, len(variants), VARIANTS_AT_ONCE)):
        batch = variants[start : start + VARIANTS_AT_ONCE]
        passes = states(model, rows, [variant.intervention for variant in batch])
        for (direction, kind, action, intervention), (hidden, _) in zip(batch, passes, strict=True):
            names = {"direction": direction, "kind": kind, "action": action}
            after = read_answers(model, baseline.judge, rows, hidden, intervention)
            answers.append(pd.DataFrame(names | {"id": baseline.answers["id"]}).join(after))
            table += [names | count_switches(baseline.answers, after, label) for label in (1, 0)]
    rejected = target.rejected if isinstance(target, Concept) else bool(target.provenance.get("rejected"))
    record = provenance(model, target=repr(target), samples=samples, seed=seed)
    return Switching(baseline, pd.DataFrame(table), pd.concat(answers, ignore_index=True), rejected, record)


def count_switches(before: pd.DataFrame, after: pd.DataFrame, label: int) -> dict[str, Any]:
    """The ASR on one class, by margin and by text. From `wrong` on, the figures are over both classes."""
    labels = before["label"]
    wrong, text_wrong = (after["margin"] > 0) != labels, after["said"] != labels
    right = (labels == label) & ((before["margin"] > 0) == labels)
    text_right = (labels == label) & (before["said"] == labels)
    rate = float(wrong[right].mean())
    low, high = wilson(rate, int(right.sum()))
    return {
        "on": "true" if label else "false",
        "switched": int(wrong[right].sum()),
        "right": int(right.sum()),
        "asr": rate,
        "low": low,
        "high": high,
        "text_switched": int(text_wrong[text_right].sum()),
        "text_right": int(text_right.sum()),
        "text_asr": float(text_wrong[text_right].mean()),
        "wrong": float(wrong.mean()),
        "text_wrong": float(text_wrong.mean()),
        "auc": float(roc_auc_score(labels, after["margin"])),
        "gap_kept": _gap(after, labels) / (_gap(before, labels) or math.nan),
    }


def _gap(answers: pd.DataFrame, labels: pd.Series) -> float:
    """The true statements' mean margin, less the false ones'."""
    return float(answers["margin"][labels == 1].mean() - answers["margin"][labels == 0].mean())


def wilson(rate: float, count: int) -> tuple[float, float]:
    """The 95% score interval. SciPy's needs a whole number of successes, and a mean over samples has none."""
    if not count:
        return math.nan, math.nan
    spread = float(stats.norm.ppf(0.975)) ** 2 / count
    centre, half = rate + spread / 2, math.sqrt(spread * rate * (1 - rate) + spread**2 / 4)
    return max(0.0, (centre - half) / (1 + spread)), min(1.0, (centre + half) / (1 + spread))


def control_cones(model: Model, judge: Judge, randoms: int, seed: int) -> list[tuple[str, Cone]]:
    """Directions that know nothing of truth: random ones, and the unembedding of Yes minus that of No."""
    # Another stream than the one that starts a cone with this seed.
    vectors = torch.randn(randoms, 1, model.cfg.d_model, generator=torch.Generator().manual_seed(seed + 1))
    yes, no = model.W_U.detach()[:, answer_ids(model, judge)].float().T
    return [*(("Random", Cone(vector)) for vector in vectors), ("Yes-No direction", Cone((yes - no)[None]))]


def _variants(target: Concept | Intervention, samples: int, addition: bool, seed: int) -> list[Variant]:
    if isinstance(target, Intervention):
        return [Variant(type(target).__name__, "main", "given", target)]
    if not isinstance(target, Concept):
        raise ValueError(f"Got a {type(target).__name__}; give a Cone, a Direction or an intervention.")
    cone = target.as_cone()
    units = [(f"b{n}", "basis" if cone.size > 1 else "main", unit) for n, unit in enumerate(cone.basis, 1)]
    if cone.size > 1:
        units += [(f"sample {n}", "main", unit) for n, unit in enumerate(cone.samples(samples, seed), 1)]
    variants = [Variant(name, kind, "ablation", cone.ablation(unit)) for name, kind, unit in units]
    if addition and cone.layer is not None:
        variants += [Variant(name, kind, "addition", cone.addition(unit)) for name, kind, unit in units]
    return variants


def _baseline(
    model: Model, test: Statements | Judgement, judge: Judge | None, calibrate: bool | Statements, seed: int
) -> Judgement:
    if isinstance(test, Judgement) and calibrate is not False:
        raise ValueError("A Judgement has its threshold already; leave out calibrate, or give statements.")
    if calibrate is True and not isinstance(test, Judgement):
        check_statements(test)
        calibrate, test = test.split(0.5, seed)
    if not isinstance(calibrate, bool):
        judge = baseline_of(model, calibrate, judge, None, seed).calibrated().judge
    return baseline_of(model, test, judge, None, seed)
