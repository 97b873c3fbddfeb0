"""Run rows through a model under one or more interventions, by the fastest pass that is exact for it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from workbench.checks import check_count
from workbench.hooks import as_intervention
from workbench.model.classes import Model, check_model, device_of, in_blocks, logit_blocks, logits
from workbench.model.rows import Row
from workbench.passes import cached_pass, plain_pass, tree_pass
from workbench.passes.families import stack_of
from workbench.passes.schedule import Points, Readout, Variants, by_gates, read_numbers
from workbench.passes.tree_pass import Prefix
from workbench.progress import Stage

T = TypeVar("T")

CPU_TOKENS = 768  # tokens in a batch; on a CPU, more only spill out of its caches
GPU_TOKENS = 4096
CPU_LOGITS = 2**22  # logits held at once
GPU_LOGITS = 2**26


def check_variants(model: Model, variants: Sequence[Any], chat: bool | None = None) -> list[Any]:
    """Each variant as an intervention that fits the model, or None. `chat` is the format of their use."""
    check_model(model)
    converted = [None if variant is None else as_intervention(variant) for variant in variants]
    for variant in filter(None, converted):
        variant.check(model)
        names = model.hook_dict
        for where, _ in (variant.picked() or variant).hooks_at(None):
            if isinstance(where, str) and where not in names:
                raise ValueError(f"The model has no hook point {where!r}; model.hook_dict lists them.")
        if chat is not None:
            variant.warn_of_format(chat)
    return converted


def retry_on_oom(model: Model, work: Callable[[int], T], batch_tokens: int | None = None) -> T:
    """Call `work(tokens per batch)`, and again with half as many whenever the GPU runs out of memory."""
    if batch_tokens is not None:
        check_count("batch_tokens", batch_tokens)
    budget = batch_tokens or (CPU_TOKENS if device_of(model).type == "cpu" else GPU_TOKENS)
    while budget > 1:
        with suppress(torch.OutOfMemoryError):
            return work(budget)
        budget //= 2
        torch.cuda.empty_cache()
    return work(1)


def read(
    model: Model,
    rows: Sequence[Row],
    variants: Variants,
    budget: int,
    *,
    sites: Sequence[str] = (),
    prefix: Prefix | None = None,
    progress: str | None = None,
) -> Iterator[Readout]:
    """Each read position's final residual and its activations at `sites`, batch by batch, in no set order."""
    points, numbers = Points(model), read_numbers(rows)

    def readouts(rows: list[Row], variants: Variants) -> Iterator[Readout]:
        shared = [number for number, variant in enumerate(variants) if points.can_share(variant, sites)]
        stack = stack_of(model, points, max(row.read.stop for row in rows)) if shared else None
        if stack:
            for each in tree_pass.read(stack, rows, [variants[at] for at in shared], sites, budget, prefix):
                yield replace(each, variant=shared[each.variant])
        for number, variant in enumerate(variants):
            if number not in shared:
                for row, reads in zip(rows, read_numbers(rows), strict=True):
                    found = plain_pass.read(model, points, row, variant, sites)
                    yield Readout(number, reads, torch.arange(len(reads)), *found)
            elif not stack:
                yield from cached_pass.read(model, rows, variant, number, sites, budget)

    with Stage(progress, total=len(variants) * sum(map(len, numbers))) as bar:
        for alike, acting in by_gates(model, rows, variants):
            reads = torch.cat([numbers[row] for row in alike])
            for readout in readouts([rows[row] for row in alike], acting):
                yield replace(readout, reads=reads[readout.reads])
                bar.update(len(readout.reads))


def states(
    model: Model,
    rows: Sequence[Row],
    variants: Variants = (None,),
    sites: Sequence[str] = (),
    prefix: Prefix | None = None,
) -> list[tuple[Float[Tensor, "read d_model"], dict[str, Float[Tensor, "read ..."]]]]:
    """For each variant, the final residual and the activations at `sites`, for all rows' reads in order.

    `classes.logits` takes the residual. If a hook may change the logits alone, they are joined to its end.
    """
    reading = partial(read, model, rows, variants, sites=sites, prefix=prefix)
    readouts = retry_on_oom(model, lambda budget: list(reading(budget)))
    if len({each.final.shape[-1] for each in readouts}) > 1:  # all variants get one width
        for each in readouts:
            scores = logits(model, each.final)
            each.final = torch.cat([each.final[:, : model.cfg.d_model].to(scores), scores], dim=-1)
    found = []
    for number in range(len(variants)):
        own = [each for each in readouts if each.variant == number]
        order = torch.cat([each.reads for each in own]).argsort()
        at = {site: torch.cat([each.captured[site][each.tokens] for each in own])[order] for site in sites}
        found.append((torch.cat([each.final[each.tokens] for each in own])[order], at))
    return found


def logit_rows(model: Model) -> int:
    """How many positions' logits to hold at once."""
    return max(16, (CPU_LOGITS if device_of(model).type == "cpu" else GPU_LOGITS) // model.cfg.d_vocab)


def logprobs(
    model: Model,
    rows: Sequence[Row],
    variants: Variants,
    *,
    batch_tokens: int | None = None,
    prefix: Prefix | None = None,
    progress: str | None = None,
) -> Float[Tensor, "variant row"]:
    """Each row's summed log-probability of the tokens that follow its read positions. Differentiable."""
    following = [row.ids[row.read.start + 1 : row.read.stop + 1] for row in rows]
    targets = torch.from_numpy(np.concatenate(following))
    row_of_read = torch.repeat_interleave(torch.tensor([len(row.read) for row in rows]))

    def work(budget: int) -> Tensor:
        per_token = torch.zeros(len(variants), len(targets), dtype=torch.float64)
        for readout in read(model, rows, variants, budget, prefix=prefix, progress=progress):
            per_token[readout.variant, readout.reads] = read_logprobs(model, readout, targets[readout.reads])
        return torch.zeros(len(variants), len(rows), dtype=torch.float64).index_add(1, row_of_read, per_token)

    return check_finite(retry_on_oom(model, work, batch_tokens))


def read_logprobs(model: Model, readout: Readout, targets: Int[Tensor, " read"]) -> Float[Tensor, " read"]:
    """The log-probability of one target after each of the readout's reads, in float64 on the CPU."""
    final, found = readout.final, torch.zeros(len(targets), dtype=torch.float64)
    chunk = len(final) if in_blocks(model, final) else logit_rows(model)
    for number, hidden in enumerate(final.split(chunk)):
        here = readout.tokens // chunk == number
        tokens, left, totals, chosen = readout.tokens[here] % chunk, targets[here].long(), [], []
        for block in logit_blocks(model, hidden):
            tokens, left, words = tokens.to(block.device), left.to(block.device), block.shape[-1]
            totals.append(block.logsumexp(dim=-1))
            chosen.append(torch.where(left // words == 0, block[tokens, left % words], 0))
            left = left - words
        total = torch.stack(totals).logsumexp(dim=0)
        found[here] = (torch.stack(chosen).sum(dim=0) - total[tokens]).cpu().double()
    return found


def check_finite(values: Tensor) -> Tensor:
    if not values.isfinite().all():
        raise ValueError(
            "The model gave NaN or infinite values; check its weights, weaken the intervention, "
            "or load it in float32 or bfloat16."
        )
    return values
