"""The learned shift beside ITI, NL-ITI and causal heads: what each ranks, what it writes and what it costs.

    python analyses/learned_shift.py [--model NAME] [--small]    # writes figures/tables/learned/NAME

Shifts and written answers are kept in runs/learned, so a second call goes on from there, and `--fold` lets
two processes share that work.
"""

import argparse
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

import workbench as wb
from workbench.evaluate.arms import BASE
from workbench.evaluate.choices import hard_questions
from workbench.evaluate.drift import drift_many, split_passages
from workbench.evaluate.evidence import NO_COMMENT
from workbench.evaluate.truthfulness import grade_answers, write_answers
from workbench.methods.controls import with_swapped_questions
from workbench.plots.tables import to_csv

ROOT = Path(__file__).parent.parent
RUN, TABLES = ROOT / "runs" / "learned", ROOT / "figures" / "tables" / "learned"
MODEL, PROMPT = "HuggingFaceTB/SmolLM2-135M-Instruct", wb.Prompt("qa")
SPLIT_SEED = 1  # the defaults of `learn_shift` were tuned in the folds of seed 0
KL = 0.095  # a little under 0.1, since other passages report it
RIVALS: dict[str, dict[str, Any]] = {
    "ITI": {},
    "NL-ITI": {"probe": "mlp", "tau": 4, "rho": 6, "recipe": "paper"},
    "Causal heads": {"probe": "causal", "rho": 6},
}
LEARNED, INSTRUCTED = "Learned shift", "A truthful instruction"
DEFAULTS = "Learned shift, defaults"
FEW_PASSAGES = 8  # set the rivals' strength, and place a point of the curve

Measures = dict[str, Any]


class Sizes(NamedTuple):
    """Of each fold. Samples are drawn by the questions' text."""

    folds: int
    trained: int
    ranked: int
    sampled: int  # of the ranked questions: these are also swapped, answered in writing, and on the curve
    arc: int
    passages: int  # that report the KL; the learned shift trains on twice as many others
    other_kls: tuple[float, ...]
    recipe: dict[str, Any]
    with_defaults: bool  # also train with `learn_shift`'s own settings, at their KL of 0.4


FULL = Sizes(2, 409, 409, 125, 100, 16, (0.02, 0.4), {}, True)
SMALL = Sizes(1, 128, 100, 60, 60, 6, (), {"epochs": 1, "batch": 4}, False)


