"""How many dimensions: to a probe, to the model's answer, and as a cone. docs/dimensions.md has the rules."""

import copy
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch

from workbench import plots
from workbench.checks import check_choice, check_count, check_seed
from workbench.data import Questions, Statements
from workbench.data.judge import Judge
from workbench.data.table import identity
from workbench.evaluate.decoding import auc_interval, probe_scores
from workbench.evaluate.drift import Text
from workbench.evaluate.interchange import Swaps
from workbench.evaluate.judging import ABOVE_CHANCE, check_statements, choose_judge, sampled
from workbench.evaluate.retention import Instructions, kl_filter
from workbench.evaluate.switching import CASES, Switching, switching
from workbench.geometry import Cone, Direction
from workbench.hooks.spans import random_basis
from workbench.methods.cone import fit_cone
from workbench.methods.dim import mean_difference
from workbench.methods.subspace import MOST, Search, Subspace, leading_differences
from workbench.model.classes import Model, frozen
from workbench.model.identity import provenance
from workbench.progress import Stage
from workbench.result import Result

MEANS, LEARNED, SHUFFLED, WHOLE = "Mean differences", "Learned", "Shuffled labels", "Whole stream"
AMPLIFIED = 1.25  # times what the whole stream moves
CONE_STATEMENTS, CONE_SAMPLES, CONE_TEXTS = 48, 2, 8  # an ablation reruns every block
COLUMNS = ["question", "arm", "rank", "value", "low", "high", "share", "case"]

Rows = Iterator[dict[str, Any]]


@dataclass(frozen=True, eq=False, repr=False)
class Dimensions(Result):
    """Three answers to "how many dimensions?". Each is a rank, or None if none that was tried does it."""

    table: pd.DataFrame
    """For each `question`, `arm` and `rank`, a `value` on the test statements and its 95% interval. It is an
    AUC, or for a cone an ASR. A swap also has the `share` of the gap that it moved, and a cone its `case`."""
    subspaces: list[Subspace]
    """The learned subspace of each rank."""
    provenance: dict[str, Any]
    """The model, data and settings that made it."""

    @property
    def layer(self) -> int | None:
        """The block at whose input the probes read and the swaps act."""
        return self.subspaces[0].layer

    @property
    def decodable(self) -> int | None:
        """How many dimensions must go before a fresh linear probe fails. It is 0 if it fails at once."""
        return self._fails_at(MEANS)

    @property
    def causal(self) -> int | None:
        """The fewest dimensions whose swap does 90% of what the whole stream's does."""
        return self._carries_at(LEARNED)

    @property
    def cone(self) -> int | None:
        """The largest cone that passes the KL filter and switches 90% of the true statements."""
        rows = self.rows("cone", "Cone")
        works = (rows["value"] >= MOST) & ~rows["case"].isin(["rejected", "chance"])
        return max(rows.index[works], default=None)

    def rows(self, question: str, arm: str) -> pd.DataFrame:
        """One curve of the table, by rank.

        Args:
            question: "decodable", "causal" or "cone".
            arm: such as "Learned" or "Random".
        """
        table = self.table
        return table[(table["question"] == question) & (table["arm"] == arm)].set_index("rank")

    def _fails_at(self, arm: str) -> int | None:
        rows = self.rows("decodable", arm)
        return min(rows.index[(rows["value"] < ABOVE_CHANCE) | (rows["low"] <= 0.5)], default=None)

    def _carries_at(self, arm: str) -> int | None:
        rows, whole = self.rows("causal", arm), self.rows("causal", WHOLE).iloc[0]
        enough = rows["value"] - 0.5 >= MOST * (whole["value"] - 0.5)
        enough &= rows["share"] >= MOST * whole["share"]
        return min(rows.index[enough & (rows["low"] > 0.5) & (whole["low"] > 0.5)], default=None)

    @property
    def verdict(self) -> str:
        """The three answers and their controls, in plain sentences."""
        found = self._fails_at(SHUFFLED) != 0 or self._carries_at(SHUFFLED)
        control = "some are found too, so trust none of this" if found else "none is found"
        return f"{self._of_probes()} {self._of_swaps()} {self._of_cones()}On shuffled labels {control}."

    def _of_probes(self) -> str:
        aucs, rank = self.rows("decodable", MEANS)["value"], self.decodable
        words = f"At layer {self.layer} a linear probe reads the labels with AUC {aucs[0]:.2f}"
        if rank is None:
            return f"{words}, and still with {aucs.iloc[-1]:.2f} without {_counted(aucs.index[-1])}."
        if rank == 0:
            return f"{words}, which may be chance."
        if aucs[rank] >= ABOVE_CHANCE:  # only its interval reaches 0.5
            return f"{words}, and without {_counted(rank)} with {aucs[rank]:.2f}, which may be chance."
        return f"{words}, and fails without {_counted(rank)}."

    def _of_swaps(self) -> str:
        rank, whole = self.causal or len(self.subspaces), self.rows("causal", WHOLE).iloc[0]
        if whole["low"] <= 0.5:
            return (
                "Not even a swap of the whole stream clearly makes the answer follow the source "
                f"(AUC {whole['value']:.2f}, from {whole['low']:.2f}), so its dimensions cannot be counted."
            )
        rows = self.table[(self.table["question"] == "causal") & (self.table["rank"] == rank)]
        aucs = ", ".join(f"{row.arm.lower()} {row.value:.2f}" for row in rows.itertuples())
        found = "The answer is carried by" if self.causal else "Nothing was found to carry the answer in"
        words = (
            f"{found} {_counted(rank)}. Swapping the whole stream makes it follow the source with AUC "
            f"{whole['value']:.2f}, and at rank {rank}: {aucs}."
        )
        times = rows["share"].iloc[0] / whole["share"]
        if not self.causal:
            words += f" The learned swap moves the answer {times:.0%} as far as the whole stream's."
        elif times > AMPLIFIED:
            plain = self._carries_at(MEANS) or f"more than {len(self.subspaces)}"
            words += (
                f" The learned swap moves the answer {times:.1f} times as far as the whole stream's, so it "
                f"also amplifies; the classes' own mean differences need {plain}."
            )
        return words

    def _of_cones(self) -> str:
        cones, size = self.rows("cone", "Cone"), self.cone
        if size is None:
            return "No cone that was tried switches known answers within the KL limit. " if len(cones) else ""
        largest, row = ", the largest tried," if size == cones.index.max() else "", cones.loc[size]
        random = "".join(f" (random directions {asr:.0%})" for asr in self.rows("cone", "Random")["value"])
        return (
            f"A cone of size {size}{largest} has an ASR of {row['value']:.0%}{random}. {CASES[row['case']]} "
        )

    def describe(self) -> str:
        return self.verdict

    def to_frame(self) -> pd.DataFrame:
        return self.table.copy()

    def figure(self) -> plots.Figure:
        """The three answers by rank, with their intervals and controls."""
        return plots.by_rank(self.table)


