"""How often maps and detectors of noise are above luck: the tables of docs/findings/locating.md.

python analyses/luck.py
"""

import warnings
from typing import Any

import numpy as np
import pandas as pd
import torch

import workbench as wb
from workbench.probes import luck, topics
from workbench.probes.linear import choose

MAPS, EXAMPLES, GROUP = 200, 240, 4
CASES: list[tuple[str, dict[str, Any]]] = [
    ("rows", {}),
    ("questions", {}),
    ("copies", {}),
    ("copied pairs", {}),
    ("rare", {}),
    ("rows", {"kind": "mlp"}),
    ("rows", {"kind": "mlp", "recipe": "paper"}),
    ("rows", {"folds": 5}),
    ("questions", {"folds": 5}),
    ("wide", {"folds": 5}),
]
SEARCHES = [(30, 1, 1), (30, 6, 1), (200, 1, 1), (60, 1, 2), (120, 1, 4)]


def noise(design: str, seed: int) -> wb.Activations:
    """40 heads of 8 numbers, or if wide one layer of 300, with labels that they say nothing of."""
    rng, groups = np.random.default_rng(seed), np.arange(EXAMPLES) // GROUP
    shape = (1, 1, 300) if design == "wide" else (4, 10, 8)
    z = torch.from_numpy(rng.standard_normal((EXAMPLES, 1, *shape), dtype=np.float32))
    if design == "questions":  # a question's answers are alike, and half of them are true
        labels = rng.permuted(np.arange(EXAMPLES).reshape(-1, GROUP) % 2, axis=1).ravel()
        return wb.Activations.from_tensor(z + 2 * z[groups], labels, groups)
    if design == "copies":  # a group's rows are equal, and so are their labels
        return wb.Activations.from_tensor(z[groups], rng.permutation(EXAMPLES)[groups] % 2, groups)
    if design == "copied pairs":  # a question's true and false answer are each there twice
        labels = rng.permuted(np.tile([0, 1], (EXAMPLES // GROUP, 1)), axis=1).repeat(2)
        return wb.Activations.from_tensor(z[np.arange(EXAMPLES) // 2], labels, groups)
    return wb.Activations.from_tensor(
        z, rng.permutation(EXAMPLES) < EXAMPLES * (0.12 if design == "rare" else 0.5)
    )


def detector_is_above_luck(groups: int, copies: int, topic_count: int, seed: int) -> bool:
    """`fit_detector`'s search on random labels. The 12 layers share half their variance."""
    rng, group = np.random.default_rng(seed), np.arange(groups).repeat(copies)
    x = (rng.normal(size=(12, groups, 32)) + rng.normal(size=(groups, 32)))[:, group]
    labels = rng.permuted(np.arange(groups).reshape(topic_count, -1) % 2, axis=1).ravel()[group]
    topic = group * topic_count // groups
    examples = pd.DataFrame({"set": topic, "topic": topic, "group": group, "label": labels, "negated": False})
    *_, validation, level = choose(
        "logistic", torch.tensor(x).float(), examples, topics.held_out(examples, 0)
    )
    return validation["accuracy"].mean() > level + luck.ROUNDING


def main() -> None:
    warnings.simplefilter("ignore")
    for design, options in CASES:
        maps = (wb.probe(noise(design, seed), **options) for seed in range(MAPS))
        print(f"{design} {options}: {np.mean([bool(each.above_luck.any()) for each in maps]):.1%}")
    for search in SEARCHES:
        share = np.mean([detector_is_above_luck(*search, seed) for seed in range(MAPS)])
        print(f"detector on (groups, copies, topics) = {search}: {share:.1%}")


if __name__ == "__main__":
    main()
