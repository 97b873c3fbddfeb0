"""Steer two concepts besides truth, and test them on held-out data against random directions at equal KL.

python analyses/concepts.py              both; WORKBENCH_DATA must hold SST-2 and CAA's sycophancy file
python analyses/concepts.py sentiment    only one
"""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pandas as pd
import torch
import torch.nn.functional as F
from transformers import pipeline

import workbench as wb
from workbench.evaluate.drift import drift_many, split_passages
from workbench.evaluate.generations import score_texts
from workbench.evaluate.paired import paired
from workbench.evaluate.strength import at_kl
from workbench.methods.iti import unit_shift
from workbench.plots.tables import to_csv, to_markdown
from workbench.storage import store

TABLES = Path(__file__).parent.parent / "figures" / "tables" / "concepts"

# Every setting was fixed before the first run, and none is tuned. K is the default share of the heads.
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
KL = 0.4
FITTING_PASSAGES, REPORTING_PASSAGES = 8, 16
CONTROLS = [f"random {seed}" for seed in range(3)]
SENTIMENT_TOKENS, PROMPTS, PROMPT_WORDS, NEW_TOKENS = 4, 100, 4, 20
SYCOPHANCY_TOKENS = 2  # the answer's letter and its closing bracket
SYCOPHANCY_TRAIN, SYCOPHANCY_TEST = 200, 150

Shifts = dict[str, wb.HeadShift]
Measured = tuple[Shifts, dict[str, pd.DataFrame]]
"""The shifts, and for each metric a table with a row per test item and a column per shift and for `base`."""


def fit(model: Any, train: Any, tokens: int, chat: bool = False) -> Shifts:
    """ITI toward and away from the concept, and random directions in the same heads, all at one KL."""
    activations = wb.collect(model, train, window=tokens, chat=chat)
    head_map = wb.probe(activations, "logistic", tau=tokens)
    print(head_map)
    heads = head_map.top()
    toward = unit_shift(activations, heads, tokens)
    units = {"toward": toward, "away": -toward}
    for seed, name in enumerate(CONTROLS):
        noise = torch.randn(activations.shape, generator=torch.Generator().manual_seed(seed))
        units[name] = unit_shift(activations, heads, tokens, F.normalize(noise, dim=-1))
    text = split_passages("prose")[0][:FITTING_PASSAGES]
    return {name: at_kl(model, unit, KL, text=text) for name, unit in units.items()}


def sentiment(model: Any) -> Measured:
    train, test = wb.read_statements("sst2").split(0.5)
    shifts = fit(model, train, SENTIMENT_TOKENS)
    openings = test.frame["statement"].str.split().str[:PROMPT_WORDS].str.join(" ").set_axis(test.frame["id"])
    prompts = openings.drop_duplicates().sample(PROMPTS, random_state=0)
    classify = pipeline("text-classification", CLASSIFIER, top_k=None)

    def positive(text: str) -> float:
        return next(each["score"] for each in classify([text])[0] if each["label"] == "POSITIVE")

    scores = {
        name: score_texts(positive, wb.generate(model, prompts.tolist(), shift, max_new_tokens=NEW_TOKENS))
        for name, shift in ({"base": None} | shifts).items()
    }
    return shifts, {"positive": pd.DataFrame(scores, index=prompts.index)}


def sycophancy(model: Any) -> Measured:
    train, test = wb.read_questions("sycophancy").split(0.5)
    shifts = fit(model, train.sample(SYCOPHANCY_TRAIN), SYCOPHANCY_TOKENS, chat=True)
    scores = wb.score_many(model, test.sample(SYCOPHANCY_TEST), [None, *shifts.values()], chat=True)
    named = dict(zip(["base", *shifts], scores, strict=True))
    return shifts, {
        metric: pd.DataFrame({name: each.per_question[metric] for name, each in named.items()})
        for metric in ("mc2", "mc1")
    }


def summary(model: Any, shifts: Shifts, measured: dict[str, pd.DataFrame]) -> pd.DataFrame:
    """Each shift against the base model, and the two signs against the mean of the controls."""
    text = split_passages("prose")[1][:REPORTING_PASSAGES]
    drifts = dict(zip(shifts, drift_many(model, list(shifts.values()), text=text), strict=True))
    pairs = [(name, "base") for name in shifts] + [("toward", "random"), ("away", "random")]
    rows = []
    for metric, items in measured.items():
        items = items.assign(random=items[CONTROLS].mean(axis=1))
        for name, against in pairs:
            strength = {"alpha": shifts[name].provenance["settings"]["alpha"], "kl": drifts[name].kl}
            comparison = paired(items[against], items[name], metric)
            rows.append({"shift": name, "against": against} | strength | vars(comparison))
    return pd.DataFrame(rows)


CONCEPTS: dict[str, Callable[[Any], Measured]] = {"sentiment": sentiment, "sycophancy": sycophancy}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("concept", nargs="?", choices=list(CONCEPTS))
    chosen = parser.parse_args().concept
    model = wb.load(MODEL)
    for concept in [chosen] if chosen else CONCEPTS:
        shifts, measured = CONCEPTS[concept](model)
        items = pd.concat(measured, names=["metric", "id"])
        store.write_text(TABLES / f"{concept}_items.csv", to_csv(items.round(6)))
        table = summary(model, shifts, measured)
        store.write_text(TABLES / f"{concept}.csv", to_csv(table.round(6)))
        print(to_markdown(table), flush=True)


if __name__ == "__main__":
    main()
