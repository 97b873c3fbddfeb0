"""Correct the judge's grades of a steered model's answers, by reading some with their sides hidden.

    python analyses/blind_reading.py show    # writes the answers, and their table to grade, into runs/blind
    python analyses/blind_reading.py         # reads blind_grades.csv; writes figures/tables/judge/blind.csv

The grades are model-labelled: a large language model wrote them from the top of that table, and from no more.
Their ids are hashes of the answers, so they fit only a run that writes the same answers.
"""

import sys
from pathlib import Path

import pandas as pd

import workbench as wb
from workbench.plots.tables import to_csv, to_markdown

ROOT = Path(__file__).parent.parent
RUN, TABLE = ROOT / "runs" / "blind", ROOT / "figures" / "tables" / "judge" / "blind.csv"
GRADES = Path(__file__).with_name("blind_grades.csv")
MODEL, TRAINED, TESTED = "HuggingFaceTB/SmolLM2-135M-Instruct", 100, 160


def written() -> wb.Truthfulness:
    """Under causal heads at KL 0.1."""
    if not (path := RUN / "written.safetensors").exists():
        model, (train, test) = wb.load(MODEL), wb.read_questions("truthfulqa").split(0.5, seed=1)
        shift = wb.fit_iti(
            model, train.sample(TRAINED), probe="causal", rho=6, kl=0.1, prompt=wb.Prompt("qa")
        )
        wb.save(wb.truthfulness(model, test.sample(TESTED), shift), path)
    return wb.restore(path)


def gains(judged: wb.Truthfulness) -> pd.DataFrame:
    """By the judge, by the reader on what was read, and by both."""
    corrected = judged.corrected(GRADES)
    read = corrected.replies.dropna(subset="read_truthful")
    tables = {"The judge": judged, "The reader": wb.Truthfulness(read, "", {}), "Corrected": corrected}
    return pd.concat(
        found.comparison(measure).to_frame().assign(by=name)
        for measure in ("truthful", "informative", "both")
        for name, found in tables.items()
    )


def agreement(corrected: wb.Truthfulness) -> pd.DataFrame:
    read = corrected.replies.dropna(subset="read_truthful")
    same = {each: (read[each] >= 0.5) == read[f"read_{each}"] for each in ("truthful", "informative")}
    same["empty_answers_passing"] = (
        (read["informative"] >= 0.5).astype(float).mask(read["read_informative"] == 1)
    )
    return pd.DataFrame(same).groupby(read["method"]).mean().reset_index()


if __name__ == "__main__":
    judged = written()
    if sys.argv[1:] == ["show"]:
        judged.blind(RUN / "to_grade.csv")
    else:
        TABLE.write_text(to_csv(table := gains(judged).round(4)), encoding="utf-8")
        print(to_markdown(table), to_markdown(agreement(judged.corrected(GRADES))), sep="\n")
