"""The lessons' exercises check themselves. A failed check explains itself and the notebook goes on."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

PASSED, WRONG, NOT_YET = "✓ Right", "✗ Not right", "… Not yet"


class WrongAnswerError(Exception):
    pass


@contextmanager
def exercise(number: int) -> Iterator[None]:
    """Run the checks of the lesson's exercise with this `number`, and print one line on how they went."""
    try:
        yield
    except NotImplementedError:
        print(f"{NOT_YET}: write exercise {number} in the cell above, then run both cells again.")
    except WrongAnswerError as error:
        print(f"{WRONG}: exercise {number}. {error}")
    except Exception as error:
        print(f"{WRONG}: exercise {number} raised {type(error).__name__}: {error}")
    else:
        print(f"{PASSED}: exercise {number}.")


def expect(condition: Any, hint: str) -> None:
    """Fail the exercise unless `condition` holds. The student then reads the `hint`."""
    if not condition:
        raise WrongAnswerError(hint)


def expect_close(found: Any, expected: Any, hint: str, tolerance: float = 1e-3) -> None:
    """Fail with `hint` unless `found` has the shape of `expected`, and its numbers within `tolerance`."""
    expect(found is not None, "Your function gave None; does it return its result?")
    found, expected = (torch.as_tensor(each).detach().cpu().double() for each in (found, expected))
    expect(
        found.shape == expected.shape, f"The shape is {list(found.shape)}, not {list(expected.shape)}. {hint}"
    )
    error = (found - expected).abs().max()
    expect(error <= tolerance, f"The values are off by up to {error:.3g}. {hint}")
