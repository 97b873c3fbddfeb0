"""One interface to `TransformerBridge` (TransformerLens 4) and `HookedTransformer` (TransformerLens 3)."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from importlib import import_module
from importlib.metadata import version
from typing import Any
from weakref import WeakSet

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from workbench.hooks import Hooks
from workbench.model import architecture
from workbench.model.matmul import fast_matmuls, linear

Model = Any
"""A TransformerBridge or a HookedTransformer. No one release of TransformerLens can import both."""

LIBRARIES_OWN_HOOKS = ("transformers.", "transformer_lens.model_bridge.generalized_components.")
# Leaving `model.hooks`, HookedTransformer removes all hooks of that nesting level, so ours get their own.
OWN_LEVEL = 1000
BLOCK_WORDS = 1024  # rows of the unembedding in one product on a CPU

# The model types that the tree pass knows.
FAMILIES = {"gemma", "gemma2", "gemma3_text", "gpt2", "gpt_neox", "llama", "mistral", "qwen2", "qwen3"}
# Families whose logits are the unembedding of the final norm, with at most a soft cap after it.
PLAIN_LOGITS = {*FAMILIES, "gpt_bigcode", "phi3"}

_checked: WeakSet[nn.Module] = WeakSet()  # so that a model is run for its check only once


@cache
def has_hooked_transformer() -> bool:
    return version("transformer-lens").startswith("3.")


def is_bridge(model: Model) -> bool:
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
            raise ValueError(f"Layer {layer} has no attention heads (`hook_z`); {architecture.USE_ATTENTION}")
    if is_bridge(model):
        architecture.check_bridge(model)
    if not hooked_modules(model):  # a user's hook may write to the stream, and must not see this pass
        _check_blocks(model)
        _checked.add(model)


@torch.no_grad()
def _check_blocks(model: Model) -> None:
    if not getattr(model.cfg, "do_layer_norm_before", True):
        return  # OPT-350m normalises each sum. Only an Ablation minds, and it refuses that model.
    points, seen = model.hook_dict, dict[str, Tensor]()
    sites = ("hook_resid_pre", "hook_attn_out", "hook_mlp_out", "hook_resid_post")
    blocks = [[f"blocks.{layer}.{site}" for site in sites] for layer in range(model.cfg.n_layers)]
    hooks = recording([name for names in blocks for name in names if name in points], seen)
    forward(model, torch.arange(min(4, model.cfg.n_ctx))[None], hooks)
    for layer, names in enumerate(blocks):
        *writes, output = (seen[name] for name in names if name in seen)
        rounding = max(1e-4, *(2 * torch.finfo(each.dtype).eps for each in writes))
        terms = torch.stack([each.cpu().double().view(output.shape) for each in (*writes, -output)])
        if (terms.sum(dim=0).norm(dim=-1) > rounding * terms.norm(dim=-1).sum(dim=0)).any():
            raise ValueError(
                f"Block {layer} of this model is not the sum of its input, its attention and its MLP: it is "
                f"rescaled or has another writer, so ablations would be wrong; {architecture.USE_ANOTHER}"
            )


def device_of(model: Model) -> torch.device:
    return next(model.embed.parameters()).device


def context_length(model: Model) -> int:
    rope = getattr(model.original_model.config, "rope_parameters", None) if is_bridge(model) else None
    if rope and rope.get("rope_type") == "longrope":
        return rope["original_max_position_embeddings"]  # past it, the rotary factors depend on the call
    return model.cfg.n_ctx


def can_pad_left(model: Model, length: int) -> bool:
    """Whether padding leaves a text as it is. Past `floor_scale`, Llama-4 counts it in its temperature."""
    config: Any = model.original_model.config.get_text_config() if is_bridge(model) else None
    return not getattr(config, "attn_temperature_tuning", False) or length < config.floor_scale


@contextmanager
def frozen(model: Model) -> Iterator[None]:
    """Allow gradients, even in inference mode, but none for the weights. Afterwards all is as it was."""
    tables = [table for module in model.modules() for table in (module._parameters, module._buffers)]
    held = [(table, name, own) for table in tables for name, own in table.items() if own is not None]
    swapped = [(table, name, own) for table, name, own in held if own.requires_grad or own.is_inference()]
    with torch.inference_mode(False), torch.enable_grad():
        try:
            for table, name, own in swapped:
                view = own.detach()
                if own.is_inference():  # autograd refuses such a tensor, and accepts a view of its memory
                    view = torch.empty(0, dtype=own.dtype, device=own.device)
                    view.set_(own.untyped_storage(), own.storage_offset(), own.shape, own.stride())
                table[name] = nn.Parameter(view, False) if isinstance(own, nn.Parameter) else view
            yield
        finally:
            for table, name, own in swapped:
                table[name] = own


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

    def record(site: str, activation: Tensor, hook: Any) -> None:
        into[site] = activation.clone()  # a later hook may edit this tensor in place

    return [(site, partial(record, site)) for site in sites]


def forward(model: Model, tokens: Tensor, hooks: Hooks, to_logits: bool = False, **inputs: Any) -> Tensor:
    """The last block's output or the logits, with `hooks` on and dropout off. Ctrl-C leaves none behind."""
    points, level = {*model.hook_dict.values(), *model.blocks}, getattr(model, "context_level", 0)
    before = {point: set(point._forward_hooks) for point in points if point._forward_hooks}
    training = [m for m in (model.original_model if is_bridge(model) else model).modules() if m.training]
    inputs |= {} if to_logits else {"stop_at_layer": model.cfg.n_layers}
    block = model.hooks(fwd_hooks=hooks)
    try:
        model.context_level = level + OWN_LEVEL
        for module in training:
            module.training = False
        with fast_matmuls(next(model.embed.parameters())), block:
            return model(tokens.to(device_of(model)), **inputs)
    except BaseException:  # it may have come while TransformerLens was adding or removing them
        block.gen.close()
        for point in points:
            for key in point._forward_hooks.keys() - before.get(point, ()):
                del point._forward_hooks[key]
        for point in model.hook_dict.values():
            point.fwd_hooks = [handle for handle in point.fwd_hooks if handle.hook.id in point._forward_hooks]
        raise
    finally:
        model.context_level = level
        for module in training:
            module.training = True


