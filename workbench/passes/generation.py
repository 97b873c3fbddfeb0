"""Batched generation under one intervention or several, and the text that comes of it."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Unpack

import numpy as np

from workbench.checks import check_count, check_seed, check_type
from workbench.data import Prompt, Shorthand
from workbench.hooks import Intervention
from workbench.model.chat import THOUGHT_TAGS, Messages
from workbench.model.classes import Model
from workbench.model.rows import Row
from workbench.model.tokens import end_tokens, in_chat, listed, prompt_rows, split_thought, tokenizer_of
from workbench.passes.decoding import Sampling, write
from workbench.passes.run import check_variants
from workbench.passes.schedule import Variants

Prompts = str | Messages | Sequence[str | Messages]

OPENING = re.compile(r"\s*<(?:think|thought)>")
CLOSING = re.compile(r"</(?:think|thought)>")
CONTEXT_TOKENS = 4  # a character has at most four bytes


class Reply(str):
    """Generated text: an ordinary string, with what a thinking model thought first in `.thought`."""

    thought = ""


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
    check_type("variants", variants, Sequence, "give a list of interventions, such as [None, shift]")
    chats = [in_chat(each, prompt) for each in asked]
    for chat in set(chats) or [None]:
        variants = check_variants(model, variants, chat)
    check_count("max_new_tokens", max_new_tokens)
    check_seed(seed)
    sampling = Sampling(temperature, top_p, repetition_penalty=repetition_penalty, seed=seed)
    if start is not None:
        variants = [None if variant is None else variant.starting(start) for variant in variants]
    rows = prompt_rows(model, asked, prompt, room=max_new_tokens)
    begun = [not isinstance(it, str) and it[-1]["role"] == "assistant" and it[-1]["content"] for it in asked]
    fresh = [chat and not own for chat, own in zip(chats, begun, strict=True)]
    reader = Reader(model, rows, fresh, stop, prompt.thinking)
    stopped = (lambda draft: reader.stopped(draft.number, draft.written)) if reader.stops else None
    written = write(model, rows, variants, max_new_tokens, sampling, stopped, batch_tokens)
    return [[reader.reply(number, tokens) for number, tokens in enumerate(own)] for own in written]


def with_replies(
    model: Model, rows: Sequence[Row], new_tokens: int, intervention: Intervention | None = None
) -> list[Row]:
    """Each row with the model's greedy reply, reading the positions that predict that reply."""
    check_count("new_tokens", new_tokens)
    [replies], longer = write(model, rows, [intervention], new_tokens, Sampling()), []
    for row, reply in zip(rows, replies, strict=True):
        read = range(row.last_prompt, row.last_prompt + len(reply))
        longer.append(replace(row, ids=np.append(row.ids, reply).astype(np.int32), read=read))
    return longer


class Reader:
    """Reads what was written after each of `rows`. `fresh` says which of them open a new turn of a chat."""

    def __init__(self, model: Model, rows: list[Row], fresh: list[bool], stop: Any, thinking: bool) -> None:
        stops = [] if stop is None else stop if isinstance(stop, list | tuple | set) else [stop]
        for each in stops:
            check_type("stop", each, str, "give a string or a list of strings")
        self.model, self.fresh, self.thinking = model, fresh, thinking
        self.tokenizer, self.stops = tokenizer_of(model), [each for each in stops if each]
        added = self.tokenizer.added_tokens_decoder
        special = {*self.tokenizer.all_special_ids, *(token for token in added if added[token].special)}
        tags = {token for token in added if thinking and added[token].content in THOUGHT_TAGS}
        self.unwritten = (special - tags) | end_tokens(model)
        self.reach = max((len(stop.encode(errors="replace")) for stop in self.stops), default=0)
        self.contexts = [[] if new else self._context(row) for row, new in zip(rows, fresh, strict=True)]
        self.thinks = [thinking and self._in_thought(row, new) for row, new in zip(rows, fresh, strict=True)]

    def _decode(self, tokens: list[int]) -> str:
        return self.tokenizer.decode([token for token in tokens if token not in self.unwritten])

    def _context(self, row: Row) -> list[int]:
        """A token to decode after, since alone a SentencePiece continuation would lose its leading space."""
        for token in map(int, row.ids[::-1]):
            if token not in self.unwritten and "\ufffd" not in self._decode([token]):
                return [token]  # whole characters: part of one would spoil the bytes that follow it
        return []

    def _in_thought(self, row: Row, fresh: bool) -> bool:
        """Whether the prompt leaves a thought open. In a new turn, only the template can have opened one."""
        text = self.tokenizer.decode(row.ids.tolist())
        if fresh:
            return text.rstrip().endswith(THOUGHT_TAGS[:2])
        return bool(OPENING.search(CLOSING.split(text)[-1]))

    def _split(self, number: int, written: list[int]) -> tuple[str, str]:
        """The thought and the uncut reply."""
        thought_ids, reply_ids = split_thought(self.model, written) if self.thinking else ([], written)
        if self.fresh[number] and len(reply_ids) < len(written):
            return self._decode(thought_ids).strip(), self._decode(reply_ids)
        context = self.contexts[number]
        text = self._decode(context + written)[len(self._decode(context)) :]
        opened = OPENING.match(text) if self.thinking else None
        if not opened and not self.thinks[number]:
            return "", text
        thought, *reply = CLOSING.split(text[opened.end() if opened else 0 :], maxsplit=1)
        return thought.strip(), "".join(reply).lstrip()

    def stopped(self, number: int, written: list[int]) -> bool:
        """Whether the last token written after prompt `number` has completed a stop string."""
        tail = written[-self.reach - CONTEXT_TOKENS :]
        # Most steps need only the tail. One that begins inside a character may be unreadable.
        text = self._decode(tail)
        if len(tail) == len(written) or "\ufffd" in text or any(stop in text for stop in self.stops):
            text = self._split(number, written)[1]
        return any(stop in text for stop in self.stops)

    def reply(self, number: int, written: list[int]) -> Reply:
        """The text that was written after prompt `number`, up to its first stop string."""
        thought, text = self._split(number, written)
        end = min((text.index(stop) for stop in self.stops if stop in text), default=None)
        reply = Reply(text[:end])
        reply.thought = thought
        return reply
