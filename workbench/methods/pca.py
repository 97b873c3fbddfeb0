"""repeng's control vectors: in each block, the main axis along which contrast pairs differ."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Unpack

import torch
from jaxtyping import Float
from torch import Tensor

from workbench.checks import checked_layers
from workbench.data import Prompt, Questions, Shorthand
from workbench.evaluate.choices import answer_rows
from workbench.evaluate.drift import Text
from workbench.hooks import Addition, Combined
from workbench.methods.contract import check_strength, with_strength
from workbench.methods.elicit import reply_prompt
from workbench.model.chat import fingerprint
from workbench.model.classes import Model, check_model
from workbench.model.examples import own_tokens
from workbench.model.identity import provenance
from workbench.passes.capture import capture

DEPTHS = (0.5, 0.88)  # its examples steer after blocks 15 to 27 of 32
PREFIXES = 16


def pca_vectors(
    model: Model,
    pairs: Questions,
    *,
    layers: Sequence[int] | None = None,
    centred: bool = False,
    alpha: float | None = None,
    kl: float | None = None,
    text: Text | None = None,
    prompt: Prompt | None = None,
    **shorthand: Unpack[Shorthand],
) -> Combined:
    """Add a unit vector in each of several blocks: the first principal axis of true minus false activations.

    Each question's best answer is paired with its first false one, cut after each of their first 16 tokens.

    Args:
        model: a TransformerLens model.
        pairs: contrast pairs or questions.
        layers: the blocks at whose input the vectors are added. By default from 50% to 88% of the way up.
        centred: take the mean difference off first, as repeng's `pca_diff` does, so that only its variation
            is found. By default it stays in, as in `pca_center`.
        alpha: the strength, as the length of each vector.
        kl: the strength instead as its cost on `text`, in nats per token. With neither, it is 0.4.
        text: what the KL is measured on. By default the model's own "replies" in chat, and otherwise "prose".
        prompt: the format. By default chat, if the model has a template.
        **shorthand: `primer=`, `chat=` or `system=`, which set those fields of `prompt`.
    """
    check_model(model)
    check_strength(alpha, kl)
    prompt, depth = reply_prompt(model, prompt, **shorthand), model.cfg.n_layers
    if layers is None:
        layers = range(min(round(DEPTHS[0] * depth), depth - 1), min(round(DEPTHS[1] * depth) + 1, depth))
    layers = checked_layers(layers, depth)
    rows, frame = answer_rows(model, pairs, prompt), pairs.frame.reset_index(drop=True)
    best = frame[frame["best"]].drop_duplicates("id").sort_values("id").index
    worse = frame[frame["label"] == 0].drop_duplicates("id").sort_values("id").index
    rows = [replace(rows[at], read=own_tokens(rows[at]).read[:PREFIXES]) for at in [*best, *worse]]
    found = capture(model, rows, "resid", layers)
    sides = zip(found[: len(best)], found[len(best) :], strict=True)
    differences = torch.cat([true[: len(false)].float() - false[: len(true)] for true, false in sides])
    if not differences.any():
        raise ValueError("The true and the false answers begin alike; give pairs that differ sooner.")
    record = provenance(model, pairs, method="pca_vectors", layers=layers, centred=centred, **prompt.record())
    made: dict[str, Any] = {
        "prompt": prompt,
        "seen": sorted({*map(fingerprint, frame["question"])}),
        "provenance": record,
    }
    parts = [
        Addition(principal_axis(differences[:, number, 0], centred), layer, **made)
        for number, layer in enumerate(layers)
    ]
    unit = Combined(parts, provenance=record)
    return with_strength(model, unit, alpha, kl, text or ("replies" if prompt.chat else "prose"))


def principal_axis(differences: Float[Tensor, "pair d_model"], centred: bool) -> Float[Tensor, " d_model"]:
    """Signed so that most pairs have their true side further along it."""
    axis = torch.linalg.svd(differences - differences.mean(dim=0) * centred, full_matrices=False).Vh[0]
    return axis if (differences @ axis).sign().sum() >= 0 else -axis
