"""What an intervention costs on ordinary text: cross-entropy, and KL(original || changed)."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor
from tqdm.auto import tqdm

from workbench.data import read_text
from workbench.hooks import Intervention
from workbench.model.classes import Model, context_length, logits
from workbench.model.identity import provenance
from workbench.model.rows import Row
from workbench.model.tokens import encode
from workbench.passes.run import check_finite, check_variants, logit_rows, states
from workbench.passes.schedule import Variants
from workbench.result import Result

Text = str | Path | Sequence[str]

PASSAGE_TOKENS = 128  # the papers' protocol: the first 128 tokens of each of 100 documents
MOST_PASSAGES = 100
FITTING_PASSAGES = 32
PASSAGES_AT_ONCE = 4
NAMED_TEXTS = ("prose", "openwebtext", "wikitext")
DAMAGED_KL = 1.0


@dataclass(frozen=True, eq=False, repr=False)
class Drift(Result):
    passages: pd.DataFrame
    """For each passage, means per token in nats: `kl`, `ce`, and the unchanged model's `base_ce`."""
    provenance: dict[str, Any]

    @property
    def kl(self) -> float:
        return float(self.passages["kl"].mean())

    @property
    def ce(self) -> float:
        return float(self.passages["ce"].mean())

    @property
    def base_ce(self) -> float:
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


def drift(model: Model, intervention: Intervention | None = None, *, text: Text = "prose") -> Drift:
    """CE and KL with the intervention at every position, averaged in each passage and then over passages."""
    return drift_many(model, [intervention], text=text)[0]


@torch.no_grad()
def drift_many(model: Model, variants: Variants, *, text: Text = "prose") -> list[Drift]:
    check_variants(model, variants)
    kl, ce = check_finite(divergence(model, passage_rows(model, passages(text)), variants, progress=True))
    name = Path(text).name if isinstance(text, str | Path) else f"{len(text)} given passages"
    return [
        Drift(
            pd.DataFrame({"kl": kl[number].numpy(), "ce": ce[number].numpy(), "base_ce": ce[0].numpy()}),
            provenance(model, intervention=repr(variant), text=name),
        )
        for number, variant in enumerate(variants, start=1)
    ]


def passages(text: Text, *, fitting: bool = False) -> list[str]:
    """A list whole, a file's first 100 passages, or the half of a named set that fits or reports."""
    if isinstance(text, str) and text in NAMED_TEXTS:
        return split_passages(text)[0 if fitting else 1]
    return read_text(text)[: MOST_PASSAGES if isinstance(text, str | Path) else None]


def split_passages(
    text: Text, fitting: int = FITTING_PASSAGES, reporting: int = MOST_PASSAGES
) -> tuple[list[str], list[str]]:
    """Passages for fitting a strength, and others on which to report it."""
    texts = list(dict.fromkeys(read_text(text)))
    if len(texts) < 2:
        raise ValueError("KL is fitted on some passages and reported on others, so give at least two.")
    return texts[0::2][:fitting], texts[1::2][:reporting]


def passage_rows(model: Model, texts: Sequence[str]) -> list[Row]:
    length = min(PASSAGE_TOKENS, context_length(model))
    rows = [Row(ids[:length], 0, range(len(ids[:length]))) for ids in encode(model, texts)]
    if not (rows := [row for row in rows if len(row.ids) > 1]):
        raise ValueError("No passage has two tokens, so there is nothing to predict; give longer text.")
    return rows


def divergence(
    model: Model, rows: Sequence[Row], variants: Variants, progress: bool = False
) -> Float[Tensor, "2 variant row"]:
    """Each row's mean KL and CE over its read positions. Variant 0 is the unchanged model. Differentiable."""
    everywhere = [None, *(variant and variant.starting("all") for variant in variants)]
    columns = []
    starts = range(0, len(rows), PASSAGES_AT_ONCE)
    for start in tqdm(starts, desc="KL", unit="batch", delay=2, leave=False, disable=not progress):
        batch = rows[start : start + PASSAGES_AT_ONCE]
        lengths = [len(row.read) for row in batch]
        hidden = [own.split(lengths) for own, _ in states(model, batch, everywhere)]
        columns += [_compare(model, row, [own[i] for own in hidden]) for i, row in enumerate(batch)]
    return torch.stack(columns, dim=-1)


def _compare(model: Model, row: Row, hidden: list[Tensor]) -> Float[Tensor, "2 variant"]:
    targets = torch.from_numpy(row.ids[row.read.start + 1 : row.read.stop + 1].astype(np.int64))
    sums = torch.zeros(2, len(hidden), dtype=torch.float64)
    for positions in torch.arange(len(row.read)).tensor_split(-(-len(row.read) // logit_rows(model))):
        original = logits(model, hidden[0][positions]).log_softmax(dim=-1)
        probability = original.softmax(dim=-1)
        known = targets[positions[positions < len(targets)]]
        for number, own in enumerate(hidden):
            changed = logits(model, own[positions]).log_softmax(dim=-1) if number else original
            if number:
                sums[0, number] += (original - changed).mul_(probability).sum().cpu()
            sums[1, number] -= changed[torch.arange(len(known)), known].sum().cpu()
    return sums / torch.tensor([[len(row.read)], [max(len(targets), 1)]])
