"""Write a plain Hugging Face model with an intervention in its weights."""

import copy
import shutil
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from workbench.data import read_text
from workbench.hooks import Ablation, Addition, HeadShift, Intervention, as_intervention
from workbench.model import loading, sources
from workbench.model.capacity import check_fits
from workbench.shipping import biases, writers
from workbench.shipping.biases import Bakeable, Constant
from workbench.shipping.card import model_card
from workbench.storage import store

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
    from transformers import AutoConfig, AutoTokenizer

    shift = as_intervention(shift)
    parts, target = _parts(shift), check_unused(folder)
    source = _source(model_name)
    with sources.reading(source):
        original, base = sources.describe(source)
        if base is None:
            original = original or AutoConfig.from_pretrained(source, trust_remote_code=False)  # says why not
            config, constants = _plan(original, parts)
        check_fits(original, torch.float32, "cpu")
        # TransformerLens rewires a model and changes its tokenizer, so both are loaded afresh.
        load = partial(sources.read_model, source, base=base)
        plain, tokenizer = load(torch.float32), sources.read_tokenizer(source, base)
    if base is not None:  # an adapter may have added tokens, or untied the embeddings
        config, constants = _plan(plain.config, parts)
    shift.check(_for_checking(plain, tokenizer, parts))
    text = read_text("prose")[0]
    length = min(CHECKED_TOKENS, getattr(config, "max_position_embeddings", CHECKED_TOKENS))
    tokens = tokenizer(text, return_tensors="pt").input_ids[:, :length]
    expected = _logits(plain, tokens, parts)

    with _appearing(target) as staged:
        writers.project(plain, [part for part in parts if isinstance(part, Ablation)], tokens)
        biases.write_biases(plain, config, constants)
        with store.writing(target):
            _save(plain, config, original.dtype, staged)
            tokenizer.save_pretrained(staged)
        del plain  # only one copy of the weights is in memory at a time
        if AutoTokenizer.from_pretrained(staged)(text).input_ids != tokenizer(text).input_ids:
            raise ValueError("The saved tokenizer gives other ids than the original, so nothing was written.")
        gap = _check_logits(load, staged, tokens, parts, expected)
        store.write_text(staged / "README.md", model_card(source, parts, original, config, gap))
    return Path(folder).expanduser()


def check_unused(folder: str | Path) -> Path:
    """Refuse a folder that holds anything. It needs no model, so a command can ask first."""
    target = Path(folder).expanduser().resolve()
    if any(path.is_file() for path in (target, *target.parents)) or any(target.glob("*")):
        raise ValueError(f"{folder} is a file or holds other things; give a new or empty folder.")
    if target == Path.cwd().resolve():
        raise ValueError("The current folder cannot be replaced by the model's; give a new folder inside it.")
    return target


def _parts(shift: Intervention) -> list[Bakeable]:
    parts = []
    for part in shift.parts:
        # A subclass with hooks of its own may do anything.
        own_hooks = type(part).hooks not in (HeadShift.hooks, Addition.hooks, Ablation.hooks)
        if not isinstance(part, Bakeable) or own_hooks:
            raise ValueError(
                f"This {type(part).__name__} cannot be baked; give a HeadShift, an Addition, an Ablation or "
                "a sum of them, or apply it with hooks."
            )
        parts.append(part)
    return parts


def _plan(config: Any, parts: Sequence[Bakeable]) -> tuple[Any, list[Constant]]:
    """The baked model's config, and what goes into its biases."""
    constants = writers.constants(config, parts)
    untie = any(isinstance(part, Ablation) for part in parts)
    return biases.baked_config(config, constants, untie), constants


def _source(model_name: str | Path) -> str:
    if not isinstance(model_name, str | Path):
        raise ValueError(
            f"Baking starts from the model's files, not from a {type(model_name).__name__}; give its name on "
            "the Hub or its folder. Write a fine-tune in memory, and its tokenizer, with save_pretrained."
        )
    return sources.resolved(
        model_name.expanduser().absolute() if isinstance(model_name, Path) else model_name
    )


def _for_checking(plain: Any, tokenizer: Any, parts: Sequence[Bakeable]) -> Any:
    """A TransformerLens model shows every kind of matrix. Without one, the attention outputs must do."""
    if any("model_sketches" in part.provenance for part in parts):
        with suppress(ValueError):
            return loading.load(plain, tokenizer)
    return biases.outline(plain)


@torch.no_grad()
def _logits(
    plain: Any, tokens: Int[Tensor, "1 pos"], parts: Sequence[Bakeable] = ()
) -> Float[Tensor, "1 pos vocab"]:
    with biases.hooked(plain, parts):
        return plain(tokens).logits


@contextmanager
def _appearing(target: Path) -> Iterator[Path]:
    """Yield a temporary folder that becomes `target` only if the block succeeds."""
    nearest = next(parent for parent in target.parents if parent.exists())
    staged = nearest / f"{store.PARTIAL}{uuid.uuid4().hex[:12]}"
    staged.mkdir()
    try:
        yield staged
        check_unused(target)
        target.parent.mkdir(parents=True, exist_ok=True)
        if target.exists():
            target.rmdir()
        staged.rename(target)
    finally:
        shutil.rmtree(staged, ignore_errors=True)


def _save(plain: Any, config: Any, stored_as: torch.dtype | None, folder: Path) -> None:
    """Half precision would round what was changed, so that stays float32, and the model loads as float32.

    Each tensor that the checkpoint's own dtype holds exactly is stored in it, to keep the files small.
    """
    from transformers import GenerationConfig

    if stored_as in (torch.bfloat16, torch.float16):
        for parameter in plain.parameters():
            if torch.equal((narrow := parameter.data.to(stored_as)).float(), parameter.data):
                parameter.data = narrow
    # save_pretrained refuses many published generation configs, such as a temperature with no sampling.
    generation, plain.generation_config = plain.generation_config, GenerationConfig()
    plain.save_pretrained(folder)
    generation.to_json_file(folder / "generation_config.json")
    config = copy.deepcopy(config)
    config.dtype = torch.float32
    config.save_pretrained(folder)


def _check_logits(
    load: Callable[[torch.dtype], Any],
    baked: Path,
    tokens: Int[Tensor, "1 pos"],
    parts: Sequence[Bakeable],
    expected: Tensor,
) -> str:
    """The largest difference between the reloaded model's logits and the original's under hooks, in words."""
    gap = (_logits(sources.read_model(str(baked), torch.float32), tokens) - expected).abs().max().item()
    dtype, limit = "float32", TOLERANCE
    if TOLERANCE < gap < ROUNDING:
        exact, dtype = _logits(load(torch.float64), tokens, parts), "float64"
        gap = (_logits(sources.read_model(str(baked), torch.float64), tokens) - exact).abs().max().item()
        if any(isinstance(part, Ablation) for part in parts):
            # Whole matrices were rounded to float32. That may cost as much as running in float32 does.
            limit = max(limit, (expected - exact).abs().max().item())
    if not gap <= limit:  # NaN too
        raise ValueError(
            f"This cannot be baked exactly: once reloaded, the logits differ from the hooks' by {gap:.3g}, "
            f"above the limit of {limit:.3g}, so nothing was written; apply it with hooks."
        )
    return f"{gap:.1e} in {dtype}"
