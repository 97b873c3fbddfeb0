"""Which architectures can be read and steered, and where TransformerLens needs a correction for one.

Every layer must have attention heads of one shape, and every block must add only its attention's output and
its MLP's to the residual stream.
"""

from typing import Any

from torch import nn

HEADLESS_LAYERS = {"linear_attention", "mamba", "conv", "hybrid"}  # in a config's `layer_types`
USE_ATTENTION = "use a transformer with softmax attention in every layer, such as Llama or Qwen3."
USE_ANOTHER = "use another family, such as Llama, Qwen3 or Gemma-3."


def check_config(config: Any) -> None:
    """Refuse what a Hugging Face config already rules out, so that no weight is read for it."""
    text = config.get_text_config()
    if config.is_encoder_decoder:
        raise ValueError(f"{config.model_type} is an encoder-decoder model; use a decoder-only transformer.")
    if headless := HEADLESS_LAYERS.intersection(getattr(text, "layer_types", None) or ()):
        raise ValueError(
            f"{config.model_type} has recurrent or convolutional layers ({', '.join(sorted(headless))}), "
            f"which have no attention heads (`hook_z`) to read; {USE_ATTENTION}"
        )
    if getattr(text, "hidden_size_per_layer_input", 0):
        raise ValueError(
            f"Each block of {config.model_type} adds a per-layer embedding to the residual stream, beside "
            f"its attention and its MLP, and no hook here reads or ablates that; {USE_ANOTHER}"
        )


def check_bridge(bridge: Any) -> None:
    """Refuse heads that differ by layer, and a bridge that is known to compute another model."""
    name, cfg = type(bridge.original_model).__name__, bridge.cfg
    splits = {block.attn: block.attn.hook_z.hook_conversion for block in bridge.blocks}
    for attention, split in splits.items():
        # DeepSeek's heads are as wide as its values. TransformerLens takes the keys' rotary part.
        if width := getattr(attention.original_component, "v_head_dim", None):
            split.n_heads, split.d_head, cfg.d_head = cfg.n_heads, width, width
    if len(shapes := {(split.n_heads, split.d_head) for split in splits.values() if split is not None}) > 1:
        raise ValueError(
            f"The heads of this {name} differ by layer, with (count, width) {sorted(shapes)}, and head maps "
            f"and shifts need one shape; {USE_ANOTHER}"
        )
    if _unused_caps(bridge.original_model):
        raise ValueError(
            "TransformerLens applies this Gemma-3's attn_logit_softcapping, which Hugging Face ignores; "
            "load it with wb.load, which gives Hugging Face's logits."
        )
    width = getattr(getattr(bridge.unembed, "original_component", None), "in_features", cfg.d_model)
    if width != cfg.d_model and not hasattr(bridge, "project_out"):
        raise ValueError(
            f"This {name} has an embedding of width {width} and a residual stream of {cfg.d_model}; "
            "use a model in which the two are equal."
        )


def needs_repair(config: Any) -> bool:
    if config.model_type == "gpt_neox":
        return not config.attention_bias
    return config.model_type == "gemma3_text" and bool(config.attn_logit_softcapping)


def repair(plain: Any) -> None:
    """Put a Hugging Face model in a form that computes the same, and that TransformerLens reads rightly."""
    for attention in _unused_caps(plain):
        attention.attn_logit_softcapping = None
    for layer in plain.gpt_neox.layers if hasattr(plain, "gpt_neox") else []:
        for linear in (layer.attention.query_key_value, layer.attention.dense):
            if linear.bias is None:  # TransformerLens expects both
                linear.bias = nn.Parameter(linear.weight.new_zeros(linear.out_features))


def _unused_caps(plain: Any) -> list[Any]:
    """Gemma-3's attention keeps its config's soft cap, and Hugging Face never applies it."""
    attentions = [each for each in plain.modules() if type(each).__name__ == "Gemma3Attention"]
    return [each for each in attentions if each.attn_logit_softcapping]
