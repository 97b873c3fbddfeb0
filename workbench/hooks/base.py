"""What every intervention is, and how several combine."""

import copy
import inspect
import math
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import KW_ONLY, dataclass, field, is_dataclass, replace
from functools import partial
from itertools import groupby
from numbers import Real
from typing import Any, ClassVar, Literal, Protocol, Self
from weakref import WeakValueDictionary

import numpy as np
import pandas as pd
from jaxtyping import Float
from torch import Tensor

from workbench.checks import NotApplicable
from workbench.data.prompt import Prompt
from workbench.hooks.functions import Mask, confined
from workbench.origin import check_origin
from workbench.result import Result

Hooks = list[tuple[str | Callable[[str], bool], Callable[..., Any]]]

# Each rule's first changed position, counted from the last prompt token c, and its meaning.
STARTS: dict[str, tuple[float, str]] = {
    "all": (-math.inf, "everywhere"),
    "c-2": (-2, "two before the last prompt token, as in NL-ITI's code"),
    "last": (0, "the last prompt token"),
    "c+2": (2, "the second answer token, as in ITI's code"),
}
_warned: "WeakValueDictionary[int, Intervention]" = WeakValueDictionary()  # by id: a dataclass may not hash


class HeadOutputs(Protocol):
    """What a control needs to know of the heads' outputs on the training examples."""

    def sigma(self, theta: Float[Tensor, "layer head d_head"]) -> Float[Tensor, "layer head"]: ...

    def shift(self, heads: list[tuple[int, int]]) -> Float[Tensor, "layer head d_head"]: ...

    def means(self) -> Float[Tensor, "layer head d_head"] | None: ...

    def other_heads(self, count: int, rng: np.random.Generator) -> list[tuple[int, int]]: ...


