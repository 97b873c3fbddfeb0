"""A conversation in a tokenizer's chat template."""

import datetime
import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from workbench.data import Prompt

Messages = Sequence[Mapping[str, str]]
"""A conversation: each message has a `role` and a `content`."""

ROLES = ("system", "user", "assistant", "developer", "tool")
OPEN_THOUGHT = re.compile(r"<(think|thought)>\s*\Z")
EMPTY_THOUGHT = re.compile(r"(<(think|thought)>\s*)?</(think|thought)>\s*\Z")
TODAY = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")
THOUGHT_TAGS = ("<think>", "<thought>", "</think>", "</thought>")


def checked_messages(conversation: Any) -> list[dict[str, str]]:
    """A copy of a conversation.

    Args:
        conversation: a list of messages, or a text, which becomes the user's message.
    """
    if isinstance(conversation, str):
        return [{"role": "user", "content": conversation}]
    messages = list(conversation) if isinstance(conversation, list | tuple | np.ndarray) else []
    if not messages or not all(isinstance(each, Mapping) for each in messages):
        raise ValueError(
            "Every prompt must be text or a list of messages; give a string, a list of strings, or "
            "[{'role': 'user', 'content': 'Hello'}]."
        )
    for message in messages:
        if message.get("role") not in ROLES or not isinstance(message.get("content"), str):
            raise ValueError(
                f"{message!r:.80} is not a message; give it a 'role' (system, user or assistant) and "
                "text as its 'content'."
            )
    return [dict(message) for message in messages]


def framed(conversation: str | Messages, prompt: Prompt) -> str | Messages:
    """The conversation with the primer and the template on the user's last message.

    Args:
        conversation: a list of messages, or the user's message alone.
        prompt: gives the primer and the template.
    """
    if isinstance(conversation, str):
        return prompt.frame(conversation)
    messages = checked_messages(conversation)
    for message in [each for each in messages if each["role"] == "user"][-1:]:
        message["content"] = prompt.frame(message["content"])
    return messages


def render(tokenizer: Any, messages: Messages, prompt: Prompt) -> str:
    """The text that the model continues: up to its reply, or to the end of a reply that is already begun.

    Args:
        tokenizer: a Hugging Face tokenizer with a chat template.
        messages: the conversation. If it has a system message, the prompt's is put at the start of that.
        prompt: gives the system message, the date and whether to think.
    """
    if not tokenizer.chat_template:
        raise ValueError("This model has no chat template; use plain prompts (chat=False), or a chat model.")
    if prompt.system is not None:
        own = [messages[0]["content"]] if messages[0]["role"] == "system" else []
        messages = [{"role": "system", "content": "\n\n".join([prompt.system, *own])}, *messages[len(own) :]]
    warn_of_control_tokens(tokenizer, [message["content"] for message in messages])
    begun = messages[-1]["content"] if messages[-1]["role"] == "assistant" else ""
    earlier = messages[:-1] if messages[-1]["role"] == "assistant" else messages
    if not earlier:
        raise ValueError("The conversation holds only a reply; put the user's message before it.")

    # A reply that is begun comes after the thought, unless it opens one itself.
    thinking = prompt.thinking and not begun
    opening = _apply(tokenizer, earlier, prompt.date, thinking, add_generation_prompt=True)
    if not thinking:
        opening = OPEN_THOUGHT.sub(r"<\1>\n\n</\1>\n\n", opening)
    if begun.lstrip().startswith(THOUGHT_TAGS[:2]):
        return EMPTY_THOUGHT.sub("", opening) + begun
    if not begun or EMPTY_THOUGHT.search(opening):
        return opening + begun
    return _apply(tokenizer, messages, prompt.date, thinking, continue_final_message=True)


def _apply(tokenizer: Any, messages: Messages, date: str, thinking: bool, **ending: bool) -> str:
    from jinja2 import TemplateError

    day = datetime.date.fromisoformat(date)
    template = TODAY.sub(lambda call: repr(day.strftime(call[2])), tokenizer.get_chat_template())
    # Templates differ in the names that they read.
    variables = {"date_string": f"{day:%d %b %Y}", "enable_thinking": thinking, "thinking": thinking}
    try:
        return tokenizer.apply_chat_template(
            list(messages), chat_template=template, tokenize=False, **ending, **variables
        )
    except TemplateError as error:
        raise ValueError(
            f"The chat template refused the messages ({error}); try no system prompt, and let the user "
            "and the assistant take turns."
        ) from error


def warn_of_control_tokens(tokenizer: Any, texts: Iterable[str]) -> None:
    """Warn if a message holds a string that the model would read as part of the template.

    Args:
        tokenizer: a Hugging Face tokenizer.
        texts: the contents of messages.
    """
    control = _control_tokens(tokenizer, str(tokenizer.chat_template))
    if found := next(filter(None, map(control.search, texts)), None):
        warnings.warn(
            f"A message holds {found[0]!r}, which this model reads as a control token and not as text, so it "
            "may end the turn or open another; remove it, or give each turn as its own message.",
            stacklevel=2,
        )


@lru_cache(maxsize=4)
def _control_tokens(tokenizer: Any, template: str) -> re.Pattern[str]:
    """Some tokenizers, such as DeepSeek's, do not mark the tokens of their template as special."""
    tokens = [
        token.content
        for token in tokenizer.added_tokens_decoder.values()
        if token.content.strip() and token.content not in THOUGHT_TAGS
        if token.special or token.content in template
    ]
    return re.compile("|".join(map(re.escape, tokens)) or "(?!)")
