"""Batched generation under one intervention or several."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Unpack

import numpy as np

from workbench.checks import check_count, check_seed
from workbench.data import Prompt, Shorthand
from workbench.hooks import Intervention
from workbench.model.chat import Messages
from workbench.model.classes import Model
from workbench.model.rows import Row
from workbench.model.tokens import in_chat, listed, prompt_rows
from workbench.passes.decoding import write
from workbench.passes.replies import Reader, Reply
from workbench.passes.run import check_variants
from workbench.passes.sampling import Sampling
from workbench.passes.schedule import Variants

Prompts = str | Messages | Sequence[str | Messages]


def generate(
    model: Model,
    prompts: Prompts,
    intervention: Intervention | None = None,
    *,
    max_new_tokens: int = 32,
    start: str | None = None,
    prompt: Prompt | None = None,
    temperature: float = 0.0,
    top_p: float = 1.0,
    repetition_penalty: float = 1.0,
    seed: int = 0,
    stop: str | Sequence[str] | None = None,
    batch_tokens: int | None = None,
    **shorthand: Unpack[Shorthand],
) -> list[Reply]:
    """The continuation of each prompt, without the prompt: a string, with any thought apart in `.thought`.

    Of the model's generation config, only the end tokens are used.

    Args:
        model: a TransformerLens model.
        prompts: one or several, each a text or a list of messages. With `chat`, a text is a user's message.
        intervention: by default the model is unchanged.
        max_new_tokens: the most tokens written for a prompt, a thought included. An end token comes sooner.
        start: overrides the intervention's own first position: "last", "c-2", "c+2" or "all".
        prompt: the format of the prompts.
        temperature: divides the logits before sampling. At 0, decoding is greedy.
        top_p: sample from the fewest tokens that hold this share of the probability.
        repetition_penalty: above 1, the factor by which a logit is lowered if the text already has its token.
        seed: of the sampling. A sample begins the same whatever the batch size or `max_new_tokens`.
        stop: one string or several. A reply ends at the first that it writes, and is cut before it.
        batch_tokens: tokens in a batch; ten times as many are kept as keys and values. The default suits
            the device.
        **shorthand: `primer=`, `chat=` or `system=`, which set those fields of `prompt`.
    """
    return generate_many(
        model,
        prompts,
        [intervention],
        max_new_tokens=max_new_tokens,
        start=start,
        prompt=prompt,
        temperature=temperature,
        top_p=top_p,
        repetition_penalty=repetition_penalty,
        seed=seed,
        stop=stop,
        batch_tokens=batch_tokens,
        **shorthand,
    )[0]


def generate_many(
    model: Model,
    prompts: Prompts,
    variants: Variants,
    *,
    max_new_tokens: int = 32,
    start: str | None = None,
    prompt: Prompt | None = None,
    temperature: float = 0.0,
    top_p: float = 1.0,
    repetition_penalty: float = 1.0,
    seed: int = 0,
    stop: str | Sequence[str] | None = None,
    batch_tokens: int | None = None,
    **shorthand: Unpack[Shorthand],
) -> list[list[Reply]]:
    """For each of several interventions or strengths, what `generate` gives. They share batches and prompts.

    Args:
        model: a TransformerLens model.
        prompts: one or several, each a text or a list of messages.
        variants: the interventions. None stands for the unchanged model.
        max_new_tokens: the most tokens written for a prompt.
        start: overrides every intervention's own first position.
        prompt: the format of the prompts.
        temperature: divides the logits before sampling. At 0, decoding is greedy.
        top_p: sample from the fewest tokens that hold this share of the probability.
        repetition_penalty: above 1, the factor by which a logit is lowered if the text already has its token.
        seed: of the sampling. A prompt gets the same random numbers under every variant.
        stop: one string or several, at the first of which a reply ends.
        batch_tokens: tokens in a batch. The default suits the device.
        **shorthand: `primer=`, `chat=` or `system=`, which set those fields of `prompt`.
    """
    prompt, asked = Prompt.of(prompt, **shorthand), listed(prompts)
    if not isinstance(variants, Sequence):
        raise ValueError("variants must be a list of interventions, such as [None, shift, 2 * shift].")
    chats = [in_chat(each, prompt) for each in asked]
    for chat in set(chats) or [None]:
        variants = check_variants(model, variants, chat)
    check_count("max_new_tokens", max_new_tokens)
    check_seed(seed)
    sampling = Sampling(temperature, top_p, repetition_penalty=repetition_penalty, seed=seed)
    if start is not None:
        variants = [None if variant is None else variant.starting(start) for variant in variants]
    rows = prompt_rows(model, asked, prompt, room=max_new_tokens)
    fresh = [chat and not _is_begun(each) for each, chat in zip(asked, chats, strict=True)]
    reader = Reader(model, rows, fresh, stop, prompt.thinking)
    stopped = (lambda draft: reader.stopped(draft.number, draft.written)) if reader.stops else None
    written = write(model, rows, variants, max_new_tokens, sampling, stopped, batch_tokens)
    return [[reader.reply(number, tokens) for number, tokens in enumerate(own)] for own in written]


def _is_begun(asked: str | Messages) -> bool:
    return not isinstance(asked, str) and asked[-1]["role"] == "assistant" and bool(asked[-1]["content"])


def continue_rows(
    model: Model, rows: Sequence[Row], intervention: Intervention | None, new_tokens: int
) -> list[list[int]]:
    """Up to `new_tokens` greedy ids after each row; an end-of-text token is kept, and is the last."""
    check_count("new_tokens", new_tokens)
    return write(model, rows, [intervention], new_tokens, Sampling())[0]


def with_replies(
    model: Model, rows: Sequence[Row], new_tokens: int, intervention: Intervention | None = None
) -> list[Row]:
    """Each row with the model's greedy reply, reading the positions that predict that reply."""
    return [
        replace(
            row,
            ids=np.append(row.ids, reply).astype(np.int32),
            read=range(row.last_prompt, row.last_prompt + len(reply)),
        )
        for row, reply in zip(rows, continue_rows(model, rows, intervention, new_tokens), strict=True)
    ]
