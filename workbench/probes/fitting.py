"""From activations to a map: hold out some groups, fit a few layers at a time, score every unit."""

import copy
import warnings
from collections.abc import Callable, Sequence
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from workbench.checks import check_count, check_seed
from workbench.data.splits import fold_groups, group_ranks, split_groups
from workbench.probes import logistic, luck, mlp
from workbench.probes.activations import Activations, Tokens, check_activations
from workbench.probes.chunks import Part, chunks
from workbench.probes.maps import LOPSIDED, HeadMap
from workbench.probes.network import Weights, accuracy_of, losses_of, network_logits
from workbench.progress import Stage

WIDEST_HIDDEN = 2**14


class Fitted(NamedTuple):
    """The probes of the heads of a few layers."""

    weights: Weights
    candidates: Bool[Tensor, "candidate head validation"] | None = None
    """Where the validation examples chose among several probes, the predictions of them all."""
    others: dict[str, Tensor] | None = None
    """Whatever else is wanted of each head."""


Fit = Callable[[Part, Part], Fitted]
"""From training and validation examples to each head's probe."""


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
    if kind not in ("logistic", "mlp"):
        raise ValueError(f'There is no probe of kind {kind!r}; give "logistic" or "mlp".')
    if recipe not in mlp.RECIPES:
        raise ValueError(f'There is no recipe {recipe!r}; give "converged" or "paper".')
    settings: dict[str, Any] = {"kind": kind}
    if kind == "mlp":
        settings |= {"hidden": _checked_widths(hidden), "recipe": recipe}

    def fit(train: Part, held_out: Part) -> Fitted:
        if kind == "logistic":
            return Fitted(logistic.fit_logistic(train.z.transpose(0, 1), train.labels).as_network())
        if recipe == "paper":
            return Fitted(*mlp.fit_as_in_paper(train, held_out, settings["hidden"], seed))
        return Fitted(mlp.fit_converged(train, settings["hidden"], seed))

    return map_heads(activations, fit, settings, tau, seed, validation, folds)[0]


@torch.no_grad()
def map_heads(
    activations: Activations,
    fit: Fit,
    settings: dict[str, Any],
    tau: Tokens,
    seed: int,
    validation: float = 0.2,
    folds: int | None = None,
) -> tuple[HeadMap, dict[str, Tensor]]:
    """Run `fit` on chunks of layers. Returns the map, and `fit`'s other results as [layer, head, ...]."""
    check_activations(activations)
    check_seed(seed)
    activations.check_tokens(tau)
    splits = _splits(activations, validation, folds, seed)
    (layers, heads, _), batched = activations.shape, settings["kind"] == "mlp"
    heads_at_once = mlp.HEADS_AT_ONCE if batched else logistic.HEADS_AT_ONCE
    rng, groups = np.random.default_rng(seed), torch.tensor(group_ranks(activations.examples["group"], seed))

    fitted: list[Fitted] = []
    scores = []
    with Stage(f"Fitting {settings['kind']} probes", total=len(splits) * layers * heads) as bar:
        for is_train in splits:
            own_groups, found = groups[~is_train].numpy(), []
            shuffled = luck.shuffled_labels(activations.labels[~is_train].float(), own_groups, rng)
            halves = luck.random_halves(own_groups, rng)
            for train, held_out in chunks(activations, tau, is_train, groups, heads_at_once, batched):
                probes = fit(train, held_out)
                found.append(_scores(probes, held_out, shuffled, halves))
                fitted += [probes._replace(candidates=None)] if is_train is splits[0] else []
                bar.update(held_out.z.shape[1])
            scores.append(_joined(found))

    scored = torch.cat([activations.labels[~is_train] for is_train in splits])
    shares = [int((~is_train).sum()) / len(scored) for is_train in splits]
    mean: dict[str, Any] = {
        name: sum(own[name] * share for own, share in zip(scores, shares, strict=True)) for name in scores[0]
    }
    majority = scored.bincount().max().item() / len(scored)

    def by_layer(values: dict[str, Any]) -> dict[str, Tensor]:
        return {name: value.unflatten(0, (layers, heads)) for name, value in values.items()}

    tau, grids = tau if tau == "peek" else int(tau), by_layer(mean)
    split = {"validation": float(validation)} if folds is None else {"folds": int(folds)}
    settings = activations.provenance.get("settings", {}) | settings | {"tau": tau, "seed": int(seed)} | split
    head_map = HeadMap(
        grids["accuracy"],
        grids["loss"],
        settings["kind"],
        tau,
        by_layer(_joined([each.weights for each in fitted])),
        copy.deepcopy(activations.provenance | {"examples": activations.fingerprint, "settings": settings}),
        luck=max(majority, luck.luck_level(mean["shuffled"], cross_validated=folds is not None)),
        majority=majority,
        agreement=luck.agreement(mean["right in half"], mean["loss in half"]),
        site=activations.site,
        prompt=activations.prompt,
        fingerprint=activations.fingerprint,
        seed=int(seed),
        folds=None if folds is None else int(folds),
        recipe=settings.get("recipe"),
    )
    _warn_if_lopsided(activations.labels, head_map.accuracy.max().item(), majority)
    return head_map, by_layer(_joined([each.others or {} for each in fitted]))


