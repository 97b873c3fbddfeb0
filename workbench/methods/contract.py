"""A method is a function, `method(model, train, **settings)`. See docs/adding-a-method.md."""

import math
from collections.abc import Callable
from dataclasses import replace
from numbers import Real
from typing import Any

from workbench.checks import check_positive
from workbench.data import Prompt
from workbench.evaluate.drift import Text
from workbench.evaluate.strength import Scalable, at_kl, scaled
from workbench.model.classes import Model

Method = Callable[..., Any]
"""It returns an intervention, or a direction or a cone."""

Once = Callable[..., Any]
"""`once(step, *args, **keywords)` calls `step`. A study's own keeps the result for its other cells."""

DEFAULT_KL = 0.4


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


def reading_prompt(prompt: Prompt | None, primed: bool = False) -> Prompt:
    """The papers read their examples with no primer, and put it only before the questions that they score."""
    return Prompt.of(prompt) if primed else replace(Prompt.of(prompt), primer=None)
