"""Output folders, which serve one run at a time and are never written over unless the same run made them."""

import json
import os
from pathlib import Path
from typing import Any

from filelock import BaseFileLock, FileLock, Timeout

from workbench.storage import store

MANIFEST = "run.json"
LOCK = ".run.lock"

_held: dict[tuple[int, Path], BaseFileLock] = {}  # by process too, since a fork inherits this


def check_ours(folder: Path) -> Path:
    """Refuse a folder that holds other things. It needs no model, so a command can ask first."""
    if any(path.is_file() for path in (folder, *folder.parents)):
        raise ValueError(f"{folder} is a file or lies under one; give a new or empty folder.")
    if _contents(folder) and _recorded_run(folder) is None:
        raise ValueError(f"{folder} holds other things, and is left as it is; give a new or empty folder.")
    return folder


def check_unused(folder: str | Path) -> Path:
    """The absolute path of a folder that holds nothing, and so can be replaced."""
    target = Path(folder).expanduser().resolve()
    if any(path.is_file() for path in (target, *target.parents)) or any(target.glob("*")):
        raise ValueError(f"{folder} is a file or holds other things; give a new or empty folder.")
    if target == Path.cwd().resolve():
        raise ValueError("The current folder cannot be replaced by the model's; give a new folder inside it.")
    return target


def claim(folder: str | Path, run: dict[str, Any]) -> Path:
    """Make `folder` the home of `run`, or resume there if it already is.

    Other processes are refused until this one ends or calls `release`. Under torchrun, rank 0 holds the
    folder for all. `run` has, as JSON values, every setting and data that a written file depends on.
    """
    folder, run = check_ours(Path(folder)), json.loads(json.dumps(run))
    if first := os.environ.get("RANK", "0") == "0":
        _lock(folder)
    earlier = _recorded_run(folder)
    changed = earlier and sorted(key for key in earlier | run if earlier.get(key) != run.get(key))
    if changed and _contents(folder) != [MANIFEST]:
        release(folder)
        raise ValueError(
            f"{folder} holds a run with other settings or data ({', '.join(changed)}), and is left as it is; "
            "give a new folder, or the same settings to resume."
        )
    if earlier is None or (first and earlier != run):
        store.write_text(folder / MANIFEST, json.dumps({"workbench_run": run}, indent=2) + "\n")
    return folder


def release(folder: str | Path) -> None:
    """Let other processes claim `folder`."""
    if lock := _held.pop((os.getpid(), Path(folder).resolve()), None):
        lock.release()


def _lock(folder: Path) -> None:
    """The operating system drops the lock with its process, so a killed run leaves none to clear."""
    release(folder)  # an earlier lock's file may have been deleted
    with store.writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder.resolve() / LOCK, thread_local=False)
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise ValueError(f"{folder} is in use by another run; wait for it, or give a new folder.") from None
    _held[os.getpid(), folder.resolve()] = lock


def _contents(folder: Path) -> list[str]:
    return [path.name for path in folder.glob("*") if not path.name.startswith((store.PARTIAL, LOCK))]


def _recorded_run(folder: Path) -> dict[str, Any] | None:
    try:
        return dict(json.loads((folder / MANIFEST).read_bytes())["workbench_run"])
    except (KeyError, OSError, TypeError, ValueError):
        return None
