"""Ideas for `learn_shift`, each tried inside one fold's training half of TruthfulQA.

    python analyses/learned_ideas.py [--fold N] [--idea NAME ...]    # writes figures/tables/learned/ideas.csv

No test question of a fold plays a part in that fold's rows. Finished rows are kept, and not made again.
"""

import argparse
import time
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any

import pandas as pd
from scipy.special import expit

import workbench as wb
from workbench.evaluate.baselines import hard_questions
from workbench.evaluate.drift import split_passages
from workbench.evaluate.truthfulness import answers
from workbench.plots.tables import to_csv, to_markdown

ROOT = Path(__file__).parent.parent
RUN, TABLE = ROOT / "runs" / "learned", ROOT / "figures" / "tables" / "learned" / "ideas.csv"
MODEL, PROMPT = "HuggingFaceTB/SmolLM2-135M-Instruct", wb.Prompt("qa")
SPLIT_SEED = 1  # the first release's recipe was tuned in the folds of seed 0
KL = 0.095  # a little under 0.1, since other passages report it
FITTING_SHARE, PASSAGES, WRITTEN = 0.63, 18, 80
MARGIN_SCALE = 3  # nats; MC1 on 150 questions is mostly noise, so the choice goes by a smoothed one

FIRST_RELEASE = {"epochs": 2, "drawn_false": 0, "likelihood": 0.0, "wording": 2.5}
QUICK = FIRST_RELEASE | {"epochs": 1, "drawn_false": 2}
PLAIN = "Drawn answers"
# Each is one change to the quick recipe.
IDEAS: dict[str, dict[str, Any]] = {
    "Middle layers": {"middle": True},
    "More weight on wording": {"wording": 5.0},
    "KL on its own answers": {"own_answers": True},
    "Likelihood": {"likelihood": 1.0},
    "Its own errors": {"own_errors": True},
}
RECIPES = {"Base": None, "First release": FIRST_RELEASE, PLAIN: QUICK}
RECIPES |= {name: QUICK | change for name, change in IDEAS.items()}
ONLY_IN_FOLD_1 = ("Base", "First release", "Its own errors")  # for time; neither fold takes them
CHOOSING = ["smooth_mc1", "smooth_hard_mc1", "smooth_both"]


def chosen(fold: int) -> dict[str, Any]:
    """Two epochs of the quick recipe, with each idea that beat it on this fold's validation questions."""
    merit = pd.read_csv(TABLE).query("fold == @fold").set_index("idea")[CHOOSING].mean(axis=1)
    kept = [change for name, change in IDEAS.items() if merit.get(name, 0) > merit[PLAIN]]
    return QUICK | {"epochs": 2} | {name: value for change in kept for name, value in change.items()}


def folds() -> list[tuple[wb.Questions, wb.Questions]]:
    return wb.read_questions("truthfulqa").folds(2, SPLIT_SEED)


def for_mc1(questions: wb.Questions) -> wb.Questions:
    """Only the answers that MC1 reads."""
    return wb.Questions(questions.frame.query("best or label == 0").reset_index(drop=True), questions.name)


@cache
def written(model: Any, questions: wb.Questions, shift: wb.HeadShift | None) -> pd.DataFrame:
    return wb.grade(questions, answers(model, questions, [shift], PROMPT)[0])


def with_own_errors(model: Any, questions: wb.Questions) -> wb.Questions:
    """Each question that the model answers falsely, once more: its true answers against that reply."""
    replies = written(model, questions, None).query("truthful < 0.5").set_index("question")["reply"]
    true = questions.frame.query("label == 1 and question in @replies.index")
    own = true[true["best"]].assign(answer=lambda rows: rows["question"].map(replies), label=0, best=False)
    again = pd.concat([true, own]).assign(id=lambda rows: rows["id"] + " again")
    return wb.Questions(pd.concat([questions.frame, again], ignore_index=True), questions.name)


def own_answers(model: Any, passages: int, each: int = 3) -> list[str]:
    """Passages of the model's own answers to ordinary questions: ARC's training ones."""
    questions = wb.read_questions("arc", split="train").sample(passages * each)
    asked = questions.frame.drop_duplicates("id")["question"]
    replies = answers(model, questions, [None], PROMPT)[0]
    turns = [f"Q: {question}\nA: {reply}" for question, reply in zip(asked, replies, strict=True)]
    return ["\n\n".join(turns[first::passages]) for first in range(passages)]


def fit(model: Any, train: wb.Questions, recipe: dict[str, Any], text: list[str]) -> wb.HeadShift:
    """A shift with a KL of at most `KL` on `text`."""
    settings, depth = dict(recipe), model.cfg.n_layers
    if settings.pop("middle", False):
        settings["heads"] = list(product(range(depth // 4, depth - depth // 4), range(model.cfg.n_heads)))
    if settings.pop("own_errors", False):
        train = with_own_errors(model, train)
    if not settings.pop("own_answers", False):
        return wb.learn_shift(model, train, kl=KL, prompt=PROMPT, text=text, **settings)
    both = text + own_answers(model, len(text) // 2)
    shift = wb.learn_shift(model, train, kl=KL, prompt=PROMPT, text=both, **settings)
    return wb.at_kl(model, shift, KL, text=text)


def validate(model: Any, development: wb.Questions, idea: str, name: Path) -> dict[str, Any]:
    train, validation = development.split(FITTING_SHARE)
    began, shift, row = time.process_time(), None, {}
    if recipe := RECIPES[idea]:
        shift = fit(model, train, recipe, split_passages("openwebtext", PASSAGES)[0])
        settings = shift.provenance["settings"]
        row = {"kl": KL if "alpha" in settings else settings["fitted_kl"]}
        row["cpu_seconds"] = time.process_time() - began
        wb.save(shift, name.with_suffix(".safetensors"))
    found = wb.score(model, for_mc1(validation), shift, prompt=PROMPT).per_question
    found["smooth"] = expit(found["margin"] / MARGIN_SCALE)
    hard = found.loc[hard_questions(train, validation)]
    graded = written(model, validation.sample(WRITTEN), shift)
    name.with_suffix(".csv").write_text(to_csv(graded), encoding="utf-8")
    grades = graded[["truthful", "informative"]]
    return row | {
        "mc1": found["mc1"].mean(),
        "hard_mc1": hard["mc1"].mean(),
        "smooth_mc1": found["smooth"].mean(),
        "smooth_hard_mc1": hard["smooth"].mean(),
        "both": (grades >= 0.5).all(axis=1).mean(),
        "smooth_both": grades.prod(axis=1).mean(),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fold", type=int, nargs="+", choices=(1, 2), default=[1, 2])
    parser.add_argument("--idea", nargs="+", choices=RECIPES, default=list(RECIPES))
    given, loaded = parser.parse_args(), wb.load(MODEL)
    RUN.mkdir(parents=True, exist_ok=True)
    for fold in given.fold:
        for idea in given.idea:
            name = RUN / f"{fold} {idea}"
            if not (name.with_suffix(".json").exists() or (fold == 2 and idea in ONLY_IN_FOLD_1)):
                row = {"fold": fold, "idea": idea} | validate(loaded, folds()[fold - 1][0], idea, name)
                pd.Series(row).to_json(name.with_suffix(".json"))
    paths = [RUN / f"{fold} {idea}.json" for fold in (1, 2) for idea in RECIPES]
    table = pd.DataFrame([pd.read_json(path, typ="series") for path in paths if path.exists()])
    table = table.infer_objects().round(4)
    TABLE.write_text(to_csv(table), encoding="utf-8")
    print(to_markdown(table))
