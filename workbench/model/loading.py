"""Load a model as plain TransformerLens, with its weights unprocessed."""

import copy
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from workbench.model import architecture, sources
from workbench.model.capacity import check_fits
from workbench.model.classes import Model, check_model, has_hooked_transformer
from workbench.model.tokenizer import correct_tokenizer, saved_ends

DEFAULT, DEFAULT_HOOKED = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"
DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16", "fp64": "float64"}
BROKEN_RELEASES = ("4.0.", "4.1.", "4.2.", "4.3.")  # of TransformerLens: they cannot stop before the logits


@torch.inference_mode(False)  # nothing could be trained against weights that were made in that mode
def load(
    name: str | Path | torch.nn.Module | None = None,
    tokenizer: Any = None,
    *,
    dtype: str | torch.dtype | None = None,
    device: str | torch.device | None = None,
    device_map: str | dict[str, Any] | None = None,
) -> Model:
    """A frozen `TransformerBridge`, or on TransformerLens 3 a `HookedTransformer`.

    Its tokenizer adds a BOS only where Hugging Face's does. An adapter is merged into the weights, and of a
    multimodal Gemma-3 the language model is taken. What cannot fit in memory is refused before it is read.
    So is an architecture that would give wrong results, with the cause.

    Args:
        name: a model or a PEFT adapter, by its name on the Hub or its folder; or a Hugging Face or PEFT
            model object. That object stays as it is. A bridge shares its weights, so load it again after
            training it further.
        tokenizer: a Hugging Face tokenizer, which is copied, or its name. By default the model's own.
        dtype: "float32", "bfloat16", "float16" or "float64". By default float32, and an object's own.
        device: by default a CUDA GPU if there is one, and otherwise the CPU. An object stays where it is.
        device_map: spreads the model over several GPUs through accelerate, as in `from_pretrained`.
    """
    if (release := version("transformer-lens")).startswith(BROKEN_RELEASES):
        raise ValueError(
            f"TransformerLens {release} is not supported; run: pip install 'transformer-lens==4.5.*'"
        )
    named = isinstance(name, str | Path | None)
    if device_map is not None and (device is not None or has_hooked_transformer() or not named):
        raise ValueError("device_map needs TransformerLens 4 and a model's name, and cannot go with device.")
    dtype = None if dtype is None else _dtype(dtype)
    place = choose_device(device) if device is not None or (named and device_map is None) else None
    tokenizer = _checked_tokenizer(tokenizer)
    with quietly():
        if named:
            source = sources.resolved(str(name or (DEFAULT_HOOKED if has_hooked_transformer() else DEFAULT)))
            with sources.reading(source):
                model = _from_name(source, tokenizer, dtype or torch.float32, place, device_map)
        else:
            model = _from_object(sources.borrowed(name), tokenizer, dtype, place)
    check_model(model)
    model.eval()
    model.requires_grad_(False)
    return model


def _from_name(name: str, tokenizer: Any, dtype: torch.dtype, device: str | None, device_map: Any) -> Model:
    official = _official(name)
    config, base = sources.describe(official or name)
    if config is not None:
        architecture.check_config(config)
        if device is not None:
            check_fits(config, dtype, device)
    ordinary = base is None and tokenizer is None and not (config and architecture.needs_repair(config))
    if has_hooked_transformer():
        # It lists some models by their names from before the Hub had organisations.
        short = name.removeprefix("openai-community/").removeprefix("distilbert/")
        if base is None and not _official(short) and not Path(name).is_dir():
            raise ValueError(
                f"TransformerLens 3 has no HookedTransformer for {name}; use a model that it lists, such as "
                "openai-community/gpt2, or install without the `hooked` extra."
            )
        if ordinary and official:
            return _corrected(_hooked(name, dtype, device))
        if ordinary:
            return _corrected(_checked_hooked(name, sources.read_model(name, dtype), dtype, device))
    elif ordinary and getattr(config, "model_type", None) not in sources.TEXT_ALONE:
        return _corrected(_bridge(name, config, dtype=dtype, device=device, device_map=device_map))
    plain = sources.read_model(official or name, dtype, base, device_map=device_map)
    return _from_object(plain, tokenizer or sources.read_tokenizer(official or name, base), None, device)


def _corrected(model: Model) -> Model:
    """Undo TransformerLens' changes to the tokenizer now, while its files are sure to be there."""
    from transformers import AutoTokenizer

    if model.tokenizer is not None:
        name = model.tokenizer.name_or_path
        ends = saved_ends(name) if has_hooked_transformer() else None
        correct_tokenizer(model, AutoTokenizer.from_pretrained(name), ends)
    return model


