"""A plain Hugging Face language model from what a user has: a name, a folder, an adapter or an object."""

import copy
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
import transformers
from jaxtyping import Float
from torch import Tensor, nn

CHECKED_TOKENS = 16
TEXT_ALONE = {"gemma3"}  # multimodal families whose language model is an ordinary one


def resolved(name: str | Path) -> str:
    """A name on the Hub as it is, or a folder's absolute path."""
    folder = Path(name).expanduser()
    if folder.is_dir():
        return str(folder.absolute())
    if str(name).startswith((".", "/", "~")):
        raise FileNotFoundError(f"There is no folder {name}; give a model's folder or its name on the Hub.")
    return str(name)


@contextmanager
def reading(name: str) -> Iterator[None]:
    """Turn a failure to read a model's files into a short ValueError that keeps the error's link."""
    try:
        yield
    except OSError as error:
        first, *others = str(error).splitlines() or [type(error).__name__]
        reason = " ".join([first, *[line for line in others if "://" in line][:1]])
        raise ValueError(
            f"The model {name!r} could not be loaded ({reason}); "
            "check its name, your connection and your access to it."
        ) from error


def describe(name: str) -> tuple[Any, str | None]:
    """The config, or None if it cannot be read; and for an adapter, the name of its base."""
    config = base = None
    with suppress(OSError, ValueError):
        if not (Path(name) / "adapter_config.json").is_file():
            return transformers.AutoConfig.from_pretrained(name, trust_remote_code=False), None
    with suppress(OSError, ValueError):
        if file := transformers.utils.find_adapter_config_file(name):
            base = json.loads(Path(file).read_text("utf-8")).get("base_model_name_or_path") or ""
            config = transformers.AutoConfig.from_pretrained(base, trust_remote_code=False) if base else None
    return config, base


def read_model(name: str, dtype: torch.dtype, base: str | None = None, **options: Any) -> Any:
    """The Hugging Face model in a folder or on the Hub. An adapter is merged into its `base`."""
    # Only eager attention applies Gemma-2's soft cap.
    options = {"dtype": dtype, "attn_implementation": "eager", **options}
    if base is None:
        return transformers.AutoModelForCausalLM.from_pretrained(name, **options).eval()
    if not base or describe(base)[0] is None:
        raise ValueError(
            f"The adapter's base model ({base!r}) cannot be read; correct base_model_name_or_path in its "
            "adapter_config.json, or give wb.load a PeftModel."
        )
    try:
        from peft import AutoPeftModelForCausalLM
    except ImportError:
        raise ValueError(f"{name} is a PEFT adapter; to load it, run: pip install peft") from None
    plain = merged(AutoPeftModelForCausalLM.from_pretrained(name, **options).eval())
    plain.name_or_path = name
    return plain


def read_tokenizer(*names: str | None) -> Any:
    """The first tokenizer that is found under these names, such as an adapter's and then its base's."""
    for name in filter(None, names):
        with suppress(OSError, TypeError, ValueError):
            tokenizer = transformers.AutoTokenizer.from_pretrained(name)
            if len(tokenizer) > len(tokenizer.added_tokens_decoder):  # with no files, it is made empty
                return tokenizer
    raise ValueError("No tokenizer was found; save one in the model's folder, or give wb.load tokenizer=.")


def borrowed(model: Any) -> Any:
    """A copy of the user's model that shares its weights, and may be rewired, frozen and moved."""
    model = getattr(model, "_orig_mod", model)  # inside torch.compile
    if not hasattr(model, "get_output_embeddings") or model.get_output_embeddings() is None:
        raise ValueError(
            f"A {type(model).__name__} is not a Hugging Face language model; give a name, a folder, or a "
            "model from AutoModelForCausalLM or PEFT. A TransformerLens model needs no loading."
        )
    if any(type(each).__module__.startswith("transformer_lens") for each in model.modules()):
        raise ValueError("TransformerLens has already rewired this model; use its bridge, with no loading.")
    # Merging an adapter writes into its layers, and nothing can be trained against an inference tensor.
    adapted = {id(each) for layer in _adapted(model).values() for each in layer.parameters()}
    shared: dict[int, Any] = {}
    for tensor in (*model.parameters(), *model.buffers()):
        if type(tensor) in (Tensor, nn.Parameter):
            own = tensor.detach().clone() if id(tensor) in adapted or tensor.is_inference() else tensor.data
            shared[id(tensor)] = nn.Parameter(own, False) if isinstance(tensor, nn.Parameter) else own
        elif id(tensor) not in adapted:  # quantised
            shared[id(tensor)] = tensor
    for module in model.modules():
        if (offloaded := getattr(getattr(module, "_hf_hook", None), "weights_map", None)) is not None:
            shared[id(offloaded)] = offloaded
    return merged(copy.deepcopy(model, shared).eval())


def _adapted(model: nn.Module) -> dict[str, Any]:
    return {name: module for name, module in model.named_modules() if "base_layer" in module._modules}


def merged(model: Any) -> Any:
    """The model with any adapter added into its weights, in place: a bridge would miss parts of one."""
    if not hasattr(model, "peft_config") and not _adapted(model):
        return model
    expected = sample_logits(model)
    try:
        if hasattr(model, "get_base_model"):
            model = model.merge_and_unload()
        for name, layer in _adapted(model).items():  # put there by transformers' own load_adapter
            layer.merge()
            model.set_submodule(name, layer.get_base_layer())
        if not agree(sample_logits(model), expected, model.dtype):
            raise NotImplementedError("Merging changed the logits.")
    except (AttributeError, NotImplementedError) as error:
        raise ValueError(
            "This adapter cannot be merged into the weights without changing what the model computes; "
            "use one that can, such as a LoRA on a base that is not quantised, and leave it enabled."
        ) from error
    model._hf_peft_config_loaded = False  # or save_pretrained would look for the adapter
    return model


def text_model(plain: Any) -> Any:
    """The language model inside a multimodal Gemma-3, which shares its weights. Any other model as it is."""
    if plain.config.model_type not in TEXT_ALONE:
        return plain
    text = skeleton(plain.config.get_text_config())
    text.model, text.lm_head = plain.get_decoder(), plain.get_output_embeddings()
    text.config, text.generation_config = text.model.config, plain.generation_config
    text.name_or_path = plain.name_or_path
    if hasattr(plain.config, "quantization_config"):
        text.config.quantization_config = plain.config.quantization_config
    if placed := getattr(plain, "hf_device_map", None):
        text.hf_device_map = {name.replace(".language_model", ""): to for name, to in placed.items()}
    return text.eval()


def skeleton(config: Any) -> Any:
    """A model's modules, with no weights behind them."""
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(copy.deepcopy(config))


@torch.no_grad()
def sample_logits(model: Any) -> Float[Tensor, "1 pos vocab"]:
    """The logits for a few fixed tokens, to check that a conversion changed nothing."""
    device = next((each.device for each in model.parameters() if not each.is_meta), "cpu")
    output = model(torch.arange(CHECKED_TOKENS, device=device)[None])
    return getattr(output, "logits", output)[:, -CHECKED_TOKENS:].float().cpu()


def agree(found: Tensor, expected: Tensor, *dtypes: torch.dtype) -> bool:
    """Whether two models' `sample_logits` differ by no more than rounding in their `dtypes`."""
    rounding = max(1e-3, *(8 * torch.finfo(dtype).eps for dtype in dtypes))
    return not (found - expected).norm() > rounding * expected.norm()
