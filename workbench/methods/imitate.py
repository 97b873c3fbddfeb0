"""Train small additions to the residual stream, with the model frozen, so that it writes like some examples.

It learns from the examples, and from its own attempts on other prompts. See docs/imitate.md.
"""

import math
from collections.abc import Sequence
from typing import Any, Unpack

import numpy as np
import pandas as pd
import torch

from workbench.checks import check_count, check_seed, check_strengths, checked_layers
from workbench.data import Prompt, Shorthand
from workbench.data.replies import read_replies
from workbench.data.sets import single_answers
from workbench.evaluate.choices import answer_rows
from workbench.evaluate.drift import Text, drift, passages
from workbench.evaluate.strength import TOLERANCE, at_kl, check_kl
from workbench.hooks import Addition, Combined
from workbench.methods.elicit import reply_prompt
from workbench.methods.imitate_loss import Attempt, Example, Trial, Vectors, loss, reply_ids, scaled, weighted
from workbench.methods.imitate_tryout import Tryout
from workbench.model.classes import Model, check_model, frozen, logits
from workbench.model.identity import provenance
from workbench.model.rows import Row
from workbench.model.tokens import end_tokens, tokenizer_of
from workbench.passes.capture import capture
from workbench.passes.run import states
from workbench.progress import Stage

FEWEST_EXAMPLES = 6
HOLD_BACK_EVERY, MOST_HELD_BACK = 6, 16
LOWEST = 0.25  # of the depth
BATCH = 4
RATE = 0.025  # Adam's first step, in units of a block's typical activation
BETAS = (0.8, 0.95)
EARLY_STOP = 0.75  # of the steps
REHEARSALS = (0.38, 0.69)  # the shares of the steps after which it answers other prompts
REHEARSED_STRENGTH, ATTEMPTS_IN_A_STEP = 1.3, 2
STRENGTHS = (1.0, 1.15)
OWN_WORDS = 0.97  # of the examples' tokens are the model's own first choice


