"""Shifts that know nothing of the concept, or only part of it. Each is at alpha = 1."""

import numpy as np
import torch
import torch.nn.functional as F

from workbench.hooks import HeadShift
from workbench.probes import Activations, Tokens
from workbench.probes.directions import Heads, unit_shift


def generator(activations: Activations, seed: int) -> np.random.Generator:
    """Follows the examples too, so that each fold gets its own draw."""
    return np.random.default_rng([seed, int(activations.fingerprint, 16)])


def random_heads(activations: Activations, k: int, rng: np.random.Generator) -> Heads:
    layers, heads, _ = activations.shape
    return [divmod(int(index), heads) for index in rng.choice(layers * heads, k, replace=False)]


def random_directions(
    activations: Activations, heads: Heads, rho: Tokens, rng: np.random.Generator
) -> HeadShift:
    """Gaussian directions, each scaled by the activations' spread along it."""
    theta = F.normalize(torch.from_numpy(rng.standard_normal(activations.shape)).float(), dim=-1)
    return unit_shift(activations, heads, theta, rho, method="random directions")
