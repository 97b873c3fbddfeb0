"""`imitate` chooses by what the model writes: the held-back loss is least long before it stops looping."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray

from workbench.data import Prompt
from workbench.evaluate.replies import fluent
from workbench.evaluate.retention import split_instructions
from workbench.evaluate.style import Habits, nearest_own
from workbench.methods.elicit import stop_for
from workbench.methods.imitate_loss import Attempt, Trial, attempt_weights, reply_ids
from workbench.model.classes import Model
from workbench.model.tokens import encode, end_tokens, prompt_rows
from workbench.passes.generation import generate_many, with_replies
from workbench.passes.replies import Reply
from workbench.passes.run import states
from workbench.passes.schedule import Variants

PROMPTS, TOKENS = 24, 32
REHEARSED_PROMPTS, REHEARSED_TOKENS = 16, 22


class Tryout:
    """Replies to the held-back prompts and to built-in ones, scored with no further model.

    Args:
        model: a TransformerLens model.
        wanted: the token ids of the replies that it is trained on.
        prompts: those of all the examples.
        held: the numbers of the held-back ones.
        prompt: the format.
    """

    def __init__(
        self,
        model: Model,
        wanted: Sequence[Sequence[int]],
        prompts: pd.Series,
        held: NDArray[np.int64],
        prompt: Prompt,
    ) -> None:
        self.model, self.prompt = model, prompt
        others = [each for each in split_instructions("instructions")[0] if each not in set(prompts)]
        self.asked = list(dict.fromkeys([*prompts.iloc[held], *others]))[:PROMPTS]
        self.unrehearsed = [each for each in others if each not in self.asked]
        [base] = self._write([None])
        self.habits = Habits(wanted, self._ids(base))
        self.topics = [f"{asked} {asked} {reply}" for asked, reply in zip(self.asked, base, strict=True)]

    def scores(self, variants: Variants) -> list[float]:
        """For each, the share of replies that have the examples' habits, keep to the topic and are fluent."""
        found = []
        for replies in self._write(variants):
            sound = nearest_own(self.topics, replies) & list(map(fluent, self.asked, replies))
            found.append(float(np.mean(sound * list(map(self.habits.likeness, self._ids(replies))))))
        return found

    @torch.no_grad()
    def rehearse(self, trial: Trial) -> list[Attempt]:
        """Its replies to further prompts, which play no part in the scores."""
        asked, self.unrehearsed = self.unrehearsed[:REHEARSED_PROMPTS], self.unrehearsed[REHEARSED_PROMPTS:]
        if not asked:
            return []
        rows = prompt_rows(self.model, asked, self.prompt, room=REHEARSED_TOKENS)
        rows, ends = with_replies(self.model, rows, REHEARSED_TOKENS, trial), end_tokens(self.model)
        [(hidden, _)] = states(self.model, rows)
        return [
            Attempt(row, original, attempt_weights(reply_ids(row), row.ids[-1] in ends, self.habits))
            for row, original in zip(rows, hidden.split([len(row.read) for row in rows]), strict=True)
        ]

    def _write(self, variants: Variants) -> list[list[Reply]]:
        stop = stop_for(self.prompt)
        return generate_many(
            self.model, self.asked, variants, prompt=self.prompt, stop=stop, max_new_tokens=TOKENS
        )

    def _ids(self, replies: Sequence[str]) -> list[list[int]]:
        return [ids.tolist() for ids in encode(self.model, list(map(str, replies)), chat=True)]
