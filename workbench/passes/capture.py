"""Activations at any site, from one pass."""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from workbench.checks import check_count, check_type, checked_heads
from workbench.data import Prompt, Questions, Shorthand, Statements
from workbench.hooks import Intervention, site_name
from workbench.model.chat import fingerprint
from workbench.model.classes import Model, check_model, context_length, hooked_modules
from workbench.model.examples import lower, own_tokens, text_rows
from workbench.model.identity import provenance
from workbench.model.rows import Row
from workbench.model.tokens import Messages, listed, tokenizer_of
from workbench.origin import check_origin
from workbench.passes.run import check_finite, check_variants, read, retry_on_oom
from workbench.probes import Activations, Slab
from workbench.probes.slab import STORED_AS, check_replaceable

WINDOW = 8
PROMPT_WINDOW = 32  # texts with no labels are kept whole up to here, for means by position

Examples = Questions | Statements | Sequence[str | Messages]
Values = Float[Tensor, "token layer unit width"]
"""One row's activations, in the model's dtype, on the CPU. Outside the heads, a layer has one unit."""


def collect(
    model: Model,
    data: Examples,
    *,
    site: str = "heads",
    intervention: Intervention | None = None,
    window: int | None = None,
    prompt: Prompt | None = None,
    follow_up: bool = False,
    batch_tokens: int | None = None,
    path: Path | None = None,
    **shorthand: Unpack[Shorthand],
) -> Activations:
    """Every layer's activations at the last tokens of each answer, statement or text.

    Args:
        model: a TransformerLens model.
        data: questions, statements, or a list of texts or conversations with no labels.
        site: "heads" (`hook_z`), "resid" (each block's input), "attn" or "mlp" (their outputs).
        intervention: read the model under this, from its start on. A statement or a text counts as an
            answer, so a start of "last" covers all of it.
        window: how many last tokens are kept, which is the largest tau or rho that can be used. By
            default 8, and of longer texts with no labels up to 32.
        prompt: the format of the questions.
        follow_up: read a further question after each answer, where the papers' code measures sigma.
        batch_tokens: tokens in a batch. The default suits the device.
        path: a .npy file to keep the values in, as float32. It must be new, or hold activations. Past 1 GB
            they go into a temporary one anyway.
        **shorthand: `primer=`, `chat=` or `system=`, which set those fields of `prompt`.
    """
    check_model(model)
    if window is not None:
        check_count("window", window)
        if window > (context := context_length(model)):
            raise ValueError(f"window={window} is more than the model's context of {context}; give fewer.")
    if path is not None:
        check_replaceable(Path(path))
    dtype = dtype_of(model) if path is None else torch.float32  # which NumPy can read
    prompt = Prompt.of(prompt, **shorthand)
    return collect_into(path, dtype, model, data, site, window, prompt, follow_up, batch_tokens, intervention)


def dtype_of(model: Model) -> torch.dtype:
    dtype = next(model.embed.parameters()).dtype
    return dtype if dtype in STORED_AS else torch.float32


def collect_into(
    path: Path | None,
    dtype: torch.dtype,
    model: Model,
    data: Examples,
    site: str,
    window: int | None,
    prompt: Prompt,
    follow_up: bool = False,
    batch_tokens: int | None = None,
    intervention: Intervention | None = None,
) -> Activations:
    shape = site_shape(model, site)
    [intervention] = check_variants(model, [intervention], prompt.chat)
    examples, rows = _lowered(model, data, prompt, follow_up)
    lengths = [len(row.read) for row in rows]
    if window is None:
        window = WINDOW if "label" in examples else min(max(WINDOW, *lengths), PROMPT_WINDOW)
    # The Random Peek token follows the text, so that it does not depend on the other examples.
    peeks = [zlib.crc32(row.ids.tobytes()) % len(row.read) for row in rows]
    rows = [replace(row, read=row.read[-max(window, at + 1) :]) for row, at in zip(rows, peeks, strict=True)]

    def keep(numbers: list[int], found: list[Values]) -> None:
        slots = found[0].new_zeros(len(numbers), window + 1, *shape)
        for own, number, values in zip(slots, numbers, found, strict=True):
            own[: min(window, len(values))] = values[-window:].flip(0)
            own[window] = values[-1 - peeks[number]]
        for layer in range(shape[0]):
            slab.write(layer, numbers, slots[:, :, layer])

    with Slab.filling((shape[0], len(rows), window + 1, *shape[1:]), path, dtype) as slab:
        stream(model, rows, site, range(shape[0]), keep, batch_tokens, intervention)
    changes = [repr(intervention)] if intervention else []
    changes += ["hooks left on the model"] if hooked_modules(model) else []
    fields: dict[str, Any] = {"site": site, "window": window, "follow_up": follow_up}
    fields |= {"intervention": " and ".join(changes)} if changes else {}
    record = provenance(model, data if "label" in examples else None, **fields, **prompt.record())
    asked = [fingerprint(row.asked or "") for row in rows]
    examples = examples.assign(length=lengths, row=np.arange(len(rows)), asked=asked)
    return Activations(slab, examples, record, prompt=prompt, **fields)


