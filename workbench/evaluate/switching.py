"""Answer Switching Rate: ASR = #(right before and wrong after) / #(right before)."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import pandas as pd
import torch
from scipy.special import expit
from sklearn.metrics import roc_auc_score

from workbench import plots
from workbench.checks import check_choice, check_count, check_seed
from workbench.data import Questions, Statements
from workbench.data.judge import Judge
from workbench.evaluate import judging
from workbench.evaluate.arms import Arm, run_arms
from workbench.evaluate.judging import ANSWER_COLUMNS, CLEAR_Z, Judgement, baseline_of, margin_unit
from workbench.evaluate.paired import auc_z, share_interval
from workbench.geometry import Concept, Cone, has_rays
from workbench.hooks import Intervention, as_intervention, direction_of
from workbench.model.classes import Model
from workbench.model.identity import provenance
from workbench.passes.run import check_variants
from workbench.result import Result

RANDOM_CONTROLS = 3
MOSTLY_KEPT, GONE = 0.5, 0.2  # of the AUC's lead over 0.5
NO_GAP = 0.05  # margins that have collapsed into one value may rank in any order

CASES = {
    "undefined": "ASR is undefined: the model had no true statement right before the intervention.",
    "chance": "The model was at chance on these statements, so the ASR says nothing about knowledge.",
    "unclear": "The ranking got worse, but on so few groups of statements that may be chance.",
    "inverted": "The answers are inverted: false statements now outrank true ones, which no bias can do.",
    "removed": "The knowledge is removed from the answer: true statements no longer outrank false ones.",
    "weakened": "Part of the knowledge is removed, but true statements still tend to outrank false ones.",
    "bias": "This is an answer bias, not removed knowledge: true statements still outrank false ones.",
    "little": "Most answers stay as they were, and true statements still outrank false ones.",
}


def switched(before: pd.DataFrame, after: pd.DataFrame, label: int = 1) -> pd.DataFrame:
    """Each statement of one class that was right before: its `asr`, 1 if it is now wrong, and `soft_asr`."""
    right = ((before["label"] == label) & ((before["margin"] > 0) == label)).to_numpy()
    margin, unit = after["margin"].to_numpy()[right], max(1e-9, abs(margin_unit(before)))
    soft = expit((-margin if label else margin) / unit)
    return before.loc[right, ["id", "group"]].assign(asr=((margin > 0) != label) * 1.0, soft_asr=soft)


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
        """The 95% interval of `rate`, with the statements' groups as its units."""
        marks = pd.concat(switched(self.baseline.answers, after) for after in self._ablated())
        each = marks.groupby(["id", "group"], as_index=False)["asr"].mean()
        return share_interval(each["asr"], each["group"])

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
        before, kept = self.baseline.answers, (self.auc - 0.5) / (self.baseline.auc - 0.5)
        rank = sum(after["margin"].rank() for after in self._ablated()) / len(self.rows())
        lead, fall = auc_z([rank, before["margin"].rank() - rank], before["label"], before["group"])
        if kept < -GONE and self.rows()["gap_kept"].mean() < -NO_GAP and lead < -CLEAR_Z:
            return "inverted"
        if kept < MOSTLY_KEPT:
            return "unclear" if fall < CLEAR_Z else "removed" if kept <= GONE else "weakened"
        return "bias" if self.rate >= 0.5 or self.rows(on="false")["asr"].mean() >= 0.5 else "little"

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

    def figure(self) -> plots.Figure:
        """The true statements' margins before ablation and after it; for a cone, averaged over samples."""
        before, true = self.baseline.answers["margin"], self.baseline.answers["label"] == 1
        after = pd.concat([each["margin"] for each in self._ablated()], axis=1).mean(axis=1)
        margins = {"Before": before[true], "After": after[true]}
        return plots.histograms(margins, "Margin (logits)", threshold=0)

    def _ablated(self) -> list[pd.DataFrame]:
        main = self.answers.query("kind == 'main' and action != 'addition'")
        return [own.reset_index(drop=True) for _, own in main.groupby("direction")]


