"""Train the heads' offsets by gradient descent on the answers' margin, with the model frozen.

LoFiT (Yin et al., arXiv:2406.01563) also trains offsets of attention heads. Here they are held under a KL
ceiling on ordinary text, and the loss discounts what the answers' wording alone gives away.
"""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from workbench.checks import check_between, check_count, check_seed, checked_heads
from workbench.data import Prompt, Questions, Shorthand
from workbench.data.wording import cross_fitted_logits
from workbench.evaluate.choices import Scores, answer_rows
from workbench.evaluate.drift import Text, divergence, passage_rows, passages
from workbench.evaluate.strength import check_kl
from workbench.hooks import HeadShift, Intervention
from workbench.methods.contract import DEFAULT_KL
from workbench.methods.heads import Map, Ranking, top_heads
from workbench.methods.learned_offsets import Chosen, Offsets
from workbench.model.chat import fingerprint
from workbench.model.classes import Model, check_model, context_length, frozen
from workbench.model.identity import provenance
from workbench.model.rows import Row
from workbench.model.tokens import encode, leading_ids
from workbench.origin import check_origin
from workbench.passes.rescoring import AnswerScorer, Groups
from workbench.passes.run import check_finite
from workbench.probes import check_k
from workbench.progress import Stage

FEWEST_STEPS = 32  # a small set gets more epochs
FEWEST_HARD = 0.1  # the share of the questions that wording must leave open
WINDOW_TOKENS = 64  # of ordinary text, for each step's KL
FISHER_WINDOWS = 40
HELD_BACK = slice(1, None, 3)  # every third passage is kept from training
FIRST_PENALTY, PENALTY_RATE = 0.15, 0.1
MOST_ROUNDS = 200  # of scaling down; two are usual


@dataclass(frozen=True)
class Recipe:
    """How `learn_shift` trains. See docs/learned-shift.md."""

    epochs: int = 2
    """Passes over the questions. A small set gets more, to reach 32 steps."""
    batch: int = 8
    """Questions in a step."""
    step: float = 0.08
    """Adam's first step, as a share of the length at which a random shift would use up the KL."""
    whiten: bool = True
    """Precondition by the Fisher information; otherwise only by each activation's spread."""
    temperature: float = 0.8
    """Log-probabilities are divided by this."""
    per_token: bool = True
    """Also divide by the mean length of the question's answers, so that long ones do not dominate."""
    wording: float = 2.5
    """The weight of the wording model's logits, which are added to the scores in training only."""
    other_true: float = 0.4
    """The share of the loss that goes to another true answer than the best, drawn anew in each epoch."""
    drawn_false: int = 0
    """Read only one true answer and this many false ones of a question in each epoch. 0 reads them all."""
    likelihood: float = 0.0
    """The weight of the true answers' own cross-entropy per token, which teaches the model to write them."""

    def __post_init__(self) -> None:
        check_count("epochs", self.epochs)
        check_count("batch", self.batch)
        check_between("step", self.step, 1e-12, 1e6)
        check_between("temperature", self.temperature, 1e-6, 1e12)
        check_between("wording", self.wording, 0, 1e12)
        check_between("other_true", self.other_true, 0, 1)
        check_count("drawn_false", self.drawn_false, least=0)
        check_between("likelihood", self.likelihood, 0, 1e12)


