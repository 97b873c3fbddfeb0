"""Directions and cones in the residual stream: orthonormal bases, samples and cosines."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

import pandas as pd
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from workbench import plots
from workbench.checks import check_count, check_positive, check_seed, check_size, checked_tensor
from workbench.data.judge import Judge
from workbench.data.prompt import Prompt
from workbench.hooks import Ablation, Addition, HeadShift, as_rows, as_vector, direction_of
from workbench.result import Result

KL_LIMIT = 0.1
ROUNDING = 1e-6


def orthonormal(vectors: Float[Tensor, "size d_model"]) -> Float[Tensor, "size d_model"]:
    """Gram-Schmidt on the rows of `vectors`, in order. QR alone may flip one, which gives another cone."""
    q, r = torch.linalg.qr(F.normalize(vectors.detach().cpu().double(), dim=-1, eps=1e-300).T)
    if r.diagonal().abs().min() < ROUNDING:
        raise ValueError("A basis vector is zero or a combination of the others; give independent vectors.")
    return (q * r.diagonal().sign()).T.float().contiguous()


def cone_samples(
    basis: Float[Tensor, "size d_model"], n: int, generator: torch.Generator
) -> Float[Tensor, "n d_model"]:
    """`n` draws of v = Bc / |Bc| from a CPU `generator`, with B the `basis` and c = |N(0, I)|."""
    return F.normalize(torch.randn(n, len(basis), generator=generator).abs().to(basis) @ basis, dim=-1)


def check_cone_size(size: int, width: int) -> None:
    check_count("size", size)
    if size > width:
        raise ValueError(f"A cone of size {size} does not fit in a width of {width}; use {width} or fewer.")


@dataclass(frozen=True, eq=False, repr=False)
class Retention(Result):
    """What ablating a cone's samples costs on instructions: KL(original || ablated), in nats per token."""

    samples: pd.DataFrame
    """Each sample's `kl` over whole continuations and `first_token_kl`, on the `screened` instructions."""
    worst: float
    """The KL of the worst of those samples, on all the `instructions`."""
    screened: int
    """How many instructions each sample got."""
    instructions: int
    """How many the worst sample got."""
    limit: float
    """The highest KL that is accepted, in nats per token."""
    provenance: dict[str, Any]
    """The model, the instructions and the seed."""

    @property
    def kl(self) -> float:
        """The mean over samples."""
        return float(self.samples["kl"].mean())

    @property
    def rejected(self) -> bool:
        """Whether the worst sample is above the limit."""
        return self.worst > self.limit

    def describe(self) -> str:
        outcome = "REJECTED: above" if self.rejected else "accepted: within"
        worst = f"worst sample {self.worst:.3f} on {self.instructions}"
        return f"KL {self.kl:.3f} on {self.screened} instructions, {worst}, {outcome} {self.limit:g}"

    def to_frame(self) -> pd.DataFrame:
        return self.samples.assign(rejected=self.rejected)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Concept(Result):
    """What a direction and a cone share."""

    judge: Judge | None = None
    """The prompt and the frozen threshold that it was fitted with."""
    retention: Retention | None = None
    """Set by `kl_filter`."""
    prompt: Prompt | None = None
    """The format that this was made in, or None if it was made by hand."""
    seen: Sequence[str] = ()
    """Fingerprints of the instructions that it was fitted on, which `kl_filter` leaves out."""
    provenance: dict[str, Any] = field(default_factory=dict)
    """The model, data and settings that made it. It is empty if it was made by hand."""

    @property
    def rejected(self) -> bool:
        """Whether `kl_filter` found that ablating it damages the model."""
        return self.retention is not None and self.retention.rejected

    def as_cone(self) -> "Cone":
        """Itself, or for a direction the cone of size 1."""
        raise NotImplementedError

    def _addition(self, vector: Tensor, layer: int | None) -> Addition:
        if layer is None:
            raise ValueError(f"This {type(self).__name__} has no layer to be added at; make it with layer=.")
        return Addition(vector, layer, **self._handed_on())

    def _handed_on(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("retention", "prompt", "seen", "provenance")}


