"""The hook functions. `mask` holds the positions to change, and no mask means every position."""

from typing import Any

import torch
from jaxtyping import Bool
from torch import Tensor

from workbench.checks import check_size

Mask = Bool[Tensor, "batch pos"] | None


def add(activation: Tensor, hook: Any, *, vector: Tensor, mask: Mask) -> Tensor:
    """x + v"""
    check_size(vector, activation.shape[2:])
    return _where(mask, activation + vector.to(activation), activation)


def project_out(activation: Tensor, hook: Any, *, unit: Tensor, strength: float, mask: Mask) -> Tensor:
    """x - <x, v> v, computed in float32 or wider."""
    check_size(unit, activation.shape[2:])
    wide = activation.to(torch.promote_types(activation.dtype, torch.float32))
    unit = unit.to(wide)
    ablated = wide - strength * (wide @ unit)[..., None] * unit
    return _where(mask, ablated.to(activation), activation)


def overwrite(z: Tensor, hook: Any, *, heads: list[int], values: Tensor | None, mask: Mask) -> Tensor:
    """z[head] = value, or zero."""
    changed = z.clone()
    changed[:, :, heads] = 0.0 if values is None else values[heads].to(z)
    return _where(mask, changed, z)


def _where(mask: Mask, changed: Tensor, original: Tensor) -> Tensor:
    if mask is None:
        return changed
    if mask.shape[-1] != original.shape[1]:
        raise ValueError(
            f"The mask covers {mask.shape[-1]} positions but the model got {original.shape[1]}; "
            "give a [batch, pos] mask for this call's tokens."
        )
    trailing = (1,) * (original.ndim - 2)
    return torch.where(
        mask.to(original.device, torch.bool).reshape(*mask.shape, *trailing), changed, original
    )
