"""Nested values as JSON plus named tensors, and back. A subclass says how objects are written."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor


class Codec:
    """Encodes into `tensors`, or decodes from them. Each tensor is named by its place in the value."""

    def __init__(self, tensors: dict[str, Tensor] | None = None) -> None:
        self.tensors = {} if tensors is None else tensors

    def encode(self, value: Any, place: str = "") -> Any:
        match value:
            case Tensor():
                return {"tensor": self.keep(value.detach().cpu().contiguous().clone(), place)}
            case pd.DataFrame():
                columns = self.encode_each(((name, value[name].tolist()) for name in value), place)
                return {"frame": columns, "dtypes": value.dtypes.astype(str).to_dict()}
            case dict():
                return {"mapping": self.encode_each(value.items(), place)}
            case list() | tuple():
                return [self.encode(item, f"{place}.{number}") for number, item in enumerate(value)]
            case np.generic():
                return self.encode(value.item(), place)
            case float() if not math.isfinite(value):
                return {"float": str(value)}
            case None | int() | float() | str():
                return value
        return self.encode_object(value, place)

    def decode(self, value: Any) -> Any:
        match value:
            case {"tensor": name}:
                return self.tensors[name]
            case {"frame": columns, "dtypes": dtypes}:
                return pd.DataFrame(self.decode_each(columns)).astype(dtypes)
            case {"mapping": items}:
                return self.decode_each(items)
            case {"float": text}:
                return float(text)
            case dict():
                return self.decode_object(value)
            case list():
                return [self.decode(item) for item in value]
        return value

    def keep(self, tensor: Tensor, place: str) -> str:
        while place in self.tensors:  # a key with a full stop in it can spell another's place
            place += "'"
        self.tensors[place] = tensor
        return place

    def encode_each(self, items: Iterable[tuple[Any, Any]], place: str) -> dict[str, Any]:
        return {key: self.encode(item, f"{place}.{key}".lstrip(".")) for key, item in items}

    def decode_each(self, items: dict[str, Any]) -> dict[str, Any]:
        return {key: self.decode(item) for key, item in items.items()}

    def encode_object(self, value: Any, place: str) -> dict[str, Any]:
        raise NotImplementedError

    def decode_object(self, value: dict[str, Any]) -> Any:
        raise NotImplementedError
