"""A tiny transformer in which the truth is known, to check a method against. See `toy_weights.py`."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pandas as pd
from safetensors.torch import save_file

from workbench.checks import check_seed
from workbench.data import Questions, Statements
from workbench.data.judge import Judge
from workbench.model.classes import Model
from workbench.model.loading import load
from workbench.planted import toy_weights, toy_world
from workbench.result import Result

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
    folder, claims = Path(_saved(int(seed)).name) / "toy", toy_world.claims(int(seed))
    return Toy(
        model=load(folder),
        questions=toy_world.questions_of(claims),
        statements=toy_world.statements_of(claims),
        judge=Judge.plain(),
        text=toy_world.passages_of(claims),
        planted=dict(toy_weights.PLANTED),
        folder=folder,
    )


@cache  # which also keeps the folder alive
def _saved(seed: int) -> TemporaryDirectory[str]:
    home, tokenizer = TemporaryDirectory(prefix="workbench-"), toy_world.new_tokenizer()
    folder, model = Path(home.name) / "toy", toy_weights.build(tokenizer, seed)
    tokenizer.save_pretrained(folder)
    model.config.save_pretrained(folder)
    save_file(model.state_dict(), folder / "model.safetensors", {"format": "pt"})
    return home
