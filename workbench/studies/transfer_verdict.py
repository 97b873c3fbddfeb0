"""What a transfer matrix says, cell by cell and in plain sentences."""

from itertools import groupby

import numpy as np
import pandas as pd
from scipy.special import ndtri

GOOD_AUC, GOOD_ACCURACY, INVERTED_AUC, RIVAL_AUC = 0.8, 0.7, 0.35, 0.7
RIVALS = {"wording_auc": "The wording alone", "logprob_auc": "The text's probability"}
FALSE_FINDINGS = 0.05  # the chance that noise alone gives the verdict a finding


def with_outcomes(table: pd.DataFrame, examples: pd.DataFrame, shown: pd.Series) -> pd.DataFrame:
    """The table with each cell's `outcome`: "works", "shifted", "weak", "unclear" or "inverted".

    A cell is off chance if its `z` (from `auc_z`, which is dropped) says so, with Bonferroni's correction
    for the cells that it was picked from: the diagonal, the layer that is `shown`, or the whole table.
    """
    auc, own = table["auc"], table["train"] == table["test"]
    topic = examples.groupby("set")["topic"].first()
    # Within a topic, two groups each train the probe that scores the other, which doubles the variance of an
    # AUC near chance. Towards 0 and 1 all folds find one direction, and that dependence fades.
    shared = table["train"].map(topic) == table["test"].map(topic)
    z = table["z"] / np.sqrt(np.where(shared, 2 - (2 * auc - 1) ** 2, 1))
    looked_at = np.select([own, shown], [own.sum(), (shown & ~own).sum()], len(table))
    # Four tails make a finding: a high diagonal, a high or a low pair that is shown, and a low one anywhere.
    bar = -ndtri(FALSE_FINDINGS / 4 / looked_at)
    rules = {
        "inverted": (z < -bar) & (auc < INVERTED_AUC) & ~own,
        "unclear": z <= bar,
        "weak": auc < GOOD_AUC,
        "shifted": table["accuracy"] < GOOD_ACCURACY,
    }
    return table.drop(columns="z").assign(outcome=np.select(list(rules.values()), list(rules), "works"))


def findings(cells: pd.DataFrame, by_layer: pd.DataFrame) -> list[str]:
    """Sentences on the `cells` of the layer that is shown, and on inversions at any layer."""
    own, across = cells[cells["train"] == cells["test"]], cells[cells["train"] != cells["test"]]
    where = f"layer {cells['layer'].iloc[0]}" + (f", head {cells['head'].iloc[0]}" if "head" in cells else "")
    lines = [
        f"On held-out rows of their own sets, probes do best at {where}: "
        f"mean AUC {own['auc'].mean():.2f}, accuracy {own['accuracy'].mean():.0%}."
    ]
    if not (unread := own[own["outcome"] == "unclear"]).empty:
        lines.append(f"There, {_listed(unread, 'auc')} cannot be told from chance with this many groups.")
    if not across.empty:
        counts = across["outcome"].value_counts()
        lines.append(
            f"On other sets the mean AUC is {across['auc'].mean():.2f}, and {counts.get('works', 0)} of "
            f"{len(across)} pairs work (AUC {GOOD_AUC} and accuracy {GOOD_ACCURACY:.0%} or more)."
        )
        if "shifted" in counts:
            lines.append(f"In {counts['shifted']} more the order is right, but the threshold is off.")
    lines += _inversions(across, by_layer[by_layer["outcome"] == "inverted"])
    read = own[own["outcome"] != "unclear"]
    for column, rival in RIVALS.items():
        if not (matched := read[read[column] >= np.maximum(read["auc"] - 0.05, RIVAL_AUC)]).empty:
            lines.append(f"{rival} does about as well as the probe on {_listed(matched, column)}.")
    return lines


def _inversions(across: pd.DataFrame, inverted: pd.DataFrame) -> list[str]:
    lines = []
    for train, rows in across[across["outcome"] == "inverted"].groupby("train", sort=False):
        lines.append(f"The probe fitted on {train} is inverted on {_listed(rows, 'auc')}.")
    shown = set(across.loc[across["outcome"] == "inverted", ["train", "test"]].itertuples(index=False))
    pairs = inverted.groupby(["train", "test"], sort=False)["layer"]
    if others := [(pair, layers.tolist()) for pair, layers in pairs if pair not in shown]:
        (train, test), layers = max(others, key=lambda other: len(other[1]))
        rest = "is one more pair" if len(others) == 2 else f"are {len(others) - 1} more pairs"
        more = f", and so {rest} at some layers" if len(others) > 1 else ""
        lines.append(f"The probe fitted on {train} is inverted on {test} at {_ranges(layers)}{more}.")
    if lines:
        lines.append(
            "An inverted probe ranks label 0 above label 1: it reads something that goes with the label in "
            "one set and against it in the other. Fit on both kinds of set together."
        )
    return lines


def _listed(rows: pd.DataFrame, column: str) -> str:
    *first, last = (f"{name} (AUC {auc:.2f})" for name, auc in zip(rows["test"], rows[column], strict=True))
    return f"{', '.join(first)} and {last}" if first else last


def _ranges(layers: list[int]) -> str:
    runs = [[layer for _, layer in run] for _, run in groupby(enumerate(layers), lambda at: at[1] - at[0])]
    spans = ", ".join(f"{run[0]} to {run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"layers {spans}" if len(layers) > 1 else f"layer {spans}"
