"""Keep the spelling of a control token, such as `<|im_end|>`, from being read as that token.

`escape` breaks each spelling in a user's text with a marker. The text can then go through a chat template,
whose own control tokens stay whole. `escape_reader` drops the marker after it has picked those out.
"""

import json
import re
from functools import lru_cache
from typing import Any

MARKER = "\ufdd0\ufdd1"  # Unicode noncharacters
THOUGHT_TAGS = ("<think>", "<thought>", "</think>", "</thought>")
CONTENT_TAGS = (*THOUGHT_TAGS, "<tool_call>", "</tool_call>")  # tokens that belong inside a message


def control_tokens(tokenizer: Any) -> re.Pattern[str]:
    """Matches the special tokens, and the added tokens of the chat template: DeepSeek's are not special."""
    return _pattern(tokenizer, str(tokenizer.chat_template))


@lru_cache(maxsize=4)
def _pattern(tokenizer: Any, template: str) -> re.Pattern[str]:
    spellings = [
        token.content
        for token in tokenizer.added_tokens_decoder.values()
        if token.content.strip() and token.content not in CONTENT_TAGS
        if token.special or token.content in template
    ]
    return re.compile("|".join(map(re.escape, sorted(spellings, key=len, reverse=True))) or "(?!)")


def escape(tokenizer: Any, text: str) -> str:
    """`text` with the marker after the first character of each control token."""
    return control_tokens(tokenizer).sub(lambda found: found[0][0] + MARKER + found[0][1:], text)


@lru_cache(maxsize=2)
def escape_reader(tokenizer: Any, control: re.Pattern[str]) -> Any:
    """A copy of the tokenizer's backend that reads escaped tokens as ordinary characters."""
    from tokenizers import Tokenizer

    spec = json.loads(tokenizer.backend_tokenizer.to_str()) | {"padding": None, "truncation": None}
    unescape = {"type": "Replace", "pattern": {"String": MARKER}, "content": ""}
    steps = [unescape, spec["normalizer"]] if spec["normalizer"] else [unescape]
    spec["normalizer"] = {"type": "Sequence", "normalizers": steps}
    for token in spec["added_tokens"]:
        if control.fullmatch(token["content"]):
            token["normalized"] = False  # so it is looked for while the marker is still there
    return Tokenizer.from_str(json.dumps(spec))
