"""Save and restore any result or intervention as one safetensors file, with JSON in its header.

A result's fields are stored under their names. So renaming a field, or adding one without a default, needs a
new `FORMAT_VERSION` and a migration here; `tests/fixtures` holds files that must keep opening.
"""

import dataclasses
import importlib
import math
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from workbench.probes import Slab
from workbench.storage import store

FORMAT_VERSION = 1

# Each kind's class is looked up here and nowhere else, so a file cannot name other code to run.
KINDS = {
    kind: module
    for module, kinds in {
        "hooks": "HeadShift Addition Ablation HeadAblation Combined",
        "data": "Questions Statements",
        "data.check": "DataCheck",
        "probes": "Activations HeadMap CausalMap OrthogonalProbes",
        "evaluate.choices": "Scores",
        "evaluate.drift": "Drift",
        "evaluate.paired": "Comparison",
        "data.judge": "Judge",
        "geometry": "Direction Cone",
        "evaluate.generations": "Generations",
        "evaluate.judging": "Judgement",
        "evaluate.retention": "Retention",
        "evaluate.switching": "Switching",
        "studies.audit": "Audit",
        "papers.cones": "ConeStudy",
        "papers.iti": "ItiStudy",
        "papers.paper": "PaperStudy",
    }.items()
    for kind in kinds.split()
}


def save(thing: Any, path: str | Path) -> None:
    """Write `thing` to `path`. If that fails, an earlier file there stays whole."""
    if type(thing).__name__ not in KINDS:
        raise ValueError(
            f"A {type(thing).__name__} cannot be saved; give a workbench result or intervention."
        )
    tensors: dict[str, Tensor] = {}
    content = _encode(thing, "", tensors)
    header = {
        "format_version": FORMAT_VERSION,
        "written_by": version("concept-workbench"),
        "content": content,
    }
    store.write(path, header, tensors)


def restore(path: str | Path) -> Any:
    """What `save` wrote. No model is needed, and no code from the file is run."""
    header, tensors = store.read(path)
    found = header.get("format_version") if isinstance(header, dict) else None
    if isinstance(found, int) and found > FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {found}, newer than the {FORMAT_VERSION} that this release reads; "
            "upgrade workbench."
        )
    try:
        if found != FORMAT_VERSION or header["content"].keys() != {"kind", "fields"}:
            raise ValueError("it has no format version or no kind")
        return _decode(header["content"], tensors)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged or not from this release ({error}); save it again.") from error


def _encode(value: Any, name: str, tensors: dict[str, Tensor]) -> Any:
    """JSON for `value`. Its tensors go into `tensors`, under their place in the result."""

    def each(items: Any) -> dict[str, Any]:
        return {key: _encode(item, f"{name}.{key}".lstrip("."), tensors) for key, item in items}

    match value:
        case Tensor():
            tensors[name] = value.detach().cpu().contiguous().clone()
            return {"tensor": name}
        case Slab():
            tensors[name] = value.to_tensor().contiguous()
            return {"slab": name}
        case pd.DataFrame():
            columns = {column: value[column].tolist() for column in value}
            return {"frame": each(columns.items()), "dtypes": value.dtypes.astype(str).to_dict()}
        case dict():
            return {"mapping": each(value.items())}
        case list() | tuple():
            return [_encode(item, f"{name}.{number}", tensors) for number, item in enumerate(value)]
        case np.generic():
            return _encode(value.item(), name, tensors)
        case float() if not math.isfinite(value):
            return {"float": str(value)}
        case None | int() | float() | str():
            return value
    if type(value).__name__ not in KINDS:
        raise ValueError(f"{name} is a {type(value).__name__}, which cannot be saved; use plain values.")
    fields = [(field.name, getattr(value, field.name)) for field in dataclasses.fields(value)]
    return {"kind": type(value).__name__, "fields": each(fields)}


def _decode(value: Any, tensors: dict[str, Tensor]) -> Any:
    def each(items: dict[str, Any]) -> dict[str, Any]:
        return {key: _decode(item, tensors) for key, item in items.items()}

    match value:
        case {"tensor": name}:
            return tensors[name]
        case {"slab": name}:
            return Slab.of(tensors[name])
        case {"frame": columns, "dtypes": dtypes}:
            return pd.DataFrame(each(columns)).astype(dtypes)
        case {"mapping": items}:
            return each(items)
        case {"float": text}:
            return float(text)
        case {"kind": kind, "fields": fields}:
            if kind not in KINDS:
                raise ValueError(f"the kind {kind!r} is unknown, and may need a newer workbench")
            return getattr(importlib.import_module(f"workbench.{KINDS[kind]}"), kind)(**each(fields))
        case list():
            return [_decode(item, tensors) for item in value]
    return value
