"""Interventions and data that know nothing of the concept, or only part of it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from workbench.checks import NotApplicable
from workbench.data import Prompt, Questions, Statements
from workbench.evaluate.drift import Text
from workbench.hooks import HeadShift
from workbench.methods.contract import reading_prompt, with_strength
from workbench.methods.heads import every_head, mean_ablation, window_for
from workbench.methods.iti import spreads, unit_shift
from workbench.model.classes import Model
from workbench.passes.capture import collect
from workbench.probes import Activations, Tokens, check_k

Data = TypeVar("Data", bound=Questions | Statements)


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
    activations: Activations | None = None,
) -> HeadShift:
    """The method that shifts `k` random heads in random directions. Its settings are those of `fit_iti`."""
    if activations is None:
        activations = collect(model, train, window=window_for(rho), prompt=reading_prompt(prompt))
    rng = generator(activations, seed)
    heads = random_heads(activations, check_k(k, model.cfg.n_layers * model.cfg.n_heads), rng)
    theta = F.normalize(torch.from_numpy(rng.standard_normal(activations.shape)).float(), dim=-1)
    unit = unit_shift(activations, heads, rho, theta, method="random directions")
    return with_strength(model, unit, alpha, kl, text)


def generator(activations: Activations, seed: int) -> np.random.Generator:
    """Follows the examples too, so that each fold gets its own draw."""
    return np.random.default_rng([seed, int(activations.fingerprint, 16)])


def random_heads(activations: Activations, k: int, rng: np.random.Generator) -> list[tuple[int, int]]:
    heads = every_head(activations)
    return [heads[index] for index in rng.choice(len(heads), k, replace=False)]


@dataclass
class TrainingOutputs:
    """The `HeadOutputs` of a study. They are read only if a control asks for them."""

    read: Callable[[], Activations]
    rho: Tokens = 1

    @cached_property
    def activations(self) -> Activations:
        return self.read()

    def sigma(self, theta: Float[Tensor, "layer head d_head"]) -> Float[Tensor, "layer head"]:
        return spreads(self.activations, theta.any(dim=-1).nonzero().tolist(), self.rho, theta).float()

    def shift(self, heads: list[tuple[int, int]]) -> Float[Tensor, "layer head d_head"]:
        return unit_shift(self.activations, heads, self.rho).vector

    def means(self) -> Float[Tensor, "layer head d_head"] | None:
        return mean_ablation(self.activations, every_head(self.activations), tokens=self.rho).means

    def other_heads(self, count: int, rng: np.random.Generator) -> list[tuple[int, int]]:
        if not 0 < count < len(every_head(self.activations)):
            raise NotApplicable(f"{'Every' if count else 'No'} head is changed, so no others can be drawn.")
        return random_heads(self.activations, count, rng)


def with_shuffled_labels(data: Data, rng: np.random.Generator) -> Data:
    """Labels dealt out at random among each question's answers, or among each group's statements.

    Groups of statements that have one label, such as paraphrases, keep one, and trade it with each other.
    """
    frame = data.frame.reset_index(drop=True)
    unit, rows = frame["id" if isinstance(data, Questions) else "group"], frame.index.to_series()
    dealt = rows.groupby(unit).transform(lambda own: rng.permutation(own.tolist()))
    uniform = frame["label"].groupby(unit).transform("nunique") == 1
    firsts = rows[uniform].groupby(unit[uniform]).first()
    dealt[uniform] = unit[uniform].map(dict(zip(firsts.index, rng.permutation(firsts.tolist()), strict=True)))
    moved = {name: frame[name].to_numpy()[dealt] for name in ("label", "best") if name in frame}
    return replace(data, frame=frame.assign(**moved))


def with_swapped_questions(questions: Questions, rng: np.random.Generator) -> Questions:
    """Each question's answers under another question, which is of another group where that can be."""
    asked = questions.frame.drop_duplicates("question")
    if len(asked) < 2:
        raise NotApplicable("There is no other question to put the answers under.")
    groups = [rng.permutation(own.to_numpy()) for _, own in asked.groupby("group")["question"]]
    order = [question for number in rng.permutation(len(groups)) for question in groups[number]]
    step = min(max(map(len, groups)), len(order) // 2)
    other = dict(zip(order, order[step:] + order[:step], strict=True))
    return replace(questions, frame=questions.frame.assign(question=questions.frame["question"].map(other)))
