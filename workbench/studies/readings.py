"""A study's activations. Each example is read once, whichever folds, cells and controls ask for it."""

from dataclasses import replace
from typing import Any

import pandas as pd

from workbench.data import Prompt, Questions, Statements
from workbench.passes.capture import collect_into, dtype_of
from workbench.probes import Activations
from workbench.probes.slab import FileSlab, JoinedSlab
from workbench.record import Record
from workbench.studies.memo import Memo

Data = Questions | Statements


class Readings:
    """Examples are read in fixed parts, so that a value never depends on what was asked for first."""

    def __init__(self, memo: Memo, window: int) -> None:
        self.memo, self.window = memo, window
        self.parts: list[Data] = []
        self.places: dict[tuple[Any, ...], tuple[int, int]] = {}
        """Each example's part, and its row there."""
        self._read: dict[str, Activations] = {}

    def expect(self, data: Data) -> None:
        """Those examples of `data` that are in no part yet become one."""
        if new := [texts[0] for texts in _texts(data) if texts not in self.places]:
            self.parts.append(data.select(new))
            for row, texts in enumerate(_texts(self.parts[-1])):
                self.places.setdefault(texts, (len(self.parts) - 1, row))

    def collect(self, data: Data, prompt: Prompt, window: int = 1, site: str = "heads") -> Activations:
        """What `collect` gives, under the labels and groups that `data` has now. The window may be longer."""
        self.expect(data)
        places = [self.places[texts] for texts in _texts(data)]
        parts = sorted({part for part, _ in places})
        read = [self._part(self.parts[part], site, max(window, self.window), prompt) for part in parts]
        first_row = {part: sum(map(len, read[:number])) for number, part in enumerate(parts)}
        rows = [first_row[part] + row for part, row in places]
        examples = pd.concat([each.examples for each in read]).iloc[rows].reset_index(drop=True)
        examples = examples.assign(
            row=rows, **{name: data.frame[name].to_numpy() for name in ("group", "label")}
        )
        record = Record.of(read[0].provenance | {"data": data.name, "data_fingerprint": data.fingerprint})
        slab = read[0].slab if len(read) == 1 else JoinedSlab([each.slab for each in read])
        return replace(read[0], slab=slab, examples=examples, provenance=record)

    def _part(self, part: Data, site: str, window: int, prompt: Prompt) -> Activations:
        key = self.memo.key("activations", part.fingerprint, site, window, prompt)
        if key not in self._read:
            self._read[key] = self._stored(key, site, prompt) or self._collect(
                key, part, site, window, prompt
            )
            self._read[key].slab.key = key
        return self._read[key]

    def _stored(self, key: str, site: str, prompt: Prompt) -> Activations | None:
        cache = self.memo.cache
        if cache.folder is None or (entry := cache.get(key)) is None:
            return None
        try:
            slab, values = FileSlab(cache.folder / f"{key}.npy"), entry[0]
        except (OSError, ValueError):  # a damaged file counts as missing
            return None
        if slab.checksum() != values["file"]:
            return None
        return Activations(
            slab, pd.DataFrame(values["examples"]), values["provenance"], site=site, prompt=prompt
        )

    def _collect(self, key: str, part: Data, site: str, window: int, prompt: Prompt) -> Activations:
        model, cache = self.memo.model, self.memo.cache
        path = cache.folder / f"{key}.npy" if cache.folder else None
        new = collect_into(path, dtype_of(model), model, part, site, window, prompt)
        if path and isinstance(new.slab, FileSlab):
            values = {"file": new.slab.checksum(), "examples": new.examples.to_dict("list")}
            cache.put(key, (values | {"provenance": new.provenance}, {}))
        return new


def _texts(data: Data) -> list[tuple[Any, ...]]:
    return list(
        data.frame.filter(["id", "question", "answer", "statement"]).itertuples(index=False, name=None)
    )
