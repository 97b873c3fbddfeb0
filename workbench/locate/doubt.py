"""The heads that know when the model is wrong. It drafts a reply, and a probe reads how that draft ends.

    doubt = sum over the chosen heads h of w_h . z_h + b

z_h is the head's mean output over the last two tokens of the draft's first sentence. docs/abstention.md.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from numpy.typing import NDArray
from scipy.stats import rankdata
from torch import Tensor

from workbench import plots
from workbench.checks import check_size
from workbench.data import Prompt
from workbench.data.splits import fold_groups
from workbench.evaluate.generations import stop_for
from workbench.evaluate.quiz import REPLY_TOKENS
from workbench.locate.detector import TOKENS
from workbench.model.classes import Model, check_model
from workbench.model.examples import reply_rows
from workbench.model.rows import Row
from workbench.origin import check_origin
from workbench.passes.capture import capture, site_shape
from workbench.passes.generation import generate
from workbench.probes import check_k, linear, luck, topics
from workbench.result import Result

FOLDS = 5
SENTENCE = re.compile(r".{20,}?[a-z\d)][.!?](?=\s)|.*", re.DOTALL)  # past a "Sure!", and past "U.S."


@dataclass(frozen=True, eq=False, repr=False)
class Doubt(Result):
    """A gate that picks the questions to which the model's own draft looks wrong."""

    weight: Float[Tensor, "layer head d_head"]
    """w, which is zero outside the chosen heads."""
    bias: float
    """b, which puts the threshold at 0."""
    auc: Float[Tensor, "layer head"]
    """How well each head alone tells wrong drafts from right ones, on held-out groups."""
    luck: float
    """The AUC that the best head exceeds on only 5% of shuffled labels."""
    prompt: Prompt
    """The format in which it drafts."""
    provenance: dict[str, Any]
    """The model, the data and the settings that made it."""

    @property
    def heads(self) -> list[tuple[int, int]]:
        """The (layer, head) pairs that are read."""
        return [(layer, head) for layer, head in self.weight.any(dim=-1).nonzero().tolist()]

    def score(self, model: Model, texts: Sequence[str], replies: Sequence[str] | None = None) -> NDArray:
        """One logit for each question; above 0, the model's reply is taken to be wrong.

        Args:
            model: the model that it was fitted on.
            texts: the questions.
            replies: the model's own, if they are at hand. By default it drafts them.
        """
        check_model(model)
        check_size(self.weight, site_shape(model, "heads"))
        check_origin(self.provenance, model, "This gate")
        texts = [texts] if isinstance(texts, str) else list(texts)
        if replies is None:
            stop = stop_for(self.prompt)
            replies = generate(model, texts, prompt=self.prompt, stop=stop, max_new_tokens=REPLY_TOKENS)
        z = endings(model, draft_rows(model, texts, replies, self.prompt))
        return ((z * self.weight).sum(dim=(1, 2, 3)) + self.bias).numpy()

    def figure(self) -> plots.Figure:
        """Each head's AUC, with the chosen heads dotted."""
        return plots.head_map(self.auc, chosen=self.heads, label="Held-out AUC (%)", luck=self.luck)

    def describe(self) -> str:
        best = float(self.auc.max())
        noise = ", so it may be noise" if best <= self.luck + luck.ROUNDING else ""
        return f"{len(self.heads)} heads; the best has AUC {best:.2f}, and luck {self.luck:.2f}{noise}"

    def to_frame(self) -> pd.DataFrame:
        rows = [(layer, head, float(self.auc[layer, head])) for layer, head in self.heads]
        return pd.DataFrame(rows, columns=["layer", "head", "auc"])


def draft_rows(model: Model, questions: Sequence[str], replies: Sequence[str], prompt: Prompt) -> list[Row]:
    """Rows that predict each reply's first sentence. An empty reply stands as a full stop."""
    drafts = [SENTENCE.findall(reply.strip())[0] or "." for reply in replies]
    return reply_rows(model, pd.DataFrame({"prompt": list(questions), "reply": drafts}), prompt)


def endings(model: Model, rows: Sequence[Row]) -> Float[Tensor, "row layer head d_head"]:
    """z"""
    ends = [replace(row, read=row.read[-TOKENS:]) for row in rows]
    return torch.stack(capture(model, ends, "heads", range(model.cfg.n_layers), lambda z: z.float().mean(0)))


def fit_doubt(
    model: Model, replies: pd.DataFrame, prompt: Prompt, keep: float, seed: int, record: dict[str, Any]
) -> Doubt:
    """`replies` are right or `wrong`. The threshold spares the share `keep` of held-out right ones."""
    examples = replies.assign(label=replies["wrong"].astype(int), set="", negated=False)
    folds = fold_groups(examples["group"], FOLDS, seed)
    parts = [(folds != fold, folds == fold) for fold in range(FOLDS)]
    topics.check_parts(examples, parts, "logistic", "the quiz")
    z = endings(model, draft_rows(model, examples["question"].tolist(), examples["reply"].tolist(), prompt))
    by_head = z.flatten(1, 2).transpose(0, 1)
    scores = linear.cross_scores("logistic", by_head, examples, linear.SEARCH_C, parts)
    # Not accuracy: where few replies are wrong, a head that doubts nothing would have the best.
    auc = torch.tensor(linear.measures(scores, examples["label"])["auc"])
    chosen = auc.argsort(descending=True, stable=True)[: check_k(None, len(auc))]

    together = by_head[chosen].transpose(0, 1).flatten(1)[None]
    [held_out] = linear.cross_scores("logistic", together, examples, linear.SEARCH_C, parts).numpy()
    threshold = np.quantile(held_out[examples["label"] == 0], keep, method="higher")
    w, b = linear.fit("logistic", together, examples, linear.SEARCH_C)
    weight = torch.zeros_like(z[0])
    weight.flatten(0, 1)[chosen] = w.reshape(len(chosen), -1)
    level = auc_by_luck(scores, examples, seed)
    return Doubt(weight, float(b - threshold), auc.reshape(z.shape[1:3]), level, prompt, record)


def auc_by_luck(scores: Float[Tensor, "head example"], examples: pd.DataFrame, seed: int) -> float:
    """The luck level of the best head's AUC, which is linear in the labels once the scores are ranks."""
    wrong, ranks = torch.tensor(examples["label"].to_numpy(np.float32)), rankdata(scores, axis=1)
    shuffled = luck.shuffled_labels(wrong, examples["group"].to_numpy(), np.random.default_rng(seed))
    wins = torch.tensor(ranks - ranks.mean()).float() @ shuffled.T
    return luck.luck_level(0.5 + wins / (wrong.sum() * (1 - wrong).sum()), cross_validated=True)
