"""Text to token ids, exactly as a fresh Hugging Face tokenizer gives them.

TransformerLens makes every tokenizer add a BOS and cuts long texts silently, so its own helpers are not used.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from workbench.data import Prompt
from workbench.model.classes import Model, context_length, is_bridge
from workbench.model.rows import Row

Messages = Sequence[Mapping[str, str]]
"""A conversation: each message has a `role` and a `content`."""

TEXTS_AT_ONCE = 256
_leading_ids: "WeakKeyDictionary[Any, list[int]]" = WeakKeyDictionary()


def tokenizer_of(model: Model) -> Any:
    if getattr(model, "tokenizer", None) is None:
        raise ValueError("This model has no tokenizer; load it with wb.load(name), or set model.tokenizer.")
    return model.tokenizer


def leading_ids(model: Model) -> list[int]:
    """What the model's original tokenizer puts before plain text: a BOS, or nothing."""
    from transformers import AutoTokenizer

    tokenizer = tokenizer_of(model)
    if tokenizer not in _leading_ids:
        fresh = AutoTokenizer.from_pretrained(tokenizer.name_or_path) if tokenizer.name_or_path else tokenizer
        ids = fresh("a").input_ids
        _leading_ids[tokenizer] = ids[: ids.index(fresh("a", add_special_tokens=False).input_ids[0])]
    return _leading_ids[tokenizer]


def end_tokens(model: Model) -> set[int]:
    """The tokenizer's end of text, and any end of turn that the model's generation config adds."""
    listed = model.original_model.generation_config.eos_token_id if is_bridge(model) else None
    ends = [tokenizer_of(model).eos_token_id, *(listed if isinstance(listed, list) else [listed])]
    return {token for token in ends if token is not None}


def chat_prompt(model: Model, message: str, prompt: Prompt) -> str:
    """A user's message in the model's chat template, up to where the reply begins."""
    from jinja2 import TemplateError

    tokenizer = tokenizer_of(model)
    if not tokenizer.chat_template:
        raise ValueError("This model has no chat template; use plain prompts (chat=False), or a chat model.")
    messages = [{"role": "system", "content": prompt.system}] if prompt.system is not None else []
    try:
        return tokenizer.apply_chat_template(
            [*messages, {"role": "user", "content": message}], add_generation_prompt=True, tokenize=False
        )
    except TemplateError as error:
        raise ValueError(
            f"The chat template refused the messages ({error}); try no system prompt."
        ) from error


def _tokenise(model: Model, texts: Sequence[str], chat: bool) -> Iterator[tuple[NDArray[np.int32], list]]:
    """Each text's ids and its own tokens' character offsets. A chat template writes its BOS itself."""
    leading = [] if chat else leading_ids(model)
    for start in range(0, len(texts), TEXTS_AT_ONCE):
        batch = tokenizer_of(model)(
            list(texts[start : start + TEXTS_AT_ONCE]),
            add_special_tokens=False,
            return_offsets_mapping=True,
            return_attention_mask=False,
            verbose=False,
        )
        for ids, offsets in zip(batch.input_ids, batch.offset_mapping, strict=True):
            yield np.array(leading + ids, dtype=np.int32), offsets


def encode(model: Model, texts: Sequence[str], *, chat: bool = False) -> list[NDArray[np.int32]]:
    """Token ids. With `chat`, the texts are already in the chat template."""
    return [ids for ids, _ in _tokenise(model, texts, chat)]


def listed(prompts: str | Messages | Sequence[str | Messages]) -> list[Any]:
    """One prompt or several, as a list of them."""
    found = [prompts] if isinstance(prompts, str) else list(prompts)
    if not all(isinstance(each, str) for each in found):
        raise ValueError("Every prompt must be text; give a string or a list of strings.")
    return found


def in_chat(text: str | Messages, prompt: Prompt) -> bool:
    """Whether this prompt is put in the chat format, which a list of messages implies."""
    return prompt.chat or not isinstance(text, str)


def prompt_rows(model: Model, prompts: Sequence[Any], prompt: Prompt, *, room: int = 0) -> list[Row]:
    """Rows that read each prompt's last token, and leave `room` tokens of the context free."""
    texts, rows = [prompt.frame(text) for text in prompts], []
    texts = [chat_prompt(model, text, prompt) for text in texts] if prompt.chat else texts
    for text, ids in zip(texts, encode(model, texts, chat=prompt.chat), strict=True):
        if not len(ids):
            raise ValueError("A prompt is empty; give it at least one token.")
        _check_length(model, text, len(ids) + room)
        rows.append(Row(ids, len(ids) - 1, range(len(ids) - 1, len(ids))))
    return rows


def span_rows(
    model: Model, contexts: Sequence[str], spans: Sequence[str], *, chat: bool = False
) -> list[Row]:
    """Rows whose `read` covers the positions that predict each span's tokens.

    Each whole text is tokenised at once, since a context alone may end in other tokens than it does there.
    A token that straddles the boundary belongs to the span.
    """
    texts = [context + span for context, span in zip(contexts, spans, strict=True)]
    rows = []
    for context, text, (ids, offsets) in zip(contexts, texts, _tokenise(model, texts, chat), strict=True):
        _check_length(model, text, len(ids))
        in_span = sum(start >= len(context) or end > len(context) for start, end in offsets)
        if not in_span:
            raise ValueError(f"The text {text[-60:]!r} has no tokens in its answer; remove or fill that row.")
        last_prompt = len(ids) - in_span - 1
        rows.append(Row(ids, last_prompt, range(last_prompt, len(ids) - 1)))
    return rows


def _check_length(model: Model, text: str, tokens: int) -> None:
    if tokens > (limit := context_length(model)):
        raise ValueError(
            f"The text ending {text[-60:]!r} needs {tokens} tokens, but the model's context holds {limit}; "
            "shorten it or the primer, or ask for fewer new tokens."
        )
