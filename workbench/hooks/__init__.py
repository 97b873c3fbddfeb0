"""The interventions, as TransformerLens hook functions.

A hook knows nothing of padding or caches. It gets a `[batch, pos]` mask of the positions to change, and no
mask means every position. `start` says which mask `score` and `generate` build.
"""

# ruff: noqa: F401
from workbench.hooks.base import STARTS, Combined, Gated, Hooks, Intervention, as_intervention, direction_of
from workbench.hooks.conversion import as_rows, as_vector, span
from workbench.hooks.functions import Mask, add, overwrite, project_out
from workbench.hooks.interventions import Ablation, Addition, Cap, HeadAblation, HeadShift
from workbench.hooks.sites import SITES, residual_site, site_name, z_site
