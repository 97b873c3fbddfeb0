"""The toy model, rewired so that its concept has rank 3."""

from functools import cache
from pathlib import Path
from unittest.mock import patch

import tiny

import workbench as wb
from workbench.planted import toy_weights as w

TAIL = [".", "other", "Answer:"]  # the roles of the last three tokens of the judge's prompt
DIMENSIONS = [60, 61, 62]


@cache
def rank_three():
    """Each of the last three tokens holds the verdict in its own dimension, and one head reads it there."""
    tokenizer = w.new_tokenizer()
    with patch.object(w, "D_MLP", 3 * w.D_MLP):
        model = w.build(tokenizer, 0)
    layers, mlp = model.model.layers, model.model.layers[0].mlp
    gate, up, down = mlp.gate_proj.weight, mlp.up_proj.weight, mlp.down_proj.weight.T
    gates, gain, signs = (
        gate[: w.D_MLP].clone(),
        w.LEVEL * up[0, w.CONSTANT],
        down[: w.D_MLP, w.VERDICT].clone(),
    )
    up.zero_(), down.zero_()
    for number, (role, dimension) in enumerate(zip(TAIL, DIMENSIONS, strict=True)):
        own = slice(number * w.D_MLP, (number + 1) * w.D_MLP)
        gate[own], up[own, w.ROLE[role]], down[own, dimension] = gates, gain, signs
        head = w.Head(layers, 2, 5 + number)
        head.attend_to_latest(role)
        head.copy([dimension], [w.BELIEF])
        head.output[0] /= 3
    folder = Path(tiny.FOLDER.name) / "rank-three"
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return wb.load(folder)
