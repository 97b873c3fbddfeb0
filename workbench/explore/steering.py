"""Base and steered text with its KL, and the code that gives the same."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from workbench.data import Prompt
from workbench.evaluate.drift import Drift, drift
from workbench.hooks import Intervention
from workbench.passes.generation import generate

Asked = str | list[dict[str, str]]


@dataclass(eq=False)
class Steering:
    """`build` makes the intervention from the controls' values. What they leave the same is computed once."""

    model: Any
    build: Callable[..., Intervention]
    format: Prompt
    passages: list[str]
    max_new_tokens: int

    def __post_init__(self) -> None:
        self._continuation = lru_cache(64)(self._generate)
        self._drift = lru_cache(64)(self._measure)

    def view(self, prompt: Asked, controls: tuple[Any, ...]) -> dict[str, Any]:
        """With no `controls`, nothing is steered."""
        if not isinstance(prompt, str | list) or not all(isinstance(turn, str | dict) for turn in prompt):
            raise ValueError("The prompt is text or a list of messages; the widget's data give its format.")
        key = json.dumps(prompt)
        base = self._continuation(key, ())
        view = {"base": base, "steered": base, "kl": 0.0, "damaged": False, "passages": len(self.passages)}
        if controls:
            cost = self._drift(controls)
            view |= {"steered": self._continuation(key, controls), "kl": cost.kl, "damaged": cost.damaged}
        return view

    def code(self, prompt: Asked, built: str | None) -> Sequence[str]:
        """`built` is the expression that makes the intervention."""
        fields = {name: value for name, value in self.format.record().items() if value}
        listed = ", ".join(f"{name}={value!r}" for name, value in fields.items())
        form = listed and (f", {listed}" if fields.keys() == {"chat"} else f", prompt=wb.Prompt({listed})")
        options = f"max_new_tokens={self.max_new_tokens!r}{form}"
        return [
            f"asked = {prompt!r}",
            f"steering = {built}",
            f"[base] = wb.generate(given.model, [asked], {options})",
            f"[steered] = wb.generate(given.model, [asked], steering, {options})",
            "kl = wb.drift(given.model, steering, text=given.passages).kl",
            "base, steered, kl",
        ]

    def _generate(self, as_json: str, controls: tuple[Any, ...]) -> str:
        options: dict[str, Any] = {"max_new_tokens": self.max_new_tokens, "prompt": self.format}
        intervention = self.build(*controls) if controls else None
        return generate(self.model, [json.loads(as_json)], intervention, **options)[0]

    def _measure(self, controls: tuple[Any, ...]) -> Drift:
        return drift(self.model, self.build(*controls), text=self.passages)
