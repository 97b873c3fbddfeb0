"""The KL filter: does an intervention leave the model's replies to ordinary instructions alone?"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from workbench.checks import check_count, check_positive, check_seed
from workbench.data import Prompt, read_text
from workbench.data.splits import digest
from workbench.evaluate.drift import Text, divergence, text_name
from workbench.geometry import KL_LIMIT, Concept, Retention, has_rays
from workbench.hooks import Intervention, as_intervention, direction_of
from workbench.model.classes import Model
from workbench.model.identity import provenance
from workbench.model.rows import Row
from workbench.model.tokens import prompt_rows, tokenizer_of
from workbench.passes.generation import with_replies
from workbench.passes.run import check_finite, check_variants, states

HELD_OUT = 200
REPLY_TOKENS = 30


def split_instructions(text: Text) -> tuple[list[str], list[str]]:
    """Instructions for training, and up to 200 others for the filter. Their order in `text` plays no part."""
    texts = sorted(set(read_text(text)), key=digest)
    if len(texts) < 2:
        raise ValueError("Some instructions are for training and others for the filter, so give two or more.")
    held = min(HELD_OUT, 3 * len(texts) // 4)
    return texts[held:], texts[:held]


class Instructions:
    """Instructions and the unchanged model's greedy replies, each written once for any number of fits."""

    def __init__(self, model: Model, text: Text, chat: bool) -> None:
        self.model, self.name = model, text_name(text, "instructions")
        self.prompt = Prompt(chat=True) if chat else Prompt(template="{question}\n")
        self.training, self.held_out = split_instructions(text)
        self._rows: dict[tuple[str, int], Row] = {}
        self._kept: dict[bytes, Tensor] = {}

    @staticmethod
    def of(model: Model, text: "Text | Instructions", chat: bool) -> "Instructions":
        return text if isinstance(text, Instructions) else Instructions(model, text, chat)

    def replies(self, texts: Sequence[str], tokens: int) -> list[Row]:
        """Rows that read the positions which predict the first `tokens` of the reply to each of `texts`."""
        if new := [text for text in texts if (text, tokens) not in self._rows]:
            rows = prompt_rows(self.model, new, self.prompt, room=tokens)
            rows = with_replies(self.model, rows, tokens) if tokens > 1 else rows
            self._rows |= {(text, tokens): row for text, row in zip(new, rows, strict=True)}
        return [self._rows[text, tokens] for text in texts]

    @torch.no_grad()
    def unchanged(self, rows: Sequence[Row]) -> list[Tensor]:
        """The unchanged model's final residuals at each row's read positions."""
        if new := {row.ids.tobytes(): row for row in rows if row.ids.tobytes() not in self._kept}:
            [(hidden, _)] = states(self.model, list(new.values()))
            self._kept.update(zip(new, hidden.split([len(row.read) for row in new.values()]), strict=True))
        return [self._kept[row.ids.tobytes()] for row in rows]

    def kl(self, variants: Sequence[Intervention], texts: Sequence[str], tokens: int) -> pd.DataFrame:
        """For each variant, the mean `kl` per token of the replies to `texts`, and the `first_token_kl`."""
        costs = divergence(self.model, self.replies(texts, tokens), variants, True, self._kept)
        kl, _, first = check_finite(costs)[:, 1:].clamp(min=0).mean(dim=-1)  # rounding can go just below 0
        return pd.DataFrame({"kl": kl.tolist(), "first_token_kl": first.tolist()})


@torch.no_grad()
def kl_filter(
    model: Model,
    cone: Any,
    *,
    text: Text | Instructions = "instructions",
    samples: int = 8,
    screened: int = 32,
    instructions: int = HELD_OUT,
    limit: float = KL_LIMIT,
    seed: int = 0,
) -> Any:
    """The same thing with its `.retention`, and `.rejected` if its worst sample is above `limit`.

    Args:
        model: a TransformerLens model.
        cone: a cone, a direction or a subspace, which is ablated; a detector, for which its direction is
            returned; or an intervention, which acts at every position.
        text: a name, a path or a list of instructions. Those that training saw are left out.
        samples: how many directions inside the cone to ablate.
        screened: the number of instructions that each sample gets.
        instructions: the number that the worst sample gets.
        limit: the highest KL that is accepted, in nats per token.
        seed: fixes the samples.
    """
    for name, count in {"samples": samples, "screened": screened, "instructions": instructions}.items():
        check_count(name, count)
    check_positive("limit", limit)
    check_seed(seed)
    cone = direction_of(cone)
    variants: list[Intervention]
    if has_rays(cone):
        shape, fitted = cone.as_cone(), cone.judge and cone.judge.format
        variants = [shape.ablation(unit) for unit in shape.samples(samples if shape.size > 1 else 1, seed)]
    else:
        variants, fitted = [as_intervention(cone, "ablation")], cone.prompt
    check_variants(model, variants)
    replies = Instructions.of(model, text, fitted.chat if fitted else bool(tokenizer_of(model).chat_template))
    if not (texts := [each for each in replies.held_out if digest(each) not in cone.seen][:instructions]):
        raise ValueError("Training saw all of these instructions; give the filter other ones.")
    screened = min(screened, len(texts)) if len(variants) > 1 else len(texts)

    table = replies.kl(variants, texts[:screened], REPLY_TOKENS)
    table.insert(0, "sample", table.index + 1)
    total = screened * table["kl"].max()
    if rest := texts[screened:]:
        total += len(rest) * replies.kl([variants[table["kl"].argmax()]], rest, REPLY_TOKENS)["kl"].item()
    record = provenance(model, text=replies.name, seed=seed)
    retention = Retention(table, float(total / len(texts)), screened, len(texts), limit, record)
    if isinstance(cone, Concept):
        return replace(cone, retention=retention)
    return cone._with("retention", retention)  # a user's subclass need not be a dataclass
