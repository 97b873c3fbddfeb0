"""The rows on which detectors are tested."""

from pathlib import Path

import numpy as np
import pandas as pd

import workbench as wb
from workbench.data.splits import group_ranks

TEST_ROWS, FURTHER_ROWS = 100, 50
TOPICS = {  # each one's folder, and the pattern that finds a statement's subject
    "cities": ("geometry_of_truth", r"city of (.*) is in"),
    "sp_en_trans": ("geometry_of_truth", r"word '(.*?)'"),
    "animal_class": ("truth_is_universal", r"The (.*) is an? "),
    "element_symb": ("truth_is_universal", r"(.*) has the symbol"),
    "inventors": ("truth_is_universal", r"(.*) lived in"),
    "facts": ("truth_is_universal", r"((?:\S+ ?){1,3})"),  # free sentences: their first three words
}
FURTHER = [
    "cities_conj",
    "sp_en_trans_conj",
    "animal_class_conj",
    "element_symb_conj",
    "cities_de",
    "neg_cities_de",
]


def topics(data: Path) -> dict[str, wb.Statements]:
    """Each topic's test rows, the same ones in both polarities."""
    sets = {}
    for topic, (folder, pattern) in TOPICS.items():
        files = {name: pd.read_csv(data / folder / f"{name}.csv") for name in (topic, f"neg_{topic}")}
        subject = files[topic].statement.str.extract(pattern, expand=False).str.lower()
        shuffled = subject.iloc[np.argsort(group_ranks(subject, seed=0), kind="stable")]
        rows = shuffled[:TEST_ROWS].index
        both = [
            table.loc[rows, ["statement", "label"]].assign(group=topic + ": " + subject, category=name)
            for name, table in files.items()
        ]
        sets[topic] = wb.read_statements(pd.concat(both, ignore_index=True))
    return sets


def further(data: Path) -> dict[str, wb.Statements]:
    """Conjunctions and German: new forms, about the same subjects."""
    tables = {name: pd.read_csv(data / "truth_is_universal" / f"{name}.csv") for name in FURTHER}
    return {
        name: wb.read_statements(table[["statement", "label"]].sample(FURTHER_ROWS, random_state=0))
        for name, table in tables.items()
    }
