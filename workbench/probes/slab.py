"""Storage for every head's activations: in memory when they are small, in one .npy file when they are not."""

import math
import shutil
import uuid
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from workbench.storage.cache import default_folder

MEMORY_BUDGET = 2**30
FLOAT_BYTES = 4

Rows = Sequence[int] | np.ndarray | Tensor | slice | None


class Slab:
    """A float32 array of shape [layer, example, slot, head, d_head], read and written a layer at a time.

    A file is open only for the length of one read or write, and only the rows asked for pass through
    memory, so the process stays small however large the file is.
    """

    def __init__(self, shape: Sequence[int], storage: Tensor | Path, header_bytes: int = 0) -> None:
        """Use `Slab.empty`, `Slab.of` or `Slab.open`."""
        self.shape = _checked_shape(shape)
        self._storage = storage
        self._header_bytes = header_bytes

    @classmethod
    def empty(
        cls, shape: Sequence[int], path: str | Path | None = None, budget: int = MEMORY_BUDGET
    ) -> "Slab":
        """A slab of zeros: in a file at `path` if given, else in memory if it fits in `budget` bytes,
        else in a temporary file in the cache folder, which is deleted with the slab."""
        shape = _checked_shape(shape)
        if path is not None:
            return cls._in_new_file(shape, Path(path))
        if math.prod(shape) * FLOAT_BYTES <= budget:
            return cls(shape, torch.zeros(shape, dtype=torch.float32, device="cpu"))
        # The system's temporary folder is often held in memory, which is what a file is meant to spare.
        temporary = default_folder() / "temporary" / f"{uuid.uuid4().hex}.npy"
        slab = cls._in_new_file(shape, temporary)
        weakref.finalize(slab, temporary.unlink, missing_ok=True)
        return slab

    @classmethod
    def of(cls, tensor: Float[Tensor, "layer example slot head d_head"]) -> "Slab":
        """A slab in memory with these values."""
        return cls(tensor.shape, tensor.detach().to("cpu", torch.float32))

    @classmethod
    def open(cls, path: str | Path) -> "Slab":
        """The slab that `Slab.empty(shape, path)` left on disk."""
        if not Path(path).is_file():
            raise FileNotFoundError(f"There is no file {path}; check the path.")
        try:
            array = np.lib.format.open_memmap(path, mode="r")
        except ValueError as error:
            raise ValueError(f"{path} is truncated or not a .npy file; collect it again.") from error
        if array.dtype != np.float32 or not array.flags.c_contiguous:
            raise ValueError(f"{path} does not hold float32 activations in C order; collect it again.")
        return cls(array.shape, Path(path).resolve(), array.offset)

    @classmethod
    def _in_new_file(cls, shape: tuple[int, ...], path: Path) -> "Slab":
        path.parent.mkdir(parents=True, exist_ok=True)
        needed, free = math.prod(shape) * FLOAT_BYTES, shutil.disk_usage(path.parent).free
        if needed > free:
            raise ValueError(
                f"The activations need {needed / 1e9:.1f} GB and {path.parent} has {free / 1e9:.1f} GB free; "
                "use a smaller window or fewer examples, or set WORKBENCH_CACHE to a larger disk."
            )
        np.lib.format.open_memmap(path, mode="w+", dtype=np.float32, shape=shape)
        return cls.open(path)

    @property
    def path(self) -> Path | None:
        """The file that holds the values, or None for a slab in memory."""
        return self._storage if isinstance(self._storage, Path) else None

    def write(self, layer: int, rows: Rows, values: Float[Tensor, "row slot head d_head"]) -> None:
        """Store all the slots of these examples. `values` may have any float dtype and any device."""
        indices = self._indices(layer, rows)
        expected = (len(indices), *self.shape[2:])
        if values.shape != expected:
            raise ValueError(f"These rows take values of shape {expected}, not {tuple(values.shape)}.")
        values = values.detach().to("cpu", torch.float32).contiguous()
        if isinstance(self._storage, Tensor):
            self._storage[layer, indices] = values
            return
        with self._storage.open("r+b") as file:
            for row, value in zip(indices.tolist(), values.numpy(), strict=True):
                self._seek(file, layer, row, slot=0)
                file.write(value.data)

    def read(
        self, layer: int, rows: Rows = None, slots: slice = slice(None)
    ) -> Float[Tensor, "row slot head d_head"]:
        """A copy of some rows (default: all) and slots of one layer."""
        indices = self._indices(layer, rows)
        if isinstance(self._storage, Tensor):
            return self._storage[layer, :, slots].index_select(0, indices)
        first, stop, step = slots.indices(self.shape[2])
        values = np.empty((len(indices), max(stop - first, 0), *self.shape[3:]), dtype=np.float32)
        with self._storage.open("rb") as file:
            for row, value in zip(indices.tolist(), values, strict=True):
                self._seek(file, layer, row, first)
                if file.readinto(value.data) != value.nbytes:
                    raise ValueError(f"{self._storage} is truncated; collect the activations again.")
        return torch.from_numpy(values)[:, ::step]

    def to_tensor(self) -> Float[Tensor, "layer example slot head d_head"]:
        """The whole slab, in memory."""
        if isinstance(self._storage, Tensor):
            return self._storage
        return torch.from_numpy(np.load(self._storage))

    def _indices(self, layer: int, rows: Rows) -> Tensor:
        layers, examples = self.shape[:2]
        if not 0 <= layer < layers:
            raise ValueError(f"There is no layer {layer}; give one from 0 to {layers - 1}.")
        if rows is None or isinstance(rows, slice):
            return torch.tensor(range(examples)[rows or slice(None)], dtype=torch.long, device="cpu")
        indices = (rows if isinstance(rows, Tensor) else torch.from_numpy(np.array(rows))).long().cpu()
        if ((indices < 0) | (indices >= examples)).any():
            raise ValueError(f"The slab holds {examples} examples; give rows from 0 to {examples - 1}.")
        return indices

    def _seek(self, file: BinaryIO, layer: int, row: int, slot: int) -> None:
        _, examples, slots, heads, d_head = self.shape
        slots_before = (int(layer) * examples + row) * slots + slot
        file.seek(self._header_bytes + slots_before * heads * d_head * FLOAT_BYTES)

    def __repr__(self) -> str:
        return f"Slab({' x '.join(map(str, self.shape))}, in {self.path or 'memory'})"


def _checked_shape(shape: Sequence[int]) -> tuple[int, ...]:
    if len(shape) != 5 or min(shape) < 1:
        raise ValueError(
            f"A slab needs five sizes above zero, [layer, example, slot, head, d_head], not {tuple(shape)}."
        )
    return tuple(int(size) for size in shape)
