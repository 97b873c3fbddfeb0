"""Truth Forest (Chen et al., arXiv:2312.17484), reimplemented from its description: it has no public code.

Each answer is read at one random token (Random Peek). Each head gets several logistic probes w_j, trained
together on

    sum_j BCE_j  +  lambda * sum_{i<j} |<w_i, w_j>|  +  mu * sum_j ||w_j||^2.

Their weighted sum takes the place of ITI's theta, and the rest is ITI.
"""

import operator
from numbers import Integral

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import normalize, softplus

from workbench.checks import check_choice, check_type
from workbench.data import Prompt, Questions, Statements
from workbench.evaluate.drift import Text
from workbench.hooks import HeadShift
from workbench.methods.contract import Once, reading_prompt, with_strength
from workbench.methods.heads import choose_heads
from workbench.methods.iti import unit_shift
from workbench.model.classes import Model
from workbench.passes.capture import check_activations, collect
from workbench.probes import Activations, OrthogonalProbes, logistic
from workbench.probes.fitting import Fitted, Part, map_heads
from workbench.probes.lbfgs import minimise
from workbench.probes.logistic import Features

ORTHOGONALITY = 0.05  # lambda
WEIGHT_PENALTY = 1e-4  # mu
ITERATIONS = 20

Probes = Float[Tensor, "head probe feature"]
"""Each probe's weights, and last its intercept."""


def cross_entropy(
    probes: Probes, features: Features, labels: Float[Tensor, " example"]
) -> tuple[Float[Tensor, "head probe"], Probes]:
    """Each BCE_j, a mean over the examples, and its gradient."""
    towards_wrong = 1 - 2 * labels
    odds_of_wrong = (probes.float() @ features.mT).mul_(towards_wrong)
    loss = softplus(odds_of_wrong).sum(-1, dtype=torch.float64)
    gradient = odds_of_wrong.sigmoid_().mul_(towards_wrong) @ features
    return loss / len(labels), gradient.double() / len(labels)


def forest_loss(
    probes: Probes, features: Features, labels: Float[Tensor, " example"]
) -> tuple[Float[Tensor, " head"], Probes]:
    """The objective above, and its gradient."""
    losses, gradient = cross_entropy(probes, features, labels)
    w = probes[..., :-1]
    overlaps = (w @ w.mT).triu(1)
    penalty = ORTHOGONALITY * overlaps.abs().sum((1, 2)) + WEIGHT_PENALTY * w.square().sum((1, 2))
    gradient[..., :-1] += ORTHOGONALITY * (overlaps + overlaps.mT).sign() @ w + 2 * WEIGHT_PENALTY * w
    return losses.sum(1) + penalty, gradient


def forest_axis(probes: Probes) -> Float[Tensor, "head d_head"]:
    """theta: the unit vector along sum_j exp(-j) w_j / ||w_j||, with the probes in order of their loss."""
    weights = torch.exp(-torch.arange(probes.shape[1], dtype=probes.dtype))
    return normalize(weights @ normalize(probes[..., :-1], dim=-1), dim=-1)


def fit_orthogonal(features: Features, labels: Float[Tensor, " example"], count: int, seed: int) -> Probes:
    """Each head's weights and intercepts, lowest training loss first."""
    heads, _, size = features.shape
    generator = torch.Generator().manual_seed(int(seed))
    # The probes start apart, at the scale of torch.nn.Linear's weights; all heads start alike.
    start = (2 * torch.rand(count, size, generator=generator, dtype=torch.float64) - 1) / (size - 1) ** 0.5

    def objective(flat: Tensor) -> tuple[Tensor, Tensor]:
        loss, gradient = forest_loss(flat.view(heads, count, size), features, labels)
        return loss, gradient.flatten(1)

    flat, _ = minimise(objective, start.flatten().repeat(heads, 1), iterations=ITERATIONS, tolerance=1e-8)
    probes = flat.view(heads, count, size)
    losses, _ = cross_entropy(probes, features, labels)
    return probes.take_along_dim(losses.argsort(stable=True)[..., None], dim=1)


