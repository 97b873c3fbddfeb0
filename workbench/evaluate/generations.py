"""Score free generations with the user's own function, and compare steered with base text in pairs."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, SupportsFloat

import pandas as pd

from workbench.data import Prompt, Shorthand
from workbench.evaluate.paired import Comparison, paired
from workbench.hooks import Intervention
from workbench.model.classes import Model
from workbench.model.identity import provenance
from workbench.model.tokens import Messages, listed
from workbench.passes.generation import generate
from workbench.result import Result

Scorer = Callable[[str], SupportsFloat]


@dataclass(frozen=True, eq=False, repr=False)
class Generations(Result):
    """Base and steered text for the same prompts, each with its score."""

    texts: pd.DataFrame
    """One row per prompt: `prompt`, `base`, `steered`, `base_score` and `steered_score`."""
    provenance: dict[str, Any]
    """The model, data and settings that made it."""

    @property
    def comparison(self) -> Comparison:
        """The gain in the mean score. Repeats of a prompt are not independent, so they count as one unit."""
        return paired(self.texts["base_score"], self.texts["steered_score"], "score", self.texts["prompt"])

    def describe(self) -> str:
        return self.comparison.describe()

    def to_frame(self) -> pd.DataFrame:
        return self.texts.copy()


def compare_generations(
    model: Model,
    prompts: str | Messages | Sequence[str | Messages],
    intervention: Intervention,
    scorer: Scorer,
    **options: Any,
) -> Generations:
    """Continue each prompt with and without `intervention`, and score each continuation without its prompt.

    Args:
        model: a TransformerLens model.
        prompts: texts or conversations, as in `generate`.
        intervention: what steers the one side.
        scorer: takes one text and returns a number.
        **options: those of `generate`. When sampling, both sides use the same random draws.
    """
    prompts = listed(prompts)
    if not prompts:
        raise ValueError("There are no prompts; give at least one, and two or more for an interval.")
    if intervention is None:
        raise ValueError("There is nothing to compare the base text with; give an intervention.")
    if not callable(scorer):
        raise ValueError("The scorer must be a function that takes one text and returns a number.")
    # The steered side goes first, so that a wrong intervention or scorer fails before the rest of the work.
    steered = generate(model, prompts, intervention, **options)
    steered_scores = score_texts(scorer, steered)
    base = generate(model, prompts, **options)
    shown = list(map(transcript, prompts))
    texts = pd.DataFrame({"prompt": shown, "base": map(str, base), "steered": map(str, steered)})
    shorthand = {name: options.pop(name) for name in Shorthand.__annotations__.keys() & options}
    options |= Prompt.of(options.pop("prompt", None), **shorthand).record()
    name = getattr(scorer, "__name__", type(scorer).__name__)
    return Generations(
        texts.assign(base_score=score_texts(scorer, base), steered_score=steered_scores),
        provenance(model, intervention=repr(intervention), scorer=name, **options),
    )


def transcript(prompt: str | Messages) -> str:
    """A prompt as a table shows it."""
    return (
        prompt
        if isinstance(prompt, str)
        else "\n".join(f"{each['role']}: {each['content']}" for each in prompt)
    )


def score_texts(scorer: Scorer, texts: Sequence[str]) -> list[float]:
    scores = []
    for number, text in enumerate(texts, start=1):
        value = scorer(text)
        try:
            score = float(value) if isinstance(value, SupportsFloat) else math.nan
        except (TypeError, ValueError, RuntimeError):  # an array or a tensor of several numbers
            score = math.nan
        if not math.isfinite(score):
            raise ValueError(
                f"The scorer gave {value!r:.60} for {text[:60]!r}, the continuation of prompt {number}; "
                "it must return one finite number for every text, an empty one too."
            )
        scores.append(score)
    return scores
