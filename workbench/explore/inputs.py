"""What each widget was made from, so that its code runs in any cell, whatever the notebook's variables."""

from types import SimpleNamespace
from typing import Any
from weakref import WeakValueDictionary

from workbench.origin import sketch
from workbench.storage.cache import Cache
from workbench.studies.memo import Memo

_open: WeakValueDictionary[str, "Inputs"] = WeakValueDictionary()


class Inputs(SimpleNamespace):
    """A widget's `model` and `passages`, with its `activations` and `heads` or its `intervention`."""

    def share(self, *contents: Any) -> str:
        """Its key. That depends on `contents` alone, so pasted code outlives "Restart and Run All"."""
        memo = Memo(self.model, Cache(None))
        key = memo.key("widget", sketch(self.model)["rows"], self.passages, *contents)[-8:]
        _open[key] = self
        return key


def inputs_of(key: str) -> Inputs:
    """The inputs of the open widget whose code names this `key`."""
    if key not in _open:
        raise ValueError("This code's widget is not in this kernel; run its cell, then copy the code again.")
    return _open[key]
