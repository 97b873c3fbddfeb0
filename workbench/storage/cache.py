"""Finished work on disk, under a key that names everything it depends on.

Entries are written atomically and carry a checksum, so processes can share a folder and a damaged entry
counts as missing.
"""

import hashlib
import json
import os
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

from workbench.storage import store

if TYPE_CHECKING:
    from torch import Tensor

Entry = tuple[dict[str, Any], dict[str, "Tensor"]]
"""JSON values and tensors."""

KINDS = ("activations", "heads", "shift", "scores", "drift", "temporary")


def default_folder() -> Path:
    return Path(os.environ.get("WORKBENCH_CACHE") or "~/.cache/workbench").expanduser()


def digest(*values: Any) -> str:
    """A hash of JSON values and tensors."""

    def tensor_hash(tensor: "Tensor") -> str:
        import torch

        raw = tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy()
        return f"{tensor.dtype}{list(tensor.shape)}{hashlib.sha256(raw.data).hexdigest()}"

    return hashlib.sha256(json.dumps(values, sort_keys=True, default=tensor_hash).encode()).hexdigest()[:32]


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class Cache:
    """With no folder, entries last only as long as the object."""

    def __init__(self, folder: Path | None) -> None:
        self.folder = folder
        self._memory: dict[str, Entry] = {}

    @staticmethod
    def key(kind: str, *depends_on: Any) -> str:
        return f"{kind}/{digest(version('concept-workbench'), *depends_on)}"

    def get(self, key: str) -> Entry | None:
        if self.folder is None:
            return self._memory.get(key)
        try:
            header, tensors = store.read(self.folder / f"{key}.safetensors")
            return (
                (header["values"], tensors)
                if header["checksum"] == digest(key, header["values"], tensors)
                else None
            )
        except (FileNotFoundError, KeyError, TypeError, ValueError):
            return None

    def put(self, key: str, entry: Entry) -> None:
        if self.folder is None:
            self._memory[key] = entry
            return
        values, tensors = (
            entry[0],
            {name: each.detach().cpu().contiguous().clone() for name, each in entry[1].items()},
        )
        header = {"values": values, "checksum": digest(key, values, tensors)}
        store.write(self.folder / f"{key}.safetensors", header, tensors)

    def files(self) -> list[Path]:
        """Only our own kinds of file, in case the folder holds other things."""
        folders = [self.folder / kind for kind in KINDS] if self.folder else []
        return sorted(
            path for folder in folders for path in folder.glob("*") if path.suffix in (".npy", ".safetensors")
        )

    def clear(self) -> None:
        for path in self.files():
            path.unlink(missing_ok=True)
