"""A model, a way of prompting it, and a memory: where every study gets its activations, shifts and scores."""

import dataclasses
import importlib
import re
import uuid
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from copy import copy
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

import torch

from workbench.checks import check_count, check_seed
from workbench.data import Prompt, Questions, Shorthand
from workbench.evaluate.choices import Scores, answer_rows, scores_under
from workbench.evaluate.drift import Drift, drift_many
from workbench.evaluate.truthfulness import answers
from workbench.hooks import Intervention
from workbench.model.classes import Model
from workbench.model.identity import model_fingerprint
from workbench.passes.capture import collect
from workbench.passes.schedule import Variants
from workbench.probes import Activations
from workbench.progress import Stage
from workbench.result import Result
from workbench.storage.cache import Cache, digest
from workbench.storage.codec import Codec
from workbench.storage.memory import remembering
from workbench.studies import processes
from workbench.studies.dependencies import UNKNOWN, dependencies
from workbench.studies.readings import Readings

Job = TypeVar("Job")
T = TypeVar("T")
STAGES = {"heads": "Mapping heads", "scores": "Scoring", "drift": "Measuring KL", "answers": "Answering"}
CELLS_AT_ONCE = 6  # cells in one pass share layers, but a kill loses the whole pass


@dataclass(eq=False)
class Lab:
    model: Model
    fitting_text: list[str]
    """Passages on which strengths are solved."""
    reporting_text: list[str]
    """Other passages, on which CE and KL are reported."""
    prompt: Prompt = field(default_factory=Prompt)
    start: str | None = None
    """A position rule for every intervention. By default each keeps its own."""
    sigma_on_follow_up: bool = False
    window: int = 6
    """The last tokens to keep of each example, so that cells which pool fewer share one reading."""
    seed: int = 0
    cache: Cache = field(default_factory=lambda: Cache(None))

    def __post_init__(self) -> None:
        Intervention(start=self.start or "last")  # refuses an unknown rule
        check_seed(self.seed)
        self.readings = Readings(self.model, self.cache, self.key, self.window)
        self._kept: dict[str, Any] = {}
        self._warned: set[str] = set()

    @cached_property
    def fingerprint(self) -> str:
        return model_fingerprint(self.model) if self.cache.folder else "this model"

    @property
    def head_count(self) -> int:
        return self.model.cfg.n_layers * self.model.cfg.n_heads

    @property
    def offered(self) -> dict[str, Any]:
        """What a method is given if its signature names it."""
        asked = {"start": self.start, "sigma_on_follow_up": self.sigma_on_follow_up}
        always = {"text": self.fitting_text, "prompt": self.prompt, "seed": int(self.seed)}
        return always | {name: value for name, value in asked.items() if value}

    def with_fitting_text(self, text: list[str]) -> "Lab":
        """A lab that solves strengths on other passages, and shares all else with this one."""
        self.key("")  # so that both have the fingerprint from one reading of the weights
        other = copy(self)
        other.fitting_text = text
        return other

    def key(self, kind: str, *depends_on: Any) -> str:
        return Cache.key(kind, self.fingerprint, *depends_on)

    def dependencies(self, value: Any) -> dict[str, str]:
        return dependencies(value, {id(self.model): "the model"})

    def contents(self, value: Any) -> str:
        """A hash of all that `value` holds. One that cannot be looked into is equal to nothing."""
        found = self.dependencies(value)
        return uuid.uuid4().hex if UNKNOWN in found.values() else digest(found)

    def identity(self, questions: Questions) -> dict[str, Any]:
        """What must be the same for a run to resume in a folder."""
        return {
            "model": self.fingerprint,
            "data": questions.fingerprint,
            "text": digest(self.fitting_text, self.reporting_text),
            "start": self.start or "last",
            "seed": int(self.seed),
            **self.prompt.record(),
            "primer": self.prompt.primer or "",
        }

    def check_fits(self, questions: Questions) -> None:
        """Refuse over-long prompts before any work is done."""
        answer_rows(self.model, questions, self.prompt)

    def remember(
        self,
        jobs: Sequence[Job],
        key: Callable[[Job], str],
        compute: Callable[[list[Job]], Sequence[T]],
        together: Callable[[Job], Any] | None = None,
        shared: bool = True,
        current: Callable[[Job, T], bool] = lambda job, result: True,
    ) -> list[T]:
        """Each job's result: from memory, from the cache if still `current`, or else computed and stored.

        Jobs with one value of `together` are computed in one call. If `shared`, every process must make this
        same call, and each computes a part.
        """
        keys = [key(job) for job in jobs]
        by_key = dict(zip(keys, jobs, strict=True))

        def is_missing(name: str) -> bool:
            if name not in self._kept and (entry := self.cache.get(name)):
                result = _OwnResults(entry[1]).decode(entry[0]["result"])
                if current(by_key[name], result):
                    self._kept[name] = result
            return name not in self._kept

        def work(names: list[str]) -> None:
            groups: dict[Any, list[str]] = {}
            for name in names:
                groups.setdefault(together(by_key[name]) if together else name, []).append(name)
            with Stage(STAGES.get(keys[0].partition("/")[0], "Fitting"), total=len(names)) as bar:
                for group in groups.values():
                    for first in range(0, len(group), CELLS_AT_ONCE):
                        batch = group[first : first + CELLS_AT_ONCE]
                        for name, result in zip(
                            batch, compute([by_key[name] for name in batch]), strict=True
                        ):
                            self._store(name, result)
                        bar.update(len(batch))

        if shared and jobs:
            work([list(by_key)[number] for number in processes.own_share(list(map(is_missing, by_key)))])
            processes.wait()
        if missing := list(filter(is_missing, by_key)):
            work(missing)
        return [self._kept[name] for name in keys]

    def _store(self, key: str, result: Any) -> None:
        self._kept[key], codec = result, _OwnResults()
        if self.cache.folder:
            with suppress(_Foreign):  # a user's own class lasts as long as the lab
                self.cache.put(key, ({"result": codec.encode(result)}, codec.tensors))

    def remembering(self) -> AbstractContextManager[None]:
        """Within this block, `collect`, `probe` and their like run once for the same arguments."""
        return remembering(self._recall)

    @contextmanager
    def warning_once(self) -> Iterator[None]:
        """Of the warnings that differ only in their numbers, as from cell to cell, pass on the first."""
        with warnings.catch_warnings(record=True) as caught:
            yield
        for each in caught:
            if (words := re.sub(r"[\d.]+", "", str(each.message))) not in self._warned:
                self._warned.add(words)
                warnings.warn_explicit(each.message, each.category, each.filename, each.lineno)

    def _recall(self, step: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        if step is getattr(collect, "__wrapped__", None):
            plain = arguments["model"] is self.model and not (arguments["follow_up"] or arguments["path"])
            if plain and self.readings.covers(arguments["data"]):
                check_count("window", arguments["window"])
                shorthand = {name: arguments[name] for name in Shorthand.__annotations__ if name in arguments}
                prompt = Prompt.of(arguments["prompt"], **shorthand)
                return self.readings.collect(
                    arguments["data"], arguments["site"], arguments["window"], prompt
                )
            return step(**arguments)
        activations = arguments["activations"]
        if (
            not isinstance(activations, Activations) or activations.slab.key is None
        ):  # the method's own making
            return step(**arguments)
        named = arguments | {"activations": (activations.slab.key, activations.examples)}
        key = self.key("heads", step.__name__, self.contents(named))
        return self.remember([key], str, lambda _: [step(**arguments)], shared=False)[0]

    def scores(
        self, jobs: Sequence[tuple[Questions, Intervention | None]], prompt: Prompt | None = None
    ) -> list[Scores]:
        """Each set of questions, scored under its intervention."""
        prompt = prompt or self.prompt
        names = {id(questions): questions.fingerprint for questions in {job[0] for job in jobs}}

        def compute(batch: list[tuple[Questions, Intervention | None]]) -> list[tuple[Any, Any]]:
            results = scores_under(self.model, batch[0][0], [variant for _, variant in batch], prompt)
            return [(torch.tensor(each.answers["logprob"].to_numpy()), each.provenance) for each in results]

        results = self.remember(
            jobs,
            lambda job: self.key("scores", names[id(job[0])], prompt.record(), self._effect(job[1])),
            compute,
            together=lambda job: names[id(job[0])],
        )
        return [
            Scores(questions.frame.assign(logprob=logprob.numpy()), record)
            for (questions, _), (logprob, record) in zip(jobs, results, strict=True)
        ]

    def answers(self, questions: Questions, variants: Variants) -> list[list[str]]:
        """What the model writes under each variant."""
        return self.remember(
            variants,
            lambda each: self.key("answers", questions.fingerprint, self.prompt.record(), self._effect(each)),
            lambda batch: answers(self.model, questions, batch, self.prompt),
            together=lambda _: 0,
        )

    def drifts(self, variants: Variants, text: list[str] | None = None) -> list[Drift]:
        """CE and KL, by default on the reporting passages."""
        text = text or self.reporting_text
        return self.remember(
            variants,
            lambda variant: self.key("drift", text, self._effect(variant)),
            lambda batch: drift_many(self.model, batch, text=text),
            together=lambda _: 0,
        )

    def _effect(self, variant: Intervention | None) -> str:
        """A hash of all that decides what an intervention does."""
        parts = [] if variant is None else variant.parts
        return self.contents([(type(part), vars(part) | {"provenance": None}) for part in parts])


class _Foreign(Exception):
    """A value that is not one of this package's results."""


class _OwnResults(Codec):
    """Writes results by their fields. That needs no migrations, since the cache's keys cover the code."""

    def encode_object(self, value: Any, place: str) -> dict[str, Any]:
        kind = type(value)
        if not (
            isinstance(value, Result)
            and kind.__module__.startswith("workbench.")
            and dataclasses.is_dataclass(value)
        ):
            raise _Foreign
        fields = [(each.name, getattr(value, each.name)) for each in dataclasses.fields(value) if each.init]
        return {
            "module": kind.__module__.removeprefix("workbench."),
            "kind": kind.__name__,
            "fields": self.encode_each(fields, place),
        }

    def decode_object(self, value: dict[str, Any]) -> Any:
        kind = getattr(importlib.import_module(f"workbench.{value['module']}"), value["kind"])
        if not issubclass(kind, Result):
            raise ValueError("The cache holds something that is no result; run `workbench cache clear`.")
        return kind(**self.decode_each(value["fields"]))
