"""Run rows through a model under one or more interventions, by the fastest pass that is exact for it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from workbench.checks import check_count
from workbench.hooks import Intervention, as_intervention
from workbench.model.classes import Model, check_model, device_of, in_blocks, logit_blocks, logits
from workbench.model.rows import Row
from workbench.passes import cached_pass, plain_pass, tree_pass
from workbench.passes.edits import Points
from workbench.passes.families import stack_of
from workbench.passes.gates import by_gates, gates_of
from workbench.passes.schedule import Readout, Variants
from workbench.passes.tree_pass import Prefix
from workbench.progress import Stage

T = TypeVar("T")

CPU_TOKENS = 768  # tokens in a batch; on a CPU, more only spill out of its caches
GPU_TOKENS = 4096
CPU_LOGITS = 2**22  # logits held at once
GPU_LOGITS = 2**26


def check_variants(
    model: Model, variants: Sequence[Any], chat: bool | None = None
) -> list[Intervention | None]:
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
    while True:
        try:
            return work(budget)
        except torch.OutOfMemoryError:
            if budget == 1:
                raise
        budget //= 2
        torch.cuda.empty_cache()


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
    if gates_of(variants):
        places = torch.arange(sum(len(row.read) for row in rows)).split([len(row.read) for row in rows])
        for numbers, acting in by_gates(model, rows, variants):
            own = [rows[number] for number in numbers]
            reads = torch.cat([places[number] for number in numbers])
            for readout in read(model, own, acting, budget, sites=sites, prefix=prefix, progress=progress):
                yield replace(readout, reads=reads[readout.reads])
        return
    points = Points(model)
    shared = [number for number, variant in enumerate(variants) if points.can_share(variant, sites)]

    def readouts() -> Iterator[Readout]:
        if sharing := [variants[number] for number in shared]:
            if stack := stack_of(model, points, max(row.read.stop for row in rows)):
                found = tree_pass.read(stack, rows, sharing, sites, budget, prefix)
            else:
                found = cached_pass.read(model, rows, sharing, sites, budget)
            yield from (replace(readout, variant=shared[readout.variant]) for readout in found)
        for number, variant in enumerate(variants):
            if number not in shared:
                yield from plain_pass.read(model, points, rows, variant, number, sites)

    total = len(variants) * sum(len(row.read) for row in rows)
    with Stage(progress, total=total) as bar:
        for readout in readouts():
            yield readout
            bar.update(len(readout.reads))


def states(
    model: Model, rows: Sequence[Row], variants: Variants = (None,), sites: Sequence[str] = ()
) -> list[tuple[Float[Tensor, "read d_model"], dict[str, Float[Tensor, "read ..."]]]]:
    """For each variant, the final residual and the activations at `sites`, for all rows' reads in order.

    `classes.logits` takes the residual. If a hook may change the logits alone, they are joined to its end.
    """

    def work(budget: int) -> list[tuple[Tensor, dict[str, Tensor]]]:
        readouts = list(read(model, rows, variants, budget, sites=sites))
        if any(each.logits is not None for each in readouts):  # all variants get one width
            readouts = [replace(each, logits=logits(model, each.final)) for each in readouts]
        return [
            _in_order([each for each in readouts if each.variant == number])
            for number in range(len(variants))
        ]

    return retry_on_oom(model, work)


def _in_order(readouts: list[Readout]) -> tuple[Tensor, dict[str, Tensor]]:
    order = torch.cat([each.reads for each in readouts]).argsort()
    captured = {
        site: torch.cat([each.captured[site][each.tokens] for each in readouts])[order]
        for site in readouts[0].captured
    }
    return torch.cat([each.final[each.tokens] for each in readouts])[order], captured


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
    targets = torch.from_numpy(
        np.concatenate([row.ids[row.read.start + 1 : row.read.stop + 1] for row in rows])
    )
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
        chosen = _logprobs_of(model, hidden, readout.tokens[here] % chunk, targets[here].long())
        found[here] = chosen.cpu().double()
    return found


def _logprobs_of(
    model: Model, hidden: Tensor, tokens: Int[Tensor, " read"], targets: Int[Tensor, " read"]
) -> Float[Tensor, " read"]:
    """The log-probability of each target after its token of `hidden`."""
    totals, chosen = [], []
    for block in logit_blocks(model, hidden):
        tokens, targets, words = tokens.to(block.device), targets.to(block.device), block.shape[-1]
        totals.append(block.logsumexp(dim=-1))
        chosen.append(torch.where(targets // words == 0, block[tokens, targets % words], 0))
        targets = targets - words
    return torch.stack(chosen).sum(dim=0) - torch.stack(totals).logsumexp(dim=0)[tokens]


def check_finite(values: Tensor) -> Tensor:
    """`values`, or a ValueError if they hold NaN or infinity."""
    if not values.isfinite().all():
        raise ValueError(
            "The model gave NaN or infinite values; check its weights, weaken the intervention, "
            "or load it in float32 or bfloat16."
        )
    return values
