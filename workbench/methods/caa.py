"""Contrastive activation addition (Rimsky et al., arXiv:2312.06681) on the residual stream.

The vector is the mean, over questions, of the true answers' activations minus the false ones'. The authors
read one answer letter; our answers are whole sentences, so each is averaged over its tokens.
"""

from typing import Any, Unpack

import torch

from workbench.checks import checked_layer
from workbench.data import Prompt, Questions, Shorthand, Statements
from workbench.evaluate.drift import Text
from workbench.hooks import Addition
from workbench.methods.contract import check_strength, reading_prompt, with_strength
from workbench.model.chat import fingerprint
from workbench.model.classes import Model, check_model
from workbench.model.examples import lower, own_tokens
from workbench.model.identity import provenance
from workbench.passes.capture import capture

DEPTH = 0.42  # the authors steer after block 13 of 32


def checked_caa_settings(model: Model, settings: dict[str, Any]) -> dict[str, Any]:
    """Refuse a bad layer before any work. Returns the layer, whose default depends on the model."""
    layers, layer = model.cfg.n_layers, settings.get("layer")
    return {"layer": checked_layer(round(DEPTH * layers) if layer is None else layer, layers)}


def caa(
    model: Model,
    questions: Questions | Statements,
    *,
    layer: int | None = None,
    alpha: float | None = None,
    kl: float | None = None,
    text: Text = "prose",
    start: str = "last",
    prompt: Prompt | None = None,
    primed: bool = False,
    **shorthand: Unpack[Shorthand],
) -> Addition:
    """Add alpha times the contrast between true and false answers to the input of one block.

    Args:
        model: a TransformerLens model.
        questions: contrast pairs or questions. Labelled statements give the difference of their two means.
        layer: the block, counted from 0, or from the end if negative. By default 42% of the way up.
        alpha: the strength, in multiples of the contrast.
        kl: the strength instead as its cost on `text`, in nats per token. With neither, it is 0.4.
        text: ordinary text for the KL: a name, a path or a list of passages.
        start: the first steered position: "last", "c-2", "c+2" or "all".
        prompt: the format of the questions.
        primed: read the examples after the prompt's primer. By default it serves only to score them.
        **shorthand: `primer=`, `chat=` or `system=`, which set those fields of `prompt`.
    """
    check_model(model)
    check_strength(alpha, kl)
    layer = checked_caa_settings(model, {"layer": layer})["layer"]
    prompt = reading_prompt(Prompt.of(prompt, **shorthand), primed)
    examples, rows = lower(model, questions, prompt)
    if examples["label"].nunique() < 2:
        raise ValueError("The examples are all of one class; a contrast needs both true and false ones.")
    rows = [own_tokens(row) for row in rows]
    means = torch.stack(capture(model, rows, "resid", [layer], lambda x: x.double().mean(dim=0).flatten()))

    contrasts = examples["id"] if isinstance(questions, Questions) else examples["label"] * 0
    alike = examples.groupby([contrasts, "label"])["label"].transform("size")
    weights = torch.tensor(((2 * examples["label"] - 1) / alike / contrasts.nunique()).to_numpy())
    record = provenance(model, questions, method="caa", layer=layer, **prompt.record())
    seen = sorted({fingerprint(row.asked or "") for row in rows})
    unit = Addition(
        (weights @ means).float(), layer, start=start, prompt=prompt, seen=seen, provenance=record
    )
    return with_strength(model, unit, alpha, kl, text)
