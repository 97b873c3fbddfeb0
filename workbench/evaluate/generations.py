"""The one table of written replies, and the comparison of base and steered text by a user's own score."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, SupportsFloat, Unpack

import pandas as pd

from workbench import plots
from workbench.data import Prompt, Shorthand
from workbench.data.prompt import PLAIN_TEMPLATE
from workbench.data.table import identity
from workbench.evaluate.arms import BASE, Arm, run_arms
from workbench.evaluate.paired import Comparison, paired
from workbench.hooks import Intervention, as_intervention
from workbench.model.chat import Messages, checked_messages
from workbench.model.classes import Model
from workbench.model.identity import provenance
from workbench.model.tokens import listed, tokenizer_of
from workbench.passes.generation import generate_many
from workbench.result import Result

STEERED = "Steered"
TURN = "{role}: {content}"  # a message, as a table shows it


def reply_prompt(model: Model, prompt: Prompt | None, **shorthand: Unpack[Shorthand]) -> Prompt:
    """The format of free replies: chat where the model has it, and otherwise questions and answers."""
    if prompt is None:
        shorthand.setdefault("chat", bool(tokenizer_of(model).chat_template))
    prompt = Prompt.of(prompt, **shorthand)
    return prompt if prompt.chat or prompt.template else replace(prompt, template=PLAIN_TEMPLATE)


def stop_for(prompt: Prompt) -> str | None:
    """With no chat format, a reply ends where the model goes on to ask itself the next question."""
    return None if prompt.chat else "\nQ:"


def write_replies(
    model: Model, prompts: Sequence[Any], arms: Mapping[str, Arm], **options: Any
) -> pd.DataFrame:
    """A row for each arm and prompt: `method`, `prompt`, `group` and `reply`.

    `options` are those of `generate`. An arm's context is a dict of its own, which may also hold `turns`:
    messages that go before each prompt's, though after its system message.
    """
    shown = [each if isinstance(each, str) else "\n".join(map(TURN.format_map, each)) for each in prompts]
    asked = pd.DataFrame({"prompt": shown, "group": map(group_of, prompts)})

    def measure(interventions: list[Intervention | None], context: Any) -> list[pd.DataFrame]:
        own = options | (context or {})
        turns = own.pop("turns", ())
        framed = [_after(turns, each) for each in prompts] if turns else prompts
        written = generate_many(model, framed, interventions, **own)
        return [asked.assign(reply=list(map(str, replies))) for replies in written]

    return run_arms(arms, measure).rename(columns={"arm": "method"})


def side_by_side(replies: pd.DataFrame, asked: str = "prompt") -> pd.DataFrame:
    """A row for each prompt, and a column of replies for each method. Of several draws, the first."""
    methods = replies.groupby("method", sort=False)
    first = methods.get_group(replies["method"].iloc[0])
    columns = {name: own.tolist()[: len(first)] for name, own in methods["reply"]}
    return pd.DataFrame({asked.capitalize(): first[asked].tolist()} | columns)


def _after(turns: Messages, prompt: str | Messages) -> Messages:
    messages = checked_messages(prompt)
    start = messages[0]["role"] == "system"
    return [*messages[:start], *turns, *messages[start:]]


def group_of(prompt: str | Messages) -> str:
    """Prompts in which the user says the same are not independent, so they count as one unit."""
    return "\n".join(identity(each["content"]) for each in checked_messages(prompt) if each["role"] == "user")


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
        items = self.texts.rename(columns={"base_score": "before", "steered_score": "after"})
        found = paired(items["before"], items["after"], "score", items["prompt"])
        items["change"] = items["after"] - items["before"]
        items = items.sort_values("change", ascending=False, kind="stable", ignore_index=True)
        return replace(found, items=items)

    def figure(self) -> plots.Figure:
        """The scores of the base and the steered texts, as histograms."""
        scores = {BASE: self.texts["base_score"], STEERED: self.texts["steered_score"]}
        return plots.histograms(scores, "Score")

    def describe(self) -> str:
        return self.comparison.describe()

    def to_frame(self) -> pd.DataFrame:
        return self.texts.copy()


def compare_generations(
    model: Model,
    prompts: str | Messages | Sequence[str | Messages],
    intervention: Intervention,
    scorer: Callable[[str], SupportsFloat],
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
    if not callable(scorer):
        raise ValueError("The scorer must be a function that takes one text and returns a number.")
    shorthand = {name: options.pop(name) for name in Shorthand.__annotations__.keys() & options}
    prompt, intervention = Prompt.of(options.pop("prompt", None), **shorthand), as_intervention(intervention)
    arms = {BASE: Arm(), STEERED: Arm(intervention)}
    replies = write_replies(model, prompts, arms, prompt=prompt, **options)
    texts = side_by_side(replies).rename(columns=str.lower)
    scores = {f"{side}_score": score_texts(scorer, texts[side].tolist()) for side in ("base", "steered")}
    options |= {"intervention": repr(intervention), "scorer": name_of(scorer)} | prompt.record()
    return Generations(texts.assign(**scores), provenance(model, **options))


def name_of(scorer: Any) -> str:
    """What a result records of a function, or of a model's name."""
    scorer = scorer.func if isinstance(scorer, partial) else scorer
    return getattr(scorer, "__name__", type(scorer).__name__) if callable(scorer) else str(scorer)


def score_texts(scorer: Callable[..., SupportsFloat], *columns: Sequence[str]) -> list[float]:
    """A user's function of each reply, or of each prompt and its reply."""
    scores = []
    for number, texts in enumerate(zip(*columns, strict=True), start=1):
        value = scorer(*texts)
        try:
            score = float(value) if isinstance(value, SupportsFloat) else math.nan
        except (TypeError, ValueError, RuntimeError):  # an array or a tensor of several numbers
            score = math.nan
        if not math.isfinite(score):
            raise ValueError(
                f"The scorer gave {value!r:.60} for {texts[-1][:60]!r}, the continuation of prompt {number}; "
                "it must return one finite number for every text, an empty one too."
            )
        scores.append(score)
    return scores
