"""The notebook widget."""

import sys
from types import ModuleType
from typing import TYPE_CHECKING, Any, cast

from workbench.checks import check_count
from workbench.data import read_text
from workbench.explore.inputs import Inputs, inputs_of
from workbench.explore.views import Source, Study
from workbench.geometry import Concept
from workbench.hooks import Intervention, as_intervention, direction_of
from workbench.probes import HeadMap

if TYPE_CHECKING:
    from workbench.explore.widget import Dial, Explorer

__all__ = ["explore", "inputs_of"]

FIRST_PROMPT = "Why is the sky blue?"


def explore(
    model: Any,
    data: Source | Intervention,
    heads: HeadMap | None = None,
    *,
    prompt: str | list[dict[str, str]] | None = None,
    alpha: float | None = None,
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
            simpler widget: a strength, a prompt, and base and steered text with its KL.
        heads: a map from `wb.probe`. By default, logistic probes are fitted.
        prompt: the first text or conversation to continue. It is put in the format that the activations
            or the map record. By default it comes from the last example.
        alpha: the slider's first position: standard deviations (2 by default), or a multiple of the
            intervention (1 by default).
        rho: how many last tokens give the direction.
        text: ordinary text, for the KL: a name, a path or a list.
        passages: how many passages of `text` are used. More are slower and more exact.
        max_new_tokens: the length of the greedy text, in tokens.
        chat: treat the prompt as a user's message, and collect questions or statements likewise.
    """
    try:
        from workbench.explore.widget import Dial, Explorer
    except ModuleNotFoundError as error:
        raise ValueError(
            f"The widget needs {error.name}; run `pip install anywidget`, or install the `notebook` extra."
        ) from error
    check_count("passages", passages)
    ordinary = read_text(text)[:passages]
    if isinstance(direction_of(data), Intervention | Concept):
        inputs = Inputs(model=model, intervention=as_intervention(data), passages=ordinary)
        prompt = FIRST_PROMPT if prompt is None else prompt
        return Dial(inputs, prompt, 1.0 if alpha is None else alpha, chat, max_new_tokens)
    study = Study(model, cast(Source, data), heads, chat)
    prompt = study.first_prompt() if prompt is None else prompt
    return Explorer(study, ordinary, prompt, 2.0 if alpha is None else alpha, rho, max_new_tokens)


class _CallableModule(ModuleType):
    """Importing this package binds `wb.explore` to it, over the function, so it has to be callable."""

    __wrapped__ = staticmethod(explore)

    def __call__(self, *args: Any, **kwargs: Any) -> "Explorer | Dial":
        return explore(*args, **kwargs)


sys.modules[__name__].__class__ = _CallableModule
sys.modules[__name__].__doc__ = explore.__doc__