def orthogonal_probes(activations: Activations, *, count: int = 3, seed: int = 0) -> OrthogonalProbes:
    """Fit `count` probes per head, on the training and validation groups that `probe` uses for this seed.

    Args:
        activations: labelled activations, from `collect`.
        count: how many probes each head gets.
        seed: sets the split and the probes' starting weights.
    """
    check_type("activations", activations, Activations, "give the result of wb.collect(model, data)")
    d_head = activations.shape[2]
    if not isinstance(count, Integral) or not 1 <= count <= d_head:
        raise ValueError(f"count is {count}, and a head has {d_head} dimensions; give from 1 to {d_head}.")

    def fit(train: Part, held_out: Part) -> Fitted:
        features, mean = logistic.with_intercept(train.z.transpose(0, 1))
        probes = fit_orthogonal(features, train.labels, count, seed)
        w = normalize(probes[..., :-1], dim=-1)
        geometry = {"axis": forest_axis(probes).float(), "cosines": (w @ w.mT).float()}
        return Fitted(logistic.uncentred(probes[:, 0], mean).as_network(), others=geometry)

    settings = {"kind": "orthogonal", "count": int(count)}
    head_map, geometry = map_heads(activations, fit, settings, "peek", seed)
    return OrthogonalProbes(head_map, geometry["axis"], geometry["cosines"], head_map.provenance)


def truth_forest(
    model: Model,
    activations: Activations,
    probes: OrthogonalProbes | None = None,
    *,
    direction: str = "probes",
    k: int | None = None,
    alpha: float | None = None,
    kl: float | None = None,
    text: Text = "prose",
    start: str = "last",
) -> HeadShift:
    """Shift the top `k` heads along the axis of their orthogonal probes.

    Args:
        model: a TransformerLens model.
        activations: the heads' outputs on labelled examples, from `collect`.
        probes: from `workbench.probes.orthogonal_probes`. By default they are fitted here.
        direction: "probes" for the probes' axis, or "mean" for ITI's mean difference.
        k: how many heads to shift. By default 4.5% of them.
        alpha: the strength, in standard deviations of each head along its direction.
        kl: the strength instead as its cost on `text`, in nats per token. With neither, it is 0.4.
        text: ordinary text for the KL: a name, a path or a list of passages.
        start: the first steered position: "last", "c-2", "c+2" or "all".
    """
    check_activations(model, activations)
    check_choice("direction", direction, ["probes", "mean"])
    probes = orthogonal_probes(activations) if probes is None else probes
    heads = choose_heads(activations, probes.head_map, k)
    probes.head_map.warn_if_luck()
    theta = probes.axis if direction == "probes" else None
    shift = unit_shift(activations, heads, "peek", theta, method="truth_forest", direction=direction)
    return with_strength(model, shift.starting(start), alpha, kl, text)


def fit_truth_forest(
    model: Model,
    train: Questions | Statements,
    *,
    direction: str = "probes",
    k: int | None = None,
    alpha: float | None = None,
    kl: float | None = None,
    text: Text = "prose",
    start: str = "last",
    prompt: Prompt | None = None,
    primed: bool = False,
    seed: int = 0,
    activations: Activations | None = None,
    once: Once = operator.call,
) -> HeadShift:
    """Truth Forest as one method: `collect`, orthogonal probes and `truth_forest`.

    Args:
        model: a TransformerLens model.
        train: labelled questions or statements.
        direction: "probes" for the probes' axis, or "mean" for ITI's mean difference.
        k: how many heads to shift. By default 4.5% of them.
        alpha: the strength, in standard deviations of each head along its direction.
        kl: the strength instead as its cost on `text`, in nats per token. With neither, it is 0.4.
        text: ordinary text for the KL: a name, a path or a list of passages.
        start: the first steered position: "last", "c-2", "c+2" or "all".
        prompt: the format of the questions.
        primed: read the examples after the prompt's primer. As in the papers, it is left out by default.
        seed: sets the validation split and the probes' random starts.
        activations: the heads' outputs on `train`, if they have been read already.
        once: calls each costly step. A study gives its own, so that its cells share their probes.
    """
    if activations is None:
        activations = collect(model, train, window=1, prompt=reading_prompt(prompt, primed))
    probes = once(orthogonal_probes, activations, seed=seed)
    return truth_forest(
        model, activations, probes, direction=direction, k=k, alpha=alpha, kl=kl, text=text, start=start
    )
