"""Which model a vector belongs to: the same one, one with nearby weights, or an unrelated one.

A result keeps a sketch of its model. From each matrix of each layer, a small even grid of weights is read,
and brought to a form that TransformerLens' folding and centring leave unchanged. The sketch holds that
patch's size and a few sums of it with fixed signs. Sums move as far as the weights do.
"""

import base64
import hashlib
import re
import warnings
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from typing import Any, Literal
from weakref import WeakKeyDictionary

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor, nn

from workbench.record import Record

GRID, SUMS, TOKEN_PATCHES = 24, 4, 8
SIGNS = np.frombuffer(hashlib.shake_128().digest(GRID**2 * SUMS), np.uint8).reshape(-1, SUMS) % 2 * 2.0 - 1
# Rounding to bfloat16 moves a sketch by about 0.3%; an unrelated model moves it by 100% or more.
SKETCH_TOLERANCE = 0.015
EXACT_TOLERANCE = 3e-4  # where neither model was rounded, or both in the same way
RELATED = 0.5  # the least cosine between the sketches of a model and its fine-tune

# Each kind of matrix: its sublayer, its name in a HookedTransformer, and the norm that is folded into it.
MATRICES = {
    "q": ("attn", "W_Q", "ln1"),
    "k": ("attn", "W_K", "ln1"),
    "v": ("attn", "W_V", "ln1"),
    "o": ("attn", "W_O", None),
    "in": ("mlp", "W_in", "ln2"),
    "gate": ("mlp", "W_gate", "ln2"),
    "out": ("mlp", "W_out", None),
}
KINDS = [*MATRICES, "embed", "unembed"]

# Hugging Face's model types that llama.cpp calls by another name, both without punctuation.
IN_LLAMA_CPP = {"mistral": "llama", "mixtral": "llama", "phi": "phi2", "cohere": "commandr", "olmo3": "olmo2"}
IN_LLAMA_CPP |= {"deepseekv2": "deepseek2", "deepseekv3": "deepseek2", "gptbigcode": "starcoder"}

Provenance = dict[str, Any]

_warned: "WeakKeyDictionary[Any, dict[int, Provenance]]" = WeakKeyDictionary()


def check_origin(provenance: Provenance, model: Any, what: str) -> None:
    """Refuse `what`, such as "This HeadShift", if it was fitted on an unrelated model.

    Nearby weights get one warning. A hand-made thing has no record, and passes.
    """
    if hint := provenance.get("model_hint"):
        _check_family(hint, model, what)
    theirs, name = provenance.get("model_sketches"), provenance.get("model")
    if not theirs and not provenance.get("model_sketch"):
        return
    ours = {"model_sketches": sketch(model)} if theirs else {"model_sketch": _corners(model)}
    relation = _relation(provenance, ours)
    if relation == "unrelated":
        raise ValueError(f"{what} comes from another model ({name}); load that, or fit it again on this one.")
    if relation == "unknown":
        warnings.warn(
            f"{what} comes from {name}, and this model's quantised or offloaded weights cannot be compared "
            "with that one's; make sure that they are the same.",
            stacklevel=3,
        )
    if relation == "nearby" and id(theirs) not in _warned.setdefault(model, {}):
        warnings.warn(
            f"{what} comes from a model ({name}) whose weights are near this one's but not the same, as "
            "after fine-tuning. It is used as it is; measure its effect again on this model.",
            stacklevel=3,
        )
        _warned[model][id(theirs)] = provenance  # kept, so that no other sketch gets this id


def same_model(first: Provenance, second: Provenance) -> bool:
    """Whether two results were made on the same weights, as far as their records can tell."""
    return _relation(first, second) in ("same", "unknown")


