"""Read labelled statements, from one source or from several."""

from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

import numpy as np
import pandas as pd

from workbench.data.columns import STATEMENT_LAYOUTS, Wanted
from workbench.data.files import read_table
from workbench.data.names import locate
from workbench.data.sets import Questions, Statements
from workbench.data.splits import digest
from workbench.data.table import Table, identity, warn_of_case

CITY_COLUMNS = ("city", "country", "correct_country")


def read_statements(
    source: Any,
    *,
    columns: Mapping[str, str] | None = None,
    positive: object = None,
    split: str | None = None,
) -> Statements:
    """Statements that are true or false, or any texts with two labels. docs/data.md lists the layouts.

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
    found, name = locate(source, "statements", split)
    return statements_from(read_table(found, name, Wanted(STATEMENT_LAYOUTS, columns or {})), name, positive)


def statements_from(table: Table, name: str, positive: object) -> Statements:
    texts = [row.text(STATEMENT_LAYOUTS[table.layout][0]) for row in table.rows]
    if table.layout == "sentences":  # SST-2 ends every sentence with a space
        texts = [text.strip() for text in texts]
    table.warn_of_case()
    keys = [digest(identity(text)) for text in texts]
    by_city = not table.has("group") and all(map(table.has, CITY_COLUMNS))
    rows = list(zip(table.rows, keys, strict=True))
    frame = pd.DataFrame(
        {
            "id": _unique([row.tag("id") or key for row, key in rows]),
            "statement": texts,
            "label": table.labels(positive),
            "group": [row.tag("city" if by_city else "group") or key for row, key in rows],
        }
    )
    if table.has("category"):
        frame["category"] = [row.tag("category") for row in table.rows]
    return Statements(frame, name)


def _unique(ids: list[str]) -> list[str]:
    """Repeats get "#2", "#3" and so on."""
    copies: dict[str, int] = {}
    unique = []
    for key in ids:
        candidate = key
        while candidate in copies:
            copies[key] += 1
            candidate = f"{key}#{copies[key]}"
        copies[candidate] = 1
        unique.append(candidate)
    return unique


def _join(parts: list[Statements]) -> Statements:
    stems = [PurePath(part.name).stem for part in parts]
    frames = [
        part.frame if "category" in part.frame else part.frame.assign(category=stem)
        for part, stem in zip(parts, stems, strict=True)
    ]
    links: list[tuple[str, str]] = []
    for stem, frame in zip(stems, frames, strict=True):
        twin_stem = "smaller_than" if stem == "larger_than" else f"neg_{stem}"
        for other, twin in zip(stems, frames, strict=True):
            if other != twin_stem:
                continue
            if len(twin) != len(frame) or (twin["label"] == frame["label"]).any():
                raise ValueError(
                    f"{other} is named as the twin of {stem}, but its rows are not the same rows with the "
                    "opposite labels; rename it, and pair the rows with a group column."
                )
            links += zip(frame["group"], twin["group"], strict=True)
    joined = pd.concat(frames, ignore_index=True)
    name = " + ".join(part.name for part in parts)
    warn_of_case(name, "group", joined["group"])
    # A statement that two files share must not land on both sides either.
    first_group = joined.groupby(joined["statement"].map(identity))["group"].transform("first")
    links += zip(joined["group"], first_group, strict=True)
    joined["group"] = joined["group"].map(_merged(links))
    joined["id"] = _unique(joined["id"].tolist())
    return Statements(joined, name)


def _merged(links: list[tuple[str, str]]) -> dict[str, str]:
    """Each group's new name: the smallest among the groups that a chain of links ties it to."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    codes, names = pd.factorize(np.array(links, dtype=object).ravel())
    graph = coo_array((np.ones(len(links)), (codes[::2], codes[1::2])), shape=(len(names), len(names)))
    component = connected_components(graph, directed=False)[1]
    return pd.Series(names, index=names).groupby(component).transform("min").to_dict()
