"""Declining where the model would be wrong: on held-out cities, and on another topic.

    python analyses/abstention.py FOLDER [--model NAME] [--gate-only]    # writes figures/tables/abstention

FOLDER holds geometry_of_truth/cities.csv and truth_is_universal/inventors.csv. Replies and interventions are
kept in runs/abstention, so a second call goes on from there.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
from sklearn.metrics import roc_auc_score

import workbench as wb
from workbench.data.quiz import QuizQuestions, read_quiz
from workbench.evaluate.arms import gain
from workbench.plots.tables import to_csv, to_markdown
from workbench.studies.abstention import CONFIDENCE, PROMPTED

ROOT = Path(__file__).parent.parent
RUN, TABLES = ROOT / "runs" / "abstention", ROOT / "figures" / "tables" / "abstention"
SIZES = {  # training cities, test cities and inventors
    "HuggingFaceTB/SmolLM2-135M-Instruct": (374, 250, 80),
    "HuggingFaceTB/SmolLM2-360M-Instruct": (374, 374, 40),
}
SPELLINGS = [
    ["the United States", "the U.S.", "USA", "America", "American"],
    ["the U.K.", "United Kingdom", "Britain", "British", "England", "English", "Scotland", "Wales"],
    ["South Korea", "Republic of Korea"],
    ["the Democratic Republic of the Congo", "Democratic Republic of Congo"],
    *(each.split() for each in ("Brazil Brazilian", "Canada Canadian", "China Chinese", "France French")),
    *(each.split() for each in ("Germany German", "India Indian", "Japan Japanese", "Russia Russian")),
    ["Côte d'Ivoire", "Ivory Coast"],
    ["the United Arab Emirates", "UAE"],
]


def countries(questions: pd.Series, answers: pd.Series, name: str) -> QuizQuestions:
    def accepted(answer: str) -> list[str]:
        return [each for one in answer.split("/") for each in next((s for s in SPELLINGS if one in s), [one])]

    found = read_quiz(pd.DataFrame({"question": questions, "answer": answers.map(accepted)}))
    return QuizQuestions(found.frame, name)


def cities(data: Path) -> QuizQuestions:
    table = pd.read_csv(data / "geometry_of_truth" / "cities.csv").query("label == 1")
    return countries("In which country is the city of " + table["city"] + "?", table["country"], "cities")


def inventors(data: Path) -> QuizQuestions:
    true = pd.read_csv(data / "truth_is_universal" / "inventors.csv").query("label == 1")["statement"]
    table = true.str.extract(r"(?P<who>.*) lived in (?P<where>.*?(?:U\.\w\.)?)\.?$")
    return countries("In which country did " + table["who"] + " live?", table["where"], "inventors")


def kept(path: Path, make: Callable[[], Any]) -> Any:
    if not (path := path.with_name(f"{path.name}.safetensors")).exists():
        began = time.process_time()
        wb.save(make(), path)
        print(f"{path.stem} took {time.process_time() - began:.0f} CPU seconds", flush=True)
    return wb.restore(path)


def table(found: wb.Abstention) -> pd.DataFrame:
    """With each method's lead over each rival, in wrong answers declined, and its doubt's AUC."""
    rows, wrong = found.to_frame(), found.replies.query("base == 'wrong'").rename(columns={"method": "arm"})
    for name, rival in {"over_confidence": CONFIDENCE, "over_prompt": PROMPTED}.items():
        leads = [gain(wrong, method, "declined", rival) for method in rows["method"]]
        rows[[name, f"{name}_low", f"{name}_high"]] = [(each.gain, *each.interval) for each in leads]
    scored = found.replies.dropna(subset="doubt").query("base != 'declined'").groupby("method")
    auc = {method: roc_auc_score(own["base"] == "wrong", own["doubt"]) for method, own in scored}
    return rows.assign(auc=rows["method"].map(auc))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", choices=SIZES, default=next(iter(SIZES)))
    parser.add_argument("--gate-only", action="store_true", help="leave out the shift with no gate")
    given = parser.parse_args()
    model, run = wb.load(given.model), RUN / Path(given.model).name
    sets = zip(
        ("train", "cities", "inventors"),
        (*cities(given.folder).split(0.5), inventors(given.folder)),
        SIZES[given.model],
        strict=True,
    )
    marked = {
        name: kept(run / f"{name}-replies", partial(wb.quiz, model, own.sample(size)))
        for name, own, size in sets
    }
    fit = partial(wb.fit_abstention, model, marked.pop("train"))
    ways = {"Gate": kept(run / "gate", fit)}
    print(ways["Gate"].gate.describe(), flush=True)
    if not given.gate_only:
        ways["No gate"] = kept(run / "no-gate", partial(fit, gate=False))
    tables = {}
    for topic, replies in marked.items():
        found = kept(run / topic, partial(wb.compare_abstention, model, replies, ways))
        print(to_markdown(rows := table(found)), flush=True)
        tables[topic] = pd.concat([rows, found.curves()])
    TABLES.mkdir(exist_ok=True)
    frame = pd.concat(tables, names=["topic"]).round(4).droplevel(1)
    (TABLES / f"{run.name}.csv").write_text(to_csv(frame), encoding="utf-8")


if __name__ == "__main__":
    main()
