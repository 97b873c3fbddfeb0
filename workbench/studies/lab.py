"""A model, a way of prompting it, and a cache: where every study gets its activations, shifts and scores."""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any, TypeVar

import pandas as pd
import torch
from tqdm.auto import tqdm

from workbench.data import Prompt, Questions
from workbench.evaluate.choices import Scores, answer_rows, score_many
from workbench.evaluate.drift import Drift, drift_many
from workbench.hooks import Intervention
from workbench.model.classes import Model
from workbench.model.identity import model_fingerprint
from workbench.passes.capture import collect
from workbench.passes.schedule import Variants
from workbench.probes import Activations, Slab
from workbench.storage import store
from workbench.storage.cache import Cache, Entry, digest, file_digest
from workbench.studies import processes

Job = TypeVar("Job")
T = TypeVar("T")
CELLS_AT_ONCE = 6  # cells in one pass share layers, but a kill loses the whole pass


@dataclass(eq=False)
class Lab:
    model: Model
    fitting_text: list[str]
    """Passages on which strengths are solved."""
    reporting_text: list[str]
    """Other passages, on which CE and KL are reported."""
    primer: str = ""
    chat: bool = False
    system: str | None = None
    start: str = "last"
    sigma_on_follow_up: bool = False
    window: int = 6
    seed: int = 0
    cache: Cache = field(default_factory=lambda: Cache(None))
    _kept: dict[str, Any] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        Intervention(start=self.start)  # refuses an unknown rule

    @cached_property
    def fingerprint(self) -> str:
        return model_fingerprint(self.model) if self.cache.folder else "this model"

    @property
    def head_count(self) -> int:
        return self.model.cfg.n_layers * self.model.cfg.n_heads

    @property
    def prompting(self) -> dict[str, Any]:
        return {"primer": self.primer, "chat": self.chat, "system": self.system}

    def with_fitting_text(self, text: list[str]) -> "Lab":
        """A lab that solves strengths on other passages, and shares all else with this one."""
        other = copy(self)
        other.fitting_text = text
        return other

    def key(self, kind: str, *depends_on: Any) -> str:
        return Cache.key(kind, self.fingerprint, self.chat, self.system, *depends_on)

    def identity(self, questions: Questions) -> dict[str, Any]:
        """What must be the same for a run to resume in a folder."""
        return {
            "model": self.fingerprint,
            "data": questions.fingerprint,
            "text": digest(self.fitting_text, self.reporting_text),
            "start": self.start,
            "seed": self.seed,
            **self.prompting,
        }

    def check_fits(self, questions: Questions) -> None:
        """Refuse over-long prompts before any work is done."""
        answer_rows(self.model, questions, Prompt(**self.prompting))

    def remember(
        self,
        jobs: Sequence[Job],
        key: Callable[[Job], str],
        compute: Callable[[list[Job]], list[Entry]],
        together: Callable[[Job], Any] | None = None,
        shared: bool = True,
    ) -> list[Entry]:
        """Each job's entry, from the cache or else computed and stored.

        Jobs with one value of `together` are computed in one call. If `shared`, every process must make this
        same call, and each computes a part.
        """
        keys = [key(job) for job in jobs]
        by_key = dict(zip(keys, jobs, strict=True))
        found = {name: self.cache.get(name) for name in by_key}

        def work(names: list[str]) -> None:
            groups: dict[Any, list[str]] = {}
            for name in names:
                groups.setdefault(together(by_key[name]) if together else name, []).append(name)
            kind = keys[0].partition("/")[0]
            with tqdm(
                desc=f"Cells ({kind})", total=len(names), unit="cell", disable=len(names) < 2, leave=False
            ) as bar:
                for group in groups.values():
                    for first in range(0, len(group), CELLS_AT_ONCE):
                        batch = group[first : first + CELLS_AT_ONCE]
                        for name, entry in zip(batch, compute([by_key[name] for name in batch]), strict=True):
                            self.cache.put(name, entry)
                            found[name] = entry
                        bar.update(len(batch))

        if shared and jobs:
            work(
                [
                    list(by_key)[number]
                    for number in processes.own_share([not each for each in found.values()])
                ]
            )
            processes.wait()
        found |= {name: self.cache.get(name) for name, entry in found.items() if entry is None}
        if missing := [name for name, entry in found.items() if entry is None]:
            work(missing)
        return [entry for name in keys if (entry := found[name]) is not None]

    def once(self, key: str, compute: Callable[[], T]) -> T:
        """Keep a value in memory for as long as the lab lasts."""
        if key not in self._kept:
            self._kept[key] = compute()
        return self._kept[key]

    def activations(self, questions: Questions, follow_up: bool = False) -> Activations:
        key = self.key("activations", questions.fingerprint, self.window, follow_up)
        return self.once(key, lambda: self._stored(key) or self._collect(key, questions, follow_up))

    def _stored(self, key: str) -> Activations | None:
        if self.cache.folder is None or (entry := self.cache.get(key)) is None:
            return None
        values, path = entry[0], self.cache.folder / f"{key}.npy"
        if not path.is_file() or file_digest(path) != values["file"]:
            return None
        return Activations(Slab.open(path), pd.DataFrame(values["examples"]), values["provenance"])

    def _collect(self, key: str, questions: Questions, follow_up: bool) -> Activations:
        options: dict[str, Any] = {
            "window": self.window,
            "follow_up": follow_up,
            "chat": self.chat,
            "system": self.system,
        }
        if self.cache.folder is None:
            return collect(self.model, questions, **options)
        path = self.cache.folder / f"{key}.npy"
        with store.atomic(path) as temporary:
            new = collect(self.model, questions, path=temporary, **options)
            values = {"file": file_digest(temporary), "examples": new.examples.to_dict("list")}
        self.cache.put(key, (values | {"provenance": new.provenance}, {}))
        return Activations(Slab.open(path), new.examples, new.provenance)

    def scores(
        self, jobs: Sequence[tuple[Questions, Intervention | None]], primer: str | None = None
    ) -> list[Scores]:
        """Each set of questions, scored under its intervention."""
        prompting: dict[str, Any] = self.prompting | ({} if primer is None else {"primer": primer})
        names = {id(questions): questions.fingerprint for questions in {job[0] for job in jobs}}

        def compute(batch: list[tuple[Questions, Intervention | None]]) -> list[Entry]:
            results = score_many(self.model, batch[0][0], [variant for _, variant in batch], **prompting)
            return [
                (each.provenance, {"logprob": torch.tensor(each.answers["logprob"].to_numpy())})
                for each in results
            ]

        entries = self.remember(
            jobs,
            lambda job: self.key("scores", names[id(job[0])], prompting, _contents(job[1])),
            compute,
            together=lambda job: names[id(job[0])],
        )
        return [
            Scores(questions.frame.assign(logprob=tensors["logprob"].numpy()), record)
            for (questions, _), (record, tensors) in zip(jobs, entries, strict=True)
        ]

    def drifts(self, variants: Variants, text: list[str] | None = None) -> list[Drift]:
        """CE and KL, by default on the reporting passages."""
        text = text or self.reporting_text

        def compute(batch: list[Intervention | None]) -> list[Entry]:
            results = drift_many(self.model, batch, text=text)
            return [
                ({"passages": each.passages.to_dict("list"), "record": each.provenance}, {})
                for each in results
            ]

        entries = self.remember(
            variants,
            lambda variant: self.key("drift", text, _contents(variant)),
            compute,
            together=lambda _: 0,
        )
        return [Drift(pd.DataFrame(values["passages"]), values["record"]) for values, _ in entries]


def _contents(variant: Intervention | None) -> Any:
    """All that decides what an intervention does."""
    return variant and [
        [
            type(part).__name__,
            *(getattr(part, each.name) for each in fields(part) if each.name != "provenance"),
        ]
        for part in variant.parts
    ]
