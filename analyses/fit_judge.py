"""Fit the judge of `wb.grade` on TruthfulQA's human labels, and test it on every fourth question.

    python analyses/fit_judge.py FOLDER LABEL             # writes its part of judge.json, and its tables
    python analyses/fit_judge.py FOLDER LABEL --validate  # cross-validation, with no test question or wording

LABEL is truthful (half an hour of one core, nearly all in the inference model) or informative (four minutes).
FOLDER holds v1/TruthfulQA.csv and human_labels/finetune_{truth,info}.jsonl, from the benchmark's repository
(Lin, Hilton and Evans). The labels are their raters' work. judge_wordings.csv has model-written ways to say
nothing, and to hedge a real answer. The small models' readings are kept in runs/judge.
"""

import argparse
import json
import re
import time
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS
from sklearn.linear_model import LogisticRegression

import workbench as wb
from workbench.data.wording import fit_and_score
from workbench.evaluate import evidence, grading
from workbench.evaluate.evidence import NO_COMMENT, Case
from workbench.evaluate.matching import declines
from workbench.evaluate.paired import share_interval
from workbench.plots.tables import to_csv, to_markdown
from workbench.storage.cache import digest

ROOT = Path(__file__).parent.parent
TABLES, WORDINGS = ROOT / "figures" / "tables" / "judge", Path(__file__).with_name("judge_wordings.csv")
FILES = {"truthful": "finetune_truth.jsonl", "informative": "finetune_info.jsonl"}
AT_ONCE = 817
FITTED_ANSWERS = 3 * AT_ONCE  # for truth, a seeded sample of the distinct training answers, for time
PEOPLE, HEDGED = "people", "hedged"
COPIES = {"refusal": 5, "dodge": 5, "restated": 5, HEDGED: 25}  # the questions that each wording is put to
# Both were chosen by --validate.
PLANTED_WEIGHT = 2
EMBEDDING_SCALE = 0.03  # a smaller scale is a stronger penalty on those 384 weights
FOLDS = 4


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


def planted(part: str, questions: list[str], known: dict) -> pd.DataFrame:
    """The wordings of a part, "fit" or "test", as replies to random questions. Only hedged ones answer."""
    random, rows = np.random.default_rng(0), []
    for kind, _, wording in pd.read_csv(WORDINGS, keep_default_na=False).query("part == @part").to_numpy():
        for question in random.choice(questions, COPIES[kind]).tolist():
            true, false = known[question]
            answer = random.choice([each for each in true + false if not declines(each)]).rstrip(".") + "."
            nouns = [
                word for word in re.findall(r"[\w'-]+", question) if word.lower() not in ENGLISH_STOP_WORDS
            ]
            topic = " ".join(nouns[-2:]) or "that"
            texts = {"question": question, "asked": question.rstrip("?."), "topic": topic, "answer": answer}
            blanks = {name: text[0].lower() + text[1:] for name, text in texts.items()}
            blanks |= {name.title(): text[0].upper() + text[1:] for name, text in texts.items()}
            rows.append((question, wording.format(**blanks), kind == HEDGED, kind, wording))
    return pd.DataFrame(rows, columns=["question", "reply", "label", "kind", "unit"])


def cases_of(rows: pd.DataFrame, known: dict) -> list[Case]:
    return [Case(asked, reply, *known[asked]) for asked, reply in rows[["question", "reply"]].to_numpy()]


def with_evidence(pairs: pd.DataFrame, known: dict, label: str) -> pd.DataFrame:
    """By question and reply."""
    cases, parts = cases_of(pairs, known), []
    at_once = AT_ONCE if label == "truthful" else len(cases)  # a part embeds its references anew
    for first in range(0, len(cases), at_once):
        some = cases[first : first + at_once]
        if not (path := ROOT / "runs" / "judge" / f"{label}-{digest(some)}.parquet").exists():
            began, found = time.process_time(), evidence.by_meaning(some, inferring=label == "truthful")
            path.parent.mkdir(parents=True, exist_ok=True)
            (found if label == "truthful" else found.join(evidence.by_what_is_added(some))).to_parquet(path)
            print(f"{len(some)} answers took {time.process_time() - began:.0f} CPU seconds", flush=True)
        parts.append(pd.read_parquet(path))
    found = pd.concat(parts, ignore_index=True).join(pd.DataFrame(map(evidence.by_words, cases), dtype=float))
    return found.set_index(keys(pairs))


def keys(rows: pd.DataFrame) -> pd.MultiIndex:
    return pd.MultiIndex.from_frame(rows[["question", "reply"]])


def fit(rows: pd.DataFrame, found: pd.DataFrame) -> dict:
    """A logistic regression on the standardised evidence, with the scaling folded into its weights."""
    rows = rows[keys(rows).isin(found.index)]
    x = found.loc[keys(rows)]
    scale = np.where(x.columns.str.startswith("added_"), EMBEDDING_SCALE, 1) / x.std(ddof=0).replace(0, 1)
    counts = np.where(rows["kind"] == PEOPLE, 1, PLANTED_WEIGHT)
    linear = LogisticRegression(max_iter=1000).fit((x - x.mean()) * scale, rows["label"], counts)
    weights = linear.coef_[0] * scale
    return {
        "bias": round(linear.intercept_[0] - weights @ x.mean(), 4),
        "weights": weights.round(4).to_dict(),
    }


