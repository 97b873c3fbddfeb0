"""A statement and its twin with the other label stay on one side of every split."""

import numpy as np
import pandas as pd
import pytest

from workbench.data import check, read_statements

COLOURS = ["green", "blue", "red", "dark grey", "gold", "white", "a pale shade of sky blue"]
TEMPLATES = ["The flag of {0} is {1}", "{1} is the colour of the flag of {0}.", "{0} flies a {1} flag today."]
LEAKS = "Texts that can leak between splits"


def flags(count=60, template=TEMPLATES[0], false=1, colours=COLOURS[:-1]):
    """Every colour is true of some lands and false of others, so twins by colour would chain them all."""
    random, rows = np.random.default_rng(0), []
    for number in range(count):
        land = f"Orvia{number}" if number % 3 else f"New Belmar{number}"
        for place, colour in enumerate(random.permutation(colours)[: 1 + false]):
            rows.append((template.format(land, colour), int(place == 0), land))
    return pd.DataFrame(rows, columns=["statement", "label", "subject"]).sample(frac=1, random_state=0)


def partition(values):
    return pd.factorize(np.asarray(values))[0].tolist()


def found(source):
    return check(source).findings.set_index("finding")["count"]


@pytest.mark.parametrize("template", TEMPLATES)
@pytest.mark.parametrize(("count", "false"), [(8, 1), (60, 1), (30, 3)])
@pytest.mark.parametrize("column", ["subject", "Subject", "land", None])
def test_each_subject_is_one_group(template, count, false, column):
    table = flags(count, template, false)
    given = table.rename(columns={"subject": column}) if column else table.drop(columns="subject")
    assert partition(read_statements(given).frame["group"]) == partition(table["subject"])
    assert found(given)[LEAKS] == 0


def test_long_endings_other_scripts_and_negations():
    table = flags(colours=COLOURS)
    assert partition(read_statements(table[["statement", "label"]]).frame["group"]) == partition(
        table.subject
    )
    texts = [
        "法国的首都是巴黎",
        "法国的首都是罗马",
        "Cats purr.",
        "cats never purr",
        "Dogs bark.",
        "Dogs fly.",
    ]
    groups = read_statements(pd.DataFrame({"statement": texts, "label": [1, 0] * 3})).frame["group"]
    assert partition(groups) == [0, 0, 1, 1, 2, 3]


def test_the_order_of_the_rows_changes_no_group():
    table = flags(12).drop(columns="subject")
    forwards, backwards = (read_statements(each).frame["group"].tolist() for each in (table, table[::-1]))
    assert forwards == backwards[::-1]


def test_twins_in_two_files_are_found():
    table = flags()
    parts = [table[table["label"] == label] for label in (1, 0)]
    joined = read_statements([part[["statement", "label"]] for part in parts])
    assert partition(joined.frame["group"]) == partition(pd.concat(parts)["subject"])


def test_a_subject_that_is_a_topic_and_a_shared_template_make_no_group():
    table = flags()
    topics = read_statements(table.assign(subject=["heraldry", "geography"] * 60)).frame["group"]
    assert partition(topics) == partition(table["subject"])
    few = read_statements(table.assign(subject=["flag", "The"] * 60)).frame["group"]
    assert partition(few) == partition(table["subject"])
    numbered = pd.DataFrame({"statement": [f"This is item {n}." for n in range(12)], "label": [0, 1] * 6})
    assert read_statements(numbered).frame["group"].is_unique


def test_the_users_groups_are_kept_and_check_counts_the_twins_that_they_part():
    table = flags().assign(group=range(120))
    assert read_statements(table).frame["group"].tolist() == list(map(str, range(120)))
    assert found(table)[LEAKS] == 60
    assert found(table.assign(group=table["subject"]))[LEAKS] == 0
    parted = table.drop(columns="group").assign(split=table["label"].map({1: "train", 0: "test"}))
    assert found(parted)["Texts on both sides of the file's own split"] == 60


def test_the_cities_are_told_from_the_texts_alone(shared_data):
    table = pd.read_csv(shared_data / "geometry_of_truth/cities.csv")
    assert partition(read_statements(table[["statement", "label"]]).frame["group"]) == partition(
        table["city"]
    )
