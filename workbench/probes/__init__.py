"""Activations, head maps, and every head's probe at once. Nothing here runs a model."""

# ruff: noqa: F401
import importlib
from typing import Any

from workbench.probes.activations import Activations, Tokens
from workbench.probes.fitting import probe
from workbench.probes.maps import CausalMap, HeadMap, OrthogonalProbes, check_k
from workbench.probes.slab import Slab


def __getattr__(name: str) -> Any:
    # A public name of this room that is written beside its method's equations.
    if name != "orthogonal_probes":
        raise AttributeError(f"module 'workbench.probes' has no attribute {name!r}")
    return importlib.import_module("workbench.methods.truth_forest").orthogonal_probes
