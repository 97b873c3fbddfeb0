"""What every trained method needs: gradients whatever the caller has turned off, and bounded settings."""

from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

from workbench.model.classes import Model, frozen


@contextmanager
def differentiable(model: Model) -> Iterator[None]:
    """A block in which gradients flow through the frozen model, also inside `torch.inference_mode()`.

    Args:
        model: a TransformerLens model. Afterwards it is as it was.
    """
    # Autograd refuses weights that were loaded in inference mode, so aliases of them stand in.
    refused = [
        (store, name, tensor)
        for module in model.modules()
        for store in (module._parameters, module._buffers)
        for name, tensor in store.items()
        if tensor is not None and tensor.is_inference()
    ]
    try:
        with torch.inference_mode(False):
            for store, name, tensor in refused:
                store[name] = _alias(tensor)
            with frozen(model):
                yield
    finally:
        for store, name, tensor in refused:
            store[name] = tensor


def _alias(tensor: Tensor) -> Tensor:
    """An ordinary tensor on the same memory."""
    alias = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    alias.set_(tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())
    return nn.Parameter(alias, requires_grad=False) if isinstance(tensor, nn.Parameter) else alias


def check_between(name: str, value: Any, low: float, high: float) -> None:
    """Refuse a setting at which training would overflow or stand still.

    Args:
        name: the setting's name.
        value: what the user gave.
        low: the least value that is allowed.
        high: the values from here up are refused.
    """
    if not isinstance(value, Real) or not low <= float(value) < high:
        raise ValueError(f"{name}={value!r} is not allowed; give a number from {low:g} to below {high:g}.")
