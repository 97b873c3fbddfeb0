"""Pairs of a true and a false prompt with their answers: checked, tokenised and tabulated."""

import math
import warnings
from collections import Counter
from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from workbench.data import Prompt, Statements
from workbench.data.judge import Judge
from workbench.data.splits import group_ranks
from workbench.evaluate.judging import answer_ids, choose_judge
from workbench.model.classes import Model, padded
from workbench.model.rows import common_length
from workbench.model.tokens import Messages, listed, prompt_rows, tokenizer_of

Prompts = str | Messages | Sequence[str | Messages]
Answer = tuple[str, str] | tuple[int, int]
Answers = Answer | Sequence[Answer] | Tensor

LEAST_GAP = 1e-4  # logits; rounding alone gives less
LEAST_DISTANCE = 0.01  # total variation of the next token, for two prompts to count as answering differently
NAME_LENGTH, NAMES_SHOWN = 14, 2


class Asked:
    """Prompts as token `rows`, in their format, with each one's two `answer_ids` if answers were given."""

    def __init__(
        self,
        model: Model,
        prompts: Prompts | Statements,
        answers: Answers | None,
        judge: Judge | None,
        prompt: Prompt,
    ) -> None:
        self.given = listed(
            prompts.frame["statement"].tolist() if isinstance(prompts, Statements) else prompts
        )
        if not self.given:
            raise ValueError("There are no prompts; give one or more.")
        if judge is not None:
            if answers is not None or prompt != Prompt() or not all(isinstance(s, str) for s in self.given):
                raise ValueError("A judge has its own prompt and answers; give it only statements, as text.")
            judge = choose_judge(model, judge)
            prompt, answers = judge.format, (judge.yes, judge.no)
        self.prompt, self.rows = (
            prompt,
            prompt_rows(model, self.given, prompt, ask=judge.ask if judge else None),
        )
        self.answer_ids = None if answers is None else _answer_ids(model, answers, len(self.rows))


