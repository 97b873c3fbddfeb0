"""Which heads a method changes, and the simplest change to them: mean ablation."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import torch

from workbench.checks import check_choice, check_count, check_type, checked_heads
from workbench.hooks import HeadAblation
from workbench.model.classes import Model
from workbench.origin import same_model
from workbench.probes import Activations, CausalMap, HeadMap, Tokens, check_k

Heads = Sequence[tuple[int, int]]
Ranking = HeadMap | CausalMap | Heads

RANKINGS = ("logistic", "mlp", "causal")


def every_head(activations: Activations) -> Heads:
    layers, heads, _ = activations.shape
    return [divmod(index, heads) for index in range(layers * heads)]


def choose_heads(activations: Activations, heads: Ranking, k: int | None) -> Heads:
    """The top `k` of a map that was made from these activations, or the listed heads."""
    if not isinstance(heads, HeadMap | CausalMap):
        if k is not None:
            raise ValueError("k picks heads from a map; with a list of heads, leave it out.")
        return checked_heads(heads, *activations.shape[:2])
    ranked = heads.accuracy if isinstance(heads, HeadMap) else heads.effect
    if ranked.shape != activations.shape[:2]:
        raise ValueError("The map is of another site or model than these activations; probe them.")
    other_data = isinstance(heads, HeadMap) and heads.fingerprint not in (None, activations.fingerprint)
    if other_data or not same_model(heads.provenance, activations.provenance):
        raise ValueError(
            "The head map was made from other data or another model than these activations; "
            "probe these activations, or pass heads.top(k) to reuse the heads on purpose."
        )
    return checked_heads(heads.top(k), *activations.shape[:2])


def checked_head_settings(model: Model, settings: dict[str, Any]) -> dict[str, Any]:
    """Refuse bad settings before any work. Returns K, whose default depends on the model."""
    check_choice("probe", settings.get("probe", "logistic"), RANKINGS)
    for name in ("tau", "rho"):
        if settings.get(name, "peek") != "peek":
            check_count(name, settings[name])
    if settings.get("heads") is not None:
        return {}
    return {"k": check_k(settings.get("k"), model.cfg.n_layers * model.cfg.n_heads)}


def window_for(*poolings: Any) -> int:
    """How many last tokens must be kept for these values of tau and rho."""
    return max([1, *(int(tokens) for tokens in poolings if isinstance(tokens, Integral))])


def mean_ablation(
    activations: Activations, heads: Ranking, *, k: int | None = None, tokens: Tokens | None = None
) -> HeadAblation:
    """Replace each chosen head's `hook_z` by its mean. For zero ablation, use `HeadAblation(heads)`.

    Args:
        activations: the heads' outputs on examples, from `collect`.
        heads: a list of (layer, head) pairs, or a map that ranks the heads.
        k: how many heads to take from the map. By default 4.5% of them.
        tokens: the mean is over this many last tokens of each example. By default all that were kept.
    """
    check_type("activations", activations, Activations, "give the result of wb.collect(model, data)")
    if activations.site != "heads":
        raise ValueError("Mean ablation needs the heads' activations; collect them with site='heads'.")
    chosen = choose_heads(activations, heads, k)
    tokens = activations.window if tokens is None else tokens
    means = torch.zeros(activations.shape)
    for layer in {layer for layer, _ in chosen}:
        means[layer] = activations.pooled(tokens, layer).double().mean(dim=0)
    settings = activations.provenance.get("settings", {}) | {"method": "mean ablation", "tokens": tokens}
    record = activations.provenance | {"settings": settings}
    return HeadAblation(chosen, means, prompt=activations.prompt, seen=activations.seen, provenance=record)
