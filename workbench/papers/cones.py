"""The whole cone experiment: DIM, cones, an inverting direction, controls, dimensions and transfer."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.metrics import roc_auc_score

from workbench import plots
from workbench.checks import NotApplicable
from workbench.data import Statements, read_statements
from workbench.data.judge import Judge
from workbench.data.wording import baseline_scores
from workbench.evaluate import judging
from workbench.evaluate.drift import Text
from workbench.evaluate.judging import Judgement, check_statements, choose_judge
from workbench.evaluate.retention import HELD_OUT, Instructions, kl_filter
from workbench.evaluate.switching import Switching, control_cones, switching
from workbench.geometry import Cone, Direction, check_cone_size
from workbench.hooks.spans import Eraser
from workbench.methods.cone import PAPER, Recipe, fit_cone
from workbench.methods.dim import INSTRUCTIONS, dim, mean_difference
from workbench.methods.eraser import fit_eraser
from workbench.model.classes import Model
from workbench.model.identity import provenance
from workbench.result import Result
from workbench.studies.cone_picture import places, stream_at
from workbench.studies.cosines import Cosines, cosines
from workbench.studies.dimensions import Dimensions, dimensions, with_cones

CONE, INVERTING, SHUFFLED = "Cone", "Inverting direction", "DIM, shuffled labels"
MOST_TOPICS, HIGHEST_RANK = 16, 4

Topics = dict[str, tuple[Statements, Statements]]


@dataclass(frozen=True)
class Effort:
    """How much is computed. The defaults suit a CPU."""

    recipe: Recipe = field(default_factory=Recipe)
    dim_statements: int = 256
    shortlist: int = 8
    test_statements: int = 100
    samples: int = 8
    screened: int = 32  # instructions for each sample, control and topic
    instructions: int = HELD_OUT  # for each cone's worst sample
    randoms: int = 3
    topic_statements: int = 40  # of each topic to fit on, and as many to test on


PAPER_EFFORT = Effort(PAPER, 2368, 128, 300, 64, HELD_OUT, HELD_OUT, 8, 200)


@dataclass(frozen=True, eq=False, repr=False)
class ConeStudy(Result):
    baseline: Judgement
    """The unchanged model on the test statements."""
    direction: Direction
    provenance: dict[str, Any]
    methods: list[str] = field(default_factory=list)
    cones: list[Cone] = field(default_factory=list)
    switchings: list[Switching] = field(default_factory=list)
    """With `methods` and `cones`, one entry for each row of the results. A direction is a cone of size 1."""
    projection: pd.DataFrame = field(default_factory=pd.DataFrame)
    """The test statements in the largest cone's first two or three dimensions."""
    topics: pd.DataFrame = field(default_factory=pd.DataFrame)
    transfer: pd.DataFrame = field(default_factory=pd.DataFrame)
    text_only: pd.DataFrame = field(default_factory=pd.DataFrame)
    """The audit's AUC of rules that never run the model."""
    rays: pd.DataFrame = field(default_factory=pd.DataFrame)
    """That cone's rays with their ASRs, and DIM, in the same dimensions."""
    dimensions: Dimensions | None = None
    eraser: Eraser | None = None
    """At the layer of `dimensions`. Both are None if the training statements are too few."""

    def cone(self, size: int) -> Cone:
        for method, cone in zip(self.methods, self.cones, strict=True):
            if method == CONE and cone.size == size:
                return cone
        raise ValueError(f"The study has no cone of size {size}; run it with that size.")

    def cosines(self) -> Cosines:
        """DIM, the trained cones and directions, the Yes-No direction and the learned subspaces."""
        things: dict[str, Any] = {"DIM": self.direction}
        for method, cone in zip(self.methods, self.cones, strict=True):
            if method not in ("DIM", "Random", SHUFFLED):
                things[f"{CONE}, size {cone.size}" if method == CONE else method] = cone
        if self.dimensions:
            things |= {f"Subspace, rank {each.rank}": each for each in self.dimensions.subspaces}
        return cosines(things)

    def to_frame(self) -> pd.DataFrame:
        rows = []
        for method, cone, result in zip(self.methods, self.cones, self.switchings, strict=True):
            row = {"method": method, "size": cone.size} | result.summary()
            if kept := cone.retention:
                row |= {"kl": kept.kl, "kl_worst": kept.worst, "instructions": kept.instructions}
                row |= {"first_token_kl": kept.samples["first_token_kl"].mean()}
            rows.append(row)
        return pd.DataFrame(rows)

    def tables(self) -> dict[str, pd.DataFrame]:
        """Every table that is not empty, by name."""
        arms = list(zip(self.methods, self.cones, self.switchings, strict=True))
        directions = [
            pd.DataFrame({"method": method, "size": cone.size}, result.table.index).join(result.to_frame())
            for method, cone, result in arms
        ]
        to_dim = [cone.cosines(self.direction) for method, cone, _ in arms if method == CONE]
        tables = {
            "results": self.to_frame(),
            "directions": pd.concat(directions, ignore_index=True),
            "cosines": pd.concat(to_dim, ignore_index=True),
            "angles": self.cosines().to_frame(),
            "dimensions": self.dimensions.to_frame() if self.dimensions else pd.DataFrame(),
            "erasure": self.eraser.to_frame() if self.eraser else pd.DataFrame(),
            "baseline": self.baseline.to_frame(),
            "candidates": self.direction.to_frame(),
            "projection": self.projection,
            "rays": self.rays,
            "topics": self.topics,
            "transfer": self.transfer,
            "text_only": self.text_only,
        }
        return {name: table for name, table in tables.items() if len(table)}

    def figure(self) -> plots.Figure:
        """The Answer Switching Rate against the cone's size, beside the controls."""
        return plots.asr_against_size(self.to_frame())

    def describe(self) -> str:
        cones = self.to_frame().query("method == @CONE")
        return "; ".join(
            f"size {size}: ASR {asr:.1%} at KL {kl:.3f}" + (", REJECTED" if rejected else "")
            for size, asr, kl, rejected in cones[["size", "asr", "kl", "rejected"]].itertuples(index=False)
        )


