"""Does a direction that was trained on one topic switch the answers on another?"""

from dataclasses import replace
from functools import partial

import pandas as pd

from workbench.data import Statements
from workbench.evaluate.judging import Judgement, judge
from workbench.evaluate.switching import switching
from workbench.geometry import Cone, Direction
from workbench.methods.cone import fit_cone
from workbench.papers.cones_bench import Bench

MOST_TOPICS = 16


def topics_of(statements: Statements, size: int, seed: int) -> dict[str, tuple[Statements, Statements]]:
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


def transfer(
    bench: Bench, statements: Statements, direction: Direction, calibrate: bool
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The topics' baselines, and the effect of each topic's cone of size 1 on every topic.

    Each topic has a threshold of its own. One on which the model is at chance is tested but not fitted on.
    """
    model, stage = bench.model, bench.stage
    topics = topics_of(statements, bench.effort.topic_statements, bench.seed)
    trained: dict[str, Judgement] = {}
    tested: dict[str, Judgement] = {}
    for number, (name, (train, test)) in enumerate(topics.items()):
        baseline = partial(judge, model, train, bench.judge, calibrate=calibrate)
        trained[name] = stage(f"topic-{number}-train", baseline)
        tested[name] = stage(f"topic-{number}-test", partial(judge, model, test, trained[name].judge))

    def fit(name: str) -> Cone:
        options = {"text": bench.training, "recipe": bench.effort.recipe, "seed": bench.seed}
        cone = fit_cone(model, trained[name], replace(direction, judge=None), 1, **options)  # type: ignore[arg-type]
        return bench.filtered(cone, briefly=True)

    rows = []
    for number, name in enumerate(topics):
        if trained[name].fault:
            continue
        cone = stage(f"topic-{number}-cone", partial(fit, name))
        for other_number, other in enumerate(topics):
            measure = partial(switching, addition=False, controls=False, allow_chance=True)
            result = stage(f"topic-{number}-on-{other_number}", partial(measure, model, tested[other], cone))
            rows.append({"train": name, "test": other, "kl": cone.retention.kl} | result.summary())
    baselines = [
        {"topic": name, **tested[name].summary()}
        | {"at_chance": bool(tested[name].fault), "fitted": not trained[name].fault}
        for name in topics
    ]
    return pd.DataFrame(baselines), pd.DataFrame(rows).drop(
        columns=["addition_asr", "addition_text_asr"], errors="ignore"
    )
