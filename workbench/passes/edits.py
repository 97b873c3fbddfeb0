"""Which hooks a shared pass can honour, and how the tree pass calls them."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from workbench.hooks import Hooks, Intervention
from workbench.model.classes import Model, hooked_modules
from workbench.passes.schedule import acting

SHARED_SITES = ("hook_resid_pre", "attn.hook_z", "hook_attn_out", "hook_mlp_out", "hook_resid_post")


class Points:
    """A model's hook points as they are now. On the bridge, one point has several names."""

    def __init__(self, model: Model) -> None:
        self.named: dict[str, Any] = model.hook_dict
        self.layers, self.hooked = model.cfg.n_layers, hooked_modules(model)
        self.places = {
            self.named[name]: (layer, site)
            for layer in range(self.layers)
            for site in SHARED_SITES
            if (name := f"blocks.{layer}.{site}") in self.named
        }

    def matching(self, where: str | Callable[[str], bool]) -> set[Any]:
        """The points that a name or a filter stands for."""
        return {
            self.named[name] for name in ([where] if isinstance(where, str) else filter(where, self.named))
        }

    def of(self, variant: Intervention | None) -> set[Any]:
        """The points at which a variant acts."""
        hooks = [] if variant is None else variant.hooks_at(None)
        return {point for where, _ in hooks for point in self.matching(where)}

    def can_share(self, variant: Intervention | None, sites: Sequence[str] = ()) -> bool:
        """Whether texts may be cut up and packed together under this variant, while `sites` are recorded."""
        return (
            not self.hooked
            and all(part.pointwise for part in acting(variant))
            and self.of(variant) | {self.named[site] for site in sites} <= self.places.keys()
        )


class Edits:
    """TransformerLens `fwd_hooks` at the shared sites, looked up by layer and site."""

    def __init__(self, points: Points, hooks: Hooks, watching: Hooks | tuple[()] = ()) -> None:
        self.at: dict[tuple[int, str], list[tuple[Any, Callable[..., Any]]]] = {}
        self._add(points, hooks)
        self.first_layer = min((layer for layer, _ in self.at), default=points.layers)
        self._add(points, watching)

    def _add(self, points: Points, hooks: Hooks | tuple[()]) -> None:
        for where, function in hooks:
            for point in points.matching(where):
                self.at.setdefault(points.places[point], []).append((point, function))

    def __call__(self, layer: int, site: str, activation: Tensor) -> Tensor:
        for point, function in self.at.get((layer, site), ()):
            changed = function(activation, hook=point)
            activation = activation if changed is None else changed
        return activation
