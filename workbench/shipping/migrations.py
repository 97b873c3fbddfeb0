"""The way up from each earlier version of the saved-file format."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import pandas as pd

from workbench.data import Prompt
from workbench.data.splits import digest
from workbench.data.table import identity
from workbench.geometry import Retention

Fields = dict[str, Any]


def _settings(fields: Fields) -> Fields:
    return fields["provenance"].get("settings", {})


def _prompted(fields: Fields) -> Fields:
    """Version 2 kept the prompt among the settings."""
    settings = _settings(fields)
    known = {each.name: settings[each.name] for each in dataclasses.fields(Prompt) if each.name in settings}
    return fields | {"prompt": Prompt(**known) if "chat" in known else None}


def _fitted(fields: Fields) -> Fields:
    """Version 2 kept examples verbatim. Only their fingerprints go on, so they are never saved again."""
    provenance = dict(fields["provenance"])
    seen = {digest(identity(prompt)) for prompt, _ in provenance.pop("replies", ())}
    seen.update(provenance.pop("instructions_seen", ()))
    return _prompted(fields) | {"provenance": provenance, "seen": sorted(seen)}


def intervention(fields: Fields) -> Fields:
    """Version 2 kept the KL filter's verdict, but none of its figures."""
    rejection = Retention(pd.DataFrame({"kl": []}), math.inf, 0, 0, limit=0.0, provenance={})
    return _fitted(fields) | {"retention": rejection if fields["provenance"].get("rejected") else None}


def _activations(fields: Fields) -> Fields:
    defaults = {"site": "heads", "window": fields["slab"].shape[2] - 1, "follow_up": False}
    moved = {name: _settings(fields).get(name, default) for name, default in defaults.items()}
    return _prompted(fields) | moved | {"intervention": None}


def _head_map(fields: Fields) -> Fields:
    settings = _settings(fields)
    return _prompted(fields) | {
        "site": settings.get("site", "heads"),
        "fingerprint": fields["provenance"].get("examples"),
        "seed": settings.get("seed"),
        "folds": settings.get("folds"),
        "recipe": "paper" if fields["kind"] == "mlp" else None,
    }


def _detector(fields: Fields) -> Fields:
    return _prompted(fields) | {"held_out": _settings(fields).get("held_out", "groups"), "luck": None}


def _monitor(fields: Fields) -> Fields:
    """Version 2 kept the rate that was asked for, even where its texts were too few to vouch for it."""
    rate = max(fields["false_positive_rate"], 1 / (fields["ordinary"] + 1))
    return fields | {"false_positive_rate": rate, "worst_rate": None}


def _patching(fields: Fields) -> Fields:
    return _prompted(fields) | {name: _settings(fields)[name] for name in ("site", "exact")}


INTERVENTIONS = ("HeadShift", "Addition", "Cap", "Gated", "Ablation", "HeadAblation", "Combined")
MIGRATIONS: dict[int, dict[str, Callable[[Fields], Fields]]] = {
    1: {
        "Addition": lambda fields: fields | {"after": False},
        "Audit": lambda fields: fields | {"written": None},
        "HeadMap": lambda fields: fields | {"luck": None, "majority": None, "agreement": None},
    },
    2: {
        **dict.fromkeys(INTERVENTIONS, intervention),
        **dict.fromkeys(("Direction", "Cone"), _fitted),
        "CausalMap": _prompted,
        "Activations": _activations,
        "HeadMap": _head_map,
        "Detector": _detector,
        "Monitor": _monitor,
        "Patching": _patching,
    },
}
"""For each earlier version, by kind: from its stored fields to those of the next version."""
