"""KL and cross-entropy of next-token predictions, from the final residuals.

On a CPU the vocabulary is cut into blocks whose logits stay in the processor's cache. By the chain rule, the
KL is the mean KL inside a block, plus the KL between the blocks' total probabilities.
"""

import math
from collections.abc import Iterator, Sequence
from functools import partial

import torch
from jaxtyping import Float, Int
from torch import Tensor

from workbench.model.classes import Model, in_blocks, logit_blocks, logits
from workbench.passes.run import logit_rows

TOKENS_AT_ONCE = 512

Hidden = Float[Tensor, "token d_model"]


def token_kl(model: Model, original: Hidden, changed: Sequence[Hidden]) -> Float[Tensor, "variant token"]:
    """KL(`original` || each of `changed`) at every token, in nats. Differentiable."""
    return token_costs(model, [original, *changed], torch.zeros(len(original), dtype=torch.long))[0, 1:]


def token_costs(
    model: Model, hidden: Sequence[Hidden], targets: Int[Tensor, " token"]
) -> Float[Tensor, "2 variant token"]:
    """At each token, every variant's KL from the first and its cross-entropy, in nats. Differentiable.

    Args:
        model: gives the final norm and the unembedding.
        hidden: each variant's final residuals, the unchanged model's first.
        targets: the id of the token that truly comes next.
    """
    blocked = all(in_blocks(model, each) for each in hidden)
    size = TOKENS_AT_ONCE if blocked else logit_rows(model)
    parts = zip(
        *(each.tensor_split(math.ceil(len(targets) / size)) for each in (targets, *hidden)), strict=True
    )
    costs = []
    for wanted, *own in parts:
        variants = [
            logit_blocks(model, each) if blocked else map(partial(logits, model), [each]) for each in own
        ]
        costs.append(_costs(variants, wanted))
    return torch.cat(costs, dim=-1)


def _costs(
    variants: Sequence[Iterator[Float[Tensor, "token word"]]], targets: Int[Tensor, " token"]
) -> Float[Tensor, "2 variant token"]:
    """Each variant gives its logits block by block, only when they are asked for."""
    found, first = [], 0
    for original in variants[0]:
        log_p, words = original.log_softmax(dim=-1), original.shape[-1]
        p, place = log_p.exp(), (targets - first).to(original.device)
        for number, blocks in enumerate(variants):
            scores = next(blocks) if number else original
            log_q = scores.log_softmax(dim=-1) if number else log_p
            kl = torch.linalg.vecdot(p, log_p - log_q) if number else p.new_zeros(len(p))
            target = scores.gather(1, place.clamp(0, words - 1)[:, None])[:, 0] * (place // words == 0)
            found.append(torch.stack([kl, scores[:, 0] - log_q[:, 0], target]))
        first += words
    # Each is [block, variant, token]: the KL inside the block, its logsumexp, and the target's logit or 0.
    kl, total, target = torch.stack(found).cpu().double().unflatten(0, (-1, len(variants))).unbind(dim=2)
    log_share = total.log_softmax(dim=0)
    kl = (log_share[:, :1].exp() * (kl + log_share[:, :1] - log_share)).sum(dim=0)
    return torch.stack([kl, total.logsumexp(dim=0) - target.sum(dim=0)])
