"""A method is a function, `method(model, train, **settings) -> Intervention`. See docs/adding-a-method.md."""

import math
from collections.abc import Callable
from dataclasses import replace
from numbers import Real
from typing import Any, TypeVar

from workbench.checks import check_positive
from workbench.data import Prompt
from workbench.evaluate.drift import Text
from workbench.evaluate.strength import Scalable, at_kl, scaled
from workbench.hooks import Intervention
from workbench.model.classes import Model

Method = Callable[..., Intervention]
Check = Callable[[Model, dict[str, Any]], dict[str, Any]]
"""Refuses bad settings before any work, and gives those that depend on the model their values."""

M = TypeVar("M", bound=Method)

DEFAULT_KL = 0.4
SCALED: dict[Any, Check] = {}


def scales_last(check: Check) -> Callable[[M], M]:
    """Mark a method that ends in `with_strength`. A study fits it once, and scales it for every cell."""

    def mark(method: M) -> M:
        SCALED[method] = check
        return method

    return mark


def with_strength(
    model: Model, unit: Scalable, alpha: float | None, kl: float | None, text: Text
) -> Scalable:
    check_strength(alpha, kl)
    if alpha is None:
        return at_kl(model, unit, DEFAULT_KL if kl is None else kl, text=text)
    return scaled(unit, alpha)


def check_strength(alpha: float | None, kl: float | None) -> None:
    if alpha is not None and kl is not None:
        raise ValueError("Both alpha and kl were given; the one sets the other, so give only one.")
    if alpha is not None and not (isinstance(alpha, Real) and math.isfinite(alpha)):
        raise ValueError(f"alpha={alpha!r} is not allowed; give a finite number.")
    if kl is not None:
        check_positive("kl", kl)


def reading_prompt(prompt: Prompt | None, primed: bool) -> Prompt:
    """The papers read their examples with no primer, and put it only before the questions that they score."""
    return Prompt.of(prompt) if primed else replace(Prompt.of(prompt), primer=None)
