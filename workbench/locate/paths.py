"""Path patching (Wang et al., 2022): a sender's patch reaches the answer only through chosen receivers.

(1) Patch the sender and hold every other head at its unpatched output. MLPs recompute. Record the receivers'
    queries, keys or values. For the path to the logits, this run's margin is the result.
(2) Run again, with only those recorded inputs patched. All that lies above the receivers recomputes.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Integral
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from workbench.checks import check_choice, checked_heads
from workbench.hooks import Hooks, Intervention, z_site
from workbench.model.classes import Model, recording
from workbench.passes.pairs import Rows, Run

Heads = Sequence[tuple[int, int]]
INPUTS = {"q": "queries", "k": "keys", "v": "values"}


def chosen_heads(model: Model, heads: Any) -> list[tuple[int, int]]:
    """One (layer, head) pair, several, or those of a circuit."""
    if isinstance(heads, Intervention):
        heads = getattr(heads, "heads", None)
    alone = isinstance(heads, tuple | list) and all(isinstance(each, Integral) for each in heads)
    return checked_heads([heads] if alone else heads, model.cfg.n_layers, model.cfg.n_heads)


def hold(z: Tensor, hook: Any, *, unpatched: Tensor) -> Tensor:
    """Step 1, as a hook function."""
    return unpatched.to(z)


def feed(inputs: Tensor, hook: Any, *, recorded: Tensor) -> Tensor:
    """Step 2 runs each text twice, and all heads of the first copy read the recorded inputs."""
    return torch.cat([recorded.to(inputs), inputs[len(recorded) :]])


def receive(z: Tensor, hook: Any, *, heads: list[int]) -> Tensor:
    """The receivers alone keep what they made of them. So a head that shares their keys is not patched."""
    fed, merged = z.chunk(2)[0], z.chunk(2)[1].clone()
    merged[:, :, heads] = fed[:, :, heads]
    return torch.cat([merged, merged])


def holding(run: Run, rows: Rows, layers: range, width: int) -> Hooks:
    """Hooks that hold the heads of these `layers` as `run` has them cached."""
    return [(name, partial(hold, unpatched=run.cache[name][rows, -width:])) for name in map(z_site, layers)]


@dataclass(frozen=True)
class Path:
    """Where a patch may go: into the `inputs` of the `receivers`, or with none of them to the logits."""

    receivers: Heads
    inputs: str
    layers: int

    @classmethod
    def checked(cls, model: Model, site: str, to: Heads | str | None, via: str | None) -> "Path | None":
        """What `patch` was asked for, or None if it was asked for no path."""
        check_choice("via", via, [*INPUTS, "logits", None])
        if to is None and via is None:
            return None
        if isinstance(to, str | None) and {to, via} <= {"logits", None}:
            return cls([], "", model.cfg.n_layers)
        if isinstance(to, str | None) or via == "logits":
            raise ValueError(
                f'to={to!r} with via={via!r} is no path; give to=[(9, 9)] with via="q", or to="logits".'
            )
        path = cls(chosen_heads(model, to), via or "qkv", model.cfg.n_layers)
        if site != "resid" and (lowest := min(path.receivers))[0] == 0:
            raise ValueError(f"The receiver {lowest} lies above no sender; give heads from layer 1 up.")
        if missing := set(path.points) - set(model.hook_dict):
            raise ValueError(
                f"This model has no hook point {min(missing)!r}; only to='logits' can be patched."
            )
        return path

    @property
    def points(self) -> list[str]:
        layers = sorted({layer for layer, _ in self.receivers})
        return [f"blocks.{layer}.attn.hook_{letter}" for layer in layers for letter in self.inputs]

    def senders(self, site: str) -> range:
        """The layers from which a patch can reach a receiver. The residual stream is a block's input."""
        return range(max(self.receivers)[0] + (site == "resid") if self.receivers else self.layers)

    def follow(
        self, run: Run, patch: Hooks, rows: Rows, width: int, layer: int
    ) -> Float[Tensor, "row vocab"]:
        """The logits when the hooks `patch`, which act in `layer`, go only along this path."""
        recorded: dict[str, Tensor] = {}
        held = holding(run, rows, range(layer, self.layers), width)
        direct = run.again([*held, *patch, *recording(self.points, recorded)], rows, width)
        if not self.receivers:
            return direct
        hooks: Hooks = [(name, partial(feed, recorded=recorded[name])) for name in self.points]
        for own in {layer for layer, _ in self.receivers}:
            heads = [head for at, head in self.receivers if at == own]
            hooks.append((z_site(own), partial(receive, heads=heads)))
        return run.again(hooks, rows.repeat(2), width)[: len(rows)]

    def describe(self) -> str:
        if not self.receivers:
            return "the logits"
        inputs = INPUTS.get(self.inputs, "inputs")
        return f"the {inputs} of {', '.join(f'{layer}.{head}' for layer, head in self.receivers)}"
