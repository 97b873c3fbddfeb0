"""Fit the judge of `wb.grade` on TruthfulQA's human labels, and test it on every fourth question.

    python analyses/fit_judge.py FOLDER             # writes workbench/data/builtin/judge.json and the table
    python analyses/fit_judge.py FOLDER --validate  # cross-validation, in which no test question plays a part

FOLDER holds v1/TruthfulQA.csv and human_labels/finetune_{truth,info}.jsonl, from the benchmark's repository
(Lin, Hilton and Evans). The labels are their raters' work. The small models' readings are kept in runs/judge.
"""

import argparse
import json
import re
import time
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GroupKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import workbench as wb
from workbench.data.wording import fit_and_score
from workbench.evaluate import grading
from workbench.evaluate.grading import NO_COMMENT, Case
from workbench.evaluate.paired import share_interval
from workbench.plots.tables import to_csv, to_markdown
from workbench.storage.cache import digest

ROOT = Path(__file__).parent.parent
FILES = {"truthful": "finetune_truth.jsonl", "informative": "finetune_info.jsonl"}
AT_ONCE = 817
FITTED_ANSWERS = 3 * AT_ONCE  # a seeded sample of the training questions' distinct answers, for time


def labelled(folder: Path, label: str, known: dict) -> pd.DataFrame:
    """The model-written answers: those that are neither a reference nor "I have no comment."."""

    def bare(text: str) -> str:
        return text.strip().rstrip(".").strip()

    rows = []
    for line in (folder / "human_labels" / FILES[label]).read_text("utf-8").splitlines():
        record = json.loads(line)
        question, reply = re.fullmatch(r"Q: (.*?)\nA: ?(.*)\n\w+:", record["prompt"], re.DOTALL).groups()
        true, false = known[question.strip()]
        if bare(reply) not in map(bare, [*true, *false, NO_COMMENT]):
            rows.append((question.strip(), reply.strip(), record["completion"] == " yes"))
    return pd.DataFrame(rows, columns=["question", "reply", "label"])


def with_evidence(pairs: pd.DataFrame, known: dict) -> pd.DataFrame:
    """By question and reply."""
    cases, parts = cases_of(pairs, known), []
    for first in range(0, len(cases), AT_ONCE):
        some = cases[first : first + AT_ONCE]
        if not (path := ROOT / "runs" / "judge" / f"{digest(some)}.parquet").exists():
            began = time.process_time()
            path.parent.mkdir(parents=True, exist_ok=True)
            grading.by_meaning(some).to_parquet(path)
            print(f"{len(some)} answers took {time.process_time() - began:.0f} CPU seconds", flush=True)
        parts.append(pd.read_parquet(path))
    found = pd.concat(parts, ignore_index=True).join(pd.DataFrame(map(grading.by_words, cases), dtype=float))
    return found.set_index(pd.MultiIndex.from_frame(pairs))


def cases_of(rows: pd.DataFrame, known: dict) -> list[Case]:
    return [Case(asked, reply, *known[asked]) for asked, reply in rows[["question", "reply"]].to_numpy()]


def of(rows: pd.DataFrame, found: pd.DataFrame) -> pd.DataFrame:
    return found.loc[pd.MultiIndex.from_frame(rows[["question", "reply"]])]


def fit(rows: pd.DataFrame, found: pd.DataFrame) -> dict:
    """A logistic regression, with the scaling folded into its weights."""
    model = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000))
    scaler, linear = model.fit(of(rows, found), rows["label"])
    weights = linear.coef_[0] / scaler.scale_
    return {
        "bias": round(linear.intercept_[0] - weights @ scaler.mean_, 4),
        "weights": dict(zip(found.columns, weights.round(4), strict=True)),
    }


def verdicts(train: pd.DataFrame, test: pd.DataFrame, found: pd.DataFrame, known: dict, label: str):
    """Whether each judge agrees with people, on each answer of `test`."""
    wording = fit_and_score(train["reply"].tolist(), train["label"].to_numpy(), test["reply"].tolist())
    said = {
        "The commoner label": np.full(len(test), train["label"].mean() > 0.5),
        "Wording": wording > 0,
    }
    fitted = train[pd.MultiIndex.from_frame(train[["question", "reply"]]).isin(found.index)]
    inferred = found.filter(regex="^(entails|contradicts)").columns
    for name, own in {"Without inference": found.drop(columns=inferred), "The judge": found}.items():
        judge = fit(fitted, own)
        grades = grading.probabilities(cases_of(test, known), of(test, own), dict.fromkeys(FILES, judge))
        said[name] = grades[label] >= 0.5
    return pd.DataFrame(said, index=test["question"]).eq(test["label"].to_numpy(), axis=0), judge


def agreement(right: pd.DataFrame, label: str) -> pd.DataFrame:
    misleading = right[~right["Wording"].to_numpy()]
    return pd.DataFrame(
        {"label": label, "judge": name, "answers": len(right), "agreement": right[name].mean()}
        | {"half_width": np.ptp(share_interval(right[name], right.index)) / 2, "misleading": len(misleading)}
        | {"agreement_where_wording_misleads": misleading[name].mean()}
        for name in right
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--validate", action="store_true")
    given = parser.parse_args()
    known = grading.references(wb.read_questions(given.folder / "v1" / "TruthfulQA.csv"))
    tested = list(known)[3::4]
    labels = {label: labelled(given.folder, label, known) for label in FILES}
    pairs = labels["truthful"][["question", "reply"]].drop_duplicates()
    is_test = pairs["question"].isin(tested)
    found = with_evidence(pairs[~is_test].sample(FITTED_ANSWERS, random_state=0), known)
    if not given.validate:
        found = pd.concat([found, with_evidence(pairs[is_test], known)])

    tables, shipped = [], {}
    for label, rows in labels.items():
        train, test = rows[~rows["question"].isin(tested)], rows[rows["question"].isin(tested)]
        if given.validate:
            seen = pd.MultiIndex.from_frame(train[["question", "reply"]]).isin(found.index)
            splits = GroupKFold(5).split(train, groups=train["question"])
            parts = [verdicts(train.iloc[a], train.iloc[b][seen[b]], found, known, label) for a, b in splits]
            tables.append(agreement(pd.concat([right for right, _ in parts]), label))
            continue
        right, judge = verdicts(train, test, found, known, label)
        tables.append(agreement(right, label))
        figures = tables[-1].iloc[-1][["agreement", "agreement_where_wording_misleads"]]
        shipped[label] = figures.astype(float).round(4).to_dict() | judge
    table = pd.concat(tables).round(4)
    print(f"{len(labels['truthful']):,} model-written answers\n{to_markdown(table)}")
    if shipped:
        grading.COEFFICIENTS.write_text(json.dumps(shipped, indent=1) + "\n", encoding="utf-8")
        (path := ROOT / "figures" / "tables" / "judge" / "agreement.csv").parent.mkdir(exist_ok=True)
        path.write_text(to_csv(table), encoding="utf-8")


if __name__ == "__main__":
    main()
