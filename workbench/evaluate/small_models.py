"""The small models that read what a language model has written. They come by name, and run on the CPU."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from workbench.model.loading import quietly
from workbench.progress import Stage

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
INFERENCE = "cross-encoder/nli-deberta-v3-xsmall"
TEXTS_AT_ONCE = 64
LONGEST = 256  # tokens; the rest of a text is not read


def embed(texts: Sequence[str], name: str = EMBEDDER) -> Float[Tensor, "text width"]:
    """Unit sentence embeddings: the mean over each text's tokens."""
    encoder = pretrained("AutoModel", name)

    def summed(batch: Any) -> Tensor:
        return (encoder(**batch).last_hidden_state * batch.attention_mask[..., None]).sum(dim=1)

    return F.normalize(_each(name, [(text,) for text in texts], summed, "Embedding"), dim=-1)


def inferences(pairs: Sequence[tuple[str, str]]) -> Float[Tensor, "pair 2"]:
    """The probabilities that each pair's first text entails its second, and that it contradicts it."""
    classifier = pretrained("AutoModelForSequenceClassification", INFERENCE)
    wanted = [classifier.config.label2id[label] for label in ("entailment", "contradiction")]
    return _each(INFERENCE, pairs, lambda batch: classifier(**batch).logits.softmax(-1)[:, wanted], "Grading")


@torch.no_grad()
def _each(name: str, inputs: Sequence[tuple[str, ...]], run: Callable[[Any], Tensor], stage: str) -> Tensor:
    """`run` on each input once, in batches of like length, which need little padding."""
    tokenizer, distinct = pretrained("AutoTokenizer", name), sorted(set(inputs))
    distinct.sort(key=lambda texts: len(tokenizer.tokenize(" ".join(texts)[: 8 * LONGEST])))
    found: dict[tuple[str, ...], Tensor] = {}
    for first in Stage(stage, range(0, len(distinct), TEXTS_AT_ONCE)):
        some = distinct[first : first + TEXTS_AT_ONCE]
        sides = map(list, zip(*some, strict=True))
        batch = tokenizer(*sides, padding=True, truncation=True, max_length=LONGEST, return_tensors="pt")
        found |= dict(zip(some, run(batch), strict=True))
    return torch.stack([found[each] for each in inputs])


@cache
@torch.inference_mode(False)
def pretrained(loader: str, name: str) -> Any:
    import transformers

    try:
        with quietly():
            return getattr(transformers, loader).from_pretrained(name)
    except OSError as error:
        raise ValueError(
            f"The scorer {name!r} could not be loaded ({str(error).splitlines()[0]}); check its name and "
            "your connection, or give a function."
        ) from error
