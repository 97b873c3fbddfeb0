"""Several labelled sets as one table, in which twins share a group, and the ways to hold rows out of it."""

import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import combinations
from pathlib import PurePath
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from workbench.data import Questions, Statements
from workbench.data.splits import digest, group_ranks
from workbench.data.table import identity
from workbench.data.wording import NEGATION, has_negation, labelled_texts

Labelled = Questions | Statements
Named = dict[str, Labelled]
Sets = Labelled | Mapping[str, Labelled] | Sequence[Labelled]
Parts = list[tuple[NDArray[np.bool_], NDArray[np.bool_]]]  # the examples to fit on, and those to test it on

FOLDS = 5
FEWEST = 4  # examples of each label in a set


def named_sets(data: Sets, *, to_fit: bool = True) -> Named:
    """The sets by name. If they are `to_fit` on, one that is too small or has only one label is refused."""
    given: Any = list(data.values()) if isinstance(data, Mapping) else data
    given = given if isinstance(given, list | tuple) else [given]
    if not given or not all(isinstance(each, Labelled) for each in given):
        raise ValueError("Give one or more labelled sets, each from wb.read_statements or wb.read_questions.")
    names = list(map(str, data)) if isinstance(data, Mapping) else [each.name for each in given]
    if len(set(names)) < len(names):
        raise ValueError("Two sets have the same name; name them in a dictionary, as {'cities': cities}.")
    for name, each in zip(names, given, strict=True) if to_fit else ():
        true, false = (int((each.frame["label"] == label).sum()) for label in (1, 0))
        if min(true, false) < FEWEST:
            raise ValueError(
                f"{name!r} has {true} examples with label 1 and {false} with label 0, which is too few; "
                f"a probe needs both classes in every set: at least {FEWEST} of each, and better 50."
            )
    return dict(zip(names, given, strict=True))


def by_category(data: Labelled) -> Named:
    """A set for each category, or the set itself if it has none."""
    if "category" not in data.frame:
        return {data.name: data}
    categories = data.frame.groupby("category", sort=False, dropna=False)
    return {str(name) or data.name: _rows(data, rows) for name, rows in categories}


def examples_of(sets: Named) -> pd.DataFrame:
    """One row for each statement or answer: `set`, `topic`, `group`, `text`, `label` and `negated`.

    Rows share a group if they did in their sets, or if their texts are the same but for a negation. Sets
    share a topic if one is named `neg_` and the other's name, or if most of one's groups are in the other.
    """
    frames = [each.frame.assign(set=name, text=labelled_texts(each)) for name, each in sets.items()]
    table = pd.concat([pd.DataFrame({"question": "", **frame}) for frame in frames], ignore_index=True)
    whole = (table["question"] + "\n" + table["text"]).map(identity)
    if not (shared := table["set"].groupby(whole).nunique().loc[lambda count: count > 1].index).empty:
        warnings.warn(
            f"The sets share {len(shared)} texts, such as {shared[0][-80:]!r}. No probe is tested on a text "
            "that it was fitted on, but the sets are not independent; remove the copies from one of them.",
            stacklevel=3,
        )
    codes, names = pd.factorize(table["group"].astype(str), sort=True)
    groups, twins = pd.Series(codes), whole.map(_affirmed)
    while not (lowest := groups.groupby(twins).transform("min")).equals(groups):
        groups = lowest.groupby(groups).transform("min")  # follows each chain of twins to its end
    table["group"] = names[groups]

    held = {name: set(own) for name, own in table.groupby("set")["group"]}
    topic = dict(zip(sets, sets, strict=True))
    for first, second in combinations(sets, 2):
        overlap = len(held[first] & held[second]) / min(len(held[first]), len(held[second]))
        namings = [(first, second), [PurePath(sets[name].name).stem for name in (first, second)]]
        if overlap > 0.5 or any(a == f"neg_{b}" or b == f"neg_{a}" for a, b in namings):
            topic = {name: topic[first] if own == topic[second] else own for name, own in topic.items()}
    table = table.assign(topic=table["set"].map(topic), negated=has_negation(table["text"]))
    return table[["set", "topic", "group", "text", "label", "negated"]]


