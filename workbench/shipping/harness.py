"""Run EleutherAI's lm-evaluation-harness (the `lm-eval` extra) on a steered model."""

from importlib.util import find_spec
from typing import Any

from workbench.checks import check_count
from workbench.model.classes import Model, context_length
from workbench.passes.run import check_variants


def lm_eval_model(
    model: Model,
    intervention: Any = None,
    *,
    max_length: int | None = None,
    batch_tokens: int | None = None,
) -> Any:
    """The `model` argument of `lm_eval.simple_evaluate`, with the intervention at every position.

    Args:
        model: a TransformerLens model.
        intervention: an intervention, a direction, a cone or a detector. By default the model is unchanged.
        max_length: the most tokens in a text, by default the model's context. As with lm-eval's own Hugging
            Face model, a longer one loses its first tokens.
        batch_tokens: tokens in a batch. The default suits the device.
    """
    if find_spec("lm_eval") is None:
        raise ModuleNotFoundError("lm-eval is not installed; run `pip install lm-eval`.")
    from workbench.shipping.harness_model import SteeredLM

    [intervention] = check_variants(model, [intervention])
    max_length = context_length(model) if max_length is None else max_length
    check_count("max_length", max_length, least=2, most=context_length(model))
    return SteeredLM(model, intervention and intervention.starting("all"), max_length, batch_tokens)
