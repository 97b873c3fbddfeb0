"""Turn what the program gets into JSON, and say where today's answer breaks a recorded one.

More is no break: a new column, key, attribute or word. Anything lost or changed is.
"""

import dataclasses
import hashlib
import json
import math
import re
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import plotly.graph_objects as go
import torch

HERE = Path(__file__).parent
TOLERANCE = 2e-3  # absolute, and relative; float32 differs a little between machines and model classes
LONGEST = 6  # a longer list is recorded as a summary
NUMBER = re.compile(r"[-+]?\d+\.\d+")


@cache
def recorded(name):
    return json.loads((HERE / f"{name}.json").read_text("utf-8"))


def words(text):
    """Prose, which may gain words. An interval's ends are left out, since the result's fields hold them."""
    text = re.sub(r"(?<=95% interval) [-+\d.]+ to [-+\d.]+", "", text)
    return {"$words": " ".join(re.findall(rf"{NUMBER.pattern}|\w+", text))}


def outline(value):
    """Only the kinds, keys, columns and shapes: for what training makes, which rounding can move far."""
    return plain(value, values=False)


def plain(value, values=True):
    """`value` as JSON. A result gives every attribute that it had in the release."""
    kinds = [each.__name__ for each in type(value).__mro__]
    if kind := next((each for each in kinds if each in recorded("surface")["attributes"]), None):
        found = {name: getattr(value, name) for name in recorded("surface")["attributes"][kind]}
        found = {name: words(each) if name == "verdict" else each for name, each in found.items()}
        if "provenance" in found:  # the manual promises a record, and not its keys
            found["provenance"] = isinstance(found["provenance"], dict)
        if "to_frame" in recorded("surface")["methods"][kind]:
            found |= {"to_frame()": value.to_frame(), "describe()": words(value.describe())}
        return {"$kind": kind} | plain(found, values)
    if isinstance(value, dict):
        return {str(key): plain(each, values) for key, each in value.items()}
    if isinstance(value, pd.DataFrame):
        return {str(name): plain(column.tolist(), values) for name, column in value.items()}
    if isinstance(value, torch.Tensor | np.ndarray | pd.Series | pd.Index):
        array = value.detach().numpy() if isinstance(value, torch.Tensor) else np.asarray(value)
        return {"shape": list(array.shape), "values": plain(array.ravel().tolist(), values)}
    if isinstance(value, go.Figure):
        return {"$kind": "Figure", "drawn": bool(value.data)}
    if not values:
        return {"$any": True}
    if isinstance(value, list | tuple):
        items = [plain(each) for each in value]
        return items if len(items) <= LONGEST else _summary(items)
    if dataclasses.is_dataclass(value):
        return plain(vars(value))
    if isinstance(value, np.generic):
        return plain(value.item())
    if isinstance(value, float):
        return float(f"{value:.6g}") if math.isfinite(value) else str(value)
    return value if isinstance(value, str | int | None) else {"$any": True}


def _summary(items):
    """Every item counts, and so does its place."""
    numbers = np.array([each if isinstance(each, float | int) else 0 for each in items], dtype=float)
    others = [each for each in items if not isinstance(each, float | int)]
    summary = {"length": len(items), "first": items[:2]}
    if len(others) < len(items):
        weights = np.cos(np.arange(len(items))) / math.sqrt(len(items))
        summary |= {"size": plain(np.sqrt(np.mean(numbers**2))), "mix": plain(numbers @ weights)}
    if any(isinstance(each, dict | list) for each in others):
        return summary | {"last": items[-1]}
    return summary | ({"texts": hashlib.sha256(repr(others).encode()).hexdigest()[:12]} if others else {})


def breaks(then, now, where=""):
    """Each place where `now` does not give what `then` gave."""
    if isinstance(then, dict) and "$any" in then:
        return
    if isinstance(then, dict) and isinstance(now, dict):
        for key, each in then.items():
            if key not in now:
                yield f"{where}/{key} is gone"
            elif key != "$words" or not (isinstance(each, str) and _says(each, now[key])):
                yield from breaks(each, now[key], f"{where}/{key}")
    elif isinstance(then, list) and isinstance(now, list) and len(then) == len(now):
        for number, pair in enumerate(zip(then, now, strict=True)):
            yield from breaks(*pair, f"{where}[{number}]")
    elif not (then == now or _close(then, now)):
        yield f"{where} was {then!r}, and is {now!r}"


def _close(then, now):
    numbers = isinstance(then, float) and isinstance(now, float | int)
    return numbers and math.isclose(then, now, rel_tol=TOLERANCE, abs_tol=TOLERANCE)


def _says(then, now):
    """The old words come in their old order, and a decimal may differ in its last place."""

    def same(old, new):
        if not (NUMBER.fullmatch(old) and NUMBER.fullmatch(new)):
            return old.lower() == new.lower()
        place = 10.0 ** -len(old.split(".")[1])
        return math.isclose(float(old), float(new), rel_tol=TOLERANCE, abs_tol=1.5 * place)

    rest = iter(now.split())
    return all(any(same(old, new) for new in rest) for old in then.split())
