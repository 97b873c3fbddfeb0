"""What the trained methods share."""

from numbers import Real
from typing import Any


def check_between(name: str, value: Any, low: float, high: float) -> None:
    """Refuse a setting at which training would overflow or stand still.

    Args:
        name: the setting's name.
        value: what the user gave.
        low: the least value that is allowed.
        high: the values from here up are refused.
    """
    if not isinstance(value, Real) or not low <= float(value) < high:
        raise ValueError(f"{name}={value!r} is not allowed; give a number from {low:g} to below {high:g}.")
