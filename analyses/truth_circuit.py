"""Are the heads that ITI picks by probe the ones that write or read truth? docs/findings/truth-circuit.md.

WORKBENCH_DATA=path/to/data OMP_NUM_THREADS=1 python analyses/truth_circuit.py [maps] [circuit] [compare]

Each stage saves its tables, and reads those of the stages before it. With none named, all three run.
"""

import sys
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy import stats

import workbench as wb
from workbench import plots
from workbench.evaluate.judging import statement_rows
from workbench.passes.capture import capture

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
JUDGE = wb.Judge("Is it true? {statement}", system="Answer Yes or No.")
TABLES = Path(__file__).parent.parent / "figures" / "tables" / "truth_circuit"
LAYER = 17  # where `workbench cones` finds the direction in this model
PROBED, PAIRS = 400, 32
TOKENS = 8  # back from the prompt's end to the country
K = 22  # ITI's 4.5% of 480 heads
SHAPE = 32, 15
SETS = ["probes", "probes_in_prompt", "writers", "readers", "answer_writers", "circuit"]
PATH_PAIRS, SHUFFLES = 6, 10_000


def pairs_of(model: Any, statements: wb.Statements, count: int) -> tuple[list[str], list[str]]:
    """A true and a false statement about each of `count` cities, where the two have one length."""
    table = statements.frame.pivot_table("statement", "group", "label", "first").dropna()
    lengths = table.apply(lambda side: [len(row.ids) for row in statement_rows(model, JUDGE, side)])
    chosen = table[lengths[0] == lengths[1]].sample(count, random_state=0)
    return chosen[1].tolist(), chosen[0].tolist()


def save(name: str, table: pd.DataFrame) -> None:
    TABLES.mkdir(exist_ok=True)
    table.to_csv(TABLES / f"{name}.csv", index=False, float_format="%.4g")
    print(f"{name}: {time.process_time():.0f} CPU seconds so far\n{table.head(8)}")


def heads_of(name: str) -> pd.DataFrame:
    """A saved map's heads, best first."""
    return (
        pd.read_csv(TABLES / f"{name}.csv", dtype={"head": str}).query("head != 'MLP'").astype({"head": int})
    )


def top(table: pd.DataFrame, k: int = K) -> list[tuple[int, int]]:
    return [(layer, head) for layer, head in table[["layer", "head"]][:k].to_numpy().tolist()]


def maps(model: Any, train: wb.Statements, test: wb.Statements) -> None:
    """Probes and the direction from the training cities; all else on held-out ones, true minus false."""
    probed = train.sample(PROBED)
    save("probes", wb.probe(wb.collect(model, probed, window=1)).to_frame())  # as `fit_iti` does
    direction = wb.dim(model, train, layer=LAYER, judge=JUDGE, calibrate=True, statements=128, shortlist=2)
    print(direction, direction.provenance["baseline"])
    rows = statement_rows(model, JUDGE, probed.frame["statement"])
    rows = [replace(row, read=range(len(row.ids))[direction.position :][:1]) for row in rows]
    z = torch.stack(capture(model, rows, "heads", range(model.cfg.n_layers)))
    in_prompt = wb.Activations.from_tensor(z, probed.frame["label"], probed.frame["group"])
    save("probes_in_prompt", wb.probe(in_prompt).to_frame())  # at the direction's own token

    true, false = pairs_of(model, test, PAIRS)
    for name, call, options in [
        ("writers", wb.attribute, {"onto": direction}),
        ("answer_writers", wb.attribute, {"judge": JUDGE}),
        ("readers", wb.readers, {"direction": direction, "tokens": TOKENS, "exact": False}),
    ]:
        found = call(model, true, **options) - call(model, false, **options)
        print(found)
        save(name, found.to_frame())
    exact = wb.readers(model, true[:2] + false[:2], direction, tokens=TOKENS).by_head
    both = pd.DataFrame(
        {"exact": (exact[:2] - exact[2:]).mean(0).flatten(), "estimate": found.by_head[:2].mean(0).flatten()}
    )
    print(f"Readers by gradient against exact, on two pairs: r = {both.corr().iloc[0, 1]:.3f}")
    lens = [wb.logit_lens(model, side, judge=JUDGE).to_frame() for side in (true, false)]
    save(
        "lens",
        pd.DataFrame({"layer": lens[0]["layer"], "true": lens[0]["margin"], "false": lens[1]["margin"]}),
    )


