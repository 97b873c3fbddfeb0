"""Where an intervention goes in a plain Hugging Face model's weights, and the config that keeps it there.

A shift s of the heads' outputs is the bias s @ W_O on the attention's output projection. A vector added at a
block's input is a bias on the MLP before it, or at the first block a change to every token's embedding.

The residual stream is the sum of what the embeddings, the attention outputs and the MLP outputs write. An
ablation is linear, so projecting each writer's rows and bias, W - s W B^T B, projects all that it writes.
"""

import copy
import re
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from transformers import LlamaConfig

from workbench.hooks import Ablation, Addition, HeadShift
from workbench.model.sources import skeleton

Parts = Sequence[HeadShift | Addition | Ablation]
Tokens = Int[Tensor, "1 pos"]

OUTPUTS = {
    "attention": re.compile(r"(self_attn|attn|attention|self_attention)\.(o_proj|c_proj|dense|out_proj)"),
    "MLP": re.compile(r"mlp\.(down_proj|c_proj|dense_4h_to_h|fc2|fc_out)"),
}
LLAMA_IN_ALL_BUT_NAME = {"qwen2", "mistral"}  # they have no bias flags, but Llama's weights and arithmetic
NEGLIGIBLE = 1e-5  # as a share of a vector's length; float32's rounding is a hundred times less
ROWS_AT_ONCE = 4096  # a whole embedding in float64 would take gigabytes


def cannot(config: Any, reason: str) -> ValueError:
    return ValueError(
        f"This cannot be baked exactly into a {config.model_type} model: {reason}; "
        "keep it with wb.save, and apply it with hooks."
    )


def blocks(plain: Any) -> nn.ModuleList:
    layers = plain.config.get_text_config().num_hidden_layers
    for module in plain.get_decoder().modules():
        if isinstance(module, nn.ModuleList) and len(module) == layers:
            return module
    raise cannot(plain.config, "it has no plain stack of blocks")


def output_projection(plain: Any, layer: int, sublayer: str) -> Any:
    """The linear layer through which the "attention" or the "MLP" writes to the residual stream."""
    for name, module in blocks(plain)[layer].named_modules():
        if OUTPUTS[sublayer].fullmatch(name):
            return module
    raise cannot(plain.config, f"layer {layer} has no {sublayer} output projection of a known kind")


def matrix(projection: Any) -> Float[Tensor, "input output"]:
    """GPT-2's Conv1D stores its weight this way round, and nn.Linear the other."""
    return projection.weight.T if isinstance(projection, nn.Linear) else projection.weight


@torch.no_grad()
def write(plain: Any, parts: Parts, tokens: Tokens) -> Any:
    """Change a model's weights in place, and give the config to save it with. `tokens` serve a check."""
    ablations = [part for part in parts if isinstance(part, Ablation)]
    shifts = [part for part in parts if isinstance(part, HeadShift)]
    additions = [part for part in parts if isinstance(part, Addition)]
    if ablations:
        _check_writers(plain, ablations[0], tokens)
        _project_writers(plain, ablations)
        additions = additions and _additions_left(parts, additions, len(blocks(plain)))

    biases = []
    for shift in shifts:
        for layer in {layer for layer, _ in shift.heads}:
            w_o = matrix(output_projection(plain, layer, "attention"))
            biases.append((layer, "attention", _exact(shift.vector[layer]).flatten() @ w_o.double()))
    biases += [(each.enters - 1, "MLP", _exact(each.vector)) for each in additions if each.enters]
    config = _give_biases(plain, {(layer, sublayer) for layer, sublayer, _ in biases})
    for layer, sublayer, bias in biases:
        output_projection(plain, layer, sublayer).bias += bias.float()

    embedding, first = plain.get_input_embeddings(), [each for each in additions if each.enters == 0]
    for addition in first:
        change = _exact(addition.vector) / float(getattr(embedding, "embed_scale", 1.0))  # Gemma has one
        embedding.weight = nn.Parameter(embedding.weight + change.float())
    if ablations or first:  # the unembedding must not move with the embedding
        config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
    return config


def _give_biases(plain: Any, sites: set[tuple[int, str]]) -> Any:
    """Add a bias of zero at each (layer, sublayer) that has none, and give a config that loads them."""

    def lacking() -> list[str]:
        return sorted({site[1] for site in sites if output_projection(plain, *site).bias is None})

    config = copy.deepcopy(plain.config)
    if lacking() and config.model_type in LLAMA_IN_ALL_BUT_NAME:
        config = _as_llama(config)
    for sublayer in lacking():
        setattr(config.get_text_config(), f"{sublayer.lower()}_bias", True)
    reloaded = skeleton(config)
    for name, module in reloaded.named_modules():  # a flag gives a bias to every layer, and to q, k and v too
        if isinstance(module, nn.Linear) and module.bias is not None:
            own = plain.get_submodule(name)
            if own.bias is None:
                own.bias = nn.Parameter(own.weight.new_zeros(own.out_features))
    if still := lacking():
        raise cannot(plain.config, f"transformers gives its {still[0]} output no bias, and would drop one")
    config.architectures = [type(reloaded).__name__]
    return config


