"""The sizes of a cone study, and what all its stages share."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from workbench.checks import check_count
from workbench.data.judge import Judge
from workbench.evaluate.drift import Text
from workbench.evaluate.retention import (
    CONTINUATION_TOKENS,
    HELD_OUT,
    Continuations,
    Filtered,
    kl_filter,
    split_instructions,
    text_name,
)
from workbench.methods.cone import PAPER, Recipe, training_replies
from workbench.model.classes import Model

Stage = Callable[[str, Callable[[], Any]], Any]
"""Given a name and the work, returns its result. The command's stages are saved, and restored on a rerun."""


@dataclass(frozen=True)
class Effort:
    """How much is computed. The defaults suit a CPU."""

    recipe: Recipe = field(default_factory=Recipe)
    dim_statements: int = 256
    shortlist: int = 8
    test_statements: int = 100
    samples: int = 8
    screened: int = 32
    """Instructions for each sample, control and topic."""
    instructions: int = HELD_OUT
    """Instructions for each cone's worst sample."""
    randoms: int = 3
    topic_statements: int = 40
    """Statements of each topic to fit on, and as many to test on."""

    def __post_init__(self) -> None:
        for name, count in vars(self).items():
            if name != "recipe":
                check_count(name.replace("_", " "), count)


PAPER_EFFORT = Effort(PAPER, 2368, 128, 300, 64, HELD_OUT, HELD_OUT, 8, 200)


@dataclass
class Bench:
    """The model and its replies to instructions, which are generated only if some stage needs them."""

    model: Model
    judge: Judge
    text: Text
    effort: Effort
    stage: Stage
    seed: int

    @cached_property
    def training(self) -> Continuations:
        return training_replies(self.model, self.text, self.judge, self.effort.recipe)

    @cached_property
    def held_out(self) -> Continuations:
        texts = split_instructions(self.text)[1][: self.effort.instructions]
        return Continuations.of(self.model, texts, self.judge.chat, CONTINUATION_TOKENS, text_name(self.text))

    def filtered(self, cone: Filtered, *, briefly: bool = False) -> Filtered:
        effort = self.effort
        return kl_filter(
            self.model,
            cone,
            text=self.held_out,
            samples=effort.samples,
            screened=effort.screened,
            instructions=effort.screened if briefly else effort.instructions,
            seed=self.seed,
        )
