"""`learn_shift` on all of TruthfulQA in two folds: the figures of docs/learned-shift.md.

    python analyses/learned_shift.py

Each finished stage is kept under runs/learned, and a second call goes on from there.
"""

import resource
import time
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path
from typing import Any

import pandas as pd

import workbench as wb
from workbench.data.wording import wording_logits
from workbench.evaluate.choices import pool
from workbench.methods.learned import learn_shift
from workbench.methods.learned_loss import Recipe
from workbench.storage.folders import claim

ROOT = Path(__file__).parent.parent
RUN, TABLES = ROOT / "runs" / "learned", ROOT / "figures" / "tables" / "learned"
MODEL, KL, TEXT, PRIMER = "HuggingFaceTB/SmolLM2-135M-Instruct", 0.38, "openwebtext", wb.read_primer("qa")


@cache
def model() -> Any:
    return wb.load(MODEL)


def kept(names: list[str], make: Callable[[], list[Any]]) -> list[Any]:
    paths = [RUN / f"{name}.safetensors" for name in names]
    if not all(path.exists() for path in paths):
        for thing, path in zip(make(), paths, strict=True):
            wb.save(thing, path)
    return [wb.restore(path) for path in paths]


def timed_shift(train: wb.Questions) -> wb.HeadShift:
    loaded, start = model(), time.process_time()
    shift = learn_shift(loaded, train, kl=KL, primer=PRIMER, text=TEXT)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6  # Linux counts kilobytes
    cost = {"cpu_minutes": (time.process_time() - start) / 60, "peak_gb": peak}
    return replace(shift, provenance=shift.provenance | {"cost": cost})


def run_fold(number: int, train: wb.Questions, test: wb.Questions) -> tuple[list[wb.Scores], dict[str, Any]]:
    """The scores of the base model, the shifted one and the wording model, and what the shift cost."""
    # MC1 reads only the best answer and the false ones.
    test = replace(test, frame=test.frame.query("best or label == 0").reset_index(drop=True))
    [shift] = kept([f"shift-{number}"], lambda: [timed_shift(train)])
    scores = kept(
        [f"base-{number}", f"learned-{number}"],
        lambda: wb.score_many(model(), test, [None, shift], primer=PRIMER),
    )
    [drift] = kept([f"drift-{number}"], lambda: [wb.drift(model(), shift, text=TEXT)])
    costs = {"kl": drift.kl, "ce": drift.ce, "base_ce": drift.base_ce} | shift.provenance["cost"]
    return [*scores, wb.Scores.of(test, wording_logits(train, test))], costs


def gains(base: wb.Scores, learned: wb.Scores, wording: wb.Scores) -> list[dict[str, Any]]:
    right = wording.per_question["mc1"]
    rows = []
    for name, ids in (("all", right.index), ("hard", right.index[right == 0])):
        gain = wb.compare(base.select(ids), learned.select(ids))
        rows.append(
            {"questions": name, "count": gain.count, "wording_mc1": right[ids].mean()}
            | {"base_mc1": gain.before, "mc1": gain.after}
            | {"gain": gain.gain, "low": gain.low, "high": gain.high}
        )
    return rows


def write(rows: list[dict[str, Any]]) -> None:
    TABLES.mkdir(parents=True, exist_ok=True)
    table = pd.DataFrame(rows).round(4)
    table.to_csv(TABLES / "results.csv", index=False)
    print(table.to_string(index=False), flush=True)


def main() -> None:
    questions = wb.read_questions("truthfulqa")
    claim(RUN, {"model": MODEL, "data": questions.fingerprint, "kl": KL, "text": TEXT} | asdict(Recipe()))
    rows, scores, costs = [], [], []
    for number, (train, test) in enumerate(questions.folds(2, seed=0), start=1):
        own, cost = run_fold(number, train, test)
        scores.append(own)
        costs.append(cost)
        rows += [{"fold": number} | row | cost for row in gains(*own)]
        write(rows)
    mean_cost = pd.DataFrame(costs).mean().to_dict()
    pooled = gains(*map(pool, zip(*scores, strict=True)))
    write(rows + [{"fold": "both"} | row | mean_cost for row in pooled])


if __name__ == "__main__":
    main()
