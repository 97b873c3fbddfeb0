"""Write a plain Hugging Face model with an intervention in its weights."""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any

import pandas as pd
import torch
from transformers import AutoConfig, AutoTokenizer, GenerationConfig

from workbench.checks import check_type
from workbench.data import read_text
from workbench.hooks import STARTS, Ablation, Addition, HeadShift, Intervention, as_intervention
from workbench.model import loading, sources
from workbench.model.loading import check_fits
from workbench.plots.tables import MARKDOWN, to_markdown
from workbench.record import brief, public
from workbench.shipping import weights
from workbench.shipping.weights import Parts, Tokens, logits
from workbench.storage import folders, store

TOLERANCE = 2e-3  # on any logit
ROUNDING = 0.1  # a gap below this may be float32's own noise, as on Pythia, so float64 decides
CHECKED_TOKENS = 64


def bake(model_name: str | Path, shift: Any, folder: str | Path) -> Path:
    """Write the model, with `shift` acting at every position, into a new or empty `folder`.

    What is written is loaded again, and its logits must equal those of the original under hooks. If anything
    fails, nothing is left behind.

    Args:
        model_name: a model or a PEFT adapter, by its name on the Hub or its folder. An adapter is merged.
        shift: a HeadShift, an Addition, an Ablation, or a sum of them. Of a direction, a cone or a
            detector that has both, give the `.ablation()` or the `.addition()`.
        folder: where the Hugging Face model goes.
    """
    shift, target = as_intervention(shift), folders.check_unused(folder)
    parts: Any = shift.acting
    for kind in (type(part) for part in parts):
        if kind.hooks not in (HeadShift.hooks, Addition.hooks, Ablation.hooks):  # a subclass's may differ
            raise ValueError(
                f"This {kind.__name__} cannot be baked; give a HeadShift, an Addition, an Ablation or "
                "a sum of them, or apply it with hooks."
            )
    advice = "give its name on the Hub or its folder, such as one that save_pretrained wrote"
    check_type("model_name", model_name, str | Path, advice)
    name = model_name.expanduser().absolute() if isinstance(model_name, Path) else model_name
    with sources.reading(source := sources.resolved(name)):
        original, base = sources.describe(source)
        if original is None and base is None:
            original = AutoConfig.from_pretrained(source, trust_remote_code=False)  # its error says why not
        if getattr(original, "quantization_config", None):
            raise weights.cannot(original, "its weights are quantised, so a change would not be exact")
        check_fits(original, torch.float32, "cpu")
        # TransformerLens rewires a model and changes its tokenizer, so both are loaded afresh.
        load = partial(sources.read_model, source, base=base)
        plain, tokenizer = load(torch.float32), sources.read_tokenizer(source, base)
    shift.check(_for_checking(plain, tokenizer, shift.parts))
    text = read_text("prose")[0]
    length = min(CHECKED_TOKENS, getattr(plain.config, "max_position_embeddings", CHECKED_TOKENS))
    tokens = tokenizer(text, return_tensors="pt").input_ids[:, :length]
    expected = logits(plain, tokens, parts)
    config = weights.write(plain, parts, tokens)

    nearest = next(parent for parent in target.parents if parent.exists())
    with store.writing(target), TemporaryDirectory(prefix=store.PARTIAL, dir=nearest) as temporary:
        staged = Path(temporary) / "model"
        _save(plain, config, original.dtype, staged)
        tokenizer.save_pretrained(staged)
        del plain  # only one copy of the weights is in memory at a time
        if AutoTokenizer.from_pretrained(staged)(text).input_ids != tokenizer(text).input_ids:
            raise ValueError("The saved tokenizer gives other ids than the original, so nothing was written.")
        gap = _check_logits(load, str(staged), tokens, parts, expected)
        store.write_text(staged / "README.md", _card(source, shift.parts, original, config, gap))
        folders.check_unused(target).mkdir(parents=True, exist_ok=True)
        target.rmdir()
        staged.rename(target)
    return Path(folder).expanduser()


