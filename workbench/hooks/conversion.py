"""The one way from a direction, a cone, a subspace, a detector or an intervention to its vectors."""

from numbers import Real
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from workbench.checks import check_size, checked_tensor
from workbench.hooks.base import Intervention, direction_of

DEPENDENT = 1e-5  # a singular value of unit rows below this is float32's rounding


def as_vector(thing: Any) -> Tensor:
    """The vector of a direction, a cone's centre, a detector or an intervention. A tensor is kept."""
    found = direction_of(thing)
    if not isinstance(found, Intervention):
        return getattr(found, "vector", found)
    part, *others = (found.picked() or found).acting
    if others:
        raise ValueError(f"This has several parts ({found.describe()}); give one of its .parts.")
    if not hasattr(part, "vector"):
        raise ValueError(f"This {type(found).__name__} has no vector; give a direction, or a tensor.")
    return part.vector


def as_rows(thing: Any) -> Float[Tensor, "rank d_model"]:
    """The basis of a cone or a subspace, a vector as one row, or a list of any of these, stacked."""
    if isinstance(thing, list | tuple) and thing and not isinstance(thing[0], Real):
        parts = [as_rows(each).cpu() for each in thing]
        for part in parts:
            check_size(part[0], parts[0].shape[1:])
        return torch.cat(parts)
    given: Any = thing.basis if hasattr(thing, "basis") else as_vector(thing)
    if getattr(given, "ndim", 1) == 1:
        return checked_tensor(given, "d_model")[None]
    return checked_tensor(given, "rank", "d_model")


def unit(vector: Float[Tensor, "... d_model"]) -> Float[Tensor, "... d_model"]:
    """Each row at length 1, in float32 or wider."""
    wide = vector.to(torch.promote_types(vector.dtype, torch.float32))
    wide = wide / wide.detach().abs().amax(dim=-1, keepdim=True)  # or its squares could overflow or vanish
    return wide / wide.norm(dim=-1, keepdim=True)


def span(rows: Float[Tensor, "row d_model"]) -> Float[Tensor, "rank d_model"]:
    """An orthonormal basis of what the rows span. They may be of any length, and depend on each other."""
    if len(rows) == 1:
        return unit(rows)
    units = unit(rows[rows.any(dim=-1)]).cpu()
    columns = units.double().T
    _, sizes, mixes = torch.linalg.svd(columns.detach(), full_matrices=False)
    if (sizes > DEPENDENT).sum() < len(units):
        columns = columns @ mixes[sizes > DEPENDENT].T
    # Where singular values tie, an SVD's own basis is arbitrary and has no gradient.
    q, r = torch.linalg.qr(columns)
    return (q * r.diagonal().sign()).T.to(units.dtype)
