"""A Llama-style block, run straight from a bridge's weights so that the caller can supply the attention.

The bridge always builds the whole attention pattern and cannot skip layers. This block is used only when it
is certain to compute the same thing: a listed family, plain weights, and no hooks of the user's on the model.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor, nn

from workbench.hooks import Hooks
from workbench.model.classes import Model, is_bridge
from workbench.model.matmul import linear

FAMILIES = {"llama", "mistral", "qwen2", "qwen3"}
FIXED_ROTARY = {"default", "linear", "llama3", "yarn"}
LIBRARIES_OWN_HOOKS = ("transformers.", "transformer_lens.model_bridge.generalized_components.block")
SITES = ("hook_resid_pre", "attn.hook_z", "hook_attn_out", "hook_mlp_out", "hook_resid_post")

Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]
"""(layer, queries, keys, values) -> z, each of them [batch, pos, head, d_head]."""


@dataclass(frozen=True)
class Site:
    """Stands in for the `hook` argument of a hook function."""

    name: str

    def layer(self) -> int:
        return int(self.name.split(".")[1])


class Edits:
    """TransformerLens `fwd_hooks`, looked up by layer and site."""

    def __init__(self, hooks: Hooks, layers: int) -> None:
        names = [f"blocks.{layer}.{site}" for layer in range(layers) for site in SITES]
        self.by_name: dict[str, list[Callable[..., Any]]] = {}
        for where, function in hooks:
            for name in [where] if isinstance(where, str) else filter(where, names):
                self.by_name.setdefault(name, []).append(function)
        self.supported = self.by_name.keys() <= set(names)
        self.first_layer = min((Site(name).layer() for name in names if name in self.by_name), default=layers)

    def __call__(self, layer: int, site: str, activation: Tensor) -> Tensor:
        name = f"blocks.{layer}.{site}"
        for function in self.by_name.get(name, ()):
            changed = function(activation, hook=Site(name))
            activation = activation if changed is None else changed
        return activation


class Llama:
    def __init__(self, model: Model) -> None:
        self.inner, self.d_head = model.original_model.model, model.cfg.d_head
        self.eps = model.original_model.config.rms_norm_eps
        self.blocks = [_modules(block.original_component) for block in model.blocks]
        self.embedding = self.inner.embed_tokens.original_component.weight

    @classmethod
    def of(cls, model: Model, longest: int) -> "Llama | None":
        """The fast form of `model` for texts of up to `longest` tokens, if it has one."""
        if not is_bridge(model) or model.compatibility_mode:
            return None
        config = model.original_model.config
        if (
            config.model_type not in FAMILIES
            or config.hidden_act != "silu"
            or config.rope_parameters["rope_type"] not in FIXED_ROTARY
            or longest > (getattr(config, "sliding_window", None) or longest)
            or _has_users_hooks(model)
            or hasattr(model.original_model, "_hf_hook")  # spread over devices by accelerate
        ):
            return None
        llama = cls(model)
        projections = [
            part for block in llama.blocks for name, part in block.items() if name.endswith("proj")
        ]
        plain = all(
            type(part) is nn.Linear and part.weight.device == llama.embedding.device for part in projections
        )
        return llama if plain else None

    def embed(
        self, tokens: Int[Tensor, "batch pos"], positions: Int[Tensor, "batch pos"]
    ) -> tuple[Float[Tensor, "batch pos d_model"], tuple[Tensor, Tensor]]:
        """The first block's input, and the rotary factors for these positions."""
        x = F.embedding(tokens.to(self.embedding.device), self.embedding)
        cos, sin = self.inner.rotary_emb.original_component(x, positions.to(x.device))
        sin = torch.cat([-sin[..., : self.d_head // 2], sin[..., self.d_head // 2 :]], dim=-1)
        return x, (cos[:, :, None], sin[:, :, None])

    def block(
        self, layer: int, x: Float[Tensor, "batch pos d_model"], rotary: Any, attend: Attend, edit: Edits
    ) -> Float[Tensor, "batch pos d_model"]:
        parts, (cos, sin) = self.blocks[layer], rotary

        def project(name: str, inputs: Tensor) -> Tensor:
            return linear(inputs, parts[name].weight, parts[name].bias)

        def norm(name: str, inputs: Tensor) -> Tensor:
            wide = inputs.float() if inputs.element_size() < 4 else inputs
            mean_square = torch.linalg.vector_norm(wide, dim=-1, keepdim=True).square() / wide.shape[-1]
            return (wide * torch.rsqrt(mean_square + self.eps)).to(inputs.dtype) * parts[name].weight

        x = edit(layer, "hook_resid_pre", x)
        normed = norm("input_layernorm", x)
        q, k, v = (project(f"{name}_proj", normed).unflatten(-1, (-1, self.d_head)) for name in "qkv")
        if "q_norm" in parts:
            q, k = norm("q_norm", q), norm("k_norm", k)
        q, k = (torch.addcmul(part * cos, part.roll(self.d_head // 2, -1), sin) for part in (q, k))
        z = edit(layer, "attn.hook_z", attend(layer, q, k, v))
        x = x + edit(layer, "hook_attn_out", project("o_proj", z.flatten(2)))
        normed = norm("post_attention_layernorm", x)
        gate, up = project("gate_proj", normed), project("up_proj", normed)
        gated = F.silu(gate) * up if gate.requires_grad else F.silu(gate, inplace=True).mul_(up)
        x = x + edit(layer, "hook_mlp_out", project("down_proj", gated))
        return edit(layer, "hook_resid_post", x)


def _modules(layer: Any) -> dict[str, Any]:
    """A Hugging Face decoder layer's parts, by name, without the bridge's wrappers."""

    def children(module: Any) -> dict[str, Any]:
        return {name: getattr(child, "original_component", child) for name, child in module.named_children()}

    parts = children(layer)
    return parts | children(parts["self_attn"]) | children(parts["mlp"])


def _has_users_hooks(model: Model) -> bool:
    """Whether any module has a hook, apart from those that the libraries leave to record values."""
    return any(
        not getattr(hook, "__module__", "").startswith(LIBRARIES_OWN_HOOKS)
        for module in model.original_model.modules()
        for hook in (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
    )
