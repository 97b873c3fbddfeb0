from pathlib import Path

import pandas as pd
import pytest

import workbench as wb
from workbench.report.cones import cones_page
from workbench.report.iti import iti_page, map_note, table_note
from workbench.report.paper import paper_page

ROW = {"method": "ITI", "mc1": 0.5, "gain": 0.1, "low": 0.0, "high": 0.2, "helped": 3, "hurt": 1}
HARD = {"hard_mc1": 0.4, "hard_gain": 0.1, "hard_low": -0.1, "hard_high": 0.3}


def test_hard_questions_are_explained_only_where_the_table_shows_them():
    assert "Hard questions" in table_note(pd.DataFrame([ROW | HARD]))
    assert "Hard questions" not in table_note(pd.DataFrame([ROW]))


def test_grey_heads_are_explained_only_where_luck_is_known():
    assert "Grey heads" in map_note(pd.DataFrame({"above_luck": [True, False]}))
    assert "Grey heads" not in map_note(pd.DataFrame({"accuracy": [0.5]}))


@pytest.mark.parametrize("version", ["v1", "v2", "v3"])
@pytest.mark.parametrize(
    ("kind", "page"), [("ItiStudy", iti_page), ("PaperStudy", paper_page), ("ConeStudy", cones_page)]
)
def test_a_study_saved_in_any_format_still_makes_its_page(version, kind, page):
    study = wb.restore(Path(__file__).parents[1] / "fixtures" / version / f"{kind}.safetensors")
    assert "<table" in page(study).html()
