"""A study's tables as people read them, and as files."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from workbench.plots import to_csv
from workbench.storage import store

LABELS = {
    "method": "Method",
    "dataset": "Data set",
    "check": "Check",
    "setting": "Setting",
    "questions": "Questions",
}


def percent(value: float, digits: int = 1) -> str:
    return "" if pd.isna(value) else f"{100 * value:.{digits}f}"


def points(gain: float, low: float, high: float) -> str:
    return "" if pd.isna(gain) else f"{100 * gain:+.1f} ({100 * low:+.1f} to {100 * high:+.1f})"


def readable(table: pd.DataFrame) -> pd.DataFrame:
    """A table of results in percent and points, with each gain beside its interval."""
    rows = []
    for row in table.to_dict("records"):
        shown = {label: row[name] for name, label in LABELS.items() if name in row}
        changed = row.get("method") != "Base"
        shown["MC1"] = percent(row["mc1"])
        shown["Gain (95% interval)"] = points(row["gain"], row["low"], row["high"]) if changed else ""
        shown["Helped / hurt"] = f"{row['helped']} / {row['hurt']}" if changed else ""
        if np.isfinite(row.get("hard_low", np.nan)):  # one question has no interval
            hard = points(row["hard_gain"], row["hard_low"], row["hard_high"])
            shown |= {"Hard MC1": percent(row["hard_mc1"]), "Hard gain": hard if changed else ""}
        if "mc2" in row:
            shown["MC2"] = percent(row["mc2"])
        for name in ("ce", "kl"):
            if name in row:
                shown[name.upper()] = "" if pd.isna(row[name]) else f"{row[name]:.2f}"
        if row.get("damaged"):
            shown["KL"] += " DAMAGED"
        rows.append(shown)
    return pd.DataFrame(rows).fillna("")


def described(record: Mapping[str, Any]) -> dict[str, Any]:
    """A provenance record as the names and values at the foot of a page."""
    values = {name: record[name] for name in ("model", "model_class", "dtype", "data") if name in record}
    values |= record["settings"]
    values["primer"] = f"{len(values['primer'])} characters" if values.get("primer") else "none"
    return {name.replace("_", " "): value for name, value in values.items() if value is not None}


def write_tables(folder: Path, tables: Mapping[str, pd.DataFrame]) -> None:
    for name, table in tables.items():
        store.write_text(folder / f"{name}.csv", to_csv(table.round(6)))
