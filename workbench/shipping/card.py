"""The README of a baked model. It is published with the model, so it names no local path."""

import json
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path, PureWindowsPath
from typing import Any

import pandas as pd

from workbench.hooks import STARTS, HeadShift, Intervention
from workbench.plots.tables import MARKDOWN, to_markdown

LONGEST_VALUE = 500


def model_card(source: str, parts: Sequence[Intervention], original: Any, baked: Any, gap: str) -> str:
    """The card, in Markdown.

    Args:
        source: the base model's name on the Hub, or its folder.
        parts: the interventions that were baked.
        original: the base model's config.
        baked: the baked model's config.
        gap: the largest logit difference that was found, in words.
    """
    local = Path(source).is_dir()
    name = _plain(Path(source).resolve().name if local else source).translate(MARKDOWN)
    base_model = "" if local else f"base_model: {json.dumps(source)}\n"
    changes = [
        "The intervention is part of the weights, so it now acts at **every position**, the prompt included. "
        "Scores measured with a later start do not carry over: evaluate this model itself.",
        "It loads as float32. A half-precision `dtype` works too, and rounds the intervention.",
    ]
    if baked.model_type != original.model_type:
        changes.append(
            f"The base is a {original.model_type} model, which has no place for the new biases. "
            f"It is saved as the equivalent `{baked.architectures[0]}`."
        )
    if getattr(original, "tie_word_embeddings", False) and not baked.tie_word_embeddings:
        changes.append("The embedding was changed, so it is no longer tied to the unembedding.")
    sections = [
        f"---\nlibrary_name: transformers\n{base_model}tags:\n- activation-steering\n---",
        f"# {name}, steered",
        f"{name} with an activation-steering intervention baked in by concept-workbench "
        f"{version('concept-workbench')}. The base model's licence and terms of use apply. "
        "Only transformers is needed to load it:",
        "```python\nfrom transformers import AutoModelForCausalLM, AutoTokenizer\n\n"
        'model = AutoModelForCausalLM.from_pretrained("this-folder")\n'
        'tokenizer = AutoTokenizer.from_pretrained("this-folder")\n```',
        "\n".join(f"- {change}" for change in changes),
        "## Where it keeps its effect",
        *_runtimes(parts, baked, gap),
        "## How it was made",
        *(to_markdown(_record(part)).rstrip() for part in parts),
    ]
    return "\n\n".join(sections) + "\n"


def _runtimes(parts: Sequence[Intervention], baked: Any, gap: str) -> list[str]:
    paragraphs = [
        f"It was reloaded with transformers {version('transformers')}: its logits and the hooked base "
        f"model's differed by {gap} at most. **Nothing else was checked**: not vLLM, not llama.cpp, and no "
        "quantised copy. A runtime that skips a bias, or ties the embeddings against the config, runs "
        "another model with no error. Compare its greedy text with that from transformers."
    ]
    if any(isinstance(part, HeadShift) for part in parts):
        fact = (
            "The HeadShift is a bias on the attention's output. "
            "By its source, vLLM's Qwen3 has no bias on `o_proj`"
        )
        paragraphs.append(
            f"**Warning: do not serve this model with vLLM.** {fact}, so there the shift would be dropped: "
            "it would run unsteered, with no error."
            if baked.model_type.startswith("qwen3")
            else f"{fact}, and would run unsteered with no error. This is another family, but check it too."
        )
    return paragraphs


def _record(part: Intervention) -> pd.DataFrame:
    record: dict[str, Any] = {"size": part.describe(), "start before baking": STARTS[part.start][1]}
    for key in ("data", "data_fingerprint", "scaled_by"):
        record[key] = part.provenance.get(key)
    settings = part.provenance.get("settings")
    rows = [*record.items(), *(settings.items() if isinstance(settings, dict) else ())]
    shown = [(_plain(key), _plain(value)) for key, value in rows if value is not None]
    return pd.DataFrame(shown, columns=[type(part).__name__, "value"])


def _plain(value: Any) -> str:
    """One short line with no control characters. Of an absolute path, only the last part is kept."""
    if isinstance(value, list | tuple):
        text = ", ".join(map(_plain, value))
    elif isinstance(value, dict):
        text = ", ".join(f"{_plain(key)}: {_plain(item)}" for key, item in value.items())
    else:
        text = f"{value:.4g}" if isinstance(value, float) else str(value)
        if (path := PureWindowsPath(text)).root:  # it understands both kinds of slash
            text = path.name
    text = "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)
    return text if len(text) <= LONGEST_VALUE else f"{text[:LONGEST_VALUE]}..."
