"""A study's activations. Each example is read once, whichever folds, cells and controls ask for it."""

from collections.abc import Callable
from typing import Any

import pandas as pd

from workbench.data import Prompt, Questions
from workbench.model.classes import Model
from workbench.passes.capture import collect_into, dtype_of
from workbench.probes import Activations, Slab
from workbench.probes.slab import FileSlab
from workbench.storage.cache import Cache

TEXTS = ["id", "question", "answer"]


class Readings:
    """Questions are read in fixed parts, so that a value never depends on what was asked for first."""

    def __init__(self, model: Model, cache: Cache, key: Callable[..., str], window: int) -> None:
        self.model, self.cache, self.key, self.window = model, cache, key, window
        self.parts: list[Questions] = []
        self.places: dict[tuple[Any, ...], tuple[int, int]] = {}
        """Each answer's part, and its row there."""
        self._read: dict[str, Activations] = {}

    def expect(self, questions: Questions) -> None:
        """Those of `questions` that are in no part yet become one."""
        new = [texts[0] for texts in _texts(questions) if texts not in self.places]
        if new:
            self.parts.append(questions.select(new))
            for row, texts in enumerate(_texts(self.parts[-1])):
                self.places.setdefault(texts, (len(self.parts) - 1, row))

    def covers(self, data: Any) -> bool:
        return (
            isinstance(data, Questions)
            and len(data) > 0
            and all(texts in self.places for texts in _texts(data))
        )

    def collect(self, questions: Questions, site: str, window: int, prompt: Prompt) -> Activations:
        """What `collect` gives, under the labels and groups that `questions` have now."""
        places = [self.places[texts] for texts in _texts(questions)]
        parts = sorted({part for part, _ in places})
        read = [self._part(self.parts[part], site, max(window, self.window), prompt) for part in parts]
        first_row = {part: sum(map(len, read[:number])) for number, part in enumerate(parts)}
        rows = [first_row[part] + row for part, row in places]
        examples = pd.concat([each.examples for each in read]).iloc[rows].reset_index(drop=True)
        examples = examples.assign(
            row=rows, **{name: questions.frame[name].to_numpy() for name in ("group", "label")}
        )
        record = read[0].provenance | {"settings": read[0].provenance["settings"] | {"window": window}}
        record |= {"data": questions.name, "data_fingerprint": questions.fingerprint}
        return Activations(Slab.joined([each.slab for each in read]), examples, record)

    def _part(self, part: Questions, site: str, window: int, prompt: Prompt) -> Activations:
        key = self.key("activations", part.fingerprint, site, window, prompt.record())
        if key not in self._read:
            self._read[key] = self._stored(key) or self._collect(key, part, site, window, prompt)
            self._read[key].slab.key = key
        return self._read[key]

    def _stored(self, key: str) -> Activations | None:
        if self.cache.folder is None or (entry := self.cache.get(key)) is None:
            return None
        try:
            slab, values = Slab.open(self.cache.folder / f"{key}.npy"), entry[0]
        except (OSError, ValueError):
            return None
        whole = slab.checksum() == values["file"]
        return Activations(slab, pd.DataFrame(values["examples"]), values["provenance"]) if whole else None

    def _collect(self, key: str, part: Questions, site: str, window: int, prompt: Prompt) -> Activations:
        path = self.cache.folder / f"{key}.npy" if self.cache.folder else None
        new = collect_into(path, dtype_of(self.model), self.model, part, site, window, prompt)
        if path and isinstance(new.slab, FileSlab):
            values = {"file": new.slab.checksum(), "examples": new.examples.to_dict("list")}
            self.cache.put(key, (values | {"provenance": new.provenance}, {}))
        return new


def _texts(questions: Questions) -> list[tuple[Any, ...]]:
    return list(questions.frame[TEXTS].itertuples(index=False, name=None))