def _lowered(model: Model, data: Examples, prompt: Prompt, follow_up: bool) -> tuple[pd.DataFrame, list[Row]]:
    """A table of the examples, and rows that read their own tokens."""
    if isinstance(data, Questions | Statements):
        examples, rows = lower(model, data, prompt, follow_up=follow_up)
        return examples, [own_tokens(row) for row in rows]
    if isinstance(data, str | Path) or "label" in getattr(data, "columns", ()):
        raise ValueError(
            f"Got a {type(data).__name__}; read it with wb.read_questions or wb.read_statements, "
            "or give a list of texts."
        )
    given = listed(data)
    texts = pd.Series([each if isinstance(each, str) else each[-1]["content"] for each in given])
    examples = pd.DataFrame({"id": texts.index, "group": texts.factorize()[0], "text": texts})
    return examples, text_rows(model, given, prompt)


def token_activations(
    model: Model,
    data: Questions | Statements | str | Sequence[str],
    layer: int,
    head: int = 0,
    *,
    site: str = "heads",
    prompt: Prompt | None = None,
    **shorthand: Unpack[Shorthand],
) -> list[tuple[list[str], Float[Tensor, "token width"]]]:
    """For each answer, statement or text, its tokens as text and one unit's activation at each of them.

    Args:
        model: a TransformerLens model.
        data: questions, statements, or one or more texts with no label.
        layer: the block, counted from 0, or from the end if negative.
        head: the head in that block. The other sites have only unit 0.
        site: "heads", "resid", "attn" or "mlp", as in `collect`.
        prompt: the format of the questions or texts.
        **shorthand: `primer=`, `chat=` or `system=`, which set those fields of `prompt`.
    """
    check_model(model)
    [(layer, head)] = checked_heads([(layer, head)], *site_shape(model, site)[:2])
    rows = text_rows(model, data, Prompt.of(prompt, **shorthand))
    found, decode = capture(model, rows, site, [layer]), tokenizer_of(model).decode
    return [
        ([decode([row.ids[at]]) for at in row.read], values[:, 0, head].float())
        for row, values in zip(rows, found, strict=True)
    ]


def site_shape(model: Model, site: str) -> tuple[int, int, int]:
    """(layers, units in a layer, their width)."""
    site_name(site, 0)  # refuses an unknown one
    cfg = model.cfg
    return (cfg.n_layers, cfg.n_heads, cfg.d_head) if site == "heads" else (cfg.n_layers, 1, cfg.d_model)


def capture(
    model: Model,
    rows: Sequence[Row],
    site: str,
    layers: Sequence[int],
    pool: Callable[[Values], Tensor] = torch.clone,
) -> list[Tensor]:
    """For each row, `pool` of its activations at its read positions. Only what `pool` gives is kept."""
    pooled: dict[int, Tensor] = {}

    def keep(numbers: list[int], found: list[Values]) -> None:
        pooled.update(zip(numbers, map(pool, found), strict=True))

    stream(model, rows, site, layers, keep)
    return [pooled[number] for number in range(len(rows))]


@torch.no_grad()
def stream(
    model: Model,
    rows: Sequence[Row],
    site: str,
    layers: Sequence[int],
    keep: Callable[[list[int], list[Values]], None],
    batch_tokens: int | None = None,
    intervention: Intervention | None = None,
) -> None:
    """Call `keep` with rows' numbers and activations as they are complete, and again after an OOM restart."""
    names = [site_name(site, layer) for layer in layers]
    inner = [name for name, layer in zip(names, layers, strict=True) if layer < model.cfg.n_layers]
    owners = [(number, at) for number, row in enumerate(rows) for at in range(len(row.read))]

    def work(budget: int) -> None:
        waiting: dict[int, dict[int, Tensor]] = {}
        for readout in read(model, rows, [intervention], budget, sites=inner, progress="Reading activations"):
            hidden = check_finite(readout.final[:, : model.cfg.d_model])  # for the layer after the last
            values = torch.stack([readout.captured.get(name, hidden).cpu() for name in names], dim=1)
            values = values.reshape(len(values), len(names), *site_shape(model, site)[1:])
            for which, token in zip(readout.reads.tolist(), readout.tokens.tolist(), strict=True):
                number, at = owners[which]
                waiting.setdefault(number, {})[at] = values[token].clone()  # a view would keep its batch
            complete = [number for number, own in waiting.items() if len(own) == len(rows[number].read)]
            if done := [waiting.pop(number) for number in complete]:
                keep(complete, [torch.stack([own[at] for at in range(len(own))]) for own in done])

    retry_on_oom(model, work, batch_tokens)


def check_activations(model: Model, activations: Activations) -> None:
    check_model(model)
    check_type("activations", activations, Activations, "give the result of wb.collect(model, data)")
    if activations.site != "heads":
        raise ValueError(
            f"These activations are of the site {activations.site!r}, and this needs the heads'; "
            "collect them with site='heads', or use wb.mean_direction."
        )
    if activations.shape != site_shape(model, "heads"):
        raise ValueError("These activations come from another model, of another shape; collect them again.")
    check_origin(activations.provenance, model, "This set of activations")
