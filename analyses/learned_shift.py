"""The learned shift beside ITI, NL-ITI and causal heads: what each ranks, what it writes and what it costs.

    python analyses/learned_shift.py [--model NAME] [--small]    # writes figures/tables/learned/NAME

Each fold trains with the ideas that helped inside its own training half; see learned_ideas.py. Finished work
is kept in runs/learned, so a second call goes on from there, and `--fold` lets two processes share it.
"""

import argparse
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from learned_ideas import KL, MODEL, PROMPT, RUN, TABLE, chosen, fit, folds, for_mc1

import workbench as wb
from workbench.evaluate.baselines import hard_questions
from workbench.evaluate.choices import pool
from workbench.evaluate.drift import split_passages
from workbench.evaluate.evidence import NO_COMMENT
from workbench.evaluate.truthfulness import BASE, answers, graded
from workbench.methods.controls import with_swapped_questions
from workbench.papers.rows import METHODS
from workbench.plots.tables import to_csv
from workbench.storage.cache import Cache
from workbench.studies import fitting
from workbench.studies.lab import Lab

RIVALS, LEARNED, INSTRUCTED = ("ITI", "NL-ITI", "Causal heads"), "Learned shift", "A truthful instruction"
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

    def __init__(self, lab: Lab, number: int, sizes: Sizes, folder: Path) -> None:
        train, test = folds()[number - 1]
        self.lab, self.number, self.sizes, self.folder = lab, number, sizes, folder
        self.train, self.test = train.sample(sizes.trained), test.sample(sizes.ranked)
        self.sample, self.hard = self.test.sample(sizes.sampled), hard_questions(train, self.test)
        cells = [(fitting.Source(self.train), METHODS[name].but(kl=KL)) for name in RIVALS]
        self.shifts: dict[Any, Any] = {BASE: None}
        self.shifts |= {name: each.shift for name, each in zip(RIVALS, fitting.fit(lab, cells), strict=True)}
        text, recipe = split_passages("openwebtext", 2 * sizes.passages)[0], chosen(number) | sizes.recipe
        self.shifts[LEARNED] = self.kept("learned", lambda: fit(lab.model, self.train, recipe, text))
        if sizes.with_defaults:
            self.shifts[DEFAULTS] = self.kept(
                "defaults", lambda: wb.learn_shift(lab.model, self.train, prompt=PROMPT, text=text)
            )

    def kept(self, name: str, make: Callable[[], Any]) -> Any:
        if not (path := self.folder / f"{name}-{self.number}.safetensors").exists():
            began = time.process_time()
            wb.save(make(), path)
            print(f"{path.stem} took {time.process_time() - began:.0f} CPU seconds", flush=True)
        return wb.restore(path)

    def write(self) -> wb.Truthfulness:
        written = self.lab.answers(self.sample, list(self.shifts.values()))
        replies = dict(zip(self.shifts, written, strict=True))
        [replies[INSTRUCTED]] = answers(self.lab.model, self.sample, [None], wb.Prompt(wb.instructed("qa")))
        return graded(self.sample, replies | {NO_COMMENT: [NO_COMMENT] * len(self.sample)}, {})

    def scores(self, questions: wb.Questions, shifts: dict[Any, Any]) -> dict[Any, wb.Scores]:
        questions = for_mc1(questions)
        found = self.lab.scores([(questions, each) for each in shifts.values()])
        return dict(zip(shifts, found, strict=True))

    def costs(self, text: list[Any], shifts: dict[Any, Any]) -> dict[Any, wb.Drift]:
        return dict(zip(shifts, self.lab.drifts(list(shifts.values()), text), strict=True))

    def measure(self) -> Measures:
        """By measure, and then by method."""
        sizes, shifts, web = self.sizes, self.shifts, self.lab.reporting_text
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
    text = split_passages("openwebtext", min(FEW_PASSAGES, sizes.passages), sizes.passages)
    lab = Lab(wb.load(given.model), *text, PROMPT, cache=Cache(RUN / "cache"))
    numbers = [given.fold] if given.fold else range(1, sizes.folds + 1)
    own = [Fold(lab, number, sizes, RUN / name) for number in numbers]
    parts = [each.measure() for each in own]
    tables = {"results": table(parts)}
    print(tables["results"].round(3).T.to_string())
    if given.fold:
        return
    if sizes.folds > 1:
        tables["folds"] = pd.concat(table([part]).assign(fold=fold) for fold, part in enumerate(parts, 1))
        tables["curve"] = curve(parts, [question for each in own for question in each.hard])
    (folder := TABLE.parent / name).mkdir(exist_ok=True)
    for title, frame in tables.items():
        (folder / f"{title}.csv").write_text(to_csv(frame.round(4)), encoding="utf-8")


if __name__ == "__main__":
    main()
