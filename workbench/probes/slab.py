"""Storage for activations: in memory when they are small, in one .npy file when they are not."""

import hashlib
import math
import shutil
import uuid
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from workbench.storage import store
from workbench.storage.cache import check_writable, default_folder

MEMORY_BUDGET = 2**30
FLOAT_BYTES = 4
# NumPy has no bfloat16, so a file holds its bits.
STORED_AS: dict[torch.dtype, Any] = {
    torch.float32: np.float32,
    torch.float16: np.float16,
    torch.bfloat16: np.uint16,
}

Rows = Sequence[int] | np.ndarray | Tensor | slice | None
Index = Int[Tensor, " row"]


class Slab:
    """An array of shape [layer, example, slot, head, d_head], written and read a layer at a time.

    It keeps its own dtype, and is read as float32. Make one with `empty`, `of`, `open` or `joined`.
    """

    path: Path | None = None
    """The file that holds the values, or None for a slab in memory."""
    key: str | None = None
    """Names the values, where a study has stored them."""

    def __init__(self, shape: Sequence[int]) -> None:
        self.shape = _checked_shape(shape)

    @staticmethod
    def empty(
        shape: Sequence[int],
        path: str | Path | None = None,
        budget: int = MEMORY_BUDGET,
        dtype: torch.dtype = torch.float32,
    ) -> "Slab":
        """A slab of zeros: in a file at `path` if given, else in memory if it fits in `budget` bytes,
        else in a temporary file in the cache folder, which is deleted with the slab."""
        shape, dtype = _checked_shape(shape), dtype if dtype in STORED_AS else torch.float32
        if path is not None:
            return FileSlab.new(shape, Path(path), dtype)
        if math.prod(shape) * dtype.itemsize <= budget:
            with torch.inference_mode(False):
                return MemorySlab(torch.zeros(shape, dtype=dtype, device="cpu"))
        # The system's temporary folder is often held in memory, which is what a file is meant to spare.
        check_writable(default_folder())
        temporary = default_folder() / "temporary" / f"{uuid.uuid4().hex}.npy"
        return FileSlab.new(shape, temporary, dtype, temporary=True)

    @staticmethod
    @contextmanager
    def filling(shape: Sequence[int], path: str | Path | None, dtype: torch.dtype) -> Iterator["Slab"]:
        """An `empty` slab, which takes the place of the activations at `path` only if the block succeeds."""
        if path is None:
            yield Slab.empty(shape, dtype=dtype)
            return
        with store.atomic(path) as temporary:
            slab = Slab.empty(shape, temporary, dtype=dtype)
            yield slab
        slab.path = Path(path).resolve()

    @staticmethod
    def of(tensor: Float[Tensor, "layer example slot head d_head"]) -> "Slab":
        """A slab in memory with these values."""
        return MemorySlab(tensor.detach().to("cpu", torch.float32))

    @staticmethod
    def open(path: str | Path) -> "FileSlab":
        """The slab that `Slab.empty(shape, path)` left on disk."""
        return FileSlab(Path(path), "rb")

    @staticmethod
    def joined(slabs: Sequence["Slab"]) -> "Slab":
        """The examples of several slabs, one after the other, with no copy."""
        return slabs[0] if len(slabs) == 1 else JoinedSlab(slabs)

    def write(self, layer: int, rows: Rows, values: Float[Tensor, "row slot head d_head"]) -> None:
        """Store all the slots of these examples. `values` may have any float dtype and any device."""
        indices = self._indices(layer, rows)
        expected = (len(indices), *self.shape[2:])
        if values.shape != expected:
            raise ValueError(f"These rows take values of shape {expected}, not {tuple(values.shape)}.")
        self._write(layer, indices, values.detach().cpu())

    def read(
        self, layer: int, rows: Rows = None, slots: slice = slice(None)
    ) -> Float[Tensor, "row slot head d_head"]:
        """A copy of some rows (default: all) and slots of one layer."""
        return self._read(layer, self._indices(layer, rows), slots).float()

    def to_tensor(self) -> Float[Tensor, "layer example slot head d_head"]:
        """The whole slab, in memory."""
        whole = torch.empty(self.shape, dtype=torch.float32, device="cpu")
        for layer in range(self.shape[0]):
            whole[layer] = self.read(layer)
        return whole

    def _write(self, layer: int, rows: Index, values: Tensor) -> None:
        raise NotImplementedError

    def _read(self, layer: int, rows: Index, slots: slice) -> Tensor:
        raise NotImplementedError

    def _indices(self, layer: int, rows: Rows) -> Index:
        layers, examples = self.shape[:2]
        if not 0 <= layer < layers:
            raise ValueError(f"There is no layer {layer}; give one from 0 to {layers - 1}.")
        if rows is None or isinstance(rows, slice):
            return torch.tensor(range(examples)[rows or slice(None)], dtype=torch.long, device="cpu")
        indices = (rows if isinstance(rows, Tensor) else torch.from_numpy(np.array(rows))).long().cpu()
        if ((indices < 0) | (indices >= examples)).any():
            raise ValueError(f"The slab holds {examples} examples; give rows from 0 to {examples - 1}.")
        return indices

    def __repr__(self) -> str:
        return f"Slab({' x '.join(map(str, self.shape))}, in {self.path or 'memory'})"


