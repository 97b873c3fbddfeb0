"""llama.cpp's control vectors: a GGUF file whose `direction.N` is added to the output of block N."""

import json
import re
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from workbench.geometry import Concept
from workbench.hooks import Ablation, Addition, Combined, HeadShift, Intervention
from workbench.shipping.format import VERSION, Reader, Writer
from workbench.storage import store

OURS = "workbench.record"
INSTEAD = {
    HeadShift: "it acts inside the blocks, before each MLP. wb.bake writes it exactly",
    Ablation: "it depends on the activations. wb.bake writes it exactly",
}


def directions_of(thing: Any) -> dict[int, Float[Tensor, " d_model"]]:
    """What is added to each block's output. Whatever the format cannot hold exactly is refused."""
    if not isinstance(thing, Intervention):
        nearest = "its .addition()" if isinstance(thing, Concept) else "it as .safetensors"
        raise ValueError(f"A GGUF control vector cannot hold a {type(thing).__name__}; save {nearest}.")
    directions: dict[int, Tensor] = {}
    for part in thing.parts:
        if not isinstance(part, Addition) or type(part) is not Addition:
            why = INSTEAD.get(
                type(part), "it holds only additions that always act. Save an Addition, or use .safetensors"
            )
            raise ValueError(f"A GGUF control vector cannot hold a {type(part).__name__}: {why}.")
        if part.start != "all":
            raise ValueError(
                f"A GGUF control vector acts at every position, and this starts at {part.start!r}; the "
                "nearest is its .starting('all')."
            )
        if (block := part.enters - 1) < 1:
            raise ValueError(
                "A GGUF control vector adds nothing before the output of block 1; the nearest is an "
                "Addition at layer 2."
            )
        vector = part.vector.detach().cpu().float()
        if vector.shape != thing.parts[0].vector.shape:  # type: ignore[attr-defined]
            raise ValueError("The additions have different widths; save those of one model.")
        directions[block] = directions.get(block, 0) + vector
    return dict(sorted(directions.items()))


def write(thing: Any, path: str | Path) -> None:
    directions, codec = directions_of(thing), Writer()
    provenance = thing.parts[0].provenance | thing.provenance
    top = max(directions)
    record = {
        "provenance": codec.encode(provenance),
        "last_block": top if any(part.after and part.layer == top for part in thing.parts) else None,
    }
    with store.atomic(path) as temporary:
        file = gguf.GGUFWriter(temporary, "controlvector")
        file.add_string("controlvector.model_hint", str(provenance.get("model", "unknown")))
        file.add_uint32("controlvector.layer_count", len(directions))
        if not codec.tensors:
            file.add_string(OURS, json.dumps(record))
        for block, vector in directions.items():
            file.add_tensor(f"direction.{block}", vector.numpy())
        try:
            file.write_header_to_file()
            file.write_kv_data_to_file()
            file.write_tensors_to_file()
        finally:
            file.close()


def read(path: str | Path) -> Intervention:
    """An `Addition`, or a sum. In another tool's file the top one is `after`, since it may be the last."""
    try:
        file = gguf.GGUFReader(path)
        record = json.loads(file.fields[OURS].contents()) if OURS in file.fields else {}
        provenance = Reader({}, VERSION).decode(record.get("provenance", {"mapping": {}}))
    except (IndexError, KeyError, TypeError, ValueError) as error:
        raise ValueError(
            f"{path} is truncated, damaged or not a GGUF file ({error}); copy or save it again."
        ) from error
    directions = {}
    for tensor in file.tensors:
        named = re.fullmatch(r"direction\.([1-9]\d*)", tensor.name)
        if not named or tensor.data.dtype != np.float32 or tensor.data.ndim != 1:
            raise ValueError(
                f"{path} is not a control vector: it holds {tensor.name!r:.60}; give one from wb.save "
                f"or repeng."
            )
        if tensor.data.any():
            directions[int(named[1])] = torch.tensor(tensor.data)
    if not directions:
        raise ValueError(f"{path} holds no direction that is not zero; give another control vector.")
    last = record.get("last_block", max(directions))
    parts = [
        Addition(vector, block + (block != last), after=block == last, provenance=provenance)
        for block, vector in sorted(directions.items())
    ]
    return parts[0] if len(parts) == 1 else Combined(parts, provenance=provenance)
