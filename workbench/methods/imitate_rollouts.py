"""What the model writes while `imitate` trains it: rollouts for the loss, and replies that validate it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from numpy.typing import NDArray
from torch import Tensor

from workbench.data import Prompt
from workbench.data.replies import conversations
from workbench.evaluate.replies import fluent
from workbench.evaluate.retention import split_instructions
from workbench.evaluate.style import StyleTokens, nearest_own
from workbench.hooks import Hooks, Intervention, Mask, add, residual_site
from workbench.methods.elicit import stop_for
from workbench.model.chat import user_text
from workbench.model.classes import Model, logits
from workbench.model.rows import Row
from workbench.model.tokens import encode, end_tokens, prompt_rows
from workbench.passes.generation import generate_many, with_replies
from workbench.passes.run import states

VALIDATION_PROMPTS, VALIDATION_TOKENS = 24, 32
ROLLOUTS, ROLLOUT_TOKENS = 16, 22
OWN_WORDS = 0.97  # examples are refused if this share of their tokens is the model's own first choice


@dataclass
class Additions(Intervention):
    """The vectors in training. Unlike an `Addition`, they may be zero."""

    layers: Sequence[int]
    vectors: Float[Tensor, "layer d_model"]
    pointwise = True

    def hooks(self, mask: Mask = None) -> Hooks:
        pairs = zip(self.layers, self.vectors, strict=True)
        return [(residual_site(layer), partial(add, vector=vector, mask=mask)) for layer, vector in pairs]

    def _scaled(self, factor: float) -> Self:
        return replace(self, vectors=self.vectors * factor)

    def without_lowest(self, count: int) -> Self:
        return replace(self, layers=self.layers[count:], vectors=self.vectors[count:])


class Rollouts:
    """Validates on the `held` examples' prompts and built-in ones, and samples on other built-in ones."""

    def __init__(
        self,
        model: Model,
        examples: pd.DataFrame,
        held: NDArray[np.int64],
        training: list[Row],
        prompt: Prompt,
    ) -> None:
        self.model, self.prompt, known = model, prompt, set(examples["prompt"])
        built_in = [each for each in split_instructions("instructions")[0] if each not in known]
        own = conversations(examples.iloc[held]) if prompt.chat else examples["prompt"].iloc[held]
        asked = list({repr(each): each for each in [*own, *built_in]}.values())[:VALIDATION_PROMPTS]
        self.asked, self.unused = (
            list(map(user_text, asked)),
            [each for each in built_in if each not in asked],
        )
        self.write = partial(
            generate_many,
            model,
            asked,
            prompt=prompt,
            stop=stop_for(prompt),
            max_new_tokens=VALIDATION_TOKENS,
        )
        [base] = self.write([None])
        self.style = StyleTokens([reply_ids(row)[:-1] for row in training], self._ids(base))
        self.topics = [f"{asked} {asked} {reply}" for asked, reply in zip(self.asked, base, strict=True)]

    @torch.no_grad()
    def sample(self, additions: Additions) -> list[tuple[Row, bool, Float[Tensor, "token d_model"]]]:
        """Replies to new prompts: each one's row, whether it ended, and the unchanged model's residuals."""
        asked, self.unused = self.unused[:ROLLOUTS], self.unused[ROLLOUTS:]
        if not asked:
            return []
        rows = prompt_rows(self.model, asked, self.prompt, room=ROLLOUT_TOKENS)
        rows, ends = with_replies(self.model, rows, ROLLOUT_TOKENS, additions), end_tokens(self.model)
        pairs = zip(rows, _residuals(self.model, rows), strict=True)
        return [(row, row.ids[-1] in ends, hidden) for row, hidden in pairs]

    def choose(self, checkpoints: Mapping[int, Additions], strengths: Sequence[float]) -> tuple[int, float]:
        """The step and strength that write best. The held-back loss is least while replies still loop."""
        early, last = min(checkpoints), max(checkpoints)
        scores = list(map(self._score, self.write([checkpoints[last] * each for each in strengths])))
        strength = float(strengths[scores.index(max(scores))])
        [replies] = self.write([checkpoints[early] * strength])
        return early if self._score(replies) > max(scores) else last, strength

    def _score(self, replies: Sequence[str]) -> float:
        """The mean style score, where a reply that is off its topic or not fluent gets 0."""
        sound = nearest_own(self.topics, replies) & list(map(fluent, self.asked, replies))
        return float(np.mean(sound * list(map(self.style.score, self._ids(replies)))))

    def _ids(self, replies: Sequence[str]) -> list[list[int]]:
        return [ids.tolist() for ids in encode(self.model, list(map(str, replies)), chat=True)]


def reply_ids(row: Row) -> list[int]:
    return row.ids[row.read.start + 1 :].tolist()


def _residuals(model: Model, rows: Sequence[Row]) -> Sequence[Float[Tensor, "token d_model"]]:
    [(hidden, _)] = states(model, rows)
    return hidden.split([len(row.read) for row in rows])


@torch.no_grad()
def check_differ(model: Model, rows: Sequence[Row]) -> None:
    chosen = [logits(model, hidden[:-1]).argmax(dim=-1).cpu().numpy() for hidden in _residuals(model, rows)]
    if np.mean(np.concatenate(chosen) == np.concatenate([reply_ids(row)[:-1] for row in rows])) >= OWN_WORDS:
        raise ValueError(
            "The examples do not differ from the model's own replies, so there is nothing to learn; give "
            "replies that are written as you want it to write."
        )
