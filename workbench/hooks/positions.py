"""Mean ablation by position, for prompts that follow a template."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from workbench.checks import check_size, checked_heads, checked_tensor
from workbench.hooks.base import BuiltIn, Combined, Hooks, Intervention
from workbench.hooks.functions import Mask
from workbench.hooks.sites import z_site


def overwrite_by_position(
    z: Tensor, hook: Any, *, heads: list[int], means: Float[Tensor, "pos head d_head"], after: int, mask: Mask
) -> Tensor:
    """z[t, head] = means[t - c, head], where the prompt ends at c, which is `after` tokens before the end."""
    row = torch.arange(len(means) - z.shape[1], len(means), device=z.device) + after
    changed = (row >= 0) if mask is None else (row >= 0) & mask.to(z.device, torch.bool)
    chosen = torch.tensor([head in heads for head in range(z.shape[2])], device=z.device)
    return torch.where((changed[..., None] & chosen)[..., None], means.to(z)[row.clamp(0, len(means) - 1)], z)


@dataclass(frozen=True, eq=False, repr=False)
class PositionAblation(BuiltIn):
    """Replace some heads' outputs by their means at each position, counted back from the prompt's end.

    Earlier tokens have no mean, and are left alone. An answer's tokens get the last position's.
    """

    heads: Sequence[tuple[int, int]]
    """The (layer, head) pairs, both counted from 0."""
    means: Float[Tensor, "pos layer head d_head"]
    """Every head's replacement, in the units of `hook_z`. The last row is the prompt's last token."""
    after: int = field(default=0, kw_only=True)
    """How many of a text's tokens follow its prompt. `score` and `generate` set it for each text."""

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "means", checked_tensor(self.means, "pos", "layer", "head", "d_head"))
        object.__setattr__(self, "heads", checked_heads(self.heads, *self.means.shape[1:3]))

    def hooks(self, mask: Mask = None) -> Hooks:
        hook, hooks = partial(overwrite_by_position, after=self.after, mask=mask), Hooks()
        for layer in sorted({layer for layer, _ in self.heads}):
            heads = [head for own_layer, head in self.heads if own_layer == layer]
            hooks.append((z_site(layer), partial(hook, heads=heads, means=self.means[:, layer])))
        return hooks

    def _before(self, tokens: int) -> Intervention:
        return replace(self, after=tokens)

    def check_shape(self, cfg: Any) -> None:
        check_size(self.means[0], (cfg.n_layers, cfg.n_heads, cfg.d_head))

    def describe(self) -> str:
        heads = f"{len(self.heads)} head{'s' * (len(self.heads) != 1)}"
        return f"{heads} set to the mean at each of a prompt's last {len(self.means)} tokens"


def before_answer(variant: Intervention | None, tokens: int) -> Intervention | None:
    """The variant, for a text in which this many `tokens` follow the prompt."""
    parts = variant.parts if variant else []
    told = [part._before(tokens) for part in parts]
    return variant if all(map(operator.is_, parts, told)) else Combined(told)
