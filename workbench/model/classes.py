"""One interface to `TransformerBridge` (TransformerLens 4) and `HookedTransformer` (TransformerLens 3)."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from importlib.metadata import version
from typing import Any, TypeVar
from weakref import WeakSet

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from workbench.hooks import Hooks
from workbench.model import architecture
from workbench.model.matmul import fast_matmuls, linear

Model = Any
"""A TransformerBridge or a HookedTransformer. No one release of TransformerLens can import both."""

T = TypeVar("T")

LIBRARIES_OWN_HOOKS = ("transformers.", "transformer_lens.model_bridge.generalized_components.")
# Leaving `model.hooks`, HookedTransformer removes all hooks of that nesting level, so ours get their own.
OWN_LEVEL = 1000
BLOCK_WORDS = 1024  # rows of the unembedding in one product on a CPU

# Hugging Face's model types, and the architectures that HookedTransformer records for them.
FAMILIES = {
    "gemma": "GemmaForCausalLM",
    "gemma2": "Gemma2ForCausalLM",
    "gemma3_text": "Gemma3ForCausalLM",
    "gpt2": "GPT2LMHeadModel",
    "gpt_neox": "GPTNeoXForCausalLM",
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
}
# Families whose logits are the unembedding of the final norm, with at most a soft cap after it.
PLAIN_LOGITS = {*FAMILIES, "gpt_bigcode", "phi3"}

_checked: WeakSet[nn.Module] = WeakSet()  # so that a model is run for its check only once


@cache
def has_hooked_transformer() -> bool:
    """Whether the installed TransformerLens is release 3."""
    return version("transformer-lens").startswith("3.")


def is_bridge(model: Model) -> bool:
    """Whether `model` is a TransformerBridge."""
    return hasattr(model, "original_model")


def check_model(model: Model) -> None:
    """Refuse anything that the passes here would get wrong. DeepSeek's heads get their true width."""
    if not all(hasattr(model, name) for name in ("cfg", "hooks", "blocks")):
        raise ValueError(
            f"A {type(model).__name__} is not a TransformerLens language model with `hook_z`; "
            "load one with wb.load(name)."
        )
    if is_bridge(model) and has_hooked_transformer():
        raise ValueError(
            "The TransformerBridge of TransformerLens 3 cannot stop before the logits; "
            "use its HookedTransformer, or upgrade to TransformerLens 4.5."
        )
    if model in _checked:
        return
    if is_bridge(model):
        architecture.check_config(model.original_model.config)
    for layer, block in enumerate(model.blocks):
        if not hasattr(getattr(block, "attn", None), "hook_z"):
            raise ValueError(
                f"Layer {layer} of this model has no attention heads (`hook_z`) to read; "
                + architecture.USE_ATTENTION
            )
    if is_bridge(model):
        architecture.split_latent_heads(model)
        architecture.check_bridge(model)
    if not hooked_modules(model):  # a user's hook may write to the stream, and must not see this pass
        _check_blocks(model)
        _checked.add(model)


@torch.no_grad()
def _check_blocks(model: Model) -> None:
    if not getattr(model.cfg, "do_layer_norm_before", True):
        return  # OPT-350m normalises each sum. Only an Ablation minds, and it refuses that model.
    points, seen = model.hook_dict, dict[str, Tensor]()
    sites = (*architecture.WRITERS, "hook_resid_post")
    blocks = [[f"blocks.{layer}.{site}" for site in sites] for layer in range(model.cfg.n_layers)]
    hooks = recording([name for names in blocks for name in names if name in points], seen)
    tokens = torch.arange(min(4, model.cfg.n_ctx), device=device_of(model))[None]
    with_hooks(model, hooks, lambda: model(tokens, stop_at_layer=model.cfg.n_layers))
    for layer, (*writers, output) in enumerate(blocks):
        architecture.check_sum(layer, [seen[name] for name in writers if name in seen], seen[output])


def device_of(model: Model) -> torch.device:
    """Where the token ids go."""
    return next(model.embed.parameters()).device


def context_length(model: Model) -> int:
    """The most tokens that a text may have."""
    rope = getattr(model.original_model.config, "rope_parameters", None) if is_bridge(model) else None
    if rope and rope.get("rope_type") == "longrope":
        # Past this length the rotary factors depend on the call, so cached and whole passes disagree.
        return rope["original_max_position_embeddings"]
    return model.cfg.n_ctx


