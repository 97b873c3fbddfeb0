"""Load a model as plain TransformerLens, with its weights unprocessed, if it can fit in memory."""

import copy
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from functools import partial
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import psutil
import torch
import transformers

from workbench.checks import check_choice
from workbench.model import architecture, sources
from workbench.model.classes import Model, check_model, has_hooked_transformer
from workbench.model.tokenizer import correct_tokenizer, saved_ends
from workbench.progress import bar

DEFAULT, DEFAULT_HOOKED = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"
DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16", "fp64": "float64"}
BROKEN_RELEASES = ("4.0.", "4.1.", "4.2.", "4.3.")  # of TransformerLens: they cannot stop before the logits
OWN_GROUPS, GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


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
        raise ValueError(f"TransformerLens {release} is too old; run: pip install 'transformer-lens==4.5.*'")
    named = isinstance(name, str | Path | None)
    if device_map is not None and (device is not None or has_hooked_transformer() or not named):
        raise ValueError("device_map needs TransformerLens 4 and a model's name, and cannot go with device.")
    if dtype is not None:
        spelt = DTYPES.get(str(dtype), str(dtype).removeprefix("torch."))
        check_choice("dtype", spelt, DTYPES.values())
        dtype = getattr(torch, spelt)
    place = choose_device(device) if device is not None or (named and device_map is None) else None
    if isinstance(tokenizer, str | Path):
        tokenizer = sources.read_tokenizer(sources.resolved(tokenizer))
    tokenizer = getattr(tokenizer, "tokenizer", tokenizer)  # a multimodal model's processor holds one
    if tokenizer is not None and not hasattr(tokenizer, "backend_tokenizer"):
        raise ValueError(f"tokenizer= is a {type(tokenizer).__name__}; give a fast one from AutoTokenizer.")
    with quietly():
        if named:
            source = sources.resolved(str(name or (DEFAULT_HOOKED if has_hooked_transformer() else DEFAULT)))
            with sources.reading(source):
                model = _from_name(source, tokenizer, dtype or torch.float32, place, device_map)
        else:
            model = _from_object(sources.borrowed(name), tokenizer, dtype, place)
    check_model(model)
    model.eval()
    return model.requires_grad_(False)


def _from_name(name: str, tokenizer: Any, dtype: torch.dtype, device: str | None, device_map: Any) -> Model:
    official, hooked = _official(name), has_hooked_transformer()
    config, base = sources.describe(official or name)
    if config is not None:
        architecture.check_config(config)
        if device is not None:
            check_fits(config, dtype, device)
    ordinary = base is None and tokenizer is None and not (config and architecture.needs_repair(config))
    # TransformerLens 3 lists some models by their names from before the Hub had organisations.
    short = name.removeprefix("openai-community/").removeprefix("distilbert/")
    if hooked and base is None and not _official(short) and not Path(name).is_dir():
        raise ValueError(
            f"TransformerLens 3 has no HookedTransformer for {name}; use a model that it lists, such as "
            "openai-community/gpt2, or install without the `hooked` extra."
        )
    if not ordinary or (not hooked and getattr(config, "model_type", None) in sources.TEXT_ALONE):
        plain = sources.read_model(official or name, dtype, base, device_map=device_map)
        return _from_object(plain, tokenizer or sources.read_tokenizer(official or name, base), None, device)
    if hooked:
        model = _hooked(name, None if official else sources.read_model(name, dtype), dtype, device)
    else:
        model = _bridge(name, config, dtype=dtype, device=device, device_map=device_map)
    if model.tokenizer is not None:  # correct it now, while its files are sure to be there
        files = model.tokenizer.name_or_path
        ends = saved_ends(files) if hooked else None
        correct_tokenizer(model, transformers.AutoTokenizer.from_pretrained(files), ends)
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
            model = _hooked(source, plain, dtype, device or str(plain.device), tokenizer=tokenizer)
    else:
        options = {"hf_model": plain, "tokenizer": tokenizer, "dtype": dtype, "device": device}
        model = _bridge(tokenizer.name_or_path, plain.config, **options)
    correct_tokenizer(model, original, plain.generation_config.eos_token_id)
    return model


def _official(name: str) -> str | None:
    """The name on the Hub of a model that TransformerLens knows by this name."""
    if has_hooked_transformer():
        aliases = import_module("transformer_lens.loading_from_pretrained").make_model_alias_map()
        return aliases.get(name.lower())
    return import_module("transformer_lens.tools.model_registry.registry_io").resolve_model_alias(name)


