"""Inference-time intervention: ITI (Li et al., arXiv:2306.03341) and NL-ITI (arXiv:2403.18680).

ITI is `probe(acts, "logistic")` with rho = 1. NL-ITI is `probe(acts, "mlp", tau=4)` with rho = 6. The probe
only ranks the heads: in both, the shift is a constant vector.
"""

from collections.abc import Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from workbench import probes
from workbench.checks import check_count, check_seed, checked_heads
from workbench.data import Prompt, Questions, Statements
from workbench.evaluate.drift import Text
from workbench.hooks import HeadShift
from workbench.locate.causal import causal_map
from workbench.methods.contract import DEFAULT_KL, check_strength, reading_prompt, scales_last, with_strength
from workbench.model.classes import Model, check_model
from workbench.model.examples import lower, own_tokens
from workbench.origin import same_model
from workbench.passes.capture import WINDOW, Values, check_activations, collect, stream
from workbench.probes import Activations, CausalMap, HeadMap, Tokens, check_k
from workbench.probes.directions import Heads, every_head, mean_difference, unit_shift
from workbench.storage.memory import remembered

__all__ = ["DEFAULT_KL", "Heads", "fit_iti", "iti", "mean_difference", "unit_shift", "with_strength"]

RANKINGS = ("logistic", "mlp", "causal")
TRAINING_SHARE = 0.8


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
    sigma_from: Activations | Float[Tensor, "layer head"] | None = None,
) -> HeadShift:
    """Shift the top `k` heads by alpha * sigma * theta. It warns if no head of the map is above luck.

    Args:
        model: a TransformerLens model.
        activations: the heads' outputs on labelled examples, from `collect`.
        heads: a map that ranks the heads, or a list of (layer, head) pairs.
        k: how many heads to shift. By default 4.5% of them.
        rho: the directions are means over this many last tokens of each answer.
        alpha: the strength, in standard deviations of each head along its direction.
        kl: the strength instead as its cost on `text`, in nats per token. With neither, it is 0.4.
        text: ordinary text for the KL: a name, a path or a list of passages.
        start: the first steered position: "last", "c-2", "c+2" or "all".
        sigma_from: other activations on which to measure sigma, or sigma itself.
    """
    check_activations(model, activations)
    chosen = choose_heads(activations, heads, k)
    if isinstance(heads, HeadMap):
        heads.warn_if_luck()
    theta = mean_difference(activations, chosen, rho)
    if isinstance(sigma_from, Activations):
        check_activations(model, sigma_from)
    settings = _ranking(heads) | {"sigma_on_follow_up": sigma_from is not None}
    shift = unit_shift(activations, chosen, theta, rho, sigma_from=sigma_from, method="iti", **settings)
    return with_strength(model, shift.starting(start), alpha, kl, text)


def check_head_settings(model: Model, settings: dict[str, Any]) -> dict[str, Any]:
    """The `Check` of the methods that shift K heads."""
    if settings.get("probe", RANKINGS[0]) not in RANKINGS:
        raise ValueError(f"probe={settings['probe']!r} is unknown; use one of {list(RANKINGS)}.")
    for name in ("tau", "rho"):
        if settings.get(name, "peek") != "peek":
            check_count(name, settings[name])
    if settings.get("heads") is not None:
        return {}
    return {"k": check_k(settings.get("k"), model.cfg.n_layers * model.cfg.n_heads)}


def window_for(*poolings: Any) -> int:
    """How many last tokens must be kept for these values of tau and rho."""
    return max((int(tokens) for tokens in poolings if isinstance(tokens, Integral)), default=1)