@dataclass(frozen=True, eq=False, repr=False)
class Direction(Concept):
    """One vector. From `dim` it is the raw difference in means, so its length is the size of an addition."""

    vector: Float[Tensor, " d_model"]
    """In the units of the residual stream."""
    layer: int | None = None
    """The block at whose input it was read, and is added."""
    position: int = -1
    """The prompt token at which it was read, counted from the end."""
    candidates: pd.DataFrame | None = None
    """Every layer and position that `dim` considered."""
    failed: list[str] = field(default_factory=list)
    """Which of `dim`'s filters it fails. It is empty unless no candidate passed them all."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "vector", checked_tensor(as_vector(self.vector), "d_model"))
        if not self.vector.any():
            raise ValueError("The vector is zero, so it has no direction; give a non-zero one.")

    @property
    def unit(self) -> Float[Tensor, " d_model"]:
        """The vector at length 1."""
        wide = self.vector.cpu().double()  # the squares of float32 values can overflow, or vanish
        return (wide / wide.norm()).float().to(self.vector.device)

    @property
    def length(self) -> float:
        """The vector's norm."""
        return self.vector.detach().cpu().double().norm().item()

    def ablation(self) -> Ablation:
        """Remove the direction from the whole residual stream."""
        return Ablation(self.vector, **self._handed_on())

    def addition(self) -> Addition:
        """Add the vector at its layer."""
        return self._addition(self.vector, self.layer)

    def as_cone(self) -> "Cone":
        return Cone(self.unit[None], self.layer, self.length, judge=self.judge, **self._handed_on())

    def figure(self) -> plots.Figure:
        """The candidates by layer."""
        if self.candidates is None:
            raise ValueError("Only a direction from wb.dim has candidates to draw.")
        return plots.candidates_by_layer(self.candidates)

    def describe(self) -> str:
        failed = f", FAILS on {' and '.join(self.failed)}" if self.failed else ""
        filtered = "" if self.retention is None else f", {self.retention.describe()}"
        return f"layer {self.layer}, position {self.position}, norm {self.length:.3g}{failed}{filtered}"

    def to_frame(self) -> pd.DataFrame:
        if self.candidates is None:
            return pd.DataFrame({"layer": [self.layer], "norm": [self.length]})
        return self.candidates.sort_values(["chosen", "separation"], ascending=False, ignore_index=True)


