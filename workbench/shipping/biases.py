"""Where a constant intervention goes in a plain Hugging Face model, and the config that keeps it there.

A shift s of the heads' outputs is the bias s @ W_O on the attention's output projection. A vector added at a
block's input is a bias on the MLP before it, or at the first block a change to every token's embedding.
"""

import copy
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from workbench.hooks import Ablation, Addition, HeadShift
from workbench.model.sources import skeleton

Constant = HeadShift | Addition
Bakeable = Constant | Ablation

OUTPUTS = {
    "attention": re.compile(r"(self_attn|attn|attention|self_attention)\.(o_proj|c_proj|dense|out_proj)"),
    "MLP": re.compile(r"mlp\.(down_proj|c_proj|dense_4h_to_h|fc2|fc_out)"),
}
BIAS_FLAGS = {"attention": "attention_bias", "MLP": "mlp_bias"}
LLAMA_IN_ALL_BUT_NAME = {"qwen2", "mistral"}  # they have no bias flags, but Llama's weights and arithmetic


def blocks(plain: Any) -> nn.ModuleList:
    """A Hugging Face model's stack of transformer blocks."""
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


def outline(plain: Any) -> Any:
    """As much of a HookedTransformer as `Intervention.check` needs: the sizes, and each W_O."""
    config = plain.config.get_text_config()
    heads, layers = config.num_attention_heads, config.num_hidden_layers
    w_o = [matrix(output_projection(plain, n, "attention")).unflatten(0, (heads, -1)) for n in range(layers)]
    cfg = SimpleNamespace(n_layers=layers, n_heads=heads, d_head=w_o[0].shape[1], d_model=w_o[0].shape[2])
    cfg.d_vocab, cfg.original_architecture = config.vocab_size, type(plain).__name__
    cfg.normalization_type = "RMS" if hasattr(config, "rms_norm_eps") else "LN"
    return SimpleNamespace(
        cfg=cfg,
        blocks=[SimpleNamespace(attn=SimpleNamespace(W_O=own)) for own in w_o],
        embed=SimpleNamespace(W_E=torch.empty(0, 0), parameters=plain.parameters),
        unembed=SimpleNamespace(W_U=None),
    )


def baked_config(config: Any, parts: Sequence[Constant], untie: bool = False) -> Any:
    """A config under which transformers loads every bias that `parts` need. It reads no weights.

    `untie` says that the embedding changes for another reason than these parts.
    """
    if getattr(config, "quantization_config", None):
        raise cannot(config, "its weights are quantised, so a change to them would not be exact")
    original = skeleton(config)
    for part in parts:
        part.check_shape(outline(original).cfg)
    needed = {(layer, sublayer) for part in parts for layer, sublayer in _sites(part)}

    def lacking(model: Any) -> list[str]:
        return sorted({site[1] for site in needed if output_projection(model, *site).bias is None})

    missing = lacking(original)
    baked = _as_llama(config) if missing and config.model_type in LLAMA_IN_ALL_BUT_NAME else config
    baked = copy.deepcopy(baked)
    for sublayer in missing:
        setattr(baked.get_text_config(), BIAS_FLAGS[sublayer], True)
    if baked.model_type != config.model_type:
        baked.attention_bias |= config.model_type == "qwen2"  # its queries, keys and values have biases
    if untie or any(isinstance(part, Addition) and part.enters == 0 for part in parts):
        # The unembedding must not move with the embedding.
        baked.tie_word_embeddings = baked.get_text_config().tie_word_embeddings = False
    model = skeleton(baked)
    if still := lacking(model):
        raise cannot(config, f"transformers gives its {still[0]} output no bias, and would drop one")
    baked.architectures = [type(model).__name__]
    return baked


def _sites(part: Constant) -> list[tuple[int, str]]:
    if isinstance(part, HeadShift):
        return [(layer, "attention") for layer, _ in part.heads]
    return [(part.enters - 1, "MLP")] if part.enters else []


def _as_llama(config: Any) -> Any:
    from transformers import LlamaConfig

    window = getattr(config, "sliding_window", None)
    slides = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
    if slides and window and window < config.max_position_embeddings:
        raise cannot(
            config,
            f"it needs Llama's biases, and as a Llama would lose its sliding window of {window} tokens",
        )
    shared = LlamaConfig().to_dict().keys() - {"model_type", "architectures", "attention_bias", "mlp_bias"}
    return LlamaConfig(**{key: value for key, value in config.to_dict().items() if key in shared})


@torch.no_grad()
def write_biases(plain: Any, config: Any, parts: Sequence[Constant]) -> None:
    """Change a model's weights in place, so that they hold the interventions."""
    for name, module in skeleton(config).named_modules():
        if isinstance(module, nn.Linear) and module.bias is not None:
            own = plain.get_submodule(name)
            if own.bias is None:  # a flag gives a bias to every layer, and to q, k and v too
                own.bias = nn.Parameter(own.weight.new_zeros(own.out_features))
    for part in parts:
        vector = part.vector.detach().cpu().double()
        for layer, sublayer in set(_sites(part)):
            projection = output_projection(plain, layer, sublayer)
            bias = vector if sublayer == "MLP" else vector[layer].flatten() @ matrix(projection).double()
            projection.bias += bias.to(projection.bias)
        if isinstance(part, Addition) and part.enters == 0:
            embedding = plain.get_input_embeddings()
            change = vector / float(getattr(embedding, "embed_scale", 1.0))  # Gemma scales its embeddings
            embedding.weight = nn.Parameter(embedding.weight + change.to(embedding.weight))


@contextmanager
def hooked(plain: Any, parts: Sequence[Bakeable]) -> Iterator[None]:
    """The same interventions as torch hooks on the activations, which a baked model is checked against."""

    def before(module: Any, change: Callable[[Tensor], Tensor]) -> None:
        stack.enter_context(module.register_forward_pre_hook(lambda _, x: (change(x[0]), *x[1:])))

    def after(module: Any, change: Callable[[Tensor], Tensor]) -> None:
        stack.enter_context(module.register_forward_hook(lambda _, x, output: change(output)))

    def add(vector: Tensor, x: Tensor) -> Tensor:
        return x + vector.to(x)

    with ExitStack() as stack:
        for part in parts:
            if isinstance(part, Addition):
                (after if part.after else before)(blocks(plain)[part.layer], partial(add, part.vector))
            elif isinstance(part, HeadShift):
                for layer, vector in enumerate(part.vector):
                    before(output_projection(plain, layer, "attention"), partial(add, vector.flatten()))
            else:
                project = partial(part.hooks()[0][1], hook=None)
                for layer, block in enumerate(blocks(plain)):
                    if layer == 0 or part.strength == 1:
                        before(block, project)
                    for sublayer in OUTPUTS:
                        after(output_projection(plain, layer, sublayer), project)
        yield


def cannot(config: Any, reason: str) -> ValueError:
    """The error for a model that has no exact place for an intervention."""
    return ValueError(
        f"This cannot be baked exactly into a {config.model_type} model: {reason}; "
        "keep it with wb.save, and apply it with hooks."
    )
