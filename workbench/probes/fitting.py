"""From activations to a head map: hold out some groups, fit a few layers at a time, score every head."""

import copy
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor
from tqdm.auto import tqdm

from workbench.data.splits import split_groups
from workbench.probes import logistic, mlp
from workbench.probes.activations import Activations, Tokens
from workbench.probes.maps import HeadMap
from workbench.probes.network import Weights, accuracy_of, loss_of, network_logits
from workbench.probes.slab import FLOAT_BYTES
from workbench.storage.memory import remembered

CHUNK_BUDGET = 2**28  # bytes of pooled activations in memory at a time, unless one layer alone is more


class Part(NamedTuple):
    """The training or the validation examples, on the heads of a few layers."""

    z: Float[Tensor, "example head d_head"]
    labels: Float[Tensor, " example"]


Fit = Callable[[Part, Part], tuple[Weights, dict[str, Tensor]]]
"""From training and validation examples to each head's probe, and whatever else is wanted of each head."""


@remembered
def probe(
    activations: Activations,
    kind: str = "logistic",
    *,
    tau: Tokens = 1,
    seed: int = 0,
    hidden: Sequence[int] = (16,),
    validation: float = 0.2,
) -> HeadMap:
    """Fit one probe per head, and score it on groups (questions or subjects) that it has not seen.

    Args:
        kind: "logistic", as in ITI, or "mlp", as in NL-ITI. The MLP's epoch is chosen on the examples
            that score it, which flatters it a little.
        tau: The probe reads the mean of this many last tokens, or with "peek" the Random Peek token.
        seed: Sets the split, and the MLP's starting weights and batches.
        hidden: The widths of the MLP's hidden layers.
        validation: The share of the groups that is held out.
    """
    settings: dict[str, Any] = {"kind": kind}
    if kind == "logistic":
        heads_at_once = logistic.HEADS_AT_ONCE

        def fit(train: Part, held_out: Part) -> tuple[Weights, dict[str, Tensor]]:
            return logistic.fit_logistic(*train), {}

    elif kind == "mlp":
        heads_at_once, settings["hidden"] = mlp.HEADS_AT_ONCE, _checked_widths(hidden)

        def fit(train: Part, held_out: Part) -> tuple[Weights, dict[str, Tensor]]:
            return mlp.fit_mlp(*train, *held_out, settings["hidden"], seed), {}

    else:
        raise ValueError(f'There is no probe of kind {kind!r}; give "logistic" or "mlp".')
    head_map, _ = map_heads(
        activations, fit, settings, tau=tau, seed=seed, validation=validation, heads_at_once=heads_at_once
    )
    return head_map


@torch.no_grad()
def map_heads(
    activations: Activations,
    fit: Fit,
    settings: dict[str, Any],
    *,
    tau: Tokens,
    seed: int,
    validation: float,
    heads_at_once: int,
) -> tuple[HeadMap, dict[str, Tensor]]:
    """Run `fit` on chunks of layers. Returns the map, and `fit`'s other results as [layer, head, ...]."""
    activations.check_tokens(tau)
    is_train = _training_examples(activations, validation, seed)
    layers, heads, _ = activations.shape

    scores, weights, others = [], [], []
    title = f"{settings['kind']} probes"
    with tqdm(total=layers * heads, desc=title, unit="head", disable=None, leave=False) as bar:
        for train, held_out in _chunks(activations, tau, is_train, heads_at_once):
            fitted, other = fit(train, held_out)
            logits, labels = network_logits(fitted, held_out.z.transpose(0, 1)), held_out.labels
            scores.append({"accuracy": accuracy_of(logits, labels), "loss": loss_of(logits, labels)})
            weights.append(fitted)
            others.append(other)
            bar.update(len(logits))

    def joined(chunks: list[dict[str, Tensor]]) -> dict[str, Tensor]:
        return {
            name: torch.cat([one[name] for one in chunks]).unflatten(0, (layers, heads)) for name in chunks[0]
        }

    tau = tau if tau == "peek" else int(tau)
    provenance = copy.deepcopy(activations.provenance) | {
        "examples": activations.fingerprint,
        "settings": activations.provenance.get("settings", {})
        | settings
        | {"tau": tau, "seed": int(seed), "validation": float(validation)},
    }
    score = joined(scores)
    head_map = HeadMap(score["accuracy"], score["loss"], settings["kind"], tau, joined(weights), provenance)
    return head_map, joined(others)


def _training_examples(activations: Activations, validation: float, seed: int) -> Tensor:
    if not 0 < validation < 1:
        raise ValueError(f"validation is {validation}; give a share between 0 and 1, such as 0.2.")
    labels = activations.labels
    if len(labels.unique()) < 2:
        raise ValueError("The examples are all of one class; a probe needs both true and false ones.")
    is_train = torch.tensor(split_groups(activations.examples["group"], round(1 - validation, 12), seed))
    if len(labels[is_train].unique()) < 2:
        raise ValueError(
            "After the split, the training examples are all of one class; add groups with the other label."
        )
    if len(labels[~is_train].unique()) < 2:
        warnings.warn(
            "The validation examples are all of one class, so the accuracies say little; add more groups.",
            stacklevel=2,
        )
    return is_train


def _chunks(
    activations: Activations, tau: Tokens, is_train: Tensor, heads_at_once: int
) -> Iterator[tuple[Part, Part]]:
    """Training and validation examples, a few layers at a time. Each chunk overwrites the one before."""
    layers, heads, d_head = activations.shape
    per_layer = len(activations) * heads * d_head
    size = max(1, min(layers, heads_at_once // heads, CHUNK_BUDGET // (per_layer * FLOAT_BYTES)))
    buffer = torch.empty(size * per_layer, dtype=torch.float32)

    training_first = torch.argsort(~is_train, stable=True).numpy()
    activations = replace(activations, examples=activations.examples.iloc[training_first])
    labels, cut = activations.labels.float(), int(is_train.sum())
    for first in range(0, layers, size):
        chunk = range(layers)[first : first + size]
        z = buffer[: len(chunk) * per_layer].view(len(activations), -1, d_head)
        for layer, target in zip(chunk, z.split(heads, dim=1), strict=True):
            pooled = activations.pooled(tau, layer)
            if not pooled.sum().isfinite():
                raise ValueError(
                    f"The activations of layer {layer} hold NaN or infinity; "
                    "collect them again with the model in float32 or bfloat16."
                )
            target.copy_(pooled)
        yield Part(z[:cut], labels[:cut]), Part(z[cut:], labels[cut:])


def _checked_widths(hidden: Sequence[int]) -> list[int]:
    widths = list(hidden) if isinstance(hidden, Sequence) else []
    if not widths or not all(isinstance(width, Integral) and width >= 1 for width in widths):
        raise ValueError(f"hidden is {hidden!r}; give one or more widths above zero, such as (16,).")
    return [int(width) for width in widths]
