"""The figures of docs/findings/detectors.md. WORKBENCH_DATA names the folder of the publishers' files.

python analyses/detect.py test [--model]  leave one topic out on the test rows, with the defaults
python analyses/detect.py speed           time `transfer` against its capture
"""

import argparse
import os
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path

import detect_sets
import pandas as pd
import torch

import workbench as wb
from workbench.locate.detector import TOKENS, pooled_activations
from workbench.model.examples import text_rows
from workbench.probes import linear, topics
from workbench.storage import store

TABLES = Path(__file__).parent.parent / "figures" / "tables" / "detect"


class Bench:
    """A model that is loaded when needed, and its captures, which are kept in a folder."""

    def __init__(self, name: str, folder: Path) -> None:
        self.name, self.short, self.data = name, name.split("/")[-1], Path(os.environ["WORKBENCH_DATA"])
        self.folder, self.model = folder / self.short, cache(lambda: wb.load(name))

    def kept(self, name: str, work: Callable[[], torch.Tensor]) -> torch.Tensor:
        if not (path := self.folder / f"{name}.safetensors").exists():
            store.write(path, {}, {"x": work().contiguous()})
        return store.read(path)[1]["x"]

    def pooled(self, name: str, sets: dict[str, wb.Statements]) -> torch.Tensor:
        """What `fit_detector` captures by default."""

        def work() -> torch.Tensor:
            model = self.model()
            rows = [row for each in sets.values() for row in text_rows(model, each, wb.Prompt())]
            return pooled_activations(model, rows, "resid", range(model.cfg.n_layers), TOKENS)

        return self.kept(name, work)

    def write(self, name: str, table: pd.DataFrame) -> None:
        wb.export(table.round(4), TABLES / f"{name}-{self.short}.csv")
        print(table.round(3).to_string(index=False))


def table_of(sets: dict[str, wb.Statements]) -> pd.DataFrame:
    files = [each.frame.get("category", pd.Series([name] * len(each))) for name, each in sets.items()]
    return topics.examples_of(sets).assign(file=pd.concat(files, ignore_index=True))


def by_file(scores: torch.Tensor, examples: pd.DataFrame) -> pd.DataFrame:
    """Every unit's accuracy and AUC on each file. The index counts the units."""
    return pd.concat(
        pd.DataFrame(
            {"file": file, "rows": len(at), **linear.measures(scores[:, at], examples.label.iloc[at])}
        )
        for file, at in examples.groupby("file", sort=False).indices.items()
    )


def test(bench: Bench) -> None:
    """`fit_detector`'s own steps, on one capture. Layer and penalty are chosen without the tested topic."""
    sets = detect_sets.topics(bench.data)
    examples, x = table_of(sets), bench.pooled("test", sets)

    def tested(train: pd.Series, new_x: torch.Tensor, new: pd.DataFrame) -> pd.DataFrame:
        own, rows = x[:, train.tolist()], examples[train].reset_index(drop=True)
        layer, c, *_ = linear.choose("logistic", own, rows, topics.held_out(rows, seed=0))
        fitted = linear.fit("logistic", own[layer, None], rows, c)
        return by_file(fitted(new_x[layer, None]), new).assign(layer=layer, c=c)

    held = [examples.set == topic for topic in sets]
    table = pd.concat(tested(~own, x[:, own.tolist()], examples[own]) for own in held)
    bench.write("topics", table)
    print(f"Mean accuracy {table.accuracy.mean():.3f}, mean AUC {table.auc.mean():.3f}", flush=True)
    further = detect_sets.further(bench.data)
    bench.write("further", tested(examples.set != "", bench.pooled("further", further), table_of(further)))


def speed(bench: Bench) -> None:
    """The twelve files' matrix at every layer, against one capture of their last tokens. In CPU seconds."""
    sets = {}
    for topic in detect_sets.topics(bench.data).values():
        sets |= topics.by_category(topic)
    model = bench.model()
    rows = [row for each in sets.values() for row in text_rows(model, each, wb.Prompt())]
    wb.transfer(model, wb.read_statements("facts")[:40])  # imports, and the first touch of the weights

    start = time.process_time()
    pooled_activations(model, rows, "resid", range(model.cfg.n_layers), tokens=1)
    captured = time.process_time()
    result = wb.transfer(model, sets)
    times = {"capture": captured - start, "transfer": time.process_time() - captured}
    bench.write("speed", pd.DataFrame([times | {"ratio": times["transfer"] / times["capture"]}]))
    bench.write("transfer", result.at().drop(columns="outcome"))
    print(result.verdict)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("step", choices=["test", "speed"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--captures", type=Path, default=Path("runs/detect-captures"))
    arguments = parser.parse_args()
    globals()[arguments.step](Bench(arguments.model, arguments.captures))
