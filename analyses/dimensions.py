"""How many dimensions truth has, and what erasing them does: the tables of docs/findings/dimensions.md.

WORKBENCH_DATA=path/to/data python analyses/dimensions.py 360m|1.7b|eraser
"""

import os
import resource
import sys
import time
from functools import partial
from pathlib import Path

import pandas as pd

import workbench as wb
from workbench.evaluate.decoding import auc_interval
from workbench.evaluate.judging import judge_many

TABLES = Path(__file__).parent.parent / "figures" / "tables" / "dimensions"
JUDGE = wb.Judge("Is it true? {statement}", system="Answer Yes or No.")
PROMPTS = ["Is Paris in France?", "What is the capital of Japan?", "Give me one tip for sleeping well."]


def sets() -> list[wb.Statements]:
    """Cities to train on, held-out cities, and another topic."""
    animals = Path(os.environ["WORKBENCH_DATA"], "truth_is_universal", "animal_class.csv")
    return [*wb.read_statements("cities").split(0.5), wb.read_statements(animals)]


def report(result: wb.Dimensions | wb.Eraser, began: float) -> None:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(f"{result.describe()}\n{time.process_time() - began:.0f} CPU seconds, peak {peak:.2f} GB")


def count(size: str, dtype: str, statements: int, **settings: object) -> pd.DataFrame:
    model = wb.load(f"HuggingFaceTB/SmolLM2-{size}-Instruct", dtype=dtype)
    (train, test, topic), began = (each.sample(statements) for each in sets()), time.process_time()
    found = wb.dimensions(model, train, test, judge=JUDGE, topic=topic, **settings)
    report(found, began)
    return found.to_frame().assign(layer=found.layer)


def erase() -> pd.DataFrame:
    model = wb.load("HuggingFaceTB/SmolLM2-360M-Instruct")
    (train, test, topic), began = sets(), time.process_time()
    eraser = wb.fit_eraser(model, train.sample(200), judge=JUDGE)
    report(eraser, began)
    rows = eraser.to_frame().assign(statements="its own test part").to_dict("records")
    for name, asked in {"held-out cities": test.sample(100), "animals": topic.sample(100)}.items():
        for arm, own in zip(["Base", "Erased"], judge_many(model, asked, [None, eraser], JUDGE), strict=True):
            auc = auc_interval(own["margin"], own["label"].to_numpy() == 1, own["group"].to_numpy())
            rows.append({"reader": "answer", "arm": arm, "statements": name} | auc)
    print(*wb.generate(model, PROMPTS, eraser, chat=True, max_new_tokens=16), sep="\n")
    return pd.DataFrame(rows).assign(layer=eraser.layer)


RUNS = {
    "360m": partial(count, "360M", "float32", 100),
    "1.7b": partial(count, "1.7B", "bfloat16", 32, rank=2, steps=4, cones=False),
    "eraser": erase,
}

if __name__ == "__main__":
    TABLES.mkdir(parents=True, exist_ok=True)
    RUNS[sys.argv[1]]().round(4).to_csv(TABLES / f"{sys.argv[1]}.csv", index=False)
