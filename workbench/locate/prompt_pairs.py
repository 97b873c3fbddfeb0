"""Prompts, or pairs of a true and a false one, with their answers: checked, tokenised and run in batches."""

import math
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Int
from torch import Tensor

from workbench.data import Prompt, Statements
from workbench.data.judge import Judge
from workbench.data.splits import digest, group_ranks
from workbench.evaluate.judging import answer_ids, choose_judge
from workbench.hooks import site_name
from workbench.model.classes import Model, check_model, padded
from workbench.model.identity import provenance
from workbench.model.rows import common_length
from workbench.model.tokens import Messages, listed, prompt_rows, tokenizer_of
from workbench.passes.pairs import Rows, Run, map_runs

Prompts = str | Messages | Sequence[str | Messages] | Statements
Answer = tuple[str, str] | tuple[int, int]
Answers = Answer | Sequence[Answer] | Tensor
Masks = Bool[Tensor, "pair unit pos head"]
"""What each unit patches. Outside the heads, the last axis has length 1."""

LEAST_GAP = 1e-4  # logits; rounding alone gives less
LEAST_DISTANCE = 0.01  # total variation of the next token, for two prompts to count as answering differently
NAME_LENGTH, NAMES_SHOWN = 14, 2


class Batch(NamedTuple):
    """Some prompts' `base` run, which is to be patched, and the `source` run that the patches come from."""

    source: Run
    base: Run
    answers: Int[Tensor, "pair 2"]
    names: list[str]  # the hook point that is patched in each layer
    masks: Masks
    numbers: Rows  # among all the pairs

    @property
    def span(self) -> Bool[Tensor, "pair pos"]:
        return self.masks.any(dim=(1, 3))


def unit_masks(patchable: Bool[Tensor, "pair pos"], heads: int | None) -> Masks:
    """A head is patched at all the patchable positions together. With no `heads`, each of those is a unit."""
    if heads is None:
        return (patchable[:, None] & torch.eye(patchable.shape[1], dtype=torch.bool))[..., None]
    return patchable[:, None, :, None] & torch.eye(heads, dtype=torch.bool)[:, None]


def fingerprints(texts: Sequence[np.ndarray]) -> list[str]:
    """Of each text's tokens, so that a repeat is not taken for more evidence."""
    return [digest(str(ids.tolist())) for ids in texts]


def as_list(prompts: Any) -> list[Any]:
    return listed(prompts.frame["statement"] if isinstance(prompts, Statements) else prompts)


class Asked:
    """Prompts as token `rows`, in their format, with each one's two `answers` as ids if any were given."""

    def __init__(
        self, model: Model, prompts: Prompts, answers: Answers | None, judge: Judge | None, prompt: Prompt
    ) -> None:
        check_model(model)
        self.given = as_list(prompts)
        if not self.given:
            raise ValueError("There are no prompts; give one or more.")
        if judge is not None:
            if answers is not None or prompt != Prompt() or not all(isinstance(s, str) for s in self.given):
                raise ValueError("A judge has its own prompt and answers; give it only statements, as text.")
            judge = choose_judge(model, judge)
            prompt, answers = judge.format, (judge.yes, judge.no)
        self.model, self.prompt = model, prompt
        self.rows = prompt_rows(model, self.given, prompt, ask=judge.ask if judge else None)
        self.ids = [row.ids for row in self.rows]
        self.answers = None if answers is None else _answer_ids(model, answers, len(self.rows))

    def record(self, **settings: Any) -> dict[str, Any]:
        return provenance(self.model, **settings, **self.prompt.record())


