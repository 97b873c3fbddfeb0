"""The widget for any intervention: a strength, a prompt, and base and steered text side by side."""

from collections.abc import Callable
from functools import lru_cache
from html import escape
from typing import Any

import ipywidgets as w

from workbench.data import Prompt
from workbench.hooks import Intervention
from workbench.passes.generation import generate

FIRST_PROMPT = "Why is the sky blue?"
BOX = '<div class="tex2jax_ignore mathjax_ignore" style="white-space:pre-wrap"><b>{}</b><br>{}</div>'


class Dial(w.VBox):
    """Set `strength.value` or `prompt.value` in the browser or in Python. `base` and `steered` follow."""

    def __init__(
        self, model: Any, intervention: Intervention, prompt: Any, chat: bool, max_new_tokens: int
    ) -> None:
        recorded = intervention.prompt or intervention.parts[0].prompt
        asking = Prompt(chat=True) if chat and not (recorded and recorded.chat) else recorded or Prompt()
        prompt = FIRST_PROMPT if prompt is None else prompt
        *earlier, last = [{"content": prompt}] if isinstance(prompt, str) else prompt

        @lru_cache(64)
        def write(text: str, strength: float) -> str:
            asked = text if isinstance(prompt, str) else [*earlier, {**last, "content": text}]
            scaled = intervention if strength == 1 else intervention * strength if strength else None
            return generate(model, [asked], scaled, prompt=asking, max_new_tokens=max_new_tokens)[0]

        write(last["content"], 1.0)  # so that a bad argument raises where it was given
        self._write: Callable[[str, float], str] = write
        self.strength = w.FloatSlider(
            1.0, min=-2, max=3, step=0.1, description="Strength", continuous_update=False
        )
        self.prompt = w.Text(
            last["content"], description="Prompt", continuous_update=False, layout={"width": "95%"}
        )
        self._sides = [w.HTML(layout={"width": "50%", "padding": "8px"}) for _ in range(2)]
        super().__init__([self.prompt, self.strength, w.HBox(self._sides)])
        for control in (self.strength, self.prompt):
            control.observe(self._show, "value")
        self._show()

    def _show(self, _: Any = None) -> None:
        strength = round(self.strength.value, 6)
        self.base, self.steered = (self._text(each) for each in (0.0, strength))
        self._sides[0].value = BOX.format("Base", escape(self.base))
        self._sides[1].value = BOX.format(f"Steered × {strength:g}", escape(self.steered))

    def _text(self, strength: float) -> str:
        try:
            return self._write(self.prompt.value, strength)
        except ValueError as error:  # raised in a callback, it would reach only the browser's log
            return f"({error})"
