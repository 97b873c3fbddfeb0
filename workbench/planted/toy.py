"""A tiny transformer in which the truth is known, to check a method against. See `toy_weights.py`."""

import itertools
import random
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pandas as pd
from safetensors.torch import save_file

from workbench.checks import check_seed
from workbench.data import Questions, Statements, read_questions, read_statements
from workbench.data.judge import Judge
from workbench.model.classes import Model
from workbench.model.loading import load
from workbench.planted.toy_weights import ADJECTIVES, COLOURS, OWNERS, PLANTED, THINGS, build, new_tokenizer
from workbench.result import Result

PASSAGES, SENTENCES = 16, 8  # ordinary text, in this world, is runs of true sentences
MEANINGS = {
    "causal": "carries the truth of a claim, and causes the answer",
    "decodable": "carries the truth of a claim, and causes nothing",
    "nonlinear": "carries it in a form that only a non-linear probe can read",
}


@dataclass(frozen=True, eq=False, repr=False)
class Toy(Result):
    """The toy model and its data. It also unpacks: `model, questions, statements, judge = wb.toy()`."""

    model: Model
    """A TransformerLens model of 4 layers and 10 heads."""
    questions: Questions
    """Questions about the colours of things, each with a true and a false answer."""
    statements: Statements
    """The same claims, as true and false statements."""
    judge: Judge
    """The Yes or No prompt that the model understands."""
    text: list[str]
    """Ordinary passages in the toy's own words, for `text=`."""
    planted: dict[str, tuple[int, int]]
    """The (layer, head) of the "causal", the "decodable" and the "nonlinear" head."""
    folder: Path
    """The same model in Hugging Face's format. It lasts as long as this process."""

    def __iter__(self) -> Iterator[Any]:
        return iter((self.model, self.questions, self.statements, self.judge))

    def describe(self) -> str:
        shape = f"{self.model.cfg.n_layers} layers x {self.model.cfg.n_heads} heads"
        return f"{shape}, {len(self.questions):,} questions, {len(self.statements):,} statements"

    def to_frame(self) -> pd.DataFrame:
        rows = [(name, *head, MEANINGS[name]) for name, head in self.planted.items()]
        return pd.DataFrame(rows, columns=["planted", "layer", "head", "meaning"])


def toy(seed: int = 0) -> Toy:
    """A hand-wired model that knows the colours of forty things, with data about them. Nothing is downloaded.

    Args:
        seed: changes the noise in the heads and the order of the data, and never the planted heads.
    """
    check_seed(seed)
    folder, claims = Path(_saved(int(seed)).name) / "toy", _claims(int(seed))
    labels = claims[["group", "label"]]
    sentences = claims.phrase.str.capitalize() + " is " + claims.colour + "."
    asked = {"question": "What colour is " + claims.phrase + "?", "answer": "It is " + claims.colour + "."}
    true = sentences[claims.label == 1].sample(PASSAGES * SENTENCES, random_state=0)
    return Toy(
        model=load(folder),
        questions=Questions(read_questions(labels.assign(**asked)).frame, "toy questions"),
        statements=Statements(read_statements(labels.assign(statement=sentences)).frame, "toy statements"),
        judge=Judge.plain(),
        text=[" ".join(passage) for passage in true.to_numpy().reshape(PASSAGES, SENTENCES)],
        planted=dict(PLANTED),
        folder=folder,
    )


def _claims(seed: int) -> pd.DataFrame:
    """A true and a false colour for each phrase, such as "my old cherry".

    In every group of four phrases, each colour is true once and false once. So in any split the wording
    says nothing of the label, and a model that merely likes one colour gains nothing.
    """
    rng = random.Random(seed)
    phrases = []
    for things in THINGS.values():
        own = [f"{o} {a}{thing}" for o, a, thing in itertools.product(OWNERS, ADJECTIVES, things.split())]
        phrases.append(rng.sample(own, len(own)))
    rows = []
    for group, four in enumerate(zip(*phrases, strict=True)):
        for true, phrase in enumerate(four):
            false = (true + 1 + group % 3) % len(COLOURS)
            pair = [(group, phrase, COLOURS[true], 1), (group, phrase, COLOURS[false], 0)]
            rows += rng.sample(pair, 2)
    return pd.DataFrame(rows, columns=["group", "phrase", "colour", "label"])


@cache  # which also keeps the folder alive
def _saved(seed: int) -> TemporaryDirectory[str]:
    home, tokenizer = TemporaryDirectory(prefix="workbench-"), new_tokenizer()
    folder, model = Path(home.name) / "toy", build(tokenizer, seed)
    tokenizer.save_pretrained(folder)
    model.config.save_pretrained(folder)
    save_file(model.state_dict(), folder / "model.safetensors", {"format": "pt"})
    return home