def _as_llama(config: Any) -> Any:
    window = getattr(config, "sliding_window", None)
    slides = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
    if slides and window and window < config.max_position_embeddings:
        raise cannot(config, f"it needs Llama's biases, and a Llama has no sliding window of {window} tokens")
    shared = LlamaConfig().to_dict().keys() - {"model_type", "architectures", "attention_bias", "mlp_bias"}
    settings = {key: value for key, value in config.to_dict().items() if key in shared}
    return LlamaConfig(**settings, attention_bias=config.model_type == "qwen2")  # whose q, k and v have one


def _exact(vector: Tensor) -> Tensor:
    return vector.detach().cpu().double()


def _projected(rows: Float[Tensor, "... d_model"], ablations: Sequence[Ablation]) -> Tensor:
    """Vectors after each ablation's own hook, in float64."""
    result = _exact(rows).reshape(1, -1, rows.shape[-1])
    for ablation in ablations:
        [(_, project)] = ablation.hooks()
        result = project(result, None)
    return result.reshape(rows.shape)


def _project_writers(plain: Any, ablations: Sequence[Ablation]) -> None:
    weights: list[Tensor] = []
    for module in plain.get_decoder().modules():
        if isinstance(module, nn.Embedding) and module.embedding_dim == ablations[0].vector.shape[-1]:
            module.weight = nn.Parameter(module.weight.clone())  # a tied unembedding keeps the old one
            weights.append(module.weight)  # of tokens, or of positions
    for layer in range(len(blocks(plain))):
        for projection in (output_projection(plain, layer, sublayer) for sublayer in OUTPUTS):
            weights += [matrix(projection), *([] if projection.bias is None else [projection.bias[None]])]
    for weight in weights:
        for rows in weight.split(ROWS_AT_ONCE):
            rows.copy_(_projected(rows, ablations))


def _additions_left(parts: Parts, additions: list[Addition], layers: int) -> list[Addition]:
    """Ablations act on the stream at blocks' inputs too. What they take from an added vector is a new one."""
    left = [each for each in additions if each.enters == layers]
    longest = max(float(each.vector.norm()) for each in additions)
    added = torch.zeros(len(additions[0].vector), dtype=torch.float64)  # the constant that the stream carries
    for layer in range(layers):
        before = added
        for part in sorted(parts, key=lambda part: not getattr(part, "after", False)):  # as their hooks run
            if isinstance(part, Addition) and part.enters == layer:
                added = added + _exact(part.vector)
            elif isinstance(part, Ablation) and (layer == 0 or part.strength == 1):
                added = _projected(added, [part])
        if (added - before).norm() > NEGLIGIBLE * longest:
            left.append(Addition(added - before, layer))
    return left


def _check_writers(plain: Any, ablation: Ablation, tokens: Tokens) -> None:
    whole = [Ablation(ablation.vector)]

    def check(module: Any, inputs: tuple, output: Any) -> None:
        """With a direction wholly removed from its input and its known writers, no block may put out any."""
        stream = output[0] if isinstance(output, tuple) else output
        if (stream - _projected(stream, whole)).norm() > NEGLIGIBLE * stream.norm():
            reason = "a norm follows what its blocks write, and brings an ablated direction back"
            raise cannot(plain.config, f"{reason}, or they write through a layer of an unknown kind")

    with ExitStack() as stack:
        for block in blocks(plain):
            stack.enter_context(block.register_forward_hook(check))
        logits(plain, tokens, whole)


@torch.no_grad()
def logits(plain: Any, tokens: Tokens, parts: Parts = ()) -> Float[Tensor, "1 pos vocab"]:
    """With the interventions as torch hooks on the activations, which a baked model is checked against."""

    def before(module: Any, change: Callable[[Tensor], Tensor]) -> None:
        stack.enter_context(module.register_forward_pre_hook(lambda _, x: (change(x[0]), *x[1:])))

    def after(module: Any, change: Callable[[Tensor], Tensor]) -> None:
        stack.enter_context(module.register_forward_hook(lambda _, x, output: change(output)))

    with ExitStack() as stack:
        for part in parts:
            vector = part.vector.to("cpu", plain.dtype)
            if isinstance(part, Addition):
                (after if part.after else before)(blocks(plain)[part.layer], vector.add)
            elif isinstance(part, HeadShift):
                for layer, own in enumerate(vector.flatten(1)):
                    before(output_projection(plain, layer, "attention"), own.add)
            else:
                project = partial(part.hooks()[0][1], hook=None)
                for layer, block in enumerate(blocks(plain)):
                    if layer == 0 or part.strength == 1:
                        before(block, project)
                    for sublayer in OUTPUTS:
                        after(output_projection(plain, layer, sublayer), project)
        return plain(tokens).logits
