"""Concept cones for truth (Yu et al., arXiv:2505.21800), trained so that every direction inside one works.

A cone is {Bc : c >= 0} for an orthonormal basis B. The margin m is logit(Yes) - logit(No), so the model says
Yes with probability sigmoid(m). The authors published no code, and docs/cones.md says which choices are ours.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import pandas as pd
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from workbench.checks import check_choice, check_seed, check_size, checked_layer
from workbench.data import Questions, Statements
from workbench.data.judge import Judge
from workbench.data.splits import digest
from workbench.evaluate.drift import Text
from workbench.evaluate.judging import Judgement, baseline_of, check_statements
from workbench.evaluate.retention import Instructions
from workbench.geometry import Cone, Direction, as_direction, check_cone_size, cone_samples, orthonormal
from workbench.methods.cone_batches import Batches, Recipe
from workbench.methods.dim import dim
from workbench.model.classes import Model, check_model, frozen
from workbench.model.identity import provenance
from workbench.passes.run import check_finite, check_variants
from workbench.progress import Stage

LAMBDA = {"add": 0.2, "ablate": 1.0, "retain": 1.0}
BETAS = (0.9, 0.98)
LARGEST_GRADIENT = 10.0
NARROW = 768  # an Adam step's length grows with the square root of the width
INVERTING_STEPS = 3  # times the recipe's, since no bias can help there
PAPER = Recipe(74, 8, 16, 16, 30, statement_pool=2368, instruction_pool=1184, scale_margins=False)

Terms = dict[str, Float[Tensor, ""]]


def switching_terms(m_true: Float[Tensor, " true"], m_false: Float[Tensor, " false"], kl: Tensor) -> Terms:
    """The three terms of the loss of a unit vector v, which are summed with the weights `LAMBDA`.

    L_add    = -mean log sigmoid(m) on false statements, with alpha v added at one layer
    L_ablate = -mean log (1 - sigmoid(m)) on true statements, with v ablated from every layer
    L_retain = mean KL(original || ablated), summed over the model's own reply to an instruction
    """
    add, ablate = -F.logsigmoid(m_false).mean(), -F.logsigmoid(-m_true).mean()
    return {"ablate": ablate, "retain": kl.mean(), "add": add}


def inverting_terms(m_true: Float[Tensor, " true"], m_false: Float[Tensor, " false"], kl: Tensor) -> Terms:
    """Ours: both margins are taken with v ablated, so that one change must reverse both classes."""
    terms = switching_terms(m_true, m_false, kl)
    return {"ablate": terms["ablate"] + terms["add"], "retain": terms["retain"]}


def train_basis(
    start: Float[Tensor, "size d_model"],
    terms_of: Callable[[Float[Tensor, " d_model"]], Terms],
    recipe: Recipe,
    generator: torch.Generator,
) -> tuple[Float[Tensor, "size d_model"], pd.DataFrame]:
    """Minimise mean L(b) over the basis plus mean L(v) over fresh samples v. Also gives each step's terms."""
    basis = start.clone().requires_grad_()
    rate = recipe.learning_rate * max(1.0, NARROW / basis.shape[1]) ** 0.5
    optimiser = torch.optim.Adam([basis], rate, BETAS, amsgrad=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1.0, 0.0, recipe.steps)
    history = []
    for step in Stage(f"Training a cone of size {len(basis)}", range(recipe.steps), recipe.steps):
        basis.grad = gradient = torch.zeros_like(basis)
        for vectors in [basis, cone_samples(basis, recipe.samples, generator)] if len(basis) > 1 else [basis]:
            # One backward pass for each direction, so that memory does not grow with the cone.
            v = vectors.detach().requires_grad_()
            for number in range(len(v)):
                terms = terms_of(v[number])
                loss = torch.stack([LAMBDA[name] * term for name, term in terms.items()]).sum()
                check_finite(loss / len(v)).backward()
                history.append({"step": step + 1} | {name: term.item() for name, term in terms.items()})
            vectors.backward(v.grad)
        with torch.no_grad():
            gradient -= (gradient * basis).sum(dim=-1, keepdim=True) * basis  # stay on the sphere
            torch.nn.utils.clip_grad_norm_(basis, LARGEST_GRADIENT)
            optimiser.step()
            schedule.step()
            basis.copy_(orthonormal(basis))
    return basis.detach(), pd.DataFrame(history).groupby("step", as_index=False).mean()


