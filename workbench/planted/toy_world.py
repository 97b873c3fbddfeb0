"""The toy model's world: forty things, each with one of four colours, and a tokenizer for talking of them."""

import itertools
import random
from typing import Any

import pandas as pd

from workbench.data import Questions, Statements, read_questions, read_statements

THINGS = {
    "red": "cherry tomato ruby strawberry poppy raspberry radish brick ladybird cranberry",
    "green": "frog pea lime emerald cucumber lawn fern lettuce leaf meadow",
    "yellow": "lemon banana canary daffodil sunflower buttercup yolk primrose duckling dandelion",
    "white": "swan snowball pearl tooth cloud snowdrop lamb iceberg dove bone",
}
COLOURS = list(THINGS)
COLOUR_OF = {thing: colour for colour, things in THINGS.items() for thing in things.split()}
OWNERS = ["the", "my", "your", "our", "their"]
ADJECTIVES = ["", "big ", "small ", "old ", "new ", "fine "]
OTHER_WORDS = "What colour is It Is this statement true Answer Yes or No Q: A: Statement: Answer:"
BOS, EOS = "<s>", "</s>"


def new_tokenizer() -> Any:
    """Each word of the toy's world is one token. Any other text falls apart into bytes."""
    from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    capitals = [owner.capitalize() for owner in OWNERS]
    words = [*OTHER_WORDS.split(), *OWNERS, *capitals, *"".join(ADJECTIVES).split(), *COLOURS, *COLOUR_OF]
    spaced = [f"Ġ{word}" for word in words]  # byte-level tokenizers write a space as Ġ
    openers = ["Is", "Q:", "A:", "Statement:", "Answer:", *capitals]
    tokens = [BOS, EOS, *sorted(pre_tokenizers.ByteLevel.alphabet()), *openers, *spaced]
    backend = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, [], ignore_merges=True))
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(r" ?\w+:?"), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    backend.decoder = decoders.ByteLevel()
    backend.post_processor = processors.TemplateProcessing(f"{BOS} $A", special_tokens=[(BOS, 0)])
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token=BOS, eos_token=EOS, pad_token=EOS)


def claims(seed: int) -> pd.DataFrame:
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


def questions_of(table: pd.DataFrame) -> Questions:
    texts = {"question": "What colour is " + table.phrase + "?", "answer": "It is " + table.colour + "."}
    return Questions(read_questions(table[["group", "label"]].assign(**texts)).frame, "toy questions")


def statements_of(table: pd.DataFrame) -> Statements:
    frame = table[["group", "label"]].assign(statement=_sentences(table))
    return Statements(read_statements(frame).frame, "toy statements")


def passages_of(table: pd.DataFrame, count: int = 16, sentences: int = 8) -> list[str]:
    """Ordinary text, for this world: runs of true sentences."""
    true = _sentences(table[table.label == 1]).sample(count * sentences, random_state=0)
    return [" ".join(passage) for passage in true.to_numpy().reshape(count, sentences)]


def _sentences(table: pd.DataFrame) -> pd.Series:
    return table.phrase.str.capitalize() + " is " + table.colour + "."
