"""Inference-time intervention: ITI (Li et al., arXiv:2306.03341) and NL-ITI (arXiv:2403.18680).

ITI is `probe(acts, "logistic")` with rho = 1. NL-ITI is `probe(acts, "mlp", tau=4)` with rho = 6. The probe
only ranks the heads: in both, the shift is a constant vector.
"""

import math
from numbers import Real

from workbench import probes
from workbench.checks import checked_heads
from workbench.data import Prompt, Questions, Statements
from workbench.evaluate.drift import Text
from workbench.evaluate.strength import Scalable, at_kl, scaled
from workbench.hooks import HeadShift
from workbench.model.classes import Model
from workbench.passes.capture import check_activations, collect
from workbench.probes import Activations, CausalMap, HeadMap, Tokens
from workbench.probes.directions import Heads, mean_difference, unit_shift

DEFAULT_KL = 0.4


def iti(
    model: Model,
    activations: Activations,
    heads: HeadMap | CausalMap | Heads,
    *,
    k: int | None = None,
    rho: Tokens = 1,
    alpha: float | None = None,
    kl: float | None = None,
    text: Text = "prose",
    start: str = "last",
    sigma_from: Activations | None = None,
) -> HeadShift:
    """Shift the top `k` heads by alpha * sigma * theta.

    Give the strength as `alpha`, or as the `kl` that it should cost on `text` (the default is kl=0.4).
    `heads` is a map that ranks them, or a list of (layer, head) pairs.
    """
    check_activations(model, activations)
    chosen = choose_heads(activations, heads, k)
    theta = mean_difference(activations, chosen, rho)
    settings = {"method": "iti", "probe": getattr(heads, "kind", None), "tau": getattr(heads, "tau", None)}
    shift = unit_shift(activations, chosen, theta, rho, sigma_from=sigma_from, **settings)
    return with_strength(model, shift.starting(start), alpha, kl, text)


def fit_iti(
    model: Model,
    train: Questions | Statements,
    *,
    probe: str = "logistic",
    tau: Tokens = 1,
    rho: Tokens = 1,
    k: int | None = None,
    alpha: float | None = None,
    kl: float | None = None,
    text: Text = "prose",
    start: str = "last",
    prompt: Prompt | None = None,
    seed: int = 0,
) -> HeadShift:
    activations = collect(model, train, prompt=prompt)
    heads = probes.probe(activations, probe, tau=tau, seed=seed)
    return iti(model, activations, heads, k=k, rho=rho, alpha=alpha, kl=kl, text=text, start=start)


def with_strength(
    model: Model, unit: Scalable, alpha: float | None, kl: float | None, text: Text
) -> Scalable:
    if alpha is None:
        return at_kl(model, unit, DEFAULT_KL if kl is None else kl, text=text)
    if kl is not None:
        raise ValueError("Both alpha and kl were given; the one sets the other, so give only one.")
    if not isinstance(alpha, Real) or not math.isfinite(alpha):
        raise ValueError(f"alpha={alpha!r} is not allowed; give a finite number.")
    return scaled(unit, alpha)


def choose_heads(activations: Activations, heads: HeadMap | CausalMap | Heads, k: int | None) -> Heads:
    if not isinstance(heads, HeadMap | CausalMap):
        if k is not None:
            raise ValueError("k picks heads from a map; with a list of heads, leave it out.")
        return checked_heads(heads, *activations.shape[:2])
    made_from = heads.provenance.get("examples", activations.fingerprint)
    sketches = [each.provenance.get("model_sketch") for each in (heads, activations)]
    if made_from != activations.fingerprint or (all(sketches) and sketches[0] != sketches[1]):
        raise ValueError(
            "The head map was made from other data or another model than these activations; "
            "probe these activations, or pass heads.top(k) to reuse the heads on purpose."
        )
    return checked_heads(heads.top(k), *activations.shape[:2])