def _check_family(hint: str, model: Any, what: str) -> None:
    """repeng's hint is Hugging Face's model type, and llama.cpp's is its own name. Others tell nothing."""
    import gguf
    import transformers

    def bare(name: str) -> str:
        return re.sub(r"_text$|[\W_]", "", name.lower())

    known = {bare(name) for name in (*transformers.CONFIG_MAPPING.keys(), *gguf.MODEL_ARCH_NAMES.values())}
    architecture = getattr(transformers, str(model.cfg.original_architecture), None)
    plain = getattr(model, "original_model", architecture)  # a bridge has the model itself
    own = "unknown" if plain is None else bare(plain.config_class.model_type)
    if {bare(hint), own} <= known and bare(hint) not in (own, IN_LLAMA_CPP.get(own)):
        raise ValueError(f"{what} comes from another model, a {hint!r} and not a {own}; load such a model.")


def _relation(first: Provenance, second: Provenance) -> Literal["same", "nearby", "unrelated", "unknown"]:
    one, other = first.get("model_sketches"), second.get("model_sketches")
    if not one or not other:
        a, b = (np.array(each.get("model_sketch", [])) for each in (first, second))  # format version 1's
        if not (a.size and b.size):
            return "unknown"
        close = a.size == b.size and np.linalg.norm(a - b) <= SKETCH_TOLERANCE * np.linalg.norm(b)
        return "same" if close else "unrelated"
    if one["shape"] != other["shape"]:
        return "unrelated"
    a, b = _rows(one), _rows(other)
    if not (both := np.isfinite(a + b).all(axis=1)).any():
        return "same" if one == other else "unknown"
    a, b = np.stack([a[both], b[both]]) / np.maximum(a, b)[both, :1].clip(min=1e-12)  # by each patch's size
    tolerance = EXACT_TOLERANCE if one["rounding"] == other["rounding"] else SKETCH_TOLERANCE
    if np.square(a - b).mean(axis=1).max() <= tolerance**2:
        return "same"
    related = (a * b)[:, 1:].sum() >= RELATED * np.linalg.norm(a[:, 1:]) * np.linalg.norm(b[:, 1:])
    return "nearby" if related else "unrelated"


def sketch(model: Any) -> Record:
    """What tells a model from others, whatever its name or dtype. An unreadable matrix's row is NaN."""
    kinds, grids = zip(*sorted(_patches(model), key=lambda each: KINDS.index(each[0])), strict=True)
    patches = np.stack(grids)
    if str(model.cfg.normalization_type).startswith("LN"):  # which is blind to a mean over d_model
        patches -= patches.mean(axis=1, keepdims=True)
    patches = patches.reshape(len(kinds), -1)
    rows = np.column_stack([np.linalg.norm(patches, axis=1), patches @ SIGNS]) / GRID
    for kind, row in zip(kinds, rows, strict=True):
        if kind == "embed" and row[0] > 0:  # one class keeps Gemma's scale in the embedding, and one not
            row /= row[0]
    dtype = next(model.embed.parameters()).dtype
    return Record(
        shape=[model.cfg.n_layers, model.cfg.d_model],
        rounding=f"{dtype} {type(model).__name__} {is_processed(model)}" if dtype.itemsize < 4 else None,
        rows=base64.b64encode(rows.astype("<f4").tobytes()).decode(),
    )


def _rows(packed: Provenance) -> Float[np.ndarray, "patch size_and_sums"]:
    if "matrices" in packed:  # format version 2 lists them by kind
        return np.array([row or [np.nan] * (1 + SUMS) for kind in KINDS for row in packed["matrices"][kind]])
    return np.frombuffer(base64.b64decode(packed["rows"]), "<f4").reshape(-1, 1 + SUMS).astype(float)


def _corners(model: Any) -> list[float]:
    """Format version 1's sketch: differences of columns in the first and last attention outputs."""
    corners = []
    for attention in (model.blocks[0].attn, model.blocks[-1].attn):
        if hasattr(attention, "o") and not _readable(getattr(attention.o, "weight", None)):
            return []
        corners.append(attention.W_O.detach()[0, :4, :5].float().cpu())
    return torch.stack(corners).diff(dim=-1).flatten().tolist()


