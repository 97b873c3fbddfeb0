"""Studies of the heads themselves: how large a probe should be, and whether decodable heads matter."""

import pandas as pd

from workbench.methods.controls import generator, random_heads
from workbench.methods.iti import unit_shift
from workbench.papers import rows as methods
from workbench.papers.rows import NL_ITI, effect_map, head_map
from workbench.studies.fitting import Source
from workbench.studies.folds import Folds

PROBE_SIZES = {"Logistic": (), "MLP 16": (16,), "MLP 64": (64,), "MLP 16-16": (16, 16), "MLP 32-32": (32, 32)}
CHECKED_HEADS = 3  # from the top of the causal map, and as many at random


def probe_accuracies(folds: Folds) -> pd.DataFrame:
    """For each fold and size of probe, at NL-ITI's tau: the accuracy of the best, the top K and all heads."""
    rows = []
    for fold, (development, _) in enumerate(folds.pairs, start=1):
        for name, hidden in PROBE_SIZES.items():
            found = head_map(folds.study, Source(development), "NL-ITI", hidden)
            ranked = found.to_frame()["accuracy"]
            best, top_k = ranked.max(), ranked[: len(found.top())].mean()
            rows.append({"fold": fold, "probe": name, "best": best, "top_k": top_k, "mean": ranked.mean()})
    return pd.DataFrame(rows)


def probe_sizes(folds: Folds) -> pd.DataFrame:
    return probe_accuracies(folds).drop(columns="fold").groupby("probe", sort=False, as_index=False).mean()


def causal_tables(folds: Folds) -> dict[str, pd.DataFrame]:
    """The first fold's causal map beside its probe map, and its estimates beside real single-head shifts."""
    study, source, rho = folds.study, Source(folds.pairs[0][0]), NL_ITI["rho"]
    effects, accuracies = effect_map(study, source, rho), head_map(study, source, "NL-ITI")
    both = accuracies.to_frame().merge(effects.to_frame()).sort_values(["layer", "head"], ignore_index=True)

    train, validation = source.parts(study)
    activations = methods.activations(study, source).select(train.ids)
    count = min(CHECKED_HEADS, study.head_count)
    drawn = random_heads(activations, count, generator(activations, study.seed))
    heads = list(dict.fromkeys([*effects.top(count), *drawn]))
    shifts = [unit_shift(activations, [head], rho).starting(study.start or "last") for head in heads]
    base, *shifted = study.measure(validation, [None, *shifts], study.prompt)
    check = pd.DataFrame(heads, columns=["layer", "head"]).assign(
        estimated=[effects.effect[head].item() for head in heads],
        measured=[own["margin"].mean() - base["margin"].mean() for own in shifted],
    )
    return {"causal": both[["layer", "head", "accuracy", "effect"]], "causal_check": check}
