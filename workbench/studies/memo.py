"""A study's finished work, kept in memory and on disk under the contents of all that it depends on."""

import copy
import dataclasses
import importlib
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, TypeVar

from workbench.model.classes import Model, hooked_modules
from workbench.model.identity import model_fingerprint
from workbench.probes import Slab
from workbench.progress import Stage
from workbench.record import Record
from workbench.storage.cache import Cache, digest
from workbench.storage.codec import Codec
from workbench.studies import processes

Job = TypeVar("Job")
T = TypeVar("T")

STAGES = {"heads": "Mapping heads", "scores": "Scoring", "drift": "Measuring KL", "answers": "Answering"}
JOBS_AT_ONCE = 8  # jobs in one pass share layers, but a kill loses the whole pass


def is_ours(thing: Any) -> bool:
    """Whether a function or a class is this package's, whose code is part of every key."""
    module = getattr(thing, "__module__", None) or ""
    return module.startswith("workbench.") and getattr(sys.modules[module], thing.__name__, None) is thing


class Memo:
    def __init__(self, model: Model, cache: Cache) -> None:
        self.model, self.has_folder = model, cache.folder is not None
        # No hash of the weights sees what hooks left on the model do, so their results stay off the disk.
        self.cache = Cache(None) if hooked_modules(model) else cache
        self._kept: dict[str, Any] = {}
        self._opaque: dict[
            str, list[Any]
        ] = {}  # by key: objects known only by id, held so that it stays theirs

    @cached_property
    def fingerprint(self) -> str:
        return model_fingerprint(self.model) if self.has_folder else "this model"

    def key(self, kind: str, *depends_on: Any) -> str:
        contents = _Contents(self.model)
        key = Cache.key(kind, self.fingerprint, contents.encode(depends_on), digest(contents.tensors))
        if contents.opaque:
            self._opaque[key] = contents.opaque
        return key

    def remember(
        self,
        kind: str,
        jobs: Sequence[Job],
        context: Any,
        compute: Callable[[list[Job]], Sequence[T]],
        at_once: int = JOBS_AT_ONCE,
    ) -> list[T]:
        """Each job's result, which depends only on the job and `context`: kept, or else computed and kept.

        Under `torchrun` every process must make this same call, and each computes a part.
        """
        shared = self.key(kind, context)
        keys = [self.key(kind, shared, self._opaque.get(shared), job) for job in jobs]
        by_key = dict(zip(keys, jobs, strict=True))

        def work(missing: list[str]) -> None:
            with Stage(STAGES.get(kind, "Fitting"), total=len(missing)) as bar:
                for first in range(0, len(missing), at_once):
                    batch = missing[first : first + at_once]
                    for key, result in zip(batch, compute([by_key[key] for key in batch]), strict=True):
                        self._keep(key, result)
                    bar.update(len(batch))

        if share := jobs and processes.own_share([not self._holds(key) for key in by_key]):
            work([list(by_key)[number] for number in share])
        processes.wait()
        if missing := [key for key in by_key if not self._holds(key)]:
            work(missing)
        return [self._kept[key] for key in keys]

    def once(self, step: Callable[..., T], *args: Any, **keywords: Any) -> T:
        """`step(*args, **keywords)`. A step of this package runs once, and each caller gets its own copy."""
        key = self.key("heads", step, args, keywords)
        if key in self._opaque or hooked_modules(self.model):
            return step(*args, **keywords)
        if not self._holds(key):
            self._keep(key, step(*args, **keywords))
        return copy.deepcopy(self._kept[key])

    def _holds(self, key: str) -> bool:
        if key not in self._kept and key not in self._opaque and (entry := self.cache.get(key)):
            self._kept[key] = _Results(entry[1]).decode(entry[0]["result"])
        return key in self._kept

    def _keep(self, key: str, result: Any) -> None:
        self._kept[key], codec = result, _Results()
        if self.cache.folder and key not in self._opaque:
            with suppress(_NotOurs):
                self.cache.put(key, ({"result": codec.encode(result)}, codec.tensors))


class _NotOurs(Exception):
    """A value that is none of this package's dataclasses."""


class _Results(Codec):
    """Writes dataclasses by their fields. That needs no migrations, since the keys cover the code."""

    skipped: tuple[str, ...] = ()

    def encode_object(self, value: Any, place: str) -> dict[str, Any]:
        kind = type(value)
        if not (is_ours(kind) and dataclasses.is_dataclass(kind)):
            raise _NotOurs
        names = [
            each.name for each in dataclasses.fields(kind) if each.init and each.name not in self.skipped
        ]
        fields = self.encode_each(((name, getattr(value, name)) for name in names), place)
        return {"module": kind.__module__.removeprefix("workbench."), "kind": kind.__name__, "fields": fields}

    def decode_object(self, value: dict[str, Any]) -> Any:
        kind = getattr(importlib.import_module(f"workbench.{value['module']}"), value["kind"])
        if not (isinstance(kind, type) and is_ours(kind) and dataclasses.is_dataclass(kind)):
            raise ValueError("The cache holds something that is no result; run `workbench cache clear`.")
        return kind(**{name: Record.of(field) for name, field in self.decode_each(value["fields"]).items()})


class _Contents(_Results):
    """What a key is made of. A user's function or object cannot be looked into, and is listed as `opaque`."""

    skipped = ("provenance", "seen", "retention")

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model
        self.opaque: list[Any] = []

    def encode_object(self, value: Any, place: str) -> dict[str, Any]:
        if value is self.model:
            return {"model": None}
        if isinstance(value, Slab) and value.key:
            return {"slab": value.key}
        if hasattr(value, "__name__") and is_ours(value):
            return {"code": f"{value.__module__}.{value.__name__}"}
        with suppress(_NotOurs):
            return super().encode_object(value, place)
        self.opaque.append(value)
        return {"id": id(value)}
