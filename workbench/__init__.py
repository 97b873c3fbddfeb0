"""Find where a concept lives in a language model, steer it, and see whether the effect is real."""

import importlib
import re
from pathlib import Path
from typing import Any

# Names load on first use, because importing torch and TransformerLens takes seconds.
_HOMES = {
    name: module
    for module, name in re.findall(
        r"from (\S+) import (\w+) as", Path(__file__).with_suffix(".pyi").read_text()
    )
}

__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'workbench' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