@scales_last(check_head_settings)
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
    primed: bool = False,
    heads: Heads | None = None,
    hidden: Sequence[int] = (16,),
    sigma_on_follow_up: bool = False,
    seed: int = 0,
) -> HeadShift:
    """ITI as one method: `collect`, `probe` and `iti`. NL-ITI is `probe="mlp", tau=4, rho=6`.

    Args:
        model: a TransformerLens model.
        train: labelled questions or statements.
        probe: what ranks the heads: "logistic" or "mlp" probes, or the "causal" map.
        tau: the probes read the mean of this many last tokens of each answer.
        rho: the directions are means over this many last tokens of each answer.
        k: how many heads to shift. By default 4.5% of them.
        alpha: the strength, in standard deviations of each head along its direction.
        kl: the strength instead as its cost on `text`, in nats per token. With neither, it is 0.4.
        text: ordinary text for the KL: a name, a path or a list of passages.
        start: the first steered position: "last", "c-2", "c+2" or "all".
        prompt: the format of the questions.
        primed: read the examples after the prompt's primer. As in the papers, it is left out by default.
        heads: (layer, head) pairs to shift, in place of a ranking.
        hidden: the widths of the MLP probes' hidden layers.
        sigma_on_follow_up: measure sigma on a further question after each answer, as the papers' code does.
        seed: sets the validation split and the MLP probes' training.
    """
    check_model(model)
    check_head_settings(model, {"probe": probe, "tau": tau, "rho": rho, "k": k, "heads": heads})
    check_strength(alpha, kl)
    check_seed(seed)
    reading, sigma = reading_prompt(prompt, primed), None
    window = window_for(tau, rho, WINDOW if sigma_on_follow_up else 1)
    activations = collect(model, train, window=window, prompt=reading)
    if sigma_on_follow_up:
        check_count("rho", rho)
        sigma = follow_up_sigma(model, activations, train, window)[int(rho) - 1]

    ranking: HeadMap | CausalMap | Heads
    if heads is not None:
        ranking = heads
    elif probe == "causal":
        ranking = validated_effects(model, activations, train, rho, start, Prompt.of(prompt), seed)
    else:
        ranking = probes.probe(activations, probe, tau=tau, hidden=hidden, seed=seed)
    return iti(
        model,
        activations,
        ranking,
        k=k,
        rho=rho,
        alpha=alpha,
        kl=kl,
        text=text,
        start=start,
        sigma_from=sigma,
    )


def validated_effects(
    model: Model, activations: Activations, train: Any, rho: Any, start: str, prompt: Prompt, seed: int
) -> CausalMap:
    """The causal map, with directions from most of `train` and margins on the rest."""
    fitting, validation = train.split(TRAINING_SHARE, seed)
    return causal_map(model, activations.select(fitting.ids), validation, rho=rho, start=start, prompt=prompt)


@remembered
def follow_up_sigma(
    model: Model, activations: Activations, train: Questions | Statements, window: int
) -> Float[Tensor, "rho layer head"]:
    """Sigma for each rho up to `window`, on a further question after each answer. Only two sums are kept."""
    heads = every_head(activations)
    theta = torch.stack([mean_difference(activations, heads, rho) for rho in range(1, window + 1)]).double()
    rows = [own_tokens(row) for row in lower(model, train, Prompt.of(activations.prompt), follow_up=True)[1]]
    sums, counted = torch.zeros(2, *theta.shape[:-1], dtype=torch.float64), set()

    def add(numbers: list[int], found: list[Values]) -> None:
        for number, z in zip(numbers, found, strict=True):
            if number not in counted:
                counted.add(number)
                pooled = torch.stack([z[-rho:].double().mean(dim=0) for rho in range(1, window + 1)])
                along = (pooled * theta).sum(dim=-1)
                sums.add_(torch.stack([along, along**2]))

    stream(model, [replace(row, read=row.read[-window:]) for row in rows], "heads", range(len(theta[0])), add)
    mean, mean_square = sums / len(rows)
    return (mean_square - mean**2).clamp(min=0).sqrt()


def _ranking(heads: HeadMap | CausalMap | Heads) -> dict[str, Any]:
    """How the heads were chosen, as `fit_iti`'s settings. Listed heads have no probe."""
    if isinstance(heads, HeadMap):
        made = heads.provenance.get("settings", {})
        return {"probe": heads.kind, "tau": heads.tau} | {
            key: made[key] for key in ("hidden", "seed") if key in made
        }
    return {"probe": "causal" if isinstance(heads, CausalMap) else None, "tau": None}


def choose_heads(activations: Activations, heads: HeadMap | CausalMap | Heads, k: int | None) -> Heads:
    if not isinstance(heads, HeadMap | CausalMap):
        if k is not None:
            raise ValueError("k picks heads from a map; with a list of heads, leave it out.")
        return checked_heads(heads, *activations.shape[:2])
    ranked = heads.accuracy if isinstance(heads, HeadMap) else heads.effect
    if ranked.shape != activations.shape[:2]:
        raise ValueError(
            "The map is of another site or model than these activations; probe these activations."
        )
    made_from = heads.provenance.get("examples", activations.fingerprint)
    if made_from != activations.fingerprint or not same_model(heads.provenance, activations.provenance):
        raise ValueError(
            "The head map was made from other data or another model than these activations; "
            "probe these activations, or pass heads.top(k) to reuse the heads on purpose."
        )
    return checked_heads(heads.top(k), *activations.shape[:2])