class Intervention(Result):
    """A change to a model's activations. Scale one with `*`, negate it with `-`, combine two with `+`.

    A subclass needs only `hooks`, and may be a plain class or a dataclass. docs/passes.md has the contract.

    Args:
        start: the first position that `score` and `generate` change: "all", "c-2", "last" or "c+2".
        provenance: how it was made. A hand-made one has none.
    """

    start: str = "all"
    provenance: dict[str, Any]
    prompt: Prompt | None = None
    seen: Sequence[str] = ()
    retention: Any = None
    pointwise: ClassVar[bool] = False
    """A promise that the hooks treat each position on its own, which lets texts share their work."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        self = super().__new__(cls)
        vars(self)["provenance"] = {}  # here, because a subclass need not call __init__
        return self

    def __init__(self, *, start: str | None = None, provenance: dict[str, Any] | None = None) -> None:
        self.start, self.provenance = self.start if start is None else start, provenance or {}
        _check_start(self.start)

    def __post_init__(self) -> None:
        _check_start(self.start)

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        # What holds for a parent's hooks says nothing of new ones.
        for name in ("pointwise", "randomised", "at_random_heads"):
            nearest = next(base for base in cls.__mro__ if {"hooks", name} & vars(base).keys())
            if name not in vars(nearest):
                setattr(cls, name, vars(Intervention)[name])
        # Fields inherited from a dataclass would force every subclass to be frozen, or none to be.
        if not is_dataclass(cls):
            own = inspect.get_annotations(cls)
            marker = {} if KW_ONLY in own.values() else {"_": KW_ONLY}
            cls.__annotations__ = own | marker | {"start": str, "provenance": dict[str, Any]}
            if "provenance" not in vars(cls):
                cls.provenance = field(default_factory=dict)

    def hooks(self, mask: Mask = None) -> Hooks:
        """`fwd_hooks` for `model.run_with_hooks` or `model.hooks`.

        Args:
            mask: the positions to change, by default all. A subclass may leave this parameter out.
        """
        raise ValueError(f"A {type(self).__name__} has no hooks; give it a method hooks() that lists them.")

    def hooks_at(self, mask: Mask) -> Hooks:
        """`hooks(mask)`, whether or not this class's `hooks` takes a mask.

        Args:
            mask: the positions to change, or None for all.
        """
        parameters = inspect.signature(self.hooks).parameters
        if parameters:
            return _checked_hooks(self.hooks(mask=mask) if "mask" in parameters else self.hooks(mask))
        hooks = _checked_hooks(self.hooks())
        if mask is None:
            return hooks
        return [(where, partial(confined, function=function, mask=mask)) for where, function in hooks]

    def check_shape(self, cfg: Any) -> None:
        """Raise a ValueError unless this fits a model. By default any model will do.

        Args:
            cfg: the model's TransformerLens config.
        """

    def describe(self) -> str:
        """What is changed, in one line."""
        return "its own hooks"

    def to_frame(self) -> pd.DataFrame:
        """One row for each part."""
        rows = [(type(part).__name__, part.describe(), part.start) for part in self.parts]
        return pd.DataFrame(rows, columns=["kind", "what", "start"])

    def _scaled(self, factor: float) -> Self:
        raise NotApplicable(f"This {type(self).__name__} has no strength to scale; use it as it is.")

    @property
    def scalable(self) -> bool:
        """Whether it has a strength that `*` can change."""
        try:
            self * 1
        except NotApplicable:
            return False
        return True

    def randomised(self, rng: np.random.Generator, outputs: HeadOutputs | None = None) -> Self:
        """The same change in the same places, but in random directions: a control.

        Args:
            rng: draws the directions.
            outputs: with these, each head's length follows the spread of its outputs, as ITI's does.
        """
        raise NotApplicable(f"This {type(self).__name__} has no directions that could be drawn at random.")

    def at_random_heads(self, rng: np.random.Generator, outputs: HeadOutputs) -> Self:
        """The same kind of change at as many heads, drawn at random: a control.

        Args:
            rng: draws the heads.
            outputs: gives the new heads their own directions, or their means.
        """
        raise NotApplicable(f"This {type(self).__name__} has no heads that could be drawn at random.")

    @property
    def rejected(self) -> bool:
        """Whether `kl_filter` found that it, or a part of it, damages the model."""
        return any(each.retention and each.retention.rejected for each in (self, *self.parts))

    def _with(self, name: str, value: Any) -> Self:
        changed = copy.copy(self)
        object.__setattr__(changed, name, value)
        return changed

    @property
    def parts(self) -> Sequence["Intervention"]:
        """The interventions that were added up to make this one, or itself alone."""
        return [self]

    @property
    def acting(self) -> Sequence["Intervention"]:
        """The parts as their hooks run. In a sum, the ablations of strength 1 act as one, on their span."""
        parts = self.parts
        for kind in dict.fromkeys(type(part) for part in parts):
            parts = kind._joined(parts)
        return parts

    @classmethod
    def _joined(cls, parts: Sequence["Intervention"]) -> Sequence["Intervention"]:
        """A sum's parts, rearranged where those of this class would undo each other's work."""
        return parts

    def _before(self, tokens: int) -> "Intervention":
        """This part, for a text in which that many tokens follow the prompt. Most do not need to know."""
        return self

    def starting(self, start: str) -> Self:
        """The same change under another position rule.

        Args:
            start: "all", "c-2", "last" or "c+2".
        """
        _check_start(start)
        return self if start == self.start else self._with("start", start)

    def when(self, gate: Any) -> "Intervention":
        """The same change, but only on the prompts that `gate` picks. On the others the model is unchanged.

        Args:
            gate: a `Detector`, which picks where it scores above 0, or a function that takes the list of
                prompts and gives a true or a false for each. A function of one prompt works too. It is shown
                the user's own text: the prompt, question or statement, or a conversation's last user message.
        """
        parts = [Gated(part, gate) for part in self.parts]
        return parts[0] if len(parts) == 1 else Combined(parts, provenance=self.provenance)

    def picked(self, picks: Callable[[Any], bool] = lambda gate: True) -> "Intervention | None":
        """What is left to act on one prompt, with no gates. By default every gate is open.

        Args:
            picks: says of a gate whether it picks that prompt.
        """
        return self

    def recording(self, provenance: dict[str, Any]) -> Self:
        """A copy with another provenance. Unlike `dataclasses.replace`, it serves any subclass.

        Args:
            provenance: how it was made.
        """
        return self._with("provenance", provenance)

    def apply(self, model: Any) -> AbstractContextManager[Any]:
        """A `with` block in which every use of the model is changed, at every position.

        Args:
            model: a TransformerLens model.
        """
        self.check(model)
        return model.hooks(fwd_hooks=self.hooks_at(None))

    def check(self, model: Any) -> None:
        """Raise a ValueError if this has the wrong shape for the model, or was fitted on another one.

        Args:
            model: a TransformerLens model.
        """
        for part in self.parts:
            _check_start(part.start)
            part.check_shape(model.cfg)
            check_origin(part.provenance, model, f"This {type(part).__name__}")

    def warn_of_format(self, chat: bool) -> None:
        """Warn, once, if this was fitted in the other format than it is used in.

        Args:
            chat: whether it is used in the chat format.
        """
        fitted = [part for part in self.parts if part.prompt and part.prompt.chat != chat]
        if any(id(part) not in _warned for part in fitted):
            _warned.update({id(part): part for part in fitted})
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
        scaled = self._scaled(float(factor)).recording(self.provenance | {"scaled_by": scale})
        return scaled if factor == 1 else scaled._with("retention", None)

    __rmul__ = __mul__

    def __neg__(self) -> Self:
        return self * -1

    def __add__(self, other: Any) -> "Combined":
        if not isinstance(other, Result):
            return NotImplemented
        return Combined([*self.parts, *as_intervention(other).parts])

    def __sub__(self, other: Any) -> "Combined":
        return self + -as_intervention(other)

    def __repr__(self) -> str:
        notes = f"{', REJECTED' * self.rejected}, start={self.start!r}: {STARTS[self.start][1]}"
        return f"{type(self).__name__}({self.describe()}{notes})"


def direction_of(thing: Any) -> Any:
    """A detector's direction. Anything else is returned as it is."""
    return thing.direction if hasattr(thing, "score") and hasattr(thing, "direction") else thing


