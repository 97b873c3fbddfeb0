"""Modules of the first release that have moved, and still import under their old names."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

MOVED = {
    "workbench.store": "workbench.storage.store",
    "workbench.cache": "workbench.storage.cache",
    "workbench.folders": "workbench.storage.folders",
    "workbench.saving": "workbench.shipping.saving",
    "workbench.model.baking": "workbench.shipping.baking",
    "workbench.model.biases": "workbench.shipping.biases",
    "workbench.model.card": "workbench.shipping.card",
    "workbench.evaluate.harness": "workbench.shipping.harness",
    "workbench.evaluate.harness_model": "workbench.shipping.harness_model",
    "workbench.model.toy": "workbench.planted.toy",
    "workbench.model.toy_weights": "workbench.planted.toy_weights",
    "workbench.model.toy_world": "workbench.planted.toy_world",
    "workbench.model.passes": "workbench.passes.run",
    "workbench.model.cached_pass": "workbench.passes.cached_pass",
    "workbench.model.tree_pass": "workbench.passes.tree_pass",
    "workbench.model.tree": "workbench.passes.tree",
    "workbench.model.llama": "workbench.passes.stack",
    "workbench.model.capture": "workbench.passes.capture",
    "workbench.model.generation": "workbench.passes.generation",
    "workbench.methods.causal": "workbench.locate.causal",
    "workbench.studies.iti": "workbench.papers.iti",
    "workbench.studies.paper": "workbench.papers.paper",
    "workbench.studies.claims": "workbench.papers.claims",
    "workbench.studies.heads": "workbench.papers.heads",
    "workbench.studies.cones": "workbench.papers.cones",
    "workbench.studies.cones_bench": "workbench.papers.cones_bench",
    "workbench.studies.cones_transfer": "workbench.papers.cones_transfer",
}


class _Forwarding:
    """A finder and loader that answers an old name with the module itself."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in MOVED else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(MOVED[module.__name__])


def install() -> None:
    sys.meta_path.append(_Forwarding())
