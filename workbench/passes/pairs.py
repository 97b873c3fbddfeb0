"""Run pairs of texts, keep their activations, and run them again under hooks of any kind.

The prefix that all texts share is computed once. Hooks and caches see only each text's last `width`
positions, so texts of any length line up at the end. Where a text has fewer, the first are padding.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from workbench.hooks import Hooks
from workbench.model.classes import Model, frozen, hooked_modules, logits, new_cache, residual, select_rows
from workbench.model.rows import common_length
from workbench.passes.run import check_finite, retry_on_oom
from workbench.progress import Stage

T = TypeVar("T")
Texts = Sequence[np.ndarray]

GRADIENT_MEMORY = 4  # a backward pass keeps every layer's activations, so its batches are this much smaller


class SuffixPass:
    """A forward pass for any of `texts`, which starts after their common prefix."""

    def __init__(self, model: Model, texts: Texts, width: int, budget: int) -> None:
        self.model, self.width, self.past = model, width, new_cache(model, 1)
        shared = min(min(common_length(texts[0], ids), len(ids) - 1) for ids in texts)
        self.prefix = 0 if hooked_modules(model) else shared  # a user's hook may need the whole text
        self.batch_size = max(1, budget // (max(map(len, texts)) - self.prefix))
        if self.prefix:
            tokens = torch.from_numpy(texts[0][: self.prefix]).long()[None]
            residual(model, tokens, torch.ones_like(tokens, dtype=torch.bool), self.past, [])

    def __call__(self, texts: Texts, hooks: Hooks) -> Float[Tensor, "text vocab"]:
        """The logits after each text."""
        model, own = self.model, [torch.from_numpy(ids[self.prefix :]).long() for ids in texts]
        rows, length = torch.arange(len(own)), max(self.width, *map(len, own))
        # Padding on the right needs no mask, and negative positions wrap round into it.
        tokens = torch.stack([F.pad(ids, (0, length - len(ids))) for ids in own])
        last = (torch.tensor([len(ids) for ids in own])[:, None] + torch.arange(-self.width, 0)) % length
        hooks = [(name, partial(_at, function=each, index=(rows[:, None], last))) for name, each in hooks]
        past = select_rows(model, self.past, 0 * rows) if self.prefix else new_cache(model, len(own))
        real = torch.ones(len(own), self.prefix + length, dtype=torch.bool)
        hidden = residual(model, tokens, real, past, hooks)
        return check_finite(logits(model, hidden[rows, last[:, -1]]))


def _at(activation: Tensor, hook: Any, *, function: Callable[..., Tensor], index: Any) -> Tensor:
    return activation.index_put(index, function(activation[index], hook=hook))


class Run:
    """One side of a batch of pairs, with nothing patched: its `logits`, and a `cache` of the hook points."""

    def __init__(self, forward: SuffixPass, texts: Texts, names: Sequence[str], gradients: bool) -> None:
        def keep(activation: Tensor, hook: Any, *, name: str) -> Tensor:
            self.cache[name] = activation.requires_grad_() if gradients else activation
            return activation

        self.forward, self.texts, self.cache = forward, texts, dict[str, Tensor]()
        self.logits = forward(texts, [(name, partial(keep, name=name)) for name in names])

    def again(self, numbers: Sequence[int], hooks: Hooks) -> Float[Tensor, "number vocab"]:
        """The logits of the texts with these numbers, which may repeat, under `hooks`."""
        return self.forward([self.texts[number] for number in numbers], hooks)


def map_pairs(
    model: Model,
    true: Texts,
    false: Texts,
    width: int,
    measure: Callable[[slice, Run, Run], T],
    names: Sequence[str] = (),
    *,
    gradients: bool = False,
    batch_tokens: int | None = None,
) -> list[T]:
    """For each batch of pairs, `measure(which pairs, the true run, the false run)`.

    Each run caches the hook points in `names`. With `gradients`, the false run's logits can be differentiated
    with respect to its cache.
    """

    def work(budget: int) -> list[T]:
        forward = SuffixPass(model, [*true, *false], width, budget // (GRADIENT_MEMORY if gradients else 1))
        size = forward.batch_size
        return [
            measure(own, Run(forward, true[own], names, False), Run(forward, false[own], names, gradients))
            for own in Stage("Patching", [slice(at, at + size) for at in range(0, len(true), size)])
        ]

    with frozen(model):
        return retry_on_oom(model, work, batch_tokens)
