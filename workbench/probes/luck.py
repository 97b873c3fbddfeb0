"""What the best of many probes scores by luck, and how far their ranking can be trusted.

A probe has not seen the held-out labels. So if the activations say nothing of them, shuffled ones are as
likely as the real ones to match its predictions, and the test needs no second fit. Taking the best unit on
each shuffle allows for how many units there are, and for how alike they are (the max-statistic test).
"""

import math

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

SHUFFLES = 499
FALSE_ALARMS = 0.05  # the share of maps of noise that may have any unit above luck
HALVINGS = 50


def shuffled_labels(
    labels: Float[Tensor, " example"], groups: Int[np.ndarray, " example"], rng: np.random.Generator
) -> Float[Tensor, "shuffle example"]:
    """Labels change places within their group. Groups of one label each trade that label among themselves."""
    own, groups = labels.numpy(), np.unique(groups, return_inverse=True)[1]
    share = np.bincount(groups, own) / np.bincount(groups)
    uniform = (share == 0) | (share == 1)
    traded = np.tile(share.astype(own.dtype), (SHUFFLES, 1))
    traded[:, uniform] = rng.permuted(traded[:, uniform], axis=1)

    shuffled = traded[:, groups]
    mixed = np.flatnonzero(~uniform[groups])
    mixed = mixed[groups[mixed].argsort(kind="stable")]
    shuffled[:, mixed] = own[mixed][(groups[mixed] + rng.random((SHUFFLES, len(mixed)))).argsort(axis=1)]
    return torch.from_numpy(shuffled)


def right_by_luck(
    guesses: Bool[Tensor, "candidate unit example"], shuffled: Float[Tensor, "shuffle example"]
) -> Float[Tensor, "unit shuffle"]:
    """How many shuffled labels each unit gets right.

    An MLP's epoch is chosen on these examples, so luck too may choose among the candidates.
    """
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


def random_halves(
    groups: Int[np.ndarray, " example"], rng: np.random.Generator
) -> Float[Tensor, "example side"]:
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
