"""Which heads a method changes, and the simplest change to them: mean ablation."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from workbench.checks import check_choice, check_count, check_type, checked_heads
from workbench.hooks import HeadAblation
from workbench.hooks.positions import PositionAblation
from workbench.locate.patching_result import Patching
from workbench.locate.unit_maps import UnitMap
from workbench.model.classes import Model
from workbench.origin import same_model
from workbench.probes import Activations, CausalMap, HeadMap, Tokens, check_k

Heads = Sequence[tuple[int, int]]
Map = HeadMap | CausalMap | Patching | UnitMap
Ranking = Map | Heads

RANKINGS = ("logistic", "mlp", "causal")


def every_head(activations: Activations) -> Heads:
    layers, heads, _ = activations.shape
    return [divmod(index, heads) for index in range(layers * heads)]


def choose_heads(activations: Activations, heads: Ranking, k: int | None) -> Heads:
    """The top `k` of a map that was made from these activations, or the listed heads."""
    if not isinstance(heads, Map):
        if k is not None:
            raise ValueError("k picks heads from a map; with a list of heads, leave it out.")
        return checked_heads(getattr(heads, "heads", heads), *activations.shape[:2])  # as a circuit's
    top = top_heads(heads, k, activations.shape[:2])
    other_data = isinstance(heads, HeadMap) and heads.fingerprint not in (None, activations.fingerprint)
    if other_data or not same_model(heads.provenance, activations.provenance):
        raise ValueError(
            "The head map was made from other data or another model than these activations; "
            "probe these activations, or pass heads.top(k) to reuse the heads on purpose."
        )
    return top


def top_heads(ranking: Map, k: int | None, shape: Sequence[int]) -> Heads:
    ranked = ranking.accuracy if isinstance(ranking, HeadMap) else ranking.effect
    if ranked.shape != shape or (isinstance(ranking, Patching) and ranking.site != "heads"):
        raise ValueError("The map is of another site or model than these heads; give a map of them.")
    return ranking.top(k)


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
    activations: Activations,
    heads: Ranking,
    *,
    k: int | None = None,
    tokens: Tokens | None = None,
    by_position: bool | None = None,
) -> HeadAblation | PositionAblation:
    """Replace each chosen head's `hook_z` by its mean. For zero ablation, use `HeadAblation(heads)`.

    Args:
        activations: the heads' outputs on examples, from `collect`.
        heads: a list of (layer, head) pairs, a circuit, or a map that ranks them: probes, a causal map, a
            patching of the heads, an attribution or head scores.
        k: how many heads to take from the map. By default 4.5% of them.
        tokens: how many last tokens of each example are used. By default all that were kept.
        by_position: give each of those positions its own mean, and change a prompt only there. Otherwise
            one mean over them all is put at every position. By default prompts (texts with no labels) go
            by position unless `tokens` is given, and answers and statements do not.
    """
    check_type("activations", activations, Activations, "give the result of wb.collect(model, data)")
    if activations.site != "heads":
        raise ValueError("Mean ablation needs the heads' activations; collect them with site='heads'.")
    chosen = choose_heads(activations, heads, k)
    if by_position is None:
        by_position = tokens is None and "label" not in activations.examples
    longest = activations.examples["length"].max()
    if by_position and tokens is None and longest > activations.window:
        raise ValueError(
            f"Only the last {activations.window} of up to {longest} tokens were kept, so the heads would act "
            f"before them; collect with window={longest}, or give tokens= to change only the last ones."
        )
    tokens = activations.window if tokens is None else tokens
    settings = activations.provenance.get("settings", {}) | {"method": "mean ablation", "tokens": tokens}
    fields: dict[str, Any] = {"prompt": activations.prompt, "seen": activations.seen}
    fields["provenance"] = activations.provenance | {"settings": settings}
    if by_position:
        return PositionAblation(chosen, position_means(activations, tokens), **fields)
    means = torch.zeros(activations.shape)
    for layer in {layer for layer, _ in chosen}:
        means[layer] = activations.pooled(tokens, layer).double().mean(dim=0)
    return HeadAblation(chosen, means, **fields)


def position_means(activations: Activations, tokens: Any) -> Float[Tensor, "pos layer head d_head"]:
    """At each of the last `tokens` positions, the mean of the examples that are long enough to have it."""
    check_count("tokens", tokens)
    activations.check_tokens(tokens)
    rows, lengths = (torch.tensor(activations.examples[name].tolist()) for name in ("row", "length"))
    counts = (lengths[:, None] > torch.arange(min(tokens, int(lengths.max())))).sum(dim=0)
    layers = range(activations.shape[0])
    sums = [activations.slab.read(layer, rows, slice(len(counts))).sum(dim=0) for layer in layers]
    return (torch.stack(sums, dim=1) / counts[:, None, None, None]).flip(0)
