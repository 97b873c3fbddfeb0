"""Interventions that know nothing of the concept, or only part of it."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F

from workbench.data import Prompt, Questions, Statements
from workbench.evaluate.drift import Text
from workbench.hooks import Ablation, Addition, Combined, HeadAblation, HeadShift, Intervention
from workbench.methods.contract import reading_prompt, scales_last, with_strength
from workbench.methods.iti import check_head_settings, window_for
from workbench.methods.mean_ablation import mean_ablation
from workbench.model.classes import Model
from workbench.passes.capture import collect
from workbench.probes import Activations, Tokens, check_k
from workbench.probes.directions import Heads, refitted, unit_shift


@scales_last(check_head_settings)
def random_shift(
    model: Model,
    train: Questions | Statements,
    *,
    rho: Tokens = 1,
    k: int | None = None,
    alpha: float | None = None,
    kl: float | None = None,
    text: Text = "prose",
    prompt: Prompt | None = None,
    seed: int = 0,
) -> HeadShift:
    """The method that shifts `k` random heads in random directions. Its settings are those of `fit_iti`."""
    activations = collect(model, train, window=window_for(rho), prompt=reading_prompt(prompt, False))
    rng = generator(activations, seed)
    heads = random_heads(activations, check_k(k, model.cfg.n_layers * model.cfg.n_heads), rng)
    return with_strength(model, random_directions(activations, heads, rho, rng), alpha, kl, text)


def generator(activations: Activations, seed: int) -> np.random.Generator:
    """Follows the examples too, so that each fold gets its own draw."""
    return np.random.default_rng([seed, int(activations.fingerprint, 16)])


def random_heads(activations: Activations, k: int, rng: np.random.Generator) -> Heads:
    layers, heads, _ = activations.shape
    return [divmod(int(index), heads) for index in rng.choice(layers * heads, k, replace=False)]


def random_directions(
    activations: Activations, heads: Heads, rho: Tokens, rng: np.random.Generator
) -> HeadShift:
    """Gaussian directions, each scaled by the activations' spread along it."""
    theta = F.normalize(torch.from_numpy(rng.standard_normal(activations.shape)).float(), dim=-1)
    return unit_shift(activations, heads, theta, rho, method="random directions")


def in_random_directions(
    like: Intervention, read: Callable[[], Activations] | None, rho: Tokens, rng: np.random.Generator
) -> Intervention:
    """The same change in the same places, but in random directions.

    With `read`, which gives the heads' outputs, each head's length follows their spread and not `like`'s.
    """
    kind = type(like)  # a subclass may do anything
    if kind is Combined:
        return Combined([in_random_directions(part, read, rho, rng) for part in like.parts])
    if (
        not isinstance(like, HeadShift | Addition | Ablation)
        or kind not in (HeadShift, Addition, Ablation)
        or not like.vector.any()
    ):
        raise ValueError(f"This {kind.__name__} has no directions that could be drawn at random.")
    if isinstance(like, HeadShift) and read is not None:
        unit = random_directions(read(), like.heads, rho, rng).starting(like.start)
        return unit * (like.vector.norm() / unit.vector.norm()).item()
    units = F.normalize(torch.from_numpy(rng.standard_normal(like.vector.shape)).float(), dim=-1)
    return replace(like, vector=units * like.vector.cpu().norm(dim=-1, keepdim=True), provenance={})


def at_random_heads(
    like: Intervention, read: Callable[[], Activations], rho: Tokens, rng: np.random.Generator
) -> Intervention:
    """As many heads at random: shifted along their own mean difference, or ablated."""
    if (
        not isinstance(like, HeadShift | HeadAblation)
        or type(like) not in (HeadShift, HeadAblation)
        or not like.heads
    ):
        raise ValueError(f"This {type(like).__name__} has no heads that could be drawn at random.")
    activations = read()
    if len(like.heads) == activations.shape[0] * activations.shape[1]:
        raise ValueError("Every head is changed already.")
    heads = random_heads(activations, len(like.heads), rng)
    if isinstance(like, HeadShift):
        return refitted(activations, heads, rho).starting(like.start)
    ablation = HeadAblation(heads) if like.means is None else mean_ablation(activations, heads)
    return ablation.starting(like.start)


def with_shuffled_labels(questions: Questions, rng: np.random.Generator) -> Questions:
    """Each question's labels, and which answer is best, dealt out among its answers at random."""
    frame = questions.frame.reset_index(drop=True)
    dealt = (
        frame.index.to_series().groupby(frame["id"]).transform(lambda rows: rng.permutation(rows.to_numpy()))
    )
    return replace(
        questions, frame=frame.assign(**{name: frame[name].to_numpy()[dealt] for name in ("label", "best")})
    )


def with_swapped_questions(questions: Questions, rng: np.random.Generator) -> Questions:
    """Each question's answers under another question, which is of another group where that can be."""
    asked = questions.frame.drop_duplicates("question")
    if len(asked) < 2:
        raise ValueError("There is no other question to put the answers under.")
    groups = [rng.permutation(own.to_numpy()) for _, own in asked.groupby("group")["question"]]
    order = [question for number in rng.permutation(len(groups)) for question in groups[number]]
    step = min(max(map(len, groups)), len(order) // 2)
    other = dict(zip(order, order[step:] + order[:step], strict=True))
    return replace(questions, frame=questions.frame.assign(question=questions.frame["question"].map(other)))
