"""Concept cones for truth (Yu et al., arXiv:2505.21800), trained so that every direction inside one works.

The authors published no code. docs/cones.md says which choices are ours.
"""

from dataclasses import asdict, dataclass, replace

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from workbench.checks import check_between, check_count, check_seed, check_size, checked_layer
from workbench.data import Statements
from workbench.data.judge import Judge
from workbench.data.splits import digest
from workbench.evaluate.drift import Text
from workbench.evaluate.judging import Judgement, baseline_of, margins, statement_rows
from workbench.evaluate.kl import token_kl
from workbench.evaluate.retention import Continuations, split_instructions, text_name
from workbench.geometry import Cone, Direction, check_cone_size, cone_samples, orthonormal
from workbench.hooks import Ablation, Addition
from workbench.model.classes import Model, check_model, frozen
from workbench.model.identity import provenance
from workbench.model.rows import Row
from workbench.passes.run import check_finite, check_variants, states
from workbench.progress import Stage

OBJECTIVES = ("switch", "invert")
WEIGHTS = {"ablate": 1.0, "add": 0.2, "retain": 1.0}
INVERTING_STEPS = 3  # times the recipe's, since no bias can help there
BETAS = (0.9, 0.98)
LARGEST_GRADIENT = 10.0
NARROW = 768  # an Adam step's length grows with the square root of the width


@dataclass(frozen=True)
class Recipe:
    """The sizes of a fit. The defaults take minutes on a CPU."""

    steps: int = 20
    """Of the optimiser."""
    samples: int = 1
    """Cone samples in each step, beside the basis."""
    statements: int = 2
    """Statements of a class, for each direction in each step."""
    instructions: int = 1
    """Instructions whose replies must not change, for each direction in each step."""
    retained_tokens: int = 8
    """The length of those replies."""
    statement_pool: int = 128
    """The most statements that are drawn from."""
    instruction_pool: int = 64
    """The most instructions that are drawn from."""
    learning_rate: float = 0.01
    """Adam's, at the first step. It is raised for a narrow model, where it would hardly turn a vector."""
    scale_margins: bool = True
    """Measure margins in quarters of the gap between the classes, which in a small model is under a logit."""

    def __post_init__(self) -> None:
        check_between("learning_rate", self.learning_rate, 1e-12, 1e3)
        for name in asdict(self).keys() - {"learning_rate", "scale_margins"}:
            check_count(name, getattr(self, name))


PAPER = Recipe(74, 8, 16, 16, 30, statement_pool=2368, instruction_pool=1184, scale_margins=False)


def fit_cone(
    model: Model,
    train: Statements | Judgement,
    direction: Direction,
    size: int | None = None,
    *,
    objective: str = "switch",
    init: str | Cone | None = None,
    judge: Judge | None = None,
    calibrate: bool = False,
    text: Text | Continuations = "instructions",
    steps: int | None = None,
    recipe: Recipe | None = None,
    seed: int = 0,
) -> Cone:
    """Train an orthonormal basis of `size` vectors: by default 3, or 1 to invert.

    Args:
        model: a TransformerLens model, whose weights stay as they are.
        train: statements, or `wb.judge`'s result on them, which brings its own judge.
        direction: gives the layer and length of the addition, and the judge, which `calibrate` refits.
        size: the number of basis vectors.
        objective: "switch" turns true statements to No by ablation and false ones to Yes by addition.
            "invert" has one ablation do both, which no answer bias can.
        init: "random", "dim" (the first vector starts at `direction`), or a smaller cone to grow.
            The default is "random", or to invert, "dim" if the direction passed its filters.
        judge: the Yes/No prompt and threshold, in place of the direction's.
        calibrate: fit the judge's threshold on `train` first.
        text: a name, a path or a list of instructions, whose replies the ablation should leave alone.
        steps: the number of optimiser steps, in place of the recipe's.
        recipe: the sizes of the fit.
        seed: fixes the first basis, the samples and the examples drawn.
    """
    check_model(model)
    check_seed(seed)
    if objective not in OBJECTIVES:
        raise ValueError(f"objective={objective!r} is unknown; use one of {list(OBJECTIVES)}.")
    if not isinstance(direction, Direction):
        raise ValueError(f"Got a {type(direction).__name__} as the direction; give the result of wb.dim.")
    if direction.layer is not None:
        direction = replace(direction, layer=checked_layer(direction.layer, model.cfg.n_layers))
    check_variants(model, [direction.addition()])
    size = (1 if objective == "invert" else 3) if size is None else size
    check_cone_size(size, model.cfg.d_model)
    recipe = recipe or Recipe()
    if steps is not None or objective == "invert":
        recipe = replace(recipe, steps=INVERTING_STEPS * recipe.steps if steps is None else steps)
    if init is None:  # from a random start, inverting can stall once it has erased the margin
        init = "dim" if objective == "invert" and not direction.failed else "random"
    generator = torch.Generator().manual_seed(int(seed))
    basis = _first_basis(init, direction, size, generator)

    baseline = baseline_of(model, train, judge or direction.judge, recipe.statement_pool, seed)
    baseline = baseline.calibrated() if calibrate else baseline
    baseline.refuse_chance()
    replies = (
        text if isinstance(text, Continuations) else training_replies(model, text, baseline.judge, recipe)
    )
    loss = Loss(model, baseline, replies, direction, objective, recipe, seed)
    with frozen(model):
        basis, losses = _train(basis, loss, recipe, generator)

    start = init if isinstance(init, str) else f"a cone of size {init.size}"
    settings = {
        "method": "cone",
        "objective": objective,
        "init": start,
        "text": text_name(text),
        "seed": seed,
    }
    earlier = [
        each.provenance.get("instructions_seen", [])
        for each in (direction, init)
        if not isinstance(each, str)
    ]
    record = provenance(model, **settings, **asdict(recipe), **baseline.judge.format.record()) | {
        "data": baseline.provenance["data"],
        "data_fingerprint": baseline.provenance["data_fingerprint"],
        "instructions_seen": sorted(set(map(digest, replies.instructions)).union(*earlier)),
    }
    return Cone(basis, direction.layer, loss.alpha, losses, judge=baseline.judge, provenance=record)


