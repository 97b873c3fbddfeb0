"""Text to token ids, as a fresh Hugging Face tokenizer gives them.

TransformerLens makes every tokenizer add a BOS and cuts long texts silently, so its own helpers are not used.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import takewhile
from typing import Any

import numpy as np
from numpy.typing import NDArray

from workbench.data import Prompt
from workbench.data.table import check_unicode
from workbench.data.text import text_column
from workbench.model.chat import Messages, as_text, checked_messages, framed, render, turn_format, user_text
from workbench.model.classes import Model, context_length, is_bridge
from workbench.model.control_tokens import MARKER, control_tokens, escape_reader
from workbench.model.rows import Row
from workbench.model.tokenizer import defaults_of, tokenizer_of

TEXTS_AT_ONCE = 256


def leading_ids(model: Model) -> list[int]:
    """What the model's original tokenizer puts before plain text: a BOS, or nothing."""
    return defaults_of(model).leading


def end_tokens(model: Model) -> set[int]:
    """The tokenizer's end of text, and any end of turn that the model's generation config adds."""
    bridge = is_bridge(model)
    extra = model.original_model.generation_config.eos_token_id if bridge else defaults_of(model).ends
    ends = [tokenizer_of(model).eos_token_id, *(extra if isinstance(extra, list) else [extra])]
    return {token for token in ends if token is not None}


def reply_end(model: Model, prompt: Prompt) -> int:
    """The token that ends a reply: in chat the template's first control token after one, or else the EOS."""
    tokenizer = tokenizer_of(model)
    if prompt.chat and (found := control_tokens(tokenizer).search(turn_format(tokenizer).after_reply)):
        return tokenizer.convert_tokens_to_ids(found[0])
    return tokenizer.eos_token_id


def split_thought(model: Model, written: list[int]) -> tuple[list[int], list[int]]:
    """The thought and the reply, where each has a header of control tokens, as gpt-oss's channels do.

    With any other template, all that was written is returned as the reply.
    """
    tokenizer = tokenizer_of(model)
    control, text = control_tokens(tokenizer), turn_format(tokenizer, thinking=True).header
    if not control.search(text):
        return [], written
    header = encode(model, [text], chat=True)[0].tolist()
    at = next((at for at in range(len(written)) if written[at : at + len(header)] == header), len(written))
    start = written.index(header[-1]) + 1 if header[-1] in written[:at] else at
    thought = takewhile(lambda token: not control.fullmatch(tokenizer.decode([token])), written[start:at])
    return list(thought), written[at + len(header) :]


def chat_prompt(model: Model, message: str | Messages, prompt: Prompt) -> str:
    """A user's message or a conversation in the chat template, without the prompt's primer."""
    return render(tokenizer_of(model), checked_messages(message), prompt)


def encode(model: Model, texts: Sequence[str], *, chat: bool = False) -> list[NDArray[np.int32]]:
    """Each text's ids, uncut. With `chat` it is already formatted: nothing is added and nothing escaped."""
    texts = texts if chat else [as_text(tokenizer_of(model), text) for text in texts]
    return [ids for ids, _ in tokenise(model, texts, [chat] * len(texts))]


def tokenise(model: Model, texts: Sequence[str], chats: Sequence[bool]) -> Iterator[tuple[NDArray, list]]:
    """Each text's ids and its own tokens' character offsets. A chat template writes its BOS itself."""
    tokenizer, bos = tokenizer_of(model), [] if all(chats) else leading_ids(model)
    for text in texts:
        check_unicode(f"The text ending {text[-60:]!r}", text)
    for start in range(0, len(texts), TEXTS_AT_ONCE):
        batch = list(texts[start : start + TEXTS_AT_ONCE])
        encodings = tokenizer(batch, add_special_tokens=False, verbose=False).encodings
        for text, found, chat in zip(batch, encodings, chats[start : start + TEXTS_AT_ONCE], strict=True):
            if MARKER in text:
                reader = escape_reader(tokenizer, control_tokens(tokenizer))
                found = reader.encode(text, add_special_tokens=False)
            ids, leading = found.ids, [] if chat else bos
            own = len(leading) if ids[: len(leading)] == leading else 0  # the text may bring its BOS
            yield np.array(leading + ids[own:], dtype=np.int32), found.offsets[own:]


def listed(prompts: str | Messages | Iterable[str | Messages]) -> list[Any]:
    """A text, a conversation, a list of those or a table's column of them, as a list of prompts."""
    if hasattr(prompts, "columns") or isinstance(getattr(prompts, "column_names", None), list):
        prompts = text_column(prompts)
    alone = isinstance(prompts, str | Mapping) or not isinstance(prompts, Iterable)
    found: list[Any] = [prompts] if alone else list(prompts)
    if found and all(isinstance(each, Mapping) for each in found):
        found = [found]
    return [each if isinstance(each, str) else checked_messages(each) for each in found]


def in_chat(text: str | Messages, prompt: Prompt) -> bool:
    """Whether this prompt is put in the chat format, which a list of messages implies."""
    return prompt.chat or not isinstance(text, str)


def prompt_rows(
    model: Model, prompts: Any, prompt: Prompt, *, ask: Callable[[str], str] | None = None, room: int = 0
) -> list[Row]:
    """Rows that read each prompt's last token, and leave `room` tokens of the context free.

    `ask`, such as `Judge.ask`, puts each text in a template of its own. A plain prompt that is put in no
    template is the whole input, so its control tokens are read as such.
    """

    def formatted(each: Any) -> str:
        if in_chat(each, prompt):
            return chat_prompt(model, framed(ask(each) if ask else each, prompt), prompt)
        text = as_text(tokenizer_of(model), each) if ask or prompt.template else each
        return prompt.frame(ask(text) if ask else text)

    prompts, rows = listed(prompts), []
    texts, chats = list(map(formatted, prompts)), [in_chat(each, prompt) for each in prompts]
    for each, text, (ids, _) in zip(prompts, texts, tokenise(model, texts, chats), strict=True):
        if not len(ids):
            raise ValueError("A prompt is empty; give it at least one token.")
        check_length(model, text, len(ids) + room)
        rows.append(Row(ids, len(ids) - 1, range(len(ids) - 1, len(ids)), user_text(each)))
    return rows


def check_length(model: Model, text: str, tokens: int) -> None:
    if tokens > (limit := context_length(model)):
        raise ValueError(
            f"The text ending {text.replace(MARKER, '')[-60:]!r} needs {tokens} tokens, but the model's "
            f"context holds {limit}; shorten it or the primer, or ask for fewer new tokens."
        )
