"""Output folders, which are never written over unless the same run made them."""

import json
from pathlib import Path
from typing import Any

from workbench.storage import store

MANIFEST = "run.json"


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
    """Make `folder` the home of `run`, or resume there if it already is."""
    folder, run = Path(folder), json.loads(json.dumps(run))
    check_ours(folder)
    earlier = _manifest(folder).get("workbench_run", run)
    changed = sorted(key for key in earlier.keys() | run.keys() if earlier.get(key) != run.get(key))
    if changed and _contents(folder) != [MANIFEST]:
        raise ValueError(
            f"{folder} holds a run with other settings or data ({', '.join(changed)}), and is left as it is; "
            "give a new folder, or the same settings to resume."
        )
    store.write_text(folder / MANIFEST, json.dumps({"workbench_run": run}, indent=2) + "\n")
    return folder


def _contents(folder: Path) -> list[str]:
    return [path.name for path in folder.glob("*") if not path.name.startswith(store.PARTIAL)]


def _manifest(folder: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((folder / MANIFEST).read_bytes()))
    except (OSError, TypeError, ValueError):
        return {}
