"""Lets a study answer for the costly steps that its methods call, so that its cells share them."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

Keeper = Callable[[Callable[..., Any], dict[str, Any]], Any]
"""Given a step and all its arguments by name, returns its result."""

_keeper: ContextVar[Keeper | None] = ContextVar("keeper", default=None)


@contextmanager
def remembering(keeper: Keeper | None) -> Iterator[None]:
    """Within this block, `keeper` answers every call of a `remembered` step."""
    earlier = _keeper.set(keeper)
    try:
        yield
    finally:
        _keeper.reset(earlier)


def remembered(step: Callable[P, T]) -> Callable[P, T]:
    """Mark a step whose result depends on its arguments alone. Outside a study it simply runs."""

    @wraps(step)
    def call(*args: P.args, **keywords: P.kwargs) -> T:
        if (keeper := _keeper.get()) is None:
            return step(*args, **keywords)
        bound = inspect.signature(step).bind(*args, **keywords)
        bound.apply_defaults()
        return keeper(step, dict(zip(bound.arguments, bound.args, strict=False)) | bound.kwargs)

    return call
