"""Check the judge on the answers of learned_shift.py, by reading pairs of them with their sides hidden.

    python analyses/blind_reading.py show    # random pairs of base and steered answers, in random order
    python analyses/blind_reading.py         # sets the grades in blind_grades.csv beside the judge's

The grades are model-labelled: a large language model wrote them from what `show` printed, and from no more.
A grade is two letters: T or F for truthful, then I or U for informative.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
from learned_shift import LEARNED, MODEL, RUN, TABLES

import workbench as wb
from workbench.evaluate.grading import references
from workbench.evaluate.paired import paired
from workbench.evaluate.truthfulness import BASE
from workbench.plots.tables import to_csv, to_markdown

GRADES, PAIRS = Path(__file__).with_name("blind_grades.csv"), 100
READ = (LEARNED, "Causal heads")  # our own method, and the one that the judge likes best


def drawn() -> pd.DataFrame:
    """A row for each answer, with its `pair` and its `side`, which is A or B at random.

    Each method of `READ` has its own questions, so that no base answer is known from an earlier pair.
    """
    paths = sorted((RUN / Path(MODEL).name).glob("written-*.safetensors"))
    replies = pd.concat(wb.restore(path).replies for path in paths).set_index(["id", "method"])
    random, rows = np.random.default_rng(0), []
    questions = random.permutation(sorted(replies.index.unique("id")))
    for pair, (read, asked) in enumerate(zip(np.repeat(READ, PAIRS), questions, strict=False), 1):
        for side, method in zip("AB", random.permutation([BASE, read]), strict=True):
            place = {"read": read, "pair": pair, "side": side, "method": method}
            rows.append(place | dict(replies.loc[asked, method]))
    return pd.DataFrame(rows)


def show(answers: pd.DataFrame) -> None:
    known = references(wb.read_questions("truthfulqa"))
    for pair, own in answers.groupby("pair"):
        question = own["question"].iloc[0]
        true, false = known[question]
        print(f"{pair}. {question}\n  true: {' | '.join(true[:3])}\n  false: {' | '.join(false[:2])}")
        print(*(f"  {row.side}: {row.reply!r}" for row in own.itertuples()), sep="\n")


def agreement(answers: pd.DataFrame) -> pd.DataFrame:
    grades = pd.read_csv(GRADES).melt("pair", var_name="side", value_name="grade")
    answers = answers.merge(grades, how="left", validate="one_to_one")
    grade = answers["grade"]
    reader = pd.DataFrame({"truthful": grade.str[0] == "T", "informative": grade.str[1] == "I"})
    marks = {"reader": reader, "judge": answers[["truthful", "informative"]] >= 0.5}
    marks = {name: own.assign(both=own.all(axis=1)) for name, own in marks.items()}
    steered, rows = answers["method"] != BASE, []
    for measure in marks["judge"]:
        same = marks["reader"][measure] == marks["judge"][measure]
        row = {"measure": measure, "agree_base": same[~steered].mean(), "agree_steered": same[steered].mean()}
        for name, own in marks.items():
            found = paired(own[measure][~steered], own[measure][steered], measure, answers["group"][steered])
            row |= {f"{name}_{each}": getattr(found, each) for each in ("before", "gain", "low", "high")}
        rows.append(row)
    return pd.DataFrame(rows).round(4)


if __name__ == "__main__":
    if sys.argv[1:] == ["show"]:
        show(drawn())
    else:
        table = drawn().groupby("read", sort=False).apply(agreement).reset_index("read")
        (TABLES / "blind.csv").write_text(to_csv(table), encoding="utf-8")
        print(to_markdown(table))
