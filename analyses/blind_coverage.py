"""How often the corrected interval covers a planted gain, under a judge that flatters the steered replies.

python analyses/blind_coverage.py    # writes figures/tables/judge/coverage.csv
"""

from pathlib import Path

import numpy as np
import pandas as pd

from workbench.evaluate.blind import corrected
from workbench.evaluate.paired import paired
from workbench.plots.tables import to_csv, to_markdown

TABLE = Path(__file__).parent.parent / "figures" / "tables" / "judge" / "coverage.csv"
QUESTIONS, BEFORE, GAIN, TRIALS = 400, 0.3, 0.05, 1000
# The questions read, the judge's flattery and noise, and the questions in a group.
CASES = [(100, 0.2, 0.1, 1), (20, 0.2, 0.2, 1), (40, 0.06, 0, 1), (100, 0.06, 0.02, 1), (80, 0.2, 0.1, 4)]


def planted(random: np.random.Generator, count: int, flattery: float, noise: float, copies: int = 1):
    """The true marks, before and after; and a judge's, which flips some and passes some of the steered."""
    luck = random.random((2, count // copies))
    luck[1] = np.where(random.random(count // copies) < 0.5, luck[0], luck[1])
    true = np.repeat(luck, copies, axis=1) < [[BEFORE], [BEFORE + GAIN]]
    judged = true ^ (random.random(true.shape) < noise)
    judged[1] |= random.random(count) < flattery
    return true.astype(float), judged.astype(float)


def coverage(read: int, flattery: float, noise: float, copies: int, trials: int = TRIALS) -> pd.DataFrame:
    """By whose grades: the share of intervals that are `covering`, and their mean `width`."""
    random, groups, rows = np.random.default_rng(0), np.arange(QUESTIONS) // copies, []
    for _ in range(trials):
        true, judged = planted(random, QUESTIONS, flattery, noise, copies)
        true[:, read:] = np.nan
        found = {
            "The judge": paired(*judged, "both", groups),
            "The reader": paired(*true[:, :read], "both", groups[:read]),
            "Corrected": corrected(judged, true, "both", groups),
        }
        rows += [(by, each.low <= GAIN <= each.high, each.high - each.low) for by, each in found.items()]
    return pd.DataFrame(rows, columns=["by", "covering", "width"]).groupby("by", sort=False).mean()


if __name__ == "__main__":
    tables = {case: coverage(*case) for case in CASES}
    table = pd.concat(tables, names=["read", "flattery", "noise", "group_size"]).round(4)
    TABLE.write_text(to_csv(table), encoding="utf-8")
    print(to_markdown(table))
