"""The README of a baked model. It is published with the model, so it holds no path or user's text."""

import json
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import pandas as pd

from workbench.hooks import STARTS, HeadShift, Intervention
from workbench.plots.tables import MARKDOWN, to_markdown
from workbench.record import brief, public


def model_card(source: str, parts: Sequence[Intervention], original: Any, baked: Any, gap: str) -> str:
    """The card in Markdown, from both models' configs and the largest `gap` found between their logits."""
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
    made = public(part.provenance)
    rows: list[Any] = [("size", part.describe()), ("start before baking", STARTS[part.start][1])]
    rows += [(key, made.get(key)) for key in ("data", "data_fingerprint", "scaled_by")]
    rows += made["settings"].items() if isinstance(made.get("settings"), dict) else ()
    shown = [(_plain(key), _plain(value)) for key, value in rows if value is not None]
    return pd.DataFrame(shown, columns=[type(part).__name__, "value"])


def _plain(value: Any) -> str:
    text = f"{value:.4g}" if isinstance(value, float) else value if isinstance(value, str) else brief(value)
    return "".join(filter(str.isprintable, text))
