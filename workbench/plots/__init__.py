"""Arrays and DataFrames in, plotly figures out. Nothing here imports torch or changes plotly's defaults."""

# ruff: noqa: F401
from plotly.graph_objects import Figure

from workbench.plots.circuits import circuit_paths, share_against_size
from workbench.plots.compose import panels
from workbench.plots.cones import (
    asr_against_size,
    candidates_by_layer,
    cone,
    cosines,
    kl_against_size,
    projection,
)
from workbench.plots.detection import (
    coloured_text,
    plane,
    transfer_by_layer,
    transfer_matrix,
    validation_by_layer,
)
from workbench.plots.dimensions import by_rank
from workbench.plots.files import export, export_all
from workbench.plots.grids import cosine_matrix, tau_rho, transfer
from workbench.plots.heads import (
    head_grid,
    head_map,
    head_maps,
    head_maps_from_frame,
    layer_curve,
    patching_map,
    probe_against_causal,
)
from workbench.plots.latex import Latex, to_latex
from workbench.plots.reading import token_changes, unit_map
from workbench.plots.series import curves, histograms
from workbench.plots.steering import (
    dose_curves,
    gain_against_kl,
    gains,
    mc1_against_kl,
    probe_sizes,
    removed_against_kept,
    trait_against_answering,
)
from workbench.plots.tables import to_csv, to_markdown
from workbench.plots.theme import TEMPLATE, escape, method_style
