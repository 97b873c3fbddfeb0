"""Least-squares concept erasure (LEACE; Belrose et al., arXiv:2306.03819), by the `concept-erasure` package.

r(x) = x - W^+ P W (x - mean), where W whitens x and P projects onto the columns of W Cov(x, z). It is the
smallest change after which x is uncorrelated with z. The hook is `erase` in hooks/spans.py.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from concept_erasure import LeaceEraser
from jaxtyping import Bool, Float, Int
from sklearn.neural_network import MLPClassifier
from torch import Tensor

from workbench.checks import check_count, check_seed, checked_layers
from workbench.data import Questions, Statements
from workbench.data.judge import Judge
from workbench.evaluate import judging
from workbench.evaluate.decoding import Labels, auc_interval, probe_scores, quarters
from workbench.evaluate.drift import Text
from workbench.evaluate.interchange import tail_width
from workbench.evaluate.judging import Judgement
from workbench.evaluate.retention import REPLY_TOKENS, Instructions
from workbench.hooks import residual_site
from workbench.hooks.spans import Eraser
from workbench.methods.dim import DEEPEST
from workbench.model.classes import Model
from workbench.model.identity import provenance
from workbench.model.rows import Row, common_length
from workbench.passes.run import states

CANDIDATES = 6
MLP = {"hidden_layer_sizes": (16,), "solver": "lbfgs", "alpha": 1.0, "tol": 1e-3, "max_iter": 2000}
ARMS = ["Base", "Erased", "Random"]


def concept(
    true: Bool[Tensor, " token"], from_end: Int[Tensor, " token"], width: int
) -> Float[Tensor, "token width"]:
    """z: for each of a prompt's last `width` positions, the centred label there and 0 elsewhere.

    A model writes the label in another direction at each position, and one column would leave the rest.
    """
    label = true.double() - true[from_end == 0].double().mean()
    return label[:, None] * (from_end[:, None] == torch.arange(width))


def leace(x: Float[Tensor, "token d_model"], z: Float[Tensor, "token width"], layer: int) -> Eraser:
    # The package's two safeguards would each leave some of the correlation.
    r = LeaceEraser.fit(x.cpu().double(), z, svd_tol=1e-6, constrain_cov_trace=False)
    return Eraser([layer], *(each.float()[None] for each in (r.proj_right, r.proj_left.T, r.bias)))


def _joined(first: Eraser | None, then: Eraser) -> Eraser:
    if first is None:
        return then
    names = ("reads", "writes", "mean")
    return Eraser(first.layers + then.layers, *(torch.cat([vars(first)[n], vars(then)[n]]) for n in names))


def _fit_each(
    model: Model, rows: list[Row], true: Labels, width: int, layers: Sequence[int], earlier: Eraser | None
) -> list[Eraser]:
    """For each of `layers`, `earlier` and then that block. Every token is fitted, since all are changed."""
    shared = min(min(common_length(rows[0].ids, row.ids), len(row.ids) - width) for row in rows)
    rows = [replace(row, read=range(shared if n else 0, len(row.ids))) for n, row in enumerate(rows)]
    counts = torch.tensor([len(row.read) for row in rows])
    from_end = torch.cat([torch.arange(count).flip(0) for count in counts])
    z = concept(torch.tensor(true).repeat_interleave(counts), from_end, width)
    [(_, x)] = states(model, rows, [earlier], [residual_site(layer) for layer in layers])
    return [_joined(earlier, leace(x[residual_site(layer)], z, layer)) for layer in layers]


@torch.no_grad()
def fit_eraser(
    model: Model,
    train: Statements | Questions | Judgement,
    *,
    layer: int | Sequence[int] | None = None,
    judge: Judge | None = None,
    text: Text | Instructions = "instructions",
    instructions: int = 16,
    statements: int = 256,
    seed: int = 0,
) -> Eraser:
    """Erase what is linearly readable of the labels, and measure what that does. See `Eraser.effects`.

    Half of the groups fit the eraser. A quarter choose the block and train fresh probes on the last block's
    output, and the other quarter test them and the model's answers.

    Args:
        model: a TransformerLens model.
        train: statements, contrast pairs, or `wb.judge`'s result on either, which brings its own judge.
        layer: the block at whose input to erase, or several, each fitted after those before it have acted.
            By default it is the one, of up to six, that leaves the least gap between the classes' margins.
        judge: how to ask, and how to read the answer. By default in chat, if the model has a template.
        text: instructions for the KL: a name, a path or a list.
        instructions: how many of them are used.
        statements: at most this many of them are used.
        seed: sets the sample, its split, the random erasure and the MLP.
    """
    check_count("instructions", instructions)
    check_seed(seed)
    baseline = train if isinstance(train, Judgement) else None
    judge = judging.choose_judge(model, baseline.judge if baseline else judge)
    train = judging.sampled(baseline.statements if baseline else train, statements, seed)
    depth, text = model.cfg.n_layers, Instructions.of(model, text, judge.chat)
    if layer is None:
        rounds = [sorted(set(np.linspace(depth // 3, DEEPEST * depth, CANDIDATES, dtype=int).tolist()))]
    else:
        rounds = [[each] for each in checked_layers(layer if isinstance(layer, Iterable) else [layer], depth)]
    part = np.maximum(quarters(train, seed) - 1, 0)
    judging.baseline_of(model, baseline or train, judge).calibrated().refuse_chance()
    erasing, probing, testing = (train.frame[part == number] for number in range(3))
    rows = judging.statement_rows(model, judge, erasing["statement"])

    eraser, width = None, tail_width(model, judge, rows)
    for layers in rounds:
        tried, best = _fit_each(model, rows, erasing["label"].to_numpy() == 1, width, layers, eraser), 0
        if len(tried) > 1:
            answers = judging.judge_many(model, train.select(probing["id"]), tried, judge)
            best = int(np.argmin([abs(judging.margin_unit(each)) for each in answers]))
        eraser = tried[best]
    assert eraser is not None
    changed = [eraser, eraser.randomised(np.random.default_rng(seed))]
    kl = text.kl(changed, text.held_out[:instructions], REPLY_TOKENS)["kl"]
    effects = _readers(model, changed, judge, probing, testing, seed)
    effects["kl"] = effects["arm"].map(dict(zip(ARMS, [0.0, *kl], strict=True)))
    record = provenance(model, train, method="leace", seed=seed, **judge.format.record())
    return replace(eraser, effects=effects, prompt=judge.format, provenance=record)


def _readers(
    model: Model, changed: list[Eraser], judge: Judge, probing: pd.DataFrame, testing: pd.DataFrame, seed: int
) -> pd.DataFrame:
    rows = judging.statement_rows(model, judge, [*probing["statement"], *testing["statement"]])
    finals, table = states(model, rows, [None, *changed]), []
    taught, true = (each["label"].to_numpy() == 1 for each in (probing, testing))
    for arm, (final, _) in zip(ARMS, finals, strict=True):
        x, test = final[:, : model.cfg.d_model].tensor_split([len(probing)])
        mlp = MLPClassifier(**MLP, random_state=seed % 2**32)
        scores: dict[str, Any] = {
            "answer": judging.margins(model, judge, final[len(probing) :]).tolist(),
            "linear probe": probe_scores(x, taught, test),
            "MLP probe": probe_scores(x, taught, test, mlp),
        }
        for reader, own in scores.items():
            interval = auc_interval(own, true, testing["group"].to_numpy())
            table.append({"reader": reader, "arm": arm} | interval)
    return pd.DataFrame(table)
