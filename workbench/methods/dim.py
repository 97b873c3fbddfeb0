"""Difference in means (DIM), with its layer and position chosen as in Arditi et al.'s refusal pipeline."""

import math
from collections.abc import Sequence
from dataclasses import replace

import pandas as pd
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor

from workbench.checks import check_count, check_seed, checked_layer
from workbench.data import Statements, split_groups
from workbench.data.judge import Judge
from workbench.data.splits import digest
from workbench.evaluate.drift import Text
from workbench.evaluate.judging import check_statements, choose_judge, judgement_from, margins, statement_rows
from workbench.evaluate.retention import Continuations, split_instructions
from workbench.geometry import KL_LIMIT, Direction
from workbench.hooks import Intervention
from workbench.model.classes import Model
from workbench.model.identity import provenance
from workbench.model.rows import Row, common_length
from workbench.passes.capture import capture
from workbench.passes.run import states
from workbench.probes import Activations, Tokens

FITTING_SHARE = 0.75
MOST_POSITIONS = 5
DEEPEST = 0.8  # later directions are close to the answer tokens themselves
FEWEST_LAYERS_TO_TRIM = 5
PLATEAU = 0.9
INSTRUCTIONS = 16
ROUNDING = 1e-5


@torch.no_grad()
def dim(
    model: Model,
    train: Statements,
    *,
    judge: Judge | None = None,
    calibrate: bool = False,
    statements: int = 256,
    shortlist: int = 8,
    text: Text = "instructions",
    seed: int = 0,
) -> Direction:
    """r = mean(true) - mean(false) of a block's input, over the statements that the model has right.

    Three quarters of the statements give a candidate at each layer and position, and the rest choose among
    them. For a concept that no judge can be asked about, use `mean_direction`.

    Args:
        model: a TransformerLens model.
        train: true and false statements.
        judge: how to ask, and how to read the answer. By default in chat, if the model has a template.
        calibrate: fit the judge's threshold on these statements.
        statements: at most this many of them are used.
        shortlist: how many candidates that separate the classes well are really ablated and added.
        text: instructions for the KL filter: a name, a path or a list.
        seed: sets the sample and its split.
    """
    check_statements(train)
    check_count("statements", statements, 4)
    check_count("shortlist", shortlist)
    check_seed(seed)
    judge, instructions = choose_judge(model, judge), split_instructions(text)[0][:INSTRUCTIONS]
    sample = train.sample(statements, seed)
    check_statements(sample)
    rows = statement_rows(model, judge, sample.frame["statement"])
    hidden, stream = _read_stream(model, rows)
    baseline = judgement_from(model, sample, judge, rows, hidden, calibrate)
    baseline.refuse_chance()

    true, right = torch.tensor(sample.frame["label"].to_numpy() == 1), torch.tensor(baseline.right.to_numpy())
    fitting = torch.tensor(split_groups(sample.frame["group"], FITTING_SHARE, seed))
    fit, validation = right & fitting, right & ~fitting
    if any(len(true[part].unique()) < 2 for part in (fit, validation)):
        raise ValueError(
            "Too few statements are judged rightly to leave both classes in the fitting and validation "
            "parts; give more statements."
        )
    vectors = torch.stack([mean_difference(layer[fit], true[fit]) for layer in stream])
    candidates = _candidates(vectors, stream, true, validation)

    tried = _shortlist(candidates, model.cfg.n_layers, shortlist)
    directions = [
        Direction(vectors[layer, position].clone(), layer, position)
        for layer, position in zip(tried["layer"].tolist(), tried["position"].tolist(), strict=True)
    ]
    ablations, additions = [each.ablation() for each in directions], [each.addition() for each in directions]
    scores = pd.DataFrame(
        {
            "ablation_margin": _mean_margins(model, baseline.judge, rows, validation & true, ablations),
            "addition_margin": _mean_margins(model, baseline.judge, rows, validation & ~true, additions),
            "kl": Continuations.of(model, instructions, judge.chat, 1)
            .kl(model, ablations)[0]
            .mean(1)
            .tolist(),
        },
        index=tried.index,
    )
    failures = pd.DataFrame(
        {"KL": ~(scores["kl"] <= KL_LIMIT), "addition": ~(scores["addition_margin"] >= 0)}
    )
    best = scores.assign(failures=failures.sum(axis=1)).sort_values(["failures", "ablation_margin"]).index[0]
    record = provenance(
        model,
        train,
        method="dim",
        calibrate=calibrate,
        shortlist=shortlist,
        seed=seed,
        **judge.format.record(),
    )
    return replace(
        directions[tried.index.tolist().index(best)],
        candidates=candidates.join(scores).assign(chosen=candidates.index == best),
        failed=[name for name in failures.columns if failures.at[best, name]],
        judge=baseline.judge,
        provenance=record
        | {"baseline": baseline.summary(), "instructions_seen": list(map(digest, instructions))},
    )


