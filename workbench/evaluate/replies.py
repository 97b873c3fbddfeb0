"""Three questions about a reply: has it the trait, does it still answer its prompt, and is it fluent?"""

import os
import re
import zlib
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import SupportsFloat

import pandas as pd

from workbench.evaluate.generations import score_pairs, score_texts
from workbench.evaluate.small_models import EMBEDDER, embed, pretrained

ZERO_SHOT = "facebook/bart-large-mnli"
# A path or "owner/name". The Hub's few classifiers with no owner are all of the BERT family.
MODEL_NAME = re.compile(r"\S*/\S+|[./~].*/.*|\S*berta?-\S+")
UNRELATED = 0.1  # a cosine below this is near no prompt, even if it is nearest to its own
FEWEST_WORDS = 3
MOST_REPEATED = 0.3  # the share of a reply's word trigrams that may be repeats
LOOPING = 0.4  # a text that compresses to less than this share of its size is a loop

Trait = str | Path | Callable[[str], SupportsFloat]
"""A function of a reply, a Hugging Face classifier's name or folder, or a description."""
Check = Callable[[str, str], SupportsFloat]
"""A function of a prompt and its reply. From 0.5 up, the reply passes."""


class ReplyScorer:
    """Whether each reply has the `trait`, `answers` and is `fluent`, and its `success`: all three."""

    def __init__(
        self, trait: Trait, answering: Check | str | Path | None = None, fluency: Check | None = None
    ):
        answering, fluency = answering or EMBEDDER, fluency or fluent
        if not (callable(answering) or isinstance(answering, str | Path)) or not callable(fluency):
            raise ValueError("answering= and fluency= take a function of a prompt and its reply.")
        self.trait, self.fluent = trait_scorer(trait), partial(score_pairs, fluency)
        self.answers = (
            partial(score_pairs, answering) if callable(answering) else partial(on_topic, answering)
        )

    def __call__(self, prompts: Sequence[str], replies: Sequence[str]) -> pd.DataFrame:
        scores = {"answers": self.answers(prompts, replies), "fluent": self.fluent(prompts, replies)}
        passed = pd.DataFrame({"trait": self.trait(replies)} | scores) >= 0.5
        return passed.assign(success=passed.all(axis=1))


def words(text: str) -> list[str]:
    """In lower case. In scripts that write no spaces, each character counts as one."""
    return re.findall(r"[\u0e00-\u0e7f\u3040-\u9fff]|[^\W_\u0e00-\u0e7f\u3040-\u9fff]+", text.lower())


def fluent(prompt: str, reply: str) -> bool:
    """Whether the reply is a few words or more, and neither a loop nor an echo of its prompt."""
    asked, said, raw = words(prompt), words(reply), reply.encode()
    if len(set(said)) < FEWEST_WORDS:
        return False
    trigrams = list(zip(said, said[1:], said[2:], strict=False))
    repeats = 1 - len(set(trigrams)) / len(trigrams) > MOST_REPEATED
    loops = len(zlib.compress(raw)) < LOOPING * len(raw)
    stutters = re.search(r"\b(\w+)(?: \1\b){3}|(\w{1,3})\2{7}", " ".join(said))
    quotes = f" {' '.join(asked)} " in f" {' '.join(said)} " and len(said) < 2 * len(asked)
    return not (repeats or loops or stutters or quotes or set(said) <= set(asked))


def on_topic(embedder: str | Path, prompts: Sequence[str], replies: Sequence[str]) -> list[float]:
    """1 where, of all the `prompts`, a reply's own is the nearest to it in meaning, and otherwise 0."""
    cosines = embed(replies, str(embedder)) @ embed(prompts, str(embedder)).T
    own = cosines.diagonal()
    nearest = (own >= cosines.max(dim=1).values - 1e-5) & (own > UNRELATED)
    return [float(near and bool(words(reply))) for near, reply in zip(nearest.tolist(), replies, strict=True)]


def classifier_in(trait: Trait) -> tuple[str, str | None] | None:
    """The model that `trait` names, and its label if one is given. None for a description or a function."""
    if callable(trait):
        return None
    name, label = re.split(r":(?![/\\])|$", f"{trait}", maxsplit=1)  # a drive's colon starts no label
    name = os.path.expanduser(name)
    named = isinstance(trait, Path) or MODEL_NAME.fullmatch(name) or os.path.isfile(f"{name}/config.json")
    return (name, label or None) if named else None


def trait_scorer(trait: Trait) -> Callable[[Sequence[str]], list[float]]:
    """From replies to their scores, of which 0.5 and more mean that the trait is there."""
    if callable(trait):
        return partial(score_texts, trait)
    if not isinstance(trait, str | Path) or not str(trait).strip():
        raise ValueError("The trait is empty; give a function, a classifier's name, or a description.")
    score = cache(_classifier(*named) if (named := classifier_in(trait)) else partial(_zero_shot, str(trait)))
    return lambda replies: [score(str(reply)) if reply.strip() else 0.0 for reply in replies]


def _zero_shot(description: str, reply: str) -> float:
    from transformers import pipeline

    classify = pretrained(pipeline, "zero-shot-classification", ZERO_SHOT)
    return classify(reply, [description], hypothesis_template="This text is {}.")["scores"][0]


def _classifier(name: str, label: str | None) -> Callable[[str], float]:
    from transformers import pipeline

    classify = pretrained(pipeline, "text-classification", name, top_k=None, truncation=True)
    config = classify.model.config
    if not any(each.endswith("Classification") for each in config.architectures or ["Classification"]):
        raise ValueError(f"{name} has no trained classification head; give a text classifier.")
    labels = {text.lower(): text for _, text in sorted(config.id2label.items())}
    if label is None and len(labels) <= (1 if config.problem_type == "multi_label_classification" else 2):
        label = list(labels)[-1]
    if (wanted := labels.get(str(label).lower())) is None:
        raise ValueError(f"Say which of {name}'s labels is the trait, as in '{name}:{next(iter(labels))}'.")
    return lambda reply: next(each["score"] for each in classify([reply])[0] if each["label"] == wanted)