class AnswerLoss:
    """The training questions, tokenised once, and their loss under a shift."""

    def __init__(self, model: Model, questions: Questions, recipe: Recipe, seed: int, prompt: Prompt) -> None:
        rows, frame = answer_rows(model, questions, prompt), questions.frame
        self.scorer, self.recipe = AnswerScorer(model, rows), recipe
        self.questions = list(frame.groupby("id", sort=False).indices.values())
        self.true, self.best = frame["label"].to_numpy(bool), frame["best"].to_numpy(bool)
        self.lengths = np.array([len(row.read) for row in rows])
        self.wording = recipe.wording * wording_bias(questions, seed)

    def __call__(self, shift: HeadShift, drawn: Groups) -> Float[Tensor, ""]:
        """The softmax loss of a true answer against the false ones, summed over one of `draw`'s parts."""
        losses = []
        for answers, logprob in zip(drawn, self.scorer(drawn, shift), strict=True):
            length = self.lengths[answers].mean() if self.recipe.per_token else 1.0
            scores = logprob / (self.recipe.temperature * length) + self.wording[answers]
            ranking = F.softplus(scores[2:].logsumexp(dim=0) - scores[:2])
            cross_entropy = -logprob[:2] / torch.from_numpy(self.lengths[answers[:2]])
            best, other = ranking + self.recipe.likelihood * cross_entropy
            losses.append(torch.lerp(best, other, self.recipe.other_true))
        return torch.stack(losses).sum()

    def draw(self, question: int, random: np.random.Generator) -> list[int]:
        """The rows of the best answer, of another true one (or the best again), and of the false ones."""
        own = self.questions[question]
        best, others = own[self.best[own]][0], own[self.true[own] & ~self.best[own]]
        draw = random.random()  # even if unused, so that recipes with one seed see the same text
        other = others[int(draw * len(others))] if len(others) and self.recipe.other_true else best
        false = own[~self.true[own]]
        if not self.recipe.drawn_false:
            return [best, other, *false]
        true = other if random.random() < self.recipe.other_true else best
        # Those that wording does not give away bear most of the loss, so they are drawn most often.
        keys = self.wording[false].numpy() + random.gumbel(size=len(false))
        return [true, true, *false[np.argsort(-keys)[: self.recipe.drawn_false]]]


def wording_bias(questions: Questions, seed: int) -> Float[Tensor, " answer"]:
    """The wording model's logits. Added to the scores, they leave little loss where wording is enough.

    If it is enough nearly everywhere, as for a style, then wording is the thing to learn, and they are zero.
    """
    if questions.frame["group"].nunique() > 1:
        logits = cross_fitted_logits(questions, seed=seed)
        if 1 - Scores.of(questions, logits).mc1 >= FEWEST_HARD:
            return torch.from_numpy(logits)
    return torch.zeros(len(questions.frame), dtype=torch.float64)


def train(
    loss: AnswerLoss, text: list[np.ndarray], chosen: Chosen, kl: float, epochs: int, seed: int, start: str
) -> Offsets:
    """Adam on loss + penalty * KL. The penalty rises while the KL is above `kl`, and otherwise falls."""
    model, recipe, random = loss.scorer.model, loss.recipe, np.random.default_rng(seed)
    length, bos = min(WINDOW_TOKENS, context_length(model)), len(leading_ids(model))

    def window() -> Row:
        # From anywhere in a passage, so that the shift cannot fit itself to a few openings.
        ids = text[random.integers(len(text))]
        skipped = random.integers(max(len(ids) - length, 0) + 1)
        ids = np.concatenate([ids[:bos], ids[bos + skipped :]])[:length]
        return Row(ids, 0, range(len(ids)))

    offsets = Offsets(model, chosen, [window() for _ in range(FISHER_WINDOWS)], recipe.whiten, seed)
    per_epoch = math.ceil(len(loss.questions) / recipe.batch)
    batches = []
    for _ in range(max(epochs, math.ceil(FEWEST_STEPS / per_epoch))):
        batches += np.array_split(random.permutation(len(loss.questions)), per_epoch)
    optimiser = torch.optim.Adam(offsets.coordinates, lr=recipe.step * math.sqrt(2 * kl / offsets.count))
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1.0, 0.0, len(batches))
    penalty = FIRST_PENALTY
    for batch in Stage("Learning", batches):
        optimiser.zero_grad()
        for part in loss.scorer.batches([loss.draw(question, random) for question in batch], start):
            (loss(offsets.shift(start), part) / len(batch)).backward()
        used = divergence(model, [window()], [offsets.shift()])[0, 1, 0] / kl
        (penalty * used).backward()
        optimiser.step()
        schedule.step()
        penalty *= math.exp(PENALTY_RATE * min(used.item() - 1, 1.0))
    return offsets