class MemorySlab(Slab):
    def __init__(self, values: Tensor) -> None:
        super().__init__(values.shape)
        self._values = values

    def to_tensor(self) -> Float[Tensor, "layer example slot head d_head"]:
        return self._values.float()

    def _write(self, layer: int, rows: Index, values: Tensor) -> None:
        self._values[layer, rows] = values.to(self._values.dtype)

    def _read(self, layer: int, rows: Index, slots: slice) -> Tensor:
        return self._values[layer, :, slots].index_select(0, rows)


class FileSlab(Slab):
    """Only the rows asked for pass through memory, so the process stays small however large the file is.

    The file stays open, so its values outlast its being replaced or cleared from the cache.
    """

    def __init__(self, path: Path, mode: str, temporary: bool = False) -> None:
        if not path.is_file():
            raise FileNotFoundError(f"There is no file {path}; check the path.")
        try:
            array = np.lib.format.open_memmap(path, mode="r")
        except (EOFError, ValueError) as error:
            raise ValueError(f"{path} is truncated or not a .npy file; collect it again.") from error
        dtypes = [dtype for dtype, stored in STORED_AS.items() if array.dtype == stored]
        if not dtypes or not array.flags.c_contiguous:
            raise ValueError(f"{path} does not hold float32 activations in C order; collect it again.")
        super().__init__(array.shape)
        self.path, self._dtype, self._header_bytes = path.resolve(), dtypes[0], array.offset
        self._file: Any = path.open(mode, buffering=0)
        weakref.finalize(self, _close, self._file, path if temporary else None)

    @classmethod
    def new(
        cls, shape: tuple[int, ...], path: Path, dtype: torch.dtype, temporary: bool = False
    ) -> "FileSlab":
        path.parent.mkdir(parents=True, exist_ok=True)
        needed, free = math.prod(shape) * dtype.itemsize, shutil.disk_usage(path.parent).free
        if needed > free:
            raise ValueError(
                f"The activations need {needed / 1e9:.1f} GB and {path.parent} has {free / 1e9:.1f} GB free; "
                "use a smaller window or fewer examples, or set WORKBENCH_CACHE to a larger disk."
            )
        np.lib.format.open_memmap(path, mode="w+", dtype=STORED_AS[dtype], shape=shape)
        return cls(path, "r+b", temporary)

    def checksum(self) -> str:
        self._file.seek(0)
        return hashlib.file_digest(self._file, "sha256").hexdigest()

    def _write(self, layer: int, rows: Index, values: Tensor) -> None:
        raw = values.to(self._dtype).contiguous().flatten(1).view(torch.uint8).numpy()
        for row, own in zip(rows.tolist(), raw, strict=True):
            self._seek(layer, row, slot=0)
            if self._file.write(own) != own.nbytes:
                raise OSError(f"The disk under {self.path} is full; free some space, or use another.")

    def _read(self, layer: int, rows: Index, slots: slice) -> Tensor:
        first, stop, step = slots.indices(self.shape[2])
        values = torch.empty(
            (len(rows), max(stop - first, 0), *self.shape[3:]), dtype=self._dtype, device="cpu"
        )
        for row, own in zip(rows.tolist(), values.flatten(1).view(torch.uint8).numpy(), strict=True):
            self._seek(layer, row, first)
            if self._file.readinto(own) != own.nbytes:
                raise ValueError(f"{self.path} is truncated; collect the activations again.")
        return values[:, ::step]

    def _seek(self, layer: int, row: int, slot: int) -> None:
        _, examples, slots, heads, d_head = self.shape
        slots_before = (int(layer) * examples + row) * slots + slot
        self._file.seek(self._header_bytes + slots_before * heads * d_head * self._dtype.itemsize)

    def __reduce__(self) -> tuple[Any, ...]:
        return Slab.open, (self.path,)  # an open file cannot be copied or sent to another process


class JoinedSlab(Slab):
    def __init__(self, slabs: Sequence[Slab]) -> None:
        super().__init__((slabs[0].shape[0], sum(slab.shape[1] for slab in slabs), *slabs[0].shape[2:]))
        self._slabs, self.key = slabs, " ".join(str(slab.key) for slab in slabs)

    def _read(self, layer: int, rows: Index, slots: slice) -> Tensor:
        values = torch.empty(len(rows), len(range(self.shape[2])[slots]), *self.shape[3:], device="cpu")
        for slab in self._slabs:
            own = (rows >= 0) & (rows < slab.shape[1])
            values[own], rows = slab.read(layer, rows[own], slots), rows - slab.shape[1]
        return values


def check_replaceable(path: Path) -> None:
    """Refuse to write over anything but activations."""
    try:
        if path.exists() and (path.is_dir() or path.stat().st_size):
            Slab.open(path)
    except (OSError, ValueError) as error:
        raise ValueError(
            f"{path} does not hold activations, and is left as it is; give a new path."
        ) from error


def _close(file: Any, temporary: Path | None) -> None:
    file.close()
    if temporary is not None:
        temporary.unlink(missing_ok=True)


def _checked_shape(shape: Sequence[int]) -> tuple[int, ...]:
    if len(shape) != 5 or min(shape) < 1:
        raise ValueError(
            f"A slab needs five sizes above zero, [layer, example, slot, head, d_head], not {tuple(shape)}."
        )
    return tuple(int(size) for size in shape)
