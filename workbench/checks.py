"""Checks on users' vectors and settings."""

import math
from collections.abc import Iterable, Sequence
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor


class NotApplicable(ValueError):
    """A control or a method that cannot be had for this input. A study reports it as skipped, and goes on."""


def checked_tensor(values: Any, *axes: str) -> Tensor:
    try:
        tensor = torch.as_tensor(values)
    except (RuntimeError, TypeError) as error:
        raise ValueError(f"A {type(values).__name__} is no vector; give a tensor of numbers.") from error
    if tensor.ndim != len(axes) or tensor.numel() == 0:
        raise ValueError(f"The vector has shape {list(tensor.shape)}; give one of shape [{', '.join(axes)}].")
    if not tensor.isfinite().all():
        raise ValueError("The vector holds NaN or infinity; give finite numbers.")
    return tensor if tensor.is_floating_point() else tensor.float()


def check_size(vector: Tensor, shape: Sequence[int]) -> None:
    if tuple(vector.shape) != tuple(shape):
        raise ValueError(
            f"The vector has shape {list(vector.shape)} but this model needs {list(shape)}; "
            "it has the wrong width or comes from another model, so make one for this model."
        )


def checked_heads(
    pairs: Iterable[Sequence[int]], layers: float = math.inf, heads: float = math.inf
) -> list[tuple[int, int]]:
    """Each (layer, head) once. Where the number of `layers` is known, a negative one counts from the end."""

    def from_start(layer: int) -> int:
        return layer + int(layers) if -math.inf < -layers <= layer < 0 else layer

    try:
        chosen = list(dict.fromkeys((from_start(int(layer)), int(head)) for layer, head in pairs))
    except (OverflowError, TypeError, ValueError):
        chosen = []
    if not chosen:
        raise ValueError("No heads were given; give a list of (layer, head) pairs, such as [(2, 5)].")
    for layer, head in chosen:
        if not (0 <= layer < layers and 0 <= head < heads):
            raise ValueError(f"The model has no head {head} in layer {layer}; both count from 0.")
    return chosen


def check_choice(name: str, value: Any, choices: Iterable[Any]) -> None:
    if value not in (known := list(choices)):
        raise ValueError(f"{name}={value!r} is unknown; use one of {known}.")


def check_type(name: str, value: Any, kind: Any, advice: str) -> None:
    if not isinstance(value, kind):
        raise ValueError(f"{name} cannot be a {type(value).__name__}; {advice}.")


def check_count(name: str, value: Any, least: int = 1, most: int = 2**63 - 1) -> None:
    if not isinstance(value, Integral) or value < least:
        raise ValueError(f"{name}={value!r} is not allowed; give a whole number of {least} or more.")
    if int(value) > most:
        raise ValueError(f"{name}={value!r} is too many; give {most} or fewer.")


def check_positive(name: str, value: Any) -> None:
    if not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise ValueError(f"{name}={value!r} is not allowed; give a finite number above 0.")


def check_seed(seed: Any) -> None:
    if not isinstance(seed, Integral) or not 0 <= int(seed) < 2**63:
        raise ValueError(f"seed={seed!r} is not allowed; give a whole number from 0 up.")


def checked_layer(layer: Any, layers: int) -> int:
    """A layer of a model that has `layers`. A negative one counts from the end."""
    if not isinstance(layer, Integral) or not -layers <= int(layer) < layers:
        raise ValueError(f"The model has no layer {layer!r}; use 0 to {layers - 1}, or -1 for the last.")
    return int(layer) % layers


def checked_layers(chosen: Any, layers: int) -> list[int]:
    """Each once, in order."""
    if not isinstance(chosen, Iterable) or not (found := {checked_layer(layer, layers) for layer in chosen}):
        raise ValueError(f"layers={chosen!r} is not a list of layers; give one, such as [10, 11, 12].")
    return sorted(found)


def check_strengths(strengths: Any) -> None:
    if not isinstance(strengths, Sequence) or not strengths:
        raise ValueError("There are no strengths to choose among; give a list, such as [0.5, 1, 2].")
    for strength in strengths:
        check_positive("strength", strength)


def check_between(name: str, value: Any, low: float, high: float) -> None:
    if not isinstance(value, Real) or not low <= float(value) < high:
        raise ValueError(f"{name}={value!r} is not allowed; give a number from {low:g} to below {high:g}.")
