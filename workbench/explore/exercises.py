"""The lessons' exercises check themselves. A failed check explains itself and the notebook goes on."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

PASSED, WRONG, NOT_YET = "✓ Right", "✗ Not right", "… Not yet"
UNUSABLE = "The check cannot use your function's result; does it return what its docstring says?"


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
        if isinstance(error, NameError) or _is_the_students(error):
            print(f"{WRONG}: exercise {number} raised {type(error).__name__}: {error}")
        else:
            print(f"{WRONG}: exercise {number}. {UNUSABLE}")
    else:
        print(f"{PASSED}: exercise {number}.")


def _is_the_students(error: Exception) -> bool:
    """Whether it arose in a function of the notebook, and not in the check's own lines."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    names = [each.f_code.co_name for each in frames if each.f_globals.get("__name__") == "__main__"]
    return any(name.isidentifier() for name in names)  # a cell's own frames are "<module>" and the like


def toy_stands_in(real: str) -> None:
    """Say that a cell's output is the toy's, where the lesson's text is about the model named `real`."""
    print(f"The toy and its own data stand in for {real}, so what the text says of that model need not hold.")


def expect(condition: Any, hint: str) -> None:
    """Fail the exercise unless `condition` holds. The student then reads the `hint`."""
    if not condition:
        raise WrongAnswerError(hint)


def expect_close(found: Any, expected: Any, hint: str, tolerance: float = 1e-3) -> None:
    """Fail with `hint` unless `found` has the shape of `expected`, and its numbers within `tolerance`."""
    expect(found is not None, "Your function gave None; does it return its result?")
    expected = torch.as_tensor(expected).detach().cpu().double()
    try:
        found = torch.as_tensor(found).detach().cpu().double()
    except (TypeError, ValueError, RuntimeError):
        wanted = f"one tensor of shape {list(expected.shape)}" if expected.ndim else "one number"
        raise WrongAnswerError(f"Your function gave a {type(found).__name__}; return {wanted}.") from None
    expect(
        found.shape == expected.shape, f"The shape is {list(found.shape)}, not {list(expected.shape)}. {hint}"
    )
    error = (found - expected).abs().max()
    expect(error <= tolerance, f"The values are off by up to {error:.3g}. {hint}")
