"""The built-in interventions. Each is a few lines around one hook function."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import product
from numbers import Integral, Real
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from workbench.checks import NotApplicable, check_size, checked_heads, checked_tensor
from workbench.hooks.base import STARTS, BuiltIn, HeadOutputs, Hooks, Intervention, direction_of
from workbench.hooks.conversion import as_rows, as_vector, span, unit
from workbench.hooks.functions import Mask, add, cap, overwrite, project_out
from workbench.hooks.sites import RESIDUAL_WRITES, residual_site, z_site


@dataclass(frozen=True, eq=False, repr=False)
class HeadShift(BuiltIn):
    """Add a constant to the heads' outputs: the term alpha * sigma * theta of ITI's equation 2."""

    vector: Float[Tensor, "layer head d_head"]
    """What is added to each head's `hook_z`, in that activation's units."""
    start: str = field(default="last", kw_only=True)
    """The first position that `score` and `generate` change. By default it is the last prompt token."""
    pointwise = True

    def __post_init__(self) -> None:
        super().__post_init__()
        _take_vector(self, "layer", "head", "d_head")

    def hooks(self, mask: Mask = None) -> Hooks:
        return [
            (z_site(layer), partial(add, vector=vector, mask=mask))
            for layer, vector in enumerate(self.vector)
            if vector.requires_grad or vector.any()
        ]

    @property
    def heads(self) -> list[tuple[int, int]]:
        """The (layer, head) pairs that are shifted."""
        return [(layer, head) for layer, head in self.vector.any(dim=-1).nonzero().tolist()]

    def check_shape(self, cfg: Any) -> None:
        check_size(self.vector, (cfg.n_layers, cfg.n_heads, cfg.d_head))

    def _scaled(self, factor: float) -> Self:
        return replace(self, vector=self.vector * factor)

    def randomised(self, rng: np.random.Generator, outputs: HeadOutputs | None = None) -> Self:
        random = _turned(self, rng)
        if outputs is None:
            return random
        theta = F.normalize(random.vector, dim=-1)
        vector = outputs.sigma(theta)[..., None] * theta
        return random._with("vector", vector * (self.vector.norm() / vector.norm()).item())

    def at_random_heads(self, rng: np.random.Generator, outputs: HeadOutputs) -> Self:
        return _control(self, vector=outputs.shift(outputs.other_heads(len(self.heads), rng)))

    def describe(self) -> str:
        layers, heads, _ = self.vector.shape
        return f"{len(self.heads)} of {layers * heads} heads, norm {self.vector.norm():.3g}"

    def to_frame(self) -> pd.DataFrame:
        rows = [(layer, head, self.vector[layer, head].norm().item()) for layer, head in self.heads]
        return pd.DataFrame(rows, columns=["layer", "head", "norm"])


@dataclass(frozen=True, eq=False, repr=False)
class Addition(BuiltIn):
    """Add a vector to the residual stream at the input of one block."""

    vector: Float[Tensor, " d_model"]
    """What is added, in the residual stream's units."""
    layer: int
    """The block, counted from 0."""
    after: bool = field(default=False, kw_only=True)
    """Add it to the block's output instead, which is how to reach the last block's."""
    pointwise = True

    def __post_init__(self) -> None:
        super().__post_init__()
        _take_vector(self, "d_model")
        _check_layer(self.layer)
        if not self.vector.any() and self.provenance.get("scaled_by") != 0:
            raise ValueError("The vector is zero, so adding it would change nothing; give a direction.")

    @property
    def enters(self) -> int:
        """The first block that sees it. After the last block, that is the number of blocks."""
        return self.layer + self.after

    def hooks(self, mask: Mask = None) -> Hooks:
        hook = partial(add, vector=self.vector, mask=mask)
        site = f"blocks.{self.layer}.hook_resid_post" if self.after else residual_site(self.layer)
        return [(site, hook)] if self.vector.any() else []

    def check_shape(self, cfg: Any) -> None:
        check_size(self.vector, (cfg.d_model,))
        _check_layer(self.layer, cfg.n_layers)

    def _scaled(self, factor: float) -> Self:
        scaled_by = self.provenance.get("scaled_by", 1.0) * factor
        return replace(self, vector=self.vector * factor, provenance={"scaled_by": scaled_by})

    def randomised(self, rng: np.random.Generator, outputs: HeadOutputs | None = None) -> Self:
        return _turned(self, rng)

    def describe(self) -> str:
        return f"{'after ' * self.after}layer {self.layer}, norm {self.vector.norm():.3g}"

    def to_frame(self) -> pd.DataFrame:
        return pd.DataFrame({"layer": [self.layer], "norm": [self.vector.norm().item()]})


