"""A cone in its own first dimensions, with the statements and the difference in means."""

from typing import Any

import pandas as pd
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from workbench import plots
from workbench.data import Questions, Statements
from workbench.data.judge import Judge
from workbench.evaluate.judging import Judgement, block_inputs, statement_rows
from workbench.evaluate.switching import Switching, rays_of, switching
from workbench.geometry import Cone, Direction, as_direction, has_rays
from workbench.hooks.conversion import DEPENDENT
from workbench.model.classes import Model
from workbench.passes.run import check_variants


def cone_picture(
    model: Model,
    test: Statements | Questions,
    cone: Cone,
    direction: Any,
    *,
    judge: Judge | None = None,
    samples: int = 8,
    seed: int = 0,
) -> plots.Figure:
    """Draw a cone's rays, each in the colour of its ASR, among the statements and the difference in means.

    Args:
        model: a TransformerLens model.
        test: held-out statements, or contrast pairs.
        cone: its first two or three basis vectors are the axes.
        direction: the difference in means. The statements are read at its layer and position.
        judge: by default the one that `cone` was fitted with.
        samples: how many rays to draw from the cone, beside its basis.
        seed: fixes them.
    """
    if not has_rays(cone):
        raise ValueError(
            f"A {type(cone).__name__} has no rays to draw; give a cone, from wb.fit_cone or wb.Cone."
        )
    cone, direction = cone.as_cone(), as_direction(direction)
    check_variants(model, [direction.addition()])
    result = switching(
        model, test, cone, judge=judge, samples=samples, addition=False, controls=False, seed=seed
    )
    x = stream_at(model, result.baseline, direction)
    return plots.cone(*places(x, result, cone, direction, samples, seed))


def places(
    x: Float[Tensor, "statement d_model"],
    result: Switching,
    cone: Cone,
    direction: Direction,
    samples: int,
    seed: int,
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The tables of `plots.cone`, from the residuals of what `switching` measured with `samples` and `seed`.

    Statements are measured from the false ones' mean, where DIM starts. The rays have length 1.
    """
    r, answers = direction.vector.detach().cpu().float(), result.baseline.answers
    axes = cone.basis[:3]
    if cone.size == 1:
        rest = r - r @ axes.T @ axes  # only rounding, if the cone is DIM itself
        axes = torch.cat([axes, F.normalize(rest * (rest.norm() > DEPENDENT * r.norm()), dim=0)[None]])

    def placed(vectors: Tensor) -> pd.DataFrame:
        return pd.DataFrame((vectors @ axes.T).tolist(), columns=list("xyz")[: len(axes)])

    points = placed(x - x[torch.tensor(answers["label"].to_numpy() == 0)].mean(dim=0))
    names, _, units = zip(*rays_of(cone, samples, seed), strict=True)
    asr = result.table.query("action == 'ablation' and on == 'true'").set_index("direction")["asr"]
    rays = placed(torch.stack([*units, r])).assign(ray=[*names, "DIM"], asr=[*asr[list(names)], None])
    return points.assign(label=answers["label"], text=answers["statement"]), rays


@torch.no_grad()
def stream_at(model: Model, baseline: Judgement, direction: Direction) -> Float[Tensor, "statement d_model"]:
    """Each statement's residual at a direction's layer and position."""
    rows = statement_rows(model, baseline.judge, baseline.answers["statement"])
    return block_inputs(model, rows, [direction.addition().layer], -direction.position)[0, :, 0].float()
