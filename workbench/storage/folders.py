"""Output folders, which serve one run at a time and are never written over unless the same run made them."""

import json
import os
from pathlib import Path
from typing import Any

from filelock import BaseFileLock, FileLock, Timeout

from workbench.storage import store

MANIFEST = "run.json"
LOCK = ".run.lock"
PATIENCE = 1.0  # seconds, since another rank of the same run may hold the lock for a moment

_held: dict[tuple[int, Path], BaseFileLock] = {}  # by process too, since a fork inherits this


def check_ours(folder: str | Path) -> None:
    """Refuse a folder that holds other things. It needs no model, so a command can ask first."""
    folder = Path(folder)
    if any(path.is_file() for path in (folder, *folder.parents)):
        raise ValueError(f"{folder} is a file or lies under one; give a new or empty folder.")
    if _contents(folder) and "workbench_run" not in _manifest(folder):
        raise ValueError(
            f"{folder} holds other things, which are left as they are; give a new or empty folder."
        )


def claim(folder: str | Path, run: dict[str, Any]) -> Path:
    """Make `folder` the home of `run`, or resume there if it already is.

    Other processes are refused until this one ends or calls `release`. Under torchrun, rank 0 holds the
    folder for all. `run` has, as JSON values, every setting and data that a written file depends on.
    """
    folder, run = Path(folder), json.loads(json.dumps(run))
    _check_same(folder, run)
    first = os.environ.get("RANK", "0") == "0"
    try:
        _lock(folder, PATIENCE if first else 0)
    except Timeout:
        if not first:
            return folder
        raise ValueError(
            f"{folder} is in use by another run, and is left as it is; wait for it, or give a new folder."
        ) from None
    try:
        _check_same(folder, run)  # another run may have come and gone since
        if _manifest(folder) != {"workbench_run": run}:
            store.write_text(folder / MANIFEST, json.dumps({"workbench_run": run}, indent=2) + "\n")
    except BaseException:
        release(folder)
        raise
    if not first:
        release(folder)
    return folder


def release(folder: str | Path) -> None:
    """Let other processes claim `folder`."""
    if lock := _held.pop((os.getpid(), Path(folder).resolve()), None):
        lock.release()


def release_all() -> None:
    for _, folder in list(_held):
        release(folder)


def _lock(folder: Path, seconds: float) -> None:
    """The operating system drops the lock with its process, so a killed run leaves none to clear."""
    key = os.getpid(), folder.resolve()
    if key in _held and (folder / LOCK).exists():
        return
    release(folder)  # it was deleted under us
    with store.writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(key[1] / LOCK, thread_local=False)
    lock.acquire(timeout=seconds)
    _held[key] = lock


def _check_same(folder: Path, run: dict[str, Any]) -> None:
    check_ours(folder)
    earlier = _manifest(folder).get("workbench_run", run)
    changed = sorted(key for key in earlier.keys() | run.keys() if earlier.get(key) != run.get(key))
    if changed and _contents(folder) != [MANIFEST]:
        raise ValueError(
            f"{folder} holds a run with other settings or data ({', '.join(changed)}), and is left as it is; "
            "give a new folder, or the same settings to resume."
        )


def _contents(folder: Path) -> list[str]:
    return [path.name for path in folder.glob("*") if not path.name.startswith((store.PARTIAL, LOCK))]


def _manifest(folder: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((folder / MANIFEST).read_bytes()))
    except (OSError, TypeError, ValueError):
        return {}
