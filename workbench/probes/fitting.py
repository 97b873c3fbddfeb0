"""From activations to a map: hold out some groups, fit a few layers at a time, score every unit."""

import copy
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Bool
from torch import Tensor
from torch.nn.functional import softplus

from workbench.checks import check_choice, check_seed, check_type
from workbench.data.splits import fold_groups, group_ranks, split_groups
from workbench.probes import logistic, luck, mlp
from workbench.probes.activations import Activations, Tokens
from workbench.probes.maps import LOPSIDED, HeadMap
from workbench.probes.mlp import Part, Weights, network_logits
from workbench.probes.slab import Slab
from workbench.progress import Stage

WIDEST_HIDDEN = 2**14
CHUNK_BUDGET = 2**28  # bytes of pooled activations in memory at a time, unless one layer alone is more
MLP_ALLOWANCE = 2.25  # MLPs may take this many budgets
DISK_PAYS_FROM = 3  # reading batches from a file pays if it lets over this many times the heads share a step
USUAL_WIDTH = 64  # wider units are fitted fewer at a time


class Fitted(NamedTuple):
    """The probes of the heads of a few layers."""

    weights: Weights
    candidates: Bool[Tensor, "candidate head validation"] | None = None
    """Where the validation examples chose among several probes, the predictions of them all."""
    others: Mapping[str, Tensor] = {}  # whatever else is wanted of each head


def probe(
    activations: Activations,
    kind: str = "logistic",
    *,
    tau: Tokens = 1,
    seed: int = 0,
    hidden: Sequence[int] = (16,),
    validation: float = 0.2,
    folds: int | None = None,
    recipe: str = "converged",
) -> HeadMap:
    """Fit one probe per head, or per layer at the other sites, and score it on groups that it has not seen.

    The map also holds the accuracy that its best unit would reach by luck.

    Args:
        activations: labelled activations at any site, from `collect`.
        kind: "logistic", as in ITI, or "mlp", as in NL-ITI.
        tau: the probe reads the mean of this many last tokens, or with "peek" the Random Peek token.
        seed: sets the split, the shuffles, and the MLP's starting weights and batches.
        hidden: the widths of the MLP's hidden layers, in neurons.
        validation: the share of the groups (questions or subjects) that the papers' single split holds out.
        folds: cross-validate in this many folds instead, so that every group is scored once. It finds
            weaker signals and takes that many times as long. The map keeps the first fold's probes.
        recipe: how an MLP is trained. "converged" goes on until it stops improving on a share of the
            training groups. "paper" is the NL-ITI authors' ten epochs at a low rate, too few for a small
            set. They choose the epoch on the examples that score it; the luck level allows for that.
    """
    check_choice("kind", kind, ["logistic", "mlp"])
    check_choice("recipe", recipe, ["converged", "paper"])
    settings: dict[str, Any] = {"kind": kind}
    if kind == "mlp":
        widths = list(hidden) if isinstance(hidden, Sequence) else []
        if not widths or not all(isinstance(one, Integral) and 1 <= one <= WIDEST_HIDDEN for one in widths):
            raise ValueError(f"hidden is {hidden!r}; give widths from 1 to {WIDEST_HIDDEN}, such as (16,).")
        settings |= {"hidden": [int(width) for width in widths], "recipe": recipe}

    def fit(train: Part, held_out: Part) -> Fitted:
        if kind == "logistic":
            x, y = train.z.transpose(0, 1), train.labels
            return Fitted(logistic.fit_logistic(x, y, 1, torch.ones_like(y), standardised=False).as_network())
        if recipe == "paper":
            return Fitted(*mlp.fit_as_in_paper(train, held_out, settings["hidden"], seed))
        return Fitted(mlp.fit_converged(train, settings["hidden"], seed))

    return map_heads(activations, fit, settings, tau, seed, validation, folds)[0]