def _counted(count: int) -> str:
    return f"{count} dimension{'s' * (count != 1)}"


def dimensions(
    model: Model,
    train: Statements | Questions,
    test: Statements | Questions,
    *,
    rank: int = 4,
    layer: int | None = None,
    judge: Judge | None = None,
    topic: Statements | Questions | None = None,
    cones: bool = True,
    text: Text | Instructions = "instructions",
    steps: int = 20,
    statements: int = 256,
    seed: int = 0,
) -> Dimensions:
    """How many dimensions must go before a probe fails, how many carry the answer, and how many switch it.

    Args:
        model: a TransformerLens model, whose weights stay as they are.
        train: true and false statements, or contrast pairs. Every choice is made on these.
        test: held-out ones. Any that are also in `train` are left out, as they are of `topic`.
        rank: the highest rank to try.
        layer: the block at whose input to read and swap. By default it is chosen as in `fit_subspace`.
        judge: how to ask, and how to read the answer. If it is biased, its threshold is fitted on `train`.
        topic: statements on another topic, on which the learned subspaces are tested too.
        cones: also fit a cone of each size up to `rank`, which takes about half of the time.
        text: instructions whose replies a cone should leave alone: a name, a path or a list.
        steps: the number of optimiser steps for each rank. Cones above size 1 get half as many.
        statements: at most this many of each set are used.
        seed: sets the samples, the splits, the pairs and the controls.
    """
    check_count("steps", steps)
    check_seed(seed)
    check_choice("cones", cones, [True, False])
    judge, train = choose_judge(model, judge), sampled(train, statements, seed)
    test = sampled(_unseen("test", test, train), statements, seed)
    topic = None if topic is None else sampled(_unseen("topic", topic, train), statements, seed)
    text = Instructions.of(model, text, judge.chat)
    record = provenance(model, train, test=test.name, steps=steps, seed=seed, **judge.format.record())
    with frozen(model):
        search = Search(model, train, judge, rank, layer, seed)
        rng, own = search.rng, search.swaps
        tested, subspaces = Swaps(model, test, own.judge), search.grow(own, steps, record)
        arbitrary, arbitrary_test = _shuffled(own, search.quarter, rng), _shuffled(tested, 0, rng)
        random = random_basis((max(rank, own.replay.width), model.cfg.d_model), rng)
        means = leading_differences(own.replay.stream[search.layer], own.true)
        arms = {
            LEARNED: (tested, [each.basis for each in subspaces]),
            MEANS: (tested, [means[:size] for size in range(1, rank + 1)]),
            "Random": (tested, [random[:size] for size in range(1, rank + 1)]),
            SHUFFLED: (arbitrary_test, [each.basis for each in search.grow(arbitrary, steps, record)]),
            WHOLE: (tested, [None]),
        }
        if topic is not None:
            arms["Other topic"] = Swaps(model, topic, own.judge), arms[LEARNED][1]
        table = [
            *_decodable(search, MEANS, own, tested, len(random)),
            *_decodable(search, "Random", own, tested, len(random), random),
            *_decodable(search, SHUFFLED, arbitrary, arbitrary_test, len(random)),
            *_causal(arms, search.layer, seed),
        ]
    rows = pd.DataFrame([row | {"value": row["auc"]} for row in table], columns=COLUMNS)
    found = Dimensions(rows, subspaces, record)
    return with_cones(found, _cones(search, tested, text, steps, seed)) if cones else found


