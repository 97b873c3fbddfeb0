"""A conversation in a tokenizer's chat template."""

import datetime
import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from jinja2 import TemplateError

from workbench.data import Prompt
from workbench.data.splits import digest
from workbench.data.table import LIST, ROLES, identity
from workbench.model.control_tokens import THOUGHT_TAGS, escape

Messages = Sequence[Mapping[str, str]]  # each has a `role` and a `content`

MARK = "\0"  # stands for a message, to find where the template puts it
OPEN_THOUGHT = re.compile(r"<(think|thought)>\s*\Z")
EMPTY_THOUGHT = re.compile(r"(<(think|thought)>\s*)?</(think|thought)>\s*\Z")
TODAY = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")
TAG = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]")


def checked_messages(conversation: Any) -> list[dict[str, str]]:
    """A copy of a list of messages. A text becomes the user's message."""
    if isinstance(conversation, str):
        return [{"role": "user", "content": conversation}]
    if not isinstance(conversation, LIST) or not len(conversation):
        raise ValueError(f"{conversation!r:.80} is no prompt; give a string, or a list of messages.")
    for message in conversation:
        fields = message if isinstance(message, Mapping) else {}
        if fields.get("role") not in ROLES or not isinstance(fields.get("content"), str):
            raise ValueError(
                f"{message!r:.80} is not a message; give it a 'role' (system, user or assistant) and "
                "text as its 'content'."
            )
    return [dict(message) for message in conversation]


def user_text(conversation: str | Messages) -> str:
    """The user's last message, or "" if there is none. A text is its own."""
    said = [each["content"] for each in checked_messages(conversation) if each["role"] == "user"]
    return said[-1] if said else ""


def fingerprint(prompt: str | Messages) -> str:
    """What an intervention's `seen` keeps of a prompt: a hash of the user's last message."""
    return digest(identity(user_text(prompt)))


def framed(conversation: str | Messages, prompt: Prompt) -> Messages:
    """The conversation with the prompt's primer and template on the user's last message."""
    messages = checked_messages(conversation)
    for message in [each for each in messages if each["role"] == "user"][-1:]:
        message["content"] = prompt.frame(message["content"])
    return messages


def render(tokenizer: Any, messages: Messages, prompt: Prompt) -> str:
    """The text that the model continues: up to its reply, or to the end of a reply that is already begun.

    The prompt's system message goes at the start of the conversation's own. All contents are escaped.
    """
    if prompt.system is not None:
        own = [messages[0]["content"]] if messages[0]["role"] == "system" else []
        messages = [{"role": "system", "content": "\n\n".join([prompt.system, *own])}, *messages[len(own) :]]
    messages = [{**each, "content": escape(tokenizer, each["content"])} for each in messages]
    begun = messages[-1]["content"] if messages[-1]["role"] == "assistant" else ""
    earlier = messages[:-1] if messages[-1]["role"] == "assistant" else messages
    if not earlier:
        raise ValueError("The conversation holds only a reply; put the user's message before it.")

    # A reply that is begun comes after the thought, unless it opens one itself.
    thinking = prompt.thinking and not begun
    opening = _apply(tokenizer, earlier, prompt.date, thinking, add_generation_prompt=True)
    if not thinking:
        opening += turn_format(tokenizer).header.rstrip(" ")  # a space belongs to the reply's first token
        opening = OPEN_THOUGHT.sub(r"<\1>\n\n</\1>\n\n", opening)
    if opens_thought(begun):
        return EMPTY_THOUGHT.sub("", opening) + begun
    if not begun or EMPTY_THOUGHT.search(opening):
        return opening + begun
    return _apply(tokenizer, messages, prompt.date, thinking, continue_final_message=True)


def before_reply(tokenizer: Any, messages: Messages, prompt: Prompt) -> str:
    """All that the template puts before a finished reply to `messages`."""
    header = turn_format(tokenizer, prompt.thinking).header
    written = "" if prompt.thinking else header.rstrip(" ")
    return render(tokenizer, messages, prompt) + header.removeprefix(written)


def opens_thought(reply: str) -> bool:
    return reply.lstrip().startswith(THOUGHT_TAGS[:2])


def as_text(tokenizer: Any, text: str) -> str:
    """`text` escaped, unless it is in the chat template: it opens with a tag of it, and closes a turn."""
    escaped = escape(tokenizer, text)
    if escaped == text or not tokenizer.chat_template or not (tag := TAG.match(text)):
        return escaped
    before, after, *_ = turn_format(tokenizer)
    opens = tag[0] in before + tokenizer.get_chat_template() and tag[0] not in after
    return text if opens and after.strip() in text[tag.end() :] else escaped


class TurnFormat(NamedTuple):
    before_user: str
    after_user: str
    header: str  # between the generation prompt and a finished reply, such as gpt-oss's channel
    after_reply: str  # after a last reply, and then what parts a reply from the user's next message


def turn_format(tokenizer: Any, thinking: bool = False) -> TurnFormat:
    """What the template writes around messages, found once by rendering a short conversation."""
    return _turn_format(tokenizer, str(tokenizer.chat_template), thinking)


@lru_cache(maxsize=8)
def _turn_format(tokenizer: Any, template: str, thinking: bool) -> TurnFormat:
    def rendered(*contents: str, **ending: bool) -> str:
        roles = ("user", "assistant", "user")
        messages = [{"role": role, "content": text} for role, text in zip(roles, contents, strict=False)]
        return _apply(tokenizer, messages, Prompt.date, thinking, **ending)

    before_user, _, after_user = rendered(MARK).partition(MARK)
    opening = rendered("Hi", add_generation_prompt=True)
    finished, found, after_last = rendered("Hi", MARK).partition(MARK)
    header = finished.removeprefix(opening) if found and finished.startswith(opening) else ""
    after_reply = after_last + rendered("Hi", MARK, "Hi").partition(MARK)[2]
    return TurnFormat(before_user, after_user, header, after_reply)


def _apply(tokenizer: Any, messages: Messages, date: str, thinking: bool, **ending: bool) -> str:
    if not tokenizer.chat_template:
        raise ValueError("This model has no chat template; use plain prompts (chat=False), or a chat model.")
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
