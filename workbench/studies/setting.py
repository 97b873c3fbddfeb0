"""One cell of a study: a method and its settings."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from workbench.checks import check_positive
from workbench.evaluate.generations import name_of
from workbench.methods.contract import Method
from workbench.model.classes import Model

STRENGTHS = ("kl", "alpha")
OFFERED = ("text", "prompt", "seed", "activations", "once")  # to every method that names them
SUPPLIED = (*OFFERED, "start", "primer", "chat", "system")  # by the study, and not by a cell


@dataclass(frozen=True, eq=False)
class Setting:
    method: Method
    values: Mapping[str, Any] = field(default_factory=dict)
    """The method's settings, and the strength: `kl` or `alpha`."""
    linear: bool = False
    """Whether the method's strength only scales its result, so that one fit at alpha 1 serves every cell."""
    fits: type | None = None
    """The one kind of data that the method takes, if it does not take both."""
    check: Callable[[Model, dict[str, Any]], dict[str, Any]] | None = None
    """Refuses bad settings before any work, and returns those whose defaults depend on the model."""

    @classmethod
    def of(cls, method: Method, **values: Any) -> "Setting":
        """The keywords of a `functools.partial` become settings."""
        if not callable(method):
            raise ValueError(f"method={method!r} is not a function; give method(model, train, **settings).")
        if isinstance(method, partial) and not method.args:
            return cls.of(method.func, **method.keywords | values)
        return cls(method, values)

    @property
    def name(self) -> str:
        return name_of(self.method)

    @property
    def kl(self) -> float | None:
        return self.values.get("kl")

    @property
    def alpha(self) -> float | None:
        return self.values.get("alpha")

    @cached_property
    def parameters(self) -> dict[str, inspect.Parameter]:
        """Those that the method names, after the model and the data."""
        found = list(inspect.signature(self.method).parameters.values())[2:]
        return {each.name: each for each in found if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)}

    def sets(self, strength: str) -> bool:
        """Whether the method is given this strength. Otherwise the study scales what it returns."""
        return strength in self.parameters and not self.linear

    def but(self, **values: Any) -> "Setting":
        """A copy with other values."""
        return replace(self, values={**self.values, **values})

    def without(self, *names: str) -> tuple["Setting", dict[str, Any]]:
        """A copy that lacks these values, and those of them that it had."""
        rest = {name: value for name, value in self.values.items() if name not in names}
        return replace(self, values=rest), {name: self.values[name] for name in self.values.keys() - rest}

    def checked(self, model: Model) -> "Setting":
        """The same setting with its defaults and numbers spelled one way, so that equal cells are equal."""
        own = {name: each for name, each in self.parameters.items() if name not in (*SUPPLIED, *STRENGTHS)}
        kinds = [each.kind for each in inspect.signature(self.method).parameters.values()]
        unknown = [name for name in self.values if name not in (*self.parameters, *STRENGTHS)]
        if unknown and (self.linear or inspect.Parameter.VAR_KEYWORD not in kinds):
            raise ValueError(f"{self.name} has no {unknown[0]!r}; its settings are {[*own, *STRENGTHS]}.")
        values = {name: own[name].default for name in own if isinstance(own[name].default, int | float | str)}
        for name, value in (dict(self.values) | self._strength()).items():
            if value is not None or name not in STRENGTHS:
                values[name] = value.item() if isinstance(value, np.generic) else value
        for name, each in self.parameters.items():
            if each.default is each.empty and name not in (*values, *OFFERED, "kl", "judge"):
                raise ValueError(f"{self.name} needs {name}=; give it, or bind it with functools.partial.")
        return replace(self, values=values | (self.check(model, values) if self.check else {}))

    def _strength(self) -> dict[str, float]:
        if self.kl is not None:
            check_positive("kl", self.kl)
        if self.sets("alpha"):  # the method's own, whatever it means
            return {}
        if self.kl is not None and self.alpha is not None:
            raise ValueError("A cell has one strength; give either kl or alpha.")
        if self.kl is None and self.sets("kl"):
            raise ValueError(f"{self.name} works to a KL; give kl, not alpha.")
        if self.alpha not in (None, 0):
            check_positive("alpha", self.alpha)
        given = [name for name in STRENGTHS if self.values.get(name) is not None]
        return {name: float(f"{self.values[name]:.10g}") for name in given}

    def grid(self, **choices: Any) -> list["Setting"]:
        """A copy for every combination of the given values. Each is one value or a list of them."""
        cells = [self]
        for name, given in choices.items():
            single = isinstance(given, str | Mapping | Tensor | pd.DataFrame) or not np.iterable(given)
            if not (values := [given] if single else list(given)):
                raise ValueError(f"The grid's list for {name} is empty; give at least one value.")
            cells = [cell.but(**{name: value}) for cell in cells for value in values]
        return cells

    def shown(self) -> dict[str, Any]:
        """The settings as a table or a saved file can hold them."""
        return {name: _shown(value) for name, value in self.values.items()}

    def in_words(self) -> str:
        strength = f"KL {self.kl:g}" if self.alpha is None else f"alpha {self.alpha:g}"
        return f"K {self.values['k']}, {strength}" if "k" in self.values else strength

    def _identity(self) -> tuple[Any, ...]:
        values = [
            (name, repr(value if _is_plain(value) else id(value))) for name, value in self.values.items()
        ]
        return id(self.method), *sorted(values)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Setting) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return isinstance(value, int | float | str | None)


def _shown(value: Any) -> Any:
    if _is_plain(value):
        return value
    if callable(value):
        return name_of(value)
    return type(value).__name__ if type(value).__repr__ is object.__repr__ else f"{value!r:.60}"
