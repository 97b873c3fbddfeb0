"""Which model made a result."""

import hashlib
import json
from pathlib import Path
from typing import Any

import torch

from workbench.model.classes import Model, is_bridge
from workbench.model.tokens import leading_ids, tokenizer_of
from workbench.origin import weight_sketch


def model_name(model: Model) -> str:
    """The name on the Hub, or a folder's last part: a shared file should not reveal where it was made."""
    name = str(tokenizer_of(model).name_or_path or model.cfg.model_name)
    if is_bridge(model):
        name = str(model.original_model.name_or_path or name)
    return Path(name).resolve().name if Path(name).is_absolute() or Path(name).is_dir() else name


def provenance(model: Model, data: Any = None, **settings: Any) -> dict[str, Any]:
    """The record that every result carries: its model, its data and its settings."""
    processed = (
        model.compatibility_mode if is_bridge(model) else str(model.cfg.normalization_type).endswith("Pre")
    )
    record = {
        "model": model_name(model),
        "model_class": type(model).__name__,
        "dtype": str(next(model.embed.parameters()).dtype).removeprefix("torch."),
        "processed_weights": bool(processed),
        "model_sketch": weight_sketch(model),
    }
    if data is not None:
        record |= {"data": data.name, "data_fingerprint": data.fingerprint}
    return record | {"settings": settings}


def model_fingerprint(model: Model) -> str:
    """A hash of every weight, the dtype, the configuration and the tokenizer: the key of the disk cache."""
    inner = model.original_model if is_bridge(model) else model
    config = inner.config.to_dict() if is_bridge(model) else model.cfg.to_dict()
    config = {key: value for key, value in config.items() if "name" not in key and key != "device"}
    tokenizer = tokenizer_of(model)
    vocabulary = json.loads(tokenizer.backend_tokenizer.to_str()) | {"padding": None, "truncation": None}
    described = [type(model).__name__, config, vocabulary, tokenizer.chat_template, leading_ids(model)]
    digest = hashlib.sha256(json.dumps(described, sort_keys=True, default=str).encode())
    for parameter in inner.parameters():
        digest.update(f"{parameter.dtype}{parameter.shape}".encode())
        digest.update(parameter.detach().cpu().contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()