def padded(texts: Sequence[Any], value: int = 0, side: str = "right") -> Int[Tensor, "text pos"]:
    return pad_sequence([torch.from_numpy(ids).long() for ids in texts], True, value, side)


class KeyValues:
    """The model's own key-value cache for a batch of texts. It starts empty, and then fits any batch."""

    def __init__(self, model: Model) -> None:
        self.model, self.real = model, torch.ones(1, 0, dtype=torch.bool)  # False at padding
        self.past: Any = None

    def select(self, rows: list[int]) -> "KeyValues":
        """A copy that holds these rows, which may repeat."""
        chosen, index = copy.copy(self), torch.tensor(rows, dtype=torch.long)
        if self.past is None:
            return chosen
        chosen.real, chosen.past = self.real[index], copy.copy(self.past)
        if is_bridge(self.model):
            chosen.past.layers = [copy.copy(layer) for layer in self.past.layers]
            chosen.past.batch_select_indices(index)
        else:
            entries = self.past.entries
            chosen.past.entries = [type(own)(own.past_keys[index], own.past_values[index]) for own in entries]
            chosen.past.previous_attention_mask = self.past.previous_attention_mask[index]
        return chosen

    def extend(self, tokens: Int[Tensor, "batch new"], hooks: Hooks) -> Float[Tensor, "batch new d_model"]:
        """Run `forward` on further tokens, of which the negative ones are padding."""
        model, new = self.model, tokens >= 0
        self.real = torch.cat([self.real.expand(len(new), -1), new], dim=1)
        mask = (self.real if is_bridge(model) else new).to(device_of(model), torch.long)
        if self.past is None and is_bridge(model):
            # With the model's config it would drop old keys on sliding-window layers.
            self.past = import_module("transformers").DynamicCache()
        elif self.past is None:
            caches = import_module("transformer_lens.cache.key_value_cache")
            self.past = caches.TransformerLensKeyValueCache.init_cache(model.cfg, device_of(model), len(new))
        inputs: Any = {"past_key_values" if is_bridge(model) else "past_kv_cache": self.past}
        return forward(model, tokens.clamp(min=0), hooks, attention_mask=mask, **inputs)


def has_plain_logits(model: Model) -> bool:
    """Whether the logits can be had from the last block's output without running the model."""
    known = not is_bridge(model) or model.original_model.config.model_type in PLAIN_LOGITS
    return known and (not is_bridge(model) or type(model.unembed.original_component) is nn.Linear)


def logits(model: Model, hidden: Float[Tensor, "token width"]) -> Float[Tensor, "token vocab"]:
    """Next-token logits, in float32 or wider, from the last block's output."""
    if hidden.shape[-1] > model.cfg.d_model:  # a hook may have changed them, so a pass has joined them on
        return hidden[:, model.cfg.d_model :]
    if in_blocks(model, hidden) and not hidden.requires_grad:
        return torch.cat(list(logit_blocks(model, hidden)), dim=-1)
    if not has_plain_logits(model):
        # Some families rescale or project on the way, so the model itself finishes a dummy token's pass.
        hooks: Hooks = [(f"blocks.{model.cfg.n_layers - 1}.hook_resid_post", lambda _, hook: hidden[None])]
        return _capped(forward(model, torch.tensor([[0]]), hooks, to_logits=True).flatten(0, 1))
    normed = model.ln_final(hidden[None]) if hasattr(model, "ln_final") else hidden[None]
    # HookedTransformer's own forward method copies the whole matrix at every call.
    with fast_matmuls(next(model.embed.parameters())):
        values = model.unembed(normed) if is_bridge(model) else linear(normed, *unembedding(model))
    return _capped(values[0], model.cfg.output_logits_soft_cap)


def logit_blocks(model: Model, hidden: Float[Tensor, "token width"]) -> Iterator[Float[Tensor, "token word"]]:
    """`logits`, for one part of the vocabulary after another. Unless `in_blocks`, there is only one."""
    if not in_blocks(model, hidden):
        yield logits(model, hidden)
        return
    normed, (weight, bias) = model.ln_final(hidden[None])[0], unembedding(model)
    for first in range(0, len(weight), BLOCK_WORDS):
        words = slice(first, first + BLOCK_WORDS)
        values = linear(normed, weight[words], None if bias is None else bias[words])
        yield _capped(values, model.cfg.output_logits_soft_cap)


def in_blocks(model: Model, hidden: Float[Tensor, "token width"]) -> bool:
    """Whether these logits are a bare product on the CPU, where blocks that fit its cache are faster."""
    plain = hidden.shape[-1] == model.cfg.d_model and has_plain_logits(model) and hasattr(model, "ln_final")
    return plain and hidden.is_cpu and not hasattr(getattr(model, "original_model", None), "_hf_hook")


def unembedding(model: Model) -> tuple[Float[Tensor, "vocab d_model"], Tensor | None]:
    if is_bridge(model):
        return model.unembed.original_component.weight, model.unembed.original_component.bias
    return model.unembed.W_U.T, model.unembed.b_U


def _capped(values: Tensor, cap: float | None = None) -> Tensor:
    values = cap * torch.tanh(values / cap) if cap and cap > 0 else values
    return values.to(torch.promote_types(values.dtype, torch.float32))
