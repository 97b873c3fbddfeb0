"""From a setting and a development fold to an intervention. No test question reaches this file."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass

from workbench.data import Questions
from workbench.evaluate.strength import many_at_kl, scaled
from workbench.hooks import Addition, HeadShift
from workbench.locate.causal import causal_map
from workbench.methods import controls
from workbench.methods.caa import caa
from workbench.methods.iti import iti
from workbench.methods.learned import learn_shift
from workbench.methods.truth_forest import truth_forest
from workbench.probes import Activations, CausalMap, HeadMap, check_k, orthogonal_probes, probe
from workbench.storage.cache import Entry
from workbench.studies.lab import Lab
from workbench.studies.setting import Setting

TRAINING_SHARE = 0.8


@dataclass(frozen=True)
class Source:
    """What a cell is fitted on: a development fold, or while tuning only the training part of it."""

    development: Questions
    tuning: bool = False

    def parts(self, lab: Lab) -> tuple[Questions, Questions]:
        """The training and the validation questions."""
        return self.development.split(TRAINING_SHARE, lab.seed)

    def questions(self, lab: Lab) -> Questions:
        return self.parts(lab)[0] if self.tuning else self.development

    def activations(self, lab: Lab, follow_up: bool = False) -> Activations:
        whole = lab.activations(self.development, follow_up)
        return whole.select(self.questions(lab).ids) if self.tuning else whole

    def key(self, lab: Lab) -> list[object]:
        return [self.development.fingerprint, self.tuning, lab.seed]


def head_map(
    lab: Lab, source: Source, kind: str, tau: int, hidden: Sequence[int] = (16,), seed: int = 0
) -> HeadMap:
    """The probes' accuracies, without their weights. `seed` is added to the lab's."""

    def compute(_: object) -> list[Entry]:
        found = probe(source.activations(lab), kind, tau=tau, hidden=hidden, seed=lab.seed + seed)
        return [(found.provenance, {"accuracy": found.accuracy, "loss": found.loss})]

    key = lab.key("heads", source.key(lab), kind, tau, hidden, seed)
    [(record, tensors)] = lab.remember([key], str, compute, shared=False)
    return HeadMap(tensors["accuracy"], tensors["loss"], kind, tau, {}, record)


def effect_map(lab: Lab, source: Source, rho: int) -> CausalMap:
    """The causal map: directions from the source's training part, margins on its validation part."""

    def compute(_: object) -> list[Entry]:
        train, validation = source.questions(lab).split(TRAINING_SHARE, lab.seed)
        activations = source.activations(lab).select(train.ids)
        found = causal_map(lab.model, activations, validation, rho=rho, start=lab.start, **lab.prompting)
        return [(found.provenance, {"effect": found.effect})]

    key = lab.key("heads", source.key(lab), "causal", rho, lab.start, lab.primer)
    [(record, tensors)] = lab.remember([key], str, compute, shared=False)
    return CausalMap(tensors["effect"], record)


def fit(lab: Lab, cells: Sequence[tuple[Source, Setting]]) -> list[HeadShift | Addition]:
    """Each cell's intervention, at its alpha or its KL."""

    def compute(batch: list[tuple[Source, Setting]]) -> list[Entry]:
        shifts = [_unit(lab, source, setting) for source, setting in batch]
        targets = {
            number: cell.kl for number, (_, cell) in enumerate(batch) if cell.kl and cell.method != "learned"
        }
        units = [shifts[number] for number in targets]
        solved = many_at_kl(lab.model, units, list(targets.values()), text=lab.fitting_text, or_closest=True)
        for number, shift in zip(targets, solved, strict=True):
            shifts[number] = shift
        for number, (_, cell) in enumerate(batch):
            if cell.alpha is not None:
                shifts[number] = scaled(shifts[number], cell.alpha)
        return [
            ({"layer": getattr(each, "layer", None), "record": each.provenance}, {"vector": each.vector})
            for each in shifts
        ]

    def key(cell: tuple[Source, Setting]) -> str:
        conventions = [lab.start, lab.sigma_on_follow_up, lab.primer, lab.fitting_text]
        return lab.key("shift", cell[0].key(lab), asdict(cell[1]), conventions)

    checked = [(source, setting.checked(lab.head_count)) for source, setting in cells]
    return [
        HeadShift(tensors["vector"], start=lab.start, provenance=values["record"])
        if values["layer"] is None
        else Addition(tensors["vector"], values["layer"], start=lab.start, provenance=values["record"])
        for values, tensors in lab.remember(checked, key, compute, together=lambda cell: cell[0])
    ]


def _unit(lab: Lab, source: Source, setting: Setting) -> HeadShift | Addition:
    """The setting's intervention at alpha = 1."""
    model, k, rho = lab.model, check_k(setting.k, lab.head_count), setting.rho
    if setting.method == "caa":
        return caa(model, source.questions(lab), alpha=1.0, chat=lab.chat, system=lab.system)
    if setting.method == "learned" and setting.kl:
        questions = source.questions(lab)
        return learn_shift(
            model, questions, kl=setting.kl, text=lab.fitting_text, seed=lab.seed, **lab.prompting
        )
    activations = source.activations(lab)
    if setting.method == "random":
        rng = controls.generator(activations, lab.seed)
        return controls.random_directions(activations, controls.random_heads(activations, k, rng), rho, rng)
    if setting.method in ("truth_forest", "truth_forest_mean"):
        direction = "probes" if setting.method == "truth_forest" else "mean"
        probes = lab.once(
            lab.key("forest", source.key(lab)), lambda: orthogonal_probes(activations, seed=lab.seed)
        )
        return truth_forest(model, activations, probes, direction=direction, k=k, alpha=1.0)
    causal = setting.probe == "causal"
    ranking = effect_map(lab, source, rho) if causal else head_map(lab, source, setting.probe, setting.tau)
    sigma_from = source.activations(lab, follow_up=True) if lab.sigma_on_follow_up else None
    return iti(model, activations, ranking, k=k, rho=rho, alpha=1.0, sigma_from=sigma_from)