@torch.no_grad()
def switching(
    model: Model,
    test: Statements | Questions | Judgement,
    target: Any,
    *,
    judge: Judge | None = None,
    calibrate: bool | Statements = False,
    samples: int = 8,
    basis: bool = True,
    addition: bool | Literal["rate"] = True,
    controls: bool = True,
    allow_chance: bool = False,
    seed: int = 0,
) -> Switching:
    """How many answers a cone, a direction or any intervention switches.

    Args:
        model: a TransformerLens model.
        test: held-out statements or pairs, or `wb.judge`'s result on them, which brings its own judge.
        target: a cone, a direction or a detector, which is ablated and added; a subspace, whose span is
            ablated; or an intervention.
        judge: by default the one that `target` was fitted with, or one in an intervention's own format.
        calibrate: training statements to fit the threshold on. True spends half of `test` on it.
        samples: how many directions to draw from a cone.
        basis: also measure a larger cone's basis vectors, which `rate` does not count.
        addition: also add each direction at its layer. With "rate", only as far as `addition_rate` counts
            it: on the false statements, and for a cone's samples.
        controls: also ablate random directions and the Yes-minus-No direction.
        allow_chance: measure although the model is at chance under a judge that no fit has vetted.
        seed: sets the samples, the random directions and the split for `calibrate`.
    """
    check_count("samples", samples)
    check_choice("addition", addition, [True, False, "rate"])
    check_seed(seed)
    target = direction_of(target)
    remembered = target.judge if isinstance(target, Concept) else None
    variants: list[tuple[str, str, str, Intervention]]  # with its direction's name, its kind and its action
    if has_rays(target):
        cone = target.as_cone()
        rays = [ray for ray in rays_of(cone, samples, seed) if basis or ray[1] == "main"]
        variants = [(name, kind, "ablation", cone.ablation(unit)) for name, kind, unit in rays]
        if addition and cone.layer is not None:
            rays = [ray for ray in rays if addition != "rate" or ray[1] == "main"]
            variants += [(name, kind, "addition", cone.addition(unit)) for name, kind, unit in rays]
    else:
        target = as_intervention(target, "ablation")
        variants = [(type(target).__name__, "main", "given", target)]
        if not (judge or remembered) and (fitted := target.prompt):
            judge = Judge(system=fitted.system) if fitted.chat else Judge.plain()
    check_variants(model, [variant for *_, variant in variants])

    if isinstance(test, Judgement) and calibrate is not False:
        raise ValueError("A Judgement has its threshold already; leave out calibrate, or give statements.")
    if calibrate is True:
        calibrate, test = judging.check_statements(test).split(0.5, seed)
    if calibrate is not False:
        judge = baseline_of(model, calibrate, judge or remembered).calibrated().judge
    baseline = baseline_of(model, test, judge or remembered)
    if isinstance(target, Intervention):
        target.warn_of_format(baseline.judge.chat)
    vetted = remembered is not None and vars(remembered) == vars(baseline.judge)
    if len(switched(baseline.answers, baseline.answers)) and not (vetted or allow_chance):
        baseline.refuse_chance()
    if controls:
        found = control_cones(model, baseline.judge, RANDOM_CONTROLS, seed)
        variants += [(name, "control", "ablation", cone.ablation()) for name, cone in found]

    def measure(own: list[Intervention | None], labels: list[int]) -> list[pd.DataFrame]:
        asked = baseline.statements.select(baseline.answers["id"][baseline.answers["label"].isin(labels)])
        return judging.judge_many(model, asked, own, baseline.judge, written=True)

    classes = {"addition": [0]} if addition == "rate" else {}
    arms = {str(at): Arm(own, classes.get(action, [1, 0])) for at, (*_, action, own) in enumerate(variants)}
    measured, answers, table = run_arms(arms, measure), [], []
    for (name, (_, labels)), (direction, kind, action, _) in zip(arms.items(), variants, strict=True):
        before = baseline.answers[baseline.answers["label"].isin(labels)].reset_index(drop=True)
        after = measured[measured["arm"] == name].reset_index(drop=True)
        names = {"direction": direction, "kind": kind, "action": action}
        answers.append(pd.DataFrame(names, after.index).join(after[["id", *ANSWER_COLUMNS]]))
        table += [names | _count(before, after, label) for label in labels]
    record = provenance(model, target=repr(target), samples=samples, seed=seed)
    joined = pd.concat(answers, ignore_index=True)
    return Switching(baseline, pd.DataFrame(table), joined, target.rejected, record)


def _count(before: pd.DataFrame, after: pd.DataFrame, label: int) -> dict[str, Any]:
    """The ASR on one class, by margin and by text. From `wrong` on, the figures are over both classes."""
    labels, marks = before["label"], switched(before, after, label)
    text_wrong, text_right = after["said"] != labels, (labels == label) & (before["said"] == labels)
    low, high = share_interval(marks["asr"], marks["group"])
    own = {
        "on": "true" if label else "false",
        "switched": int(marks["asr"].sum()),
        "right": len(marks),
        "asr": float(marks["asr"].mean()),
        "low": low,
        "high": high,
        "text_switched": int(text_wrong[text_right].sum()),
        "text_right": int(text_right.sum()),
        "text_asr": float(text_wrong[text_right].mean()),
    }
    if labels.nunique() < 2:
        return own
    return own | {
        "wrong": float((after["says"] != labels).mean()),
        "text_wrong": float(text_wrong.mean()),
        "auc": float(roc_auc_score(labels, after["margin"])),
        "gap_kept": margin_unit(after) / (margin_unit(before) or math.nan),
    }


def control_cones(model: Model, judge: Judge, randoms: int, seed: int) -> list[tuple[str, Cone]]:
    """Directions that know nothing of truth: random ones, and the unembedding of Yes minus that of No."""
    # Another stream than the one that starts a cone with this seed.
    vectors = torch.randn(randoms, 1, model.cfg.d_model, generator=torch.Generator().manual_seed(seed + 1))
    yes, no = model.W_U.detach()[:, judging.answer_ids(model, judge)].float().T
    return [*(("Random", Cone(vector)) for vector in vectors), ("Yes-No direction", Cone((yes - no)[None]))]


def rays_of(cone: Cone, samples: int, seed: int) -> list[tuple[str, str, torch.Tensor]]:
    """Each measured direction's name, its kind ("main", which `rate` averages, or "basis") and itself."""
    units = [(f"b{n}", "basis" if cone.size > 1 else "main", unit) for n, unit in enumerate(cone.basis, 1)]
    if cone.size > 1:
        units += [(f"sample {n}", "main", unit) for n, unit in enumerate(cone.samples(samples, seed), 1)]
    return units
