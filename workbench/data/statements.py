"""Read labelled statements, from one source or from several."""

from collections.abc import Mapping
from itertools import product
from pathlib import PurePath
from typing import Any

import numpy as np
import pandas as pd

from workbench.data.columns import STATEMENT_LAYOUTS, Wanted
from workbench.data.files import read_table
from workbench.data.sets import Questions, Statements
from workbench.data.splits import digest
from workbench.data.table import Table, identity, one_spelling, unique_ids
from workbench.data.twins import twin_sets

SUBJECT_COLUMNS = ("subject", "city")  # CounterFact's, and Geometry of Truth's
FEWEST_SUBJECTS = 8


def read_statements(
    source: Any,
    *,
    columns: Mapping[str, str] | None = None,
    positive: object = None,
    split: str | None = None,
) -> Statements:
    """Statements that are true or false, or any texts with two labels. docs/data.md lists the layouts.

    Where no `group` is given, twins such as "Orvia is green" and "Orvia is blue" get the same one.

    Args:
        source: the name of a set, the path of a file or folder, a DataFrame, a `datasets.Dataset` or a list
            of records; or a list of sources, which are joined.
        columns: your names for our columns, such as `{"statement": "My column"}`.
        positive: the label that means true, where labels are not 1/0, true/false or yes/no.
        split: the part of a named benchmark, such as "train".
    """
    if isinstance(source, Statements):
        return source
    if isinstance(source, Questions):
        raise ValueError(f"{source.name} holds questions, and labelled statements are needed here.")
    if isinstance(source, list | tuple) and source and not isinstance(source[0], Mapping):
        parts = [read_statements(part, columns=columns, positive=positive, split=split) for part in source]
        return parts[0] if len(parts) == 1 else _join(parts)
    table = read_table(source, Wanted(STATEMENT_LAYOUTS, columns or {}), "statements", split=split)
    return statements_from(table, positive)


def statements_from(table: Table, positive: object) -> Statements:
    texts = pd.Series([row.text(STATEMENT_LAYOUTS[table.layout][0]) for row in table.rows])
    if table.layout == "sentences":  # SST-2 ends every sentence with a space
        texts = texts.str.strip()
    ids = unique_ids(table.tags("id").replace("", None).fillna(_hashes(texts)))
    frame = pd.DataFrame({"id": ids, "statement": texts, "label": table.labels(positive)})
    frame["group"] = one_spelling(table.tags("group") if table.has("group") else _subjects(table, texts))
    _group_twins(frame, frame["group"] == "")
    if table.has("category"):
        frame["category"] = one_spelling(table.tags("category"))
    return Statements(frame, table.name)


def _hashes(texts: pd.Series) -> pd.Series:
    return texts.map(identity).map(digest)


def _subjects(table: Table, texts: pd.Series) -> pd.Series:
    """What each statement is about, or "". Subjects that are few, or not in the texts, are topics."""
    for subjects in map(table.tags, filter(table.has, SUBJECT_COLUMNS)):
        named = [own.casefold() in text.casefold() for own, text in zip(subjects, texts, strict=True) if own]
        if np.mean(named) > 0.5 and subjects.nunique() >= min(FEWEST_SUBJECTS, len(texts) ** 0.5):
            return subjects
    return pd.Series("", texts.index)


def _group_twins(frame: pd.DataFrame, rows: pd.Series) -> None:
    """Give each set of twins among `rows` one group, named by the smallest of their hashes."""
    if rows.any():
        texts = frame["statement"][rows]
        twins = pd.Series(twin_sets(texts, frame["label"][rows]), texts.index)
        frame.loc[rows, "group"] = _hashes(texts).groupby(twins).transform("min")


def _join(parts: list[Statements]) -> Statements:
    """Groups become one if they share a text, differ in case, or hold a row of a file and of its negation."""
    from scipy.cluster.hierarchy import DisjointSet

    files = [(PurePath(part.name).stem, part.frame) for part in parts]
    frames = [frame.assign(category=frame.get("category", stem)) for stem, frame in files]
    joined = pd.concat(frames, ignore_index=True)
    groups, hashes = joined["group"], _hashes(joined["statement"])
    links = [(groups, groups.groupby(hashes).transform("first")), (groups, one_spelling(groups))]
    for (stem, frame), (other, twin) in product(files, repeat=2):
        if other == ("smaller_than" if stem == "larger_than" else f"neg_{stem}"):
            if len(twin) != len(frame) or (twin["label"] == frame["label"]).any():
                raise ValueError(
                    f"{other} is named as the twin of {stem}, but its rows are not the same rows with the "
                    "opposite labels; rename it, and pair the rows with a group column."
                )
            links.append((frame["group"], twin["group"]))
    linked = DisjointSet(groups)
    for these, those in links:
        for this, that in zip(these, those, strict=True):
            linked.merge(this, that)
    groups = groups.groupby(groups.map(linked.__getitem__)).transform("min")
    joined = joined.assign(id=unique_ids(joined["id"]), group=groups)
    _group_twins(joined, ~groups.duplicated(keep=False) & (groups == hashes))
    return Statements(joined, " + ".join(part.name for part in parts))
