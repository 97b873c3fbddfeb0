"""Redraw the published figures from the tables in figures/tables, with no model.

python figures/redraw.py                   every figure
python figures/redraw.py figure3_tau_rho   only those named
"""

import argparse
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import pandas as pd
import plotly.graph_objects as go

from workbench import plots


def probe_against_causal(frame: pd.DataFrame, heads: pd.DataFrame) -> go.Figure:
    grids = (plots.head_grid(frame, column) for column in ("accuracy", "effect"))
    return plots.probe_against_causal(*grids, luck=heads.query("method == 'NL-ITI'")["luck"].max())


def truth_heads(frame: pd.DataFrame) -> go.Figure:
    """The table's last head is the layer's MLP."""
    accuracy, writers, readers = (plots.head_grid(frame, name) for name in ("accuracy", "writers", "readers"))
    chosen = frame.loc[frame["chosen"].isin([True]), ["layer", "head"]].to_numpy()
    maps = {"Share of the projection": writers, "Margin lost (logits)": readers}
    others = [plots.unit_map(own[:, :-1], label, mlps=own[:, -1]) for label, own in maps.items()]
    probes = plots.head_map(accuracy[:, :-1], chosen=chosen)
    return plots.panels([probes, *others], columns=3, titles=["Probe", "Writers", "Readers"])


def cone_picture(frame: pd.DataFrame) -> go.Figure:
    return plots.cone(frame[frame["ray"].isna()].assign(text=""), frame.dropna(subset="ray"))


def abstention(frame: pd.DataFrame) -> go.Figure:
    """The rows with no interval are the curves."""
    cities = frame[frame["topic"] == "cities"]
    return plots.removed_against_kept(cities.dropna(subset="kept_low"), cities[cities["kept_low"].isna()])


FIGURES: dict[str, tuple[str, Callable[..., go.Figure]]] = {
    "head_maps": ("iti/heads.csv", plots.head_maps_from_frame),
    "figure1_mc1_against_kl": ("paper/curves.csv", plots.mc1_against_kl),
    "figure2_head_maps": ("paper/heads.csv", partial(plots.head_maps_from_frame, difference=True)),
    "figure2_probe_sizes": ("paper/probe_sizes.csv", plots.probe_sizes),
    "figure3_tau_rho": ("paper/tau_rho.csv", plots.tau_rho),
    "probe_against_causal": ("paper/causal.csv paper/heads.csv", probe_against_causal),
    "gain_against_kl": ("learned/SmolLM2-135M-Instruct/curve.csv", plots.gain_against_kl),
    "asr_against_size": ("cones/results.csv", plots.asr_against_size),
    "kl_against_size": ("cones/results.csv", plots.kl_against_size),
    "cosines_to_dim": ("cones/cosines.csv", plots.cosines),
    "cone_picture": ("cones/picture.csv", cone_picture),
    "dimensions": ("dimensions/360m.csv", plots.by_rank),
    "circuit_paths": ("circuits/ioi_paths.csv", plots.circuit_paths),
    "circuit_sizes": ("circuits/ioi_sizes.csv", partial(plots.share_against_size, chosen=26)),
    "abstention": ("abstention/SmolLM2-135M-Instruct.csv", abstention),
    "truth_heads": ("truth_circuit/maps.csv", truth_heads),
}


def redraw(names: Sequence[str], folder: Path) -> list[Path]:
    """Write NAME.svg and NAME.pdf into `folder`, from the tables under it."""
    files: dict[Path, go.Figure] = {}
    for name in names:
        if name not in FIGURES:
            raise ValueError(f"There is no figure {name}; choose from {', '.join(FIGURES)}.")
        tables, draw = FIGURES[name]
        paths = [folder / "tables" / table for table in tables.split()]
        if missing := [path for path in paths if not path.is_file()]:
            raise FileNotFoundError(
                f"{name} is drawn from {missing[0]}, which is missing; run its experiment first."
            )
        figure = draw(*map(pd.read_csv, paths))
        files |= {folder / f"{name}.svg": figure, folder / f"{name}.pdf": figure}
    return plots.export_all(files)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "names", nargs="*", default=list(FIGURES), help="the figures to redraw (default: all)"
    )
    parser.add_argument(
        "--folder", type=Path, default=Path(__file__).parent, help="the folder that holds tables/"
    )
    arguments = parser.parse_args()
    try:
        print(*redraw(arguments.names, arguments.folder), sep="\n")
    except (ValueError, FileNotFoundError, RuntimeError) as error:
        parser.exit(2, f"{error}\n")


if __name__ == "__main__":
    main()
