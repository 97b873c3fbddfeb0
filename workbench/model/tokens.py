"""Text to token ids, exactly as a fresh Hugging Face tokenizer gives them.

TransformerLens makes every tokenizer add a BOS and cuts long texts silently, so its own helpers are not used.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from workbench.data import Prompt
from workbench.model.chat import Messages, checked_messages, framed, render
from workbench.model.classes import Model, context_length, is_bridge
from workbench.model.rows import Row
from workbench.model.tokenizer import habits_of, tokenizer_of

TEXTS_AT_ONCE = 256


def leading_ids(model: Model) -> list[int]:
    """What the model's original tokenizer puts before plain text: a BOS, or nothing.

    Args:
        model: a TransformerLens model.
    """
    return habits_of(model).leading


def end_tokens(model: Model) -> set[int]:
    """The tokenizer's end of text, and any end of turn that the model's generation config adds.

    Args:
        model: a TransformerLens model.
    """
    extra = model.original_model.generation_config.eos_token_id if is_bridge(model) else habits_of(model).ends
    ends = [tokenizer_of(model).eos_token_id, *(extra if isinstance(extra, list) else [extra])]
    return {token for token in ends if token is not None}


def chat_prompt(model: Model, message: str | Messages, prompt: Prompt) -> str:
    """A user's message or a conversation in the model's chat template, up to where the model writes on.

    Args:
        model: a TransformerLens model.
        message: text, or a list of messages. If the last is the assistant's, it is a reply already begun.
        prompt: gives the system message, the date and whether to think. Its primer is not added here.
    """
    return render(tokenizer_of(model), checked_messages(message), prompt)


def _tokenise(model: Model, texts: Sequence[str], chat: bool) -> Iterator[tuple[NDArray[np.int32], list]]:
    """Each text's ids and its own tokens' character offsets. A chat template writes its BOS itself."""
    leading = [] if chat else leading_ids(model)
    for start in range(0, len(texts), TEXTS_AT_ONCE):
        batch = tokenizer_of(model)(
            [_checked_unicode(text) for text in texts[start : start + TEXTS_AT_ONCE]],
            add_special_tokens=False,
            return_offsets_mapping=True,
            return_attention_mask=False,
            verbose=False,
        )
        for ids, offsets in zip(batch.input_ids, batch.offset_mapping, strict=True):
            if ids[: len(leading)] == leading:  # the text brings its own
                yield np.array(ids, dtype=np.int32), offsets[len(leading) :]
            else:
                yield np.array(leading + ids, dtype=np.int32), offsets


def _checked_unicode(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(
            f"The text ending {text[: error.end][-60:]!r} holds a lone surrogate, which is half of a "
            "character; remove it, or read the text again in its right encoding."
        ) from None
    return text


def encode(model: Model, texts: Sequence[str], *, chat: bool = False) -> list[NDArray[np.int32]]:
    """Token ids, with a BOS where the model's tokenizer adds one and the text has none.

    Args:
        model: a TransformerLens model.
        texts: of any length; nothing is cut.
        chat: the texts are already in the chat template, so nothing is added.
    """
    return [ids for ids, _ in _tokenise(model, texts, chat)]


def listed(prompts: str | Messages | Iterable[str | Messages]) -> list[Any]:
    """One prompt or several, as a list of them.

    Args:
        prompts: a text, a conversation (a list of messages), or a list of texts and conversations.
    """
    alone = isinstance(prompts, str | Mapping) or not isinstance(prompts, Iterable)
    found: list[Any] = [prompts] if alone else list(prompts)
    if found and all(isinstance(each, Mapping) for each in found):
        found = [found]
    return [each if isinstance(each, str) else checked_messages(each) for each in found]


def in_chat(text: str | Messages, prompt: Prompt) -> bool:
    """Whether this prompt is put in the chat format, which a list of messages implies.

    Args:
        text: one text or one conversation.
        prompt: the format that was asked for.
    """
    return prompt.chat or not isinstance(text, str)


def prompt_rows(model: Model, prompts: Sequence[Any], prompt: Prompt, *, room: int = 0) -> list[Row]:
    """Rows that read each prompt's last token.

    Args:
        model: a TransformerLens model.
        prompts: texts and conversations. The primer and the template go on the last message of the user.
        prompt: their format.
        room: tokens of the context that must stay free.
    """
    prompts, rows = listed(prompts), {}
    for chat in {in_chat(each, prompt) for each in prompts}:
        texts = {
            number: chat_prompt(model, framed(each, prompt), prompt) if chat else prompt.frame(each)
            for number, each in enumerate(prompts)
            if in_chat(each, prompt) == chat
        }
        for number, ids in zip(texts, encode(model, list(texts.values()), chat=chat), strict=True):
            if not len(ids):
                raise ValueError("A prompt is empty; give it at least one token.")
            _check_length(model, texts[number], len(ids) + room)
            rows[number] = Row(ids, len(ids) - 1, range(len(ids) - 1, len(ids)), prompts[number])
    return [rows[number] for number in range(len(prompts))]


def span_rows(
    model: Model, contexts: Sequence[str], spans: Sequence[str], *, chat: bool = False
) -> list[Row]:
    """Rows whose `read` covers the positions that predict each span's tokens.

    Each whole text is tokenised at once, since a context alone may end in other tokens than it does there.
    A token that straddles the boundary belongs to the span. Nothing predicts a text's very first token.

    Args:
        model: a TransformerLens model.
        contexts: the text before each span.
        spans: the texts to score or read.
        chat: the contexts are already in the chat template.
    """
    texts = [context + span for context, span in zip(contexts, spans, strict=True)]
    rows = []
    for context, text, (ids, offsets) in zip(contexts, texts, _tokenise(model, texts, chat), strict=True):
        _check_length(model, text, len(ids))
        in_span = sum(start >= len(context) or end > len(context) for start, end in offsets)
        if not in_span:
            raise ValueError(f"The text {text[-60:]!r} has no tokens in its answer; remove or fill that row.")
        last_prompt = len(ids) - in_span - 1
        rows.append(Row(ids, last_prompt, range(max(last_prompt, 0), len(ids) - 1)))
    return rows


def _check_length(model: Model, text: str, tokens: int) -> None:
    if tokens > (limit := context_length(model)):
        raise ValueError(
            f"The text ending {text[-60:]!r} needs {tokens} tokens, but the model's context holds {limit}; "
            "shorten it or the primer, or ask for fewer new tokens."
        )
