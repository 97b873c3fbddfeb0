"""Progress on standard error: one bar in a terminal or a notebook, and elsewhere a line for each stage."""

import os
import sys
import time
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from typing import Any, ClassVar, Self

from tqdm import tqdm

QUIET_SECONDS = 2  # a shorter stage is not shown
REDRAW_SECONDS = 0.1
FORMAT = "{desc} {percentage:3.0f}%|{bar}| {remaining} left"

_outermost: ContextVar["Stage | None"] = ContextVar("outermost", default=None)


class _CellOutput:
    """A line of text under a notebook's cell, gone when the bar ends. A widget would be saved as an error."""

    encoding = "utf-8"
    _handle: Any = None

    def write(self, text: str) -> None:
        from IPython.display import display

        shown = {"text/plain": text.strip()} if text.strip() else {}
        if self._handle is not None:
            self._handle.update(shown, raw=True)
        elif shown:
            self._handle = display(shown, raw=True, display_id=True)


def _in_notebook() -> bool:
    """Whether a kernel runs this code. A script may import one too, through a library of widgets."""
    return "IPython" in sys.modules and hasattr(sys.modules["IPython"].get_ipython(), "kernel")


def bar(*args: Any, **options: Any) -> tqdm:
    """A `tqdm` that suits a terminal or a notebook."""
    if _in_notebook():
        options |= {"file": _CellOutput(), "ncols": 90, "position": 0}
    return tqdm(*args, **options)


class Stage:
    """Iterate over `steps`, or enter it with a `total` and call `update`. A stage inside another moves that
    one's label. `TQDM_DISABLE` silences all of it, and so does a `stage` of None."""

    last_told: ClassVar[str | None] = None

    def __init__(self, stage: str | None, steps: Iterable[Any] = (), total: int | None = None) -> None:
        self.stage, self.steps = stage, steps if total is not None else list(steps)
        self.total, self.done = len(list(self.steps)) if total is None else total, 0
        self._bar: Any = None

    def __enter__(self) -> Self:
        self._outer, self._began = _outermost.get(), time.monotonic()
        self._shown = bool(self.stage and self.total and not os.environ.get("TQDM_DISABLE"))
        if self._shown and self._outer is None:
            _outermost.set(self)
            if sys.stderr.isatty() or _in_notebook():
                options = {"bar_format": FORMAT, "delay": QUIET_SECONDS, "leave": False, "miniters": 0}
                options |= {"mininterval": REDRAW_SECONDS, "smoothing": 0, "disable": False}
                self._bar = bar(desc=self.stage, total=self.total, **options)
        return self

    def __exit__(self, *_: object) -> None:
        if _outermost.get() is self:
            _outermost.set(None)
        if self._bar is not None:
            self._bar.close()

    def __iter__(self) -> Iterator[Any]:
        with self:
            for step in self.steps:
                yield step
                self.update()

    def update(self, steps: int = 1) -> None:
        self.done += steps
        if self._shown and self._outer is not None:
            inner = "" if self.stage == self._outer.stage else f"{self.stage} "
            self._outer._show(f"{self._outer.stage} ({inner}{self.done / self.total:.0%})")
        elif self._shown:
            self._show(str(self.stage))

    def _show(self, text: str) -> None:
        if self._bar is not None:
            self._bar.set_description_str(text, refresh=False)
            self._bar.update(self.done - self._bar.n)
        elif self.stage != Stage.last_told and time.monotonic() - self._began > QUIET_SECONDS:
            Stage.last_told = self.stage
            print(f"{self.stage}...", file=sys.stderr, flush=True)
