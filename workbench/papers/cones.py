"""The whole cone experiment: DIM, cones of several sizes, an inverting direction, controls and transfer."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.metrics import roc_auc_score

from workbench.data import Statements, read_statements
from workbench.data.judge import Judge
from workbench.data.wording import baseline_scores
from workbench.evaluate import judging
from workbench.evaluate.drift import Text
from workbench.evaluate.judging import Judgement, check_statements, residuals
from workbench.evaluate.retention import text_name
from workbench.evaluate.switching import Switching, control_cones, switching
from workbench.geometry import Cone, Direction, check_cone_size
from workbench.methods.cone import fit_cone
from workbench.methods.dim import dim, mean_difference
from workbench.model.classes import Model, check_model
from workbench.model.identity import provenance
from workbench.papers.cones_bench import Bench, Effort, Stage
from workbench.papers.cones_transfer import transfer
from workbench.result import Result

CONE, INVERTING = "Cone", "Inverting direction"


@dataclass(frozen=True, eq=False, repr=False)
class ConeStudy(Result):
    baseline: Judgement
    """The unchanged model on the test statements."""
    direction: Direction
    methods: list[str]
    cones: list[Cone]
    switchings: list[Switching]
    """With `methods` and `cones`, one entry for each row of the results. A direction is a cone of size 1."""
    projection: pd.DataFrame
    """The test statements along the largest cone's first two basis vectors, or along its only one and DIM."""
    topics: pd.DataFrame
    transfer: pd.DataFrame
    text_only: pd.DataFrame
    """The audit's AUC of rules that never run the model."""
    provenance: dict[str, Any]

    def cone(self, size: int) -> Cone:
        for method, cone in zip(self.methods, self.cones, strict=True):
            if method == CONE and cone.size == size:
                return cone
        raise ValueError(f"The study has no cone of size {size}; run it with that size.")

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
        cosines = [cone.cosines(self.direction) for method, cone, _ in arms if method == CONE]
        tables = {
            "results": self.to_frame(),
            "directions": pd.concat(directions, ignore_index=True),
            "cosines": pd.concat(cosines, ignore_index=True),
            "baseline": self.baseline.to_frame(),
            "candidates": self.direction.to_frame(),
            "projection": self.projection,
            "topics": self.topics,
            "transfer": self.transfer,
            "text_only": self.text_only,
        }
        return {name: table for name, table in tables.items() if len(table)}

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
    stage: Stage = lambda name, work: work(),
) -> ConeStudy:
    """Fit on half of the groups and test on the others. Each cone grows from the one before it."""
    check_model(model)
    check_statements(statements)
    if not sizes:
        raise ValueError("No cone size was given; give at least one, such as 2.")
    for size in sizes:
        check_cone_size(size, model.cfg.d_model)
    effort, sizes = effort or Effort(), sorted(set(sizes))
    topics = read_statements([statements, *other_topics])
    train, test = statements.split(0.5, seed)
    test = test.sample(effort.test_statements, seed)
    check_statements(test)

    find = partial(dim, statements=effort.dim_statements, shortlist=effort.shortlist, text=text, seed=seed)
    direction = stage("dim", partial(find, model, train, judge=judge, calibrate=calibrate))
    pool = train.sample(effort.recipe.statement_pool, seed)
    training = stage("baseline-train", partial(judging.judge, model, pool, direction.judge))
    baseline = stage("baseline-test", partial(judging.judge, model, test, direction.judge))
    bench = Bench(model, direction.judge, text, effort, stage, seed)

    def fit(size: int, init: Cone | None, objective: str) -> Cone:
        options = {"init": init, "objective": objective, "text": bench.training, "recipe": effort.recipe}
        return fit_cone(model, training, direction, size, seed=seed, **options)  # type: ignore[arg-type]

    def measure(name: str, method: str, cone: Cone, briefly: bool = False) -> tuple[str, Cone, Switching]:
        cone = stage(f"{name}-filtered", partial(bench.filtered, cone, briefly=briefly))
        rate = partial(switching, samples=effort.samples, controls=False, allow_chance=True, seed=seed)
        return method, cone, stage(f"{name}-switching", partial(rate, model, baseline, cone))

    arms: list[tuple[str, Cone, Switching]] = []
    for size in sizes:
        cone = stage(f"cone-{size}", partial(fit, size, arms[-1][1] if arms else None, "switch"))
        arms.append(measure(f"cone-{size}", CONE, cone))
    largest = arms[-1][1]
    if invert:
        cone = stage("inverting", partial(fit, 1, None, "invert"))
        arms.append(measure("inverting", INVERTING, cone))
    arms.append(measure("dim", "DIM", direction.as_cone(), briefly=True))
    controls = control_cones(model, direction.judge, effort.randoms, seed)
    if audit:
        controls.append(
            ("DIM, shuffled labels", stage("shuffled", partial(_shuffled, model, training, direction, seed)))
        )
    for number, (method, cone) in enumerate(controls):
        like_dim = replace(cone, layer=largest.layer, alpha=largest.alpha)
        arms.append(measure(f"control-{number}", method, like_dim, briefly=True))

    by_topic = (
        transfer(bench, topics, direction, calibrate) if with_transfer else (pd.DataFrame(), pd.DataFrame())
    )
    settings = {"sizes": sizes, "calibrate": calibrate, "text": text_name(text), "audit": audit, "seed": seed}
    return ConeStudy(
        baseline,
        direction,
        [method for method, _, _ in arms],
        [cone for _, cone, _ in arms],
        [result for _, _, result in arms],
        _projection(model, baseline, largest, direction),
        *by_topic,
        _text_only(train, test) if audit else pd.DataFrame(),
        provenance(model, statements, **settings, **asdict(effort)),
    )


def _stream(model: Model, baseline: Judgement, direction: Direction) -> torch.Tensor:
    return residuals(model, baseline, direction.addition().layer, direction.position)


def _shuffled(model: Model, training: Judgement, direction: Direction, seed: int) -> Cone:
    """The difference in means at DIM's layer and position, with the labels dealt out at random."""
    true = np.random.default_rng(seed).permutation(training.answers["label"].to_numpy() == 1)
    return Cone(mean_difference(_stream(model, training, direction), torch.tensor(true))[None])


def _projection(model: Model, baseline: Judgement, cone: Cone, direction: Direction) -> pd.DataFrame:
    axes = torch.cat([cone.basis, direction.unit[None]])[:2]
    x, y = (axes @ _stream(model, baseline, direction).T).tolist()
    return pd.DataFrame(
        {"x": x, "y": y, "label": baseline.answers["label"], "text": baseline.answers["statement"]}
    )


def _text_only(train: Statements, test: Statements) -> pd.DataFrame:
    scores = baseline_scores(train, test)
    aucs = [float(roc_auc_score(test.frame["label"], each)) for each in scores.values()]
    return pd.DataFrame({"rule": list(scores), "auc": aucs})
