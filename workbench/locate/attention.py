"""Where heads look, and three habits that can be scored from that alone.

With tokens t, a query q and a key k < q, a head's score is its mean attention on the keys where

    previous    k = q - 1
    duplicate   t[k] = t[q]
    induction   t[k - 1] = t[q]

The mean is over the queries that have such a key.
"""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any, Unpack

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from workbench import plots
from workbench.checks import check_choice, check_count, check_seed
from workbench.data import Prompt, Shorthand
from workbench.data.judge import Judge
from workbench.locate.paths import chosen_heads
from workbench.locate.prompt_pairs import Asked, Prompts, fingerprints
from workbench.locate.unit_maps import UnitMap
from workbench.model.classes import Model, check_model, context_length, forward
from workbench.model.identity import provenance
from workbench.model.tokens import leading_ids, tokenizer_of
from workbench.passes.run import check_finite
from workbench.plots.reading import attention_html, attention_maps
from workbench.result import Result

Head = tuple[int, int]
KINDS = {"previous": "Previous-token", "duplicate": "Duplicate-token", "induction": "Induction"}
RANDOM_TEXTS, RANDOM_TOKENS = 4, 50
MOST_WEIGHTS = 2**28  # 1 GB of patterns
SHOWN_HEADS = 12


def wanted_keys(kind: str, t: Int[Tensor, " pos"]) -> Bool[Tensor, "query key"]:
    """The three conditions above."""
    q, k = torch.arange(len(t))[:, None], torch.arange(len(t))
    keys = {"previous": k == q - 1, "duplicate": t[k] == t[q], "induction": (t[k - 1] == t[q]) & (k > 0)}
    return keys[kind] & (k < q)


def score(keys: Bool[Tensor, "query key"], layer: int, pattern: Float[Tensor, "head query key"]) -> Tensor:
    return (pattern * keys).sum(dim=(1, 2)) / keys.any(dim=1).sum()


def by_layer(model: Model, ids: np.ndarray, keep: Callable[[int, Tensor], Tensor]) -> list[Tensor]:
    """`keep(layer, its [head, query, key] pattern)` for every layer, from one pass over one whole text."""
    kept, names = list[Tensor](), [f"blocks.{layer}.attn.hook_pattern" for layer in range(model.cfg.n_layers)]

    def note(pattern: Tensor, hook: Any) -> None:
        kept.append(check_finite(keep(len(kept), pattern[0].float().cpu())))

    forward(model, torch.from_numpy(ids).long()[None], [(name, note) for name in names])
    if len(kept) != len(names):
        raise ValueError("This model's attention does not show its pattern; load it with eager attention.")
    return kept


def patterns_of(model: Model, ids: np.ndarray, heads: list[Head]) -> tuple[Tensor, list[str]]:
    """These heads' [head, query, key] patterns on one text, and its tokens."""
    kept = by_layer(model, ids, lambda layer, own: own[[head for at, head in heads if at == layer]])
    order = np.argsort(np.argsort([layer for layer, _ in heads], kind="stable"))
    return torch.cat(kept)[order], [tokenizer_of(model).decode([token]) for token in ids]


