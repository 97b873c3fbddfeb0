"""All the code and data that a value can reach, so that an edited method is never served its old results."""

import dataclasses
import enum
import functools
import re
import sys
import sysconfig
import types
from collections.abc import Mapping, Set
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import pandas as pd
import torch

from workbench.storage.cache import digest

UNKNOWN = "unknown"
MOST_PLACES = 20_000
PLAIN = (
    types.NoneType,
    int,
    float,
    complex,
    str,
    bytes,
    range,
    slice,
    PurePath,
    re.Pattern,
    enum.Enum,
    np.generic,
)
TORCH_PLAIN = (torch.dtype, torch.device)
LIBRARIES = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    str(Path(__file__).parents[1]),
)


def dependencies(value: Any, known: Mapping[int, str] = {}) -> dict[str, str]:
    """A hash for each place that `value` reaches: its code, defaults, closure, globals and attributes.

    Installed libraries count by name and version, and the objects in `known` by the name given there. What
    cannot be looked into is `UNKNOWN`.
    """
    found: dict[str, str] = {}
    seen: dict[int, tuple[str, Any]] = {}
    waiting = [("", value)]
    while waiting:
        place, item = waiting.pop()
        if len(found) > MOST_PLACES:
            return found | {place: UNKNOWN}
        if id(item) in known or id(item) in seen:
            found[place] = known.get(id(item)) or f"as {seen[id(item)][0]}"
            continue
        own, inner = _look_into(item)
        found[place] = UNKNOWN if own is None else digest(own)
        if inner:
            seen[id(item)] = place, item  # holding it keeps its id from being used again
        waiting += [(f"{place}/{name}", each) for name, each in inner.items()]
    return found


def _look_into(item: Any) -> tuple[Any, dict[str, Any]]:
    """What `item` is by itself, and the values that it holds."""
    if isinstance(item, PLAIN + TORCH_PLAIN) or item is Ellipsis:
        return repr(item), {}
    match item:
        case torch.Tensor():
            return item, {}
        case np.ndarray() | pd.Series() | pd.Index():
            return "array", {"values": item.tolist()}
        case pd.DataFrame():
            return "frame", {"columns": item.to_dict("list"), "index": item.index}
        case list() | tuple() | Set():
            items = sorted(item, key=repr) if isinstance(item, Set) else item
            if all(isinstance(each, PLAIN) for each in items):
                return repr(list(items)), {}
            return len(items), {str(number): each for number, each in enumerate(items)}
        case Mapping():
            return list(map(repr, item)), {repr(key): each for key, each in item.items()}
        case functools.partial():
            return "partial", {"function": item.func, "arguments": item.args, "keywords": item.keywords}
        case types.MethodType():
            return "method", {"function": item.__func__, "self": item.__self__}
        case staticmethod() | classmethod():
            return "method", {"function": item.__func__}
        case property():
            return "property", {"function": item.fget}
        case types.CodeType():
            return [item.co_code.hex(), item.co_names, item.co_varnames], {"constants": item.co_consts}
        case types.FunctionType():
            return _function(item)
        case types.ModuleType():
            return _library_name(item.__name__, ""), {}
        case types.BuiltinFunctionType() | np.ufunc():
            owner = getattr(item, "__self__", None)
            return item.__name__, {} if isinstance(owner, types.ModuleType | None) else {"self": owner}
        case type() if _is_installed(sys.modules.get(item.__module__)):
            return _library_name(item.__module__, item.__qualname__), {}
        case type():
            # What `dataclass` and `abc` add follows from the rest.
            own = {
                name: each
                for name, each in vars(item).items()
                if callable(each) or not name.startswith(("__", "_abc"))
            }
            return item.__qualname__, own | {"bases": item.__bases__}
    if dataclasses.is_dataclass(item) and not hasattr(item, "__dict__"):
        return "object", {field.name: getattr(item, field.name) for field in dataclasses.fields(item)} | {
            "class": type(item)
        }
    if getattr(item, "__dict__", None) or (
        hasattr(item, "__dict__") and not _is_installed(sys.modules.get(type(item).__module__))
    ):
        return "object", {"attributes": vars(item), "class": type(item)}
    return None, {}


def _function(function: types.FunctionType) -> tuple[Any, dict[str, Any]]:
    code = function.__code__
    inner = {
        name: _content(cell) for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True)
    }
    if code.co_filename.startswith((*LIBRARIES, "<frozen")):
        return _library_name(
            function.__module__, function.__qualname__
        ), inner  # it may wrap a user's function
    names = _names(code)
    inner |= {name: function.__globals__[name] for name in names if name in function.__globals__}
    # Of the user's own modules, whether imported at the top or inside, what the code can name counts.
    modules = [each for each in inner.values() if isinstance(each, types.ModuleType)]
    for module in modules + [sys.modules[name] for name in names if name in sys.modules]:
        if not _is_installed(module):
            inner |= {
                f"{module.__name__}.{name}": vars(module)[name] for name in names if name in vars(module)
            }
    return "function", inner | {
        "code": code,
        "defaults": function.__defaults__,
        "keywords": function.__kwdefaults__,
    }


def _names(code: types.CodeType) -> list[str]:
    nested = [name for each in code.co_consts if isinstance(each, types.CodeType) for name in _names(each)]
    return [*code.co_names, *nested]


def _content(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # not yet assigned
        return None


def _is_installed(module: types.ModuleType | None) -> bool:
    if module is None:
        return False
    return module.__name__ in sys.builtin_module_names or (vars(module).get("__file__") or "").startswith(
        LIBRARIES
    )


def _library_name(module: str, name: str) -> list[str]:
    package = sys.modules.get(str(module).partition(".")[0])
    return [module, name, str(vars(package).get("__version__", "")) if package else ""]
