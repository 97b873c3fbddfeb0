"""Find a `Stack`'s parts in either TransformerLens class. It is used only where it computes the same."""

from contextlib import suppress
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from workbench.model.classes import FAMILIES, Model, is_bridge
from workbench.model.matmul import linear
from workbench.passes.schedule import Points
from workbench.passes.stack import Block, Function, Stack

FIXED_ROTARY = {"default", "linear", "llama3", "yarn"}
FUSED_GELU = partial(F.gelu, approximate="tanh")  # GPT-2's activation, in one kernel instead of eight
HOOKED_OWN = ("torch.", "transformer_lens.")
HOOKED_EXTRAS = ("attn_only", "clip_qkv", "load_in_4bit", "post_embedding_ln", "rotary_adjacent_pairs")


def stack_of(model: Model, points: Points, longest: int) -> Stack | None:
    """The model as a `Stack` for texts of up to `longest` tokens, or None if it is not one."""
    with suppress(NotImplementedError):
        return _from_bridge(model, points) if is_bridge(model) else _from_hooked(model, points, longest)
    return None


def _require(condition: Any) -> None:
    if not condition:
        raise NotImplementedError("a Stack would get this model wrong")


def _from_bridge(model: Model, points: Points) -> Stack:
    config = model.original_model.config
    _require(config.model_type in FAMILIES and not model.compatibility_mode)
    _require(not hasattr(model.original_model, "_hf_hook"))  # spread over devices by accelerate
    _require(not getattr(config, "use_bidirectional_attention", False))
    embedding, gemma = model.embed.original_component, config.model_type.startswith("gemma")
    _require(isinstance(embedding, nn.Embedding) and gemma == hasattr(embedding, "embed_scale"))
    like, by_kind = embedding.weight, config.model_type == "gemma3_text"

    def norm(module: Any) -> Function:
        if type(module) is nn.LayerNorm:
            return module
        _require(type(module).__name__.endswith("RMSNorm"))
        weight, eps = module.weight, config.rms_norm_eps
        if gemma:  # its weights count from 1, and it rounds only once
            return lambda x: F.rms_norm(x.float(), weight.shape, 1 + weight.float(), eps).to(x.dtype)
        return lambda x: F.rms_norm(x, weight.shape, eps=eps) * weight

    def projection(module: Any) -> Function:
        transposed = type(module).__name__ == "Conv1D"  # GPT-2's
        _require((transposed or type(module) is nn.Linear) and module.weight.device == like.device)
        return partial(linear, weight=module.weight.T if transposed else module.weight, bias=module.bias)

    def block(layer: int, bridge: Any) -> Block:
        own = _parts(bridge) | _parts(bridge.mlp)
        own |= _parts(bridge.attn, own_split=config.model_type in ("gpt2", "gpt_neox"))
        norms = ["ln1", "ln2", *({"ln1_post", "ln2_post", "q_norm", "k_norm"} & own.keys())]
        projections = {"q": "q", "k": "k", "v": "v", "o": "o", "up": "in", "down": "out"}
        projections |= {"gate": "gate"} if "gate" in own else {}
        parts: dict[str, Any] = {name: norm(own[name]) for name in norms}
        parts |= {name: projection(own[theirs]) for name, theirs in projections.items()}
        attention, activation = own["attn"], getattr(own["mlp"], "act_fn", None) or own["mlp"].act
        _require(hasattr(attention, "scaling"))
        window = config.sliding_window if config.model_type == "mistral" else None
        return Block(
            **parts,
            activation=FUSED_GELU if type(activation).__name__ == "NewGELUActivation" else activation,
            scale=attention.scaling,
            cap=getattr(attention, "attn_logit_softcapping", None),
            window=getattr(attention, "sliding_window", window),
            kind=config.layer_types[layer] if by_kind else "",
        )

    blocks = [block(*each) for each in enumerate(model.blocks)]
    if config.model_type == "gpt2":
        return Stack(model, points, blocks, embedding, model.pos_embed.original_component, {}, False)
    rotary, factors = dict[str, Any](), partial(model.rotary_emb.original_component, like)
    for kind in {each.kind for each in blocks}:
        rope = config.rope_parameters[kind] if kind else config.rope_parameters
        _require(rope["rope_type"] in FIXED_ROTARY)
        rotary[kind] = partial(factors, layer_type=kind) if kind else factors
    parallel = config.model_type == "gpt_neox" and config.use_parallel_residual
    return Stack(model, points, blocks, embedding, None, rotary, parallel)