@torch.no_grad()
def map_heads(
    activations: Activations,
    fit: Callable[[Part, Part], Fitted],
    settings: dict[str, Any],
    tau: Tokens,
    seed: int,
    validation: float = 0.2,
    folds: int | None = None,
) -> tuple[HeadMap, dict[str, Tensor]]:
    """Run `fit` on chunks of layers. Returns the map, and `fit`'s other results as [layer, head, ...]."""
    check_type("activations", activations, Activations, "give the result of wb.collect(model, data)")
    check_seed(seed)
    splits = _splits(activations, validation, folds, seed)
    (layers, heads, _), kind, labels = activations.shape, settings["kind"], activations.labels.float()
    rng, groups = np.random.default_rng(seed), torch.tensor(group_ranks(activations.examples["group"], seed))

    def by_layer(chunks: Sequence[Mapping[str, Tensor]]) -> dict[str, Tensor]:
        whole = {name: torch.cat([chunk[name] for chunk in chunks]) for name in chunks[0]}
        return {name: values.unflatten(0, (layers, heads)) for name, values in whole.items()}

    weights, others, sums = [], [], []
    with Stage(f"Fitting {kind} probes", total=len(splits) * layers * heads) as bar:
        for train in splits:
            shuffled = luck.shuffled_labels(labels[~train], groups[~train].numpy(), rng)
            halves, found = luck.random_halves(groups[~train].numpy(), rng), []
            training_first = activations.examples.iloc[np.argsort(~train, kind="stable")]
            for z in _chunks(replace(activations, examples=training_first), tau, kind):
                held_out = Part(z[train.sum() :], labels[~train], groups[~train])
                probes = fit(Part(z[: train.sum()], labels[train], groups[train]), held_out)
                found.append(_sums(probes, held_out, shuffled, halves))
                if train is splits[0]:
                    weights.append(probes.weights)
                    others.append(probes.others)
                bar.update(z.shape[1])
            sums.append(by_layer(found))

    scored = torch.cat([activations.labels[~train] for train in splits])
    mean = {name: torch.stack([fold[name] for fold in sums]).sum(0) / len(scored) for name in sums[0]}
    majority = scored.bincount().max().item() / len(scored)
    tau = tau if tau == "peek" else int(tau)
    split = {"validation": float(validation)} if folds is None else {"folds": int(folds)}
    settings = activations.provenance.get("settings", {}) | settings | {"tau": tau, "seed": int(seed)} | split
    head_map = HeadMap(
        mean["right"],
        mean["loss"],
        kind,
        tau,
        by_layer(weights),
        copy.deepcopy(activations.provenance | {"examples": activations.fingerprint, "settings": settings}),
        luck=max(majority, luck.luck_level(mean["by luck"].flatten(0, 1), cross_validated=folds is not None)),
        majority=majority,
        agreement=luck.agreement(mean["right in half"].flatten(0, 1), mean["loss in half"].flatten(0, 1)),
        site=activations.site,
        prompt=activations.prompt,
        fingerprint=activations.fingerprint,
        seed=int(seed),
        folds=None if folds is None else int(folds),
        recipe=settings.get("recipe"),
    )
    (count, label), best = activations.labels.bincount().max(dim=0), head_map.accuracy.max()
    if count >= LOPSIDED * len(labels) and best <= (1 + majority) / 2:  # no probe halves that label's errors
        warnings.warn(
            f"The classes are imbalanced: {count / len(labels):.0%} of the labels are {label}. The best "
            f"probe scores {best:.1%}, and always giving the majority label scores {majority:.1%}; "
            "read the map against that rate, or balance the classes.",
            stacklevel=2,
        )
    return head_map, by_layer(others)


def _chunks(activations: Activations, tau: Tokens, kind: str) -> Iterator[Tensor]:
    """Pooled activations [example, head, d_head], a few layers at a time. Each overwrites the one before.

    An MLP's step has a fixed cost, so with fewer heads at once more data would cost more than its share.
    It gets more memory, and when that is far too little its chunks are mapped from a file.
    """
    layers, heads, d_head = activations.shape
    at_once, allowance = (mlp.HEADS_AT_ONCE, MLP_ALLOWANCE) if kind == "mlp" else (logistic.HEADS_AT_ONCE, 1)
    per_layer = len(activations) * heads * d_head
    wanted = max(1, min(layers, at_once * USUAL_WIDTH // (heads * max(d_head, USUAL_WIDTH))))
    size = min(wanted, max(1, int(CHUNK_BUDGET * allowance) // (per_layer * torch.float32.itemsize)))
    if kind == "mlp" and wanted > DISK_PAYS_FROM * size:
        size, file = wanted, Slab.empty((wanted, len(activations), 1, heads, d_head), budget=0)
        buffer = torch.from_numpy(np.load(str(file.path), mmap_mode="r+")).flatten()
    else:
        buffer = torch.empty(size * per_layer, dtype=torch.float32)
    for first in range(0, layers, size):
        z = buffer[: (layers - first) * per_layer].view(len(activations), -1, d_head)
        for layer, target in enumerate(z.split(heads, dim=1), start=first):
            if not target.copy_(activations.pooled(tau, layer)).sum().isfinite():
                raise ValueError(
                    f"The activations of layer {layer} hold NaN or infinity; "
                    "collect them again with the model in float32 or bfloat16."
                )
        yield z


def _sums(probes: Fitted, held_out: Part, shuffled: Tensor, halves: Tensor) -> dict[str, Tensor]:
    """Each head's sums over the held-out examples: on their labels, on shuffled ones, and on each half."""
    logits, labels = network_logits(probes.weights, held_out.z.transpose(0, 1)), held_out.labels
    right, loss = ((logits > 0) == labels).float(), softplus(logits * (1 - 2 * labels))
    candidates = logits[None] > 0 if probes.candidates is None else probes.candidates
    return {
        "right": right.sum(-1),
        "loss": loss.sum(-1),
        "by luck": luck.right_by_luck(candidates, shuffled).double(),
        "right in half": right @ halves,
        "loss in half": loss @ halves,
    }


def _splits(activations: Activations, validation: float, folds: int | None, seed: int) -> list[np.ndarray]:
    """For each fold, which examples train its probes."""
    if not isinstance(validation, Real) or not 0 < round(1 - validation, 12) < 1:
        raise ValueError(f"validation is {validation}; give a share between 0 and 1, such as 0.2.")
    labels, groups = activations.labels, activations.examples["group"]
    if folds is None:
        splits = [split_groups(groups, round(1 - validation, 12), seed)]
    else:
        tested_in = fold_groups(groups, folds, seed)
        splits = [tested_in != fold for fold in range(folds)]
    if any(len(labels[train].unique()) < 2 for train in splits):
        raise ValueError("The training examples are all of one class; add groups with the other label.")
    if folds is None and len(labels[~splits[0]].unique()) < 2:
        doubt = "The validation examples are all of one class, so the accuracies say little; add more groups."
        warnings.warn(doubt, stacklevel=2)
    return splits
