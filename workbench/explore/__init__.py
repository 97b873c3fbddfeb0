"""The notebook widget."""

import sys
from types import ModuleType
from typing import TYPE_CHECKING, Any, cast

from workbench.explore.views import Source, Steering, Study
from workbench.geometry import Concept
from workbench.hooks import Intervention, as_intervention, direction_of
from workbench.probes import HeadMap

if TYPE_CHECKING:
    from workbench.explore.dial import Dial
    from workbench.explore.widget import Explorer


def explore(
    model: Any,
    data: Source | Intervention,
    heads: HeadMap | None = None,
    *,
    prompt: str | list[dict[str, str]] | None = None,
    alpha: float = 2.0,
    rho: int = 1,
    text: Any = "prose",
    passages: int = 4,
    max_new_tokens: int = 24,
    chat: bool = False,
) -> "Explorer | Dial":
    """A widget for Jupyter and Colab: click a head to read it, and choose heads to steer a prompt.

    Args:
        model: a TransformerLens model.
        data: questions, statements, or their activations from `wb.collect`. Activations save a pass, but
            hold only each example's last tokens, and not its question. Any intervention gives a
            simpler widget: a strength, a prompt, and base and steered text side by side.
        heads: a map from `wb.probe`. By default, logistic probes are fitted.
        prompt: the first text or conversation to continue. It is put in the format that the activations
            or the map record. By default it comes from the last example.
        alpha: the slider's first position, in standard deviations.
        rho: how many last tokens give the direction.
        text: ordinary text, for the KL and for the tokens that a head promotes: a name, a path or a list.
        passages: how many passages of `text` are used. More are slower and more exact.
        max_new_tokens: the length of the greedy text, in tokens.
        chat: treat the prompt as a user's message, and collect questions or statements likewise.
    """
    try:
        from workbench.explore.dial import Dial
        from workbench.explore.widget import Explorer
    except ModuleNotFoundError as error:
        raise ValueError(
            f"The widget needs {error.name}; run `pip install anywidget`, or install the `notebook` extra."
        ) from error
    if isinstance(direction_of(data), Intervention | Concept):
        return Dial(model, as_intervention(data), prompt, chat, max_new_tokens)
    study = Study(model, cast(Source, data), heads, chat)
    steering = Steering(study, rho, text, passages, max_new_tokens)
    return Explorer(study, steering, study.first_prompt() if prompt is None else prompt, alpha)


class _CallableModule(ModuleType):
    """Importing this package binds `wb.explore` to it, over the function, so it has to be callable."""

    __wrapped__ = staticmethod(explore)

    def __call__(self, *args: Any, **kwargs: Any) -> "Explorer | Dial":
        return explore(*args, **kwargs)


sys.modules[__name__].__class__ = _CallableModule
sys.modules[__name__].__doc__ = explore.__doc__
