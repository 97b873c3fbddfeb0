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
# NumPy has no bfloat16, so a file holds its bits.
STORED_AS = {torch.float32: "float32", torch.float16: "float16", torch.bfloat16: "uint16"}

Rows = Int[Tensor, " row"]
Values = Float[Tensor, "row slot head d_head"]


class Slab:
    """An array [layer, example, slot, head, d_head] in memory. It keeps its dtype, and is read as float32."""

    path: Path | None = None
    key: str | None = None  # names the values, where a study has stored them

    def __init__(self, values: Tensor) -> None:
        self._values, self.shape = values, tuple(values.shape)

    @staticmethod
    def empty(
        shape: Sequence[int], dtype: torch.dtype = torch.float32, budget: int = MEMORY_BUDGET
    ) -> "Slab":
        """Zeros. Past `budget` bytes they go into a temporary file, which is deleted with the slab."""
        if math.prod(shape) * dtype.itemsize <= budget:
            return Slab(torch.zeros(shape, dtype=dtype, device="cpu"))
        # The system's temporary folder is often held in memory, which is what a file is meant to spare.
        check_writable(default_folder())
        path = default_folder() / "temporary" / f"{uuid.uuid4().hex}.npy"
        slab = FileSlab.new(shape, path, dtype)
        weakref.finalize(slab, path.unlink, missing_ok=True)
        return slab

    @staticmethod
    @contextmanager
    def filling(shape: Sequence[int], path: str | Path | None, dtype: torch.dtype) -> Iterator["Slab"]:
        """An empty slab, which takes the place of the activations at `path` only if the block succeeds."""
        if path is None:
            yield Slab.empty(shape, dtype)
            return
        with store.atomic(path) as temporary:
            slab = FileSlab.new(shape, temporary, dtype)
            yield slab
        slab.path = Path(path).resolve()

    def write(self, layer: int, rows: Sequence[int], values: Values) -> None:
        self._values[layer, rows] = values.detach().to(self._values)

    def read(self, layer: int, rows: Rows, slots: slice = slice(None)) -> Values:
        return self._values[layer, :, slots].index_select(0, rows).float()

    def to_tensor(self) -> Float[Tensor, "layer example slot head d_head"]:
        whole = torch.empty(self.shape, dtype=torch.float32, device="cpu")
        for layer in range(self.shape[0]):
            whole[layer] = self.read(layer, torch.arange(self.shape[1]))
        return whole


class FileSlab(Slab):
    """Only the rows asked for pass through memory, so the process stays small however large the file is.

    The file stays open, so its values outlast its being replaced or cleared from the cache.
    """

    def __init__(self, path: Path, mode: str = "rb") -> None:
        array = np.lib.format.open_memmap(path, mode="r")  # only for its header; a truncated file raises
        dtypes = [dtype for dtype, stored in STORED_AS.items() if array.dtype == stored]
        if not dtypes or array.ndim != 5 or not array.flags.c_contiguous:
            raise ValueError(f"{path} does not hold float32 activations in C order; collect it again.")
        self.path, self.shape = path.resolve(), array.shape
        self._dtype, self._start, self._strides = dtypes[0], array.offset, array.strides
        self._file: Any = path.open(mode, buffering=0)
        weakref.finalize(self, self._file.close)

    @classmethod
    def new(cls, shape: Sequence[int], path: Path, dtype: torch.dtype = torch.float32) -> "FileSlab":
        path.parent.mkdir(parents=True, exist_ok=True)
        needed, free = math.prod(shape) * dtype.itemsize, shutil.disk_usage(path.parent).free
        if needed > free:
            raise ValueError(
                f"The activations need {needed / 1e9:.1f} GB and {path.parent} has {free / 1e9:.1f} GB free; "
                "use a smaller window or fewer examples, or set WORKBENCH_CACHE to a larger disk."
            )
        np.lib.format.open_memmap(path, mode="w+", dtype=STORED_AS[dtype], shape=tuple(map(int, shape)))
        return cls(path, "r+b")

    def checksum(self) -> str:
        self._file.seek(0)
        return hashlib.file_digest(self._file, "sha256").hexdigest()

    def write(self, layer: int, rows: Sequence[int], values: Values) -> None:
        for row in self._each_row(layer, rows, 0, values.to("cpu", self._dtype).contiguous()):
            if self._file.write(row) != row.nbytes:
                raise OSError(f"The disk under {self.path} is full; free some space, or use another.")

    def read(self, layer: int, rows: Rows, slots: slice = slice(None)) -> Values:
        wanted = range(self.shape[2])[slots]
        values = torch.empty(len(rows), len(wanted), *self.shape[3:], dtype=self._dtype, device="cpu")
        for row in self._each_row(layer, rows.tolist(), wanted.start, values):
            if self._file.readinto(row) != row.nbytes:
                raise ValueError(f"{self.path} is truncated; collect the activations again.")
        return values.float()

    def _each_row(self, layer: int, rows: Sequence[int], slot: int, values: Values) -> Iterator[np.ndarray]:
        """The bytes of each row of `values`, while the file stands at that row's place."""
        first = self._start + layer * self._strides[0] + slot * self._strides[2]
        for row, own in zip(rows, values.flatten(1).view(torch.uint8).numpy(), strict=True):
            self._file.seek(first + row * self._strides[1])
            yield own

    def __reduce__(self) -> tuple[Any, ...]:
        return FileSlab, (self.path,)  # an open file cannot be copied or sent to another process


class JoinedSlab(Slab):
    """The examples of several slabs, one after the other, with no copy."""

    def __init__(self, slabs: Sequence[Slab]) -> None:
        self.shape = (slabs[0].shape[0], sum(slab.shape[1] for slab in slabs), *slabs[0].shape[2:])
        self._slabs, self.key = slabs, " ".join(str(slab.key) for slab in slabs)

    def read(self, layer: int, rows: Rows, slots: slice = slice(None)) -> Values:
        values = torch.empty(len(rows), len(range(self.shape[2])[slots]), *self.shape[3:], device="cpu")
        for slab in self._slabs:
            own = (rows >= 0) & (rows < slab.shape[1])
            values[own], rows = slab.read(layer, rows[own], slots), rows - slab.shape[1]
        return values


def check_replaceable(path: Path) -> None:
    """Refuse to write over anything but activations."""
    try:
        if path.exists() and (path.is_dir() or path.stat().st_size):
            FileSlab(path)
    except (OSError, ValueError) as error:
        raise ValueError(f"{path} holds no activations, and is left as it is; give a new path.") from error
