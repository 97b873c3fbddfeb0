"""What every intervention is, and how several combine."""

import math
import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any, Self
from weakref import WeakSet

import pandas as pd

from workbench.data.prompt import Prompted
from workbench.hooks.functions import Mask
from workbench.origin import check_origin

Hooks = list[tuple[str | Callable[[str], bool], Callable[..., Any]]]

# Each rule's first changed position, counted from the last prompt token c, and its meaning.
STARTS: dict[str, tuple[float, str]] = {
    "all": (-math.inf, "everywhere"),
    "c-2": (-2, "two before the last prompt token, as in NL-ITI's code"),
    "last": (0, "the last prompt token"),
    "c+2": (2, "the second answer token, as in ITI's code"),
}
_warned: "WeakSet[Intervention]" = WeakSet()


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Intervention(Prompted):
    """A change to a model's activations. Scale one with `*`, negate it with `-`, combine two with `+`."""

    start: str = "all"
    provenance: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.start not in STARTS:
            raise ValueError(f"start={self.start!r} is not a position rule; use one of {list(STARTS)}.")

    def hooks(self, mask: Mask = None) -> Hooks:
        """`fwd_hooks` for `model.run_with_hooks` or `model.hooks`."""
        raise NotImplementedError

    def check_shape(self, cfg: Any) -> None:
        """Raise a ValueError unless this fits a model with the TransformerLens config `cfg`."""
        raise NotImplementedError

    def _scaled(self, factor: float) -> Self:
        raise ValueError(f"A {type(self).__name__} has no strength to scale; use it as it is.")

    @property
    def parts(self) -> Sequence["Intervention"]:
        return [self]

    def starting(self, start: str) -> Self:
        """A copy that follows another position rule."""
        return replace(self, start=start)

    def apply(self, model: Any) -> AbstractContextManager[Any]:
        """A `with` block in which every use of `model` is changed, at every position."""
        self.check(model)
        return model.hooks(fwd_hooks=self.hooks())

    def check(self, model: Any) -> None:
        """Raise a ValueError if this has the wrong shape for `model`, or was fitted on another one."""
        for part in self.parts:
            part.check_shape(model.cfg)
            check_origin(part.provenance, model, f"This {type(part).__name__}")

    def warn_of_format(self, chat: bool) -> None:
        """Warn, once, if this was fitted in the other format than it is used in, which is chat if `chat`."""
        fitted = [part for part in self.parts if part.prompt and part.prompt.chat != chat]
        if any(part not in _warned for part in fitted):
            _warned.update(fitted)
            used, other = ("in chat", "on plain text") if chat else ("on plain text", "in chat")
            warnings.warn(
                f"This intervention was fitted {other} and is used {used}, where it may do something else; "
                "fit and use it with the same prompt.",
                stacklevel=3,
            )

    def __mul__(self, factor: float) -> Self:
        if not isinstance(factor, Real) or not math.isfinite(factor):
            raise ValueError(f"An intervention is scaled by a finite number, not by {factor!r}.")
        scale = self.provenance.get("scaled_by", 1.0) * float(factor)
        return replace(self._scaled(float(factor)), provenance=self.provenance | {"scaled_by": scale})

    __rmul__ = __mul__

    def __neg__(self) -> Self:
        return self * -1

    def __add__(self, other: "Intervention") -> "Combined":
        if not isinstance(other, Intervention):
            return NotImplemented
        return Combined([*self.parts, *other.parts])

    def __sub__(self, other: "Intervention") -> "Combined":
        return self + -other

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.describe()}, start={self.start!r}: {STARTS[self.start][1]})"


@dataclass(frozen=True, eq=False, repr=False)
class Combined(Intervention):
    """Several interventions, in order. Each keeps its own start; `.start` is the earliest."""

    members: Sequence[Intervention]

    def __post_init__(self) -> None:
        if not self.members:
            raise ValueError("There is nothing to combine; give at least one intervention.")
        object.__setattr__(self, "start", min((part.start for part in self.parts), key=STARTS.__getitem__))

    @property
    def parts(self) -> Sequence[Intervention]:
        return [part for member in self.members for part in member.parts]

    def hooks(self, mask: Mask = None) -> Hooks:
        return [hook for part in self.parts for hook in part.hooks(mask)]

    def starting(self, start: str) -> Self:
        return replace(self, members=[part.starting(start) for part in self.parts])

    def _scaled(self, factor: float) -> Self:
        return replace(self, members=[part * factor for part in self.parts])

    def describe(self) -> str:
        return " + ".join(type(part).__name__ for part in self.parts)

    def to_frame(self) -> pd.DataFrame:
        rows = [(type(part).__name__, part.describe(), part.start) for part in self.parts]
        return pd.DataFrame(rows, columns=["kind", "what", "start"])
