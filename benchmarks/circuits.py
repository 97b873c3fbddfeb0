"""Exact head patching beside TransformerLens' own sweep, and a whole circuit. Both are IOI in GPT-2."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from timing import Setup, line, peak_gb, timed
from transformer_lens.patching import get_act_patch_attn_head_out_all_pos

import workbench as wb
from workbench.data.tasks import IOI_TEMPLATES

GPT2 = "openai-community/gpt2"


def tokens(model: Any, texts: Any) -> torch.Tensor:
    return model.to_tokens(list(texts), prepend_bos=False)


def margin(logits: torch.Tensor, answers: torch.Tensor) -> torch.Tensor:
    right, wrong = logits[:, -1].gather(1, answers).T
    return (right - wrong).mean()


@torch.no_grad()
def patching(setup: Setup) -> list[dict[str, Any]]:
    """The pairs have one template, so that the peer needs no padding. Each of its heads costs the same."""
    model, count, step = replace(setup, model=GPT2).ours(), setup.size(8, 1), len(IOI_TEMPLATES)
    true, false, answers = (each[::step] for each in wb.ioi_pairs(count * step))
    patch = partial(wb.patch, model, true, false, answers=answers, site="heads")
    patch(exact=False)  # warms up
    found, seconds = timed(patch)
    peak, heads = peak_gb(), found.effect.numel()

    sample = found.top()[: setup.size(6, 2)] + list(np.ndindex(found.effect.shape))[:: setup.size(8, heads)]
    metric = partial(margin, answers=torch.stack([tokens(model, pair)[:, 0] for pair in answers]))
    _, cache = model.run_with_cache(tokens(model, true))
    sweep = partial(get_act_patch_attn_head_out_all_pos, model, tokens(model, false), cache, metric)
    index = pd.DataFrame(sample, columns=["layer", "head"])
    patched, theirs = timed(lambda: sweep(index_axis_names=None, index_df=index))
    ours = [
        found.changes[:, layer, head].mean() + found.pairs["false_margin"].mean() for layer, head in sample
    ]
    size, gap = f"{count} pairs; peer on {len(sample)} of {heads} heads", setup.gap(ours, patched.cpu())
    theirs *= heads / len(sample)
    return [line("Head patching on GPT-2", size, "TransformerLens' sweep", seconds, theirs, gap, peak)]


@torch.no_grad()
def circuit(setup: Setup) -> list[dict[str, Any]]:
    """No peer finds a circuit this way, so plain hooks only check the share that it keeps."""
    model, (true, false, answers) = replace(setup, model=GPT2).ours(), wb.ioi_pairs(setup.size(32, 2))
    found, seconds = timed(lambda: wb.circuit(model, true, false, answers=answers))
    peak, totals = peak_gb(), torch.zeros(3)

    def swap(z: torch.Tensor, hook: Any, *, cache: Any, kept: list[tuple[int, int]]) -> torch.Tensor:
        own = torch.tensor([(hook.layer(), head) in kept for head in range(z.shape[2])], device=z.device)
        return torch.where(own[:, None], z, cache[hook.name])

    names, every = [f"blocks.{layer}.attn.hook_z" for layer in range(12)], list(np.ndindex(12, 12))
    for number in np.flatnonzero(found.pairs["held_out"]):
        _, cache = model.run_with_cache(tokens(model, [false[number]]))
        for at, kept in enumerate([every, [], found.heads]):
            hooks = [(name, partial(swap, cache=cache, kept=kept)) for name in names]
            logits = model.run_with_hooks(tokens(model, [true[number]]), fwd_hooks=hooks)
            totals[at] += margin(logits, tokens(model, answers[number]).T).item()
    whole, empty, own = totals
    gap, size = setup.gap(found.share, (own - empty) / (whole - empty)), f"{len(true)} pairs"
    return [line("A circuit in GPT-2", size, "plain hooks, not timed", seconds, math.nan, gap, peak)]
