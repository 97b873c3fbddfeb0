"""Tensors plus JSON on disk, written atomically. Nothing here knows a class of ours."""

import json
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor

HEADER_KEY = "workbench"
PARTIAL = ".partial-"


@contextmanager
def atomic(path: str | Path) -> Iterator[Path]:
    """Yield a temporary file that takes the place of `path` only if the block succeeds."""
    path = Path(path)
    if path.is_dir():
        raise ValueError(f"{path} is a folder; give the name of a file.")
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f"{PARTIAL}{uuid.uuid4().hex[:12]}{path.suffix}")
    try:
        yield temporary
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def write_text(path: str | Path, text: str) -> None:
    with atomic(path) as temporary:
        temporary.write_text(text, encoding="utf-8", newline="")


def write(path: str | Path, header: dict[str, Any], tensors: "dict[str, Tensor]") -> None:
    """Write one safetensors file, with `header` as JSON in its metadata."""
    from safetensors.torch import save_file

    with atomic(path) as temporary:
        save_file(tensors, temporary, metadata={HEADER_KEY: json.dumps(header)})


def read(path: str | Path) -> "tuple[dict[str, Any], dict[str, Tensor]]":
    """The header and tensors that `write` stored."""
    from safetensors import SafetensorError, safe_open

    if not Path(path).is_file():
        raise FileNotFoundError(f"There is no file {path}; check the path.")
    try:
        with safe_open(path, "pt") as file:
            metadata, names = file.metadata() or {}, file.keys()
            if HEADER_KEY not in metadata:
                raise ValueError(f"{path} was not written by workbench; give a file made by wb.save.")
            return json.loads(metadata[HEADER_KEY]), {name: file.get_tensor(name) for name in names}
    except (SafetensorError, json.JSONDecodeError) as error:
        raise ValueError(
            f"{path} is truncated, damaged or not a workbench file ({error}); copy or save it again."
        ) from error