def circuit(model: Any, train: wb.Statements, test: wb.Statements) -> None:
    """The circuit, from training cities. Then what each set of heads keeps, on cities that chose none."""
    found = wb.circuit(model, *pairs_of(model, train, 36), judge=JUDGE, size=K)
    print(found)
    scores = pd.DataFrame(np.ndindex(SHAPE), columns=["layer", "head"]).assign(value=found.scores.flatten())
    save("circuit", scores.sort_values("value", key=abs, ascending=False))
    save("curve", found.curve)
    save("circuit_paths", found.paths[:20])

    true, false = (side[PAIRS:] for side in pairs_of(model, test, 2 * PAIRS))
    rows = []
    for name in SETS:
        heads = top(heads_of(name))
        for kept, own in [("only these", heads), ("all but these", sorted({*np.ndindex(SHAPE)} - {*heads}))]:
            result = wb.faithfulness(model, true, false, own, judge=JUDGE)
            rows.append((name, kept, result.share, result.low, result.high, result.random))
    save("kept", pd.DataFrame(rows, columns=["heads", "kept", "share", "low", "high", "random"]))

    later = top(heads_of("readers").query("layer >= @LAYER"), 3)
    paths = wb.patch(model, true[:PATH_PAIRS], false[:PATH_PAIRS], judge=JUDGE, site="heads", to=later)
    print(later, paths)
    save("paths_to_readers", paths.to_frame()[:K])


def compare() -> None:
    """How many of the probes' heads are in each other set, against two kinds of chance. It needs no model."""
    rng, rows = np.random.default_rng(0), []
    chosen = {name: np.zeros(SHAPE, dtype=bool) for name in SETS}
    for name, grid in chosen.items():
        grid[tuple(np.transpose(top(heads_of(name))))] = True
    for probes in SETS[:2]:
        # Other heads of the same layers: a probe is good only in layers that the information has reached.
        shuffled = rng.permuted(np.tile(chosen[probes], (SHUFFLES, 1, 1)), axis=2)
        accuracy = plots.head_grid(heads_of(probes), "accuracy").ravel()
        for other in SETS[2:]:
            shared, null = (chosen[probes] & chosen[other]).sum(), (shuffled & chosen[other]).sum(axis=(1, 2))
            size = np.abs(plots.head_grid(heads_of(other), "value")).ravel()
            row = {"probes": probes, "other": other, "shared": shared, "chance": K * K / size.size}
            row |= {"p": stats.hypergeom.sf(shared - 1, size.size, K, K), "chance_by_layer": null.mean()}
            row |= {"p_by_layer": (1 + (null >= shared).sum()) / (1 + SHUFFLES)}
            rows.append(row | {"spearman": stats.spearmanr(accuracy[size > 0], size[size > 0]).statistic})
    save("overlap", pd.DataFrame(rows))
    both = {
        name: pd.read_csv(TABLES / f"{name}.csv").replace({"head": {"MLP": SHAPE[1]}})
        for name in ("writers", "readers")
    }
    drawn = pd.concat(
        {name: own.astype({"head": int}).set_index(["layer", "head"])["value"] for name, own in both.items()},
        axis=1,
    )
    probes_map = heads_of("probes").assign(chosen=lambda own: own.index < K)
    save("maps", drawn.reset_index().merge(probes_map[["layer", "head", "accuracy", "chosen"]], how="left"))


if __name__ == "__main__":
    stages = sys.argv[1:] or ["maps", "circuit", "compare"]
    if slow := [stage for stage in (maps, circuit) if stage.__name__ in stages]:
        model, halves = wb.load(MODEL), wb.read_statements("cities").split(0.5)
        for stage in slow:
            stage(model, *halves)
    if "compare" in stages:
        compare()
