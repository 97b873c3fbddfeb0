"""Mean ablation of heads: remove what a head says about each input, and keep its usual output."""

import torch

from workbench.hooks import HeadAblation
from workbench.methods.heads import Heads, choose_heads
from workbench.probes import Activations, CausalMap, HeadMap, Tokens
from workbench.probes.activations import check_activations


def mean_ablation(
    activations: Activations,
    heads: HeadMap | CausalMap | Heads,
    *,
    k: int | None = None,
    tokens: Tokens | None = None,
) -> HeadAblation:
    """Replace each chosen head's `hook_z` by its mean. For zero ablation, use `HeadAblation(heads)`.

    Args:
        activations: the heads' outputs on examples, from `collect`.
        heads: a list of (layer, head) pairs, or a map that ranks the heads.
        k: how many heads to take from the map. By default 4.5% of them.
        tokens: the mean is over this many last tokens of each example. By default all that were kept.
    """
    check_activations(activations)
    if activations.site != "heads":
        raise ValueError("Mean ablation needs the heads' activations; collect them with site='heads'.")
    chosen = choose_heads(activations, heads, k)
    tokens = activations.window if tokens is None else tokens
    means = torch.zeros(activations.shape)
    for layer in {layer for layer, _ in chosen}:
        means[layer] = activations.pooled(tokens, layer).double().mean(dim=0)
    settings = activations.provenance.get("settings", {}) | {"method": "mean ablation", "tokens": tokens}
    record = activations.provenance | {"settings": settings}
    return HeadAblation(chosen, means, prompt=activations.prompt, provenance=record)
