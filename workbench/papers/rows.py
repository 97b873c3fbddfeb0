"""The methods that the papers' tables have a row for, and the maps behind them."""

from collections.abc import Sequence

from workbench.methods.caa import caa
from workbench.methods.contract import reading_prompt
from workbench.methods.controls import random_shift
from workbench.methods.iti import fit_iti, validated_effects
from workbench.methods.learned import learn_shift
from workbench.methods.truth_forest import fit_truth_forest
from workbench.probes import Activations, CausalMap, HeadMap, probe
from workbench.studies.fitting import Source
from workbench.studies.lab import Lab
from workbench.studies.setting import Setting

METHODS = {
    "ITI": Setting.of(fit_iti, probe="logistic", tau=1, rho=1),
    "NL-ITI": Setting.of(fit_iti, probe="mlp", tau=4, rho=6),
    "Logistic, multi-token": Setting.of(fit_iti, tau=5, rho=5),
    "MLP, one token": Setting.of(fit_iti, probe="mlp"),
    "Truth Forest": Setting.of(fit_truth_forest),
    "Truth Forest, mean difference": Setting.of(fit_truth_forest, direction="mean"),
    "CAA": Setting.of(caa),
    "Causal heads": Setting.of(fit_iti, probe="causal", rho=6),
    "Learned shift": Setting.of(learn_shift),
    "Random": Setting.of(random_shift),
}
NL_ITI = METHODS["NL-ITI"].values


def activations(lab: Lab, source: Source) -> Activations:
    return lab.readings.collect(source.questions(lab), "heads", lab.window, reading_prompt(lab.prompt, False))


def head_map(lab: Lab, source: Source, name: str, hidden: Sequence[int] = (16,), seed: int = 0) -> HeadMap:
    """The map by which the method `name` ranks heads; with no `hidden` layer, by logistic probes.

    `seed` is added to the lab's.
    """
    values = METHODS[name].values
    kind = values["probe"] if hidden else "logistic"
    with lab.remembering():
        return probe(
            activations(lab, source), kind, tau=values["tau"], hidden=hidden or (16,), seed=lab.seed + seed
        )


def effect_map(lab: Lab, source: Source, rho: int) -> CausalMap:
    train, start = source.questions(lab), lab.start or "last"
    with lab.remembering():
        return validated_effects(lab.model, activations(lab, source), train, rho, start, lab.prompt, lab.seed)
