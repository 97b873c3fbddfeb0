"""A model's activations on examples, kept per token so that any pooling needs no second pass."""

import hashlib
import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from numbers import Integral
from typing import Any, Literal, TypeAlias

import numpy as np
import pandas as pd
import torch
from einops import rearrange
from jaxtyping import Float, Int
from torch import Tensor

from workbench.checks import checked_layer
from workbench.data.prompt import Prompt
from workbench.data.splits import split_groups
from workbench.probes.slab import Slab
from workbench.result import Result

Tokens = int | Literal["peek"]  # the mean over that many last tokens, or the Random Peek token
Labels: TypeAlias = Sequence[int] | np.ndarray | pd.Series | Tensor

POOLING_BLOCK = 2**18  # values read at a time: few enough to be summed while in the CPU's cache


@dataclass(frozen=True, eq=False, repr=False)
class Activations(Result):
    """One site of every layer, at the last tokens of each example's span. `collect` makes them."""

    slab: Slab
    """Slot i is the i-th token from the end of the span, and zero past the span's start.
    One more slot, the last, is the Random Peek token: a token drawn uniformly from the span."""
    examples: pd.DataFrame
    """One row per example: id, group, text, label, length (tokens in the span), row (index in the slab).
    `asked` is a fingerprint of its prompt. Plain texts have no label."""
    provenance: dict[str, Any]
    """The model, data and settings that made them."""
    _: KW_ONLY
    site: str = "heads"
    """Where they were read: "heads", "resid", "attn" or "mlp"."""
    window: int = 0
    """How many last tokens were kept: the largest tau or rho. 0 stands for all that the slab holds."""
    prompt: Prompt | None = None
    """The format of the examples, or None if they were made by hand."""
    follow_up: bool = False
    """Whether they were read on a further question after each answer."""
    intervention: str | None = None
    """In words, the intervention that they were read under, if any."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "window", self.window or self.slab.shape[2] - 1)

    @classmethod
    def from_tensor(
        cls,
        z: Float[Tensor, "example token layer head d_head"],
        labels: Labels,
        groups: Sequence[Any] | np.ndarray | Tensor | None = None,
    ) -> "Activations":
        """Hand-made activations.

        Args:
            z: the values, with the last token last.
            labels: 1 for a true example and 0 for a false one.
            groups: what is kept on one side of a split. By default each example is its own group.
        """
        if z.ndim != 5 or z.numel() == 0:
            raise ValueError(f"z must be [example, token, layer, head, d_head], not {tuple(z.shape)}.")
        count, tokens = z.shape[:2]
        if groups is not None and len(groups) != count:
            raise ValueError(f"There are {count} examples and {len(groups)} groups; give one group for each.")
        rows, z = np.arange(count), z.detach().cpu()
        peek = z[rows, np.random.default_rng(0).integers(tokens, size=count)]
        slots = torch.cat([z.flip(1), peek[:, None]], dim=1)
        slab = Slab(rearrange(slots.float(), "example slot layer ... -> layer example slot ..."))
        groups = rows if groups is None else np.array(_on_host(groups))
        table = {"id": rows, "group": groups, "text": "", "label": 0, "length": tokens, "row": rows}
        return cls(slab, pd.DataFrame(table), {}).with_labels(labels)

    def __len__(self) -> int:
        return len(self.examples)

    @property
    def shape(self) -> tuple[int, int, int]:
        """(layers, heads in a layer, d_head), or outside the heads (layers, 1, d_model)."""
        layers, _, _, heads, d_head = self.slab.shape
        return layers, heads, d_head

    @property
    def labels(self) -> Int[Tensor, " example"]:
        """1 for a true example and 0 for a false one."""
        if "label" not in self.examples:
            raise ValueError(
                "These activations are of plain texts, which have no labels; collect them from questions "
                "or statements, or add the labels with activations.with_labels(labels)."
            )
        return torch.tensor(self.examples["label"].to_numpy(dtype=np.int64))

    @property
    def fingerprint(self) -> str:
        """A hash of the examples' ids and texts, whatever their order, labels and rows."""
        pairs = sorted(zip(map(str, self.examples["id"]), self.examples["text"], strict=True))
        return hashlib.sha256(json.dumps(pairs).encode()).hexdigest()[:16]

    @property
    def seen(self) -> list[str]:
        """Fingerprints of the examples' prompts, which an intervention made from these keeps."""
        return sorted(set(self.examples.get("asked", ())))

    def check_tokens(self, tokens: Tokens) -> None:
        """Refuse a pooling that these activations cannot give."""
        if tokens == "peek":
            return
        if not isinstance(tokens, Integral) or isinstance(tokens, bool) or tokens < 1:
            raise ValueError(f'Cannot pool {tokens!r} tokens; give a whole number from 1 up, or "peek".')
        if int(tokens) > self.window:
            raise ValueError(
                f"Cannot pool {tokens} tokens, as only the last {self.window} were kept; "
                f"collect again with window={tokens}."
            )

    def pooled(self, tokens: Tokens, layer: int) -> Float[Tensor, "example head d_head"]:
        """The mean over the span's last `tokens` tokens; a shorter span is averaged over its own length."""
        self.check_tokens(tokens)
        layer = checked_layer(layer, self.shape[0])
        rows = torch.tensor(self.examples["row"].to_numpy(dtype=np.int64))
        if tokens == "peek":
            return self.slab.read(layer, rows, slice(-1, None))[:, 0]
        block = max(1, POOLING_BLOCK // (int(tokens) * math.prod(self.shape[1:])))
        total = torch.cat([self.slab.read(layer, some, slice(tokens)).sum(1) for some in rows.split(block)])
        lengths = torch.tensor(self.examples["length"].to_numpy(dtype=np.int64))
        return total.div_(lengths.clamp(max=tokens)[:, None, None])

    def select(self, ids: Iterable[Any]) -> "Activations":
        """The examples with these ids, in that order. The slab is shared, not copied."""
        wanted = pd.Index(list(_on_host(ids))).unique()
        unknown = wanted[~wanted.isin(self.examples["id"])].tolist()
        if unknown:
            raise ValueError(
                f"These activations lack {len(unknown)} of the examples asked for, such as {unknown[0]!r}; "
                "collect them from the same data."
            )
        place = wanted.get_indexer(self.examples["id"])
        order = np.argsort(place, kind="stable")
        return self._subset(order[place[order] >= 0])

    def split(self, fraction: float = 0.5, seed: int = 0) -> "tuple[Activations, Activations]":
        """Two parts that share no group; the first has `fraction` of the groups."""
        first = split_groups(self.examples["group"], fraction, seed)
        return self._subset(first), self._subset(~first)

    def with_labels(self, labels: Labels) -> "Activations":
        """The same activations under other labels, such as shuffled ones for a control."""
        array, count = np.asarray(_on_host(labels)), len(self)
        if array.shape != (count,):
            raise ValueError(f"{count} examples have labels of shape {array.shape}; give one for each.")
        if not np.isin(array, (0, 1)).all():
            raise ValueError("Labels must be 1 for true and 0 for false; recode the others.")
        return replace(self, examples=self.examples.assign(label=array.astype(np.int64)))

    def describe(self) -> str:
        layers, heads, d_head = self.shape
        units = f"{heads} heads" if self.site == "heads" else self.site
        examples = f"{len(self)} {'examples' if 'label' in self.examples else 'unlabelled texts'}"
        under = f", read under {self.intervention}" if self.intervention else ""
        return f"{examples}, {layers} layers x {units} x {d_head}, window {self.window}{under}"

    def to_frame(self) -> pd.DataFrame:
        return self.examples.drop(columns=["row", "asked"], errors="ignore")

    def _subset(self, which: np.ndarray) -> "Activations":
        return replace(self, examples=self.examples.iloc[which].reset_index(drop=True))


def _on_host(values: Any) -> Any:
    return values.tolist() if isinstance(values, Tensor) else values
