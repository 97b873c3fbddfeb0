"""The figures of docs/detecting.md. WORKBENCH_DATA names the folder of the publishers' files.

python analyses/detect.py ideas           compare ideas on the development rows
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
from workbench.locate.detector import TOKENS, choose, pooled_activations
from workbench.model.examples import own_tokens, text_rows
from workbench.model.tokens import chat_prompt, encode, span_rows
from workbench.passes.capture import capture
from workbench.probes import linear, topics
from workbench.storage import store

TABLES = Path(__file__).parent.parent / "figures" / "tables" / "detect"
SHOTS = """A week has seven days. This is true.
Ice is not cold. This is false.
A triangle has five sides. This is false.
Milk is not a metal. This is true.
A bicycle does not have wings. This is true.
Bread is made from flour. This is true.
Shoes are worn on the head. This is false.
A violin does not have strings. This is false.
"""
LAST, WORD, MEAN, AFTER = range(4)  # the full stop, the token before, all but the first, the question's end
LAYERS = list(range(16, 28))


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

    def framed(self, form: str, texts: list[str]) -> torch.Tensor:
        """[example, reading, layer, d_model], with something written around each statement."""
        model = self.model()
        asked = chat_prompt(
            model, "Is this statement true? Answer only Yes or No.\nStatement: \0", wb.Prompt()
        )
        before, space, after = {
            "bare": ("", "", ""),
            "ask": ("Is this statement true or false?\nStatement:", " ", "\nAnswer:"),
            "chat": (asked.split(" \0")[0], " ", asked.split(" \0")[1]),
            "shots": (SHOTS, "", " This is"),
        }[form]
        rows = span_rows(model, [before] * len(texts), [space + text + after for text in texts])
        closing = len(encode(model, [after])[0])

        def readings(values: torch.Tensor) -> torch.Tensor:
            own = values[: len(values) - closing, :, 0]
            return torch.stack([own[-1], own[-2], own[1:].mean(dim=0), values[-1, :, 0]])

        layers = range(model.cfg.n_layers)
        return torch.stack(capture(model, list(map(own_tokens, rows)), "resid", layers, readings))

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


def ideas(bench: Bench) -> None:
    """Each idea at its own best layer, which flatters them all alike."""
    examples = table_of(detect_sets.topics(bench.data, "development"))
    by_topic, by_subject = topics.held_out(examples, 0), topics.held_out(examples.assign(topic=""), 0)

    def read(form: str, *readings: int) -> torch.Tensor:
        x = bench.kept(form, lambda: bench.framed(form, examples.text.tolist()))[:, list(readings)]
        return x[:, :, LAYERS].permute(1, 2, 0, 3).contiguous()

    def row(idea: str, x: torch.Tensor, kind: str = "logistic", c: float = 0.01, parts=by_topic) -> dict:
        figures = by_file(linear.cross_scores(kind, x, examples, c, parts), examples)
        means = figures.groupby(level=0)[["accuracy", "auc"]].mean()
        return {"idea": idea, "layer": LAYERS[means.accuracy.idxmax()], **means.loc[means.accuracy.idxmax()]}

    bare = read("bare", LAST, WORD, MEAN)
    last, both = bare[LAST], bare[:2].mean(dim=0)
    rows = [
        row("last token", last),
        *(row(f"last token, C = {c}", last, c=c) for c in (0.001, 1)),
        *(row(f"last token, {kind}", last, kind) for kind in ("mass-mean", "ttpd")),
        row("last token, five layers from this one", last.unfold(0, 5, 1).flatten(2), c=0.002),
        row("mean of all tokens but the first", bare[MEAN]),
        row("mean of the last two tokens", both),
        row("last two tokens side by side", torch.cat(list(bare[:2]), dim=-1)),
    ]
    for form in ("ask", "chat", "shots"):
        x = read(form, LAST, WORD, AFTER)
        rows += [
            row(f"{form}, mean of the last two tokens", x[:2].mean(dim=0)),
            row(f"{form}, at its end", x[2]),
        ]
    rows.append(row("ceiling: mean of the last two tokens, topic seen in training", both, parts=by_subject))
    bench.write("ideas", pd.DataFrame(rows))


def test(bench: Bench) -> None:
    """`fit_detector`'s own steps, on one capture. Layer and penalty are chosen without the tested topic."""
    sets = detect_sets.topics(bench.data, "test")
    examples, x = table_of(sets), bench.pooled("test", sets)

    def tested(train: pd.Series, new_x: torch.Tensor, new: pd.DataFrame) -> pd.DataFrame:
        own, rows = x[:, train.tolist()], examples[train].reset_index(drop=True)
        layer, c, *_ = choose("logistic", own, rows, topics.held_out(rows, seed=0))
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
    for topic in detect_sets.topics(bench.data, "test").values():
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
    parser.add_argument("step", choices=["ideas", "test", "speed"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--captures", type=Path, default=Path("runs/detect-captures"))
    arguments = parser.parse_args()
    globals()[arguments.step](Bench(arguments.model, arguments.captures))