def folds_of(examples: pd.DataFrame, seed: int) -> NDArray[np.int64]:
    """Each row's fold. A group is in one fold in every set, and each set's groups are spread evenly."""
    shuffled = examples.iloc[np.argsort(group_ranks(examples["group"], seed), kind="stable")]
    fold: dict[str, int] = {}
    for groups in sorted(shuffled.groupby("set")["group"].unique(), key=len):
        sizes = [[fold.get(group) for group in groups].count(number) for number in range(FOLDS)]
        for group in (group for group in groups if group not in fold):
            fold[group] = sizes.index(min(sizes))
            sizes[fold[group]] += 1
    return examples["group"].map(fold).to_numpy()


def held_out(examples: pd.DataFrame, seed: int) -> Parts:
    """Each topic in turn against the others, or with one topic, each fold of groups against the others."""
    part = examples["topic"].to_numpy() if examples["topic"].nunique() > 1 else folds_of(examples, seed)
    tested = [part == each for each in pd.unique(part)]
    return [(~examples["group"].isin(examples["group"][test]).to_numpy(), test) for test in tested]


def train_and_test(sets: Named, seed: int) -> tuple[Named, Named]:
    """Every set less one fold of its groups, and that fold. Twins stay together, across sets too."""
    examples = examples_of(sets)
    fold, train, test = folds_of(examples, seed), {}, {}
    for name, data in sets.items():
        tested = fold[examples["set"] == name] == 0
        train[name], test[name] = _rows(data, data.frame[~tested]), _rows(data, data.frame[tested])
    return train, {name: data for name, data in test.items() if len(data)}


def each_set_against_all(examples: pd.DataFrame, seed: int, kind: str) -> dict[str, Parts]:
    """For each set and fold, the set's rows outside the fold against every set's rows in it."""
    fold, parts = folds_of(examples, seed), {}
    for name in examples["set"].unique():
        own = (examples["set"] == name).to_numpy()
        parts[name] = [(own & (fold != number), fold == number) for number in np.unique(fold)]
        check_parts(examples, parts[name], kind, repr(name))
    return parts


def check_parts(examples: pd.DataFrame, parts: Parts, kind: str, name: str) -> None:
    """Refuse parts on which a detector cannot be fitted."""
    for train, _ in parts:
        if examples["label"][train].nunique() < 2:
            raise ValueError(
                f"With some groups held out for testing, {name} has too few left to fit on both classes; "
                "add more examples, or use finer groups."
            )
        if kind == "ttpd" and examples["negated"][train].nunique() < 2:
            raise ValueError(
                f"TTPD needs statements with and without an English negation in every training part of "
                f"{name}; add the negations to it, or use kind='logistic'."
            )


def record_of(sets: Named) -> dict[str, str]:
    """The sets' names and one fingerprint, for a result's provenance."""
    fingerprints = [each.fingerprint for each in sets.values()]
    fingerprint = fingerprints[0] if len(sets) == 1 else digest(*fingerprints)
    return {"data": " + ".join(sets), "data_fingerprint": fingerprint}


def _affirmed(text: str) -> str:
    """Roughly the same for a statement and its negation. A false match only puts two rows in one fold."""
    text = re.sub(r"\bcan(?:not|['’]t)", "can", text.casefold())
    words = NEGATION.sub("", text).replace(" has ", " have ").split()
    return " ".join(re.sub(r"(?<=\w\w)(ed|es|e|s)$", "", w) for w in words if w not in ("do", "does", "did"))


def _rows(data: Labelled, rows: pd.DataFrame) -> Labelled:
    return replace(data, frame=rows.reset_index(drop=True))