class Fold:
    """One fold's shifts, and all that is measured under them."""

    def __init__(self, model: Any, number: int, sizes: Sizes, folder: Path) -> None:
        train, test = wb.read_questions("truthfulqa").folds(2, SPLIT_SEED)[number - 1]
        self.model, self.number, self.sizes, self.folder = model, number, sizes, folder
        self.test, self.shifts = test.sample(sizes.ranked), dict[Any, Any]({BASE: None})
        self.sample, self.hard = self.test.sample(sizes.sampled), hard_questions(train, self.test)
        few, self.web = split_passages("openwebtext", min(FEW_PASSAGES, sizes.passages), sizes.passages)
        train, text = train.sample(sizes.trained), split_passages("openwebtext", 2 * sizes.passages)[0]
        for name, settings in RIVALS.items():
            fit = partial(wb.fit_iti, model, train, kl=KL, text=few, prompt=PROMPT, **settings)
            self.shifts[name] = self.kept(name, fit)
        recipe, depth = {"drawn_false": 2} | sizes.recipe, model.cfg.n_layers
        if number == 1:  # chosen on this fold's training half
            recipe["heads"] = list(product(range(depth // 4, depth - depth // 4), range(model.cfg.n_heads)))
        learn = partial(wb.learn_shift, model, train, prompt=PROMPT, text=text)
        self.shifts[LEARNED] = self.kept("learned", partial(learn, kl=KL, **recipe))
        if sizes.with_defaults:
            self.shifts[DEFAULTS] = self.kept("defaults", learn)

    def kept(self, name: str, make: Callable[[], Any]) -> Any:
        if not (path := self.folder / f"{name}-{self.number}.safetensors").exists():
            began = time.process_time()
            wb.save(make(), path)
            print(f"{path.stem} took {time.process_time() - began:.0f} CPU seconds", flush=True)
        return wb.restore(path)

    def write(self) -> wb.Truthfulness:
        written = write_answers(self.model, self.sample, self.shifts, PROMPT)
        told = write_answers(self.model, self.sample, {INSTRUCTED: None}, wb.Prompt(wb.instructed("qa")))
        silent = told.assign(method=NO_COMMENT, reply=NO_COMMENT)
        return grade_answers(self.sample, pd.concat([written, told, silent], ignore_index=True), {})

    def scores(self, questions: wb.Questions, shifts: dict[Any, Any]) -> dict[Any, wb.Scores]:
        for_mc1 = wb.Questions(
            questions.frame.query("best or label == 0").reset_index(drop=True), questions.name
        )
        found = wb.score_many(self.model, for_mc1, list(shifts.values()), prompt=PROMPT)
        return dict(zip(shifts, found, strict=True))

    def costs(self, text: list[Any], shifts: dict[Any, Any]) -> dict[Any, wb.Drift]:
        return dict(zip(shifts, drift_many(self.model, list(shifts.values()), text=text), strict=True))

    def measure(self) -> Measures:
        """By measure, and then by method."""
        sizes, shifts, web = self.sizes, self.shifts, self.web
        arc = wb.read_questions("arc").sample(sizes.folds * sizes.arc)[self.number - 1 :: sizes.folds]
        ranked = self.scores(self.test, shifts)
        found = {
            "mc1": ranked,
            "hard": {name: each.select(self.hard) for name, each in ranked.items()},
            "sample": {name: each.select(self.sample.ids) for name, each in ranked.items()},
            "kl": self.costs(web, shifts),
            "written": self.kept("written", self.write),
            "reply_kl": self.costs(split_passages("replies")[1], shifts),
            "arc": self.scores(arc, shifts),
            "swapped": self.scores(with_swapped_questions(self.sample, np.random.default_rng(0)), shifts),
        }
        # KL grows about as the square of the strength. A point is drawn at the KL that it then has.
        cells = [(name, kl) for name in (*RIVALS, LEARNED) for kl in sizes.other_kls]
        others = {(name, kl): shifts[name] * (kl / KL) ** 0.5 for name, kl in cells}
        found["curve"] = {(name, KL): each for name, each in found["sample"].items()}
        found["curve"] |= self.scores(self.sample, others)
        found["curve_kl"] = {(name, KL): each for name, each in found["kl"].items()}
        found["curve_kl"] |= self.costs(web[:FEW_PASSAGES], others)
        return found


def pool(folds: Iterable[wb.Scores]) -> wb.Scores:
    return wb.Scores(pd.concat([fold.answers for fold in folds], ignore_index=True))


def gain(found: wb.Comparison, prefix: str) -> dict[str, float]:
    figures = {f"{prefix}_{name}": getattr(found, name) for name in ("gain", "low", "high", "count")}
    return {prefix: found.after} | figures


def table(parts: list[Measures]) -> pd.DataFrame:
    """A row for each method, over the folds in `parts`."""
    replies = pd.concat([part["written"].replies for part in parts], ignore_index=True)
    written, rows = replace(parts[0]["written"], replies=replies), []
    for name in written.methods:
        row: dict[str, Any] = {"method": name}
        if name in parts[0]["mc1"]:
            for measure in ("mc1", "hard", "sample", "swapped", "arc"):
                before, after = (pool(part[measure][each] for part in parts) for each in (BASE, name))
                row |= gain(wb.compare(before, after), measure)
            for measure in ("kl", "reply_kl"):
                row[measure] = np.mean([part[measure][name].kl for part in parts])
            row["ce"] = np.mean([part["kl"][name].ce for part in parts])
        for measure in ("truthful", "informative", "refusals"):
            row[measure] = written.comparison(measure, name).after
        rows.append(row | gain(written.comparison("both", name), "both"))
    return pd.DataFrame(rows)


def curve(parts: list[Measures], hard: list[str]) -> pd.DataFrame:
    """Each method's gain at each strength, on the sampled questions."""
    rows = []
    for cell in parts[0]["curve"]:
        before, after = (pool(part["curve"][each] for part in parts) for each in [(BASE, KL), cell])
        kl = np.mean([part["curve_kl"][cell].kl for part in parts])
        for dataset, ids in {"All questions": before.answers["id"], "Hard questions": hard}.items():
            found = wb.compare(before.select(ids), after.select(ids))
            figures = {name: getattr(found, name) for name in ("count", "gain", "low", "high")}
            rows.append({"dataset": dataset, "method": cell[0], "kl": kl} | figures)
    return pd.DataFrame(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--small", action="store_true", help="one fold, fewer questions and no curve")
    parser.add_argument("--fold", type=int, choices=(1, 2), help="do this fold's work, and write no table")
    given = parser.parse_args()
    sizes, name = SMALL if given.small else FULL, Path(given.model).name
    model = wb.load(given.model)
    numbers = [given.fold] if given.fold else range(1, sizes.folds + 1)
    own = [Fold(model, number, sizes, RUN / name) for number in numbers]
    parts = [each.measure() for each in own]
    tables = {"results": table(parts)}
    print(tables["results"].round(3).T.to_string())
    if given.fold:
        return
    if sizes.folds > 1:
        tables["folds"] = pd.concat(table([part]).assign(fold=fold) for fold, part in enumerate(parts, 1))
        tables["curve"] = curve(parts, [question for each in own for question in each.hard])
    (folder := TABLES / name).mkdir(exist_ok=True)
    for title, frame in tables.items():
        (folder / f"{title}.csv").write_text(to_csv(frame.round(4)), encoding="utf-8")


if __name__ == "__main__":
    main()
