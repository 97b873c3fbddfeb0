"""How alike directions and spans are: cosines, principal angles, and what chance would give."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any, Unpack

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from workbench import plots
from workbench.checks import check_choice, check_size, checked_layers, checked_tensor
from workbench.data import Prompt, Shorthand
from workbench.hooks import Intervention, as_rows, as_vector, direction_of, span
from workbench.hooks.spans import Eraser
from workbench.methods.dim import mean_difference, separation
from workbench.model.classes import Model, check_model
from workbench.origin import check_origin
from workbench.passes.capture import collect
from workbench.probes.topics import Labelled, named_sets
from workbench.result import Result

Basis = Float[Tensor, "rank width"]


def principal_cosines(a: Basis, b: Basis) -> Float[Tensor, " angle"]:
    """cos(theta_i) = the singular values of A B^T, for orthonormal rows A and B. The largest comes first."""
    return torch.linalg.svdvals(a @ b.T).clamp(max=1)


def overlap(a: Basis, b: Basis) -> float:
    """Their root mean square: 1 if the smaller span lies in the larger. For a vector r, it is |Br| / |r|."""
    return principal_cosines(a, b).square().mean().sqrt().item()


def chance(a: Basis, b: Basis) -> float:
    """The overlap's root mean square if either is turned at random: sqrt(larger rank / width)."""
    return math.sqrt(max(len(a), len(b)) / a.shape[1])


@dataclass(frozen=True, eq=False, repr=False)
class Cosines(Result):
    """How alike each pair of directions or spans is. `cosines` makes one."""

    bases: dict[str, Basis]
    """Each one's orthonormal rows, by name."""
    signed: list[str]
    """The names of the single directions. A span has no sign."""

    @property
    def matrix(self) -> pd.DataFrame:
        """The signed cosine of two directions; with a span, the root mean square of the principal cosines."""
        names = list(self.bases)
        return pd.DataFrame([[self._cosine(row, column) for column in names] for row in names], names, names)

    @property
    def chance(self) -> pd.DataFrame:
        """The root mean square of each cell of `matrix` for random directions and spans of those ranks."""
        names, bases = list(self.bases), self.bases.values()
        return pd.DataFrame([[chance(a, b) for b in bases] for a in bases], names, names)

    def angles(self, first: str, second: str) -> list[float]:
        """The principal angles between two spans in degrees, from 0 to 90, the smallest first.

        Args:
            first: a name.
            second: another.
        """
        check_choice("first", first, self.bases)
        check_choice("second", second, self.bases)
        return principal_cosines(self.bases[first], self.bases[second]).acos().rad2deg().tolist()

    def to_frame(self) -> pd.DataFrame:
        rows, columns = [], ["first", "second", "cosine", "chance", "smallest_angle", "largest_angle"]
        for (first, a), (second, b) in combinations(self.bases.items(), 2):
            angles = self.angles(first, second)
            rows.append((first, second, self._cosine(first, second), chance(a, b), angles[0], angles[-1]))
        return pd.DataFrame(rows, columns=columns)

    def figure(self) -> plots.Figure:
        """The matrix as a heat map, with the chance level under it and on hover."""
        return plots.cosine_matrix(self.matrix, self.chance)

    def describe(self) -> str:
        pairs = self.to_frame()
        best = pairs.iloc[pairs["cosine"].abs().argmax()]
        return (
            f"{len(self.bases)} compared; the closest are {best['first']!r} and {best['second']!r}, "
            f"with a cosine of {best['cosine']:.2f} (chance {best['chance']:.2f})"
        )

    def _cosine(self, first: str, second: str) -> float:
        a, b = self.bases[first], self.bases[second]
        return (a[0] @ b[0]).item() if first in self.signed and second in self.signed else overlap(a, b)


