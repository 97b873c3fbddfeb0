"""The widget's state. The browser sets the four controls, and Python answers with the views."""

from collections.abc import Callable
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import anywidget
import traitlets as t

from workbench.explore.views import Asked, Steering, Study

HERE = Path(__file__).parent


class Explorer(anywidget.AnyWidget):
    """Set `selected`, `chosen`, `alpha` or `prompt` in the browser or in Python. `code` follows them."""

    _esm = (HERE / "widget.js").read_text(encoding="utf-8")
    _css = (HERE / "widget.css").read_text(encoding="utf-8")

    selected = t.Tuple(t.Int(), t.Int(), default_value=(0, 0)).tag(sync=True)
    """The (layer, head) that is being read."""
    chosen = t.List(t.Tuple(t.Int(), t.Int())).tag(sync=True)
    """The heads that are steered."""
    alpha = t.Float().tag(sync=True)
    prompt = t.Union([t.Unicode(), t.List(t.Dict())]).tag(sync=True)
    """A text, or a conversation whose last message is the one that the browser edits."""

    head_map = t.Dict().tag(sync=True)
    head = t.Dict().tag(sync=True)
    explanation = t.Dict().tag(sync=True)
    """The selected head's tokens, texts and attention."""
    steering = t.Dict().tag(sync=True)
    """`base`, `steered` and `kl`. Like `head`, it holds only an `error` if it could not be computed."""
    code = t.Unicode().tag(sync=True)
    busy = t.Bool().tag(sync=True)

    def __init__(self, study: Study, steering: Steering, prompt: Asked, alpha: float) -> None:
        chosen = study.heads.top()
        # Computed here once, so that a bad argument raises where it was given.
        steering.view(chosen, alpha, prompt)
        super().__init__(
            selected=chosen[0], chosen=chosen, alpha=float(alpha), prompt=prompt, head_map=study.head_map()
        )
        self._study, self._steering = study, steering
        self._explain = lru_cache(64)(partial(study.explanation, passages=steering.passages))
        self._read_head()
        self._steer()
        self.observe(self._read_head, "selected")
        self.observe(self._steer, ["chosen", "alpha", "prompt"])

    def _read_head(self, _: Any = None) -> None:
        self._show("head", lambda: self._study.head(*self.selected))
        self._show("explanation", lambda: self._explain(*self.selected))

    def _steer(self, _: Any = None) -> None:
        self._show("steering", lambda: self._steering.view(self.chosen, self.alpha, self.prompt))

    def _show(self, name: str, compute: Callable[[], dict[str, Any]]) -> None:
        self.busy = True
        try:
            setattr(self, name, compute())
        except Exception as error:  # raised in a callback, it would reach only the browser's log
            kind = "" if isinstance(error, ValueError) else f"{type(error).__name__}: "
            setattr(self, name, {"error": f"{kind}{error}"})
        finally:
            self.code = self._steering.code(self.selected, self.chosen, self.alpha, self.prompt)
            self.busy = False

    def __repr__(self) -> str:
        return f"Explorer(reading {self.selected}, steering {self.chosen} at alpha {self.alpha:g})"
