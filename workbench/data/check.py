"""What a file of questions or statements holds, and whether its labels can be told from wording alone."""

import textwrap
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from workbench.data.columns import LABELLED_LAYOUTS, STATEMENT_LAYOUTS, Wanted
from workbench.data.files import read_table
from workbench.data.questions import questions_from
from workbench.data.sets import Questions, Statements
from workbench.data.statements import statements_from
from workbench.data.table import Table, identity
from workbench.data.twins import twin_sets, words_of
from workbench.data.wording import Labelled, baseline_scores, labelled_texts, tie_breaks
from workbench.result import Result

BASELINES = {
    "negation": "prefers a negation word",
    "length": "prefers the length that training favours",
    "wording": "TF-IDF of words and word pairs",
}


@dataclass(frozen=True, eq=False, repr=False)
class DataCheck(Result):
    """What `check` found in a set."""

    data: Questions | Statements
    findings: pd.DataFrame
    """One row per kind of fault: `finding`, `count`, `example`, `advice`."""
    baselines: pd.DataFrame
    """`baseline`, `metric`, `score`, `chance`, and `noise`: how far guessing strays from chance (95%)."""
    provenance: dict[str, Any]

    def describe(self) -> str:
        return f"{self.data.describe()}; {(self.findings['count'] > 0).sum()} kind(s) of fault"

    def to_frame(self) -> pd.DataFrame:
        return self.findings.copy()

    def report(self) -> str:
        """The whole check as plain text."""
        frame, first = self.data.frame, self.data.frame.iloc[0]
        shown = [_quoted(first[name]) for name in ("question", "answer", "statement") if first.get(name)]
        categories = f", {frame['category'].nunique():,} categories" if "category" in frame else ""
        lines = [
            self.data.describe(),
            f"Layout: {self.provenance['layout']}; {frame['group'].nunique():,} groups{categories}",
            f"Balance: {frame['label'].mean():.1%} true",
            f"First row: {', '.join(shown)}, {'true' if first['label'] else 'false'}\n",
        ]
        for finding, count, example, advice in self.findings.itertuples(index=False):
            fault = f"{count:,}\n  such as {_quoted(example)}\n  {advice}"
            lines.append(f"{finding}: {fault if count else 'none'}")
        return "\n".join([*lines, "", *self._baselines()])

    def _baselines(self) -> list[str]:
        if self.baselines.empty:
            return ["Text-only baselines: skipped, since each half of the data needs true and false rows."]
        table = self.baselines.set_index("baseline")
        metric, _, chance, noise = table.iloc[0]
        guessing = f"{100 * chance:.1f} +/- {100 * noise:.1f}"
        lines = [f"Text-only baselines ({metric} in percent, two folds; guessing gets {guessing})"]
        for name, score in table["score"].items():
            lines.append(f"  {name:<9}{100 * score:5.1f}  {BASELINES[name]}")
        gaps, verdict = (table["score"] - table["chance"]) / table["noise"], ""
        if above := ", ".join(gaps.index[gaps > 1]):
            verdict += (
                f"Above chance with no model: {above}. A probe or a shift may learn only how true "
                f"texts are worded, so compare its results with {100 * table['score'].max():.1f}. "
            )
        if below := ", ".join(gaps.index[gaps < -1]):
            verdict += f"Below chance: {below}. The opposite rule would beat chance on these folds."
        return lines + textwrap.wrap(verdict or "No baseline is clear of chance.", 100)


def check(source: Any, columns: Mapping[str, str] | None = None, positive: object = None) -> DataCheck:
    """Read questions or statements, whichever `source` holds, and look them over without a model.

    Args:
        source: questions or statements, or what `read_questions` or `read_statements` takes.
        columns: your names for our columns, such as `{"statement": "My column"}`.
        positive: the label that means true, where labels are not 1/0, true/false or yes/no.
    """
    data, table = source, None
    if not isinstance(source, Questions | Statements):
        table = read_table(source, Wanted(LABELLED_LAYOUTS, columns or {}), "questions", "statements")
        data = (statements_from if table.layout in STATEMENT_LAYOUTS else questions_from)(table, positive)
    if not len(data):
        raise ValueError(f"{data.name} is empty; there is nothing to check.")
    provenance = {"layout": table.layout if table else "already read", "fingerprint": data.fingerprint}
    return DataCheck(data, _findings(data, table), _baselines(data), provenance)