@torch.no_grad()
def cosines(
    things: Mapping[str, Any],
    model: Model | None = None,
    *,
    layers: Sequence[int] | None = None,
    prompt: Prompt | None = None,
    **shorthand: Unpack[Shorthand],
) -> Cosines:
    """Compare directions and spans, each with each.

    Args:
        things: by name, any directions, cones (their spans), subspaces, detectors, interventions and
            tensors: `[d_model]`, `[rank, d_model]` or `[layer, head, d_head]`. A sum gives each of its parts.
            An eraser gives the span that it removes at each of its blocks.
            Statements or questions give their difference in means at the last token, at each of `layers`.
        model: needed to read statements or questions, and to set a shift of the heads beside the residual
            stream: it then stands for the sum of what it writes there.
        layers: the blocks at whose inputs sets are read. By default all at which their classes differ.
        prompt: the format of the sets' texts. By default a statement is bare.
        **shorthand: `primer=`, `chat=` or `system=`, which set those fields of `prompt`.
    """
    if not isinstance(things, Mapping):
        raise ValueError("Give what is compared by name, as in wb.cosines({'DIM': direction, 'cone': cone}).")
    prompt = Prompt.of(prompt, **shorthand)
    sets = {name: thing for name, thing in things.items() if isinstance(thing, Labelled)}
    if sets and model is None:
        raise ValueError("A set's difference in means is read from a model; give model=.")
    if not sets and layers is not None:
        raise ValueError("layers= says where statements or questions are read; give some, or leave it out.")
    if model is not None:
        check_model(model)
        for name, thing in things.items():
            check_origin(getattr(thing, "provenance", {}), model, repr(name))
        layers = checked_layers(range(model.cfg.n_layers) if layers is None else layers, model.cfg.n_layers)
    if sets:
        named_sets(sets)

    found = {name: list(_parts(name, thing)) for name, thing in things.items() if name not in sets}
    found |= {name: list(_by_layer(name, data, model, layers, prompt)) for name, data in sets.items()}
    entries = [entry for name in things for entry in found[name]]
    if len({name for name, *_ in entries}) < max(2, len(entries)):
        raise ValueError("There must be two or more things to compare, each with a name of its own.")
    rows = {name: own for name, own, _ in entries}
    if model is not None and len({own.ndim for own in rows.values()}) > 1:
        rows = {name: _written(model, own) if own.ndim > 2 else own for name, own in rows.items()}
    _check_comparable(rows)
    bases = {name: span(own.flatten(1)) for name, own in rows.items()}
    return Cosines(bases, [name for name, _, signed in entries if signed])


def _parts(name: Any, thing: Any) -> Iterator[tuple[str, Tensor, bool]]:
    """Each part's name, its rows, and whether it has a sign."""
    thing = direction_of(thing)
    acting = (thing.picked() or thing).acting if isinstance(thing, Intervention) else [thing]
    parts = [each for part in acting for each in _rows(part)]
    layers = [layer for layer, *_ in parts]
    for number, (layer, rows, signed) in enumerate(parts, 1):
        place = f"layer {layer}" if layer is not None and layers.count(layer) == 1 else f"part {number}"
        yield f"{name}, {place}" if parts[1:] else str(name), rows.detach().cpu().double(), signed


def _rows(part: Any) -> list[tuple[int | None, Tensor, bool]]:
    """Its layer, its rows and whether it has a sign. A shift of the heads is one row."""
    if isinstance(part, Eraser):
        return [(layer, writes, False) for layer, writes in zip(part.layers, part.writes, strict=True)]
    if not hasattr(part, "basis") and getattr(as_vector(part), "ndim", 1) == 3:
        return [(None, checked_tensor(as_vector(part), "layer", "head", "d_head")[None], True)]
    rows = as_rows(part)
    signed = len(rows) == 1 and not hasattr(part, "rank")  # a learned subspace's sign is an accident
    return [(getattr(part, "enters", None), rows, signed)]


def _by_layer(
    name: Any, data: Labelled, model: Model, layers: Any, prompt: Prompt
) -> Iterator[tuple[str, Tensor, bool]]:
    activations = collect(model, data, site="resid", window=1, prompt=prompt)
    true, found = activations.labels == 1, False
    for layer in layers:
        x = activations.pooled(1, layer)[:, 0]
        if not separation(r := mean_difference(x, true), x, true).isnan():
            found = True
            yield f"{name}, layer {layer}" if layers[1:] else str(name), r[None].double(), True
    if not found:
        raise ValueError(f"The two classes of {name!r} have the same mean at those layers; give later ones.")


def _written(model: Model, shift: Float[Tensor, "1 layer head d_head"]) -> Float[Tensor, "1 d_model"]:
    check_size(shift[0], (model.cfg.n_layers, model.cfg.n_heads, model.cfg.d_head))
    outputs = (block.attn.W_O.cpu().double().flatten(0, 1) for block in model.blocks)
    return torch.stack([own.flatten() @ w_o for own, w_o in zip(shift[0], outputs, strict=True)]).sum(0)[None]


def _check_comparable(rows: dict[str, Tensor]) -> None:
    first, like = next(iter(rows.items()))
    for name, own in rows.items():
        if not own.any():
            raise ValueError(f"{name!r} is zero, so it has no direction; leave it out.")
        if own.shape[1:] != like.shape[1:]:
            fix = "compare things of one model" if own.ndim == like.ndim else "give model= to compare them"
            shapes = f"{first!r} has the shape {list(like.shape[1:])} and {name!r} {list(own.shape[1:])}"
            raise ValueError(f"{shapes}; {fix}.")