def as_intervention(thing: Any, reading: Literal["ablation", "addition"] | None = None) -> Intervention:
    """An intervention as it is, or the one that a direction, a cone, a subspace or a detector stands for.

    One that could be added at its layer, or ablated, is refused unless the caller has a `reading`.
    """
    name, found = type(thing).__name__, direction_of(thing)
    if isinstance(found, Intervention):
        return found
    if not hasattr(found, "ablation"):
        raise ValueError(
            f"A {name} is not an intervention; give a HeadShift, an Addition, an Ablation or a Direction."
        )
    if not hasattr(found, "addition"):
        return found.ablation()
    if reading is None and found.layer is not None:
        own = name.lower() + ("" if found is thing else ".direction")
        raise ValueError(
            f"This {name} could be added at layer {found.layer}, or ablated everywhere; give "
            f"{own}.addition() or {own}.ablation()."
        )
    return found.addition() if reading == "addition" else found.ablation()


def _checked_hooks(given: Any) -> Hooks:
    hooks: list[Any] = list(given) if isinstance(given, Iterable) else [given]
    for hook in hooks:
        paired = isinstance(hook, tuple | list) and len(hook) == 2
        if not (paired and (isinstance(hook[0], str) or callable(hook[0])) and callable(hook[1])):
            raise ValueError(f"hooks() gave {hook!r:.60}; return a list of (name or filter, function) pairs.")
    return hooks


def _check_start(start: Any) -> None:
    if start not in list(STARTS):
        raise ValueError(f"start={start!r} is not a position rule; use one of {list(STARTS)}.")


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class BuiltIn(Intervention):
    """The base of the package's own interventions, which are frozen."""

    start: str = "all"
    """The first position that `score` and `generate` change: "all", "c-2", "last" or "c+2"."""
    provenance: dict[str, Any] = field(default_factory=dict)
    """How it was made. A hand-made one has none."""
    prompt: Prompt | None = None
    """The format that it was fitted in."""
    seen: Sequence[str] = ()
    """Fingerprints of the prompts that it was fitted on, which tell seen prompts from unseen ones."""
    retention: Any = None
    """The `Retention` that `kl_filter` measured for it."""


