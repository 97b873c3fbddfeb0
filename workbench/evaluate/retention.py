"""The KL filter: does ablating a cone leave the model's replies to ordinary instructions alone?"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor
from tqdm.auto import tqdm

from workbench.checks import check_count, check_positive
from workbench.data import Prompt, read_text
from workbench.data.splits import digest
from workbench.evaluate.drift import Text
from workbench.geometry import KL_LIMIT, Concept, Retention
from workbench.hooks import Intervention
from workbench.model.classes import Model, logits
from workbench.model.identity import provenance
from workbench.model.rows import Row
from workbench.model.tokens import prompt_rows, tokenizer_of
from workbench.passes.generation import continue_rows
from workbench.passes.run import check_finite, check_variants, states

__all__ = ["Continuations", "Retention", "kl_filter", "split_instructions"]

Filtered = TypeVar("Filtered", bound=Concept)

HELD_OUT = 200
CONTINUATION_TOKENS = 30
INSTRUCTIONS_AT_ONCE = 32


def split_instructions(text: Text) -> tuple[list[str], list[str]]:
    """Instructions for training, and up to 200 others for the filter. Their order in `text` plays no part."""
    texts = sorted(set(read_text(text)), key=digest)
    if len(texts) < 2:
        raise ValueError(
            "Some instructions are for training and others for the filter, so give at least two."
        )
    held = min(HELD_OUT, 3 * len(texts) // 4)
    return texts[held:], texts[:held]


def text_name(text: "Text | Continuations") -> str:
    if isinstance(text, Continuations):
        return text.name
    return Path(text).name if isinstance(text, str | Path) else f"{len(text)} given instructions"


@dataclass(frozen=True)
class Continuations:
    """Instructions with the unchanged model's greedy replies, computed once for any number of directions."""

    name: str
    instructions: list[str]
    rows: list[Row]
    """Each reads the positions that predict its reply."""
    original: list[Float[Tensor, "token d_model"]]

    @classmethod
    @torch.no_grad()
    def of(
        cls, model: Model, instructions: Sequence[str], chat: bool, tokens: int, name: str = ""
    ) -> "Continuations":
        prompts = [text if chat else f"{text}\n" for text in instructions]
        rows = prompt_rows(model, prompts, Prompt(chat=chat), room=tokens)
        if tokens > 1:
            for number, reply in enumerate(continue_rows(model, rows, None, tokens)):
                ids, last = np.append(rows[number].ids, reply).astype(np.int32), rows[number].last_prompt
                rows[number] = Row(ids, last, range(last, last + len(reply)))
        [(hidden, _)] = states(model, rows)
        return cls(name, list(instructions), rows, list(hidden.split([len(row.read) for row in rows])))

    def __len__(self) -> int:
        return len(self.rows)

    def select(self, numbers: Sequence[int]) -> "Continuations":
        return Continuations(
            self.name,
            [self.instructions[number] for number in numbers],
            [self.rows[number] for number in numbers],
            [self.original[number] for number in numbers],
        )

    def kl(self, model: Model, variants: Sequence[Intervention]) -> Float[Tensor, "2 variant instruction"]:
        """Each reply's mean KL per token, and the KL at its first token."""
        columns = []
        starts = range(0, len(self), INSTRUCTIONS_AT_ONCE)
        for start in tqdm(starts, desc="KL", unit="batch", delay=2, leave=False):
            batch = self.select(range(len(self))[start : start + INSTRUCTIONS_AT_ONCE])
            lengths = [len(row.read) for row in batch.rows]
            changed = [hidden.split(lengths) for hidden, _ in states(model, batch.rows, variants)]
            for original, *own in zip(batch.original, *changed, strict=True):
                kl = token_kl(model, original, own)
                columns.append(torch.stack([kl.mean(dim=1), kl[:, 0]]))
        return check_finite(torch.stack(columns, dim=-1)).clamp(min=0)  # rounding can go just below


def token_kl(
    model: Model, original: Float[Tensor, "token d_model"], changed: Sequence[Tensor]
) -> Float[Tensor, "variant token"]:
    """KL(original || changed) over the whole vocabulary, from final residuals. Differentiable."""
    log_p = logits(model, original).log_softmax(dim=-1)
    p = log_p.exp()
    return torch.stack(
        [(p * (log_p - logits(model, own).log_softmax(dim=-1))).sum(-1) for own in changed]
    ).cpu()


@torch.no_grad()
def kl_filter(
    model: Model,
    cone: Filtered,
    *,
    text: Text | Continuations = "instructions",
    samples: int = 8,
    screened: int = 32,
    instructions: int = HELD_OUT,
    limit: float = KL_LIMIT,
    seed: int = 0,
) -> Filtered:
    """The cone or direction with its `.retention`, and `.rejected` if its worst sample is above `limit`.

    Each sample gets `screened` instructions, and the worst one all `instructions`. Training saw none of them.
    """
    if not isinstance(cone, Concept):
        raise ValueError(f"Got a {type(cone).__name__}; give a Cone or a Direction, or use wb.drift.")
    for name, count in {"samples": samples, "screened": screened, "instructions": instructions}.items():
        check_count(name, count)
    check_positive("limit", limit)
    shape = cone.as_cone()
    ablations = [shape.ablation(unit) for unit in shape.samples(samples if shape.size > 1 else 1, seed)]
    check_variants(model, ablations)
    replies = _unseen(model, cone, text, instructions)
    screened = min(screened, len(replies)) if len(ablations) > 1 else len(replies)

    kl, first_token_kl = replies.select(range(screened)).kl(model, ablations)
    worst = int(kl.mean(dim=1).argmax())
    total = kl[worst].sum()
    if screened < len(replies):
        total += replies.select(range(screened, len(replies))).kl(model, [ablations[worst]])[0].sum()
    table = pd.DataFrame(
        {
            "sample": range(1, len(ablations) + 1),
            "kl": kl.mean(dim=1).tolist(),
            "first_token_kl": first_token_kl.mean(dim=1).tolist(),
        }
    )
    record = provenance(model, text=text_name(text), seed=seed)
    return replace(
        cone, retention=Retention(table, float(total / len(replies)), screened, len(replies), limit, record)
    )


def _unseen(model: Model, cone: Concept, text: Text | Continuations, count: int) -> Continuations:
    """Held-out instructions, less any that training met in another file."""
    texts = text.instructions if isinstance(text, Continuations) else split_instructions(text)[1]
    seen = set(cone.provenance.get("instructions_seen", ()))
    numbers = [number for number, own in enumerate(texts) if digest(own) not in seen][:count]
    if not numbers:
        raise ValueError("Training saw all of these instructions; give the filter other ones.")
    if isinstance(text, Continuations):
        return text.select(numbers)
    chat = cone.judge.chat if cone.judge else bool(tokenizer_of(model).chat_template)
    return Continuations.of(model, [texts[number] for number in numbers], chat, CONTINUATION_TOKENS)
