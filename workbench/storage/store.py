"""Tensors plus JSON on disk, written atomically. Nothing here knows a class of ours."""

import errno
import json
import os
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError, safe_open

if TYPE_CHECKING:
    from torch import Tensor

Tensors = dict[str, "Tensor"]

HEADER_KEY = "workbench"
PARTIAL = ".partial-"
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def writing(path: str | Path) -> Iterator[None]:
    """Turn a failed write into an OSError that names the file and the fix."""
    try:
        yield
    except (OSError, SafetensorError) as error:
        reported = re.search(r"os error (\d+)", str(error))  # safetensors gives the number only as text
        number = int(reported[1]) if reported else getattr(error, "errno", None)
        if number is None or (isinstance(error, OSError) and number not in NO_ROOM):
            raise
        fix = "free some space, or write elsewhere" if number in NO_ROOM else "write elsewhere"
        raise OSError(number, f"{path} could not be written ({os.strerror(number)}); {fix}.") from error


@contextmanager
def atomic(path: str | Path) -> Iterator[Path]:
    """Yield a temporary name, whose file takes the place of `path` only if the block succeeds."""
    path = Path(path)
    if path.is_dir():
        raise ValueError(f"{path} is a folder; give the name of a file.")
    temporary = path.with_name(f"{PARTIAL}{uuid.uuid4().hex[:12]}{path.suffix}")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        # The file gets the user's usual permissions, which a new file shows and safetensors would not keep.
        temporary.touch()
        mode = temporary.stat().st_mode
        temporary.unlink()
        try:
            yield temporary
            if temporary.stat().st_mode != mode:
                temporary.chmod(mode)
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)


def write_text(path: str | Path, text: str) -> None:
    """Write a text file in UTF-8, with its line ends as they are."""
    with atomic(path) as temporary:
        temporary.write_text(text, encoding="utf-8", newline="")


def write(path: str | Path, header: dict[str, Any], tensors: Tensors) -> None:
    """Write one safetensors file, with the JSON `header` in its metadata."""
    from safetensors.torch import save_file

    with atomic(path) as temporary:
        save_file(tensors, temporary, metadata={HEADER_KEY: json.dumps(header)})


def read(path: str | Path) -> tuple[dict[str, Any], Tensors]:
    """The header and tensors that `write` stored. They are copies, not views of the mapped file."""
    try:
        with safe_open(path, "pt") as file:
            metadata, names = file.metadata() or {}, file.keys()
            if HEADER_KEY not in metadata:
                raise ValueError(f"{path} was not written by workbench; give a file made by wb.save.")
            return json.loads(metadata[HEADER_KEY]), {name: file.get_tensor(name).clone() for name in names}
    except (SafetensorError, json.JSONDecodeError) as error:
        message = f"{path} is truncated, damaged or not a workbench file ({error}); copy or save it again."
        raise ValueError(message) from error