def mean_direction(activations: Activations, layer: int, *, tokens: Tokens = 1) -> Direction:
    """mean(true) - mean(false) of any labelled texts' activations, with no judge and no search.

    Args:
        activations: from `collect` at the site "resid", "attn" or "mlp".
        layer: the block, counted from 0, or from the end if negative.
        tokens: each example is the mean over this many last tokens, or with "peek" its Random Peek token.
    """
    if not isinstance(activations, Activations) or activations.site == "heads":
        raise ValueError(
            "A direction lies in the residual stream; give wb.collect(model, data, site='resid')."
        )
    layer, true = checked_layer(layer, activations.shape[0]), activations.labels == 1
    if true.all() or not true.any():
        raise ValueError("The examples are all of one class; a direction needs both true and false ones.")
    settings = activations.provenance.get("settings", {}) | {"method": "mean_direction", "tokens": tokens}
    # What a block writes is first in the stream at the next block's input, and the last block has none.
    enters = layer + (activations.site != "resid")
    return Direction(
        mean_difference(activations.pooled(tokens, layer)[:, 0], true),
        enters if enters < activations.shape[0] else None,
        provenance=activations.provenance | {"settings": settings},
    )


def mean_difference(x: Float[Tensor, "row ... d_model"], true: Bool[Tensor, " row"]) -> Tensor:
    return (x[true].double().mean(dim=0) - x[~true].double().mean(dim=0)).float()


def _read_stream(
    model: Model, rows: Sequence[Row]
) -> tuple[Float[Tensor, "row d_model"], list[Float[Tensor, "row position d_model"]]]:
    """The final residual, and each block's input at the closing tokens that all prompts have in common."""
    closing = min(common_length(row.ids[::-1], rows[0].ids[::-1]) for row in rows)
    count = min(max(closing, 1), MOST_POSITIONS)
    wider = [replace(row, read=range(len(row.ids))[-count:]) for row in rows]
    *stream, final = (
        torch.stack(capture(model, wider, "resid", range(model.cfg.n_layers + 1))).flatten(3).unbind(2)
    )
    return final[:, -1].to(next(model.unembed.parameters()).device), [layer.float() for layer in stream]


def _candidates(
    vectors: Float[Tensor, "layer position d_model"], stream: list[Tensor], true: Tensor, validation: Tensor
) -> pd.DataFrame:
    """Each candidate's `separation` of the validation classes, in standard deviations."""
    rows: list[tuple[int, int, float]] = []
    for layer, (vector, x) in enumerate(zip(vectors, stream, strict=True)):
        along = (x[validation] * F.normalize(vector, dim=-1)).sum(dim=-1)
        classes = along[true[validation]], along[~true[validation]]
        spread = (sum(each.var(dim=0, correction=0) for each in classes) / 2) ** 0.5
        noise = ROUNDING * x.norm(dim=-1).mean(dim=0)
        separation = (classes[0].mean(dim=0) - classes[1].mean(dim=0)) / (spread + noise)
        # Before any attention, a token that all prompts share holds nothing about the statement.
        separation[vector.norm(dim=-1) <= noise] = math.nan
        rows += zip([layer] * len(vector), range(-len(vector), 0), separation.tolist(), strict=True)
    return pd.DataFrame(rows, columns=["layer", "position", "separation"])


def _shortlist(candidates: pd.DataFrame, layers: int, count: int) -> pd.DataFrame:
    """The positions take turns, each with its earliest layers that separate nearly as well as its best.

    Separation stays high in later layers, where an addition comes too late to change the answer.
    """
    end = math.floor(DEEPEST * layers) if layers >= FEWEST_LAYERS_TO_TRIM else layers
    allowed = candidates[candidates["layer"] < end].dropna()
    if allowed.empty:
        raise ValueError(
            "True and false statements have the same mean at the input of every block that DIM may use; "
            "use a deeper model."
        )
    plateau = PLATEAU * allowed.groupby("position")["separation"].transform("max")
    ranked = allowed.assign(score=allowed["separation"].clip(upper=plateau))
    ranked = ranked.sort_values(["score", "layer"], ascending=[False, True])
    return ranked.assign(turn=ranked.groupby("position").cumcount()).nsmallest(count, "turn")


def _mean_margins(
    model: Model, judge: Judge, rows: Sequence[Row], which: Tensor, variants: Sequence[Intervention]
) -> list[float]:
    chosen = [rows[number] for number in which.nonzero()[:, 0].tolist()]
    return [margins(model, judge, hidden).mean().item() for hidden, _ in states(model, chosen, variants)]