def _for_checking(plain: Any, tokenizer: Any, parts: Sequence[Intervention]) -> Any:
    """A TransformerLens model, or else as much of one as `Intervention.check` needs: sizes, and each W_O."""
    if any("model_sketches" in part.provenance for part in parts):
        with suppress(ValueError):
            return loading.load(plain, tokenizer)
    config = plain.config.get_text_config()
    heads, layers = config.num_attention_heads, config.num_hidden_layers
    outputs = [weights.output_projection(plain, layer, "attention") for layer in range(layers)]
    w_o = [weights.matrix(output).unflatten(0, (heads, -1)) for output in outputs]
    cfg = SimpleNamespace(n_layers=layers, n_heads=heads, d_head=w_o[0].shape[1], d_model=w_o[0].shape[2])
    cfg.d_vocab, cfg.original_architecture = config.vocab_size, type(plain).__name__
    cfg.normalization_type = "RMS" if hasattr(config, "rms_norm_eps") else "LN"
    return SimpleNamespace(
        cfg=cfg,
        blocks=[SimpleNamespace(attn=SimpleNamespace(W_O=own)) for own in w_o],
        embed=SimpleNamespace(W_E=torch.empty(0, 0), parameters=plain.parameters),
        unembed=SimpleNamespace(W_U=None),
    )


def _save(plain: Any, config: Any, stored_as: torch.dtype | None, folder: Path) -> None:
    """What half precision would round stays float32. The rest keeps the checkpoint's dtype, to stay small."""
    if stored_as in (torch.bfloat16, torch.float16):
        for parameter in plain.parameters():
            if torch.equal((narrow := parameter.data.to(stored_as)).float(), parameter.data):
                parameter.data = narrow
    # save_pretrained refuses many published generation configs, such as a temperature with no sampling.
    generation, plain.generation_config = plain.generation_config, GenerationConfig()
    plain.save_pretrained(folder)
    generation.to_json_file(folder / "generation_config.json")
    config.dtype = torch.float32
    config.save_pretrained(folder)


def _check_logits(load: Callable, baked: str, tokens: Tokens, parts: Parts, expected: torch.Tensor) -> str:
    """The largest difference between the reloaded model's logits and the original's under hooks, in words."""
    gap = (logits(sources.read_model(baked, torch.float32), tokens) - expected).abs().max().item()
    dtype, limit = "float32", TOLERANCE
    if TOLERANCE < gap < ROUNDING:
        exact, dtype = logits(load(torch.float64), tokens, parts), "float64"
        gap = (logits(sources.read_model(baked, torch.float64), tokens) - exact).abs().max().item()
        if any(isinstance(part, Ablation) for part in parts):
            # Whole matrices were rounded to float32. That may cost as much as running in float32 does.
            limit = max(limit, (expected - exact).abs().max().item())
    if not gap <= limit:  # NaN too
        raise ValueError(
            f"This cannot be baked exactly: once reloaded, the logits differ from the hooks' by {gap:.3g}, "
            f"above the limit of {limit:.3g}, so nothing was written; apply it with hooks."
        )
    return f"{gap:.1e} in {dtype}"


def _card(source: str, parts: Sequence[Intervention], original: Any, baked: Any, gap: str) -> str:
    """The README, from both models' configs. It is published, so it holds no path or user's text."""
    local = Path(source).is_dir()
    name = _plain(Path(source).resolve().name if local else source).translate(MARKDOWN)
    base_model = "" if local else f"base_model: {json.dumps(source)}\n"
    sections = [
        f"---\nlibrary_name: transformers\n{base_model}tags:\n- activation-steering\n---",
        f"# {name}, steered",
        f"{name} with an activation-steering intervention baked in by concept-workbench "
        f"{version('concept-workbench')}. The base model's licence and terms of use apply. "
        "It needs only transformers: `AutoModelForCausalLM.from_pretrained(folder)`. It loads as float32; "
        "a half-precision `dtype` works too, and rounds the intervention.",
        "The intervention is part of the weights, so it acts at **every position**, the prompt included. "
        "Scores measured with a later start do not carry over: evaluate this model itself.",
        f"It was reloaded with transformers {version('transformers')}: its logits and the hooked base "
        f"model's differed by {gap} at most. **Nothing else was checked**: not vLLM, not llama.cpp, and no "
        "quantised copy. A runtime that skips a bias, or ties the embeddings against the config, runs "
        "another model with no error. Compare its greedy text with that from transformers.",
    ]
    if baked.model_type != original.model_type:
        sections.append(f"Its {original.model_type} base is saved, exactly, as a `{baked.architectures[0]}`.")
    if getattr(original, "tie_word_embeddings", False) and not baked.tie_word_embeddings:
        sections.append("The embedding was changed, so it is no longer tied to the unembedding.")
    if baked.model_type.startswith("qwen3") and any(isinstance(part, HeadShift) for part in parts):
        sections.append(
            "**Warning: do not serve this model with vLLM.** By its source, vLLM's Qwen3 has no bias on "
            "`o_proj`, which holds the HeadShift, so it would run unsteered with no error."
        )
    sections += ["## How it was made", *(to_markdown(_record(part)).rstrip() for part in parts)]
    return "\n\n".join(sections) + "\n"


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
