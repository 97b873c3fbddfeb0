"""An ablation in a plain Hugging Face model's weights.

The residual stream is the sum of what the embeddings, the attention outputs and the MLP outputs write. An
ablation is linear, so projecting each writer's rows and bias, W - s (W v) v^T, projects all that it writes.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from workbench.hooks import Ablation, Addition, HeadShift
from workbench.model.sources import skeleton
from workbench.shipping import biases
from workbench.shipping.biases import Bakeable, Constant, cannot

NEGLIGIBLE = 1e-5  # as a share of a vector's length; float32's rounding is a hundred times less
ROWS_AT_ONCE = 4096  # a whole embedding in float64 would take gigabytes
NORM_AFTER = "a norm follows what its blocks write, and brings an ablated direction back"


def projected(
    rows: Float[Tensor, "... d_model"], ablations: Sequence[Ablation]
) -> Float[Tensor, "... d_model"]:
    """Vectors after each ablation's own hook, in float64."""
    result = rows.detach().cpu().double().reshape(1, -1, rows.shape[-1])
    for ablation in ablations:
        [(_, project)] = ablation.hooks()
        result = project(result, None).detach()
    return result.reshape(rows.shape)


def constants(config: Any, parts: Sequence[Bakeable]) -> list[Constant]:
    """What is left for the biases once the writers are projected. It reads no weights.

    An ablation of strength 1 also acts on the stream at every block's input. That must leave the projected
    writes alone, or no weights are exact. What it takes from an added vector is one more constant.
    """
    ablations = [part for part in parts if isinstance(part, Ablation)]
    found: list[Constant] = [part for part in parts if isinstance(part, HeadShift)]
    if not ablations:
        return found + [part for part in parts if isinstance(part, Addition)]
    model = skeleton(config)
    sizes = biases.outline(model).cfg
    for part in parts:
        part.check_shape(sizes)
    _projections(model)
    if hasattr(biases.blocks(model)[0], "post_feedforward_layernorm"):
        raise cannot(config, NORM_AFTER)
    full = [each for each in ablations if each.strength == 1]
    directions = torch.stack([each.vector.detach().cpu().double() for each in ablations])
    written = projected(directions / directions.norm(dim=1, keepdim=True), ablations)
    if (projected(written, full) - written).norm(dim=1).max() > NEGLIGIBLE:
        raise ValueError(
            "This sum cannot be baked exactly: one Ablation brings back part of another's direction, which "
            "the hooks remove again at every block; ablate orthogonal directions, such as a cone's basis or "
            "those that torch.linalg.qr gives for the same span."
        )
    longest = max(
        (float(part.vector.detach().norm()) for part in parts if isinstance(part, Addition)), default=0
    )
    added = torch.zeros(sizes.d_model, dtype=torch.float64)  # the constant that the stream carries
    for layer in range(sizes.n_layers):
        before = added
        for part in sorted(parts, key=lambda part: not getattr(part, "after", False)):  # as their hooks run
            if isinstance(part, Addition) and part.enters == layer:
                added = added + part.vector.detach().cpu().double()
            elif isinstance(part, Ablation) and (layer == 0 or part.strength == 1):
                added = projected(added, [part])
        if (added - before).norm() > NEGLIGIBLE * longest:
            found.append(Addition(added - before, layer))
    return found + [part for part in parts if isinstance(part, Addition) and part.enters == sizes.n_layers]


@torch.no_grad()
def project(plain: Any, ablations: Sequence[Ablation], tokens: Int[Tensor, "1 pos"]) -> None:
    """Change a model's weights in place, so that they hold the ablations. `tokens` serve a check."""
    if not ablations:
        return
    _check_writers(plain, ablations[0], tokens)
    weights: list[Tensor] = []
    for module in plain.get_decoder().modules():
        if isinstance(module, nn.Embedding) and module.embedding_dim == len(ablations[0].vector):
            module.weight = nn.Parameter(module.weight.clone())  # a tied unembedding keeps the old one
            weights.append(module.weight)  # of tokens, or of positions
    for projection in _projections(plain):
        weights += [biases.matrix(projection), *([] if projection.bias is None else [projection.bias[None]])]
    for weight in weights:
        for rows in weight.split(ROWS_AT_ONCE):
            rows.copy_(projected(rows, ablations))


def _projections(plain: Any) -> list[Any]:
    layers = range(len(biases.blocks(plain)))
    return [biases.output_projection(plain, layer, kind) for layer in layers for kind in biases.OUTPUTS]


def _check_writers(plain: Any, ablation: Ablation, tokens: Int[Tensor, "1 pos"]) -> None:
    """With a direction wholly removed from its input and its known writers, no block may put out any."""
    whole = Ablation(ablation.vector)

    def check(module: Any, inputs: tuple, output: Any) -> None:
        stream = output[0] if isinstance(output, tuple) else output
        if (stream - projected(stream, [whole])).norm() > NEGLIGIBLE * stream.norm():
            raise cannot(plain.config, f"{NORM_AFTER}, or they write through a layer of an unknown kind")

    with biases.hooked(plain, [whole]), ExitStack() as stack:
        for block in biases.blocks(plain):
            stack.enter_context(block.register_forward_hook(check))
        plain(tokens)