@dataclass(frozen=True, eq=False, repr=False)
class Combined(BuiltIn):
    """Several interventions, in order. Each keeps its own start; `.start` is the earliest."""

    members: Sequence[Intervention]
    """The interventions, in the order in which their hooks run."""

    def __post_init__(self) -> None:
        if not self.members:
            raise ValueError("There is nothing to combine; give at least one intervention.")
        object.__setattr__(self, "members", [as_intervention(member) for member in self.members])
        object.__setattr__(self, "start", min((part.start for part in self.parts), key=STARTS.__getitem__))
        object.__setattr__(self, "seen", sorted({each for part in self.parts for each in part.seen}))
        prompts = (each.prompt for each in (self, *self.parts) if each.prompt is not None)
        object.__setattr__(self, "prompt", next(prompts, None))

    @property
    def parts(self) -> Sequence[Intervention]:
        return [part for member in self.members for part in member.parts]

    def hooks(self, mask: Mask = None) -> Hooks:
        opened = self if mask is None else self.picked() or self  # a mask stands for the gates
        return [hook for part in opened.acting for hook in part.hooks_at(mask)]

    def starting(self, start: str) -> Self:
        return replace(self, members=[part.starting(start) for part in self.parts])

    def _scaled(self, factor: float) -> Self:
        return replace(self, members=[part * factor for part in (self.parts if factor == 1 else self.acting)])

    def randomised(self, rng: np.random.Generator, outputs: HeadOutputs | None = None) -> Self:
        return replace(self, members=[part.randomised(rng, outputs) for part in self.parts], retention=None)

    def picked(self, picks: Callable[[Any], bool] = lambda gate: True) -> Intervention | None:
        parts = [own for part in self.parts if (own := part.picked(picks)) is not None]
        return replace(self, members=parts) if parts else None

    def describe(self) -> str:
        kinds = [(kind, len(list(run))) for kind, run in groupby(type(part).__name__ for part in self.parts)]
        return " + ".join(
            f"{count} × {kind}" if count > 2 else " + ".join([kind] * count) for kind, count in kinds
        )


@dataclass(frozen=True, eq=False, repr=False)
class Gated(BuiltIn):
    """An intervention that acts only on the prompts that a gate picks. `.when(gate)` makes one."""

    inner: Intervention
    """What acts there."""
    gate: Any
    """A `Detector`, or a function of the prompts."""

    def __post_init__(self) -> None:
        if not (callable(self.gate) or hasattr(self.gate, "score")):
            raise ValueError(
                f"A {type(self.gate).__name__} is not a gate; give a Detector or a function of the prompts."
            )
        object.__setattr__(self, "inner", as_intervention(self.inner))
        for name in ("start", "provenance", "prompt", "seen"):
            object.__setattr__(self, name, getattr(self.inner, name))
        object.__setattr__(self, "retention", self.retention or self.inner.retention)

    def hooks(self, mask: Mask = None) -> Hooks:
        if mask is None:
            raise ValueError(
                "A gated intervention needs a mask, since a hook cannot see the prompts; give it to "
                "wb.score or wb.generate, or call .hooks(mask) with the rows that the gate picks."
            )
        return self.inner.hooks_at(mask)

    def picked(self, picks: Callable[[Any], bool] = lambda gate: True) -> Intervention | None:
        return self.inner.picked(picks) if picks(self.gate) else None

    def starting(self, start: str) -> Self:
        return replace(self, inner=self.inner.starting(start))

    def check_shape(self, cfg: Any) -> None:
        self.inner.check_shape(cfg)

    def _scaled(self, factor: float) -> Self:
        return replace(self, inner=self.inner * factor)

    def randomised(self, rng: np.random.Generator, outputs: HeadOutputs | None = None) -> Self:
        return replace(self, inner=self.inner.randomised(rng, outputs), retention=None)

    def describe(self) -> str:
        gate = getattr(self.gate, "__name__", type(self.gate).__name__)
        return f"{type(self.inner).__name__}({self.inner.describe()}) when {gate}"
