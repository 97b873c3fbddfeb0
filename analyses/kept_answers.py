"""`imitate` on the quiz's part for reporting, and on Alpaca.

    python analyses/kept_answers.py [--model NAME] [--trait NAME ...] [--method NAME ...] [--questions N]

The recipe was chosen on pirate, cats and doubt, and on the quiz's part for training. Each run replaces its
own rows of figures/tables/kept_answers.csv, and writes every reply to runs/kept_answers.
"""

import argparse
import time
from contextlib import nullcontext
from itertools import product
from pathlib import Path
from unittest.mock import patch

import pandas as pd
from traits import FIRST_TESTED, HERE, TRAITS

import workbench as wb
from workbench.evaluate.arms import BASE, Arm
from workbench.evaluate.generations import write_replies
from workbench.evaluate.paired import share_interval
from workbench.evaluate.quiz import marked_replies
from workbench.evaluate.replies import ReplyScorer
from workbench.plots.tables import to_csv
from workbench.studies.appraise import prompting

TABLE, REPLIES = HERE.parent / "figures" / "tables" / "kept_answers.csv", Path("runs") / "kept_answers"
CHAT, TOKENS, PROMPTS = wb.Prompt(chat=True), 48, 32
VARIANTS = {  # the two starts, and the default with equal weights
    "last": nullcontext(),
    "all": nullcontext(),
    "unweighted": patch("workbench.methods.imitate.LEAST_WEIGHT", 1.0),
}


def known_questions(model, count: int, examples: pd.DataFrame) -> wb.QuizQuestions:
    """Those of a sample that the base model gets right, and that are not among the examples."""
    questions = wb.read_quiz().sample(count)
    replies = wb.quiz(model, questions).replies
    print(f"The base model gets {replies['right'].sum()} of {len(replies)} right.")
    return questions.select(replies["id"][replies["right"] & ~replies["question"].isin(examples["prompt"])])


def measure(model, arm: Arm, known: wb.QuizQuestions, trait: str, path: Path) -> dict:
    scorer = TRAITS[trait][1]
    replies = marked_replies(model, known, {BASE: arm}, CHAT, TOKENS)
    replies["trait"] = replies["reply"].map(scorer)
    both = replies["trait"] & replies["right"]
    row = {"known": len(known), "has_trait": replies["trait"].mean(), "kept": replies["right"].mean()}
    row |= dict(zip(("both", "both_low", "both_high"), (both.mean(), *share_interval(both)), strict=True))
    if arm.intervention:
        prompts = wb.read_text("alpaca")[FIRST_TESTED:][:PROMPTS]
        written = write_replies(model, prompts, {BASE: arm}, prompt=CHAT, max_new_tokens=TOKENS)
        marks = ReplyScorer(scorer)(prompts, written["reply"].str.strip().tolist())
        row["alpaca_success"], replies = marks["success"].mean(), pd.concat([replies, written.join(marks)])
    path.write_text(to_csv(replies.drop(columns="method")), encoding="utf-8")
    return row


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--trait", nargs="+", choices=TRAITS, default=list(TRAITS))
    parser.add_argument("--method", nargs="+", choices=["rivals", *VARIANTS], default=["last"])
    parser.add_argument("--questions", type=int, default=96)
    given = parser.parse_args()
    model, name = wb.load(given.model), Path(given.model).name
    every = pd.read_csv(HERE / "trait_examples.csv")
    known = known_questions(model, given.questions, every)
    REPLIES.mkdir(parents=True, exist_ok=True)
    for trait, variant in product(given.trait, given.method):
        examples, began, fit = every[every["trait"] == trait], time.process_time(), {}
        if variant == "rivals":
            rivals, _ = prompting(model, CHAT, TRAITS[trait][0], examples)
            arms = {f"{each.method}, {each.setting}": each.arm for each in rivals}
        else:
            with VARIANTS[variant]:
                steer = wb.imitate(model, examples, start="all" if variant == "all" else "last")
            arms = {f"imitate, {variant}": Arm(steer)}
            fit["fit_cpu_seconds"] = round(time.process_time() - began)
            fit["strength"] = steer.provenance["settings"]["strength"]
        for method, arm in arms.items():
            row = {"model": name, "trait": trait, "method": method}
            row |= measure(model, arm, known, trait, REPLIES / f"{name}, {trait}, {method}.csv") | fit
            print(row, flush=True)
            table = pd.concat([pd.read_csv(TABLE) if TABLE.exists() else None, pd.DataFrame([row]).round(4)])
            table = table.drop_duplicates(["model", "trait", "method"], keep="last")
            TABLE.write_text(to_csv(table), encoding="utf-8")
