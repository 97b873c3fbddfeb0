"""What an intervention costs on ordinary text: cross-entropy, and KL(original || changed)."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from workbench import plots
from workbench.data import Prompt, read_text
from workbench.hooks import Intervention
from workbench.model.chat import checked_messages
from workbench.model.classes import Model, context_length, in_blocks, logit_blocks, logits
from workbench.model.identity import provenance
from workbench.model.rows import Row
from workbench.model.tokens import encode, listed, prompt_rows
from workbench.passes.generation import with_replies
from workbench.passes.run import check_finite, check_variants, logit_rows, states
from workbench.passes.schedule import Variants
from workbench.progress import Stage
from workbench.result import Result

Text = str | Path | Sequence[Any]
"""A name, a path or a list of passages. A conversation in the list stands for the model's own reply to it."""

PASSAGE_TOKENS = 128  # the papers' protocol: the first 128 tokens of each of 100 documents
MOST_PASSAGES = 100
FITTING_PASSAGES = 32
POSITIONS_AT_ONCE = 512
NAMED_TEXTS = ("prose", "openwebtext", "wikitext", "replies")
REPLIES, REPLY_TOKENS = 32, 24  # half of them fit, and half report
DAMAGED_KL = 1.0
KEPT_BYTES = 2**26  # of the unchanged model's residuals, between the rounds of a search


@dataclass(frozen=True, eq=False, repr=False)
class Drift(Result):
    """How far an intervention moves the model's predictions on ordinary text."""

    passages: pd.DataFrame
    """For each passage, means per token in nats: `kl`, `ce`, and the unchanged model's `base_ce`."""
    provenance: dict[str, Any]
    """The model, the intervention and the text that were measured."""

    @property
    def kl(self) -> float:
        """KL(original || changed), in nats per token."""
        return float(self.passages["kl"].mean())

    @property
    def ce(self) -> float:
        """The changed model's cross-entropy, in nats per token."""
        return float(self.passages["ce"].mean())

    @property
    def base_ce(self) -> float:
        """The unchanged model's cross-entropy, in nats per token."""
        return float(self.passages["base_ce"].mean())

    @property
    def damaged(self) -> bool:
        """Whether the model has moved so far that a better score says little."""
        return self.kl > DAMAGED_KL

    def describe(self) -> str:
        warning = f"; DAMAGED: KL is above {DAMAGED_KL:g}" if self.damaged else ""
        costs = f"KL {self.kl:.3f}, CE {self.ce:.3f} from {self.base_ce:.3f}"
        return f"{costs}, {len(self.passages)} passages{warning}"

    def to_frame(self) -> pd.DataFrame:
        return self.passages.copy()

    def figure(self) -> plots.Figure:
        """How the KL is spread over the passages."""
        return plots.histograms({"Passages": self.passages["kl"]}, "KL of a passage (nats per token)")


def drift(model: Model, intervention: Intervention | None = None, *, text: Text = "prose") -> Drift:
    """CE and KL with the intervention at every position, averaged in each passage and then over passages.

    Args:
        model: a TransformerLens model.
        intervention: the change to measure. None measures the unchanged model.
        text: a name ("prose", "openwebtext" or "wikitext"), a path or a list of passages. The first 128
            tokens of each passage are read. "replies" is the first 24 tokens of the model's own chat
            replies to built-in instructions, and a list of conversations stands for its replies to those.
    """
    return drift_many(model, [intervention], text=text)[0]


@torch.no_grad()
def drift_many(model: Model, variants: Variants, *, text: Text = "prose") -> list[Drift]:
    """`drift` for several interventions, which share the unchanged model's pass."""
    variants = check_variants(model, variants)
    rows = passage_rows(model, passages(text))
    kl, ce, _ = check_finite(divergence(model, rows, variants, progress=True)).numpy()
    drifts = []
    for number, variant in enumerate(variants, start=1):
        record = provenance(model, intervention=repr(variant), text=text_name(text, "passages"))
        drifts.append(Drift(pd.DataFrame({"kl": kl[number], "ce": ce[number], "base_ce": ce[0]}), record))
    return drifts


def text_name(text: Text, kind: str) -> str:
    """What a result records of its `text`, which holds passages or another `kind`."""
    return Path(text).name if isinstance(text, str | Path) else f"{len(text)} given {kind}"


def passages(text: Text, *, fitting: bool = False) -> list[str]:
    """A list whole, a file's first 100 passages, or the half of a named set for `fitting` or for reports."""
    if isinstance(text, str) and text in NAMED_TEXTS:
        return split_passages(text)[0 if fitting else 1]
    return _read(text)[: MOST_PASSAGES if isinstance(text, str | Path) else None]


def split_passages(
    text: Text, fitting: int = FITTING_PASSAGES, reporting: int = MOST_PASSAGES
) -> tuple[list[str], list[str]]:
    """At most so many passages for fitting a strength, and others on which to report it."""
    texts = list({repr(each): each for each in _read(text)}.values())
    if len(texts) < 2:
        raise ValueError("KL is fitted on some passages and reported on others, so give at least two.")
    return texts[0::2][:fitting], texts[1::2][:reporting]


