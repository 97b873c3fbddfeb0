"""The hook functions. `mask` holds the positions to change, and no mask means every position."""

from collections.abc import Callable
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


def project_out(activation: Tensor, hook: Any, *, basis: Tensor, strength: float, mask: Mask) -> Tensor:
    """x - x B^T B for orthonormal rows B, which for one is x - <x, v> v. Computed in float32 or wider."""
    check_size(basis[0], activation.shape[2:])
    wide = activation.to(torch.promote_types(activation.dtype, torch.float32))
    basis = basis.to(wide)
    ablated = wide - strength * (wide @ basis.T) @ basis
    return _where(mask, ablated.to(activation), activation)


def cap(activation: Tensor, hook: Any, *, unit: Tensor, limit: float, strength: float, mask: Mask) -> Tensor:
    """x - max(<x, v> - t, 0) v, computed in float32 or wider."""
    check_size(unit, activation.shape[2:])
    wide = activation.to(torch.promote_types(activation.dtype, torch.float32))
    unit = unit.to(wide)
    capped = wide - strength * (wide @ unit - limit).clamp(min=0)[..., None] * unit
    return _where(mask, capped.to(activation), activation)


def overwrite(z: Tensor, hook: Any, *, heads: list[int], values: Tensor | None, mask: Mask) -> Tensor:
    """z[head] = value, or zero."""
    changed = z.clone()
    changed[:, :, heads] = 0.0 if values is None else values[heads].to(z)
    return _where(mask, changed, z)


def confined(activation: Tensor, hook: Any, *, function: Callable[..., Any], mask: Mask) -> Tensor | None:
    """Call a hook function that knows no mask, and undo what it did outside the mask."""
    # Attention patterns are [batch, head, query, key].
    by_head = hook.name.endswith(("hook_pattern", "hook_attn_scores"))
    axis, before = 2 if by_head else getattr(hook, "pos_dim", None) or 1, activation.clone()
    changed = function(activation, hook=hook)
    if not torch.equal(activation, before):  # it works in place
        activation.copy_(_where(mask, activation, before, axis))
    return None if changed is None else _where(mask, changed, before, axis)


def _where(mask: Mask, changed: Tensor, original: Tensor, axis: int = 1) -> Tensor:
    if mask is None:
        return changed
    if mask.shape[-1] != original.shape[axis]:
        raise ValueError(
            f"The mask covers {mask.shape[-1]} positions but the model got {original.shape[axis]}; "
            "give a [batch, pos] mask for this call's tokens."
        )
    shape = [-1, *(mask.shape[-1] if own == axis else 1 for own in range(1, original.ndim))]
    return torch.where(mask.to(original.device, torch.bool).reshape(shape), changed, original)
