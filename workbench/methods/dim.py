"""Difference in means (DIM), with its layer and position chosen as in Arditi et al.'s refusal pipeline.

x is a block's input at one prompt token. The direction r is added there, x + r, or its unit vector v is
ablated from every block, x - <x, v> v: `add` and `project_out` in hooks/functions.py.
"""

import math
from dataclasses import replace

import pandas as pd
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor

from workbench.checks import NotApplicable, check_count, check_seed, checked_layer
from workbench.data import Questions, Statements, split_groups
from workbench.data.judge import Judge
from workbench.data.splits import digest
from workbench.evaluate.drift import Text
from workbench.evaluate.judging import Judgement, check_statements, judge_and_read, judge_many
from workbench.evaluate.retention import Instructions
from workbench.geometry import KL_LIMIT, Direction, as_direction, at_site
from workbench.model.classes import Model, check_model
from workbench.model.identity import provenance
from workbench.probes import Activations, Tokens

FITTING_SHARE = 0.75
DEEPEST = 0.8  # later directions are close to the answer tokens themselves
FEWEST_LAYERS_TO_TRIM = 5
PLATEAU = 0.9
INSTRUCTIONS = 16
ROUNDING = 1e-5


def mean_difference(x: Float[Tensor, "example ..."], true: Bool[Tensor, " example"]) -> Float[Tensor, "..."]:
    """r = mean(x | true) - mean(x | false). In one head, at length 1, it is also ITI's direction."""
    if true.all() or not true.any():
        raise ValueError("The examples are all of one class; a direction needs both true and false ones.")
    return (x[true].double().mean(dim=0) - x[~true].double().mean(dim=0)).float()


def separation(
    r: Float[Tensor, "... d_model"], x: Float[Tensor, "example ... d_model"], true: Bool[Tensor, " example"]
) -> Float[Tensor, "..."]:
    """The distance between the classes' means along r, in their pooled standard deviations."""
    along = (x * F.normalize(r, dim=-1)).sum(dim=-1)
    sigma = ((along[true].var(dim=0, correction=0) + along[~true].var(dim=0, correction=0)) / 2) ** 0.5
    noise = ROUNDING * x.norm(dim=-1).mean(dim=0)
    # Before any attention, a token that all prompts share holds nothing about the statement: r is rounding.
    return torch.where(r.norm(dim=-1) > noise, mean_difference(along, true) / (sigma + noise), math.nan)


def most_separating(candidates: pd.DataFrame, count: int) -> pd.DataFrame:
    """The positions take turns, each with its earliest layers that separate nearly as well as its best.

    Separation stays high in later layers, where an addition comes too late to change the answer.
    """
    plateau = PLATEAU * candidates.groupby("position")["separation"].transform("max")
    ranked = candidates.assign(score=candidates["separation"].clip(upper=plateau))
    ranked = ranked.sort_values(["score", "layer"], ascending=[False, True])
    return ranked.assign(turn=ranked.groupby("position").cumcount()).nsmallest(count, "turn")


def select(scores: pd.DataFrame) -> tuple[int, list[str]]:
    """Arditi et al.'s choice, and the filters that it fails if no candidate passes both.

    It is the lowest margin under ablation, among those with KL <= 0.1 whose addition gives a margin >= 0.
    """
    passed = pd.DataFrame({"KL": scores["kl"] <= KL_LIMIT, "addition": scores["addition_margin"] >= 0})
    best = scores.assign(failures=(~passed).sum(axis=1)).sort_values(["failures", "ablation_margin"]).index[0]
    return best, [name for name in passed if not passed.at[best, name]]