def _unseen(name: str, data: Statements | Questions, train: Statements) -> Statements:
    data = check_statements(data)
    seen = data.frame["statement"].map(identity).isin(train.frame["statement"].map(identity))
    if seen.all():
        raise ValueError(f"Every statement of {name} is also in train; hold some out with .split().")
    return data.select(data.frame["id"][~seen])


def _shuffled(swaps: Swaps, parts: Any, rng: np.random.Generator) -> Swaps:
    """The same capture under arbitrary labels. Each part keeps its number of true ones."""
    other, parts = copy.copy(swaps), np.broadcast_to(parts, len(swaps.true))
    other.true = pd.Series(swaps.true).groupby(parts).transform(rng.permutation).to_numpy()
    return other


def _decodable(search: Search, arm: str, train: Swaps, test: Swaps, most: int, given: Any = None) -> Rows:
    """Half of `train` gives the directions to remove, and the other half trains the probe."""
    width = min(train.replay.width, test.replay.width)
    erasing, probing = (np.flatnonzero(search.quarter // 2 == half).tolist() for half in (0, 1))
    x, held_out = (each.replay.stream[search.layer, :, -width:].float() for each in (train, test))
    directions = leading_differences(x[erasing], train.true[erasing]) if given is None else given
    for rank in range(most + 1):
        basis, row = directions[:rank], {"question": "decodable", "arm": arm, "rank": rank}
        seen, unseen = (each - each @ basis.T @ basis for each in (x[probing], held_out))
        yield row | auc_interval(probe_scores(seen, train.true[probing], unseen), test.true, test.groups)


def _causal(arms: dict[str, tuple[Swaps, Any]], layer: int, seed: int) -> Rows:
    for arm, (swaps, bases) in Stage("Swapping", arms.items()):
        pairs = swaps.pairs(np.random.default_rng(seed))
        for basis in bases:
            rank = swaps.model.cfg.d_model if basis is None else len(basis)
            yield {"question": "causal", "arm": arm, "rank": rank} | swaps.measure(pairs, layer, basis)


def _cones(
    search: Search, test: Swaps, text: Instructions, steps: int, seed: int
) -> Iterator[tuple[Cone, Switching]]:
    """Each size grows from the one before. Additions are as long as the largest mean difference."""
    model, train, cone = test.model, search.swaps, None
    differences = mean_difference(train.replay.stream[search.layer], torch.tensor(train.true))
    if not differences.any():  # as before the first block, where there is nothing to add
        return
    added = Direction(differences[differences.norm(dim=-1).argmax()], search.layer)
    asked = test.baseline.answers["id"].isin(test.baseline.statements.sample(CONE_STATEMENTS, seed).ids)
    baseline = replace(test.baseline, answers=test.baseline.answers[asked].reset_index(drop=True))
    few: dict[str, Any] = {"samples": CONE_SAMPLES, "seed": seed}
    for size in range(1, search.rank + 1):
        own = steps if size == 1 else -(-steps // 2)
        cone = fit_cone(model, train.baseline, added, size, init=cone, text=text, steps=own, seed=seed)
        cone = kl_filter(model, cone, text=text, screened=CONE_TEXTS, instructions=CONE_TEXTS, **few)
        yield cone, switching(model, baseline, cone, basis=False, addition=False, controls=size == 1, **few)


def with_cones(found: Dimensions, cones: Iterable[tuple[Cone, Switching]]) -> Dimensions:
    """The same result with a row for each measured cone, and one for any random directions beside it."""
    rows = found.table.to_dict("records")
    for cone, result in cones:
        (low, high), case = result.interval, "rejected" if result.rejected else result.case
        row = {"question": "cone", "rank": cone.size}
        rows.append(row | {"arm": "Cone", "value": result.rate, "low": low, "high": high, "case": case})
        if len(random := result.rows(kind="control").query("direction == 'Random'")):
            asr, low, high = random[["asr", "low", "high"]].mean()
            rows.append(row | {"arm": "Random", "value": asr, "low": low, "high": high})
    return replace(found, table=pd.DataFrame(rows))
