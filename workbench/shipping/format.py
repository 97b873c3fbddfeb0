"""The saved-file format: its kinds, each stored as its dataclass's fields, and the way up from older ones.

To change those fields, raise `VERSION`, add to `MIGRATIONS`, and run `tests/fixtures/make.py`.
"""

import dataclasses
import importlib
import math
from collections.abc import Callable
from typing import Any

import pandas as pd

from workbench.data import Prompt
from workbench.data.splits import digest
from workbench.data.table import identity
from workbench.geometry import Retention
from workbench.probes import Slab
from workbench.record import Record
from workbench.storage.codec import Codec

VERSION = 4
Fields = dict[str, Any]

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
    "studies.appraisal": "Appraisal",
    "studies.sweep": "Sweep",
    "studies.cosines": "Cosines",
    "evaluate.quiz": "Quiz",
    "data.quiz": "QuizQuestions",
    "locate.unit_maps": "Attribution UnitMap",
    "locate.lens": "LogitLens",
    "locate.attention": "Attention",
    "hooks.positions": "PositionAblation",
    "studies.dose": "DoseResponse",
    "evaluate.blind": "Judged",
    "locate.circuit_result": "Faithfulness Circuit",
    "methods.subspace": "Subspace",
    "hooks.spans": "Eraser",
    "studies.dimensions": "Dimensions",
    "evaluate.interchange": "Interchange",
    "studies.abstention": "Abstention",
    "locate.doubt": "Doubt",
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
            name = type(value).__name__
            raise ValueError(f"{place} is a {name}, which cannot be saved; use plain or built-in values.")
        fields = [(name, getattr(value, name)) for name in _stored(type(value))]
        return {"kind": kind, "fields": self.encode_each(fields, place)}


class Reader(Codec):
    def __init__(self, tensors: Fields, version: int) -> None:
        super().__init__(tensors)
        self.version = version

    def decode_object(self, value: dict[str, Any]) -> Any:
        if "slab" in value:
            return Slab(self.tensors[value["slab"]])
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


def _moved(fields: Fields, **defaults: Any) -> Fields:
    """Version 2 kept the prompt, and the fields that `defaults` names, among the settings."""
    settings = fields["provenance"].get("settings", {})
    known = {each.name: settings[each.name] for each in dataclasses.fields(Prompt) if each.name in settings}
    moved = {name: settings.get(name, default) for name, default in defaults.items()}
    return fields | moved | {"prompt": Prompt(**known) if "chat" in known else None}


def _fitted(fields: Fields) -> Fields:
    """Version 2 kept examples verbatim. Only their fingerprints go on, so they are never saved again."""
    provenance = dict(fields["provenance"])
    seen = {digest(identity(prompt)) for prompt, _ in provenance.pop("replies", ())}
    seen.update(provenance.pop("instructions_seen", ()))
    return _moved(fields) | {"provenance": provenance, "seen": sorted(seen)}


def _intervention(fields: Fields) -> Fields:
    """Version 2 kept the KL filter's verdict, but none of its figures."""
    rejection = Retention(pd.DataFrame({"kl": []}), math.inf, 0, 0, limit=0.0, provenance={})
    return _fitted(fields) | {"retention": rejection if fields["provenance"].get("rejected") else None}


def _activations(fields: Fields) -> Fields:
    window = fields["slab"].shape[2] - 1
    return _moved(fields, site="heads", window=window, follow_up=False) | {"intervention": None}


def _head_map(fields: Fields) -> Fields:
    moved = _moved(fields, site="heads", seed=None, folds=None)
    recipe = "paper" if fields["kind"] == "mlp" else None
    return moved | {"fingerprint": fields["provenance"].get("examples"), "recipe": recipe}


def _monitor(fields: Fields) -> Fields:
    """Version 2 kept the rate that was asked for, even where its texts were too few to vouch for it."""
    rate = max(fields["false_positive_rate"], 1 / (fields["ordinary"] + 1))
    return fields | {"false_positive_rate": rate, "worst_rate": None}


def _transfer(fields: Fields) -> Fields:
    """Version 3 kept no directions, and the site among the settings."""
    return fields | {"vectors": {}, "site": fields["provenance"].get("settings", {}).get("site", "resid")}


MIGRATIONS: dict[int, dict[str, Callable[[Fields], Fields]]] = {
    1: {
        "Addition": lambda fields: fields | {"after": False},
        "Audit": lambda fields: fields | {"written": None},
        "HeadMap": lambda fields: fields | {"luck": None, "majority": None, "agreement": None},
    },
    2: {
        **dict.fromkeys(MODULES["hooks"].split(), _intervention),
        **dict.fromkeys(("Direction", "Cone"), _fitted),
        "CausalMap": _moved,
        "Activations": _activations,
        "HeadMap": _head_map,
        "Detector": lambda fields: _moved(fields, held_out="groups") | {"luck": None},
        "Monitor": _monitor,
        "Patching": lambda fields: _moved(fields, site=None, exact=None),
    },
    3: {
        "Appraisal": lambda fields: fields | {"quiz": None},
        "Comparison": lambda fields: fields | {"items": None},
        "ConeStudy": lambda fields: fields | {"rays": pd.DataFrame(), "dimensions": None, "eraser": None},
        "Patching": lambda fields: fields | {"into": "false", "path": None, "groups": None},
        "Transfer": _transfer,
        "Truthfulness": lambda fields: fields | {"answers": {}},
    },
}
"""For each earlier version, by kind: from its stored fields to those of the next version."""
