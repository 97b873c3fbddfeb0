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

from workbench.data import Prompt
from workbench.hooks import Ablation, Addition, Combined, HeadShift, Intervention, as_intervention
from workbench.record import Record, public
from workbench.shipping import migrations
from workbench.shipping.format import VERSION, Reader, Writer
from workbench.storage import store

OURS, HINT = "workbench.record", "controlvector.model_hint"
INSTEAD = {
    HeadShift: "it acts inside the blocks, before each MLP. wb.bake writes it exactly",
    Ablation: "it depends on the activations. wb.bake writes it exactly",
}


def directions_of(thing: Intervention) -> dict[int, Float[Tensor, " d_model"]]:
    """What is added to each block's output. Whatever the format cannot hold exactly is refused."""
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
    """The file is made for sharing, so it holds no text of the user's: of the prompt, only the switches."""
    thing = as_intervention(thing, "addition")
    directions, provenance = directions_of(thing), public(thing.parts[0].provenance | thing.provenance)
    prompt = thing.prompt and Prompt(chat=thing.prompt.chat, thinking=thing.prompt.thinking)
    top = max(directions)
    after = any(isinstance(part, Addition) and part.after and part.layer == top for part in thing.parts)
    record = {"format_version": VERSION, "provenance": provenance, "prompt": prompt, "seen": thing.seen}
    record = Writer().encode_each((record | {"last_block": top if after else None}).items(), "")
    with store.atomic(path) as temporary:
        file = gguf.GGUFWriter(temporary, "controlvector")
        file.add_string(HINT, str(provenance.get("model_hint") or provenance.get("model", "unknown")))
        file.add_uint32("controlvector.layer_count", len(directions))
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
    if not Path(path).is_file():
        raise FileNotFoundError(f"There is no file {path}; check the path.")
    try:
        file = gguf.GGUFReader(path)
        fields = _recorded(file)
    except (AttributeError, IndexError, KeyError, TypeError, ValueError) as error:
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
    last = fields.pop("last_block", max(directions))
    parts = [
        Addition(vector, block + (block != last), after=block == last, **fields)
        for block, vector in sorted(directions.items())
    ]
    return parts[0] if len(parts) == 1 else Combined(parts, **fields)


def _recorded(file: gguf.GGUFReader) -> dict[str, Any]:
    if OURS not in file.fields:
        hint = {"model_hint": str(file.fields[HINT].contents())} if HINT in file.fields else {}
        return {"provenance": hint}
    record = json.loads(file.fields[OURS].contents())
    version = record.pop("format_version", 2)
    fields = Reader({}, version).decode_each(record)
    fields = migrations.intervention(fields) if version == 2 else fields
    kept = {name: fields[name] for name in ("prompt", "seen", "last_block")}
    return kept | {"provenance": Record.of(fields["provenance"])}
