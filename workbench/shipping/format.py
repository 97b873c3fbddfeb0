"""The saved-file format: the kinds that it holds, their stored fields, and the way up from older versions.

A stored name belongs to the format and not to the class. To rename a field, write `stored:attribute` here.
To change what is stored, raise `VERSION`, add its migrations, and run `tests/fixtures/make.py`.
"""

import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

import pandas as pd
from torch import Tensor

from workbench.probes import Slab
from workbench.storage.codec import Codec

VERSION = 2

Fields = dict[str, Any]


class Kind(NamedTuple):
    module: str
    fields: str

    @property
    def attributes(self) -> dict[str, str]:
        """By stored name."""
        return {field.partition(":")[0]: field.rpartition(":")[2] for field in self.fields.split()}


# Each kind's class is looked up here and nowhere else, so a file cannot name other code to run.
KINDS = {
    "Questions": Kind("data", "frame name"),
    "Statements": Kind("data", "frame name"),
    "DataCheck": Kind("data", "data findings baselines provenance"),
    "Prompt": Kind("data", "primer template chat system thinking date"),
    "Judge": Kind("data.judge", "prompt yes no threshold chat system"),
    "HeadShift": Kind("hooks", "start provenance vector"),
    "Addition": Kind("hooks", "start provenance vector layer after"),
    "Cap": Kind("hooks", "start provenance vector layer limit strength"),
    "Gated": Kind("hooks", "start provenance inner gate"),
    "Ablation": Kind("hooks", "start provenance vector strength"),
    "HeadAblation": Kind("hooks", "start provenance heads means"),
    "Combined": Kind("hooks", "start provenance members"),
    "Direction": Kind("geometry", "judge retention provenance vector layer position candidates failed"),
    "Cone": Kind("geometry", "judge retention provenance basis layer alpha losses"),
    "Retention": Kind("geometry", "samples worst screened instructions limit provenance"),
    "Activations": Kind("probes", "slab examples provenance"),
    "HeadMap": Kind("probes", "accuracy loss kind tau weights provenance luck majority agreement"),
    "CausalMap": Kind("probes", "effect provenance"),
    "OrthogonalProbes": Kind("probes", "head_map axis cosines provenance"),
    "Patching": Kind("locate.patching", "changes pairs tokens provenance"),
    "Explanation": Kind(
        "locate.explanation", "subject tokens kl random_kl texts attention attention_tokens provenance"
    ),
    "Detector": Kind(
        "locate.detector",
        "weight bias layer head site kind window shape separation candidates validation provenance",
    ),
    "Monitor": Kind("locate.monitor", "detector threshold label false_positive_rate ordinary tested"),
    "TokenScores": Kind("locate.monitor", "frame"),
    "Transfer": Kind("studies.transfer", "table layer head layers points provenance"),
    "Scores": Kind("evaluate.choices", "answers provenance"),
    "Drift": Kind("evaluate.drift", "passages provenance"),
    "Comparison": Kind("evaluate.paired", "metric before after gain low high helped hurt count"),
    "Generations": Kind("evaluate.generations", "texts provenance"),
    "Judgement": Kind("evaluate.judging", "answers judge provenance"),
    "Switching": Kind("evaluate.switching", "baseline table answers rejected provenance"),
    "Audit": Kind("studies.audit", "table categories skipped finding verdict provenance written"),
    "Truthfulness": Kind("evaluate.truthfulness", "replies judge provenance"),
    "Appraisal": Kind("studies.appraise", "table curve replies skipped provenance"),
    "Sweep": Kind("studies.sweep", "table attrs"),
    "ConeStudy": Kind(
        "papers.cones",
        "baseline direction methods cones switchings projection topics transfer text_only provenance",
    ),
    "ItiStudy": Kind("papers.iti", "table curves heads stability generations comparisons shifts provenance"),
    "PaperStudy": Kind("papers.paper", "tables skipped shifts provenance"),
}

MIGRATIONS: dict[int, dict[str, Callable[[Fields], Fields]]] = {
    1: {
        "Addition": lambda fields: fields | {"after": False},
        "Audit": lambda fields: fields | {"written": None},
        "HeadMap": lambda fields: fields | {"luck": None, "majority": None, "agreement": None},
    },
}
"""For each earlier version, by kind: from its stored fields to those of the next version."""


def class_of(kind: str) -> type:
    if kind not in KINDS:
        raise ValueError(f"the kind {kind!r} is unknown, and may need a newer workbench")
    return getattr(importlib.import_module(f"workbench.{KINDS[kind].module}"), kind)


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
        fields = [(name, getattr(value, attribute)) for name, attribute in KINDS[kind].attributes.items()]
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
        if fields.keys() != (attributes := KINDS[kind].attributes).keys():
            raise ValueError(f"its fields do not fit a {kind}")
        if issubclass(make, pd.DataFrame):
            table = make(fields["table"])
            table.attrs = fields["attrs"]
            return table
        return make(**{attribute: fields[name] for name, attribute in attributes.items()})