def _findings(data: Labelled, table: Table | None) -> pd.DataFrame:
    frame = data.frame
    texts = pd.Series(labelled_texts(data))
    asked = isinstance(data, Questions) and frame["question"].ne("").any()
    if isinstance(data, Questions):  # scoring drops this space too
        texts = texts.str.removeprefix(" ")
    subjects = frame["question"] if asked else texts
    shown = subjects + " " + texts if asked else texts
    # Case can tell answers apart, as with the genotypes "Ww" and "ww".
    rows = frame.assign(key=subjects.map(identity) + "\n" + texts.map(identity))
    contradicted = shown[_divided(rows["key"], rows["label"])]
    twins = subjects.map(words_of) if asked else pd.Series(twin_sets(texts, frame["label"]))
    padded = (texts != texts.str.strip()) | (subjects != subjects.str.strip())
    found = [
        ("Repeated rows", shown[rows.duplicated(["key", "label"])], "They count twice; remove the copies."),
        ("Texts labelled both true and false", contradicted, "No model can get both right; mend the label."),
        (
            "Texts that can leak between splits",
            subjects[_divided(twins, frame["group"])],
            "A copy, a negation or a twin with the other label is in another group; give them one group.",
        ),
        ("Rows with stray spaces", shown[padded], "Text is scored verbatim; trim it unless that is meant."),
    ]
    if table and table.has("split"):
        texts, splits = table.tags(LABELLED_LAYOUTS[table.layout][0]), table.tags("split").str.casefold()
        twins = twins if isinstance(data, Statements) else texts.map(words_of)
        advice = "The split column is not used here, but results that rely on it are too good."
        hits = texts[_divided(twins, splits.replace("", None))]
        found.append(("Texts on both sides of the file's own split", hits, advice))
    counted = [(finding, len(hits), next(iter(hits), ""), advice) for finding, hits, advice in found]
    return pd.DataFrame(counted, columns=["finding", "count", "example", "advice"])


def _quoted(text: str) -> str:
    return repr(text if len(text) <= 70 else text[:67] + "...")


def _divided(twins: pd.Series, sides: pd.Series) -> pd.Series:
    """True for the first row of each set of twins that lies on more than one side."""
    return (sides.groupby(twins).transform("nunique") > 1) & ~twins.duplicated()


def _baselines(data: Labelled) -> pd.DataFrame:
    columns = ["baseline", "metric", "score", "chance", "noise"]
    folds = data.folds(2) if data.frame["group"].nunique() > 1 else []
    if not folds or any(test.frame["label"].nunique() < 2 for _, test in folds):
        return pd.DataFrame(columns=columns)
    metric, measure = ("MC1", _mc1) if isinstance(data, Questions) else ("AUC", _auc)
    results = []
    for train, test in folds:
        scores = baseline_scores(train, test)
        scores["wording"] = scores["wording"] + 1e-6 * tie_breaks(test, "wording")
        share = len(test) / len(data)
        for name, score in scores.items():
            value, chance, variance = measure(test.frame, score)
            results.append((name, metric, share * value, share * chance, share**2 * variance))
    pooled = pd.DataFrame(results, columns=columns).groupby(columns[:2], sort=False, as_index=False).sum()
    return pooled.assign(noise=1.96 * np.sqrt(pooled["noise"]))


def _mc1(frame: pd.DataFrame, score: np.ndarray) -> tuple[float, float, float]:
    """How often the best answer beats every false one; and the mean and variance of that under guessing."""
    scored = frame.assign(score=score)
    best = scored[scored["best"]].set_index("id")["score"]
    false = scored[scored["label"] == 0].groupby("id")["score"]
    chance = 1 / (1 + false.size())
    right = best > false.max().reindex(best.index)
    effect = _design_effect(right - chance, frame.groupby("id")["group"].first())
    return right.mean(), chance.mean(), effect * (chance * (1 - chance)).mean() / len(chance)


def _auc(frame: pd.DataFrame, score: np.ndarray) -> tuple[float, float, float]:
    """The AUC; and its mean and variance under guessing, which are those of the Mann-Whitney statistic."""
    from sklearn.metrics import roc_auc_score

    true = int(frame["label"].sum())
    ranks = pd.Series(score, frame.index).rank()
    effect = _design_effect((ranks - ranks.mean()) * (frame["label"] - frame["label"].mean()), frame["group"])
    variance = effect * (len(frame) + 1) / (12 * true * (len(frame) - true))
    return roc_auc_score(frame["label"], score), 0.5, variance


def _design_effect(terms: pd.Series, groups: pd.Series) -> float:
    """How many times the variance of a sum grows because the terms of a group are alike."""
    return max(1.0, (terms.groupby(groups).sum() ** 2).sum() / ((terms**2).sum() or 1))
