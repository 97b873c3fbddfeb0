"""ITI from labelled examples to a shift, in one call. Its equations are in iti.py."""

import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from workbench import probes
from workbench.checks import check_count, check_seed
from workbench.data import Prompt, Questions, Statements
from workbench.evaluate.drift import Text
from workbench.hooks import HeadShift
from workbench.methods.causal import causal_map
from workbench.methods.contract import Once, check_strength, reading_prompt
from workbench.methods.heads import Heads, Ranking, checked_head_settings, every_head, window_for
from workbench.methods.iti import directions, iti
from workbench.model.classes import Model, check_model
from workbench.model.examples import lower, own_tokens
from workbench.passes.capture import Values, capture, collect
from workbench.probes import Activations, CausalMap, Tokens

TRAINING_SHARE = 0.8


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
    recipe: str = "converged",
    seed: int = 0,
    activations: Activations | None = None,
    once: Once = operator.call,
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
        recipe: how MLP probes are trained: until they have "converged", or as in the "paper".
        seed: sets the validation split and the MLP probes' training.
        activations: the heads' outputs on `train`, if they have been read already.
        once: calls each costly step. A study gives its own, so that its cells share their head maps.
    """
    check_model(model)
    checked_head_settings(model, {"probe": probe, "tau": tau, "rho": rho, "k": k, "heads": heads})
    check_strength(alpha, kl)
    check_seed(seed)
    if activations is None:
        window = window_for(tau, rho)
        activations = collect(model, train, window=window, prompt=reading_prompt(prompt, primed))
    sigma = None
    if sigma_on_follow_up:
        check_count("rho", rho)
        activations.check_tokens(rho)
        sigma = once(follow_up_sigma, model, activations, train, activations.window)[int(rho) - 1]

    ranking: Ranking
    if heads is not None:
        ranking = heads
    elif probe == "causal":
        ranking = once(validated_effects, model, activations, train, rho, start, Prompt.of(prompt), seed)
    else:
        ranking = once(probes.probe, activations, probe, tau=tau, hidden=hidden, recipe=recipe, seed=seed)
    strength: dict[str, Any] = {"alpha": alpha, "kl": kl, "text": text}
    return iti(model, activations, ranking, k=k, rho=rho, start=start, sigma_from=sigma, **strength)


def validated_effects(
    model: Model, activations: Activations, train: Any, rho: Any, start: str, prompt: Prompt, seed: int
) -> CausalMap:
    """The causal map, with directions from most of `train` and margins on the rest."""
    fitting, validation = train.split(TRAINING_SHARE, seed)
    return causal_map(model, activations.select(fitting.ids), validation, rho=rho, start=start, prompt=prompt)


def follow_up_sigma(
    model: Model, activations: Activations, train: Questions | Statements, window: int
) -> Float[Tensor, "rho layer head"]:
    """Sigma for each rho up to `window`, on a further question after each answer."""
    rhos = range(1, window + 1)
    theta = torch.stack([directions(activations, every_head(activations), rho) for rho in rhos])

    def along_theta(z: Values) -> Tensor:
        pooled = torch.stack([z[-rho:].double().mean(dim=0) for rho in rhos])
        return (pooled * theta).sum(dim=-1)

    _, rows = lower(model, train, Prompt.of(activations.prompt), follow_up=True)
    rows = [replace(row, read=own_tokens(row).read[-window:]) for row in rows]
    along = capture(model, rows, "heads", range(model.cfg.n_layers), along_theta)
    return torch.stack(along).std(dim=0, correction=0)
