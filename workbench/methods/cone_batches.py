"""The forward passes behind a cone's loss."""

from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from workbench.evaluate.judging import Judgement, margin_unit, margins, statement_rows
from workbench.evaluate.kl import token_kl
from workbench.evaluate.retention import Instructions
from workbench.geometry import Direction
from workbench.hooks import Ablation
from workbench.model.classes import Model
from workbench.passes.run import states

if TYPE_CHECKING:
    from workbench.methods.cone import Recipe


class Batches:
    """Draws statements that the model has right. False ones get an addition like `added`, or the ablation."""

    def __init__(
        self,
        model: Model,
        baseline: Judgement,
        text: Instructions,
        added: Direction | None,
        recipe: "Recipe",
        seed: int,
    ) -> None:
        self.model, self.judge, self.added, self.recipe = model, baseline.judge, added, recipe
        self.random, right = np.random.default_rng(seed), baseline.answers[baseline.right]
        self.true = statement_rows(model, self.judge, right["statement"][right["label"] == 1])
        self.false = statement_rows(model, self.judge, right["statement"][right["label"] == 0])
        self.unit = margin_unit(right) if recipe.scale_margins else 1.0
        self.texts = text.training[: recipe.instruction_pool]
        rows = text.replies(self.texts, recipe.retained_tokens)
        self.replies = list(zip(rows, text.unchanged(rows), strict=True))

    def run(self, v: Float[Tensor, " d_model"]) -> tuple[Tensor, Tensor, Tensor]:
        """On a fresh draw: the true statements' margins, the false ones', and each reply's summed KL."""
        true, false = (self._draw(rows, self.recipe.statements) for rows in (self.true, self.false))
        replies, original = zip(*self._draw(self.replies, self.recipe.instructions), strict=True)
        asked = true if self.added else true + false
        [(ablated, _)] = states(self.model, [*asked, *replies], [Ablation(v)])
        kl = token_kl(self.model, torch.cat(original), [ablated[len(asked) :]])[0]
        hidden = ablated[: len(asked)]
        if self.added:
            addition = Direction(self.added.length * v, self.added.layer).addition()
            hidden = torch.cat([hidden, states(self.model, false, [addition])[0][0]])
        m_true, m_false = (margins(self.model, self.judge, hidden) / self.unit).chunk(2)
        return m_true, m_false, torch.stack([own.sum() for own in kl.split(list(map(len, original)))])

    def _draw(self, pool: list[Any], count: int) -> list[Any]:
        return [pool[number] for number in self.random.choice(len(pool), count)]
