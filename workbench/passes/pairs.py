"""Run pairs of texts, keep their activations, and run them again under hooks of any kind.

The prefix that all texts share is computed once. Hooks and caches see only each text's last `width`
positions, so texts of any length line up at the end. Where a text has fewer, the first are padding.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from workbench.hooks import Hooks
from workbench.model.classes import KeyValues, Model, frozen, hooked_modules, logits, padded
from workbench.model.rows import common_length
from workbench.passes.run import check_finite, retry_on_oom
from workbench.progress import Stage

T = TypeVar("T")
Texts = Sequence[np.ndarray]

GRADIENT_MEMORY = 4  # a backward pass keeps every layer's activations, so its batches are this much smaller


class Run:
    """One unpatched side of a batch of pairs: its `logits`, and a `cache` of the points `names`."""

    def __init__(self, prefix: KeyValues, width: int, size: int, names: Any, texts: Texts, grad: bool):
        def keep(name: str, activation: Tensor, hook: Any) -> Tensor:
            self.cache[name] = activation.requires_grad_() if grad else activation
            return activation

        self.prefix, self.width, self.batch_size, self.cache = prefix, width, size, dict[str, Tensor]()
        self.texts = [ids[prefix.real.shape[1] :] for ids in texts]
        self.logits = self.again(range(len(texts)), [(name, partial(keep, name)) for name in names])

    def again(self, numbers: Sequence[int], hooks: Hooks) -> Float[Tensor, "number vocab"]:
        """The logits after the texts with these numbers, which may repeat, under `hooks`."""
        texts, rows = [self.texts[number] for number in numbers], torch.arange(len(numbers))
        # Padding on the right needs no mask, and negative positions wrap round into it.
        tokens = padded([*texts, np.zeros(self.width)])[:-1]
        last = (torch.tensor([[len(ids)] for ids in texts]) + torch.arange(-self.width, 0)) % tokens.shape[1]
        hooks = [(name, partial(_at, last, function)) for name, function in hooks]
        hidden = self.prefix.select([0] * len(texts)).extend(tokens, hooks)
        return check_finite(logits(self.prefix.model, hidden[rows, last[:, -1]]))


def _at(last: Tensor, function: Callable[..., Tensor], activation: Tensor, hook: Any) -> Tensor:
    index = torch.arange(len(last), device=activation.device)[:, None], last.to(activation.device)
    return activation.index_put(index, function(activation[index], hook=hook))


def map_pairs(
    model: Model,
    true: Texts,
    false: Texts,
    width: int,
    measure: Callable[[slice, Run, Run], T],
    names: Sequence[str] = (),
    *,
    gradients: bool = False,  # of the false run's logits, with respect to its cache
    batch_tokens: int | None = None,
) -> list[T]:
    """For each batch of pairs, `measure(which pairs, the true run, the false run)`."""
    texts = [*true, *false]
    shared = min(common_length(texts[0], ids[:-1]) for ids in texts)
    shared = 0 if hooked_modules(model) else shared  # a user's hook may need the whole text

    def work(budget: int) -> list[T]:
        prefix = KeyValues(model)
        if shared:
            prefix.extend(padded([texts[0][:shared]]), [])
        size = max(1, budget // (GRADIENT_MEMORY if gradients else 1) // (max(map(len, texts)) - shared))
        run = partial(Run, prefix, width, size, names)
        batches = Stage("Patching", [slice(at, at + size) for at in range(0, len(true), size)])
        return [measure(own, run(true[own], False), run(false[own], gradients)) for own in batches]

    with frozen(model):
        return retry_on_oom(model, work, batch_tokens)