def _scores(
    probes: Fitted,
    held_out: Part,
    shuffled: Float[Tensor, "shuffle example"],
    halves: Float[Tensor, "example side"],
) -> dict[str, Tensor]:
    """Each head's means over the held-out examples: on their labels, on shuffled ones, and on each half."""
    logits, labels = network_logits(probes.weights, held_out.z.transpose(0, 1)), held_out.labels
    guesses, losses = logits > 0, losses_of(logits, labels)
    candidates = guesses[None] if probes.candidates is None else probes.candidates
    return {
        "accuracy": accuracy_of(logits, labels),
        "loss": losses.mean(-1),
        "shuffled": luck.right_by_luck(candidates, shuffled).double() / len(labels),
        "right in half": (guesses == labels.bool()).float() @ halves / len(labels),
        "loss in half": losses @ halves / len(labels),
    }


def _joined(parts: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    return {name: torch.cat([one[name] for one in parts]) for name in parts[0]}


def _splits(
    activations: Activations, validation: float, folds: int | None, seed: int
) -> list[Bool[Tensor, " example"]]:
    """For each fold, which examples train its probes."""
    if not isinstance(validation, Real) or not 0 < round(1 - validation, 12) < 1:
        raise ValueError(f"validation is {validation}; give a share between 0 and 1, such as 0.2.")
    labels, groups = activations.labels, activations.examples["group"]
    if len(labels.unique()) < 2:
        raise ValueError("The examples are all of one class; a probe needs both true and false ones.")
    if folds is None:
        splits = [torch.tensor(split_groups(groups, round(1 - validation, 12), seed))]
    else:
        check_count("folds", folds, least=2)
        tested_in = torch.tensor(fold_groups(groups, folds, seed))
        splits = [tested_in != fold for fold in range(folds)]
    if any(len(labels[is_train].unique()) < 2 for is_train in splits):
        raise ValueError(
            "After the split, the training examples are all of one class; add groups with the other label."
        )
    if folds is None and len(labels[~splits[0]].unique()) < 2:
        warnings.warn(
            "The validation examples are all of one class, so the accuracies say little; add more groups.",
            stacklevel=2,
        )
    return splits


def _warn_if_lopsided(labels: Tensor, best: float, majority: float) -> None:
    """Warn when high accuracies come from the commoner label: no probe halves the errors of saying it."""
    count, label = labels.bincount().max(dim=0)
    if count >= LOPSIDED * len(labels) and best <= (1 + majority) / 2:
        warnings.warn(
            f"The classes are imbalanced: {count / len(labels):.0%} of the labels are {label}. The best "
            f"probe scores {best:.1%}, and always giving the majority label scores {majority:.1%}; "
            "read the map against that rate, or balance the classes.",
            stacklevel=2,
        )


def _checked_widths(hidden: Sequence[int]) -> list[int]:
    widths = list(hidden) if isinstance(hidden, Sequence) else []
    if not widths or not all(isinstance(width, Integral) and 1 <= width <= WIDEST_HIDDEN for width in widths):
        raise ValueError(f"hidden is {hidden!r}; give widths from 1 to {WIDEST_HIDDEN}, such as (16,).")
    return [int(width) for width in widths]