@torch.no_grad()
def dim(
    model: Model,
    train: Statements | Questions,
    *,
    layer: int | None = None,
    judge: Judge | None = None,
    calibrate: bool = False,
    statements: int = 256,
    shortlist: int = 8,
    text: Text | Instructions = "instructions",
    seed: int = 0,
) -> Direction:
    """r = mean(true) - mean(false) of a block's input, over the statements that the model has right.

    Three quarters of the statements give a candidate at each layer and position, and the rest choose among
    them. For a concept that no judge can be asked about, use `mean_direction`.

    Args:
        model: a TransformerLens model.
        train: true and false statements, or contrast pairs.
        layer: the block at whose input to read, from 0, or from the end if negative. By default it is chosen.
        judge: how to ask, and how to read the answer. By default in chat, if the model has a template.
        calibrate: fit the judge's threshold on these statements.
        statements: at most this many of them are used.
        shortlist: how many candidates that separate the classes well are really ablated and added.
        text: instructions for the KL filter: a name, a path or a list.
        seed: sets the sample and its split.
    """
    check_model(model)
    check_count("statements", statements, 4)
    check_count("shortlist", shortlist)
    check_seed(seed)
    depth = model.cfg.n_layers
    layers = range(depth) if layer is None else [checked_layer(layer, depth)]
    sample = check_statements(train).sample(statements, seed)
    baseline, stream = judge_and_read(model, sample, judge, layers, calibrate)
    baseline.refuse_chance()
    true = torch.tensor(baseline.answers["label"].to_numpy() == 1)
    right = torch.tensor(baseline.right.to_numpy())
    fitting = torch.tensor(split_groups(baseline.answers["group"], FITTING_SHARE, seed))
    fit, held = right & fitting, right & ~fitting
    if any(len(true[part].unique()) < 2 for part in (fit, held)):
        raise NotApplicable("Too few statements are judged rightly to fit and validate on; give more.")

    r = {at: mean_difference(x[fit], true[fit]) for at, x in stream.items()}
    candidates = pd.DataFrame(list(r), columns=["layer", "position"])
    candidates["separation"] = [separation(r[at], stream[at][held], true[held]).item() for at in r]
    end = math.floor(DEEPEST * depth) if len(layers) >= FEWEST_LAYERS_TO_TRIM else depth
    if (allowed := candidates[candidates["layer"] < end].dropna()).empty:
        raise ValueError(
            "True and false statements have the same mean at the input of every block that DIM may use; "
            f"use a {'deeper model' if layer is None else 'later layer'}."
        )
    places = most_separating(allowed, shortlist)[["layer", "position"]].itertuples()
    tried = {row: Direction(r[block, position], block, position) for row, block, position in places}
    instructions = Instructions.of(model, text, baseline.judge.chat)
    scores = _scores(model, tried, baseline, held, instructions)
    best, failed = select(scores)

    settings = {"method": "dim", "calibrate": calibrate, "shortlist": shortlist, "seed": seed}
    return replace(
        tried[best],
        candidates=candidates.join(scores).assign(chosen=candidates.index == best),
        failed=failed,
        judge=baseline.judge,
        prompt=baseline.judge.format,
        seen=sorted(map(digest, instructions.training[:INSTRUCTIONS])),
        provenance=provenance(model, train, **settings, **baseline.judge.format.record())
        | {"baseline": baseline.summary()},
    )


def _scores(
    model: Model, tried: dict[int, Direction], baseline: Judgement, validation: Tensor, text: Instructions
) -> pd.DataFrame:
    """True statements' mean margin under each ablation, false ones' under each addition, and the KL."""
    held_out, scores = baseline.answers[validation.numpy()], pd.DataFrame(index=list(tried))
    for action, label in {"ablation": 1, "addition": 0}.items():
        asked = baseline.statements.select(held_out["id"][held_out["label"] == label])
        variants = [getattr(each, action)() for each in tried.values()]
        frames = judge_many(model, asked, variants, baseline.judge)
        scores[f"{action}_margin"] = [frame["margin"].mean() for frame in frames]
    ablations = [each.ablation() for each in tried.values()]
    return scores.assign(kl=text.kl(ablations, text.training[:INSTRUCTIONS], 1)["kl"].to_numpy())


def mean_direction(activations: Activations, layer: int, *, tokens: Tokens = 1) -> Direction:
    """mean(true) - mean(false) of any labelled texts' activations, with no judge and no search.

    Args:
        activations: from `collect` at the site "resid", "attn" or "mlp".
        layer: the block, counted from 0, or from the end if negative.
        tokens: each example is the mean over this many last tokens, or with "peek" its Random Peek token.
    """
    if not isinstance(activations, Activations) or activations.site == "heads":
        raise ValueError("A direction is in the residual stream; give wb.collect(model, data, site='resid').")
    layer = checked_layer(layer, activations.shape[0])
    settings = activations.provenance.get("settings", {}) | {"method": "mean_direction", "tokens": tokens}
    r = mean_difference(activations.pooled(tokens, layer)[:, 0], activations.labels == 1)
    record = activations.provenance | {"settings": settings}
    known = {"prompt": activations.prompt, "seen": activations.seen, "provenance": record}
    return as_direction(at_site(r, activations.site, layer, None, activations.shape, **known))
