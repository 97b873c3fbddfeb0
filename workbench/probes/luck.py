"""What the best of many probes scores by luck, and how far their ranking can be trusted.

A probe has not seen the held-out labels. So if the activations say nothing of them, shuffled ones are as
likely as the real ones to match its predictions, and the test needs no second fit. Taking the best unit on
each shuffle allows for how many units there are, and for how alike they are (the max-statistic test).
"""

import math

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

SHUFFLES = 499
FALSE_ALARMS = 0.05  # the share of maps of noise that may have any unit above luck
HALVINGS = 50
ROUNDING = 1e-6  # accuracies are float32, and one that equals the luck level is not above it

Groups = Int[np.ndarray, " example"]
Shuffled = Float[Tensor, "shuffle example"]


def shuffled_labels(labels: Float[Tensor, " example"], groups: Groups, rng: np.random.Generator) -> Shuffled:
    """One random draw a group, however many rows it has, so that paraphrases do not count as more evidence.

    Groups of one label each trade that label among themselves. A group with both is reflected about its
    mean label, or left, by the toss of a coin (the wild cluster bootstrap); for a pair, that is a swap.
    """
    own, groups = labels.numpy(), np.unique(groups, return_inverse=True)[1]
    share = np.bincount(groups, own) / np.bincount(groups)
    uniform = (share == 0) | (share == 1)
    traded = np.tile(share, (SHUFFLES, 1))
    traded[:, uniform] = rng.permuted(traded[:, uniform], axis=1)

    # The toss is whether a shuffle of the group's rows would keep its first two in order.
    sizes, signs = np.bincount(groups)[~uniform], np.ones_like(traded)
    order, first = rng.random((SHUFFLES, sizes.sum())), sizes.cumsum() - sizes
    signs[:, ~uniform] = np.sign(order[:, first + 1] - order[:, first])
    return torch.from_numpy(traded[:, groups] + signs[:, groups] * (own - share[groups])).float()


def right_by_luck(guesses: Bool[Tensor, "candidate unit example"], shuffled: Shuffled) -> Tensor:
    """How many labels each [unit, shuffle] gets right. Where the real ones chose an epoch, luck does too."""
    signs, wrong_if_silent = 2 * shuffled.T - 1, shuffled.sum(dim=1)
    gained = torch.stack([candidate.float() @ signs for candidate in guesses]).amax(dim=0)
    return len(signs) - wrong_if_silent + gained


def luck_level(accuracy: Float[Tensor, "unit shuffle"], cross_validated: bool) -> float:
    """The accuracy that the best unit exceeds on at most `FALSE_ALARMS` of the shuffles."""
    if cross_validated:
        # Two examples in different folds each help to predict the other, so a chance likeness counts twice.
        # For a linear learner that doubles the variance, which fixed predictions do not show.
        mean = accuracy.mean(dim=1, keepdim=True)
        accuracy = mean + math.sqrt(2) * (accuracy - mean)
    best = accuracy.amax(dim=0).sort(descending=True).values
    return min(1.0, best[round(FALSE_ALARMS * (SHUFFLES + 1)) - 1].item())


def level_of_search(guesses: Bool[Tensor, "candidate example"], examples: pd.DataFrame, seed: int) -> float:
    """The luck level of the best of cross-validated `guesses`, judged by their mean accuracy over the sets.

    Labels stay in their `topic`, or a lucky guess at each topic's commoner label would pass for skill.
    """
    rng, labels = np.random.default_rng(seed), torch.tensor(examples["label"].to_numpy(np.float32))
    shuffled = labels.new_empty(SHUFFLES, len(labels))
    for at in examples.groupby(examples.groupby("group")["topic"].transform("first")).indices.values():
        shuffled[:, at] = shuffled_labels(labels[at], examples["group"].to_numpy()[at], rng)
    sets = examples.groupby("set").indices.values()
    accuracy = torch.stack([right_by_luck(guesses[None, :, at], shuffled[:, at]) / len(at) for at in sets])
    return luck_level(accuracy.mean(dim=0), cross_validated=True)


def random_halves(groups: Groups, rng: np.random.Generator) -> Float[Tensor, "example side"]:
    """Ways to halve the groups: 1 for the examples of each first half, and then for those of each second."""
    names, groups = np.unique(groups, return_inverse=True)
    first = rng.permuted(np.tile(np.arange(len(names)) % 2, (HALVINGS, 1)), axis=1)[:, groups]
    return torch.from_numpy(np.concatenate([first, 1 - first]).T).float()


def agreement(right: Float[Tensor, "unit side"], loss: Float[Tensor, "unit side"]) -> Float[Tensor, " k"]:
    """For every K from 1 up, the mean share of the top K units that a half and the other half both choose."""
    units = len(right)
    # Equal units come in a random order, or every half would seem to agree on the first of them.
    chance = np.random.default_rng(0).random(right.shape)
    ranks = np.lexsort((chance, loss.numpy(), -right.numpy()), axis=0).argsort(axis=0)
    joins_both_at = np.maximum(*np.split(ranks, 2, axis=1))
    shared = np.bincount(joins_both_at.ravel(), minlength=units).cumsum() / HALVINGS
    return torch.from_numpy(shared / np.arange(1, units + 1)).float()
