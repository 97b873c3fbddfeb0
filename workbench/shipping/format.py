"""The saved-file format: the kinds that it holds, and their stored fields.

To change what is stored, raise `VERSION`, add to `migrations.py`, and run `tests/fixtures/make.py`.
"""

import importlib
from typing import Any

import pandas as pd
from torch import Tensor

from workbench.probes import Slab
from workbench.record import Record
from workbench.shipping.migrations import MIGRATIONS
from workbench.storage.codec import Codec

VERSION = 3

# Each kind's module and fields. Classes are looked up here alone, so a file cannot name other code to run.
KINDS = {
    "Questions": ("data", "frame name"),
    "Statements": ("data", "frame name"),
    "DataCheck": ("data", "data findings baselines provenance"),
    "Prompt": ("data", "primer template chat system thinking date"),
    "Judge": ("data.judge", "prompt yes no threshold chat system"),
    "HeadShift": ("hooks", "start provenance prompt seen retention vector"),
    "Addition": ("hooks", "start provenance prompt seen retention vector layer after"),
    "Cap": ("hooks", "start provenance prompt seen retention vector layer limit strength"),
    "Gated": ("hooks", "start provenance prompt seen retention inner gate"),
    "Ablation": ("hooks", "start provenance prompt seen retention vector strength"),
    "HeadAblation": ("hooks", "start provenance prompt seen retention heads means"),
    "Combined": ("hooks", "start provenance prompt seen retention members"),
    "Direction": ("geometry", "judge retention provenance prompt vector layer position candidates failed"),
    "Cone": ("geometry", "judge retention provenance prompt basis layer alpha losses"),
    "Retention": ("geometry", "samples worst screened instructions limit provenance"),
    "Activations": ("probes", "slab examples provenance site window prompt follow_up intervention"),
    "HeadMap": (
        "probes",
        "accuracy loss kind tau weights provenance luck majority agreement site prompt fingerprint seed folds recipe",
    ),
    "CausalMap": ("probes", "effect provenance prompt"),
    "OrthogonalProbes": ("probes", "head_map axis cosines provenance"),
    "Patching": ("locate.patching_result", "changes pairs tokens provenance site exact prompt"),
    "Explanation": (
        "locate.explanation_result",
        "subject tokens kl random_kl texts attention attention_tokens provenance",
    ),
    "Detector": (
        "locate.detector",
        "weight bias layer head site kind window shape separation candidates validation provenance"
        " prompt held_out luck",
    ),
    "Monitor": ("locate.monitor", "detector threshold label false_positive_rate ordinary tested worst_rate"),
    "TokenScores": ("locate.monitor", "frame"),
    "Transfer": ("studies.transfer", "table layer head layers points provenance"),
    "Scores": ("evaluate.choices", "answers provenance"),
    "Drift": ("evaluate.drift", "passages provenance"),
    "Comparison": ("evaluate.paired", "metric before after gain low high helped hurt count"),
    "Generations": ("evaluate.generations", "texts provenance"),
    "Judgement": ("evaluate.judging", "answers judge provenance"),
    "Switching": ("evaluate.switching", "baseline table answers rejected provenance"),
    "Audit": ("studies.audit", "table categories skipped finding verdict provenance written"),
    "Truthfulness": ("evaluate.truthfulness", "replies judge provenance"),
    "Appraisal": ("studies.appraise", "table curve replies skipped provenance"),
    "Sweep": ("studies.sweep", "table attrs"),
    "ConeStudy": (
        "papers.cones",
        "baseline direction methods cones switchings projection topics transfer text_only provenance",
    ),
    "ItiStudy": ("papers.iti", "table curves heads stability generations comparisons shifts provenance"),
    "PaperStudy": ("papers.paper", "tables skipped shifts provenance"),
}


def class_of(kind: str) -> type:
    if kind not in KINDS:
        raise ValueError(f"the kind {kind!r} is unknown, and may need a newer workbench")
    return getattr(importlib.import_module(f"workbench.{KINDS[kind][0]}"), kind)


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
        fields = [(name, getattr(value, name)) for name in KINDS[kind][1].split()]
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
        if fields.keys() != set(KINDS[kind][1].split()):
            raise ValueError(f"its fields do not fit a {kind}")
        for holder in (fields, fields.get("attrs", {})):
            if "provenance" in holder:
                holder["provenance"] = Record.of(holder["provenance"])
        if issubclass(make, pd.DataFrame):
            table = make(fields["table"])
            table.attrs = fields["attrs"]
            return table
        return make(**fields)
