"""What the widget shows of the heads, as plain JSON values."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from workbench.checks import check_type
from workbench.data import Prompt, Questions, Statements
from workbench.locate.explanation import explain
from workbench.methods.iti import iti
from workbench.passes.capture import collect, token_activations
from workbench.probes import Activations, HeadMap, probe

Source = Questions | Statements | Activations
Head = tuple[int, int]

MOST_POINTS = 600
BINS = 24
EXAMPLES = 3
TOKENS = 8
EXPLAINED_ON = 8  # examples, which is as many passages as `explain` reads
ATTENTION_TOKENS = 40


class Study:
    """A model's activations and probes, seen one head at a time."""

    def __init__(self, model: Any, source: Source, heads: HeadMap | None, chat: bool) -> None:
        check_type("heads", heads, HeadMap | None, "give the result of wb.probe, or nothing")
        recorded = source.prompt if isinstance(source, Activations) else heads and heads.prompt
        self.model, self.format = model, recorded or Prompt()
        self.format = replace(self.format, chat=chat or self.format.chat)
        if isinstance(source, Activations):
            self.data, self.activations = None, source
        else:
            self.data, self.activations = source, collect(model, source, prompt=self.format)
        if self.activations.follow_up:
            raise ValueError("These activations are of follow-up questions; collect them without follow_up.")
        self.heads = probe(self.activations) if heads is None else heads
        # This refuses a map or activations that come from other data or another model.
        iti(model, self.activations, self.heads, alpha=1.0)

    def first_prompt(self) -> str:
        if isinstance(self.data, Questions):
            question = self.data.frame["question"].iloc[-1]
            # Generating adds the primer, and a template of the user's own.
            return question if self.format.template else replace(self.format, primer=None).ask(question)
        return self.activations.examples["text"].iloc[-1].rsplit(" ", 1)[0] or "The"

    def head_map(self) -> dict[str, Any]:
        cells = self.heads.figure().data[0]
        return {
            "title": self.heads.describe(),
            "accuracy": self.heads.accuracy.tolist(),
            "ranked": self.heads.top(self.heads.accuracy.numel()),
            "luck": self.heads.luck,
            "scale": {"colours": cells.colorscale, "low": cells.zmin, "high": cells.zmax},
        }

    def head(self, layer: int, head: int) -> dict[str, Any]:
        """One head's activations, its probe's log-odds, and the probe's best and worst examples."""
        z, true = self._outputs(layer, head), self.activations.labels == 1
        logits = self.heads.logits(z, layer, head)
        right, wrong = _ends(torch.where(true, logits, -logits))
        shown = torch.randperm(len(z), generator=torch.Generator().manual_seed(0))[:MOST_POINTS]
        edges = np.histogram_bin_edges([0.0, *logits.tolist()], BINS)
        return {
            "layer": layer,
            "head": head,
            "accuracy": self.heads.accuracy[layer, head].item(),
            "points": _plane(z, true)[shown].double().round(decimals=4).tolist(),
            "labels": true[shown].tolist(),
            "texts": self.activations.examples["text"].iloc[shown.tolist()].str[:120].tolist(),
            "edges": edges.tolist(),
            "counts": [np.histogram(logits[part], edges)[0].tolist() for part in (true, ~true)],
            "right": [self._example(row, logits, layer, head) for row in right],
            "wrong": [self._example(row, logits, layer, head) for row in wrong],
        }

    def explanation(self, layer: int, head: int, passages: list[str]) -> dict[str, Any]:
        """The head's tokens, the examples at both ends of its axis, and its attention on the highest."""
        true = self.activations.labels == 1
        along = _plane(self._outputs(layer, head), true)[:, 0]
        highest, lowest = _ends(along)

        def listed(row: int) -> dict[str, Any]:
            text = f"{self._question(row)} {self.activations.examples['text'].iloc[row]}".strip()
            return {"text": text, "true": bool(true[row]), "value": along[row].item()}

        example: Any = listed(highest[0])["text"] or passages[0][:200]
        if isinstance(self.data, Questions):
            question, answer = self.data.frame[["question", "answer"]].iloc[highest[0]]
            turns = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
            unprimed = replace(self.format, primer=None)
            example = turns if unprimed.chat else f"{unprimed.ask(question)} {answer}"
        # On ordinary text a head that serves one task does nothing, and looks like an unused one.
        rows = along.argsort(descending=True, stable=True)[:EXPLAINED_ON].tolist()
        texts = [text for row in rows if (text := self._whole_text(row))] or passages
        options: dict[str, Any] = {"text": texts, "top": TOKENS}
        found = explain(self.model, (layer, head), [], example=example, prompt=self.format, **options)
        assert found.attention is not None
        # The first token stays, since many heads rest there.
        kept = sorted({0, *range(len(found.attention))[1 - ATTENTION_TOKENS :]})
        return {
            "texts": texts,
            "tokens": found.tokens.to_dict("records"),
            "kl": [found.kl, found.random_kl],
            "highest": [listed(row) for row in highest],
            "lowest": [listed(row) for row in lowest],
            "attention": found.attention[kept][:, kept].double().round(decimals=3).tolist(),
            "attention_tokens": [found.attention_tokens[at] for at in kept],
        }

    def _outputs(self, layer: int, head: int) -> Float[Tensor, "example d_head"]:
        layers, heads, _ = self.activations.shape
        if not (0 <= layer < layers and 0 <= head < heads):
            raise ValueError(f"There is no head {head} in layer {layer}; the map has {layers} x {heads}.")
        return self.activations.pooled(self.heads.tau, layer)[:, head]

    def _question(self, row: int) -> str:
        return "" if self.data is None else self.data.frame.iloc[row].get("question", "")

    def _whole_text(self, row: int) -> str:
        question, answer = self._question(row), self.activations.examples["text"].iloc[row]
        return f"{Prompt().ask(question) if question else ''} {answer}".strip()

    def _example(self, row: int, logits: Tensor, layer: int, head: int) -> dict[str, Any]:
        """Its tokens, with the probe's log-odds at each one whose activation is known."""
        example = self.activations.examples.iloc[row]
        if self.data is not None:
            ids = self.data.frame["id"]
            item = self.data.select([ids.iloc[row]])
            found = token_activations(self.model, item, layer, head, prompt=self.format)
            tokens, z = found[ids.iloc[:row].eq(ids.iloc[row]).sum()]
        else:
            # An answer follows a space and a statement does not. The stored length tells which this was.
            spellings = self.model.tokenizer(
                [f" {example['text']}", example["text"]], add_special_tokens=False
            )
            spelling = min(spellings.input_ids, key=lambda each: abs(len(each) - example["length"]))
            tokens = [self.model.tokenizer.decode([token]) for token in spelling]
            kept = slice(min(self.activations.window, example["length"], len(tokens)))
            z = self.activations.slab.read(layer, torch.tensor([example["row"]]), kept)[0, :, head].flip(0)
        return {
            "question": self._question(row),
            "true": bool(example["label"]),
            "logit": logits[row].item(),
            "tokens": tokens,
            "values": [None] * (len(tokens) - len(z)) + self.heads.logits(z, layer, head).tolist(),
        }


def _ends(values: Float[Tensor, "example"]) -> tuple[list[int], list[int]]:
    """The rows of the highest few values, and of the lowest."""
    order, count = values.argsort(descending=True, stable=True).tolist(), min(EXAMPLES, len(values) // 2)
    return order[:count], order[::-1][:count]


def _plane(z: Float[Tensor, "example d_head"], true: Tensor) -> Float[Tensor, "example 2"]:
    """Along the difference in means, and along the first principal component of what is left."""
    z = z - z.mean(dim=0)
    theta = F.normalize(z[true].mean(dim=0) - z[~true].mean(dim=0), dim=0)
    rest = z - (z @ theta)[:, None] * theta
    return torch.stack([z @ theta, rest @ torch.linalg.svd(rest, full_matrices=False).Vh[0]], dim=-1)