@dataclass(frozen=True, eq=False, repr=False)
class Attention(Result):
    """Some heads' whole patterns. In a notebook, point at a token to see where it looks."""

    patterns: list[Float[Tensor, "head query key"]]
    """For each prompt, the weights of each of `heads`. A query's weights add up to 1."""
    heads: list[Head]
    """The (layer, head) pairs."""
    tokens: list[list[str]]
    """Each prompt's tokens."""
    provenance: dict[str, Any]
    """The model and the settings."""
    _: KW_ONLY
    prompt: Prompt | None = None
    """The prompts' format."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "heads", [tuple(head) for head in self.heads])

    def figure(self, prompt: int = 0) -> plots.Figure:
        """A heat map for each head. Of more than 12, those that look most at other tokens than the first.

        Args:
            prompt: the number of the prompt to draw.
        """
        check_count("prompt", prompt, least=0, most=len(self.tokens) - 1)
        return attention_maps(self._shown(prompt), self.tokens[prompt])

    def to_frame(self) -> pd.DataFrame:
        """For each prompt and head, the `position` and `token` that the last token looks at most."""
        rows = [
            (number, *head, int(weights.argmax()), tokens[weights.argmax()], weights.max().item())
            for number, (own, tokens) in enumerate(zip(self.patterns, self.tokens, strict=True))
            for head, weights in zip(self.heads, own[:, -1], strict=True)
        ]
        return pd.DataFrame(rows, columns=["prompt", "layer", "head", "position", "token", "weight"])

    def describe(self) -> str:
        longest = max(map(len, self.tokens))
        return f"{len(self.heads)} heads x {len(self.tokens)} prompts of up to {longest} tokens"

    def _shown(self, prompt: int) -> dict[str, np.ndarray]:
        patterns = self.patterns[prompt]
        busiest = patterns.tril(-1)[..., 1:].square().sum(dim=(1, 2)).argsort(descending=True, stable=True)
        shown = sorted(busiest[:SHOWN_HEADS].tolist())
        return {"Head {}.{}".format(*self.heads[at]): patterns[at].numpy() for at in shown}

    def _repr_html_(self) -> str:
        shown = self._shown(0)
        title = f"<b>Attention</b> of {len(shown)} of {len(self.heads)} heads on the first prompt"
        return f"<p>{title}. Point at any token.</p>{attention_html(shown, self.tokens[0])}"


@torch.no_grad()
def attention(
    model: Model,
    prompts: Prompts,
    heads: Head | Sequence[Head] | None = None,
    *,
    judge: Judge | None = None,
    prompt: Prompt | None = None,
    **shorthand: Unpack[Shorthand],
) -> Attention:
    """Attention patterns, whole. More than 1 GB of them is refused.

    Args:
        model: a TransformerLens model.
        prompts: one or more texts or conversations, of any lengths.
        heads: one (layer, head) pair, several, or a circuit; by default all.
        judge: take the prompts as statements, and put them in this judge's prompt.
        prompt: the prompts' format.
        **shorthand: `primer=`, `chat=` or `system=`, which set those fields of `prompt`.
    """
    asked = Asked(model, prompts, None, judge, Prompt.of(prompt, **shorthand))
    chosen = chosen_heads(
        model, np.ndindex(model.cfg.n_layers, model.cfg.n_heads) if heads is None else heads
    )
    if (size := len(chosen) * sum(len(ids) ** 2 for ids in asked.ids)) > MOST_WEIGHTS:
        raise ValueError(f"These patterns need {size / 2**28:.1f} GB; give heads=, or less text.")
    patterns, tokens = zip(*(patterns_of(model, ids, chosen) for ids in asked.ids), strict=True)
    return Attention(list(patterns), chosen, list(tokens), asked.record(), prompt=asked.prompt)


@torch.no_grad()
def head_scores(model: Model, kind: str, prompts: Prompts | None = None, *, seed: int = 0) -> UnitMap:
    """How much of each head's attention, from 0 to 1, follows a known habit.

    Args:
        model: a TransformerLens model.
        kind: "previous" (the token before), "duplicate" (an earlier copy of the current token) or
            "induction" (the token after such a copy).
        prompts: texts or conversations. By default, four runs of 50 random tokens, each said twice.
        seed: draws those tokens.
    """
    check_model(model)
    check_choice("kind", kind, KINDS)
    check_seed(seed)
    if prompts is None:
        rng = np.random.default_rng(seed)
        texts = [_said_twice(model, rng) for _ in range(RANDOM_TEXTS)]
    else:
        texts = Asked(model, prompts, None, None, Prompt()).ids
    keys = [wanted_keys(kind, torch.from_numpy(ids)) for ids in texts]
    if not all(own.any() for own in keys):
        raise ValueError(f"A prompt has one token or repeats none, so it has no {kind} score.")
    scores = [by_layer(model, ids, partial(score, own)) for ids, own in zip(texts, keys, strict=True)]
    by_head = torch.stack([torch.stack(own) for own in scores])
    record = provenance(model, kind=kind, seed=int(seed))
    return UnitMap(by_head, None, f"{KINDS[kind]} score", record, groups=fingerprints(texts))


def _said_twice(model: Model, rng: np.random.Generator) -> np.ndarray:
    """Distinct ordinary tokens, twice. Many heads rest on a text's first token, so that is not repeated."""
    tokenizer = tokenizer_of(model)
    special = [*tokenizer.all_special_ids, *tokenizer.added_tokens_decoder]
    ordinary = np.setdiff1d(np.arange(min(len(tokenizer), model.cfg.d_vocab)), special)
    first, *run = rng.permutation(ordinary)[: 1 + min(RANDOM_TOKENS, context_length(model) // 2 - 1)]
    return np.array([*(leading_ids(model) or [first]), *run, *run])
