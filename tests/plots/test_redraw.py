import runpy
import shutil
from pathlib import Path

import pytest
from plots import examples

from workbench import plots

FIGURES = Path(__file__).parents[2] / "figures"
SCRIPT = runpy.run_path(str(FIGURES / "redraw.py"))
TABLES = {
    "iti/heads.csv": examples.heads,
    "paper/heads.csv": lambda: examples.heads().assign(luck=0.6),
    "paper/curves.csv": examples.curves,
    "paper/probe_sizes.csv": examples.probe_sizes,
    "paper/tau_rho.csv": examples.tau_rho,
    "paper/causal.csv": examples.causal,
    "learned/SmolLM2-135M-Instruct/curve.csv": lambda: examples.curves().rename(columns={"mc1": "gain"}),
    "cones/results.csv": examples.cones,
    "cones/cosines.csv": examples.cosines,
}


@pytest.fixture
def folder(tmp_path):
    shutil.copytree(FIGURES / "tables", tmp_path / "tables")
    plots.export_all({tmp_path / "tables" / name: table() for name, table in TABLES.items()})
    return tmp_path


def test_every_figure_is_drawn_from_its_table(folder, monkeypatch):
    drawn = {}
    monkeypatch.setattr(plots, "export_all", drawn.update)
    SCRIPT["redraw"](list(SCRIPT["FIGURES"]), folder)
    assert {path.name for path in drawn} == {
        f"{n}.{end}" for n in SCRIPT["FIGURES"] for end in ("svg", "pdf")
    }
    change = drawn[folder / "figure2_head_maps.pdf"].data[2].z
    assert change == pytest.approx(100 * (examples.accuracy(seed=1) - examples.accuracy(seed=0)))
    assert "Luck 60%" in str(drawn[folder / "probe_against_causal.svg"].data[0].colorbar.ticktext)
    effect = drawn[folder / "probe_against_causal.svg"].data[1].z
    assert effect.ravel() == pytest.approx(examples.causal()["effect"].to_numpy())


def test_only_the_named_figures_are_written(folder, chrome, monkeypatch):
    monkeypatch.setattr("sys.argv", ["redraw.py", "figure3_tau_rho", "--folder", str(folder)])
    SCRIPT["main"]()
    assert {path.name for path in folder.glob("*.*")} == {"figure3_tau_rho.svg", "figure3_tau_rho.pdf"}
    assert "29.0*" in (folder / "figure3_tau_rho.svg").read_text(encoding="utf-8")


@pytest.mark.parametrize(("names", "cause"), [([], "cosines.csv, which is missing"), (["x"], "no figure x")])
def test_a_missing_table_or_an_unknown_name_stops_before_any_writing(
    folder, monkeypatch, capsys, names, cause
):
    (folder / "tables" / "cones" / "cosines.csv").unlink()
    monkeypatch.setattr("sys.argv", ["redraw.py", *names, "--folder", str(folder)])
    with pytest.raises(SystemExit, match="2"):
        SCRIPT["main"]()
    assert cause in capsys.readouterr().err
    assert not list(folder.glob("*.*"))