def is_processed(model: Any) -> bool:
    """Whether TransformerLens has folded the model's norms into its other weights."""
    return bool(getattr(model, "compatibility_mode", str(model.cfg.normalization_type).endswith("Pre")))


def _patches(model: Any) -> Iterator[tuple[str, np.ndarray]]:
    """Each matrix's grid as [d_model, other], times the gain of the norm that comes before it."""
    cfg, bridge = model.cfg, hasattr(model, "original_model")
    rows, offset = _spread(cfg.d_model), bool(bridge and getattr(cfg, "rmsnorm_uses_offset", False))

    def gain(owner: Any, name: str | None) -> Any:
        weight = getattr(getattr(owner, name, None), "weight" if bridge else "w", None) if name else None
        if weight is None:
            return 1.0
        if not _readable(weight) or weight.shape != (cfg.d_model,):
            return np.nan
        return _values(weight[rows])[:, None] + offset

    def grid(matrix: Tensor | None, columns: np.ndarray | None = None) -> np.ndarray:
        if matrix is None or len(matrix) != cfg.d_model:
            return np.full((GRID, GRID), np.nan)
        columns = _spread(matrix.shape[1:].numel()) if columns is None else columns
        return _values(matrix[rows[:, None], *np.unravel_index(columns, matrix.shape[1:])])

    for block in model.blocks:
        gains = {name: gain(block, name) for name in ("ln1", "ln2", None)}
        for kind, (sublayer, name, norm) in MATRICES.items():
            owner = getattr(block, sublayer, None)
            found = grid(_bridged(getattr(owner, kind, None), not norm) if bridge else _hooked(owner, name))
            yield kind, found * gains[norm]

    # The same tokens are read after a fine-tune has added some to the vocabulary.
    tokens = _spread(min(4096, 2 ** (cfg.d_vocab.bit_length() - 1)), GRID * TOKEN_PATCHES)
    embed = _bridged(model.embed, False) if bridge else model.embed.W_E.T
    unembed = _bridged(model.unembed, False) if bridge else model.unembed.W_U
    for columns in tokens.reshape(TOKEN_PATCHES, GRID):
        yield "embed", grid(embed, columns)
        found = grid(unembed, columns)
        yield "unembed", (found - found.mean(1)[:, None]) * gain(model, "ln_final")


def _bridged(component: Any, writes: bool) -> Float[Tensor, "d_model other"] | None:
    """A bridge's matrix. It `writes` to the residual stream, or else reads from it."""
    layer: Any = getattr(component, "original_component", None)
    weight: Any = getattr(layer, "weight", None)
    if not _readable(weight) or weight.ndim != 2:
        return None
    if hasattr(layer, "get_delta_weight") and not (layer.merged or layer.disable_adapters):
        for adapter in layer.active_adapters:  # of a PEFT model that was bridged by hand
            with suppress(KeyError):
                weight = weight + layer.get_delta_weight(adapter)
    transposed = type(getattr(layer, "base_layer", layer)).__name__ == "Conv1D"
    return weight if writes != transposed else weight.T


def _hooked(sublayer: Any, name: str) -> Float[Tensor, "d_model ..."] | None:
    """A HookedTransformer's matrix. Where heads share keys, `_W_K` holds each of them once."""
    weight: Any = getattr(sublayer, "_parameters", {}).get(f"_{name}")
    weight = getattr(sublayer, name, None) if weight is None else weight
    if not _readable(weight):
        return None
    return weight.movedim(-1 if name in ("W_O", "W_out") else -2, 0)


def _readable(weight: Any) -> bool:
    plain = type(weight) in (Tensor, nn.Parameter)
    return plain and weight.is_floating_point() and weight.itemsize > 1 and not weight.is_meta


def _values(weights: Tensor) -> np.ndarray:
    return weights.detach().cpu().double().numpy()


@cache
def _spread(size: int, count: int = GRID) -> np.ndarray:
    return np.linspace(0, size - 1, count).round().astype(np.int64)
