"""KL and cross-entropy of next-token predictions, from the final residuals.

On a CPU the vocabulary is cut into blocks whose logits stay in the processor's cache. By the chain rule, the
KL is the mean KL inside a block, plus the KL between the blocks' total probabilities.
"""

import math
from collections.abc import Iterator, Sequence

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from workbench.model.classes import Model, has_plain_logits, is_bridge, logits
from workbench.model.matmul import linear
from workbench.passes.run import logit_rows

TOKENS_AT_ONCE = 512
BLOCK_LOGITS = 2**19

Hidden = Float[Tensor, "token d_model"]


def token_kl(model: Model, original: Hidden, changed: Sequence[Hidden]) -> Float[Tensor, "variant token"]:
    """KL(original || changed) at each token, in nats. Differentiable.

    Args:
        model: gives the final norm and the unembedding.
        original: the unchanged model's final residuals.
        changed: those of each variant, at the same tokens.
    """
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
    size = TOKENS_AT_ONCE if _plain_unembedding(model, hidden) else logit_rows(model)
    parts = zip(
        *(each.tensor_split(math.ceil(len(targets) / size)) for each in (targets, *hidden)), strict=True
    )
    return torch.cat([_costs(model, own, wanted) for wanted, *own in parts], dim=-1)


def _costs(
    model: Model, hidden: Sequence[Hidden], targets: Int[Tensor, " token"]
) -> Float[Tensor, "2 variant token"]:
    found, first = [], 0
    for block in _logit_blocks(model, hidden):
        for number, scores in enumerate(block):
            log_q, words = scores.log_softmax(dim=-1), scores.shape[-1]
            if number == 0:
                log_p, p, place = log_q, log_q.exp(), (targets - first).to(scores.device)
            kl = torch.linalg.vecdot(p, log_p - log_q) if number else p.new_zeros(len(p))
            target = scores.gather(1, place.clamp(0, words - 1)[:, None])[:, 0] * (place // words == 0)
            found.append(torch.stack([kl, scores[:, 0] - log_q[:, 0], target]))
        first += words
    # Each is [block, variant, token]: the KL inside the block, its logsumexp, and the target's logit or 0.
    kl, total, target = torch.stack(found).cpu().double().unflatten(0, (-1, len(hidden))).unbind(dim=2)
    log_share = total.log_softmax(dim=0)
    kl = (log_share[:, :1].exp() * (kl + log_share[:, :1] - log_share)).sum(dim=0)
    return torch.stack([kl, total.logsumexp(dim=0) - target.sum(dim=0)])


def _logit_blocks(model: Model, hidden: Sequence[Hidden]) -> Iterator[Iterator[Float[Tensor, "token word"]]]:
    """For each block of the vocabulary in turn, each variant's logits."""
    if (unembedding := _plain_unembedding(model, hidden)) is None:
        yield (logits(model, each) for each in hidden)
        return
    (weight, bias), cap = unembedding, model.cfg.output_logits_soft_cap
    normed, width = [model.ln_final(each[None])[0] for each in hidden], BLOCK_LOGITS // len(hidden[0])
    for first in range(0, len(weight), width):
        words = slice(first, first + width)
        block = (linear(each, weight[words], None if bias is None else bias[words]) for each in normed)
        capped = (cap * torch.tanh(each / cap) if cap and cap > 0 else each for each in block)
        yield (each.to(torch.promote_types(each.dtype, torch.float32)) for each in capped)


def _plain_unembedding(model: Model, hidden: Sequence[Hidden]) -> tuple[Tensor, Tensor | None] | None:
    """The unembedding's weight and bias, if they lie on the CPU and nothing else acts on the logits."""
    carries_logits = any(each.shape[-1] > model.cfg.d_model for each in hidden)
    hooked = any(module._forward_hooks or module._forward_pre_hooks for module in model.unembed.modules())
    if carries_logits or hooked or not has_plain_logits(model) or not hasattr(model, "ln_final"):
        return None
    if not is_bridge(model):
        weight, bias = model.unembed.W_U.T, model.unembed.b_U
    elif type(head := model.unembed.original_component) is nn.Linear and not hasattr(head, "_hf_hook"):
        weight, bias = head.weight, head.bias
    else:
        return None
    return (weight, bias if bias is not None and bias.any() else None) if weight.is_cpu else None
