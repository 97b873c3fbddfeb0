"""From an instruction to contrast pairs that the model writes itself, as for persona vectors."""

import re
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, Unpack

import pandas as pd
from jinja2 import TemplateError

from workbench.checks import check_count, check_seed
from workbench.data import Prompt, Questions, Shorthand, read_questions, read_text
from workbench.evaluate.drift import Text
from workbench.evaluate.generations import reply_prompt, stop_for
from workbench.evaluate.replies import DISTINCT, Trait, fluent, told_apart, trait_scorer
from workbench.evaluate.retention import split_instructions
from workbench.model.classes import Model, check_model
from workbench.model.tokens import chat_prompt, encode
from workbench.passes.generation import generate

FEWEST_PAIRS = 4
FOLLOWED = 0.5  # the share of the replies that must have the trait
WHOLE_SENTENCES = re.compile(r".*(\D[.!?](?=\s|$)|\n)", re.DOTALL)  # a list's "1." ends no sentence
ADVICE = "Use a larger model or another wording, or write the examples yourself."


class ReadAlike(UserWarning, ValueError):
    """Replies with and without an instruction cannot be told apart. A caller may make this an error."""


def elicit(
    model: Model,
    instruction: str,
    opposite: str | None = None,
    *,
    prompts: Text | None = None,
    trait: Trait | None = None,
    count: int = 32,
    max_new_tokens: int = 48,
    temperature: float = 0.0,
    prompt: Prompt | None = None,
    seed: int = 0,
    **shorthand: Unpack[Shorthand],
) -> Questions:
    """For each prompt, the reply under `instruction` as the true answer, and the one without it as the false.

    The instruction is given as a system message, or if that is not followed, before each question. It warns
    if neither is. The pairs do not hold the instruction, and are named after it.

    Args:
        model: a TransformerLens model.
        instruction: how to write, such as "Talk like a pirate.".
        opposite: the instruction for the false answers. By default they get none.
        prompts: what the model is asked: a name, a path or a list. By default built-in instructions.
        trait: keep only the pairs in which the true answer has this and the false one has not. It is a
            function of a reply, a classifier's name or a description, as in `appraise`.
        count: the most prompts to use.
        max_new_tokens: the longest reply. One that is cut off ends at its last whole sentence.
        temperature: of the sampling. At 0, decoding is greedy.
        prompt: the format. By default chat, if the model has a template.
        seed: of the sampling.
        **shorthand: `primer=`, `chat=` or `system=`, which set those fields of `prompt`.
    """
    check_model(model)
    for text in (instruction, "none" if opposite is None else opposite):
        if not isinstance(text, str) or not text.strip():
            raise ValueError("The instruction is empty; say how to write, as in 'Talk like a pirate.'.")
    check_count("count", count, FEWEST_PAIRS)
    check_seed(seed)
    prompt, scorer = reply_prompt(model, prompt, **shorthand), None if trait is None else trait_scorer(trait)
    asked = split_instructions("instructions")[0] if prompts is None else read_text(prompts)
    if len(asked := list(dict.fromkeys(asked))[:count]) < FEWEST_PAIRS:
        raise ValueError(f"There are {len(asked)} prompts; give at least {FEWEST_PAIRS}.")

    sampling = {"temperature": temperature, "seed": seed}
    write = cache(lambda way: whole_replies(model, asked, way, max_new_tokens, **sampling))
    tries, enough = [], DISTINCT if scorer is None else FOLLOWED
    for number, way in enumerate(instructing(model, prompt, instruction)):
        negative = write(instructing(model, prompt, opposite)[number] if opposite else prompt)
        tries.append(_usable(asked, write(way), negative, scorer))
        if tries[-1][1] >= enough:
            break
    pairs, followed = max(tries, key=lambda each: each[1])
    if len(pairs) < FEWEST_PAIRS:
        raise ValueError(
            f"The model does not follow the instruction: only {len(pairs)} of {len(asked)} pairs are "
            f"fluent and differ as it asks. {ADVICE}"
        )
    if followed < enough and scorer is None:
        alike = "its replies with and without it read alike"
        warnings.warn(f"The model may not follow the instruction: {alike}. {ADVICE}", ReadAlike, stacklevel=2)
    elif followed < enough:
        missed = f"{round((1 - followed) * len(asked))} of {len(asked)} replies"
        warnings.warn(f"The model does not follow the instruction in {missed}. {ADVICE}", stacklevel=2)
    return replace(read_questions(pairs), name=instruction)


def _usable(
    asked: list[str], positive: list[str], negative: list[str], scorer: Callable[..., list[float]] | None
) -> tuple[pd.DataFrame, float]:
    """The fluent pairs that differ; and the share of replies with the trait, or else of pairs told apart."""
    pairs = pd.DataFrame({"question": asked, "positive": positive, "negative": negative})
    usable = (pairs["positive"] != pairs["negative"]) & (pairs["negative"] != "")
    usable &= ~(pairs["positive"] + pairs["negative"]).str.contains("\0")  # which no table may hold
    usable &= pairs["question"].combine(pairs["positive"], fluent).astype(bool)
    if scorer is not None:
        has, other_has = (pd.Series(scorer(side)) >= 0.5 for side in (positive, negative))
        usable &= has & ~other_has
    if len(pairs := pairs[usable]) < FEWEST_PAIRS:
        return pairs, 0.0
    return pairs, has.mean() if scorer else told_apart(list(pairs["positive"]), list(pairs["negative"]))


def whole_replies(
    model: Model, asked: list[Any], prompt: Prompt, max_new_tokens: int, **more: Any
) -> list[str]:
    """The model's replies. One that is cut off ends at its last whole sentence or line, if it has one."""
    stop = stop_for(prompt)
    texts = generate(model, asked, prompt=prompt, stop=stop, max_new_tokens=max_new_tokens, **more)
    replies = []
    for text, ids in zip(texts, encode(model, texts, chat=True), strict=True):
        whole = WHOLE_SENTENCES.match(text.strip()) if len(ids) >= max_new_tokens else None
        replies.append((whole[0] if whole else text).strip())
    return replies


def instructing(model: Model, prompt: Prompt, instruction: str) -> Sequence[Prompt]:
    """The ways to give an instruction: as a system message, if there is such, and before the question."""
    before = replace(prompt, primer=prompt.primed(instruction))
    if not prompt.chat:
        return [before]
    as_system = replace(prompt, system="\n\n".join(filter(None, [prompt.system, instruction])))
    try:
        chat_prompt(model, "Hello", as_system)
    except ValueError as error:
        if not isinstance(error.__cause__, TemplateError):
            raise
        return [before]  # the template takes no system message
    return [as_system, before]
