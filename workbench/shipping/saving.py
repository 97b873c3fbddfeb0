"""Save and restore any result or intervention as one safetensors file, with JSON in its header."""

import json
from importlib.metadata import version
from pathlib import Path
from typing import Any

from workbench.shipping import control_vector
from workbench.shipping.format import VERSION, Reader, Writer, kind_of
from workbench.storage import store
from workbench.storage.cache import digest


def save(thing: Any, path: str | Path) -> None:
    """Write one file. If that fails, an earlier file there stays whole.

    Args:
        thing: a result, a sweep's table, a `Prompt` or one of the built-in interventions.
        path: the file, usually ending in .safetensors. If it ends in .gguf, additions are written as a
            control vector for llama.cpp; a direction, cone or detector as its addition. Missing folders
            are made.
    """
    if kind_of(thing) is None:
        raise ValueError(f"A {type(thing).__name__} cannot be saved; give a built-in result or intervention.")
    if Path(path).suffix.lower() == ".gguf":
        return control_vector.write(thing, path)
    writer = Writer()
    content = json.loads(json.dumps(writer.encode(thing)))
    header = {"format_version": VERSION, "written_by": version("concept-workbench"), "content": content}
    header["checksum"] = digest(json.dumps(content), writer.tensors)  # as text, so that order counts
    store.write(path, header, writer.tensors)


def restore(path: str | Path) -> Any:
    """What `save` wrote, in this release or an earlier one. No model is needed, and no code in it is run.

    Args:
        path: the file. One that ends in .gguf is read as a control vector, also if repeng wrote it.
    """
    if not Path(path).is_file():
        raise FileNotFoundError(f"There is no file {path}; check the path.")
    if Path(path).suffix.lower() == ".gguf":
        return control_vector.read(path)
    header, tensors = store.read(path)
    found = header.get("format_version") if isinstance(header, dict) else None
    if isinstance(found, int) and found > VERSION:
        raise ValueError(f"{path} has format version {found}, newer than {VERSION}; upgrade workbench.")
    try:
        if not isinstance(found, int) or found < 1 or header["content"].keys() != {"kind", "fields"}:
            raise ValueError("it has no format version or no kind")
        if found > 1 and header["checksum"] != digest(json.dumps(header["content"]), tensors):
            raise ValueError("its checksum does not match")
        return Reader(tensors, found).decode(header["content"])
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged or not from this release ({error}); save it again.") from error
