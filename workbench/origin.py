"""Which model a vector belongs to."""

from typing import Any

import torch

# Rounding to bfloat16 moves a sketch by about 0.3%; an unrelated model moves it by 100% or more.
SKETCH_TOLERANCE = 0.015


def weight_sketch(model: Any) -> list[float]:
    """A few output weights that tell models apart, whatever their name, class or dtype.

    Differences of columns are used because TransformerLens' weight centring leaves them unchanged.
    """
    corners = [model.blocks[layer].attn.W_O.detach()[0, :4, :5].float().cpu() for layer in (0, -1)]
    return torch.stack(corners).diff(dim=-1).flatten().tolist()


def check_origin(provenance: dict[str, Any], model: Any, what: str) -> None:
    """Refuse a thing that was fitted on another model. A hand-made one has no sketch, and passes."""
    if "model_sketch" not in provenance:
        return
    theirs, ours = torch.tensor(provenance["model_sketch"]), torch.tensor(weight_sketch(model))
    if theirs.shape != ours.shape or (theirs - ours).norm() > SKETCH_TOLERANCE * ours.norm():
        raise ValueError(
            f"{what} comes from another model ({provenance.get('model')}), whose weights differ from this "
            "one's; load that model, or fit it again on this one."
        )