def _parts(bridge: Any, own_split: bool = False) -> dict[str, Any]:
    """The modules that a bridge's children wrap. With `own_split`, it has cut one matrix into q, k and v."""
    wrappers = {name: own for name, own in bridge._modules.items() if "_original_component" in own._modules}
    # The forward method calls Hugging Face's children, of which the user may have replaced one.
    _require(own_split or set(wrappers.values()) <= set(bridge.original_component.children()))
    return {name: part.original_component for name, part in wrappers.items()}


def _from_hooked(model: Model, points: Points, longest: int) -> Stack:
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    cfg, like = model.cfg, model.embed.W_E
    _require(cfg.original_architecture in map(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get, FAMILIES))
    _require(cfg.positional_embedding_type in ("standard", "rotary") and cfg.attention_dir == "causal")
    _require(not (cfg.is_layer_norm_activation() or any(getattr(cfg, name, None) for name in HOOKED_EXTRAS)))
    _require(all(type(each).__module__.startswith(HOOKED_OWN) for each in model.modules()))
    rotary = {}

    def block(own: Any) -> Block:
        attention, mlp = own.attn, own.mlp
        _require(type(mlp).__name__ in ("MLP", "GatedMLP") and mlp.W_in.device == like.device)
        if cfg.positional_embedding_type == "rotary":
            _require(longest <= len(attention.rotary_cos))  # its own forward method extends the table
            rotary[attention.attn_type] = lambda at: (attention.rotary_cos[at], attention.rotary_sin[at])
        parts: dict[str, Any] = {
            "o": partial(linear, weight=attention.W_O.flatten(0, 1).T, bias=attention.b_O),
            "up": partial(linear, weight=mlp.W_in.T, bias=None if hasattr(mlp, "W_gate") else mlp.b_in),
            "down": partial(linear, weight=mlp.W_out.T, bias=mlp.b_out),
        }
        for name in "QKV":
            grouped = "_" if hasattr(attention, f"_W_{name}") else ""
            weight, bias = (getattr(attention, f"{grouped}{letter}_{name}") for letter in "Wb")
            parts[name.lower()] = partial(_by_head, weight=weight, bias=bias)
        if hasattr(mlp, "W_gate"):
            _require(not mlp.b_in.any())  # it is added after the gate
            parts["gate"] = partial(linear, weight=mlp.W_gate.T)
        parts |= {name: norm for name, norm in own.named_children() if name.startswith("ln")}
        if cfg.use_qk_norm:
            parts |= {"q_norm": attention.q_norm, "k_norm": attention.k_norm}
        return Block(
            **parts,
            activation=FUSED_GELU if getattr(mlp.act_fn, "__name__", "") == "gelu_new" else mlp.act_fn,
            scale=1 / float(attention.attn_scale),
            cap=cfg.attn_scores_soft_cap if cfg.attn_scores_soft_cap > 0 else None,
            window=cfg.window_size if attention.attn_type == "local" else None,
            kind=attention.attn_type,
        )

    blocks, embedding = [block(own) for own in model.blocks], partial(F.embedding, weight=like)
    positions = None if rotary else partial(F.embedding, weight=model.pos_embed.W_pos)
    return Stack(model, points, blocks, embedding, positions, rotary, cfg.parallel_attn_mlp)


def _by_head(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """`linear` for a weight [head, d_model, d_head], which cannot be one matrix without a copy."""
    heads = torch.baddbmm(bias[:, None], x.flatten(0, 1).expand(len(weight), -1, -1), weight)
    return heads.transpose(0, 1).reshape(*x.shape[:2], -1)