def can_pad_left(model: Model, length: int) -> bool:
    """Whether padding leaves a text as it is. Past `floor_scale`, Llama-4 counts it in its temperature."""
    config: Any = model.original_model.config.get_text_config() if is_bridge(model) else None
    return not getattr(config, "attn_temperature_tuning", False) or length < config.floor_scale


@contextmanager
def frozen(model: Model) -> Iterator[None]:
    """Allow gradients, even in inference mode, but none for the weights. Afterwards all is as it was."""
    with torch.inference_mode(False), torch.enable_grad():
        tables = [table for module in model.modules() for table in (module._parameters, module._buffers)]
        held = [(table, name, own) for table in tables for name, own in table.items() if own is not None]
        locked = [(table, name, own) for table, name, own in held if own.is_inference()]
        trainable = [own for _, _, own in held if own.requires_grad and not own.is_inference()]
        try:
            for table, name, own in locked:
                table[name] = _unlocked(own)
            for own in trainable:
                own.requires_grad_(False)
            yield
        finally:
            for table, name, own in locked:
                table[name] = own
            for own in trainable:
                own.requires_grad_(True)


def _unlocked(weight: Tensor) -> Tensor:
    """Autograd refuses a tensor that was made in inference mode, and accepts this view of its memory."""
    view = torch.empty(0, dtype=weight.dtype, device=weight.device)
    view.set_(weight.untyped_storage(), weight.storage_offset(), weight.shape, weight.stride())
    return nn.Parameter(view, requires_grad=False) if isinstance(weight, nn.Parameter) else view


def hooked_modules(model: Model) -> set[nn.Module]:
    """The modules on which the user has left a hook, by TransformerLens or by torch."""
    modules = {model, *(model.original_model if is_bridge(model) else model).modules()}
    return {
        module
        for module in modules
        for hooks in (module._forward_hooks, module._forward_pre_hooks, module._backward_hooks)
        for hook in hooks.values()
        if not (getattr(getattr(hook, "func", hook), "__module__", "") or "").startswith(LIBRARIES_OWN_HOOKS)
    }


def recording(sites: Sequence[str], into: dict[str, Tensor]) -> Hooks:
    """Hooks that store activations under the names asked for, which the bridge's `hook.name` is not."""

    def record(site: str) -> Any:
        # A copy, since a later hook may edit this tensor in place.
        return lambda activation, hook: into.update({site: activation.clone()})

    return [(site, record(site)) for site in sites]


def with_hooks(model: Model, hooks: Hooks, work: Callable[[], T]) -> T:
    """Call `work` with `hooks` on and dropout off. Wherever Ctrl-C lands, the model is left as it was."""
    points, level = {*model.hook_dict.values(), *model.blocks}, getattr(model, "context_level", 0)
    before = {point: set(point._forward_hooks) for point in points if point._forward_hooks}
    block = model.hooks(fwd_hooks=hooks)
    try:
        model.context_level = level + OWN_LEVEL
        with _without_dropout(model), fast_matmuls(model), block:
            result = work()
        model.context_level = level
        return result
    except BaseException:  # it may have come while TransformerLens was adding or removing them
        block.gen.close()
        for point in points:
            for key in point._forward_hooks.keys() - before.get(point, ()):
                del point._forward_hooks[key]
        for point in model.hook_dict.values():
            point.fwd_hooks = [handle for handle in point.fwd_hooks if handle.hook.id in point._forward_hooks]
        model.context_level = level
        raise


@contextmanager
def _without_dropout(model: Model) -> Iterator[None]:
    inner = model.original_model if is_bridge(model) else model
    training = [module for module in inner.modules() if module.training]
    try:
        for module in training:
            module.training = False
        yield
    finally:
        for module in training:
            module.training = True


def new_cache(model: Model, rows: int) -> Any:
    """An empty key-value cache for a batch of `rows`."""
    if is_bridge(model):
        from transformers import DynamicCache

        return DynamicCache()  # with the model's config it would drop old keys on sliding-window layers
    from transformer_lens.cache.key_value_cache import TransformerLensKeyValueCache

    return TransformerLensKeyValueCache.init_cache(model.cfg, device_of(model), rows)


def select_rows(model: Model, past: Any, rows: Int[Tensor, " batch"]) -> Any:
    """A cache that holds the given rows of `past`, which stays as it is."""
    chosen = copy.copy(past)
    if is_bridge(model):
        chosen.layers = [copy.copy(layer) for layer in past.layers]
        chosen.batch_select_indices(rows)
        return chosen
    chosen.entries = [type(entry)(entry.past_keys[rows], entry.past_values[rows]) for entry in past.entries]
    chosen.previous_attention_mask = past.previous_attention_mask[rows]
    return chosen