class PromptPairs:
    """`sides` holds the true prompts and the false ones. `.true` and `.false` are their token ids."""

    def __init__(
        self, model: Model, sides: list[Prompts], answers: Answers | None, judge: Judge | None, prompt: Prompt
    ) -> None:
        self.given = true, false = list(map(listed, sides))
        if not len(true) == len(false) > 0:
            raise ValueError(f"Got {len(true)} true and {len(false)} false prompts; give one or more pairs.")
        asked = [Asked(model, side, answers, judge, prompt) for side in self.given]
        self.true, self.false = ([row.ids for row in side.rows] for side in asked)
        self.prompt, self.answer_ids = asked[0].prompt, asked[0].answer_ids
        self.decode, self.spans = tokenizer_of(model).decode, list(map(_span, self.true, self.false))
        self.width = max(self.spans)

    def patchable(self, position: int | None) -> Bool[Tensor, "pair pos"]:
        """Which of the last `width` positions lie in each pair's span, and at `position` if it is given."""
        if position is not None and not (isinstance(position, Integral) and -self.width <= position < 0):
            raise ValueError(f"position={position!r} is not a patched position; give -{self.width} to -1.")
        from_end = torch.arange(-self.width, 0)
        in_span = from_end >= -torch.tensor(self.spans)[:, None]
        return in_span if position is None else in_span & (from_end == position)

    def split(self, held_out: float, seed: int) -> tuple[np.ndarray, np.ndarray]:
        """The numbers of the pairs to fit on, and to test on. Repeats and mirror images stay together."""
        both = [sorted(ids.tolist() for ids in pair) for pair in zip(self.true, self.false, strict=True)]
        ranks = group_ranks(map(str, both), seed)
        tested = ranks < math.ceil(held_out * (ranks.max() + 1) - 1e-9)
        if tested.all() or not tested.any():
            raise ValueError(
                f"Holding out {held_out:.0%} of {ranks.max() + 1} distinct pair(s) leaves one part empty; "
                "give more pairs, or another held_out=."
            )
        order = ranks.argsort(kind="stable")
        return order[~tested[order]], order[tested[order]]

    def differing(self) -> Bool[Tensor, "pair pos"]:
        """Where in the last `width` positions a pair's tokens differ."""
        true, false = (padded(side, -1, "left")[:, -self.width :] for side in (self.true, self.false))
        return true != false

    def answers(
        self, which: slice, true: Float[Tensor, "pair vocab"], false: Float[Tensor, "pair vocab"]
    ) -> Int[Tensor, "pair 2"]:
        """Those given, or by the logits each prompt's likeliest token, or the one that it most favours."""
        if self.answer_ids is not None:
            return torch.tensor(self.answer_ids[which], device=true.device)
        gain = true.softmax(dim=-1) - false.softmax(dim=-1)
        tops = torch.stack([true.argmax(dim=-1), false.argmax(dim=-1)], dim=-1)
        favoured = torch.stack([gain.argmax(dim=-1), gain.argmin(dim=-1)], dim=-1)
        return torch.where(tops[:, :1] != tops[:, 1:], tops, favoured)

    def table(self, baselines: Sequence[dict[str, Tensor]]) -> pd.DataFrame:
        """`Patching.pairs`, from each batch's unpatched results. Refuses prompts with no gap."""
        found = {name: torch.cat([each[name].detach().cpu() for each in baselines]) for name in baselines[0]}
        table = pd.DataFrame()
        for side, (name, ids) in enumerate([("true", self.true), ("false", self.false)]):
            table[name] = [own if isinstance(own, str) else own[-1]["content"] for own in self.given[side]]
            table[f"{name}_answer"] = [self.decode([token]) for token in found["answers"][:, side].tolist()]
            table[f"{name}_margin"], table[f"{name}_length"] = found[name].tolist(), list(map(len, ids))
        gap = (found["true"] - found["false"]).mean()
        fix = "end the prompts where the answer comes, or pass judge=wb.Judge() to have statements judged"
        if abs(gap) < LEAST_GAP:
            raise ValueError(f"Both sides give the same answers, so there is no gap to restore; {fix}.")
        if gap < 0:
            warnings.warn(
                "The false prompts favour the true answer more than the true prompts do, so the map shows "
                "what carries that; check the order of the prompts and of the answers.",
                stacklevel=3,
            )
        elif self.answer_ids is None and found["distance"].mean() < LEAST_DISTANCE:
            warnings.warn(f"Both sides predict nearly the same next token; {fix}.", stacklevel=3)
        return table

    def token_names(self) -> list[str]:
        """What the pairs have at each of the last `width` positions: "false → true" where the two differ."""

        def name(token: int) -> str:
            text = self.decode([token])
            return (text.strip() or repr(text)[1:-1]).replace("\n", "\\n")[:NAME_LENGTH]

        def column(back: int) -> str:
            reached = [pair for pair, span in enumerate(self.spans) if back <= span]
            counts = Counter((int(self.false[at][-back]), int(self.true[at][-back])) for at in reached)
            swaps = [f"{name(old)} → {name(new)}" for (old, new), _ in counts.most_common() if old != new]
            same = [name(old) for (old, new), _ in counts.most_common() if old == new]
            # One of each kind comes first, so that neither can hide behind the other.
            names = [*swaps[:1], *same, *swaps[1:]]
            return " | ".join(names[:NAMES_SHOWN] + ["…"] * (len(names) > NAMES_SHOWN))

        return [column(back) for back in range(self.width, 0, -1)]


def _span(true: np.ndarray, false: np.ndarray) -> int:
    """How many last positions can be patched: those that both prompts have after their common prefix."""
    if np.array_equal(true, false):
        raise ValueError("A true and a false prompt are the same, so there is no patch; make them differ.")
    return max(1, min(len(true), len(false)) - common_length(true, false))


def _answer_ids(model: Model, answers: Answers, count: int) -> list[list[int]]:
    given = np.array(answers.tolist() if isinstance(answers, Tensor) else answers, dtype=object)
    if given.shape not in [(2,), (count, 2)]:
        raise ValueError('Give answers=(" Yes", " No"), or one such pair for each pair of prompts.')
    return [_two_tokens(model, *pair) for pair in np.broadcast_to(given, (count, 2))]


def _two_tokens(model: Model, true: Any, false: Any) -> list[int]:
    if isinstance(true, str) and isinstance(false, str):
        return answer_ids(model, Judge.plain(yes=true, no=false))
    ids = [int(each) for each in (true, false) if isinstance(each, Integral) and not isinstance(each, bool)]
    if len({each for each in ids if 0 <= each < model.cfg.d_vocab}) < 2:
        raise ValueError(
            f"answers= holds {true!r} and {false!r}; give two words, or two different token ids from 0 to "
            f"{model.cfg.d_vocab - 1}."
        )
    return ids
