"""Train the heads' offsets by gradient descent on the answers' margin, with the model frozen.

LoFiT (Yin et al., arXiv:2406.01563) also trains offsets of attention heads. Here they are held under a KL
ceiling on ordinary text, and the loss discounts what the answers' wording alone gives away.
"""

import math
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool
from torch import Tensor

from workbench.checks import check_count, check_seed, checked_heads
from workbench.data import Prompt, Questions, Shorthand
from workbench.evaluate.drift import Text, divergence, passage_rows, passages
from workbench.evaluate.generations import fingerprint
from workbench.evaluate.strength import check_kl
from workbench.hooks import HeadShift, Intervention
from workbench.methods.contract import DEFAULT_KL
from workbench.methods.heads import Heads
from workbench.methods.learned_loss import AnswerLoss, Recipe
from workbench.methods.learned_offsets import Offsets
from workbench.model.classes import Model, check_model, context_length, frozen
from workbench.model.identity import provenance
from workbench.model.rows import Row
from workbench.model.tokens import encode, leading_ids
from workbench.origin import check_origin
from workbench.passes.run import check_finite
from workbench.probes import CausalMap, HeadMap
from workbench.progress import Stage

FEWEST_STEPS = 32  # a small set gets more epochs
WINDOW_TOKENS = 64  # of ordinary text, for each step's KL
FISHER_WINDOWS = 40
HOLD_BACK_EVERY = 3  # every third passage is kept from training
FIRST_PENALTY = 0.15
PENALTY_RATE = 0.1
MOST_ROUNDS = 200  # of scaling down; two are usual


def learn_shift(
    model: Model,
    questions: Questions,
    *,
    kl: float = DEFAULT_KL,
    prompt: Prompt | None = None,
    text: Text = "prose",
    k: int | None = None,
    heads: HeadMap | CausalMap | Heads | None = None,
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
    held_back = [number for number in range(len(rows)) if number % HOLD_BACK_EVERY == 1]
    documents = [ids for number, ids in enumerate(documents) if number not in held_back]

    with frozen(model):
        loss = AnswerLoss(model, questions, plan, seed, prompt)
        if k is not None and k < chosen.sum():
            norms = train(model, loss, documents, chosen, kl, 1, seed, start).norms()
            chosen = torch.zeros_like(chosen)
            chosen.view(-1)[norms.flatten().topk(k).indices] = True
        vector = train(model, loss, documents, chosen, kl, plan.epochs, seed, start).shift().vector.detach()
        scale, reached = under_ceiling(model, HeadShift(vector), rows, held_back, kl)
        vector = scale * vector
    settings = {"k": int(chosen.sum()), "heads": listed, "start": start, "kl": kl, "seed": seed}
    settings |= asdict(plan) | prompt.record() | {"final_scale": scale, "fitted_kl": reached}
    record = provenance(model, questions, method="learn_shift", **settings)
    seen = sorted(map(fingerprint, questions.frame["question"].unique()))
    return HeadShift(vector, start=start, prompt=prompt, seen=seen, provenance=record)


@torch.inference_mode(False)  # the mask indexes tensors that need gradients
def trainable_heads(
    model: Model, heads: HeadMap | CausalMap | Heads | None, k: int | None
) -> Bool[Tensor, "layer head"]:
    """The heads that may move: those listed, the top `k` of a map, or all."""
    chosen = torch.full((model.cfg.n_layers, model.cfg.n_heads), heads is None)
    if k is not None:
        check_count("k", k)
        if k > chosen.numel():
            raise ValueError(f"k={k} is more than the model's {chosen.numel()} heads; give fewer.")
    if isinstance(heads, HeadMap | CausalMap):
        check_origin(heads.provenance, model, "This head map")
        heads = heads.top(k)
    if heads is not None:
        pairs = checked_heads(heads, *chosen.shape)
        if k not in (None, len(pairs)):
            raise ValueError("k picks heads from a map; with a list of heads, leave it out.")
        for layer, head in pairs:
            chosen[layer, head] = True
    return chosen


def train(
    model: Model,
    loss: AnswerLoss,
    documents: Sequence[np.ndarray],
    chosen: Bool[Tensor, "layer head"],
    kl: float,
    epochs: int,
    seed: int,
    start: str,
) -> Offsets:
    """Adam on loss + penalty * KL. The penalty rises while the KL is above `kl`, and otherwise falls."""
    recipe, random = loss.recipe, np.random.default_rng(seed)

    def window() -> Row:
        # From anywhere in a passage, so that the shift cannot fit itself to a few openings.
        ids = documents[int(random.integers(len(documents)))]
        length = min(WINDOW_TOKENS, context_length(model))
        skipped, bos = random.integers(max(len(ids) - length, 0) + 1), len(leading_ids(model))
        ids = np.concatenate([ids[:bos], ids[bos + skipped :]])[:length]
        return Row(ids, 0, range(len(ids)))

    offsets = Offsets(model, chosen, [window() for _ in range(FISHER_WINDOWS)], recipe.whiten, seed)
    per_epoch = math.ceil(len(loss.questions) / recipe.batch)
    batches = [
        batch.tolist()
        for _ in range(max(epochs, math.ceil(FEWEST_STEPS / per_epoch)))
        for batch in np.array_split(random.permutation(len(loss.questions)), per_epoch)
    ]
    optimiser = torch.optim.Adam(offsets.coordinates, lr=recipe.step * math.sqrt(2 * kl / offsets.count))
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1.0, 0.0, len(batches))
    penalty = FIRST_PENALTY
    for batch in Stage("Learning", batches):
        optimiser.zero_grad()
        for part in loss.draw(batch, random, start):
            (loss(offsets.shift(start), part) / len(batch)).backward()
        used = divergence(model, [window()], [offsets.shift()])[0, 1, 0] / kl
        (penalty * used).backward()
        optimiser.step()
        schedule.step()
        penalty *= math.exp(PENALTY_RATE * min(used.item() - 1, 1.0))
    return offsets


@torch.no_grad()
def under_ceiling(
    model: Model, shift: HeadShift, rows: Sequence[Row], held_back: Sequence[int], kl: float
) -> tuple[float, float]:
    """A scale of at most 1 that meets `kl` on the held-back passages and on all, and the KL on all."""
    scale = 1.0
    kept: dict[int, Tensor] = {}
    for _ in range(MOST_ROUNDS):
        each = check_finite(divergence(model, rows, [shift * scale], progress=True, kept=kept))[0, 1]
        worst = max(each.mean().item(), each[held_back].mean().item() if held_back else 0.0)
        if worst <= kl:
            return scale, each.mean().item()
        scale *= 0.99 * math.sqrt(kl / worst)  # KL grows about as the square of the scale
    raise ValueError(f"No scale of the trained shift has a KL under {kl:g}; ask for a KL nearer to 0.4.")