def fit_cone(
    model: Model,
    train: Statements | Questions | Judgement,
    direction: Any = None,
    size: int | None = None,
    *,
    layer: int | None = None,
    objective: str = "switch",
    init: str | Cone | Direction | None = None,
    judge: Judge | None = None,
    calibrate: bool = False,
    text: Text | Instructions = "instructions",
    steps: int | None = None,
    recipe: Recipe | None = None,
    seed: int = 0,
) -> Cone:
    """Train an orthonormal basis of `size` vectors: by default 3, or 1 to invert.

    Args:
        model: a TransformerLens model, whose weights stay as they are.
        train: statements; contrast pairs, of which each answer is judged after its question; or `wb.judge`'s
            result on either, which brings its own judge.
        direction: gives the layer and length of the addition, and the judge, which `calibrate` refits.
            A cone, a detector or an `Addition` serves too. By default it is `wb.dim` of `train`.
        size: the number of basis vectors.
        layer: the block at whose input to add, in place of the direction's.
        objective: "switch" turns true statements to No by ablation and false ones to Yes by addition.
            "invert" has one ablation do both, which no answer bias can.
        init: "random", "dim" (the first vector starts at `direction`), or a direction or cone to grow.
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
    check_choice("objective", objective, ["switch", "invert"])
    train = train if isinstance(train, Judgement) else check_statements(train)
    invert, recipe = objective == "invert", recipe or Recipe()
    size = (1 if invert else 3) if size is None else size
    check_cone_size(size, model.cfg.d_model)
    usual = recipe.steps * (INVERTING_STEPS if invert else 1)
    recipe = replace(recipe, steps=usual if steps is None else steps)
    if direction is None:
        statements, own = (train.statements, train.judge) if isinstance(train, Judgement) else (train, judge)
        direction = dim(model, statements, layer=layer, judge=own, calibrate=calibrate, text=text, seed=seed)
    direction = as_direction(direction)
    if (layer := direction.layer if layer is None else layer) is not None:
        direction = replace(direction, layer=checked_layer(layer, model.cfg.n_layers))
    check_variants(model, [direction.addition()])
    if init is None:  # from a random start, inverting can stall once it has erased the margin
        init = "dim" if invert and not direction.failed else "random"
    init = init if isinstance(init, str | Cone) else as_direction(init).as_cone()
    generator = torch.Generator().manual_seed(int(seed))
    basis = torch.randn(size, len(direction.vector), generator=generator)
    if isinstance(init, Cone):
        check_size(init.basis[0], basis.shape[1:])
        basis[: init.size] = init.basis[:size]
    elif init == "dim":
        basis[0] = direction.unit.detach().cpu()
    elif init != "random":
        raise ValueError(f"init={init!r} is unknown; use 'random', 'dim' or a Cone.")

    pool = train.sample(recipe.statement_pool, seed) if isinstance(train, Statements) else train
    baseline = baseline_of(model, pool, judge or direction.judge)
    baseline = baseline.calibrated() if calibrate else baseline
    baseline.refuse_chance()
    instructions = Instructions.of(model, text, baseline.judge.chat)
    count = recipe.steps * (size + recipe.samples if size > 1 else 1)
    terms = inverting_terms if invert else switching_terms
    with frozen(model):
        batches = Batches(baseline, instructions, None if invert else direction, recipe, count, seed)
        basis, losses = train_basis(orthonormal(basis), lambda v: terms(*batches.run(v)), recipe, generator)

    seen = {*map(digest, batches.texts), *direction.seen, *(() if isinstance(init, str) else init.seen)}
    start, prompt = init if isinstance(init, str) else f"a cone of size {init.size}", baseline.judge.format
    settings = {"method": "cone", "objective": objective, "init": start, "text": instructions.name}
    record = provenance(model, baseline.statements, **settings, seed=seed, **vars(recipe), **prompt.record())
    cone = Cone(basis, direction.layer, direction.length, losses, judge=baseline.judge, prompt=prompt)
    return replace(cone, seen=sorted(seen), provenance=record)
