"""Train an addition to each upper block's input, with the model frozen, so that it writes like some examples.

    L = sum_t w_t (-log p_t) / sum_t w_t

p_t is the steered model's probability of token t of a reply. Its weight w_t grows with s, the share of
the token's uses in the examples that the unchanged model does not expect.
Answers to a quiz then choose the strength (style.py).
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Unpack

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from workbench.checks import check_count, check_seed, check_strengths, checked_layers
from workbench.data import Prompt, Shorthand
from workbench.data.quiz import read_quiz
from workbench.data.replies import distinct_examples, read_replies
from workbench.evaluate.drift import Text, drift, passages, token_costs
from workbench.evaluate.generations import reply_prompt
from workbench.evaluate.strength import TOLERANCE, at_kl, check_kl
from workbench.hooks import Addition, Combined, Intervention
from workbench.methods.style import best_strength, measured_style, reply_ids
from workbench.model.chat import fingerprint
from workbench.model.classes import Model, check_model, frozen
from workbench.model.examples import reply_rows
from workbench.model.identity import provenance
from workbench.model.rows import Row
from workbench.passes.capture import capture
from workbench.passes.run import check_finite, states
from workbench.passes.tree_pass import Prefix
from workbench.progress import Stage

LEAST_WEIGHT, DECAY = 0.3, 0.7
RATE, BETAS = 0.025, (0.8, 0.95)  # Adam's; the rate is in units of a block's median activation
BATCH = 6
QUESTIONS = 20  # of the quiz, which choose the strength
STYLE_EXAMPLES = 32  # the most on which s is measured


def weights(s: Float[Tensor, " token"]) -> Float[Tensor, " token"]:
    """w: a token's s, or a share of the next one's w, since a sentence must lead up to its style."""
    w = s.clone()
    for t in reversed(range(len(w) - 2)):  # the end of the turn passes nothing back
        w[t] = max(w[t], DECAY * w[t + 1])
    return w.clamp(min=LEAST_WEIGHT)


def train(
    model: Model,
    rows: Sequence[Row],
    layers: Sequence[int],
    steps: int,
    start: str,
    random: np.random.Generator,
    s: Float[Tensor, " vocab"] | None = None,
) -> Combined:
    """Adam on L at the positions that `rows` read, at a falling rate. With no `s`, every w is 1."""
    order = np.concatenate([random.permutation(len(rows)) for _ in range(steps * BATCH // len(rows) + 1)])
    batches = [[rows[number] for number in each] for each in order[: steps * BATCH].reshape(steps, BATCH)]
    reused = start != "all" and len({row.asked for row in rows}) <= steps * BATCH / 2
    prompts = Prefix(*(row.ids[: row.last_prompt + 1] for row in rows)) if reused else None

    def additions(vectors: Tensor) -> Combined:
        return Combined([Addition(*each, start=start) for each in zip(vectors, layers, strict=True)])

    with frozen(model):
        sizes = torch.cat(capture(model, rows[:2], "resid", layers)).float().abs()
        unit = torch.stack([own[own > 0].median() for own in sizes.unbind(dim=1)])[:, None]  # a few are huge
        free = torch.full((len(layers), model.cfg.d_model), 1e-12, requires_grad=True)  # no Addition is 0
        optimiser = torch.optim.Adam([free], RATE, BETAS)
        schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1.0, 0.1, steps)
        for batch in Stage("Imitating", batches, steps):
            replies = list(map(reply_ids, batch))
            [(hidden, _)] = states(model, batch, [additions(free * unit)], prefix=prompts)
            nll = token_costs(model, [hidden], torch.cat(replies))[1, 0]
            w = torch.cat([torch.ones(len(y)) if s is None else weights(s[y]) for y in replies]).to(nll)
            optimiser.zero_grad()
            check_finite(nll @ w / w.sum()).backward()
            optimiser.step()
            schedule.step()
        return additions(free.detach() * unit)


def imitate(
    model: Model,
    examples: Any,
    *,
    start: str = "last",
    layers: Sequence[int] | None = None,
    steps: int = 24,
    strengths: Sequence[float] = (0.85, 1.0, 1.15),
    kl: float | None = None,
    text: Text | None = None,
    prompt: Prompt | None = None,
    seed: int = 0,
    **shorthand: Unpack[Shorthand],
) -> Combined:
    """Additions that make the model write like the examples on new prompts, and keep its answers.

    The result holds none of the examples' text: its `.seen` has fingerprints of the prompts that it met.

    Args:
        model: a TransformerLens model.
        examples: six or more wanted replies: a table or a file of `prompt` and `reply`, or of conversations;
            or questions, such as those of `elicit`, whose true answers are taken.
        start: the first position that is changed. "last" leaves the prompt as it is, and fits sooner.
            GGUF holds only "all".
        layers: the blocks at whose input vectors are added. By default the upper three quarters.
        steps: of training, on six examples each.
        strengths: the multiples of the trained vectors, among which answers to the built-in quiz choose.
        kl: a ceiling on the cost on `text`, in nats per token. By default there is none, since another way of
            writing is far from the model's own.
        text: where that KL is measured. By default the model's "replies" in chat, and otherwise "prose".
        prompt: the format. By default chat, if the model has a template.
        seed: sets the order of the examples, and which quiz questions are asked.
        **shorthand: `primer=`, `chat=` or `system=`, which set those fields of `prompt`.
    """
    check_model(model)
    check_count("steps", steps, most=10**6)
    check_seed(seed)
    check_strengths(strengths)
    Intervention(start=start)  # refuses an unknown start
    if kl is not None:
        check_kl(kl)
    table, depth = distinct_examples(read_replies(examples)), model.cfg.n_layers
    prompt, random = reply_prompt(model, prompt, **shorthand), np.random.default_rng(seed)
    text = passages(("replies" if prompt.chat else "prose") if text is None else text, fitting=True)
    upper = range(min(max(2, round(depth / 4)), depth - 1), depth)
    layers = upper if layers is None else checked_layers(layers, depth)

    rows, seen = reply_rows(model, table, prompt), list(table["prompt"])
    sample = [rows[number] for number in random.permutation(len(rows))[:STYLE_EXAMPLES]]
    s = measured_style(model, sample)
    trained = train(model, rows, layers, steps, start, random, s)

    strength = float(strengths[0])
    if len(strengths) > 1:
        checking = read_quiz(split="train").sample(QUESTIONS, seed)
        strength = best_strength(model, trained, strengths, checking, prompt, s, sample)
        seen += list(checking.frame["question"])
    settings = {"method": "imitate", "steps": steps, "strength": strength, "seed": seed}
    made: dict[str, Any] = {"provenance": provenance(model, **settings, **prompt.record()), "prompt": prompt}
    made["seen"] = sorted(set(map(fingerprint, seen)))
    parts: Any = (trained * strength).parts
    result = Combined([replace(part, **made) for part in parts], **made)
    if kl is not None and drift(model, result, text=text).kl > kl:
        return at_kl(model, result, kl / (1 + TOLERANCE), text=text)
    return result
