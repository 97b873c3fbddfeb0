"""From logits to the next token."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from workbench.checks import check_count, check_seed
from workbench.passes.run import check_finite
from workbench.passes.schedule import Draft

TEMPERATURES = (1e-30, 1e30)  # what float32 logits can be divided by
PENALTIES = (1e-6, 1e6)
STEPS_PER_SEED = 32
SEED_STRIDE = 0x9E3779B9  # far from any gap between the seeds that people choose


@dataclass(frozen=True)
class Sampling:
    """Decoding settings, with Hugging Face's meanings and order: penalty, temperature, top-k, top-p."""

    temperature: float = 0.0
    """0 is greedy."""
    top_p: float = 1.0
    top_k: int = 0
    """0 keeps every token."""
    repetition_penalty: float = 1.0
    seed: int | None = 0
    """None draws from torch's global generator, and the samples then depend on the batches."""

    def __post_init__(self) -> None:
        if self.temperature != 0:
            _check_within("temperature", self.temperature, *TEMPERATURES)
        _check_within("top_p", self.top_p, TEMPERATURES[0], 1)
        _check_within("repetition_penalty", self.repetition_penalty, *PENALTIES)
        check_count("top_k", self.top_k or 0, least=0)
        if self.seed is not None:
            check_seed(self.seed)

    def draws(self, prompts: int, steps: int) -> Float[Tensor, "prompt step"] | None:
        """Uniform numbers. Each depends only on the seed, its prompt's place and its step."""
        if not self.temperature or self.seed is None:
            return None
        seeds = [(int(self.seed) + run * SEED_STRIDE) % 2**64 for run in range(steps // STEPS_PER_SEED + 1)]
        generators = [torch.Generator().manual_seed(seed) for seed in seeds]
        uniform = torch.cat([torch.rand(prompts, STEPS_PER_SEED, generator=own) for own in generators], dim=1)
        return uniform.clamp_(min=1e-12)  # 0 would pick the first token, however unlikely

    def choose(
        self, scores: Float[Tensor, "draft vocab"], drafts: Sequence[Draft], draws: Tensor | None
    ) -> Int[Tensor, " draft"]:
        """Each draft's next token."""
        if self.repetition_penalty != 1:
            scores = self._penalised(scores, drafts)
        best, tokens = scores.max(dim=-1, keepdim=True)
        check_finite(best)
        if not self.temperature:
            return tokens[:, 0]
        scores = (scores - best).div_(float(self.temperature))
        if self.top_k and self.top_k < scores.shape[-1]:
            scores.masked_fill_(scores < scores.topk(self.top_k).values[:, -1:], -torch.inf)
        chances = scores.softmax(dim=-1)
        if self.top_p < 1:
            chances = _nucleus(chances, float(self.top_p))
        if draws is None:
            return torch.multinomial(chances, 1)[:, 0]
        cumulative = chances.cumsum(dim=-1)
        drawn = draws[[draft.number for draft in drafts], [len(draft.written) for draft in drafts], None]
        return torch.searchsorted(cumulative, drawn.to(cumulative) * cumulative[:, -1:])[:, 0]

    def _penalised(self, scores: Tensor, drafts: Sequence[Draft]) -> Tensor:
        texts = [torch.from_numpy(np.append(draft.row.ids, draft.written)).long() for draft in drafts]
        seen = pad_sequence(texts, batch_first=True, padding_value=-1)
        seen = torch.where(seen < 0, seen[:, :1], seen).to(scores.device)  # padding repeats the first token
        penalty = float(self.repetition_penalty)
        own = scores.gather(1, seen)
        return scores.scatter(1, seen, torch.where(own < 0, own * penalty, own / penalty))


def _nucleus(chances: Float[Tensor, "draft vocab"], share: float) -> Float[Tensor, "draft vocab"]:
    """Keep the fewest tokens that hold `share` of the probability."""
    # All tokens below this floor together hold less than what is cut, so they need no sorting.
    floor = (1 - share) / chances.shape[-1] / 2
    top = chances.topk(int((chances > floor).sum(dim=-1).max())).values
    inside = (top.cumsum(dim=-1) - top < share).sum(dim=-1, keepdim=True)
    return chances * (chances >= top.gather(1, inside - 1))


def _check_within(name: str, value: object, low: float, high: float) -> None:
    if not isinstance(value, Real) or not low <= float(value) <= high:
        raise ValueError(f"{name}={value!r} is not allowed; give a number from {low:g} to {high:g}.")
