"""A model's tokenizer, and what it was like before TransformerLens made it add a BOS."""

import json
from contextlib import suppress
from typing import Any, NamedTuple

from workbench.model.classes import Model, is_bridge

BOS_FLAGS = ("default_prepend_bos", "tokenizer_prepends_bos")


class TokenizerDefaults(NamedTuple):
    """What TransformerLens loses when it loads a model. It is kept on the tokenizer, so copies have it."""

    leading: list[int]  # the ids that the original tokenizer puts before plain text
    ends: int | list[int] | None  # the generation config's end tokens, which a HookedTransformer drops
    uncorrected: dict[str, Any]  # what `correct_tokenizer` replaced, which the model's fingerprint reads


def tokenizer_of(model: Model) -> Any:
    """The model's Hugging Face tokenizer."""
    if getattr(model, "tokenizer", None) is None:
        raise ValueError("This model has no tokenizer; load it with wb.load(name), or set model.tokenizer.")
    return model.tokenizer


def defaults_of(model: Model) -> TokenizerDefaults:
    """`wb.load` records them. For a model that was loaded otherwise, they are read on first use."""
    from transformers import AutoTokenizer

    tokenizer = tokenizer_of(model)
    if not hasattr(tokenizer, "workbench_defaults"):
        name = tokenizer.name_or_path
        try:
            original = AutoTokenizer.from_pretrained(name) if name else tokenizer
        except (OSError, ValueError) as error:
            raise ValueError(
                f"The tokenizer's files ({name}) are needed to see whether it adds a BOS, and cannot be "
                "read from here; load the model with wb.load."
            ) from error
        ends = saved_ends(name) if name and not is_bridge(model) else None
        tokenizer.workbench_defaults = TokenizerDefaults(_leading(original), ends, {})
    return tokenizer.workbench_defaults


def saved_ends(name: str) -> int | list[int] | None:
    """The end tokens in the generation config of a model on the Hub or in a folder, or else in its config."""
    from transformers import GenerationConfig

    for file in ("generation_config.json", "config.json"):
        with suppress(OSError, ValueError):
            return GenerationConfig.from_pretrained(name, file).eos_token_id
    return None


def correct_tokenizer(model: Model, original: Any, ends: int | list[int] | None) -> None:
    """Make `model.tokenizer`, `to_tokens` and all that takes text add a BOS only where `original` does."""
    tokenizer, leading = tokenizer_of(model), _leading(original)
    uncorrected = {flag: getattr(model.cfg, flag) for flag in BOS_FLAGS}
    if _leading(tokenizer) != leading:
        uncorrected["post_processor"] = json.loads(tokenizer.backend_tokenizer.to_str())["post_processor"]
        tokenizer.add_bos_token = bool(leading)
        tokenizer.backend_tokenizer.post_processor = original.backend_tokenizer.post_processor
    for flag in BOS_FLAGS:
        setattr(model.cfg, flag, bool(leading))
    tokenizer.workbench_defaults = TokenizerDefaults(leading, ends, uncorrected)


def _leading(tokenizer: Any) -> list[int]:
    ids, bare = tokenizer("a").input_ids, tokenizer("a", add_special_tokens=False).input_ids
    return ids[: ids.index(bare[0])] if bare else []