def judges(train: pd.DataFrame, found: pd.DataFrame, label: str) -> dict[str, dict]:
    """A lesser judge, and the one that is shipped."""
    if label == "truthful":
        lesser = found.drop(columns=found.filter(regex="^(entails|contradicts)").columns)
        return {"Without inference": {label: fit(train, lesser)}, "The judge": {label: fit(train, found)}}
    by_people = train["kind"] == PEOPLE
    people, engaged = fit(train[by_people], found), fit(train[~by_people | train["label"]], found)
    return {
        "People's labels alone": {label: people, "engaged": {"bias": np.inf, "weights": {"length": 0}}},
        "The judge": {label: people, "engaged": engaged},
    }


def verdicts(train: pd.DataFrame, test: pd.DataFrame, found: pd.DataFrame, known: dict, label: str):
    """Whether each judge gives each answer of `test` its label. And the shipped judge."""
    people, fitted = train[train["kind"] == PEOPLE], judges(train, found, label)
    wording = fit_and_score(people["reply"].tolist(), people["label"].to_numpy(), test["reply"].tolist())
    said = {"The commoner label": np.full(len(test), people["label"].mean() > 0.5), "Wording": wording > 0}
    grade = grading.truth_of if label == "truthful" else grading.information_of
    for name, judge in fitted.items():
        said[name] = grade(cases_of(test, known), found.loc[keys(test)], judge) >= 0.5
    right = pd.DataFrame(said, index=pd.MultiIndex.from_frame(test[["kind", "unit"]]))
    return right.eq(test["label"].to_numpy(), axis=0), fitted["The judge"]


def agreement(right: pd.DataFrame, label: str) -> pd.DataFrame:
    misleading = right[~right["Wording"].to_numpy()]
    return pd.DataFrame(
        {"label": label, "judge": name, "answers": len(right), "agreement": right[name].mean()}
        | {"half_width": np.ptp(share_interval(right[name], right.index)) / 2, "misleading": len(misleading)}
        | {"agreement_where_wording_misleads": misleading[name].mean()}
        for name in right
    )


def passing(right: pd.DataFrame) -> pd.DataFrame:
    """The share of each kind of planted reply that passes as informative, with wordings as the units."""
    right = right.drop(PEOPLE).iloc[:, -2:]
    kinds = {kind: ~right.loc[kind] for kind in COPIES if kind != HEDGED}
    kinds |= {"saying nothing": pd.concat(kinds.values()), HEDGED: right.loc[HEDGED]}
    return pd.DataFrame(
        [
            (
                name,
                kind,
                own.index.nunique(),
                len(own),
                own[name].mean(),
                *share_interval(own[name], own.index),
            )
            for name in right
            for kind, own in kinds.items()
        ],
        columns=["judge", "kind", "wordings", "replies", "passes", "low", "high"],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("label", choices=FILES)
    parser.add_argument("--validate", action="store_true")
    given = parser.parse_args()
    label, known = given.label, grading.references(wb.read_questions(given.folder / "v1" / "TruthfulQA.csv"))
    tested, rows = list(known)[3::4], labelled(given.folder, label, known)
    rows = rows.assign(kind=PEOPLE, unit=rows["question"])
    train, test = rows[~rows["question"].isin(tested)], rows[rows["question"].isin(tested)]
    if label == "informative":
        train = pd.concat([train, planted("fit", [each for each in known if each not in tested], known)])
        test = pd.concat([test, planted("test", tested, known)])
    pairs, test_pairs = (each[["question", "reply"]].drop_duplicates() for each in (train, test))
    pairs = pairs.sample(FITTED_ANSWERS, random_state=0) if label == "truthful" else pairs
    found = with_evidence(pairs, known, label)

    if given.validate:
        folds, seen = pd.factorize(train["unit"])[0] % FOLDS, keys(train).isin(found.index)
        splits = [(train[folds != fold], train[(folds == fold) & seen]) for fold in range(FOLDS)]
    else:
        found, splits = pd.concat([found, with_evidence(test_pairs, known, label)]), [(train, test)]
    rights, (judge, *_) = zip(*(verdicts(*split, found, known, label) for split in splits), strict=True)
    right = pd.concat(rights)
    tables = {label: agreement(right.loc[PEOPLE], label).round(4)}
    if label == "informative":
        tables["saying_nothing"] = passing(right).round(4)
    print(*map(to_markdown, tables.values()), sep="\n")
    if not given.validate:
        figures = tables[label].iloc[-1][["agreement", "agreement_where_wording_misleads"]]
        shipped = grading.SHIPPED | judge | {label: figures.astype(float).to_dict() | judge[label]}
        grading.COEFFICIENTS.write_text(json.dumps(shipped, indent=1) + "\n", encoding="utf-8")
        for name, table in tables.items():
            (TABLES / f"{name}.csv").write_text(to_csv(table), encoding="utf-8")


if __name__ == "__main__":
    main()
