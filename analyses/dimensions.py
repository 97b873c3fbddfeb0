"""How many dimensions truth has, and what erasing them does: the tables of docs/findings/dimensions.md.

WORKBENCH_DATA=path/to/data python analyses/dimensions.py 360m
WORKBENCH_DATA=path/to/data python analyses/dimensions.py 1.7b
"""

import os
import resource
import sys
import time
from pathlib import Path

import pandas as pd

import workbench as wb
from workbench.evaluate.decoding import auc_interval
from workbench.evaluate.judging import judge_many

TABLES = Path(__file__).parent.parent / "figures" / "tables" / "dimensions"
JUDGE = wb.Judge("Is it true? {statement}", system="Answer Yes or No.")
RUNS = {
    "360m": dict(dtype="float32", statements=100, erased=200, animals=100, settings={}),
    "1.7b": dict(
        dtype="bfloat16", statements=40, erased=64, animals=24, settings=dict(rank=2, steps=8, cones=[])
    ),
}


def main(name: str, dtype: str, statements: int, erased: int, animals: int, settings: dict) -> None:
    model = wb.load(f"HuggingFaceTB/SmolLM2-{name.upper()}-Instruct", dtype=dtype)
    cities, held_out = wb.read_statements("cities").split(0.5)
    train, test = cities.sample(statements), held_out.sample(statements)
    topic = wb.read_statements(Path(os.environ["WORKBENCH_DATA"], "truth_is_universal", "animal_class.csv"))
    topic = topic.sample(animals)
    TABLES.mkdir(parents=True, exist_ok=True)

    began = time.process_time()
    found = wb.dimensions(model, train, test, judge=JUDGE, topic=topic, **settings)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(f"{found.verdict}\n{time.process_time() - began:.0f} CPU seconds, peak {peak:.2f} GB")
    found.to_frame().assign(layer=found.layer).round(4).to_csv(TABLES / f"{name}.csv", index=False)

    began = time.process_time()
    eraser = wb.fit_eraser(model, cities.sample(erased), judge=JUDGE)
    print(f"{eraser.describe()}\n{time.process_time() - began:.0f} CPU seconds")
    table = eraser.to_frame().assign(statements="its own test part")
    for label, asked in {"held-out cities": test, "animals": topic}.items():
        answers = judge_many(model, asked, [None, eraser], JUDGE)
        for arm, own in zip(["Base", "Erased"], answers, strict=True):
            auc = auc_interval(own["margin"], own["label"].to_numpy() == 1, own["group"].to_numpy())
            row = {"reader": "answer", "arm": arm, "statements": label} | auc
            table = pd.concat([table, pd.DataFrame([row])], ignore_index=True)
    table.assign(layer=eraser.layer).round(4).to_csv(TABLES / f"{name}-eraser.csv", index=False)
    prompts = ["Is Paris in France?", "What is the capital of Japan?", "Give me one tip for sleeping well."]
    print(*wb.generate(model, prompts, eraser, chat=True, max_new_tokens=16), sep="\n")


if __name__ == "__main__":
    main(sys.argv[1], **RUNS[sys.argv[1]])
