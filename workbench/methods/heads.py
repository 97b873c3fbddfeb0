"""Which heads a method changes, and the checks on the settings that choose them."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

from workbench.checks import check_count, checked_heads
from workbench.model.classes import Model
from workbench.origin import same_model
from workbench.probes import Activations, CausalMap, HeadMap, check_k

Heads = Sequence[tuple[int, int]]

RANKINGS = ("logistic", "mlp", "causal")


def every_head(activations: Activations) -> Heads:
    layers, heads, _ = activations.shape
    return [divmod(index, heads) for index in range(layers * heads)]


def choose_heads(activations: Activations, heads: HeadMap | CausalMap | Heads, k: int | None) -> Heads:
    """The top `k` of a map that was made from these activations, or the listed heads."""
    if not isinstance(heads, HeadMap | CausalMap):
        if k is not None:
            raise ValueError("k picks heads from a map; with a list of heads, leave it out.")
        return checked_heads(heads, *activations.shape[:2])
    ranked = heads.accuracy if isinstance(heads, HeadMap) else heads.effect
    if ranked.shape != activations.shape[:2]:
        raise ValueError(
            "The map is of another site or model than these activations; probe these activations."
        )
    other_data = isinstance(heads, HeadMap) and heads.fingerprint not in (None, activations.fingerprint)
    if other_data or not same_model(heads.provenance, activations.provenance):
        raise ValueError(
            "The head map was made from other data or another model than these activations; "
            "probe these activations, or pass heads.top(k) to reuse the heads on purpose."
        )
    return checked_heads(heads.top(k), *activations.shape[:2])


def ranking_record(heads: HeadMap | CausalMap | Heads) -> dict[str, Any]:
    """How the heads were chosen, as `fit_iti`'s settings. Listed heads have no probe."""
    if not isinstance(heads, HeadMap):
        return {"probe": "causal" if isinstance(heads, CausalMap) else None, "tau": None}
    network = {"hidden": heads.hidden, "recipe": heads.recipe} if heads.kind == "mlp" else {}
    return {"probe": heads.kind, "tau": heads.tau, "seed": heads.seed} | network


def checked_head_settings(model: Model, settings: dict[str, Any]) -> dict[str, Any]:
    """Refuse bad settings before any work. Returns K, whose default depends on the model."""
    if settings.get("probe", RANKINGS[0]) not in RANKINGS:
        raise ValueError(f"probe={settings['probe']!r} is unknown; use one of {list(RANKINGS)}.")
    for name in ("tau", "rho"):
        if settings.get(name, "peek") != "peek":
            check_count(name, settings[name])
    if settings.get("heads") is not None:
        return {}
    return {"k": check_k(settings.get("k"), model.cfg.n_layers * model.cfg.n_heads)}


def window_for(*poolings: Any) -> int:
    """How many last tokens must be kept for these values of tau and rho."""
    return max((int(tokens) for tokens in poolings if isinstance(tokens, Integral) and tokens > 0), default=1)
