"""The norms between a head and the logits, as linear maps, on either TransformerLens class.

A norm computes g * (x - mean x) / sigma + b, and RMSNorm skips the mean. With sigma held at its value for the
whole x, that is linear, so each term of a sum x has its own share of the output.
"""

from typing import Any

from jaxtyping import Float
from torch import Tensor, nn

from workbench.model.classes import PLAIN_LOGITS, Model, is_bridge

NORMS_AFTER = ("Olmo2", "Olmo3")  # HookedTransformer runs their `ln1` on the attention's output


def check_linear(model: Model) -> None:
    """Refuse a model whose heads reach the logits by any other way than `W_O`, norms and `W_U`."""
    if is_bridge(model):
        family = model.original_model.config.model_type
        known = family in PLAIN_LOGITS
    else:
        family = str(model.cfg.original_architecture)
        known = not family.startswith(NORMS_AFTER)
    if not known:
        raise ValueError(
            f"Attribution does not know the norms and scales of {family}; use wb.patch, or a model of "
            f"one of these families: {', '.join(sorted(PLAIN_LOGITS))}."
        )
    for part in [*(block.attn.o for block in model.blocks), model.unembed] if is_bridge(model) else []:
        own = part.original_component
        if type(own).__name__ not in ("Linear", "Conv1D") or own.weight.is_meta:
            raise ValueError(
                f"Attribution cannot read this {family}'s quantised or offloaded weights; use wb.patch."
            )


def through_norm(
    model: Model, norm: Any, u: Float[Tensor, "... d_model"], x: Float[Tensor, "... d_model"]
) -> Float[Tensor, "... d_model"]:
    """The v for which v . x = u . (norm(x) - b). Where the model has no such norm, it is u."""
    if norm is None:
        return u
    if is_bridge(model):
        config, own = model.original_model.config, norm.original_component
        centres = isinstance(own, nn.LayerNorm)
        eps = own.eps if centres else config.rms_norm_eps
        gain = own.weight.to(u) + config.model_type.startswith("gemma")  # whose weights count from 1
    else:
        centres, eps = type(norm).__name__.startswith("LayerNorm"), model.cfg.eps
        gain = norm.w.to(u) if hasattr(norm, "w") else 1  # processing folds it into the next matrix
    v = u * gain
    if centres:
        v, x = v - v.mean(dim=-1, keepdim=True), x - x.mean(dim=-1, keepdim=True)
    return v / (x.square().mean(dim=-1, keepdim=True) + eps).sqrt()