class PromptPairs:
    """`true` and `false` prompts, of which the side `into` is patched at a `site`, and perhaps a `position`.

    The first `run` must be of all pairs. It fills `table`, and settles the answers if none were given.
    """

    margins: Tensor  # of the true prompts, unpatched
    gaps: Tensor  # those minus the false prompts'

    def __init__(
        self,
        model: Model,
        sides: list[Prompts],
        answers: Answers | None,
        judge: Judge | None,
        prompt: Prompt,
        batch_tokens: int | None,
        site: str = "heads",
        into: str = "true",
        position: int | None = None,
    ) -> None:
        true, false = map(as_list, sides)
        if not len(true) == len(false) > 0:
            raise ValueError(f"Got {len(true)} true and {len(false)} false prompts; give one or more pairs.")
        self.true, self.false = (Asked(model, side, answers, judge, prompt) for side in (true, false))
        self.model, self.into, self.batch_tokens = model, into, batch_tokens
        self.answers, self.table = self.true.answers, pd.DataFrame()
        both = zip(fingerprints(self.true.ids), fingerprints(self.false.ids), strict=True)
        self.groups = [digest(*sorted(pair)) for pair in both]
        self.spans = torch.tensor(list(map(_span, self.true.ids, self.false.ids)))
        self.width = int(self.spans.max())
        if position is not None and not (isinstance(position, Integral) and -self.width <= position < 0):
            raise ValueError(f"position={position!r} is not a patched position; give -{self.width} to -1.")
        from_end = torch.arange(-self.width, 0)
        patchable = (from_end >= -self.spans[:, None]) & (position is None or from_end == position)
        self.masks = unit_masks(patchable, model.cfg.n_heads if site == "heads" else None)
        self.names = [site_name(site, layer) for layer in range(model.cfg.n_layers)]

    def run(
        self,
        measure: Callable[[Batch], Any] = lambda batch: None,
        chosen: Rows | None = None,
        *,
        also: Sequence[str] = (),  # further hook points to cache
        gradients: bool = False,
    ) -> list[Any]:
        """`measure` of each batch of the `chosen` pairs, which by default are all."""
        numbers = torch.arange(len(self.spans)) if chosen is None else chosen

        def work(which: slice, true: Run, false: Run) -> tuple[Any, ...]:
            own = numbers[which]
            answers = _likeliest(true, false) if self.answers is None else self.answers[own]
            answers = answers.to(true.logits.device)
            source, base = (true, false) if self.into == "false" else (false, true)
            found = measure(Batch(source, base, answers, self.names, self.masks[own], own))
            logits = torch.stack([true.logits.gather(1, answers), false.logits.gather(1, answers)], dim=1)
            distance = (true.logits.softmax(dim=-1) - false.logits.softmax(dim=-1)).abs().sum(dim=-1) / 2
            return found, answers, logits, distance

        sides = [[side.ids[number] for number in numbers] for side in (self.true, self.false)]
        names = list({*self.names, *also})
        batches = map_runs(self.model, sides, self.width, work, names, gradients, self.batch_tokens)
        found, *unpatched = zip(*batches, strict=True)
        if self.table.empty:
            self._tabulate(*(torch.cat(parts).detach().cpu() for parts in unpatched))
        return list(found)

    def _tabulate(self, answers: Tensor, logits: Tensor, distance: Tensor) -> None:
        """Refuses prompts with no gap."""
        margins, decode = (logits[..., 0] - logits[..., 1]).float(), tokenizer_of(self.model).decode
        for at, (name, side) in enumerate([("true", self.true), ("false", self.false)]):
            self.table[name] = [own if isinstance(own, str) else own[-1]["content"] for own in side.given]
            self.table[f"{name}_answer"] = [decode([token]) for token in answers[:, at].tolist()]
            self.table[f"{name}_margin"] = margins[:, at].tolist()
            self.table[f"{name}_length"] = list(map(len, side.ids))
        self.answers, self.margins, self.gaps = answers, margins[:, 0], margins[:, 0] - margins[:, 1]
        fix = "end the prompts where the answer comes, or pass judge=wb.Judge() to have statements judged"
        if abs(self.gaps.mean()) < LEAST_GAP:
            raise ValueError(f"Both sides give the same answers, so there is no gap to restore; {fix}.")
        if self.gaps.mean() < 0:
            warnings.warn(
                "The false prompts favour the true answer more than the true prompts do, so the map shows "
                "what carries that; check the order of the prompts and of the answers.",
                stacklevel=4,
            )
        elif self.true.answers is None and distance.mean() < LEAST_DISTANCE:
            warnings.warn(f"Both sides predict nearly the same next token; {fix}.", stacklevel=4)

    def split(self, held_out: float, seed: int) -> tuple[Rows, Rows]:
        """The pairs to fit on and to test on. Mirror images stay together, as do pairs of one true prompt."""
        true, false = ([ids.tolist() for ids in side.ids] for side in (self.true, self.false))
        names = pd.Series([str(sorted(pair)) for pair in zip(true, false, strict=True)])
        ranks = torch.from_numpy(group_ranks(names.groupby(list(map(str, true))).transform("min"), seed))
        groups = int(ranks.max()) + 1
        tested = ranks < math.ceil(held_out * groups - 1e-9)
        if tested.all() or not tested.any():
            raise ValueError(
                f"Holding out {held_out:.0%} of {groups} distinct pair(s) leaves one part empty; "
                "give pairs with more true prompts, or another held_out=."
            )
        order = ranks.argsort(stable=True)
        return order[~tested[order]], order[tested[order]]

    def differing(self) -> Bool[Tensor, "pair pos"]:
        """Where in the last `width` positions a pair's tokens differ."""
        true, false = (padded(side.ids, -1, "left")[:, -self.width :] for side in (self.true, self.false))
        return true != false

    def token_names(self) -> list[str]:
        """What the pairs have at each of the last `width` positions: "false → true" where the two differ."""

        def name(token: int) -> str:
            text = tokenizer_of(self.model).decode([token])
            return (text.strip() or repr(text)[1:-1]).replace("\n", "\\n")[:NAME_LENGTH]

        def column(back: int) -> str:
            pairs = zip(self.false.ids, self.true.ids, self.spans, strict=True)
            counts = Counter((int(old[-back]), int(new[-back])) for old, new, span in pairs if back <= span)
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


def _likeliest(true: Run, false: Run) -> Int[Tensor, "pair 2"]:
    """Each prompt's likeliest token or, where both have the same, the one that it most favours."""
    gain = true.logits.softmax(dim=-1) - false.logits.softmax(dim=-1)
    tops = torch.stack([true.logits.argmax(dim=-1), false.logits.argmax(dim=-1)], dim=-1)
    favoured = torch.stack([gain.argmax(dim=-1), gain.argmin(dim=-1)], dim=-1)
    return torch.where(tops[:, :1] != tops[:, 1:], tops, favoured)


def _answer_ids(model: Model, answers: Answers, count: int) -> Int[Tensor, "prompt 2"]:
    given = np.array(answers.tolist() if isinstance(answers, Tensor | pd.Series) else answers, dtype=object)
    if given.shape not in [(2,), (count, 2)]:
        raise ValueError('Give answers=(" Yes", " No"), or one such pair for each pair of prompts.')
    return torch.tensor([_two_tokens(model, *pair) for pair in np.broadcast_to(given, (count, 2))])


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
