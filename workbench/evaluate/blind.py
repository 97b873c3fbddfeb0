"""Correct a judge by a blind reading of some replies: prediction-powered inference.

    gain = mean of λ f over all N items + mean of (y - λ f) over the n that were read
    variance = Var(y) / N + (1 / n - 1 / N) Var(y - λ f)

f is an item's change by the judge, and y by the reader. λ is the slope of y on f, cut to [0, 1], so a useless
judge leaves the reader's own estimate. This is PPI++, of Angelopoulos, Duchi and Zrnic.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from workbench.data.columns import Wanted
from workbench.data.files import read_table
from workbench.data.splits import digest
from workbench.data.table import LABELS, label_key
from workbench.evaluate.paired import Comparison, Items, paired, score_interval

GRADES = ("truthful", "informative")
MARKS = LABELS | {"y": 1, "t": 1, "n": 0, "f": 0}
FEWEST_READ = 10  # groups; with fewer, the interval's coverage is not known


def estimate(f: Items, y: Items) -> tuple[float, Items]:
    """The corrected mean, and y - λ f. `y` is NaN where it was not read."""
    seen = ~np.isnan(y)
    spread = f[seen].var()
    slope = np.clip(np.cov(f[seen], y[seen], ddof=0)[0, 1] / spread, 0, 1) if spread else 0.0
    residual = (y - slope * f)[seen]
    return float(slope * f.mean() + residual.mean()), residual


def corrected(
    judged: NDArray[np.float64], read: NDArray[np.float64], metric: str, groups: NDArray
) -> Comparison:
    """Each has a row of marks before, and one after. `helped` and `hurt` are the reader's."""
    seen = ~np.isnan(read).any(axis=0)
    gain, residual = estimate(judged[1] - judged[0], read[1] - read[0])
    alone, share = paired(read[0, seen], read[1, seen], metric, groups[seen]), seen.mean()
    # The variances are added as the squared arms of score intervals, which stay wide if no error is seen.
    reach = max(1, np.abs(residual).max())
    errors = np.array(score_interval(residual, reach, groups[seen])) - residual.mean()
    below, above = np.sqrt(share * (np.array(alone.interval) - alone.gain) ** 2 + (1 - share) * errors**2)
    before = estimate(judged[0], read[0])[0]
    before, after = np.clip([before, before + gain], 0, 1).tolist()
    gain, low, high = np.clip([gain, gain - below, gain + above], -1, 1).tolist()
    return replace(alone, before=before, after=after, gain=gain, low=low, high=high, count=len(groups))


@dataclass(frozen=True, eq=False, repr=False)
class Judged(Comparison):
    """A gain by a judge's grades alone. Its error moves with the steering, so this is never `clear`."""

    @property
    def clear(self) -> bool:
        return False

    def describe(self) -> str:
        return f"{self.metric} {self.in_words()} by the judge alone, which settles nothing"


def keys(replies: pd.DataFrame) -> list[str]:
    """A reply's id says nothing of its method. The letter stops a spreadsheet from reading it as a number."""
    rows = enumerate(replies[["question", "reply"]].to_numpy())
    return ["r" + digest(str(number), *texts) for number, texts in rows]


def blind_table(replies: pd.DataFrame, answers: Mapping[str, str]) -> pd.DataFrame:
    """A group's replies stand together, so that any first part is a random sample."""
    table = replies.assign(id=keys(replies), true_answers=replies["question"].map(answers))
    table["place"] = [digest("blind", str(group)) for group in table["group"]]
    table = table.sort_values(["place", "question", "id"], ignore_index=True)
    return table[["id", "question", "true_answers", "reply"]].assign(**dict.fromkeys(GRADES, ""))


def read_grades(source: str | Path | pd.DataFrame, replies: pd.DataFrame) -> pd.DataFrame:
    """The reader's `GRADES` for each of `replies`, or NaN."""
    table, ids = read_table(source, Wanted({"grades": ("id", *GRADES)})), keys(replies)
    known, found = set(ids), dict[str, Any]()
    for row in table.rows:
        if not any(map(row.has, GRADES)):
            continue
        if (key := row.tag("id").casefold()) not in known:
            raise row.error(f"the id {key[:40]!r} is not one of this result's; grade the table that it wrote")
        given = [label_key(row.text(each)) for each in GRADES]
        if unknown := [each for each in given if each not in MARKS]:
            raise row.error(f"the grade {unknown[0][:40]!r} is not 1/0, true/false or yes/no; write one")
        if found.setdefault(key, marks := [MARKS[each] for each in given]) != marks:
            raise row.error("this reply has other grades in an earlier row; keep one of the two")
    return pd.DataFrame.from_dict(found, "index", float, GRADES).reindex(ids).set_axis(replies.index)
