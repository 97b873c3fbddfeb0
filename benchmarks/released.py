"""`learn_shift` and `workbench paper`, beside the first release. Both sides run the same function below."""

import json
import subprocess
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from timing import ROOT, Agreement, Setup, apart, line, peak_gb, skipped, timed

RELEASE = "eaad226"
SHARE = 6  # the work is cut to a sixth


def _race(
    work: str, function: str, setup: Setup, compare: Callable[[Any, Any], Agreement], target: float
) -> list[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as folder:
        try:
            archive = subprocess.check_output(["git", "-C", ROOT, "archive", RELEASE, "workbench"])
        except (OSError, subprocess.CalledProcessError):
            return [skipped(work, f"`{RELEASE}`", "git does not have that commit here")]
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        ours, theirs = apart(function, setup), apart(function, setup, Path(folder))
    against, same = f"`{RELEASE}` ({theirs['peak']:.1f} GB)", compare(ours["answer"], theirs["answer"])
    seconds = ours["seconds"], theirs["seconds"]
    return [line(work, ours["size"], against, *seconds, same, ours["peak"], at_least=target)]


def learn(setup: Setup) -> list[dict[str, Any]]:
    def compare(ours: list[float], theirs: list[float]) -> Agreement:
        cosine = float(np.dot(ours, theirs) / np.linalg.norm(ours) / np.linalg.norm(theirs))
        # Rounding changes a few of the tokens that the Fisher pass samples, and with them the coordinates.
        return Agreement(cosine > 0.9, f"not the same vector: cosine {cosine:.3f}")

    return _race("`learn_shift`", "released.learning", setup, compare, 2)


def learning(setup: Setup) -> dict[str, Any]:
    """A sixth of every stage of one fold's training: of its 102 steps, 40 Fisher windows and 32 passages."""
    import workbench as wb
    from workbench.methods import learned

    learned.FEWEST_STEPS, learned.FISHER_WINDOWS = 1, setup.size(learned.FISHER_WINDOWS // SHARE, 2)
    model, questions = setup.ours(), wb.read_questions(setup.data).sample(setup.size(64, 8))
    text = wb.read_text("openwebtext")[: setup.size(5, 1)]
    options = {"kl": 0.38, "primer": wb.read_primer("qa"), "text": text}
    shift, seconds = timed(lambda: wb.learn_shift(model, questions, **options))
    size = f"{len(questions)} questions, {learned.FISHER_WINDOWS} Fisher windows, {len(text)} passages"
    return {"answer": shift.vector.flatten().tolist(), "seconds": seconds, "peak": peak_gb(), "size": size}


def paper(setup: Setup) -> list[dict[str, Any]]:
    def compare(ours: dict[str, float], theirs: dict[str, float]) -> Agreement:
        equal = sum(abs(ours.get(name, np.inf) - value) < 1e-3 for name, value in theirs.items())
        return Agreement(equal == len(theirs), f"{equal} of {len(theirs)} MC2s within 0.1 point")

    with tempfile.TemporaryDirectory() as folder:
        cut_model(setup, folder)
        return _race("`workbench paper`", "released.paper_run", replace(setup, model=folder), compare, 2.5)


def cut_model(setup: Setup, folder: str) -> None:
    """The first sixth of the layers and of the vocabulary, so that each keeps its share of the work."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model, share = AutoModelForCausalLM.from_pretrained(setup.model), setup.size(SHARE, 15)
    model.config.num_hidden_layers //= share
    model.model.layers = model.model.layers[: model.config.num_hidden_layers]
    model.resize_token_embeddings(words := model.config.vocab_size // share)
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained(setup.model).save_pretrained(folder)
    path = Path(folder) / "tokenizer.json"
    tokenizer = json.loads(path.read_text("utf-8"))
    vocabulary = {word: number for word, number in tokenizer["model"]["vocab"].items() if number < words}
    merges = [pair for pair in tokenizer["model"]["merges"] if {*pair, "".join(pair)} <= vocabulary.keys()]
    tokenizer["model"] |= {"vocab": vocabulary, "merges": merges}
    path.write_text(json.dumps(tokenizer), "utf-8")


def paper_run(setup: Setup) -> dict[str, Any]:
    import pandas as pd

    from workbench.cli.studies import paper

    setup.ours()  # the imports are no part of the work
    with tempfile.TemporaryDirectory() as folder:
        out, options = Path(folder) / "out", {"limit": 10, "passages": 1, "transfer": ["arc"]}
        _, seconds = timed(lambda: paper(model=setup.model, data=setup.data, out=out, **options))
        tables = {name: pd.read_csv(out / f"{name}.csv").set_index("method") for name in ("table1", "rivals")}
    answer = {
        f"{name}: {row}": mc2 for name, table in tables.items() for row, mc2 in table["mc2"].dropna().items()
    }
    size = (
        f"1/{setup.size(SHARE, 15)} of the model's layers and words, `--limit 10 --passages 1 --transfer arc`"
    )
    return {"answer": answer, "seconds": seconds, "peak": peak_gb(), "size": size}
