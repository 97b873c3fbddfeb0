"""The widgets' state. The browser sets the controls, and Python answers with the views."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import anywidget
import traitlets as t

from workbench.data import Prompt
from workbench.explore.inputs import Inputs
from workbench.explore.steering import Asked, Steering
from workbench.explore.views import TOKENS, Study
from workbench.hooks import Intervention
from workbench.methods.iti import iti

HERE = Path(__file__).parent


class Widget(anywidget.AnyWidget):
    """A strength and a prompt, with base and steered text. A subclass says what is steered."""

    _esm = (HERE / "widget.js").read_text(encoding="utf-8")
    _css = (HERE / "widget.css").read_text(encoding="utf-8")

    alpha = t.Float().tag(sync=True)
    prompt = t.Union([t.Unicode(), t.List(t.Dict())]).tag(sync=True)
    """A text, or a conversation whose last message is the one that the browser edits."""
    steering = t.Dict().tag(sync=True)
    """`base`, `steered` and `kl`. Like every view, it holds only an `error` if it could not be computed."""
    code = t.Unicode().tag(sync=True)
    busy = t.Bool().tag(sync=True)

    def __init__(self, steering: Steering, inputs: Inputs, key: str, **controls: Any) -> None:
        super().__init__(**controls)
        self._steering, self._inputs, self._key = steering, inputs, key
        self._steer()
        self.observe(self._steer, ["alpha", "prompt"])

    def _controls(self) -> tuple[Any, ...]:
        raise NotImplementedError

    def _lines(self) -> Sequence[str]:
        raise NotImplementedError

    def _steer(self, _: Any = None) -> None:
        self._show("steering", lambda: self._steering.view(self.prompt, self._controls()))

    def _show(self, name: str, compute: Callable[[], dict[str, Any]]) -> None:
        self.busy = True
        try:
            setattr(self, name, compute())
        except Exception as error:  # raised in a callback, it would reach only the browser's log
            kind = "" if isinstance(error, ValueError) else f"{type(error).__name__}: "
            setattr(self, name, {"error": f"{kind}{error}"})
        finally:
            imports = ["import workbench as wb", "from workbench.explore import inputs_of", ""]
            given = f"given = inputs_of({self._key!r})  # this widget's {', '.join(vars(self._inputs))}"
            self.code = "\n".join([*imports, given, "", *self._lines()])
            self.busy = False


class Dial(Widget):
    """Any intervention, times `alpha`. Set `alpha` or `prompt` in the browser or in Python."""

    def __init__(self, inputs: Inputs, prompt: Asked, alpha: float, chat: bool, max_new_tokens: int) -> None:
        intervention: Intervention = inputs.intervention
        recorded = intervention.prompt or intervention.parts[0].prompt
        form = Prompt(chat=True) if chat and not (recorded and recorded.chat) else recorded or Prompt()

        def scaled(factor: float) -> Intervention:
            return intervention if factor == 1 else intervention * factor

        steering = Steering(inputs.model, scaled, form, inputs.passages, max_new_tokens)
        steering.view(prompt, (alpha,) if alpha else ())  # so that a bad argument raises where it was given
        super().__init__(steering, inputs, inputs.share(intervention), alpha=float(alpha), prompt=prompt)

    def _controls(self) -> tuple[Any, ...]:
        return (self.alpha,) if self.alpha else ()

    def _lines(self) -> Sequence[str]:
        built = "given.intervention" + ("" if self.alpha == 1 else f" * {self.alpha!r}")
        return self._steering.code(self.prompt, built if self.alpha else None)

    def __repr__(self) -> str:
        return f"Dial({type(self._inputs.intervention).__name__} times {self.alpha:g})"


class Explorer(Widget):
    """Set `selected`, `chosen`, `alpha` or `prompt` in the browser or in Python. `code` follows them."""

    selected = t.Tuple(t.Int(), t.Int(), default_value=(0, 0)).tag(sync=True)
    """The (layer, head) that is being read."""
    chosen = t.List(t.Tuple(t.Int(), t.Int())).tag(sync=True)
    """The heads that are steered."""

    head_map = t.Dict().tag(sync=True)
    head = t.Dict().tag(sync=True)
    explanation = t.Dict().tag(sync=True)
    """The selected head's tokens, texts and attention."""

    def __init__(
        self, study: Study, passages: list[str], prompt: Asked, alpha: float, rho: int, max_new_tokens: int
    ) -> None:
        model, activations, chosen = study.model, study.activations, study.heads.top()
        activations.check_tokens(rho)

        def shift(heads: Any, strength: float) -> Intervention:
            return iti(model, activations, heads, rho=rho, alpha=strength)

        steering = Steering(model, shift, study.format, passages, max_new_tokens)
        steering.view(prompt, (tuple(chosen), alpha))  # so that a bad argument raises where it was given
        self._study, self._rho = study, rho
        self._explain = lru_cache(64)(partial(study.explanation, passages=passages))
        inputs = Inputs(model=model, activations=activations, heads=study.heads, passages=passages)
        key = inputs.share(activations.fingerprint, activations.labels, activations.prompt, study.heads)
        controls = {"selected": chosen[0], "chosen": chosen, "alpha": float(alpha), "prompt": prompt}
        super().__init__(steering, inputs, key, head_map=study.head_map(), **controls)
        self._read_head()
        self.observe(self._read_head, "selected")
        self.observe(self._steer, "chosen")

    def _read_head(self, _: Any = None) -> None:
        self._show("head", lambda: self._study.head(*self.selected))
        self._show("explanation", lambda: self._explain(*self.selected))

    def _controls(self) -> tuple[Any, ...]:
        return (tuple(self.chosen), self.alpha) if self.chosen else ()

    def _lines(self) -> Sequence[str]:
        shift = f"wb.iti(given.model, given.activations, {self.chosen}, rho={self._rho}, alpha={self.alpha})"
        return [
            f"layer, head = {self.selected[0]}, {self.selected[1]}",
            "z = given.activations.pooled(given.heads.tau, layer)[:, head]",
            "logits = given.heads.logits(z, layer, head)",
            f"highest = {self.explanation.get('texts', [])}",
            f"explanation = wb.explain(given.model, (layer, head), text=highest, top={TOKENS})",
            "",
            *self._steering.code(self.prompt, shift if self.chosen else None),
        ]

    def __repr__(self) -> str:
        return f"Explorer(reading {self.selected}, steering {self.chosen} at alpha {self.alpha:g})"
