"""A cone in its own first dimensions, with the statements and the difference in means."""

from dataclasses import dataclass
from typing import Any

import pandas as pd
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from workbench import plots
from workbench.checks import check_type
from workbench.data import Questions, Statements
from workbench.data.judge import Judge
from workbench.evaluate.judging import Judgement, block_inputs, statement_rows
from workbench.evaluate.switching import Switching, rays_of, switching
from workbench.geometry import Cone, Direction, as_direction
from workbench.hooks.conversion import DEPENDENT
from workbench.model.classes import Model
from workbench.passes.run import check_variants
from workbench.result import Result


@dataclass(frozen=True, eq=False, repr=False)
class ConePicture(Result):
    """Places along b1, b2 and b3, as `x`, `y` and `z`. At size 1, `y` is along the rest of DIM."""

    points: pd.DataFrame
    """Each statement's `text`, its `label`, and its place, measured from the false statements' mean."""
    rays: pd.DataFrame
    """Each `ray`, with its `asr`: the basis vectors and the samples at length 1, and last DIM, at its own."""
    share: float
    """The share of DIM's length that lies in the dimensions shown."""

    def figure(self) -> plots.Figure:
        """The statements, DIM, and each ray in the colour of its ASR."""
        return plots.cone(self.points, self.rays)

    def describe(self) -> str:
        asr = self.rays["asr"][:-1]
        rays = f"{len(asr)} rays with ASR {asr.min():.0%} to {asr.max():.0%}"
        return f"{rays}, {len(self.points)} statements; {self.share:.0%} of DIM's length is in view"

    def to_frame(self) -> pd.DataFrame:
        return self.rays.copy()


def cone_picture(
    model: Model,
    test: Statements | Questions,
    cone: Cone,
    direction: Any,
    *,
    judge: Judge | None = None,
    samples: int = 8,
    seed: int = 0,
) -> ConePicture:
    """Ablate rays of a cone, and place them among the statements.

    Args:
        model: a TransformerLens model.
        test: held-out statements, or contrast pairs.
        cone: its first two or three basis vectors are the axes.
        direction: the difference in means. The statements are read at its layer and position.
        judge: by default the one that `cone` was fitted with.
        samples: how many rays to draw from the cone, beside its basis.
        seed: fixes them.
    """
    check_type("cone", cone, Cone, "give one from wb.fit_cone or wb.Cone")
    check_variants(model, [(direction := as_direction(direction)).addition()])
    options: dict[str, Any] = {"judge": judge, "samples": samples, "seed": seed}
    result = switching(model, test, cone, addition=False, controls=False, **options)
    return picture_of(result, cone, direction, stream_at(model, result.baseline, direction), samples, seed)


def picture_of(
    result: Switching,
    cone: Cone,
    direction: Direction,
    x: Float[Tensor, "statement d_model"],
    samples: int,
    seed: int,
) -> ConePicture:
    """From the cone's `switching` with those `samples` and that `seed`, and its statements' residuals."""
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
    share = ((axes @ r).norm() / r.norm()).item()
    return ConePicture(points.assign(label=answers["label"], text=answers["statement"]), rays, share)


@torch.no_grad()
def stream_at(model: Model, baseline: Judgement, direction: Direction) -> Float[Tensor, "statement d_model"]:
    """Each statement's residual at a direction's layer and position."""
    rows = statement_rows(model, baseline.judge, baseline.answers["statement"])
    return block_inputs(model, rows, [direction.addition().layer], -direction.position)[0, :, 0].float()