def _from_object(plain: Any, original: Any, dtype: torch.dtype | None, device: str | None) -> Model:
    """Wrap the Hugging Face model `plain`, which is changed, with a copy of the tokenizer `original`."""
    architecture.check_config(plain.config)
    plain, name = sources.text_model(plain), plain.name_or_path
    plain.name_or_path = name = sources.resolved(name) if name and Path(name).is_dir() else name
    architecture.repair(plain)
    plain.config.architectures = [type(plain).__name__]
    original = original or sources.read_tokenizer(name)
    if original.vocab_size > (rows := plain.config.get_text_config().vocab_size):
        raise ValueError(f"The tokenizer has more tokens than the model's {rows}; give the model's own.")
    tokenizer = copy.deepcopy(original)
    # Told that it adds a BOS, TransformerLens does not read it again, which would lose the user's changes.
    tokenizer.init_kwargs["add_bos_token"] = True
    tokenizer.name_or_path, tokenizer.padding_side = name or type(plain).__name__, "right"
    if has_hooked_transformer():
        with TemporaryDirectory() as folder:  # it reads the config by name, even for a model that it is given
            plain.config.save_pretrained(folder)
            source, dtype = name if _official(name) else folder, dtype or plain.dtype
            model = _checked_hooked(source, plain, dtype, device or str(plain.device), tokenizer=tokenizer)
    else:
        options = {"hf_model": plain, "tokenizer": tokenizer, "dtype": dtype, "device": device}
        model = _bridge(tokenizer.name_or_path, plain.config, **options)
    correct_tokenizer(model, original, plain.generation_config.eos_token_id)
    return model


def _checked_tokenizer(tokenizer: Any) -> Any:
    if isinstance(tokenizer, str | Path):
        tokenizer = sources.read_tokenizer(sources.resolved(tokenizer))
    tokenizer = getattr(tokenizer, "tokenizer", tokenizer)  # a multimodal model's processor holds one
    if tokenizer is not None and not hasattr(tokenizer, "backend_tokenizer"):
        raise ValueError(f"tokenizer= is a {type(tokenizer).__name__}; give a fast one from AutoTokenizer.")
    return tokenizer


def _official(name: str) -> str | None:
    """The name on the Hub of a model that TransformerLens knows by this name."""
    if has_hooked_transformer():
        aliases = import_module("transformer_lens.loading_from_pretrained").make_model_alias_map()
        return aliases.get(name.lower())
    return import_module("transformer_lens.tools.model_registry.registry_io").resolve_model_alias(name)


def _bridge(name: str, config: Any, **options: Any) -> Model:
    from transformer_lens.model_bridge import TransformerBridge

    # For a multimodal model it reads a processor, and if that fails it installs torchvision unasked.
    if config is not None and config.get_text_config() is not config:
        try:
            import_module("torchvision")
        except Exception as error:
            raise ValueError(
                f"{name} is multimodal, and TransformerLens needs torchvision for it; install the build "
                f"that goes with your PyTorch: pip install torchvision torch=={torch.__version__}"
            ) from error
    return TransformerBridge.boot_transformers(name, **options)


def _hooked(name: str, dtype: torch.dtype, device: str | None, **options: Any) -> Model:
    from transformer_lens import HookedTransformer

    return HookedTransformer.from_pretrained_no_processing(name, dtype=dtype, device=device, **options)


def _checked_hooked(name: str, plain: Any, dtype: torch.dtype, device: str | None, **options: Any) -> Model:
    """For an unlisted name TransformerLens 3 guesses parts of the architecture, so the result is checked."""
    from transformer_lens.loading_from_pretrained import OFFICIAL_MODEL_NAMES

    shown = plain.name_or_path or type(plain).__name__
    misread = ValueError(f"TransformerLens 3 misreads the model {shown}; install without the `hooked` extra.")
    expected = sources.sample_logits(plain)
    OFFICIAL_MODEL_NAMES.append(name)
    try:
        model = _hooked(name, dtype, device, hf_model=plain, **options)
        agree = sources.agree(sources.sample_logits(model), expected, dtype, plain.dtype)
    except (AssertionError, AttributeError, KeyError, RuntimeError, ValueError) as error:
        raise misread from error
    finally:
        OFFICIAL_MODEL_NAMES.pop()
    if not agree:
        raise misread
    return model


@contextmanager
def quietly() -> Iterator[None]:
    """While weights load, their bar shows only if that is slow, and no notice goes to standard output."""
    from transformers.utils.logging import set_tqdm_hook

    def late_bar(make_bar: Any, args: tuple, options: dict[str, Any]) -> Any:
        return make_bar(*args, **options | {"delay": 5, "leave": False})

    earlier_hook = set_tqdm_hook(late_bar)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        set_tqdm_hook(earlier_hook)


def choose_device(device: str | torch.device | None) -> str:
    """The user's device, or else a CUDA GPU or the CPU. Apple's MPS is never chosen unasked."""
    if device is None:
        return "cuda" if torch.cuda.is_available() else "cpu"
    try:
        kind = torch.device(device).type
    except (RuntimeError, TypeError) as error:
        raise ValueError(f"{device!r} is not a device; use cpu, cuda, cuda:1 or mps.") from error
    if kind == "cuda" and not torch.cuda.is_available():
        raise ValueError("This PyTorch sees no CUDA GPU; use device='cpu', or install a CUDA build.")
    if kind == "mps":
        warnings.warn(
            "Apple's MPS has given wrong TransformerLens results with no error; check yours against the CPU.",
            stacklevel=4,
        )
    return str(device)


def _dtype(dtype: str | torch.dtype) -> torch.dtype:
    name = str(dtype).removeprefix("torch.")
    if (name := DTYPES.get(name, name)) not in DTYPES.values():
        raise ValueError(f"dtype={dtype!r} is not supported; use one of {list(DTYPES.values())}.")
    return getattr(torch, name)
