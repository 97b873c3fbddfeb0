"""The one way from a direction, a cone or a detector to an intervention or a vector."""

from typing import Any, Literal

from torch import Tensor

Reading = Literal["ablation", "addition"]


def direction_of(thing: Any) -> Any:
    """A detector's direction. Anything else is returned as it is."""
    return thing.direction if hasattr(thing, "score") and hasattr(thing, "direction") else thing


def as_intervention(thing: Any, reading: Reading | None = None) -> Any:
    """An intervention as it is, or the one that a direction, a cone's centre or a detector stands for.

    One that has a layer could be added or ablated, so it is refused unless the caller has a `reading`.
    """
    name, found = type(thing).__name__, direction_of(thing)
    if hasattr(found, "hooks_at"):
        return found
    if not hasattr(found, "ablation"):
        raise ValueError(
            f"A {name} is not an intervention; give a HeadShift, an Addition, an Ablation or a Direction."
        )
    if reading is None and found.layer is not None:
        own = name.lower() + ("" if found is thing else ".direction")
        raise ValueError(
            f"This {name} could be added at layer {found.layer}, or ablated everywhere; give "
            f"{own}.addition() or {own}.ablation()."
        )
    return found.addition() if reading == "addition" else found.ablation()


def as_vector(thing: Any) -> Tensor:
    """The vector of a direction, a cone's centre, a detector or an intervention. A tensor is kept."""
    found = direction_of(thing)
    if not hasattr(found, "hooks_at"):
        return getattr(found, "vector", found)
    acting = found.picked() or found
    if len(acting.parts) > 1:
        raise ValueError(f"This has several parts ({found.describe()}); give one of its .parts.")
    if not hasattr(acting.parts[0], "vector"):
        raise ValueError(f"A {type(found).__name__} has no vector; give a direction, or a tensor.")
    return acting.parts[0].vector
