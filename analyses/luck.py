"""How often a map of noise has a head above luck: the table of docs/locating.md.

python analyses/luck.py
"""

import warnings
from typing import Any

import numpy as np
import torch

import workbench as wb

MAPS, EXAMPLES, GROUP = 200, 240, 4
CASES: list[tuple[str, dict[str, Any]]] = [
    ("rows", {}),
    ("questions", {}),
    ("copies", {}),
    ("rare", {}),
    ("rows", {"kind": "mlp"}),
    ("rows", {"folds": 5}),
    ("questions", {"folds": 5}),
    ("wide", {"folds": 5}),
]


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
    return wb.Activations.from_tensor(
        z, rng.permutation(EXAMPLES) < EXAMPLES * (0.12 if design == "rare" else 0.5)
    )


def main() -> None:
    warnings.simplefilter("ignore")
    for design, options in CASES:
        maps = (wb.probe(noise(design, seed), **options) for seed in range(MAPS))
        print(f"{design} {options}: {np.mean([bool(each.above_luck.any()) for each in maps]):.1%}")


if __name__ == "__main__":
    main()
