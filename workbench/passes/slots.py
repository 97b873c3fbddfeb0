"""Continuous batching on the tree pass: a batch of slots, each refilled as soon as its draft is done.

The prefix that all prompts share has its keys and values once, and all rows attend to it in one product.
"""

from collections.abc import Callable, Iterator
from itertools import islice

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from workbench.model.rows import common_length
from workbench.passes import tree_pass
from workbench.passes.schedule import LEVELS, Draft, Schedule, Steps
from workbench.passes.stack import Stack

KEPT_PER_BUDGET = 10  # the slots hold the keys and values of this many times a batch's tokens
BUDGET_PER_SLOT = 5  # every slot has a row of logits, so there are fewer slots than a batch has tokens
LEAST_PREFILL = 128  # tokens; smaller products are slow


def decode(stack: Stack, drafts: list[list[Draft]], new_tokens: int, budget: int) -> Steps:
    """Continue `drafts`, which are listed by variant and then by prompt."""
    variants = [own[0].variant for own in drafts]
    schedule = Schedule(variants)
    # A prompt's last token is its first step, which the variants then take in one batch.
    codes = [schedule.codes(draft.row)[:-1] for draft in drafts[0]]
    shared = min(common_length(codes[0], code) for code in codes)
    copies = len(variants) if (codes[0][:shared] % LEVELS).any() else 1  # of the prefix, if it is steered
    prefill_budget = max(budget // copies, min(budget, LEAST_PREFILL))
    widths = {row: len(code) - shared + new_tokens for row, code in enumerate(codes)}
    while widths:
        # Slots have one width, so a long prompt is kept from those of under half its size.
        width = max(widths.values())
        rows = [row for row, own in widths.items() if 2 * own >= width]
        widths = {row: own for row, own in widths.items() if 2 * own < width}
        count = min(KEPT_PER_BUDGET * budget // width, budget // BUDGET_PER_SLOT, len(rows) * len(variants))
        slots = Slots(stack, schedule, max(1, count), width, copies, shared)
        found = tree_pass.prefill(stack, [codes[row] for row in rows], variants, prefill_budget)
        waiting = ((drafts[number][rows[row]], number % copies, past) for row, number, past in found)
        while slots.refill(waiting):
            yield slots.drafts, slots.step()
        del slots  # before the next ones take their memory


class Slots:
    """Keys and values for `count` drafts of up to `width` tokens, after `copies` of a `shared` prefix."""

    def __init__(self, stack: Stack, schedule: Schedule, count: int, width: int, copies: int, shared: int):
        self.stack, self.schedule, self.shared = stack, schedule, shared
        self.own = stack.like.new_zeros(len(stack.blocks), 2, count, stack.kv_heads, width, stack.d_head)
        self.prefixes = self.own.new_zeros(len(stack.blocks), 2, copies, stack.kv_heads, shared, stack.d_head)
        self.drafts: list[Draft] = []
        self.copy_of: dict[Draft, int] = {}

    def refill(self, waiting: Iterator[tuple[Draft, int, Callable[[int], Tensor]]]) -> bool:
        """Give the slots of finished drafts to waiting ones, and close the gaps. False once none is open."""
        free = [slot for slot, draft in enumerate(self.drafts) if draft.done]
        free += range(len(self.drafts), self.own.shape[2])
        for draft, copy, past_from in islice(waiting, len(free)):
            if copy not in self.copy_of.values():
                self.prefixes[:, :, copy] = past_from(0)[..., : self.shared, :]
            slot, past = free.pop(0), past_from(self.shared)
            self.drafts[slot : slot + 1], self.copy_of[draft] = [draft], copy
            self.own[:, :, slot, :, : past.shape[3]] = past
        for slot in reversed([slot for slot in free if slot < len(self.drafts)]):
            last = self.drafts.pop()
            if slot < len(self.drafts):
                self.drafts[slot], self.own[:, :, slot] = last, self.own[:, :, len(self.drafts)]
        return bool(self.drafts)

    def step(self) -> Float[Tensor, "draft d_model"]:
        stack, drafts, shared = self.stack, self.drafts, self.shared
        positions = torch.tensor([[len(draft.row.ids) + len(draft.written) - 1] for draft in drafts])
        x, rotary = stack.embed(torch.tensor([[draft.last] for draft in drafts]), positions)
        edits, length = stack.edits(self.schedule.draft_hooks(drafts)), int(positions.max()) + 1
        behind, biases = (positions - torch.arange(length))[:, None, None], {}
        for window in {block.window for block in stack.blocks}:
            biases[window] = torch.where((behind >= 0) & (behind < (window or length)), 0.0, -torch.inf).to(x)
        slot, at = torch.arange(len(drafts), device=x.device), (positions[:, 0] - shared).to(x.device)
        # The drafts of each copy of the prefix sit together, in as many seats as the fullest copy needs.
        copy = np.array([self.copy_of[draft] for draft in drafts])
        rank, seats = np.tril(copy == copy[:, None], -1).sum(axis=1), int(np.bincount(copy).max())
        seat = torch.from_numpy(copy * seats + rank).to(x.device)

        def by_copy(rows: Tensor, matrices: Tensor) -> Tensor:
            """Each draft's rows times its own copy's matrices, in one call that copies no matrix."""
            seated = rows.new_zeros(len(matrices) * seats, *rows.shape[1:]).index_copy_(0, seat, rows)
            found = torch.einsum("cshgm,chmn->cshgn", seated.unflatten(0, (len(matrices), seats)), matrices)
            return found.flatten(0, 1).index_select(0, seat)

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            block, (prefix_keys, prefix_values) = stack.blocks[layer], self.prefixes[layer]
            self.own[layer][:, slot, :, at] = torch.cat([k, v], dim=1)
            keys, values = self.own[layer, :, : len(drafts), :, : length - shared]
            queries = (q[:, 0] * block.scale).unflatten(1, (stack.kv_heads, -1))
            scores = torch.cat([by_copy(queries, prefix_keys.mT), queries @ keys.mT], dim=-1)
            to_prefix, to_own = block.pattern(scores, biases[block.window]).tensor_split([shared], dim=-1)
            return (by_copy(to_prefix, prefix_values) + to_own @ values).reshape(q.shape)

        for layer in range(len(stack.blocks)):
            x = stack.run(layer, x, rotary, attend, edits, None)
        return x[:, 0]