def _read(text: Text) -> list[Any]:
    if isinstance(text, str) and text == "replies":
        return [checked_messages(each) for each in read_text("instructions")[:REPLIES]]
    if isinstance(text, list | tuple) and text and all(isinstance(each, list | tuple) for each in text):
        return listed(text)
    return read_text(text)


def passage_rows(model: Model, texts: Sequence[Any]) -> list[Row]:
    """Rows that read the first 128 tokens of each passage, or the greedy reply to each conversation."""
    if texts and not isinstance(texts[0], str):
        return with_replies(model, prompt_rows(model, texts, Prompt(), room=REPLY_TOKENS), REPLY_TOKENS)
    length = min(PASSAGE_TOKENS, context_length(model))
    encoded = zip(encode(model, texts), texts, strict=True)
    rows = [Row(ids[:length], 0, range(len(ids))[:length], text) for ids, text in encoded if len(ids) > 1]
    if not rows:
        raise ValueError("No passage has two tokens, so there is nothing to predict; give longer text.")
    return rows


def divergence(
    model: Model,
    rows: Sequence[Row],
    variants: Variants,
    progress: bool = False,
    kept: dict[Any, Tensor] | None = None,
) -> Float[Tensor, "3 variant row"]:
    """Each row's mean KL, mean CE and first KL, in nats. Variant 0 is the unchanged model. Differentiable.

    The variants act at every position. With the same `kept` at each call, the unchanged model runs only once.
    """
    everywhere = [variant and variant.starting("all") for variant in variants]
    room, kept = (0, {}) if kept is None else (KEPT_BYTES, kept)
    size, columns = max(1, POSITIONS_AT_ONCE // max(len(row.read) for row in rows)), []
    for start in Stage("Measuring KL" if progress else None, range(0, len(rows), size)):
        batch = rows[start : start + size]
        keys, lengths = [row.ids.tobytes() for row in batch], [len(row.read) for row in batch]
        if everywhere and all(key in kept for key in keys):
            original = torch.cat([kept[key] for key in keys])
            changed = [hidden for hidden, _ in states(model, batch, everywhere)]
        else:
            original, *changed = (hidden for hidden, _ in states(model, batch, [None, *everywhere]))
            if original.nbytes + sum(each.nbytes for each in kept.values()) <= room:
                kept.update(zip(keys, original.split(lengths), strict=True))
        # A passage's last token has no target; the padding that stands in for one is left out of the mean.
        targets = [row.ids[row.read.start + 1 : row.read.stop + 1] for row in batch]
        padded = [np.pad(own, (0, length - len(own))) for own, length in zip(targets, lengths, strict=True)]
        costs = token_costs(model, [original, *changed], torch.from_numpy(np.concatenate(padded)).long())
        for (kl, ce), own in zip(costs.split(lengths, dim=-1), targets, strict=True):
            mean_ce = ce[:, : len(own)].sum(dim=-1) / max(len(own), 1)
            columns.append(torch.stack([kl.mean(dim=-1), mean_ce, kl[:, 0]]))
    return torch.stack(columns, dim=-1)


def token_costs(
    model: Model,
    hidden: Sequence[Float[Tensor, "token d_model"]],
    targets: Int[Tensor, " token"] | None = None,
) -> Float[Tensor, "2 variant token"]:
    """From final residuals, each variant's KL from the first, and its CE on any `targets`. Differentiable."""
    targets = torch.zeros(len(hidden[0]), dtype=torch.long) if targets is None else targets
    blocked = all(in_blocks(model, each) for each in hidden)
    parts = math.ceil(len(targets) / (POSITIONS_AT_ONCE if blocked else logit_rows(model)))
    costs = []
    for wanted, *own in zip(*(each.tensor_split(parts) for each in (targets, *hidden)), strict=True):
        blocks = [logit_blocks(model, x) if blocked else map(partial(logits, model), [x]) for x in own]
        costs.append(_costs(blocks, wanted))
    return torch.cat(costs, dim=-1)


def _costs(variants: Sequence[Iterator[Tensor]], targets: Tensor) -> Float[Tensor, "2 variant token"]:
    """Each variant gives its logits on demand, in blocks of the vocabulary that stay in a CPU's cache.

    By the chain rule, the KL is the mean KL inside a block, plus the KL between the blocks' probabilities.
    """
    found, first = [], 0
    for original in variants[0]:
        log_p, words = original.log_softmax(dim=-1), original.shape[-1]
        p, place = log_p.exp(), (targets - first).to(original.device)
        for number, blocks in enumerate(variants):
            scores = next(blocks) if number else original
            log_q = scores.log_softmax(dim=-1) if number else log_p
            kl = torch.linalg.vecdot(p, log_p - log_q) if number else p.new_zeros(len(p))
            target = scores.gather(1, place.clamp(0, words - 1)[:, None])[:, 0] * (place // words == 0)
            found.append(torch.stack([kl, scores[:, 0] - log_q[:, 0], target]))
        first += words
    # Each is [block, variant, token]: the KL inside the block, its logsumexp, and the target's logit or 0.
    kl, total, target = torch.stack(found).cpu().double().unflatten(0, (-1, len(variants))).unbind(dim=2)
    log_share = total.log_softmax(dim=0)
    kl = (log_share[:, :1].exp() * (kl + log_share[:, :1] - log_share)).sum(dim=0)
    return torch.stack([kl, total.logsumexp(dim=0) - target.sum(dim=0)])
