"""From generated tokens to text: the thought apart from the reply, and the reply cut at its stop."""

import re
from collections.abc import Sequence
from typing import Any, Self

from workbench.model.chat import THOUGHT_TAGS
from workbench.model.classes import Model
from workbench.model.rows import Row
from workbench.model.tokens import end_tokens, split_thought, tokenizer_of

OPENING = re.compile(r"\s*<(?:think|thought)>")
CLOSING = re.compile(r"</(?:think|thought)>")
CONTEXT_TOKENS = 4  # a character has at most four bytes


class Reply(str):
    """Generated text. It is an ordinary string, which also carries what a thinking model thought first.

    Args:
        text: the reply.
        thought: the text between the thought's tags. It is empty unless `Prompt(thinking=True)` was given.
    """

    thought: str

    def __new__(cls, text: str = "", thought: str = "") -> Self:
        self = super().__new__(cls, text)
        self.thought = thought
        return self


class Reader:
    """Reads what was written after each of `rows`. `fresh` says which of them open a new turn of a chat."""

    def __init__(
        self, model: Model, rows: Sequence[Row], fresh: Sequence[bool], stop: Any, thinking: bool
    ) -> None:
        self.model, self.fresh, self.thinking = model, fresh, thinking
        self.tokenizer, self.stops = tokenizer_of(model), _checked_stops(stop)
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
        """A token to decode after, since alone a SentencePiece continuation would lose its leading space.

        It holds whole characters: part of one would spoil the bytes that follow it.
        """
        for token in map(int, row.ids[::-1]):
            if token not in self.unwritten and "\ufffd" not in self._decode([token]):
                return [token]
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
        if (
            len(tail) < len(written)
            and not self._holds_stop(text := self._decode(tail))
            and "\ufffd" not in text
        ):
            return False
        return self._holds_stop(self._split(number, written)[1])

    def _holds_stop(self, text: str) -> bool:
        return any(stop in text for stop in self.stops)

    def reply(self, number: int, written: list[int]) -> Reply:
        """The text that was written after prompt `number`, up to its first stop string."""
        thought, text = self._split(number, written)
        return Reply(
            text[: min((text.index(stop) for stop in self.stops if stop in text), default=None)], thought
        )


def _checked_stops(stop: Any) -> list[str]:
    stops = [] if stop is None else list(stop) if isinstance(stop, list | tuple | set) else [stop]
    if not all(isinstance(each, str) for each in stops):
        raise ValueError(f"stop={stop!r} is not text; give a string or a list of strings.")
    return [each for each in stops if each]
