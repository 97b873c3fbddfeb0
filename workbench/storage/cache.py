"""Finished work on disk, under a key that names everything it depends on.

Entries are written atomically and carry a checksum, so processes can share a folder and a damaged entry
counts as missing. Past a size limit, the oldest entries are dropped.
"""

import hashlib
import json
import os
import re
import tempfile
import time
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from workbench.storage import store

Entry = tuple[dict[str, Any], store.Tensors]  # JSON values and tensors

KINDS = ("activations", "heads", "shift", "scores", "drift", "answers", "temporary")
OWN_NAME = re.compile(rf"([0-9a-f]{{32}}|{re.escape(store.PARTIAL)}[0-9a-f]{{12}})\.(npy|safetensors)")
ABANDONED_AFTER = 24 * 3600  # seconds; until then an unfinished file may belong to a running job


def default_folder() -> Path:
    return Path(os.environ.get("WORKBENCH_CACHE") or "~/.cache/workbench").expanduser()


def digest(*values: Any) -> str:
    """A hash of JSON values and tensors."""

    def tensor_hash(tensor: Any) -> str:
        import torch

        raw = tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy()
        return f"{tensor.dtype}{list(tensor.shape)}{hashlib.sha256(raw.data).hexdigest()}"

    return hashlib.sha256(json.dumps(values, sort_keys=True, default=tensor_hash).encode()).hexdigest()[:32]


def size_limit() -> float:
    """In bytes."""
    given = os.environ.get("WORKBENCH_CACHE_GB") or "20"
    with suppress(ValueError):
        if float(given) >= 0:
            return float(given) * 1e9
    raise ValueError(f"WORKBENCH_CACHE_GB is {given!r}; set it to a number of gigabytes, such as 20.")


def check_writable(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        message = f"The cache folder {folder} cannot be written ({error.strerror}); change WORKBENCH_CACHE."
        raise ValueError(message) from error


@cache
def source_digest() -> str:
    """A hash of this package's code, so that no edit of it is answered with earlier results."""
    return digest([path.read_bytes().hex() for path in sorted(Path(__file__).parents[1].rglob("*.py"))])


class Cache:
    """With no folder, nothing is stored."""

    def __init__(self, folder: Path | None) -> None:
        self.folder = folder
        self._used: set[str] = set()
        self._size: int | None = None
        self._oldest_last: list[tuple[Path, os.stat_result]] = []

    @staticmethod
    def key(kind: str, *depends_on: Any) -> str:
        return f"{kind}/{digest(source_digest(), *depends_on)}"

    def get(self, key: str) -> Entry | None:
        if self.folder is None:
            return None
        self._used.add(Path(key).name)
        with suppress(OSError, KeyError, TypeError, ValueError):
            header, tensors = store.read(self.folder / f"{key}.safetensors")
            if header["checksum"] == digest(key, header["values"], tensors):
                return header["values"], tensors
        return None

    def put(self, key: str, entry: Entry) -> None:
        if self.folder is not None:
            self._used.add(Path(key).name)
            header = {"values": entry[0], "checksum": digest(key, *entry)}
            store.write(self.folder / f"{key}.safetensors", header, entry[1])
            self._prune([self.folder / f"{key}{suffix}" for suffix in (".safetensors", ".npy")])

    def files(self) -> dict[Path, os.stat_result]:
        """Only files named as the cache names them, since a user's may lie there, and none being written."""
        found = {}
        for path in (path for kind in KINDS if self.folder for path in (self.folder / kind).glob("*")):
            with suppress(FileNotFoundError):  # another process may have just dropped it
                status = path.stat()
                busy = path.name.startswith(store.PARTIAL) and time.time() - status.st_mtime < ABANDONED_AFTER
                if OWN_NAME.fullmatch(path.name) and path.is_file() and not busy:
                    found[path] = status
        return found

    def _prune(self, new: list[Path]) -> None:
        """Drop the oldest entries until the rest fit. The folder is listed once, and this run's are kept."""
        if self._size is None:
            files = self.files()
            self._oldest_last = sorted(files.items(), key=lambda file: -file[1].st_mtime)
            self._size = sum(status.st_size for status in files.values())
        else:
            for path in new:
                with suppress(FileNotFoundError):
                    self._size += path.stat().st_size
        while self._size > size_limit() and self._oldest_last:
            path, status = self._oldest_last.pop()
            if path.stem not in self._used:
                path.unlink(missing_ok=True)
                self._size -= status.st_size

    def clear(self) -> None:
        for path in self.files():
            path.unlink(missing_ok=True)
