"""Continuous batching on the tree pass: a batch of slots, each refilled as soon as its draft is done.

The prefix that all prompts share has its keys and values once, and all rows attend to it in one product.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from workbench.model.rows import common_length
from workbench.passes import tree_pass
from workbench.passes.edits import Edits
from workbench.passes.schedule import LEVELS, Draft, Schedule, Steps
from workbench.passes.stack import Stack

KEPT_PER_BUDGET = 10  # the slots hold the keys and values of this many times a batch's tokens
BUDGET_PER_SLOT = 5  # every slot has a row of logits, so there are fewer slots than a batch has tokens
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
        most = min(KEPT_PER_BUDGET * budget // width, budget // BUDGET_PER_SLOT)
        slots = Slots(stack, schedule, max(1, min(most, len(rows) * len(variants))), shared, width)
        found = tree_pass.prefill(stack, [codes[row] for row in rows], variants, shared, prefill_budget)
        waiting = ((drafts[number][rows[row]], prefix, past) for row, number, prefix, past in found)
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


@dataclass(frozen=True)
class Grouping:
    """Brings together the query heads that attend to one key head of one prefix."""

    gather: Int[Tensor, " prefix_kv_head_most"]
    back: Int[Tensor, " draft_kv_head"]

    @classmethod
    def of(cls, owners: Sequence[int], prefixes: int, kv_heads: int, device: torch.device) -> "Grouping":
        """`owners` has each draft's prefix. Smaller groups are padded to the size of the largest."""
        owner, member = torch.tensor(owners), torch.nn.functional.one_hot(torch.tensor(owners), prefixes)
        rank, most = (member.cumsum(dim=0) * member).sum(dim=1) - 1, int(member.sum(dim=0).max())
        back = ((owner[:, None] * kv_heads + torch.arange(kv_heads)) * most + rank[:, None]).flatten()
        gather = back.new_zeros(prefixes * kv_heads * most).index_copy(0, back, torch.arange(len(back)))
        return cls(gather.to(device), back.to(device))

    def product(
        self, x: Float[Tensor, "draft_kv_head group n"], matrices: Float[Tensor, "prefix_kv_head n m"]
    ) -> Float[Tensor, "draft_kv_head group m"]:
        """Each row of `x` times its own prefix's matrix, in one call that copies no matrix."""
        found = torch.bmm(x.index_select(0, self.gather).view(len(matrices), -1, x.shape[-1]), matrices)
        return found.view(len(self.gather), x.shape[1], -1).index_select(0, self.back)


class Slots:
    """Keys and values for `count` drafts: `shared` tokens of prefix, and up to `width` of their own."""

    def __init__(self, stack: Stack, schedule: Schedule, count: int, shared: int, width: int) -> None:
        self.stack, self.schedule, self.shared = stack, schedule, shared
        self.own = stack.like.new_zeros(len(stack.blocks), 2, count, stack.kv_heads, width, stack.d_head)
        self.prefixes = stack.like.new_zeros(len(stack.blocks), 2, 0, shared, stack.d_head)
        self.known: dict[Tensor, int] = {}  # each prefix's number; tensors are looked up by identity
        self.drafts: list[Draft] = []
        self.owners: list[int] = []

    def refill(self, waiting: Iterator[tuple[Draft, Tensor, Tensor]]) -> bool:
        """Give the slots of finished drafts to waiting ones, and close the gaps. False once none is open."""
        free = [slot for slot, draft in enumerate(self.drafts) if draft.done]
        free += range(len(self.drafts), self.own.shape[2])
        for draft, prefix, past in islice(waiting, len(free)):
            if prefix not in self.known:
                self.known[prefix] = len(self.known)
                self.prefixes = torch.cat([self.prefixes, prefix.transpose(2, 3)], dim=2)
            slot = free.pop(0)
            self.drafts[slot : slot + 1], self.owners[slot : slot + 1] = [draft], [self.known[prefix]]
            self.own[:, :, slot, :, : past.shape[2]] = past.transpose(2, 3)
        for slot in reversed([slot for slot in free if slot < len(self.drafts)]):
            draft, owner = self.drafts.pop(), self.owners.pop()
            if slot < len(self.drafts):
                self.drafts[slot], self.owners[slot] = draft, owner
                self.own[:, :, slot] = self.own[:, :, len(self.drafts)]
        return bool(self.drafts)

    def step(self) -> Float[Tensor, "draft d_model"]:
        """Run every draft's last token."""
        stack, drafts = self.stack, self.drafts
        steps = np.array([[len(draft.written)] for draft in drafts])
        positions = torch.from_numpy(steps + np.array([[len(draft.row.ids) - 1] for draft in drafts]))
        x, rotary = stack.embed(torch.tensor([[draft.last] for draft in drafts]), positions)
        hooks = self.schedule.draft_hooks(drafts, torch.from_numpy(self.schedule.levels(steps)))
        edit = Edits(stack.points, hooks)

        at = positions.repeat_interleave(stack.kv_heads)  # from here on, a row is one key head of one draft
        behind = (at[:, None] - torch.arange(int(at.max()) + 1))[:, None]
        biases = {}
        for window in {block.window for block in stack.blocks}:
            seen = (behind >= 0) & (behind < (window or behind.shape[-1]))
            biases[window] = torch.where(seen, 0.0, -torch.inf).to(x)
        places = (torch.arange(len(at)) * self.own.shape[4] + at - self.shared).to(x.device)
        grouping = Grouping.of(self.owners, len(self.known), stack.kv_heads, x.device)
        for layer, block in enumerate(stack.blocks):
            attend = partial(self._attend, places, grouping, biases[block.window])
            x = stack.block(layer, x, rotary, attend, edit)
        return x[:, 0]

    def _attend(
        self, places: Tensor, grouping: Grouping, bias: Tensor, layer: int, q: Tensor, k: Tensor, v: Tensor
    ) -> Tensor:
        block, own, rows, d_head = self.stack.blocks[layer], self.own[layer], len(places), q.shape[-1]
        own.view(2, -1, d_head).index_copy_(1, places, torch.stack([k, v]).view(2, rows, d_head))
        keys, values = own.flatten(1, 2)[:, :rows, : bias.shape[-1] - self.shared].unbind()
        queries = (q * block.scale).reshape(rows, -1, d_head)
        scores = torch.bmm(queries, keys.mT)
        if not self.shared:
            return torch.bmm(block.pattern(scores, bias), values).view(q.shape)
        prefix_keys, prefix_values = self.prefixes[layer].unbind()
        pattern = block.pattern(torch.cat([grouping.product(queries, prefix_keys.mT), scores], dim=-1), bias)
        to_prefix, to_own = pattern.tensor_split([self.shared], dim=-1)
        return torch.baddbmm(grouping.product(to_prefix, prefix_values), to_own, values).view(q.shape)