def imitate(
    model: Model,
    examples: Any,
    *,
    layers: Sequence[int] | None = None,
    steps: int = 32,
    strengths: Sequence[float] = STRENGTHS,
    kl: float | None = None,
    text: Text | None = None,
    prompt: Prompt | None = None,
    seed: int = 0,
    **shorthand: Unpack[Shorthand],
) -> Combined:
    """Additions at every position, which make the model write like the examples on new prompts.

    Every sixth example is held back. Their loss chooses how many layers to keep. Replies to their prompts,
    and to built-in ones, choose the strength and when to stop.

    Args:
        model: a TransformerLens model.
        examples: six or more wanted replies: a table or a file of `prompt` and `reply`, or questions, such as
            those of `elicit`, whose true answers are taken.
        layers: the blocks at whose input vectors are added. By default up to the upper three quarters.
        steps: the most steps of training, on three or four examples each.
        strengths: the multiples of the trained vectors to choose among.
        kl: a ceiling on the cost on `text`, in nats per token. By default there is none, since another way of
            writing is far from the model's own.
        text: where that KL is measured. By default the model's "replies" in chat, and otherwise "prose".
        prompt: the format. By default chat, if the model has a template.
        seed: sets which examples are held back, and the order of the others.
        **shorthand: `primer=`, `chat=` or `system=`, which set those fields of `prompt`.
    """
    check_model(model)
    check_count("steps", steps, most=10**6)
    check_seed(seed)
    check_strengths(strengths)
    if kl is not None:
        check_kl(kl)
    table, depth = check_examples(read_replies(examples)), model.cfg.n_layers
    prompt, random = reply_prompt(model, prompt, **shorthand), np.random.default_rng(seed)
    allowed = (
        range(min(max(2, round(LOWEST * depth)), depth - 1), depth)
        if layers is None
        else checked_layers(layers, depth)
    )
    order = random.permutation(len(table))
    held, kept = np.split(order, [min(len(table) // HOLD_BACK_EVERY, MOST_HELD_BACK)])
    rows = example_rows(model, table, prompt)
    _check_they_differ(model, rows[:MOST_HELD_BACK])
    tryout = Tryout(model, [reply_ids(rows[number])[:-1] for number in kept], table["prompt"], held, prompt)
    training, held_back = (
        weighted([rows[number] for number in part], tryout.habits) for part in (kept, held)
    )

    with frozen(model):
        stops = train(model, training, tryout, allowed, steps, random)
    if layers is None:
        used = fewest_layers(model, stops[steps], held_back)
        stops = {step: {layer: own[layer] for layer in used} for step, own in stops.items()}
    scores = tryout.scores([scaled(stops[steps], each) for each in strengths])
    stopped, strength = steps, float(strengths[scores.index(max(scores))])
    if tryout.scores([scaled(stops[min(stops)], strength)])[0] > max(scores):
        stopped = min(stops)

    settings = {
        "method": "imitate",
        "steps": steps,
        "stopped_at": stopped,
        "strength": strength,
        "seed": seed,
    }
    record = provenance(model, **settings, **prompt.record()) | {"replies": table[:64].to_numpy().tolist()}
    vectors = scaled(stops[stopped], strength).vectors
    parts = [Addition(vector, layer, provenance=record) for layer, vector in vectors.items() if vector.any()]
    result, text = Combined(parts, provenance=record), text or ("replies" if prompt.chat else "prose")
    if kl is not None and drift(model, result, text=passages(text, fitting=True)).kl > kl:
        return at_kl(model, result, kl / (1 + TOLERANCE), text=text)
    return result


def check_examples(table: pd.DataFrame) -> pd.DataFrame:
    """Each example once."""
    if len(table := table.drop_duplicates(ignore_index=True)) < FEWEST_EXAMPLES:
        raise ValueError(
            f"There are too few examples ({len(table)}); give at least {FEWEST_EXAMPLES}, and better 16."
        )
    return table


def example_rows(model: Model, table: pd.DataFrame, prompt: Prompt) -> list[Row]:
    """Rows that predict each reply and the token that ends it, so that the model also learns to stop."""
    rows = answer_rows(model, single_answers(table["prompt"], table["reply"]), prompt)
    ends = end_tokens(model)
    # In chat it is the one that has closed the user's turn.
    end = next(
        (token for token in rows[0].ids[::-1].tolist() if token in ends and prompt.chat),
        tokenizer_of(model).eos_token_id,
    )
    return [
        Row(np.append(row.ids, np.int32(end)), row.last_prompt, range(row.read.start, len(row.ids)))
        for row in rows
    ]


def train(
    model: Model,
    examples: Sequence[Example],
    tryout: Tryout,
    layers: Sequence[int],
    steps: int,
    random: np.random.Generator,
) -> dict[int, Vectors]:
    """Adam on the loss, at a falling rate. Gives the vectors at each step where training might stop."""
    rows = [each.row for each in examples[:BATCH]]
    sizes = torch.cat(capture(model, rows, "resid", layers)).float().abs().unbind(dim=1)
    typical = torch.stack([own[own > 0].median() for own in sizes])  # a few coordinates are huge
    free = torch.zeros(len(layers), model.cfg.d_model, requires_grad=True)
    optimiser = torch.optim.Adam([free], RATE, BETAS)
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1.0, 0.1, steps)
    stops: dict[int, Vectors] = {}
    waiting: list[int] = []
    attempts: list[Attempt] = []
    for step in Stage("Imitating", range(1, steps + 1), steps):
        size = BATCH - bool(attempts)
        waiting += random.permutation(len(examples)).tolist() if len(waiting) < size else []
        batch, waiting = [examples[number] for number in waiting[:size]], waiting[size:]
        drawn = [attempts[at] for at in random.permutation(len(attempts))[:ATTEMPTS_IN_A_STEP]]
        optimiser.zero_grad()
        loss(model, batch, Trial(dict(zip(layers, free * typical[:, None], strict=True))), drawn).backward()
        optimiser.step()
        schedule.step()
        vectors = dict(zip(layers, free.detach() * typical[:, None], strict=True))
        if step in [int(share * steps) for share in REHEARSALS]:
            attempts += tryout.rehearse(scaled(vectors, REHEARSED_STRENGTH))
        if step in (math.ceil(EARLY_STOP * steps), steps):
            stops[step] = vectors
    return stops


@torch.no_grad()
def fewest_layers(model: Model, vectors: Vectors, held_back: Sequence[Example]) -> list[int]:
    """All, or all but the lowest eighth of them if the held-back loss is then no higher."""
    choices = [dict(list(vectors.items())[dropped:]) for dropped in (len(vectors) // 8, 0)]
    return list(min(choices, key=lambda each: loss(model, held_back, Trial(each)).item()))


@torch.no_grad()
def _check_they_differ(model: Model, rows: Sequence[Row]) -> None:
    [(hidden, _)] = states(model, rows)
    parts = hidden.split([len(row.read) for row in rows])
    own = [
        logits(model, part).argmax(dim=-1).cpu().numpy() == reply_ids(row)
        for part, row in zip(parts, rows, strict=True)
    ]
    if np.concatenate([each[:-1] for each in own]).mean() >= OWN_WORDS:
        raise ValueError(
            "The examples do not differ from the model's own replies, so there is nothing to learn; give "
            "replies that are written as you want it to write."
        )