@dataclass(frozen=True, eq=False, repr=False)
class Cone(Concept):
    """All non-negative combinations of an orthonormal basis. Other vectors go through Gram-Schmidt first."""

    basis: Float[Tensor, "size d_model"]
    """One vector in each row, or a list of directions."""
    layer: int | None = None
    """The block at whose input its directions are added."""
    alpha: float = 1.0
    """The length of an addition at `layer`."""
    losses: pd.DataFrame | None = None
    """The terms of the training loss, step by step."""

    def __post_init__(self) -> None:
        given = as_rows(self.basis) if isinstance(self.basis, Result | list | tuple) else self.basis
        basis = checked_tensor(given, "size", "d_model").detach().cpu().float()
        check_cone_size(*basis.shape)
        check_positive("alpha", self.alpha)
        error = (basis.double() @ basis.double().T - torch.eye(len(basis))).abs().max()
        object.__setattr__(self, "basis", basis if error < ROUNDING else orthonormal(basis))

    @property
    def size(self) -> int:
        """The number of basis vectors."""
        return len(self.basis)

    @property
    def vector(self) -> Float[Tensor, " d_model"]:
        """The cone's centre, at the length `alpha`."""
        return float(self.alpha) * self._unit(None)

    def samples(self, n: int = 8, seed: int = 0) -> Float[Tensor, "n d_model"]:
        """Seeded unit vectors inside the cone.

        Args:
            n: how many.
            seed: fixes them.
        """
        check_count("n", n)
        check_seed(seed)
        return cone_samples(self.basis, n, torch.Generator().manual_seed(int(seed)))

    def ablation(self, which: int | Tensor | None = None) -> Ablation:
        """Remove one direction from the whole residual stream.

        Args:
            which: a basis vector's number from 0, a sample, or by default the cone's centre.
        """
        return Ablation(self._unit(which), **self._handed_on())

    def addition(self, which: int | Tensor | None = None) -> Addition:
        """Add one direction at the cone's layer, with the length `alpha`.

        Args:
            which: as in `ablation`.
        """
        return self._addition(float(self.alpha) * self._unit(which), self.layer)

    def cosines(self, direction: Any) -> pd.DataFrame:
        """Each basis vector's signed `cosine` to a direction r, and r's `span_share`, |Br| / |r|.

        `chance` and `span_chance` are their root mean squares for a random r.

        Args:
            direction: r, as a vector of any length, a direction, a cone (its centre), a detector or an
                intervention.
        """
        unit = as_direction(direction).unit.detach().cpu()
        check_size(unit, self.basis.shape[1:])
        cosines, chance = self.basis @ unit, 1 / math.sqrt(len(unit))
        table = pd.DataFrame(
            {"size": self.size, "vector": range(1, self.size + 1), "cosine": cosines.tolist()}
        )
        span = {"span_share": cosines.norm().item(), "span_chance": chance * math.sqrt(self.size)}
        return table.assign(chance=chance, **span, rejected=self.rejected)

    def as_cone(self) -> "Cone":
        return self

    def figure(self) -> plots.Figure:
        """The terms of the training loss, step by step."""
        if self.losses is None:
            raise ValueError("This cone has no training losses to draw; fit one with wb.fit_cone.")
        return plots.curves(self.losses.set_index("step"), "Step", "Loss")

    def describe(self) -> str:
        filtered = "not yet KL-filtered" if self.retention is None else self.retention.describe()
        return f"size {self.size} in width {self.basis.shape[1]}, {filtered}"

    def to_frame(self) -> pd.DataFrame:
        columns = {"layer": self.layer, "alpha": self.alpha, "rejected": self.rejected}
        return pd.DataFrame({"vector": range(1, self.size + 1), **columns})

    def _unit(self, which: int | Tensor | None) -> Float[Tensor, " d_model"]:
        if isinstance(which, Integral | int):
            if not 0 <= which < self.size:
                raise ValueError(f"The cone has no basis vector {which}; use 0 to {self.size - 1}.")
            return self.basis[int(which)]
        unit = Direction(self.basis.sum(dim=0) if which is None else which).unit
        check_size(unit, self.basis.shape[1:])
        return unit


def has_rays(thing: Any) -> bool:
    """Whether it is measured one direction at a time. A subspace, which has a `rank`, is removed whole."""
    return isinstance(thing, Concept) and not hasattr(thing, "rank")


def at_site(
    vector: Tensor, site: str, layer: int, head: int | None, shape: Sequence[int], **known: Any
) -> Direction | HeadShift:
    """A vector that was read at a site of that `shape`, as what would add it there."""
    if head is not None:
        shift = torch.zeros(*shape)
        shift[layer, head] = vector
        return HeadShift(shift, **known)
    enters = layer + (site != "resid")  # what a block writes is first read by the next one
    return Direction(vector, enters if enters < shape[0] else None, **known)


def as_direction(thing: Any) -> Direction:
    """The vector of anything that `as_vector` takes, with whatever it knows of its layer and its making."""
    if isinstance(thing := direction_of(thing), Direction):
        return thing
    names = ("judge", "prompt", "seen", "provenance")
    known = {name: getattr(thing, name) for name in names if hasattr(thing, name)}
    return Direction(as_vector(thing), getattr(thing, "enters", getattr(thing, "layer", None)), **known)
