"""The sizes of a cone's fit, and the forward passes behind its loss."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from workbench.checks import check_between, check_count
from workbench.evaluate.drift import token_costs
from workbench.evaluate.judging import Judgement, margin_unit, margins, statement_rows
from workbench.evaluate.retention import Instructions
from workbench.geometry import Direction
from workbench.hooks import Ablation
from workbench.passes.replay import Resume
from workbench.passes.run import states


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
        for name in vars(self).keys() - {"learning_rate", "scale_margins"}:
            check_count(name, getattr(self, name))


class Batches:
    """Draws `count` batches of statements that the model has right, and of instructions.

    False statements get an addition like `added`, or without one the ablation.
    """

    def __init__(
        self,
        baseline: Judgement,
        text: Instructions,
        added: Direction | None,
        recipe: Recipe,
        count: int,
        seed: int,
    ) -> None:
        self.model, self.judge, self.added = text.model, baseline.judge, added
        random, right = np.random.default_rng(seed), baseline.answers[baseline.right]
        true = statement_rows(self.model, self.judge, right["statement"][right["label"] == 1])
        false = statement_rows(self.model, self.judge, right["statement"][right["label"] == 0])
        self.unit = margin_unit(right) if recipe.scale_margins else 1.0
        self.texts = text.training[: recipe.instruction_pool]

        def draw(pool: list[Any], size: int) -> list[Any]:
            return [pool[number] for number in random.choice(len(pool), size)]

        # All are drawn first, so that the model replies only to the instructions that are used.
        each, replied = recipe.statements, recipe.instructions
        draws = [(draw(true, each), draw(false, each), draw(self.texts, replied)) for _ in range(count)]
        used = sorted({own for *_, texts in draws for own in texts})
        rows = text.replies(used, recipe.retained_tokens)
        self.replies = dict(zip(used, zip(rows, text.unchanged(rows), strict=True), strict=True))
        self.draws = iter(draws)
        if added:
            self.resume = Resume(
                self.model, [row for _, own, _ in draws for row in own], added.addition().layer
            )

    def run(self, v: Float[Tensor, " d_model"]) -> tuple[Tensor, Tensor, Tensor]:
        """On the next batch: the true statements' margins, the false ones', and each reply's summed KL."""
        true, false, texts = next(self.draws)
        replies, original = zip(*(self.replies[each] for each in texts), strict=True)
        asked = true if self.added else true + false
        [(ablated, _)] = states(self.model, [*asked, *replies], [Ablation(v)])
        kl = token_costs(self.model, [torch.cat(original), ablated[len(asked) :]])[0, 1]
        hidden = ablated[: len(asked)]
        if self.added:
            addition = Direction(self.added.length * v, self.added.layer).addition()
            hidden = torch.cat([hidden, self.resume.run(false, addition)])
        m_true, m_false = (margins(self.model, self.judge, hidden) / self.unit).chunk(2)
        return m_true, m_false, torch.stack([own.sum() for own in kl.split(list(map(len, original)))])
