"""Truth Forest (Chen et al., arXiv:2312.17484), reimplemented from its description: it has no public code.

Each answer is read at one random token (Random Peek). Each head gets several probes, penalised for not being
orthogonal, and their weighted sum is the direction. The probes are in `probes/orthogonal.py`.
"""

from workbench.data import Prompt, Questions, Statements
from workbench.evaluate.drift import Text
from workbench.hooks import HeadShift
from workbench.methods.contract import reading_prompt, scales_last, with_strength
from workbench.methods.iti import check_head_settings, choose_heads
from workbench.model.classes import Model
from workbench.passes.capture import check_activations, collect
from workbench.probes import Activations, OrthogonalProbes, orthogonal_probes
from workbench.probes.directions import mean_difference, unit_shift


def truth_forest(
    model: Model,
    activations: Activations,
    probes: OrthogonalProbes | None = None,
    *,
    direction: str = "probes",
    k: int | None = None,
    alpha: float | None = None,
    kl: float | None = None,
    text: Text = "prose",
    start: str = "last",
) -> HeadShift:
    """Shift the top `k` heads along the axis of their orthogonal probes.

    Args:
        model: a TransformerLens model.
        activations: the heads' outputs on labelled examples, from `collect`.
        probes: from `workbench.probes.orthogonal_probes`. By default they are fitted here.
        direction: "probes" for the probes' axis, or "mean" for ITI's mean difference.
        k: how many heads to shift. By default 4.5% of them.
        alpha: the strength, in standard deviations of each head along its direction.
        kl: the strength instead as its cost on `text`, in nats per token. With neither, it is 0.4.
        text: ordinary text for the KL: a name, a path or a list of passages.
        start: the first steered position: "last", "c-2", "c+2" or "all".
    """
    check_activations(model, activations)
    if direction not in ("probes", "mean"):
        raise ValueError(f"direction={direction!r} is unknown; use 'probes' or 'mean'.")
    probes = orthogonal_probes(activations) if probes is None else probes
    heads = choose_heads(activations, probes.head_map, k)
    probes.head_map.warn_if_luck()
    theta = probes.axis if direction == "probes" else mean_difference(activations, heads, "peek")
    shift = unit_shift(activations, heads, theta, "peek", method="truth_forest", direction=direction)
    return with_strength(model, shift.starting(start), alpha, kl, text)


@scales_last(check_head_settings)
def fit_truth_forest(
    model: Model,
    train: Questions | Statements,
    *,
    direction: str = "probes",
    k: int | None = None,
    alpha: float | None = None,
    kl: float | None = None,
    text: Text = "prose",
    start: str = "last",
    prompt: Prompt | None = None,
    primed: bool = False,
    seed: int = 0,
) -> HeadShift:
    """Truth Forest as one method: `collect`, orthogonal probes and `truth_forest`.

    Args:
        model: a TransformerLens model.
        train: labelled questions or statements.
        direction: "probes" for the probes' axis, or "mean" for ITI's mean difference.
        k: how many heads to shift. By default 4.5% of them.
        alpha: the strength, in standard deviations of each head along its direction.
        kl: the strength instead as its cost on `text`, in nats per token. With neither, it is 0.4.
        text: ordinary text for the KL: a name, a path or a list of passages.
        start: the first steered position: "last", "c-2", "c+2" or "all".
        prompt: the format of the questions.
        primed: read the examples after the prompt's primer. As in the papers, it is left out by default.
        seed: sets the validation split and the probes' random starts.
    """
    activations = collect(model, train, window=1, prompt=reading_prompt(prompt, primed))
    probes = orthogonal_probes(activations, seed=seed)
    return truth_forest(
        model, activations, probes, direction=direction, k=k, alpha=alpha, kl=kl, text=text, start=start
    )