def cone_study(
    model: Model,
    statements: Statements,
    *,
    sizes: Sequence[int] = (1, 2, 3, 4, 5),
    judge: Judge | None = None,
    calibrate: bool = False,
    text: Text = "instructions",
    other_topics: Sequence[Statements] = (),
    with_transfer: bool = True,
    invert: bool = True,
    audit: bool = False,
    effort: Effort | None = None,
    seed: int = 0,
    resume: ConeStudy | None = None,
    checkpoint: Callable[[ConeStudy], None] = lambda study: None,
) -> ConeStudy:
    """Fit on half of the groups and test on the others. Each cone grows from the one before it.

    `checkpoint` is given the study after each row. To go on from there, give that one as `resume`.
    """
    judge, effort, sizes = choose_judge(model, judge), effort or Effort(), sorted(set(sizes))
    for size in sizes or [0]:
        check_cone_size(size, model.cfg.d_model)
    train, test = check_statements(statements).split(0.5, seed)
    test = check_statements(test.sample(effort.test_statements, seed))
    every_topic = read_statements([statements, *other_topics])
    topics = topics_of(every_topic, effort.topic_statements, seed) if with_transfer else {}
    replies = Instructions(model, text, judge.chat)
    find = partial(dim, statements=effort.dim_statements, shortlist=effort.shortlist, text=replies, seed=seed)
    direction = resume.direction if resume else find(model, train, judge=judge, calibrate=calibrate)
    training = judging.judge(model, train.sample(effort.recipe.statement_pool, seed), direction.judge)
    baseline = judging.judge(model, test, direction.judge)
    settings = {"sizes": sizes, "calibrate": calibrate, "text": replies.name, "audit": audit}
    record = provenance(model, statements, **settings, seed=seed, **asdict(effort))
    checkpoint(study := resume or ConeStudy(baseline, direction, record))

    fit = partial(fit_cone, model, direction=direction, text=replies, recipe=effort.recipe, seed=seed)
    screen = partial(kl_filter, text=replies, samples=effort.samples, screened=effort.screened, seed=seed)
    measure = partial(
        switching, samples=effort.samples, addition="rate", controls=False, allow_chance=True, seed=seed
    )
    rows: list[tuple[str, Any]] = [(CONE, size) for size in sizes] + ([(INVERTING, 1)] if invert else [])
    rows += [("DIM", direction.as_cone()), *control_cones(model, baseline.judge, effort.randoms, seed)]
    if audit:
        shuffled = torch.tensor(np.random.default_rng(seed).permutation(training.answers["label"] == 1))
        rows += [(SHUFFLED, Cone(mean_difference(stream_at(model, training, direction), shuffled)[None]))]
        rules = baseline_scores(train, test)
        aucs = [roc_auc_score(test.frame["label"], each) for each in rules.values()]
        study = replace(study, text_only=pd.DataFrame({"rule": list(rules), "auc": aucs}))
    for method, which in rows[len(study.methods) :]:
        if method == CONE:
            cone = fit(training, size=which, init=study.cones[-1] if study.cones else None)
        elif method == INVERTING:
            cone = fit(training, size=which, objective="invert")
        else:
            cone = replace(which, layer=direction.layer, alpha=direction.length)
        trained = method in (CONE, INVERTING)
        cone = screen(model, cone, instructions=effort.instructions if trained else effort.screened)
        study = replace(study, methods=[*study.methods, method], cones=[*study.cones, cone])
        checkpoint(study := replace(study, switchings=[*study.switchings, measure(model, baseline, cone)]))
    if study.rays.empty:
        x, largest = stream_at(model, baseline, direction), study.cone(sizes[-1])
        points, rays = places(x, study.switchings[len(sizes) - 1], largest, direction, effort.samples, seed)
        study = replace(study, projection=points, rays=rays)
        with suppress(NotApplicable):
            study = _with_dimensions(model, study, training, replies, effort, seed)
        checkpoint(study)

    # Each topic has a threshold of its own. One on which the model is at chance is tested but not fitted on.
    fitting, tested, summaries = {}, {}, []
    for name, (own, other) in topics.items():
        fitting[name] = judging.judge(model, own, baseline.judge, calibrate=calibrate)
        tested[name] = judging.judge(model, other, fitting[name].judge)
        marks = {"at_chance": bool(tested[name].fault), "fitted": not fitting[name].fault}
        summaries.append({"topic": name} | tested[name].summary() | marks)
    study = replace(study, topics=pd.DataFrame(summaries))
    for name in topics:
        if not fitting[name].fault and name not in list(study.transfer.get("train", [])):
            cone = screen(model, fit(fitting[name], size=1), instructions=effort.screened)
            cells = pd.concat([study.transfer, _transfer(model, cone, name, tested)], ignore_index=True)
            checkpoint(study := replace(study, transfer=cells))
    return study


