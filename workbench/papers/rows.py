"""The methods that the papers' tables have a row for, and the maps behind them."""

from collections.abc import Sequence

from workbench.methods.contract import reading_prompt
from workbench.methods.fit_iti import validated_effects
from workbench.probes import Activations, CausalMap, HeadMap, probe
from workbench.studies.fitting import Source
from workbench.studies.named import ITI, NAMED
from workbench.studies.study import Study

METHODS = {
    "ITI": ITI.but(probe="logistic", tau=1, rho=1),
    "NL-ITI": ITI.but(probe="mlp", tau=4, rho=6),
    "Logistic, multi-token": ITI.but(tau=5, rho=5),
    "MLP, one token": ITI.but(probe="mlp"),
    "Truth Forest": NAMED["truth_forest"],
    "Truth Forest, mean difference": NAMED["truth_forest_mean"],
    "CAA": NAMED["caa"],
    "Causal heads": ITI.but(probe="causal", rho=6),
    "Learned shift": NAMED["learned"],
    "Random": NAMED["random"],
}
NL_ITI = METHODS["NL-ITI"].values


def activations(study: Study, source: Source) -> Activations:
    return study.readings.collect(source.train(study), reading_prompt(study.prompt))


def head_map(
    study: Study, source: Source, name: str, hidden: Sequence[int] = (16,), seed: int = 0
) -> HeadMap:
    """The map by which the method `name` ranks heads; with no `hidden` layer, by logistic probes.

    `seed` is added to the study's.
    """
    values, recipe = METHODS[name].values, study.conventions.get("recipe", "converged")
    settings = {"tau": values["tau"], "hidden": hidden or (16,), "recipe": recipe, "seed": study.seed + seed}
    return study.memo.once(
        probe, activations(study, source), values["probe"] if hidden else "logistic", **settings
    )


def effect_map(study: Study, source: Source, rho: int) -> CausalMap:
    settings = rho, study.start or "last", study.prompt, study.seed
    return study.memo.once(
        validated_effects, study.model, activations(study, source), source.train(study), *settings
    )
