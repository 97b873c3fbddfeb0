"""The saved-file format: the kinds that it holds, each stored as its dataclass's fields.

To change those fields, raise `VERSION`, add to `migrations.py`, and run `tests/fixtures/make.py`.
"""

import dataclasses
import importlib
from typing import Any

import pandas as pd
from torch import Tensor

from workbench.probes import Slab
from workbench.record import Record
from workbench.shipping.migrations import MIGRATIONS
from workbench.storage.codec import Codec

VERSION = 3

# The kinds, by module. Classes are looked up here alone, so a file cannot name other code to run.
MODULES = {
    "data": "Questions Statements Prompt",
    "data.check": "DataCheck",
    "data.judge": "Judge",
    "hooks": "HeadShift Addition Cap Gated Ablation HeadAblation Combined",
    "geometry": "Direction Cone Retention",
    "probes": "Activations HeadMap CausalMap OrthogonalProbes",
    "locate.patching_result": "Patching",
    "locate.explanation_result": "Explanation",
    "locate.detector": "Detector",
    "locate.monitor": "Monitor TokenScores",
    "evaluate.choices": "Scores",
    "evaluate.drift": "Drift",
    "evaluate.paired": "Comparison",
    "evaluate.generations": "Generations",
    "evaluate.judging": "Judgement",
    "evaluate.switching": "Switching",
    "evaluate.truthfulness": "Truthfulness",
    "studies.transfer": "Transfer",
    "studies.audit": "Audit",
    "studies.appraise": "Appraisal",
    "studies.sweep": "Sweep",
    "papers.cones": "ConeStudy",
    "papers.iti": "ItiStudy",
    "papers.paper": "PaperStudy",
}
KINDS = {kind: module for module, kinds in MODULES.items() for kind in kinds.split()}


def _stored(kind: type) -> list[str]:
    return [field.name for field in dataclasses.fields(kind) if field.init]


def class_of(kind: str) -> type:
    if kind not in KINDS:
        raise ValueError(f"the kind {kind!r} is unknown, and may need a newer workbench")
    return getattr(importlib.import_module(f"workbench.{KINDS[kind]}"), kind)


def kind_of(value: Any) -> str | None:
    """None for what is not one of ours. A user's subclass is not, since its code could not come back."""
    kind = type(value).__name__
    return kind if kind in KINDS and type(value) is class_of(kind) else None


class Writer(Codec):
    def encode(self, value: Any, place: str = "") -> Any:
        if isinstance(value, pd.DataFrame) and kind_of(value):
            fields = {"table": pd.DataFrame(value), "attrs": value.attrs}
            return {"kind": kind_of(value), "fields": self.encode_each(fields.items(), place)}
        return super().encode(value, place)

    def encode_object(self, value: Any, place: str) -> dict[str, Any]:
        if isinstance(value, Slab):
            return {"slab": self.keep(value.to_tensor().contiguous(), place)}
        if (kind := kind_of(value)) is None:
            raise ValueError(
                f"{place} is a {type(value).__name__}, which cannot be saved; use plain values, and the "
                "built-in interventions."
            )
        fields = [(name, getattr(value, name)) for name in _stored(type(value))]
        return {"kind": kind, "fields": self.encode_each(fields, place)}


class Reader(Codec):
    def __init__(self, tensors: dict[str, Tensor], version: int) -> None:
        super().__init__(tensors)
        self.version = version

    def decode_object(self, value: dict[str, Any]) -> Any:
        if "slab" in value:
            return Slab.of(self.tensors[value["slab"]])
        kind, fields = value["kind"], self.decode_each(value["fields"])
        make = class_of(kind)
        for version in range(self.version, VERSION):
            fields = MIGRATIONS[version].get(kind, dict)(fields)
        for holder in (fields, fields.get("attrs", {})):
            if "provenance" in holder:
                holder["provenance"] = Record.of(holder["provenance"])
        if issubclass(make, pd.DataFrame):
            table = make(fields["table"])
            table.attrs = fields["attrs"]
            return table
        if fields.keys() != set(_stored(make)):
            raise ValueError(f"its fields do not fit a {kind}")
        return make(**fields)
