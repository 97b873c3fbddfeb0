"""Which model made a result."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from workbench.model.classes import Model, is_bridge
from workbench.model.tokenizer import BOS_FLAGS, defaults_of, tokenizer_of
from workbench.origin import is_processed, sketch
from workbench.record import Record

PACKED = (torch.int8, torch.uint8, torch.int32, torch.float8_e4m3fn)  # how quantised layers keep weights


def model_name(model: Model) -> str:
    """The name on the Hub, or a folder's last part: a shared file should not reveal where it was made."""
    name = str(tokenizer_of(model).name_or_path or model.cfg.model_name)
    if is_bridge(model):
        name = str(model.original_model.name_or_path or name)
    return Path(name).resolve().name if Path(name).is_absolute() or Path(name).is_dir() else name


def provenance(model: Model, data: Any = None, **settings: Any) -> dict[str, Any]:
    """The record that every result carries: its model, its set of `data` if any, and its settings."""
    record = {
        "model": model_name(model),
        "model_class": type(model).__name__,
        "dtype": str(next(model.embed.parameters()).dtype).removeprefix("torch."),
        "processed_weights": is_processed(model),
        "model_sketches": sketch(model),
    }
    if data is not None:
        record |= {"data": data.name, "data_fingerprint": data.fingerprint}
    return Record.of(record | {"settings": settings})


def model_fingerprint(model: Model) -> str:
    """A hash of every weight, the dtype, the configuration and the tokenizer: the key of the disk cache."""
    tokenizer, defaults = tokenizer_of(model), defaults_of(model)
    config = (model.original_model.config if is_bridge(model) else model.cfg).to_dict()
    config = {key: value for key, value in config.items() if "name" not in key and key != "device"}
    vocabulary = json.loads(tokenizer.backend_tokenizer.to_str()) | {"padding": None, "truncation": None}
    for key, value in defaults.uncorrected.items():
        if key in (described := config if key in BOS_FLAGS else vocabulary):
            described[key] = value
    parts = [type(model).__name__, config, vocabulary, tokenizer.chat_template, defaults.leading]
    digest = hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode())
    for weight in _weights(getattr(model, "original_model", model)):
        digest.update(f"{weight.dtype}{weight.shape}".encode())
        digest.update(weight.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _weights(model: Any) -> Iterator[Tensor]:
    """Each parameter once, fetched if it is offloaded, and all that a quantised layer keeps elsewhere."""
    from accelerate.utils import align_module_device

    seen: set[Tensor] = set()
    for module in model.modules():
        new = {name: each for name, each in module.named_parameters(recurse=False) if each not in seen}
        seen.update(new.values())
        with align_module_device(module) if any(each.is_meta for each in new.values()) else nullcontext():
            own = [module._parameters[name] for name in new]
            buffers = list(module.buffers(recurse=False))
            own += buffers if any(each.dtype in PACKED for each in own + buffers) else []
            own += [module.weight().dequantize()] if callable(getattr(type(module), "weight", None)) else []
            # A tensor that wraps others, as torchao's do, has no bytes of its own.
            yield from (each.dequantize() if hasattr(each, "__tensor_flatten__") else each for each in own)