def _transfer(model: Model, cone: Any, topic: str, tested: dict[str, Judgement]) -> pd.DataFrame:
    """What the cone that was fitted on one `topic` switches on each."""
    rows = []
    for other, baseline in tested.items():
        result = switching(model, baseline, cone, addition=False, controls=False, allow_chance=True)
        rows.append({"train": topic, "test": other, "kl": cone.retention.kl} | result.summary())
    return pd.DataFrame(rows).drop(columns=["addition_asr", "addition_text_asr"])


def _with_dimensions(
    model: Model, study: ConeStudy, training: Judgement, text: Instructions, effort: Effort, seed: int
) -> ConeStudy:
    """With the study's own cones, which are not fitted or measured again."""
    rows = zip(study.methods, study.cones, study.switchings, strict=True)
    cones = [(cone, result) for method, cone, result in rows if method == CONE]
    common: dict[str, Any] = {"judge": training.judge, "seed": seed}
    rank, test = min(cones[-1][0].size, HIGHEST_RANK), study.baseline.statements
    steps = max(1, effort.recipe.steps // 2)  # a subspace starts at the mean differences, a cone at random
    found = dimensions(model, training.statements, test, rank=rank, cones=False, steps=steps, **common)
    count = min(effort.screened, INSTRUCTIONS)
    eraser = fit_eraser(model, training, layer=found.layer, text=text, instructions=count, **common)
    return replace(study, dimensions=with_cones(found, cones), eraser=eraser)


def topics_of(statements: Statements, size: int, seed: int) -> Topics:
    """Each category's training and test statements. One split serves all, so twins stay on one side."""
    if "category" not in statements.frame:
        return {}
    halves, topics = statements.split(0.5, seed), {}
    for name in statements.frame["category"].value_counts(sort=False).nlargest(MOST_TOPICS).index:
        parts = [half.select(half.frame["id"][half.frame["category"] == name]) for half in halves]
        parts = [part.sample(size, seed) for part in parts if len(part)]
        if name and [part.frame["label"].nunique() for part in parts] == [2, 2]:
            topics[str(name)] = parts[0], parts[1]
    order = statements.frame["category"].unique()
    return {name: topics[name] for name in order if name in topics} if len(topics) > 1 else {}
