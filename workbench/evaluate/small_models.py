"""The small models that read what a language model has written. They come by name, and run on the CPU."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from workbench.model.loading import quietly
from workbench.progress import Stage

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
INFERENCE = "cross-encoder/nli-deberta-v3-xsmall"
INFERENCE_TOKENS = 256  # the rest of a pair is not read
TEXTS_AT_ONCE = 256  # between two updates of the progress bar


def embed(texts: Sequence[str], name: str = EMBEDDER) -> Float[Tensor, "text width"]:
    """Unit sentence embeddings, pooled as the model's own configuration says."""
    from sentence_transformers import SentenceTransformer

    encoder = pretrained(SentenceTransformer, name)
    return _each_once("Embedding", encoder.encode, texts, normalize_embeddings=True)


def inferences(pairs: Sequence[tuple[str, str]]) -> Float[Tensor, "pair 2"]:
    """The probabilities that each pair's first text entails its second, and that it contradicts it."""
    from sentence_transformers import CrossEncoder

    classifier = pretrained(CrossEncoder, INFERENCE, max_length=INFERENCE_TOKENS)
    wanted = [classifier.config.label2id[label] for label in ("entailment", "contradiction")]
    return _each_once("Grading", classifier.predict, pairs, apply_softmax=True)[:, wanted]


def _each_once(stage: str, run: Callable[..., Any], inputs: Sequence[Any], **options: Any) -> Tensor:
    distinct = sorted(dict.fromkeys(inputs), key=lambda each: len(str(each)))  # like lengths pad less
    found: dict[Any, Any] = {}
    for first in Stage(stage, range(0, len(distinct), TEXTS_AT_ONCE)):
        some = distinct[first : first + TEXTS_AT_ONCE]
        found |= dict(zip(some, run(some, show_progress_bar=False, **options), strict=True))
    return torch.stack([torch.as_tensor(found[each]) for each in inputs])


@cache
@torch.inference_mode(False)
def pretrained(load: Callable[..., Any], *names: str, **options: Any) -> Any:
    """`load(*names, **options)` on the CPU, once. The last of `names` is the model's."""
    try:
        with quietly():
            return load(*names, device="cpu", **options)
    except OSError as error:
        raise ValueError(
            f"The scorer {names[-1]!r} could not be loaded ({str(error).splitlines()[0]}); check its name "
            "and your connection, or give a function."
        ) from error
