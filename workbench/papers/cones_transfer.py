"""Does a direction that was trained on one topic switch the answers on another?"""

from collections.abc import Callable, Iterator

import pandas as pd

from workbench.data import Statements
from workbench.data.judge import Judge
from workbench.evaluate.judging import Judgement, judge
from workbench.evaluate.switching import switching
from workbench.geometry import Cone
from workbench.model.classes import Model

Topics = dict[str, tuple[Statements, Statements]]

MOST_TOPICS = 16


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


def transfer(
    model: Model,
    topics: Topics,
    asking: Judge,
    calibrate: bool,
    fit: Callable[[Judgement], Cone],
    done: pd.DataFrame,
) -> Iterator[tuple[pd.DataFrame, pd.DataFrame]]:
    """After each topic, all the baselines and the table so far: `done`, and that topic's cone on every topic.

    Each topic has a threshold of its own. One on which the model is at chance is tested but not fitted on.
    """
    trained = {name: judge(model, train, asking, calibrate=calibrate) for name, (train, _) in topics.items()}
    tested = {name: judge(model, test, trained[name].judge) for name, (_, test) in topics.items()}
    baselines = pd.DataFrame(
        {"topic": name, **own.summary(), "at_chance": bool(own.fault), "fitted": not trained[name].fault}
        for name, own in tested.items()
    )
    rows = done.to_dict("records")
    for name in topics:
        if not trained[name].fault and all(row["train"] != name for row in rows):
            kl = (cone := fit(trained[name])).retention.kl  # type: ignore[union-attr]
            for other, baseline in tested.items():
                result = switching(model, baseline, cone, addition=False, controls=False, allow_chance=True)
                rows.append({"train": name, "test": other, "kl": kl} | result.summary())
        yield (
            baselines,
            pd.DataFrame(rows).drop(columns=["addition_asr", "addition_text_asr"], errors="ignore"),
        )
