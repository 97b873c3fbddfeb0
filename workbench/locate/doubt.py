"""The heads that know when the model is wrong. It drafts a reply, and a probe reads how that draft ends.

    doubt = sum over the chosen heads h of w_h . z_h + b

z_h is the head's mean output over the last two tokens of the draft's first sentence. docs/abstention.md.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from einops import rearrange
from jaxtyping import Float
from numpy.typing import NDArray
from scipy.stats import rankdata
from torch import Tensor

from workbench import plots
from workbench.checks import check_size
from workbench.data import Prompt
from workbench.data.splits import fold_groups
from workbench.evaluate.generations import stop_for
from workbench.locate.detector import TOKENS, pooled_activations
from workbench.model.chat import fingerprint
from workbench.model.classes import Model, check_model
from workbench.model.examples import reply_rows
from workbench.model.rows import Row
from workbench.model.tokens import listed
from workbench.origin import check_origin
from workbench.passes.capture import site_shape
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
    tokens: int
    """The longest draft."""
    seen: Sequence[str]
    """Fingerprints of the questions that it was fitted on."""
    provenance: dict[str, Any]
    """The model, the data and the settings that made it."""

    @property
    def heads(self) -> list[tuple[int, int]]:
        """The (layer, head) pairs that are read."""
        return [(layer, head) for layer, head in self.weight.any(dim=-1).nonzero().tolist()]

    def score(self, model: Model, texts: Any, replies: Any = None) -> NDArray[np.float32]:
        """One logit for each question; above 0, the model's reply is taken to be wrong.

        Args:
            model: the model that it was fitted on.
            texts: one question, or a list of them.
            replies: the model's own, if they are at hand. By default it drafts them.
        """
        check_model(model)
        check_size(self.weight, site_shape(model, "heads"))
        check_origin(self.provenance, model, "This gate")
        texts, stop = listed(texts), stop_for(self.prompt)
        if replies is None:
            replies = generate(model, texts, prompt=self.prompt, stop=stop, max_new_tokens=self.tokens)
        if len(replies := listed(replies)) != len(texts):
            raise ValueError(f"There are {len(replies)} replies to {len(texts)} questions; give one to each.")
        z = endings(model, draft_rows(model, texts, replies, self.prompt))
        return (torch.einsum("hed,hd->e", z, self.weight.flatten(0, 1)) + self.bias).numpy()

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


def endings(model: Model, rows: Sequence[Row]) -> Float[Tensor, "head example d_head"]:
    """z, for the heads of every layer."""
    return pooled_activations(model, rows, "heads", range(model.cfg.n_layers), TOKENS)


def fit_probe(
    z: Float[Tensor, "head example d_head"], examples: pd.DataFrame
) -> tuple[Float[Tensor, "head d_head"], float, Float[Tensor, "head example"]]:
    """w and b, on the heads that do best across the examples' folds. And every head's scores there."""
    parts = [(train, test) for train, test in folds_of(examples) if examples["label"][train].nunique() > 1]
    scores = linear.cross_scores("logistic", z, examples, linear.SEARCH_C, parts)
    # Not accuracy: where few replies are wrong, a head that doubts nothing would have the best.
    auc = torch.tensor(linear.measures(scores, examples["label"])["auc"])
    chosen = auc.argsort(descending=True, stable=True)[: check_k(None, len(z))]
    together = rearrange(z[chosen], "head example d_head -> 1 example (head d_head)")
    w, b = linear.fit("logistic", together, examples, linear.SEARCH_C)
    weight = torch.zeros_like(z[:, 0])
    weight[chosen] = w.reshape(len(chosen), -1)
    return weight, float(b), scores


def fit_doubt(
    model: Model, replies: pd.DataFrame, prompt: Prompt, tokens: int, keep: float, seed: int, record: dict
) -> Doubt:
    """`replies` are right or `wrong`. The threshold spares the share `keep` of held-out right ones."""
    fold = fold_groups(replies["group"], FOLDS, seed)
    examples = replies.assign(label=replies["wrong"].astype(int), fold=fold, set="", negated=False)
    topics.check_parts(examples, folds_of(examples), "logistic", "the quiz")
    z = endings(model, draft_rows(model, replies["question"].tolist(), replies["reply"].tolist(), prompt))

    # Heads are chosen anew without each fold. On the answers that chose them, the right ones look too safe.
    held_out = np.zeros(len(examples))
    for train, test in folds_of(examples):
        weight, bias, _ = fit_probe(z[:, train.tolist()], examples[train])
        held_out[test] = (torch.einsum("hed,hd->e", z[:, test.tolist()], weight) + bias).numpy()
    threshold = float(np.quantile(held_out[examples["label"] == 0], keep, method="higher"))

    weight, bias, scores = fit_probe(z, examples)
    auc, shape = torch.tensor(linear.measures(scores, examples["label"])["auc"]), site_shape(model, "heads")
    level, seen = auc_by_luck(scores, examples, seed), sorted(set(map(fingerprint, replies["question"])))
    weight, auc = weight.reshape(shape), auc.reshape(shape[:2])
    return Doubt(weight, bias - threshold, auc, level, prompt, tokens, seen, record)


def folds_of(examples: pd.DataFrame) -> topics.Parts:
    fold = examples["fold"].to_numpy()
    return [(fold != each, fold == each) for each in np.unique(fold)]


def auc_by_luck(scores: Float[Tensor, "head example"], examples: pd.DataFrame, seed: int) -> float:
    """The luck level of the best head's AUC, which is linear in the labels once the scores are ranks."""
    wrong, ranks = torch.tensor(examples["label"].to_numpy(np.float32)), rankdata(scores, axis=1)
    shuffled = luck.shuffled_labels(wrong, examples["group"].to_numpy(), np.random.default_rng(seed))
    wins = torch.tensor(ranks - ranks.mean()).float() @ shuffled.T
    return luck.luck_level(0.5 + wins / (wrong.sum() * (1 - wrong).sum()), cross_validated=True)
