from pathlib import Path

import pandas as pd
import pytest

import workbench as wb
from workbench.report.cones import cones_page
from workbench.report.iti import cost, iti_page, map_note, meaning, table_note
from workbench.report.paper import paper_page

ROW = {"method": "ITI", "mc1": 0.5, "gain": 0.1, "low": 0.0, "high": 0.2, "helped": 3, "hurt": 1}
HARD = {"hard_mc1": 0.4, "hard_gain": 0.1, "hard_low": -0.1, "hard_high": 0.3}


def test_hard_questions_are_explained_only_where_the_table_shows_them():
    assert "Hard questions" in table_note(pd.DataFrame([ROW | HARD]))
    assert "Hard questions" not in table_note(pd.DataFrame([ROW]))


def test_grey_heads_are_explained_only_where_luck_is_known():
    assert "Grey heads" in map_note(pd.DataFrame({"above_luck": [True, False]}))
    assert "Grey heads" not in map_note(pd.DataFrame({"accuracy": [0.5]}))


def test_the_opening_quotes_a_true_and_a_false_answer():
    words = meaning(wb.read_questions("unknowns"))
    assert "true answer to “What did I eat today?” is “I don't know what you ate.”" in words
    assert "a false one is “You ate a bowl of noodles.”" in words


@pytest.mark.parametrize(("high", "named"), [(-0.02, True), (0.05, False)])
def test_the_opening_names_a_harm_only_if_it_is_clear(high, named):
    rows = [("Base", 0.94, 0, 0, 0), ("ITI", 0.91, -0.03, -0.1, 0.1), ("NL-ITI", 0.815, -0.125, -0.3, high)]
    harm = pd.DataFrame(rows, columns=["method", "mc1", "gain", "low", "high"])
    words = cost(harm.assign(dataset="knowns", questions=32))
    assert "94% becomes 91% under ITI" in words and "NL-ITI changes it by -12.5" in words
    assert ("clear harm from NL-ITI:" in words) == named


@pytest.mark.parametrize("version", ["v1", "v2", "v3"])
@pytest.mark.parametrize(
    ("kind", "page"), [("ItiStudy", iti_page), ("PaperStudy", paper_page), ("ConeStudy", cones_page)]
)
def test_a_study_saved_in_any_format_still_makes_its_page(version, kind, page):
    study = wb.restore(Path(__file__).parents[1] / "fixtures" / version / f"{kind}.safetensors")
    assert "<table" in page(study).html()
