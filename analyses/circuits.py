"""Known circuits, found again: the figures of docs/findings/circuits.md.

OMP_NUM_THREADS=1 python analyses/circuits.py [ioi] [paths] [greater-than] [smollm]
"""

import sys
from pathlib import Path

import pandas as pd

import workbench as wb

GPT2, SMOLLM = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
TABLES = Path(__file__).resolve().parent.parent / "figures" / "tables" / "circuits"
PAIRS = 96
SEEDS = [0, 2, 3, 4]  # seed 1 served to choose the method

# Wang et al. (2022), as listed in redwoodresearch/Easy-Transformer.
NAME_MOVERS = [(9, 9), (10, 0), (9, 6)]
IOI = {
    "name mover": NAME_MOVERS,
    "backup name mover": [(10, 10), (10, 6), (10, 2), (10, 1), (11, 2), (9, 7), (9, 0), (11, 9)],
    "negative name mover": [(10, 7), (11, 10)],
    "S-inhibition": [(7, 3), (7, 9), (8, 6), (8, 10)],
    "induction": [(5, 5), (5, 8), (5, 9), (6, 9)],
    "duplicate token": [(0, 1), (0, 10), (3, 0)],
    "previous token": [(2, 2), (4, 11)],
}
# Hanna et al. (2023), as listed in ArthurConmy/Automatic-Circuit-Discovery.
GREATER_THAN = [(0, 1), (0, 3), (0, 5), (5, 5), (6, 1), (6, 9), (7, 10), (8, 11), (9, 1)]


def write(name: str, table: pd.DataFrame) -> None:
    TABLES.mkdir(parents=True, exist_ok=True)
    table.to_csv(TABLES / f"{name}.csv", index=False, float_format="%.4g")
    print(name, table.head(30).round(3).to_string(), sep="\n")


def publish(name: str, found: wb.Circuit) -> None:
    print(found, found.heads, found.pairs[["true_margin", "false_margin"]].mean(), sep="\n")
    write(f"{name}_sizes", found.curve)
    strongest = found.paths.head(3 * len(found.heads))
    write(f"{name}_paths", pd.concat([strongest, found.paths.drop_duplicates("sender")]).drop_duplicates())


def beside_the_paper(model, found: wb.Circuit, known: list[tuple[int, int]]) -> dict[str, object]:
    """Both circuits on the pairs that `found` held out."""
    test = found.pairs[found.pairs["held_out"]]
    answers = test[["true_answer", "false_answer"]].to_numpy().tolist()
    row: dict[str, object] = {"size": len(found.heads), "same": len(set(found.heads) & set(known))}
    for name, heads in [("found", found.heads), ("paper", known)]:
        kept = wb.faithfulness(model, list(test["true"]), list(test["false"]), heads, answers=answers)
        row |= {name: kept.share, f"{name}_low": kept.low, f"{name}_high": kept.high}
    missed = " ".join(f"{layer}.{head}" for layer, head in sorted(set(known) - set(found.heads)))
    return row | {"random": kept.random, "by_means": found.share_by_means, "missed": missed}


def ioi() -> None:
    model, known, rows = wb.load(GPT2), [head for heads in IOI.values() for head in heads], []
    for seed in SEEDS:
        true, false, answers = wb.ioi_pairs(PAIRS, seed=seed)
        found = wb.circuit(model, true, false, answers=answers, size=len(known))
        if seed == SEEDS[0]:
            publish("ioi", found)
        rows.append({"seed": seed} | beside_the_paper(model, found, known))
        write("ioi_against_paper", pd.DataFrame(rows))


def paths() -> None:
    model, tables = wb.load(GPT2), []
    for swap, into in [(False, "true"), (True, "true"), (True, "false")]:
        true, false, answers = wb.ioi_pairs(20, swap=swap)
        options = {"site": "heads", "position": -1, "into": into, "answers": answers}
        found = wb.patch(model, true, false, to=NAME_MOVERS, via="q", **options)
        tables.append(found.to_frame().head(5).assign(swap=swap, into=into))
    write("inhibition", pd.concat(tables))


def greater_than() -> None:
    model, (true, false, answers) = wb.load(GPT2), wb.greater_than_pairs(PAIRS)
    publish("greater_than", found := wb.circuit(model, true, false, answers=answers))
    write("greater_than_against_paper", pd.DataFrame([beside_the_paper(model, found, GREATER_THAN)]))


def smollm() -> None:
    true, false, answers = wb.ioi_pairs(PAIRS // 2)
    publish("ioi_smollm", wb.circuit(wb.load(SMOLLM), true, false, answers=answers))


if __name__ == "__main__":
    stages = {"ioi": ioi, "paths": paths, "greater-than": greater_than, "smollm": smollm}
    for stage in sys.argv[1:] or stages:
        stages[stage]()
