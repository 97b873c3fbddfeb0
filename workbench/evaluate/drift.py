"""What an intervention costs on ordinary text: cross-entropy, and KL(original || changed)."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from workbench.checks import check_count
from workbench.data import Prompt, read_text
from workbench.evaluate.kl import token_costs
from workbench.hooks import Intervention
from workbench.model.chat import checked_messages
from workbench.model.classes import Model, context_length
from workbench.model.identity import provenance
from workbench.model.rows import Row
from workbench.model.tokens import encode, listed, prompt_rows
from workbench.passes.generation import with_replies
from workbench.passes.run import check_finite, check_variants, states
from workbench.passes.schedule import Variants
from workbench.progress import Stage
from workbench.result import Result

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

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

    def figure(self) -> "Figure":
        """How the KL is spread over the passages."""
        from workbench.plots import histograms

        return histograms({"Passages": self.passages["kl"]}, "KL of a passage (nats per token)")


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
    """`drift` for several interventions, which share the unchanged model's pass.

    Args:
        model: a TransformerLens model.
        variants: the interventions. None is the unchanged model.
        text: as in `drift`.
    """
    variants = check_variants(model, variants)
    kl, ce, _ = check_finite(divergence(model, passage_rows(model, passages(text)), variants, progress=True))
    return [
        Drift(
            pd.DataFrame({"kl": kl[number].numpy(), "ce": ce[number].numpy(), "base_ce": ce[0].numpy()}),
            provenance(model, intervention=repr(variant), text=text_name(text, "passages")),
        )
        for number, variant in enumerate(variants, start=1)
    ]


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
    """Passages for fitting a strength, and others on which to report it.

    Args:
        text: a name, a path or a list of passages.
        fitting: the most passages to fit on.
        reporting: the most passages to report on.
    """
    check_count("fitting", fitting)
    check_count("reporting", reporting)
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
    cut = [ids[:length] for ids in encode(model, texts)]
    rows = [Row(ids, 0, range(len(ids)), text) for ids, text in zip(cut, texts, strict=True)]
    if not (rows := [row for row in rows if len(row.ids) > 1]):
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

    Args:
        model: a TransformerLens model.
        rows: the texts, of which the read positions count.
        variants: the interventions, which act at every position.
        progress: show a bar.
        kept: a store of at most 64 MiB for the unchanged model's final residuals. Give the same one to every
            call, and the unchanged model reads each row once.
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
