"""The one decoding loop, over whichever pass is exact for each variant."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from workbench.checks import check_between, check_count
from workbench.model.classes import Model, logits, padded
from workbench.model.rows import Row
from workbench.model.tokens import end_tokens
from workbench.passes import cached_pass, plain_pass, slots
from workbench.passes.families import stack_of
from workbench.passes.run import check_finite, retry_on_oom
from workbench.passes.schedule import Draft, Points, Steps, Variants, by_gates
from workbench.progress import Stage

VARIANTS_AT_ONCE = 16  # each may need its own keys and values of the primer
STEPS_PER_SEED = 32
SEED_STRIDE = 0x9E3779B9  # far from any gap between the seeds that people choose


@dataclass(frozen=True)
class Sampling:
    """Decoding settings, with Hugging Face's meanings and order: penalty, temperature, top-k, top-p."""

    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    repetition_penalty: float = 1.0
    seed: int | None = 0  # None draws from torch's global generator, so samples depend on the batches

    def __post_init__(self) -> None:
        if self.temperature != 0:
            check_between("temperature", self.temperature, 1e-30, 1e30)  # what can divide float32 logits
        if self.top_p != 1:
            check_between("top_p", self.top_p, 1e-30, 1)
        check_between("repetition_penalty", self.repetition_penalty, 1e-6, 1e6)
        check_count("top_k", self.top_k or 0, least=0)

    def draws(self, prompts: int, steps: int) -> Float[Tensor, "prompt step"] | None:
        """Uniform numbers. Each depends only on the seed, its prompt's place and its step."""
        if not self.temperature or self.seed is None:
            return None
        seeds = [(int(self.seed) + run * SEED_STRIDE) % 2**64 for run in range(steps // STEPS_PER_SEED + 1)]
        generators = [torch.Generator().manual_seed(seed) for seed in seeds]
        uniform = torch.cat([torch.rand(prompts, STEPS_PER_SEED, generator=own) for own in generators], dim=1)
        return uniform.clamp_(min=1e-12)  # 0 would pick the first token, however unlikely

    def choose(self, scores: Tensor, drafts: Sequence[Draft], draws: Tensor | None) -> Int[Tensor, " draft"]:
        if (penalty := float(self.repetition_penalty)) != 1:
            seen = padded([np.append(draft.row.ids, draft.written) for draft in drafts], -1)
            seen = seen.where(seen >= 0, seen[:, :1]).to(scores.device)  # padding repeats the first token
            own = scores.gather(1, seen)
            scores = scores.scatter(1, seen, torch.where(own < 0, own * penalty, own / penalty))
        best, tokens = scores.max(dim=-1, keepdim=True)
        check_finite(best)
        if not self.temperature:
            return tokens[:, 0]
        scores = (scores - best).div_(float(self.temperature))
        if self.top_k and self.top_k < scores.shape[-1]:
            scores.masked_fill_(scores < scores.topk(self.top_k).values[:, -1:], -torch.inf)
        chances = scores.softmax(dim=-1)
        if (share := float(self.top_p)) < 1:
            # All tokens below this floor together hold less than what is cut, so they need no sorting.
            floor = (1 - share) / chances.shape[-1] / 2
            top = chances.topk(int((chances > floor).sum(dim=-1).max())).values
            inside = (top.cumsum(dim=-1) - top < share).sum(dim=-1, keepdim=True)
            chances = chances * (chances >= top.gather(1, inside - 1))
        if draws is None:
            return torch.multinomial(chances, 1)[:, 0]
        cumulative = chances.cumsum(dim=-1)
        drawn = draws[[draft.number for draft in drafts], [len(draft.written) for draft in drafts], None]
        return torch.searchsorted(cumulative, drawn.to(cumulative) * cumulative[:, -1:])[:, 0]


@torch.no_grad()
def write(
    model: Model,
    rows: Sequence[Row],
    variants: Variants,
    new_tokens: int,
    sampling: Sampling,
    stopped: Callable[[Draft], bool] | None = None,
    batch_tokens: int | None = None,
) -> list[list[list[int]]]:
    """For each variant and row, the next ids: `new_tokens`, or up to an end token or until `stopped`."""
    draws, ends = sampling.draws(len(rows), new_tokens), end_tokens(model)
    groups = by_gates(model, rows, variants) if rows else []

    def work(budget: int) -> list[list[list[int]]]:
        written: list[list[list[int]]] = [[[] for _ in rows] for _ in variants]
        with Stage("Generating", total=len(variants) * len(rows)) as bar:
            for numbers, acting in groups:
                pairs = zip(acting, written, strict=True)
                drafts = [[Draft(at, rows[at], variant, own[at]) for at in numbers] for variant, own in pairs]
                for batch, hidden in _steps(model, drafts, new_tokens, budget):
                    tokens = sampling.choose(logits(model, check_finite(hidden)), batch, draws)
                    for draft, token in zip(batch, tokens.tolist(), strict=True):
                        draft.written.append(token)
                        ended = token in ends or len(draft.written) == new_tokens
                        draft.done = ended or (stopped is not None and stopped(draft))
                    bar.update(sum(draft.done for draft in batch))
        return written

    return retry_on_oom(model, work, batch_tokens)


def _steps(model: Model, drafts: list[list[Draft]], new_tokens: int, budget: int) -> Steps:
    points, sharing = Points(model), []
    for own in drafts:
        if points.can_share(own[0].variant):
            sharing.append(own)
        else:
            yield from plain_pass.decode(model, points, own)
    for first in range(0, len(sharing), VARIANTS_AT_ONCE):
        some = sharing[first : first + VARIANTS_AT_ONCE]
        if stack := stack_of(model, points, max(len(draft.row.ids) for draft in some[0]) + new_tokens):
            yield from slots.decode(stack, some, new_tokens, budget)
        else:
            yield from cached_pass.decode(model, some, new_tokens, budget)