@dataclass(frozen=True, eq=False, repr=False)
class Ablation(BuiltIn):
    """Remove a direction or a span from the residual stream, and from all that any block writes to it."""

    vector: Float[Tensor, "*rank d_model"]
    """A direction, or rows that span what is removed: any basis, a subspace or a list of directions. Lengths
    play no part. A cone alone stands for its centre, and `cone.basis` for its span."""
    strength: float = 1.0
    """The share of the component that is removed from the embedding and from each write."""
    pointwise = True

    def __post_init__(self) -> None:
        super().__post_init__()
        given: Any = self.vector
        if isinstance(given, list | tuple) or hasattr(given, "rank"):  # a subspace has one, and no centre
            _inherit(self, *(given if isinstance(given, list | tuple) else [given]))
            object.__setattr__(self, "vector", as_rows(given).squeeze(0))
        _take_vector(self, *["rank"] * (getattr(as_vector(self.vector), "ndim", 1) > 1), "d_model")
        _check_direction(self.vector)
        object.__setattr__(self, "strength", _finite("strength", self.strength))

    @property
    def basis(self) -> Float[Tensor, "rank d_model"]:
        """Orthonormal rows that span what is removed."""
        return span(torch.atleast_2d(self.vector))

    def hooks(self, mask: Mask = None) -> Hooks:
        return [(self._acts_at, partial(project_out, basis=self.basis, strength=self.strength, mask=mask))]

    @classmethod
    def _joined(cls, parts: Sequence[Intervention]) -> Sequence[Intervention]:
        # One after another, each ablation would bring back part of those before it. So the whole ones act
        # together, where the last ablation stands; from each start, on the span of all that have begun.
        own: dict[int, Any] = {at: each for at, each in enumerate(parts) if type(each).hooks is cls.hooks}
        whole = {at: part for at, part in own.items() if part.strength == 1}
        if len(own) < 2 or cls.hooks is not Ablation.hooks:
            return parts
        begun, joined = [], {}
        for part in sorted(whole.values(), key=lambda part: STARTS[part.start]):
            begun.append(part)
            joined[part.start] = replace(part, vector=begun) if begun[1:] else part
        before = [part for at, part in enumerate(parts[: max(own) + 1]) if at not in whole]
        return [*before, *joined.values(), *parts[max(own) + 1 :]]

    def _acts_at(self, name: str) -> bool:
        # A partial ablation would compound if it were applied to the stream again in every block.
        again = name.endswith("hook_resid_pre") and name != residual_site(0)
        return bool(RESIDUAL_WRITES.fullmatch(name)) and not (again and self.strength != 1)

    def check_shape(self, cfg: Any) -> None:
        check_size(self.vector, (*self.vector.shape[:-1], cfg.d_model))
        if str(getattr(cfg, "architecture", "")).startswith(("Gemma4", "Gemma3n")):
            raise ValueError(
                "This model's blocks add a per-layer embedding or rescale their sum, which an ablation "
                "cannot reach; use another family."
            )
        if not getattr(cfg, "do_layer_norm_before", True):
            raise ValueError(
                "This model applies a norm after each sum (as OPT-350m does), which puts an ablated "
                "direction back; use a pre-norm model."
            )

    def _scaled(self, factor: float) -> Self:
        return replace(self, strength=self.strength * factor)

    def randomised(self, rng: np.random.Generator, outputs: HeadOutputs | None = None) -> Self:
        return _turned(self if self.vector.ndim == 1 else replace(self, vector=self.basis), rng)

    def describe(self) -> str:
        rank, width = self.basis.shape
        what = "one direction" if rank == 1 else f"a span of {rank} dimensions"
        return f"{what} of {width}, every layer, strength {self.strength:g}"

    def to_frame(self) -> pd.DataFrame:
        rank, width = self.basis.shape
        return pd.DataFrame({"width": [width], "strength": [self.strength], "rank": [rank]})


