"""The KL filter: does ablating a cone leave the model's replies to ordinary instructions alone?"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from workbench.checks import check_count, check_positive, check_seed
from workbench.data import Prompt, read_text
from workbench.data.splits import digest
from workbench.evaluate.drift import Text
from workbench.evaluate.kl import token_kl
from workbench.geometry import KL_LIMIT, Concept, Retention
from workbench.hooks import Intervention
from workbench.model.classes import Model
from workbench.model.identity import provenance
from workbench.model.rows import Row
from workbench.model.tokens import prompt_rows, tokenizer_of
from workbench.passes.generation import with_replies
from workbench.passes.run import check_finite, check_variants, states
from workbench.progress import Stage

__all__ = ["Continuations", "Retention", "kl_filter", "split_instructions"]

Filtered = TypeVar("Filtered", bound=Concept)

HELD_OUT = 200
CONTINUATION_TOKENS = 30
INSTRUCTIONS_AT_ONCE = 32


def split_instructions(text: Text) -> tuple[list[str], list[str]]:
    """Instructions for training, and up to 200 others for the filter. Their order in `text` plays no part.

    Args:
        text: a name, a path or a list of instructions.
    """
    texts = sorted(set(read_text(text)), key=digest)
    if len(texts) < 2:
        raise ValueError(
            "Some instructions are for training and others for the filter, so give at least two."
        )
    held = min(HELD_OUT, 3 * len(texts) // 4)
    return texts[held:], texts[:held]


def text_name(text: "Text | Continuations") -> str:
    """What a result records of its instructions.

    Args:
        text: a name, a path, a list of instructions, or their replies.
    """
    if isinstance(text, Continuations):
        return text.name
    return Path(text).name if isinstance(text, str | Path) else f"{len(text)} given instructions"


@dataclass(frozen=True)
class Continuations:
    """Instructions with the unchanged model's greedy replies, computed once for any number of directions."""

    name: str
    """Of the instructions, as results record it."""
    instructions: list[str]
    """Their texts."""
    rows: list[Row]
    """Each reads the positions that predict its reply."""
    original: list[Float[Tensor, "token d_model"]]
    """The unchanged model's final residuals at those positions."""

    @classmethod
    @torch.no_grad()
    def of(
        cls, model: Model, instructions: Sequence[str], chat: bool, tokens: int, name: str = ""
    ) -> "Continuations":
        """Let the model reply.

        Args:
            model: a TransformerLens model.
            instructions: the prompts.
            chat: give each as a user's message; otherwise as a line of plain text.
            tokens: the longest reply.
            name: what results record of the instructions.
        """
        prompts = [text if chat else f"{text}\n" for text in instructions]
        rows = prompt_rows(model, prompts, Prompt(chat=chat), room=tokens)
        rows = with_replies(model, rows, tokens) if tokens > 1 else rows
        [(hidden, _)] = states(model, rows)
        return cls(name, list(instructions), rows, list(hidden.split([len(row.read) for row in rows])))

    def __len__(self) -> int:
        return len(self.rows)

    def select(self, numbers: Sequence[int]) -> "Continuations":
        """Some of the instructions.

        Args:
            numbers: their places, from 0.
        """
        return Continuations(
            self.name,
            [self.instructions[number] for number in numbers],
            [self.rows[number] for number in numbers],
            [self.original[number] for number in numbers],
        )

    def kl(self, model: Model, variants: Sequence[Intervention]) -> Float[Tensor, "2 variant instruction"]:
        """Each reply's mean KL per token, and the KL at its first token, in nats.

        Args:
            model: the one that wrote the replies.
            variants: the interventions to measure.
        """
        columns = []
        starts = range(0, len(self), INSTRUCTIONS_AT_ONCE)
        for start in Stage("Measuring KL", starts):
            batch = self.select(range(len(self))[start : start + INSTRUCTIONS_AT_ONCE])
            lengths = [len(row.read) for row in batch.rows]
            changed = [hidden for hidden, _ in states(model, batch.rows, variants)]
            for kl in token_kl(model, torch.cat(batch.original), changed).split(lengths, dim=1):
                columns.append(torch.stack([kl.mean(dim=1), kl[:, 0]]))
        return check_finite(torch.stack(columns, dim=-1)).clamp(min=0)  # rounding can go just below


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

    Args:
        model: a TransformerLens model.
        cone: a `Cone` or a `Direction`.
        text: a name, a path or a list of instructions. Those that training saw are left out.
        samples: how many directions inside the cone to ablate.
        screened: the number of instructions that each sample gets.
        instructions: the number that the worst sample gets.
        limit: the highest KL that is accepted, in nats per token.
        seed: fixes the samples.
    """
    if not isinstance(cone, Concept):
        raise ValueError(f"Got a {type(cone).__name__}; give a Cone or a Direction, or use wb.drift.")
    for name, count in {"samples": samples, "screened": screened, "instructions": instructions}.items():
        check_count(name, count)
    check_positive("limit", limit)
    check_seed(seed)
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
