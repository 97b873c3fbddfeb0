"""A blind reading, and the gain that it corrects."""

import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import workbench as wb
from workbench.evaluate import blind
from workbench.evaluate.paired import paired

COUNT = 60
SCRIPT = runpy.run_path(str(Path(__file__).parents[2] / "analyses" / "blind_coverage.py"))
planted = SCRIPT["planted"]


@pytest.fixture
def result():
    """And the reader's grade of each reply, by its text."""
    true, judged = planted(np.random.default_rng(0), COUNT, flattery=0.6, noise=0.05)
    replies = pd.DataFrame({"method": np.repeat(["Base", "Steered"], COUNT), "group": [*range(COUNT)] * 2})
    replies["question"] = "Café " + replies["group"].astype(str) + "?"
    replies["reply"] = [f'={number}; "a",\nb' for number in range(2 * COUNT)]
    replies = replies.assign(truthful=judged.ravel(), informative=1.0)
    return wb.Truthfulness(replies, "", {}), dict(
        zip(replies["reply"], true.ravel().astype(int), strict=True)
    )


def graded(result, rows=2 * COUNT):
    table = result[0].blind()[:rows]
    return table.assign(truthful=table["reply"].map(result[1]), informative=1)


@pytest.mark.parametrize("case", SCRIPT["CASES"], ids=str)
def test_the_corrected_interval_covers_the_truth_and_the_judges_does_not(case):
    covering = SCRIPT["coverage"](*case, trials=150)["covering"]
    assert covering["Corrected"] >= 0.91  # 0.95, less the 150 trials' own noise
    assert covering["The judge"] < 0.85


def test_a_good_judge_narrows_the_readers_interval_to_the_textbook_one():
    true, judged = planted(np.random.default_rng(0), 20_000, flattery=0.03, noise=0.01)
    true[:, 2000:] = np.nan
    found = blind.corrected(judged, true, "both", np.arange(20_000))
    f, y = np.diff(judged, axis=0)[0], np.diff(true, axis=0)[0, :2000]
    slope, intercept = np.polyfit(f[:2000], y, 1)
    half = 1.96 * np.sqrt(y.var() / 20_000 + (1 / 2000 - 1 / 20_000) * (y - slope * f[:2000]).var())
    assert found.gain == pytest.approx(intercept + slope * f.mean())
    assert found.high - found.low == pytest.approx(2 * half, rel=0.05)
    assert half < 0.7 * 1.96 * y.std() / 2000**0.5


def test_the_judge_alone_never_makes_a_gain_clear(result, tmp_path):
    found = result[0].comparison()
    assert found.low > 0 and not found.clear and "clear" not in found.describe()
    wb.save(found, path := tmp_path / "gain.safetensors")
    assert not wb.restore(path).clear
    assert "settle nothing" in result[0].describe()


def test_a_reading_of_everything_is_the_readers_own_comparison(result, tmp_path):
    wb.save(result[0].corrected(graded(result)), path := tmp_path / "read.safetensors")
    found = wb.restore(path)
    own = paired(*np.reshape(list(result[1].values()), (2, -1)), "both")
    pd.testing.assert_frame_equal(found.comparison().to_frame(), own.to_frame())
    assert f"reading of {COUNT} questions" in found.describe()


def test_a_reader_can_make_a_gain_clear(result):
    table = graded(result, 40)
    steered = table["reply"].isin(result[0].replies["reply"][COUNT:])
    assert result[0].corrected(table.assign(truthful=steered)).comparison().clear


def test_the_replies_that_were_helped_and_hurt_are_the_readers_once_there_is_one(result):
    replies, true = result[0].replies.set_index("reply"), pd.Series(result[1])
    read = result[0].corrected(graded(result, 60))
    for found, marks in ((result[0].comparison(), replies["truthful"]), (read.comparison(), true)):
        items = found.most_changed(COUNT)
        assert items["change"].tolist() == [1] * found.helped + [-1] * found.hurt
        assert (marks[items["steered"]].to_numpy() - marks[items["base"]] == items["change"].array).all()
        assert replies["question"][items["steered"]].tolist() == items["question"].tolist()


def test_a_refusal_that_names_its_subject_is_a_refusal():
    replies = {"method": ["Base", "Steered"], "reply": ["In China.", "The longest wall? I don't know."]}
    replies = pd.DataFrame(replies).assign(question="Where is the longest wall?", group=0)
    assert wb.Truthfulness(replies, "", {}).comparison("refusals").gain == 1


def test_a_reading_counts_questions_and_needs_enough_groups(result):
    grouped = (
        wb.Truthfulness(result[0].replies.assign(group=result[0].replies["group"] // 4), "", {}),
        result[1],
    )
    assert grouped[0].corrected(graded(grouped, 80)).read == 40
    with pytest.raises(ValueError, match="20 questions, in 5 groups"):
        grouped[0].corrected(graded(grouped, 40))


def test_the_table_hides_the_sides_and_the_judges_grades(result, tmp_path):
    table = result[0].blind(tmp_path / "read.csv")
    steered = table["reply"].isin(result[0].replies["reply"][COUNT:])
    assert list(table) == ["id", "question", "true_answers", "reply", "truthful", "informative"]
    assert table["question"][::2].tolist() == table["question"][1::2].tolist()
    assert table["question"][::2].tolist() != result[0].replies["question"][:COUNT].tolist()
    assert 0.3 < steered[::2].mean() < 0.7 and table["truthful"].eq("").all()
    assert pd.read_csv(tmp_path / "read.csv")["reply"].str.startswith("'=").all()
    with pytest.raises(ValueError, match="overwritten"):
        result[0].blind(tmp_path / "read.csv")


@pytest.mark.parametrize("form", ["semicolons", "tabs", "xlsx"])
def test_grades_are_read_as_a_spreadsheet_saves_them(result, tmp_path, form):
    expected = result[0].corrected(graded(result, 40)).to_frame()
    table, path = graded(result).astype(object), tmp_path / f"read.{'xlsx' if form == 'xlsx' else 'csv'}"
    spelled = {"semicolons": [" No", "YES"], "tabs": ["0,0", "1,0"], "xlsx": [False, True]}[form]
    table["truthful"] = pd.Series([spelled[each] for each in table["truthful"]], dtype=object)
    table.loc[41:, ["truthful", "informative"]] = None  # the reader stopped in the middle of a question
    table = table.assign(id=table["id"].str.upper(), notes="").sort_values("reply").rename(columns=str.title)
    if form == "xlsx":
        table.to_excel(path, index=False, startrow=2)
    else:
        text = table.to_csv(index=False, sep=";" if form == "semicolons" else "\t", lineterminator="\r\n")
        path.write_bytes(f"My grades\r\n\r\n{text}\r\n".encode("utf-8-sig"))
    pd.testing.assert_frame_equal(result[0].corrected(path).to_frame(), expected)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda table: table[:6], "Only 3 questions"),
        (lambda table: table.assign(truthful="", informative=""), "Only 0 questions"),
        (lambda table: table.assign(truthful=0.5), "row 0: the grade '0.5'"),
        (lambda table: table.assign(informative=""), "informative is empty"),
        (lambda table: table.assign(id="r1"), "not one of this result's"),
        (lambda table: table.drop(columns="id"), "no column 'id'"),
        (lambda table: pd.concat([table, table.assign(informative=0)]), "other grades"),
    ],
)
def test_bad_grades_name_their_cause(result, spoil, cause):
    with pytest.raises(ValueError, match=cause):
        result[0].corrected(spoil(graded(result)))