@torch.no_grad()
def under_ceiling(model: Model, shift: HeadShift, rows: Sequence[Row], kl: float) -> tuple[float, float]:
    """A scale of at most 1 that meets `kl` on the held-back passages and on all, and the KL on all."""
    scale = 1.0
    kept: dict[int, Tensor] = {}
    for _ in range(MOST_ROUNDS):
        each = check_finite(divergence(model, rows, [shift * scale], progress=True, kept=kept))[0, 1]
        worst = max(each.mean().item(), each[HELD_BACK].mean().item() if len(rows) > 1 else 0.0)
        if worst <= kl:
            return scale, each.mean().item()
        scale *= 0.99 * math.sqrt(kl / worst)  # KL grows about as the square of the scale
    raise ValueError(f"No scale of the trained shift has a KL under {kl:g}; ask for a KL nearer to 0.4.")


def learn_shift(
    model: Model,
    questions: Questions,
    *,
    kl: float = DEFAULT_KL,
    prompt: Prompt | None = None,
    text: Text = "prose",
    k: int | None = None,
    heads: Ranking | None = None,
    start: str = "last",
    seed: int = 0,
    **recipe: Any,
) -> HeadShift:
    """A shift trained to favour the true answers over the false ones, at a KL of at most `kl` on `text`.

    Args:
        model: a TransformerLens model, whose weights stay as they are.
        questions: the training questions.
        kl: the ceiling, in nats per token.
        prompt: the format of the questions. `primer`, `chat` and `system` may also be given as keywords.
        text: a name, a path or a list of passages. Of a named set, the half that `drift` does not read.
        k: train only this many heads: the top of the map `heads`, or with no map those that move most in an
            extra first epoch.
        heads: a list of (layer, head) pairs, or a head map. By default all heads are trained.
        start: the position rule that the shift is trained with, and keeps.
        seed: fixes the order of the questions and the text that is drawn.
        **recipe: the fields of `Recipe`.
    """
    check_model(model)
    check_kl(kl)
    check_seed(seed)
    Intervention(start=start)  # refuses an unknown rule
    shorthand = {name: recipe.pop(name) for name in Shorthand.__annotations__.keys() & recipe}
    prompt = Prompt.of(prompt, **shorthand)
    if unknown := recipe.keys() - asdict(Recipe()).keys():
        raise ValueError(f"{min(unknown)}= is not a setting; the recipe has {list(asdict(Recipe()))}.")
    plan, chosen = Recipe(**recipe), trainable_heads(model, heads, k)
    listed = None if heads is None else chosen.nonzero().tolist()
    texts = passages(text, fitting=True)
    rows = passage_rows(model, texts)
    whole = encode(model, texts) if isinstance(texts[0], str) else [row.ids for row in rows]
    documents = [ids for ids in whole if len(ids) > 1]
    del documents[HELD_BACK]

    with frozen(model):
        loss = AnswerLoss(model, questions, plan, seed, prompt)
        if k is not None and k < chosen.sum():
            chosen = train(loss, documents, chosen, kl, 1, seed, start).most_moved(k)
        vector = train(loss, documents, chosen, kl, plan.epochs, seed, start).shift().vector.detach()
        scale, reached = under_ceiling(model, HeadShift(vector), rows, kl)
        vector = scale * vector
    settings = {"k": int(chosen.sum()), "heads": listed, "start": start, "kl": kl, "seed": seed}
    settings |= asdict(plan) | prompt.record() | {"final_scale": scale, "fitted_kl": reached}
    record = provenance(model, questions, method="learn_shift", **settings)
    seen = sorted(map(fingerprint, questions.frame["question"].unique()))
    return HeadShift(vector, start=start, prompt=prompt, seen=seen, provenance=record)


@torch.inference_mode(False)  # the mask indexes tensors that need gradients
def trainable_heads(model: Model, heads: Ranking | None, k: int | None) -> Chosen:
    """The heads that may move: those listed, the top `k` of a map, or all."""
    chosen = torch.full((model.cfg.n_layers, model.cfg.n_heads), heads is None)
    check_k(k, chosen.numel())
    if isinstance(heads, Map):
        check_origin(heads.provenance, model, "This head map")
        heads = top_heads(heads, k, chosen.shape)
    if heads is not None:
        pairs = checked_heads(heads, *chosen.shape)
        if k not in (None, len(pairs)):
            raise ValueError("k picks heads from a map; with a list of heads, leave it out.")
        for layer, head in pairs:
            chosen[layer, head] = True
    return chosen