def _bridge(name: str, config: Any, **options: Any) -> Model:
    # For a multimodal model it reads a processor, and if that fails it installs torchvision unasked.
    if config is not None and config.get_text_config() is not config:
        try:
            import_module("torchvision")
        except Exception as error:
            raise ValueError(
                f"{name} is multimodal, and TransformerLens needs torchvision for it; install the build "
                f"that goes with your PyTorch: pip install torchvision torch=={torch.__version__}"
            ) from error
    return import_module("transformer_lens.model_bridge").TransformerBridge.boot_transformers(name, **options)


def _hooked(name: str, plain: Any, dtype: torch.dtype, device: str | None, **options: Any) -> Model:
    """Made from the Hugging Face model `plain`, it is checked: TransformerLens 3 may guess some parts."""
    from transformer_lens import HookedTransformer
    from transformer_lens.loading_from_pretrained import OFFICIAL_MODEL_NAMES

    read = partial(HookedTransformer.from_pretrained_no_processing, name, dtype=dtype, device=device)
    if plain is None:
        return read()
    misread = f"TransformerLens 3 misreads the model {plain.name_or_path or type(plain).__name__}"
    expected = sources.sample_logits(plain)
    OFFICIAL_MODEL_NAMES.append(name)
    try:
        model = read(hf_model=plain, **options)
        if not sources.agree(sources.sample_logits(model), expected, dtype, plain.dtype):
            raise ValueError("The logits differ from Hugging Face's.")
    except (AssertionError, AttributeError, KeyError, RuntimeError, ValueError) as error:
        raise ValueError(f"{misread}; install without the `hooked` extra.") from error
    finally:
        OFFICIAL_MODEL_NAMES.pop()
    return model


@contextmanager
def quietly() -> Iterator[None]:
    """While weights load, their bar shows only if that is slow, and no notice goes to standard output."""
    set_hook, late = transformers.logging.set_tqdm_hook, {"delay": 5, "leave": False}
    late |= {} if transformers.logging.is_progress_bar_enabled() else {"disable": True}
    earlier_hook = set_hook(lambda _, args, options: bar(*args, **options | late))
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        set_hook(earlier_hook)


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
        warnings.warn("Apple's MPS has given wrong results in silence; check against the CPU.", stacklevel=4)
    return str(device)


def weight_bytes(config: Any, dtype: torch.dtype) -> int:
    """The size of a model's weights, or 0 where the config does not settle it."""
    if config is not None and not getattr(config, "quantization_config", None):
        with suppress(ImportError, ValueError):
            return sources.skeleton(config).num_parameters() * dtype.itemsize
    return 0


def host_bytes() -> int:
    """The most memory that this job can have: the machine's with its swap, or its container's limit."""
    limits = [psutil.virtual_memory().total + psutil.swap_memory().total]
    for line in OWN_GROUPS.read_text().splitlines() if OWN_GROUPS.exists() else []:
        _, controllers, group = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):  # cgroups version 2, or version 1
            root = GROUPS / "memory" if controllers else GROUPS
            file = "memory.limit_in_bytes" if controllers else "memory.max"
            for folder in (own := Path(group.lstrip("/")), *own.parents):
                with suppress(OSError, ValueError):  # absent, or "max"
                    limits.append(int((root / folder / file).read_text()))
    return min(limits)


def check_fits(config: Any, dtype: torch.dtype, device: str) -> None:
    """Refuse a model whose weights alone are more than there is room for."""
    weights = weight_bytes(config, dtype)
    fixes = ["use dtype='bfloat16'"] * (dtype.itemsize > 2) + ["choose a smaller model"]
    needs = f"This model's weights take {weights / 1e9:.3g} GB in {str(dtype).removeprefix('torch.')}"
    on_gpu = torch.device(device).type == "cuda"
    if on_gpu and weights > (room := torch.cuda.get_device_properties(torch.device(device)).total_memory):
        raise ValueError(
            f"{needs}, and the GPU's memory is {room / 1e9:.3g} GB; "
            f"{', '.join(fixes)}, or spread it over several GPUs with device_map='auto'."
        )
    if on_gpu and getattr(config, "dtype", None) == dtype and not has_hooked_transformer():
        return  # the files are mapped, and never copied whole into the host's memory
    # A HookedTransformer is a second copy, and every process that torchrun starts here loads its own.
    processes = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    copies = processes * (2 if has_hooked_transformer() else 1)
    if weights * copies > (room := host_bytes()):
        fixes = ["start fewer processes"] * (processes > 1) + fixes
        times = f", loading holds {copies} copies of them" * (copies > 1)
        raise ValueError(f"{needs}{times}, and the memory here is {room / 1e9:.3g} GB; {' or '.join(fixes)}.")
