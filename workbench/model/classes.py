"""One interface to `TransformerBridge` (TransformerLens 4) and `HookedTransformer` (TransformerLens 3)."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from importlib.metadata import version
from typing import Any, TypeVar

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from workbench.hooks import Hooks
from workbench.model.matmul import fast_matmuls, linear

Model = Any
"""A TransformerBridge or a HookedTransformer. No one release of TransformerLens can import both."""

T = TypeVar("T")

LIBRARIES_OWN_HOOKS = ("transformers.", "transformer_lens.model_bridge.generalized_components.")
OWN_LEVEL = 1000  # HookedTransformer removes every hook of a block's nesting level, whoever left it there
BLOCK_WORDS = 1024

# Families whose logits are the unembedding of the final norm, with at most a soft cap after it.
PLAIN_LOGITS = {
    "gemma",
    "gemma2",
    "gemma3_text",
    "gpt2",
    "gpt_neox",
    "llama",
    "mistral",
    "phi3",
    "qwen2",
    "qwen3",
}


@cache
def has_hooked_transformer() -> bool:
    """Whether the installed TransformerLens is release 3."""
    return version("transformer-lens").startswith("3.")


def is_bridge(model: Model) -> bool:
    """Whether `model` is a TransformerBridge."""
    return hasattr(model, "original_model")


def check_model(model: Model) -> None:
    """Refuse anything that the passes here would get wrong."""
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
    for layer, block in enumerate(model.blocks):
        if not hasattr(getattr(block, "attn", None), "hook_z"):
            raise ValueError(
                f"Layer {layer} of this model has no `hook_z`, so there are no attention heads to read; "
                "use a decoder-only transformer."
            )
    if is_bridge(model) and not hasattr(model, "project_out"):
        width = getattr(getattr(model.unembed, "original_component", None), "in_features", model.cfg.d_model)
        if width != model.cfg.d_model:
            raise ValueError(
                f"This {type(model.original_model).__name__} has an embedding of width {width} and a "
                f"residual stream of {model.cfg.d_model}; use a model in which the two are equal."
            )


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


def with_hooks(model: Model, hooks: Hooks, work: Callable[[], T]) -> T:
    """Call `work` with `hooks` on the model. Wherever Ctrl-C lands, the model keeps the hooks that it had."""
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
    training = [module for module in inner.modules() if module.training] if inner.training else []
    for module in training:
        module.training = False
    try:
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
        yield _finished(model, linear(normed, weight[words], None if bias is None else bias[words]))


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
    with fast_matmuls(model):
        normed, unembed = (
            model.ln_final(hidden[None]) if hasattr(model, "ln_final") else hidden[None],
            model.unembed,
        )
        if not is_bridge(model):  # HookedTransformer's own forward copies the whole matrix at every call
            return _finished(
                model, unembed.hook_out(linear(unembed.hook_in(normed), *_unembedding(model)))[0]
            )
        if has_plain_logits(model):
            return _finished(model, unembed(normed)[0])
        normed = model.project_out(normed) if hasattr(model, "project_out") else normed  # OPT-350m
        # Some families rescale their logits, so let the model finish the job on a dummy token.
        dummy = torch.zeros(1, 1, dtype=torch.long, device=device_of(model))
        values = with_hooks(model, [("unembed.hook_in", lambda _, hook: normed)], lambda: model(dummy))[0]
    return values.to(torch.promote_types(values.dtype, torch.float32))


def _finished(model: Model, values: Tensor) -> Tensor:
    if (cap := model.cfg.output_logits_soft_cap) and cap > 0:
        values = cap * torch.tanh(values / cap)
    return values.to(torch.promote_types(values.dtype, torch.float32))