def residual(
    model: Model, tokens: Int[Tensor, "batch new"], real: Bool[Tensor, "batch all"], past: Any, hooks: Hooks
) -> Float[Tensor, "batch new d_model"]:
    """The residual stream before the final norm. `real` is False at padding; `past` is extended in place."""
    tokens, mask = tokens.to(device_of(model)), real.to(device_of(model), torch.long)
    if is_bridge(model):
        inputs = {"past_key_values": past, "attention_mask": mask}
    else:
        inputs = {"past_kv_cache": past, "attention_mask": mask[:, -tokens.shape[1] :]}
    return with_hooks(model, hooks, lambda: model(tokens, stop_at_layer=model.cfg.n_layers, **inputs))


def has_plain_logits(model: Model) -> bool:
    """Whether the logits can be had from the last block's output without running the model."""
    return not is_bridge(model) or model.original_model.config.model_type in PLAIN_LOGITS


def logits(model: Model, hidden: Float[Tensor, "token width"]) -> Float[Tensor, "token vocab"]:
    """Next-token logits, in float32 or wider, from the last block's output.

    Where a hook may have changed them, a pass has put them after that output, and they are taken from there.
    """
    if in_blocks(model, hidden) and not hidden.requires_grad:
        return torch.cat(list(logit_blocks(model, hidden)), dim=-1)
    return _whole_logits(model, hidden)


def logit_blocks(model: Model, hidden: Float[Tensor, "token width"]) -> Iterator[Float[Tensor, "token word"]]:
    """`logits`, for one part of the vocabulary after another. Unless `in_blocks`, there is only one."""
    if not in_blocks(model, hidden):
        yield _whole_logits(model, hidden)
        return
    normed, (weight, bias) = model.ln_final(hidden[None])[0], _unembedding(model)
    for first in range(0, len(weight), BLOCK_WORDS):
        words = slice(first, first + BLOCK_WORDS)
        yield _capped(model, linear(normed, weight[words], None if bias is None else bias[words]))


def in_blocks(model: Model, hidden: Float[Tensor, "token width"]) -> bool:
    """Whether these logits are a bare product on the CPU, where blocks that fit its cache are faster."""
    if hidden.shape[-1] > model.cfg.d_model or not (has_plain_logits(model) and hasattr(model, "ln_final")):
        return False
    if any(module._forward_hooks or module._forward_pre_hooks for module in model.unembed.modules()):
        return False
    if is_bridge(model) and (
        type(model.unembed.original_component) is not nn.Linear or hasattr(model.original_model, "_hf_hook")
    ):
        return False
    return hidden.is_cpu and _unembedding(model)[0].is_cpu


def _unembedding(model: Model) -> tuple[Float[Tensor, "vocab d_model"], Tensor | None]:
    if is_bridge(model):
        return model.unembed.original_component.weight, model.unembed.original_component.bias
    return model.unembed.W_U.T, model.unembed.b_U


def _whole_logits(model: Model, hidden: Float[Tensor, "token width"]) -> Float[Tensor, "token vocab"]:
    if hidden.shape[-1] > model.cfg.d_model:
        return hidden[:, model.cfg.d_model :]
    if not has_plain_logits(model):
        # Some families rescale or project on the way, so the model itself finishes a dummy token's pass.
        last = f"blocks.{model.cfg.n_layers - 1}.hook_resid_post"
        dummy = torch.zeros(1, 1, dtype=torch.long, device=device_of(model))
        values = with_hooks(model, [(last, lambda _, hook: hidden[None])], lambda: model(dummy))
        return values.flatten(0, 1).to(torch.promote_types(values.dtype, torch.float32))
    unembed = model.unembed
    with _without_dropout(unembed), fast_matmuls(model):
        normed = model.ln_final(hidden[None]) if hasattr(model, "ln_final") else hidden[None]
        if is_bridge(model):
            return _capped(model, unembed(normed)[0])
        # HookedTransformer's own forward copies the whole matrix at every call.
        return _capped(model, unembed.hook_out(linear(unembed.hook_in(normed), *_unembedding(model)))[0])


def _capped(model: Model, values: Tensor) -> Tensor:
    if (cap := model.cfg.output_logits_soft_cap) and cap > 0:
        values = cap * torch.tanh(values / cap)
    return values.to(torch.promote_types(values.dtype, torch.float32))