@dataclass(frozen=True, eq=False, repr=False)
class Cap(BuiltIn):
    """Limit the residual stream's projection on a direction, and leave it alone below the limit."""

    vector: Float[Tensor, " d_model"]
    """The direction. Its length plays no part. For a floor, negate both it and the limit."""
    layer: int
    """The block at whose input it acts, counted from 0."""
    limit: float
    """The largest projection that is left, in the residual stream's units."""
    strength: float = 1.0
    """The share of the excess that is removed."""
    pointwise = True

    def __post_init__(self) -> None:
        super().__post_init__()
        _take_vector(self, "d_model")
        _check_layer(self.layer)
        _check_direction(self.vector)
        for name in ("limit", "strength"):
            object.__setattr__(self, name, _finite(name, getattr(self, name)))

    def hooks(self, mask: Mask = None) -> Hooks:
        hook = partial(cap, unit=unit(self.vector), limit=self.limit, strength=self.strength, mask=mask)
        return [(residual_site(self.layer), hook)]

    def check_shape(self, cfg: Any) -> None:
        check_size(self.vector, (cfg.d_model,))
        _check_layer(self.layer, cfg.n_layers)

    def _scaled(self, factor: float) -> Self:
        return replace(self, strength=self.strength * factor)

    def describe(self) -> str:
        return f"layer {self.layer}, limit {self.limit:.3g}, strength {self.strength:g}"


@dataclass(frozen=True, eq=False, repr=False)
class HeadAblation(BuiltIn):
    """Replace the outputs of some (layer, head) pairs by zero, or by `means`."""

    heads: Sequence[tuple[int, int]]
    """The (layer, head) pairs, both counted from 0."""
    means: Float[Tensor, "layer head d_head"] | None = None
    """Every head's replacement, in the units of `hook_z`. By default it is zero."""
    pointwise = True

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "heads", checked_heads(self.heads))
        if self.means is not None:
            object.__setattr__(self, "means", checked_tensor(self.means, "layer", "head", "d_head"))

    def hooks(self, mask: Mask = None) -> Hooks:
        hooks: Hooks = []
        for layer in sorted({layer for layer, _ in self.heads}):
            heads = [head for own_layer, head in self.heads if own_layer == layer]
            values = None if self.means is None else self.means[layer]
            hooks.append((z_site(layer), partial(overwrite, heads=heads, values=values, mask=mask)))
        return hooks

    def check_shape(self, cfg: Any) -> None:
        checked_heads(self.heads, cfg.n_layers, cfg.n_heads)
        if self.means is not None:
            check_size(self.means, (cfg.n_layers, cfg.n_heads, cfg.d_head))

    def at_random_heads(self, rng: np.random.Generator, outputs: HeadOutputs) -> Self:
        heads = outputs.other_heads(len(self.heads), rng)
        return _control(self, heads=heads, means=None if self.means is None else outputs.means())

    def describe(self) -> str:
        return f"{len(self.heads)} heads set to {'zero' if self.means is None else 'their means'}"

    def to_frame(self) -> pd.DataFrame:
        return pd.DataFrame(self.heads, columns=["layer", "head"])


def _take_vector(made: HeadShift | Addition | Ablation | Cap, *axes: str) -> None:
    _inherit(made, made.vector)
    object.__setattr__(made, "vector", checked_tensor(as_vector(made.vector), *axes))


def _inherit(made: Intervention, *sources: Any) -> None:
    """Where a fitted thing was given for a vector, keep the model and format of that."""
    for source, name in product(map(direction_of, sources), ("provenance", "prompt", "seen")):
        if not getattr(made, name) and hasattr(source, name):
            object.__setattr__(made, name, getattr(source, name))


def _turned(like: Any, rng: np.random.Generator) -> Any:
    """Each of its vectors at the same length, in a Gaussian direction."""
    if not like.vector.any():
        raise NotApplicable(f"This {type(like).__name__} is zero, so it has no directions to draw at random.")
    theta = F.normalize(torch.from_numpy(rng.standard_normal(like.vector.shape)).float(), dim=-1)
    return _control(like, vector=theta * like.vector.detach().cpu().norm(dim=-1, keepdim=True))


def _control(like: Any, **changes: Any) -> Any:
    return replace(like, **changes, provenance={}, seen=(), retention=None)


def _check_layer(layer: Any, layers: float = math.inf) -> None:
    if not isinstance(layer, Integral) or layer < 0:
        raise ValueError(f"layer={layer!r} is not a layer; give a whole number from 0 up.")
    if int(layer) >= layers:
        raise ValueError(f"The model has no layer {layer}; use 0 to {layers - 1}.")


def _check_direction(vector: Float[Tensor, " d_model"]) -> None:
    if not vector.any():
        raise ValueError("The vector is zero, so it has no direction; give a non-zero one.")


def _finite(name: str, value: Any) -> Any:
    """A float, or a tensor as it is, since it may be being trained."""
    number = value.detach() if isinstance(value, Tensor) else value
    if not isinstance(number, Real | Tensor) or not math.isfinite(number):
        raise ValueError(f"{name}={value!r} is not allowed; give a finite number, such as 1.")
    return value if isinstance(value, Tensor) else float(number)
