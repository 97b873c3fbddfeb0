"""Generation on the fast pass: a batch of slots, each refilled as soon as its draft is done.

The opening that all prompts share has its keys and values once, and all rows attend to it in one product.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from workbench.model.rows import common_length
from workbench.passes import tree_pass
from workbench.passes.cached_pass import CACHED_PER_NEW_TOKEN
from workbench.passes.edits import Edits
from workbench.passes.schedule import LEVELS, Draft, Schedule, Steps, rows_alike
from workbench.passes.stack import Stack

BUDGET_PER_SLOT = 4  # every slot has a row of logits, so there are fewer slots than a batch has tokens
LEAST_PREFILL = 128  # tokens; smaller products are slow


def decode(stack: Stack, drafts: Sequence[Sequence[Draft]], new_tokens: int, budget: int) -> Steps:
    """Continue `drafts`, which are listed by variant and then by prompt."""
    variants = [own[0].variant for own in drafts]
    schedule = Schedule(variants)
    # A prompt's last token is its first step, which the variants then take in one batch.
    codes = [schedule.codes(draft.row)[:-1] for draft in drafts[0]]
    shared = min(common_length(codes[0], code) for code in codes)
    widths = np.array([len(code) - shared + new_tokens for code in codes])
    # Steered prompts are held once for each variant.
    copies = len(variants) if shared and codes[0][0] % LEVELS else 1
    prefill_budget = max(budget // copies, min(budget, LEAST_PREFILL))
    for rows in _alike_in_width(widths):
        width = int(widths[rows].max())
        most = min(CACHED_PER_NEW_TOKEN * budget // width, budget // BUDGET_PER_SLOT)
        slots = Slots(stack, schedule, max(1, min(most, len(rows) * len(variants))), shared, width)
        found = tree_pass.prefill(stack, [codes[row] for row in rows], variants, shared, prefill_budget)
        waiting = ((drafts[number][rows[row]], *past) for row, number, *past in found)
        while slots.refill(waiting):
            yield slots.drafts, slots.step()
        del slots  # before the next ones take their memory


def _alike_in_width(widths: np.ndarray) -> Iterator[np.ndarray]:
    """Slots have one width, so a long prompt is kept from those of under half its size."""
    left = np.arange(len(widths))
    while len(left):
        wide = 2 * widths[left] >= widths[left].max()
        yield left[wide]
        left = left[~wide]


class Slots:
    """Keys and values for `count` drafts: `shared` tokens of opening, and up to `width` of their own."""

    def __init__(self, stack: Stack, schedule: Schedule, count: int, shared: int, width: int) -> None:
        self.stack, self.schedule, self.shared = stack, schedule, shared
        self.own = stack.like.new_zeros(len(stack.blocks), 2, count, stack.kv_heads, width, stack.d_head)
        self.drafts: list[Draft] = []
        self.openings: list[Float[Tensor, "layer 2 key kv_head d_head"]] = []

    def refill(self, waiting: Iterator[tuple]) -> bool:
        """Give the slots of finished drafts to waiting ones, and close the gaps. False once none is open."""
        free = [slot for slot, draft in enumerate(self.drafts) if draft.done]
        free += range(len(self.drafts), self.own.shape[2])
        for draft, opening, past in islice(waiting, len(free)):
            slot = free.pop(0)
            self.drafts[slot : slot + 1], self.openings[slot : slot + 1] = [draft], [opening]
            self.own[:, :, slot, :, : past.shape[2]] = past.transpose(2, 3)
        for slot in reversed([slot for slot in free if slot < len(self.drafts)]):
            draft, opening = self.drafts.pop(), self.openings.pop()
            if slot < len(self.drafts):
                self.drafts[slot], self.openings[slot] = draft, opening
                self.own[:, :, slot] = self.own[:, :, len(self.drafts)]
        return bool(self.drafts)

    def step(self) -> Float[Tensor, "draft d_model"]:
        """Run every draft's last token."""
        stack, drafts, device = self.stack, self.drafts, self.stack.like.device
        steps = np.array([[len(draft.written)] for draft in drafts])
        positions = torch.from_numpy(steps + [[len(draft.row.ids) - 1] for draft in drafts])
        x, rotary = stack.embed(torch.tensor([[draft.last] for draft in drafts]), positions)
        edit = Edits(
            stack.points, self.schedule.draft_hooks(drafts, torch.from_numpy(self.schedule.levels(steps)))
        )
        back = (positions - torch.arange(int(positions.max()) + 1))[:, None, None]
        biases = {
            window: torch.where((back >= 0) & (back < (window or back.shape[-1])), 0.0, -torch.inf).to(x)
            for window in {block.window for block in stack.blocks}
        }
        groups = [
            (
                torch.tensor(rows, device=device) if len(rows) < len(drafts) else slice(None),
                self.openings[rows[0]],
            )
            for rows in (rows_alike(self.openings) if self.shared else [])
        ]
        places = torch.arange(len(drafts), device=device), (positions[:, 0] - self.shared).to(device)
        for layer, block in enumerate(stack.blocks):
            x = stack.block(
                layer, x, rotary, partial(self._attend, places, groups, biases[block.window]), edit
            )
        return x[:, 0]

    def _attend(
        self,
        places: tuple[Tensor, Tensor],
        groups: list,
        bias: Tensor,
        layer: int,
        q: Tensor,
        k: Tensor,
        v: Tensor,
    ) -> Tensor:
        block, (slot, at), shared = self.stack.blocks[layer], places, self.shared
        keys, values = self.own[layer, :, : len(q), :, : bias.shape[-1] - shared]
        keys[slot, :, at], values[slot, :, at] = k[:, 0], v[:, 0]
        q = (q[:, 0] * block.scale).unflatten(1, (self.stack.kv_heads, -1))  # [batch, kv_head, group, d_head]
        scores = q.new_empty(*q.shape[:-1], bias.shape[-1])
        scores[..., shared:] = q @ keys.mT
        for rows, opening in groups:
            scores[rows, :, :, :shared] = torch.einsum("bhgd,khd->bhgk", q[rows], opening[layer, 0])
        pattern = block.pattern(scores, bias)
        z = pattern[..., shared:] @ values
        for rows, opening in groups:
            z[rows] += torch.einsum("bhgk,khd->bhgd", pattern[rows, :, :, :shared], opening[layer, 1])
        return z.flatten(1, 2)[:, None]
