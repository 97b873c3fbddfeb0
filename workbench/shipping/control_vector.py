"""llama.cpp's control vectors: a GGUF file whose `direction.N` is added to the output of block N."""

import json
import re
from contextlib import closing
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
from workbench.shipping.format import MIGRATIONS, VERSION, Reader, Writer
from workbench.storage import store

OURS, HINT = "workbench.record", "controlvector.model_hint"


def _directions(thing: Intervention) -> dict[int, Float[Tensor, " d_model"]]:
    """What is added to each block's output. Whatever the format cannot hold exactly is refused."""
    directions: dict[int, Tensor] = {}
    for part in thing.parts:
        if type(part) is not Addition:
            nearest = "wb.bake writes it" if isinstance(part, HeadShift | Ablation) else "use .safetensors"
            raise ValueError(f"GGUF holds additions that always act, no {type(part).__name__}; {nearest}.")
        if part.start != "all":
            raise ValueError(
                "A GGUF control vector acts at every position, and this does not; fit it so, with "
                "wb.imitate(..., start='all'). Any other addition can be moved there with .starting('all')."
            )
        if (block := part.enters - 1) < 1:
            raise ValueError("A GGUF control vector cannot act before layer 2; add it at layer 2 or later.")
        vector = part.vector.detach().cpu().float()
        if any(vector.shape != other.shape for other in directions.values()):
            raise ValueError("The additions have different widths; save those of one model.")
        directions[block] = directions.get(block, 0) + vector
    return dict(sorted(directions.items()))


def write(thing: Any, path: str | Path) -> None:
    """The file is made for sharing, so it holds no text of the user's: of the prompt, only the switches."""
    thing = as_intervention(thing, "addition")
    directions, provenance = _directions(thing), public(thing.parts[0].provenance | thing.provenance)
    prompt = thing.prompt and Prompt(chat=thing.prompt.chat, thinking=thing.prompt.thinking)
    top = max(directions)
    after = any(isinstance(part, Addition) and part.after and part.layer == top for part in thing.parts)
    record = {"format_version": VERSION, "provenance": provenance, "prompt": prompt, "seen": thing.seen}
    record = Writer().encode_each((record | {"last_block": top if after else None}).items(), "")
    with store.atomic(path) as temporary, closing(gguf.GGUFWriter(temporary, "controlvector")) as file:
        file.add_string(HINT, str(provenance.get("model_hint") or provenance.get("model", "unknown")))
        file.add_uint32("controlvector.layer_count", len(directions))
        file.add_string(OURS, json.dumps(record))
        for block, vector in directions.items():
            file.add_tensor(f"direction.{block}", vector.numpy())
        file.write_header_to_file()
        file.write_kv_data_to_file()
        file.write_tensors_to_file()


def read(path: str | Path) -> Intervention:
    """An `Addition`, or a sum. In another tool's file the top one is `after`, since it may be the last."""
    try:
        file = gguf.GGUFReader(path)
        fields = _recorded(file)
    except (AttributeError, IndexError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is truncated, damaged or not GGUF ({error}); copy it again.") from error
    directions = {}
    for tensor in file.tensors:
        named = re.fullmatch(r"direction\.([1-9]\d*)", tensor.name)
        if not named or tensor.data.dtype != np.float32 or tensor.data.ndim != 1:
            raise ValueError(f"{path} holds {tensor.name!r:.60}, and is not a control vector; give one.")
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
    fields = MIGRATIONS[2]["Addition"](fields) if version == 2 else fields
    kept = {name: fields[name] for name in ("prompt", "seen", "last_block")}
    return kept | {"provenance": Record.of(fields["provenance"])}
