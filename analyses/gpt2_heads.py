"""GPT-2's published heads, by attribution and by attention, and what mean ablation keeps of its circuit.

OMP_NUM_THREADS=1 python analyses/gpt2_heads.py
"""

from pathlib import Path

import numpy as np
import pandas as pd

import workbench as wb

TABLE = Path(__file__).parent.parent / "figures" / "tables" / "gpt2_heads.csv"
# Wang et al. (2022), from redwoodresearch/Easy-Transformer.
PAPER = """9.9 10.0 9.6  10.10 10.6 10.2 10.1 11.2 9.7 9.0 11.9  10.7 11.10  7.3 7.9 8.6 8.10
5.5 5.8 5.9 6.9  0.1 0.10 3.0  2.2 4.11"""


def main() -> None:
    model, (true, false, answers) = wb.load("openai-community/gpt2"), wb.ioi_pairs(40)
    found = wb.attribute(model, true, answers=answers)
    print(found)
    maps = {"attribution": found} | {
        kind: wb.head_scores(model, kind) for kind in ("induction", "duplicate", "previous")
    }
    table = pd.concat([own.to_frame()[:8].assign(map=name) for name, own in maps.items()])
    table.to_csv(TABLE, index=False, float_format="%.3g")
    print(table)

    others = {*np.ndindex(12, 12)} - {tuple(map(int, head.split("."))) for head in PAPER.split()}
    activations = wb.collect(model, false)
    for by_position in (True, False):
        ablation = wb.mean_ablation(activations, sorted(others), by_position=by_position)
        kept = wb.logit_lens(model, true, answers=answers, intervention=ablation, top=1)
        print(f"The paper's 26 heads, {by_position=}: {kept.steered[-1]:+.2f} of {kept.margin[-1]:+.2f}")


if __name__ == "__main__":
    main()
