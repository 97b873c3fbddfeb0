"""What the widget shows, as plain JSON values, and the code that gives the same."""

import json
import os
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from workbench.data import Prompt, Questions, Statements, read_text
from workbench.evaluate.drift import drift
from workbench.hooks import HeadShift
from workbench.locate.explanation import explain
from workbench.methods.iti import iti
from workbench.passes.capture import collect, token_activations
from workbench.passes.generation import generate
from workbench.probes import Activations, HeadMap, probe

Source = Questions | Statements | Activations
Head = tuple[int, int]
Asked = str | list[dict[str, str]]

PASSAGES = 4
MOST_POINTS = 600
BINS = 24
EXAMPLES = 3
TOKENS = 8


class Study:
    """A model's activations and probes, seen one head at a time."""

    def __init__(self, model: Any, source: Source, heads: HeadMap | None, chat: bool) -> None:
        if heads is not None and not isinstance(heads, HeadMap):
            raise ValueError(f"heads is a {type(heads).__name__}; give the result of wb.probe, or nothing.")
        recorded = source.prompt if isinstance(source, Activations) else heads and heads.prompt
        self.model, self.format = model, recorded or Prompt()
        self.format = replace(self.format, chat=chat or self.format.chat)
        self.given, self.setup = ["model"], []
        if isinstance(source, Activations):
            self.data, self.activations = None, source
            self.given.append("activations")
        else:
            self.data, self.activations = source, collect(model, source, prompt=self.format)
            self.given.append("data")
            self.setup.append(f"activations = wb.collect(model, data{self.format_code()})")
        if self.activations.follow_up:
            raise ValueError("These activations are of follow-up questions; collect them without follow_up.")
        if heads is None:
            heads = probe(self.activations)
            self.setup.append("heads = wb.probe(activations)")
        else:
            self.given.append("heads")
        self.heads = heads
        # This refuses a map or activations that come from other data or another model.
        iti(model, self.activations, heads, alpha=1.0)

    def first_prompt(self) -> str:
        if isinstance(self.data, Questions):
            question = self.data.frame["question"].iloc[-1]
            # Generating adds the primer, and a template of the user's own.
            return question if self.format.template else replace(self.format, primer=None).ask(question)
        return self.activations.examples["text"].iloc[-1].rsplit(" ", 1)[0] or "The"

    def format_code(self) -> str:
        """The argument that gives a call this format, with its comma."""
        fields = {name: value for name, value in self.format.record().items() if value}
        listed = ", ".join(f"{name}={value!r}" for name, value in fields.items())
        return listed and (f", {listed}" if fields.keys() == {"chat"} else f", prompt=wb.Prompt({listed})")

    def head_map(self) -> dict[str, Any]:
        ranked = self.heads.top(self.heads.accuracy.numel())
        cells = self.heads.figure().data[0]
        return {
            "title": self.heads.describe(),
            "accuracy": self.heads.accuracy.tolist(),
            "ranked": ranked,
            "luck": self.heads.luck,
            "scale": {"colours": cells.colorscale, "low": cells.zmin, "high": cells.zmax},
        }

    def head(self, layer: int, head: int) -> dict[str, Any]:
        """One head's activations, its probe's log-odds, and the probe's best and worst examples."""
        z, true = self._outputs(layer, head), self.activations.labels == 1
        logits = self.heads.logits(z, layer, head)
        rightness = torch.where(true, logits, -logits)
        order = rightness.argsort(descending=True, stable=True).tolist()
        count = min(EXAMPLES, len(order) // 2)
        examples = self._examples(order[:count] + order[::-1][:count], logits, layer, head)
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
            "right": examples[:count],
            "wrong": examples[count:],
        }

    def explanation(self, layer: int, head: int, passages: list[str]) -> dict[str, Any]:
        """The head's tokens, the examples at both ends of its axis, and its attention on the highest."""
        examples, z = self.activations.examples, self._outputs(layer, head)
        along = _plane(z, self.activations.labels == 1)[:, 0]
        order, count = along.argsort(descending=True, stable=True).tolist(), min(EXAMPLES, len(z) // 2)
        ends = [
            {"text": self._whole(row), "true": bool(examples["label"].iloc[row]), "value": along[row].item()}
            for row in order[:count] + order[::-1][:count]
        ]
        unprimed = replace(self.format, primer=None)
        example: Any = ends[0]["text"] or passages[0][:200]
        if isinstance(self.data, Questions):
            question, answer = self.data.frame[["question", "answer"]].iloc[order[0]]
            turns = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
            example = turns if unprimed.chat else f"{unprimed.ask(question)} {answer}"
        options = {"text": passages, "passages": len(passages), "top": TOKENS, "prompt": self.format}
        found = explain(self.model, (layer, head), [], example=example, **options)  # type: ignore[arg-type]
        assert found.attention is not None
        return {
            "tokens": found.tokens.to_dict("records"),
            "kl": [found.kl, found.random_kl],
            "highest": ends[:count],
            "lowest": ends[count:],
            "attention": found.attention.double().round(decimals=3).tolist(),
            "attention_tokens": found.attention_tokens,
        }

    def _outputs(self, layer: int, head: int) -> Float[Tensor, "example d_head"]:
        layers, heads, _ = self.activations.shape
        if not (0 <= layer < layers and 0 <= head < heads):
            raise ValueError(f"There is no head {head} in layer {layer}; the map has {layers} x {heads}.")
        return self.activations.pooled(self.heads.tau, layer)[:, head]

    def _whole(self, row: int) -> str:
        question = "" if self.data is None else self.data.frame.iloc[row].get("question", "")
        return f"{question} {self.activations.examples['text'].iloc[row]}".strip()

    def _examples(self, rows: list[int], logits: Tensor, layer: int, head: int) -> list[dict[str, Any]]:
        examples = []
        for row in rows:
            example = self.activations.examples.iloc[row]
            read = self._kept_tokens if self.data is None else self._all_tokens
            question, tokens, z = read(row, layer, head)
            values = self.heads.logits(z, layer, head).tolist()
            examples.append(
                {
                    "question": question,
                    "true": bool(example["label"]),
                    "logit": logits[row].item(),
                    "tokens": tokens,
                    "values": [None] * (len(tokens) - len(values)) + values,
                }
            )
        return examples

    def _all_tokens(self, row: int, layer: int, head: int) -> tuple[str, list[str], Tensor]:
        frame: pd.DataFrame = self.data.frame  # type: ignore[union-attr]
        own = frame["id"] == frame["id"].iloc[row]
        item = self.data.select([frame["id"].iloc[row]])  # type: ignore[union-attr]
        found = token_activations(self.model, item, layer, head, prompt=self.format)
        return frame.iloc[row].get("question", ""), *found[int(own.iloc[:row].sum())]

    def _kept_tokens(self, row: int, layer: int, head: int) -> tuple[str, list[str], Tensor]:
        example, tokenizer = self.activations.examples.iloc[row], self.model.tokenizer
        # An answer follows a space and a statement does not. The stored length tells which this was.
        spellings = tokenizer([f" {example['text']}", example["text"]], add_special_tokens=False).input_ids
        ids = min(spellings, key=lambda ids: abs(len(ids) - example["length"]))
        kept = min(self.activations.window, example["length"], len(ids))
        z = self.activations.slab.read(layer, torch.tensor([example["row"]]), slice(kept))[0, :, head]
        return "", [tokenizer.decode([token]) for token in ids], z.flip(0)


def _plane(z: Float[Tensor, "example d_head"], true: Tensor) -> Float[Tensor, "example 2"]:
    """Along the difference in means, and along the first principal component of what is left."""
    z = z - z.mean(dim=0)
    theta = F.normalize(z[true].mean(dim=0) - z[~true].mean(dim=0), dim=0)
    rest = z - (z @ theta)[:, None] * theta
    return torch.stack([z @ theta, rest @ torch.linalg.svd(rest, full_matrices=False).Vh[0]], dim=-1)


class Steering:
    """Base and steered text. Whatever a change of the controls leaves the same is not computed again."""

    def __init__(self, study: Study, rho: int, text: Any, passages: int, max_new_tokens: int) -> None:
        if not isinstance(passages, int) or passages < 1:
            raise ValueError(f"passages={passages!r} is not allowed; give a whole number from 1 up.")
        study.activations.check_tokens(rho)
        self.study, self.rho, self.passages = study, rho, read_text(text)[:passages]
        named = isinstance(text, str | os.PathLike)
        self.given = study.given if named else [*study.given, "text"]
        self.text_code = f"wb.read_text({repr(os.fspath(text)) if named else 'text'})[:{passages}]"
        self.max_new_tokens = max_new_tokens
        self._continuation = lru_cache(64)(self._generate)
        self._kl = lru_cache(64)(self._measure_kl)

    def view(self, chosen: list[Head], alpha: float, prompt: Asked) -> dict[str, Any]:
        if not isinstance(prompt, str | list) or not all(isinstance(turn, str | dict) for turn in prompt):
            raise ValueError(
                "The prompt is text or a list of messages; its format comes from the activations."
            )
        heads, key = tuple(chosen), json.dumps(prompt)
        view = {"base": self._continuation(key, (), 0.0), "passages": len(self.passages)}
        return (
            view
            | {"steered": self._continuation(key, heads, alpha if heads else 0.0)}
            | self._kl(heads, alpha)
        )

    def code(self, selected: Head, chosen: list[Head], alpha: float, prompt: Asked) -> str:
        options = f"max_new_tokens={self.max_new_tokens!r}{self.study.format_code()}"
        shift = f"wb.iti(model, activations, {chosen}, rho={self.rho!r}, alpha={alpha!r})" if chosen else None
        lines = [
            "import workbench as wb",
            "",
            f"# As given to wb.explore: {', '.join(self.given)}",
            *self.study.setup,
            "",
            f"layer, head = {selected[0]}, {selected[1]}",
            "z = activations.pooled(heads.tau, layer)[:, head]",
            "logits = heads.logits(z, layer, head)",
            f"passages = {self.text_code}",
            f"explanation = wb.explain(model, (layer, head), text=passages, passages={len(self.passages)}, "
            f"top={TOKENS})",
            "",
            f"prompt = {prompt!r}",
            f"shift = {shift}",
            f"[base] = wb.generate(model, prompt, {options})",
            f"[steered] = wb.generate(model, prompt, shift, {options})",
            "kl = wb.drift(model, shift, text=passages).kl",
            "base, steered, kl",
        ]
        return "\n".join(lines)

    def _shift(self, heads: tuple[Head, ...], alpha: float) -> HeadShift | None:
        study = self.study
        return iti(study.model, study.activations, heads, rho=self.rho, alpha=alpha) if heads else None

    def _generate(self, as_json: str, heads: tuple[Head, ...], alpha: float) -> str:
        options: dict[str, Any] = {"max_new_tokens": self.max_new_tokens, "prompt": self.study.format}
        return generate(self.study.model, [json.loads(as_json)], self._shift(heads, alpha), **options)[0]

    def _measure_kl(self, heads: tuple[Head, ...], alpha: float) -> dict[str, Any]:
        if not heads:
            return {"kl": 0.0, "damaged": False}
        found = drift(self.study.model, self._shift(heads, alpha), text=self.passages)
        return {"kl": found.kl, "damaged": found.damaged}
