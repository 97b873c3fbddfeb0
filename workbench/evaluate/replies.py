"""Three questions about a reply: has it the trait, does it still answer its prompt, and is it fluent?"""

import re
import zlib
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import SupportsFloat

import numpy as np
import pandas as pd
import torch

from workbench.evaluate.generations import score_texts
from workbench.evaluate.small_models import EMBEDDER, embed, pretrained

ZERO_SHOT = "facebook/bart-large-mnli"
HUB_NAME = re.compile(r"([\w.-]+/[\w.-]+)(?::(.+))?")
UNRELATED = 0.1  # a cosine below this is near no prompt, even if it is nearest to its own
FEWEST_WORDS = 3
MOST_REPEATED = 0.3  # of a reply's runs of three words
LOOPING = 0.4  # a text that compresses to less than this share of its size is a loop

Trait = str | Callable[[str], SupportsFloat]
"""A function of a reply, a Hugging Face classifier's name, or a description."""
Check = Callable[[str, str], SupportsFloat]
"""A function of a prompt and its reply. From 0.5 up, the reply passes."""


class Marker:
    """Marks replies. A scorer that is None is the built-in one."""

    def __init__(
        self, trait: Trait, answering: Check | str | None = None, fluency: Check | None = None
    ) -> None:
        if not (callable(answering) or isinstance(answering, str | None)) or not (
            fluency is None or callable(fluency)
        ):
            raise ValueError(
                "answering and fluency are functions of a prompt and its reply; give such a one."
            )
        self.trait, self.answering, self.fluency = (
            trait_scorer(trait),
            answering or EMBEDDER,
            fluency or fluent,
        )

    def __call__(self, prompts: Sequence[str], replies: Sequence[str]) -> pd.DataFrame:
        """Whether each reply has the `trait`, `answers` and is `fluent`, and its `success`: all three."""

        def checked(check: Check) -> list[float]:
            return [
                score_texts(partial(check, prompt), [reply])[0]
                for prompt, reply in zip(prompts, replies, strict=True)
            ]

        answering = self.answering
        scores = {
            "trait": self.trait(replies),
            "answers": on_topic(prompts, replies, answering)
            if isinstance(answering, str)
            else checked(answering),
            "fluent": checked(self.fluency),
        }
        marks = pd.DataFrame(scores) >= 0.5
        return (
            pd.DataFrame({"prompt": prompts, "reply": replies}).join(marks).assign(success=marks.all(axis=1))
        )


def words(text: str) -> list[str]:
    """In lower case. In scripts that write no spaces, each character counts as one."""
    return re.findall(r"[\u0e00-\u0e7f\u3040-\u9fff]|[^\W_\u0e00-\u0e7f\u3040-\u9fff]+", text.lower())


def fluent(prompt: str, reply: str) -> bool:
    """Whether the reply is a few words or more, and neither a loop nor an echo of its prompt."""
    asked, said, raw = words(prompt), words(reply), reply.encode()
    if len(set(said)) < FEWEST_WORDS:
        return False
    triples = list(zip(said, said[1:], said[2:], strict=False))
    loops = 1 - len(set(triples)) / len(triples) > MOST_REPEATED or len(zlib.compress(raw)) < LOOPING * len(
        raw
    )
    stutters = re.search(r"\b(\w+)(?: \1\b){3}|(\w{1,3})\2{7}", " ".join(said))
    quotes = f" {' '.join(asked)} " in f" {' '.join(said)} " and len(said) < 2 * len(asked)
    return not (loops or stutters or quotes or set(said) <= set(asked))


def on_topic(prompts: Sequence[str], replies: Sequence[str], embedder: str = EMBEDDER) -> list[float]:
    """1 where, of all the `prompts`, a reply's own is the nearest to it in meaning, and otherwise 0."""
    cosines = embed(replies, embedder) @ embed(prompts, embedder).T
    own = cosines.diagonal()
    nearest = (own >= cosines.max(dim=1).values - 1e-5) & (own > UNRELATED)
    return [float(near and bool(words(reply))) for near, reply in zip(nearest.tolist(), replies, strict=True)]


def trait_scorer(trait: Trait) -> Callable[[Sequence[str]], list[float]]:
    """From replies to their scores, of which 0.5 and more mean that the trait is there."""
    if callable(trait):
        return lambda replies: score_texts(trait, replies)
    if not isinstance(trait, str) or not trait.strip():
        raise ValueError(
            "The trait is empty; give a function of a reply, a classifier's name, or a description."
        )
    name, label = named.groups() if (named := HUB_NAME.fullmatch(trait)) else (ZERO_SHOT, "entailment")
    classifier = pretrained("AutoModelForSequenceClassification", name)
    labels = {text.lower(): number for number, text in classifier.config.id2label.items()}
    if label is None and len(labels) <= 2:
        label = classifier.config.id2label[len(labels) - 1]
    if str(label).lower() not in labels:
        raise ValueError(f"Say which of {name}'s labels is the trait, as in '{name}:{next(iter(labels))}'.")

    @cache
    @torch.no_grad()
    def score(reply: str) -> float:
        if not reply.strip():
            return 0.0
        hypothesis = None if named else f"This text is {trait}."
        inputs = pretrained("AutoTokenizer", name)(reply, hypothesis, truncation=True, return_tensors="pt")
        logits = classifier(**inputs).logits[0]
        if not named:  # entailment against contradiction alone, as zero-shot classification has it
            logits[labels["neutral"]] = -np.inf
        return float(logits.sigmoid() if len(logits) == 1 else logits.softmax(dim=0)[labels[label.lower()]])

    return lambda replies: [score(str(reply)) for reply in replies]
