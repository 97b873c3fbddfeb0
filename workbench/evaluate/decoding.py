"""How well a fresh probe reads the labels, as an AUC with its interval."""

import numpy as np
from jaxtyping import Bool, Float, Int
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from torch import Tensor

from workbench.checks import NotApplicable
from workbench.data import Statements
from workbench.data.splits import fold_groups
from workbench.evaluate.paired import Z

Labels = Bool[np.ndarray, " statement"]


def quarters(statements: Statements, seed: int) -> Int[np.ndarray, " statement"]:
    """Each statement's part, 0 to 3. No group is in two parts, and every part has both classes."""
    groups, labels = statements.frame["group"], statements.frame["label"]
    if groups.nunique() < 4 or labels.groupby(quarter := fold_groups(groups, 4, seed)).nunique().min() < 2:
        raise NotApplicable("Too few groups of statements to put both labels in each quarter; give more.")
    return quarter


def auc_interval(scores: ArrayLike, true: Labels, groups: np.ndarray) -> dict[str, float]:
    """The `auc` and its 95% score interval (Newcombe, 2006, method 5), counting each class in groups."""
    auc, m, n = float(roc_auc_score(true, scores)), len(set(groups[true])), len(set(groups[~true]))
    a = np.append(np.linspace(0, 1, 2001), auc)
    variance = a * (1 - a) * (1 + ((m + n) / 2 - 1) * ((1 - a) / (2 - a) + a / (1 + a))) / (m * n)
    accepted = a[(auc - a) ** 2 <= Z**2 * variance]
    return {"auc": auc, "low": float(accepted.min()), "high": float(accepted.max())}


def probe_scores(
    x: Float[Tensor, "statement ..."], true: Labels, test: Tensor, probe: BaseEstimator | None = None
) -> Float[np.ndarray, " test"]:
    """Train a probe, by default a logistic one, on `x`, and score `test`.

    All features share one scale: one for each would blow up the rounding that is left of an erased one.
    """
    train, held_out = (each.flatten(1).cpu().double().numpy() for each in (x, test))
    mean, scale = train.mean(axis=0), train.var(axis=0).mean() ** 0.5 or 1.0
    fitted = (probe or LogisticRegression(max_iter=1000)).fit((train - mean) / scale, true)
    return fitted.predict_proba((held_out - mean) / scale)[:, 1]