def training_replies(model: Model, text: Text, judge: Judge, recipe: Recipe) -> Continuations:
    """The replies that training must leave alone, computed once for any number of fits.

    Args:
        model: a TransformerLens model.
        text: a name, a path or a list of instructions.
        judge: says whether to use the chat format.
        recipe: gives the number of instructions and the length of a reply.
    """
    instructions = split_instructions(text)[0][: recipe.instruction_pool]
    return Continuations.of(model, instructions, judge.chat, recipe.retained_tokens, text_name(text))


class Loss:
    """The terms of the loss of one unit vector v, on examples drawn afresh in each call.

    Args:
        model: a TransformerLens model.
        baseline: the unchanged model's verdicts. Only statements that it gets right are drawn.
        replies: those that the ablation should leave alone.
        direction: gives the layer and the length of the addition.
        objective: "switch" or "invert".
        recipe: says how many examples to draw.
        seed: fixes the draws.
    """

    def __init__(
        self,
        model: Model,
        baseline: Judgement,
        replies: Continuations,
        direction: Direction,
        objective: str,
        recipe: Recipe,
        seed: int,
    ) -> None:
        self.model, self.judge, self.replies, self.recipe = model, baseline.judge, replies, recipe
        self.invert, self.random = objective == "invert", np.random.default_rng(seed)
        self.layer, self.alpha = direction.addition().layer, direction.length
        right = baseline.answers[baseline.right]
        true, false = right[right["label"] == 1], right[right["label"] == 0]
        self.true, self.false = (
            statement_rows(model, self.judge, each["statement"]) for each in (true, false)
        )
        self.scale = (true["margin"].mean() - false["margin"].mean()) / 4 if recipe.scale_margins else 1.0

    def __call__(self, v: Float[Tensor, " d_model"]) -> dict[str, Tensor]:
        true, false = self._draw(self.true), self._draw(self.false)
        replies = self.replies.select(
            self.random.choice(len(self.replies), self.recipe.instructions).tolist()
        )
        asked = true + false if self.invert else true

        [(ablated, _)] = states(self.model, asked + replies.rows, [Ablation(v)])
        margin = self._margins(ablated[: len(asked)])
        kl = token_kl(self.model, torch.cat(replies.original), [ablated[len(asked) :]])
        terms = {"ablate": -F.logsigmoid(-margin[: len(true)]).mean(), "retain": kl.sum() / len(replies)}
        if self.invert:
            return terms | {"ablate": terms["ablate"] - F.logsigmoid(margin[len(true) :]).mean()}
        [(added, _)] = states(self.model, false, [Addition(self.alpha * v, self.layer)])
        return terms | {"add": -F.logsigmoid(self._margins(added)).mean()}

    def _margins(self, hidden: Tensor) -> Tensor:
        return margins(self.model, self.judge, hidden) / self.scale

    def _draw(self, rows: list[Row]) -> list[Row]:
        return [rows[number] for number in self.random.choice(len(rows), self.recipe.statements)]


def _train(
    start: Float[Tensor, "size d_model"], loss: Loss, recipe: Recipe, generator: torch.Generator
) -> tuple[Float[Tensor, "size d_model"], pd.DataFrame]:
    """Minimise the mean loss of the basis vectors plus the mean loss of fresh samples."""
    basis = start.clone().requires_grad_()
    rate = recipe.learning_rate * max(1.0, NARROW / basis.shape[1]) ** 0.5
    optimiser = torch.optim.Adam([basis], rate, BETAS, amsgrad=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1.0, 0.0, recipe.steps)
    history = []
    for step in Stage(f"Training a cone of size {len(basis)}", range(recipe.steps), recipe.steps):
        optimiser.zero_grad()
        groups = [basis, cone_samples(basis, recipe.samples, generator)] if len(basis) > 1 else [basis]
        for group in groups:
            # One backward pass for each direction, so that memory does not grow with the cone.
            units = group.detach().requires_grad_()
            for number in range(len(units)):
                terms = loss(units[number])
                total = torch.stack([WEIGHTS[name] * term for name, term in terms.items()]).sum()
                check_finite(total / len(units)).backward()
                history.append({"step": step + 1} | {name: term.item() for name, term in terms.items()})
            group.backward(units.grad)
        with torch.no_grad():
            gradient = basis.grad if basis.grad is not None else torch.zeros_like(basis)
            gradient -= (gradient * basis).sum(dim=-1, keepdim=True) * basis  # stay on the sphere
            torch.nn.utils.clip_grad_norm_(basis, LARGEST_GRADIENT)
            optimiser.step()
            schedule.step()
            basis.copy_(orthonormal(basis))
    return basis.detach(), pd.DataFrame(history).groupby("step", as_index=False).mean()


def _first_basis(
    init: str | Cone, direction: Direction, size: int, generator: torch.Generator
) -> Float[Tensor, "size d_model"]:
    basis = torch.randn(size, len(direction.vector), generator=generator)
    if isinstance(init, Cone):
        check_size(init.basis[0], basis.shape[1:])
        basis[: init.size] = init.basis[:size]
    elif init == "dim":
        basis[0] = direction.unit.detach().cpu()
    elif init != "random":
        raise ValueError(f"init={init!r} is unknown; use 'random', 'dim' or a Cone.")
    return orthonormal(basis)
