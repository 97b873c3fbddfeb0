"""Train small additions to the residual stream, with the model frozen, so that it writes like some examples.

The loss is the cross-entropy of the wanted replies. docs/imitate.md says what else was tried.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar, Unpack

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor
from tqdm.auto import tqdm

from workbench.checks import check_count, check_seed, check_strengths, checked_layers
from workbench.data import Prompt, Questions, Shorthand
from workbench.data.replies import read_replies
from workbench.evaluate.choices import answer_rows
from workbench.evaluate.drift import Text, drift, passages
from workbench.evaluate.kl import token_costs
from workbench.evaluate.replies import fluent
from workbench.evaluate.retention import split_instructions
from workbench.evaluate.strength import TOLERANCE, at_kl, check_kl
from workbench.evaluate.style import nearest_own, style_model
from workbench.hooks import Addition, Combined, Hooks, Intervention, Mask, add, residual_site
from workbench.methods.elicit import reply_prompt, stop_for
from workbench.model.classes import Model, check_model, frozen, logits
from workbench.model.identity import provenance
from workbench.model.rows import Row
from workbench.model.tokens import end_tokens, tokenizer_of
from workbench.passes.capture import capture
from workbench.passes.generation import generate_many
from workbench.passes.run import check_finite, states
from workbench.storage.cache import digest

FEWEST_EXAMPLES = 6
HOLD_BACK_EVERY, MOST_HELD_BACK = 6, 16
LOWEST = 0.25  # of the depth
BATCH = 4
RATE = 0.025  # Adam's first step, in units of a block's typical activation
BETAS = (0.8, 0.95)
STOPS = (0.4, 0.7, 1.0)  # shares of the steps
EDGE_WEIGHT = 4.0
STRENGTHS = (1.0, 0.8)
TRIAL_PROMPTS, TRIAL_TOKENS = 16, 32
OWN_WORDS = 0.97  # of the examples' tokens are the model's own first choice

Vectors = dict[int, Float[Tensor, " d_model"]]
"""By layer."""
Key = TypeVar("Key")


def imitate(
    model: Model,
    examples: Any,
    *,
    layers: Sequence[int] | None = None,
    steps: int = 40,
    strengths: Sequence[float] = STRENGTHS,
    kl: float | None = None,
    text: Text | None = None,
    prompt: Prompt | None = None,
    seed: int = 0,
    **shorthand: Unpack[Shorthand],
) -> Combined:
    """Additions at every position, which make the model write like the examples on new prompts.

    Every sixth example is held back. Their loss chooses how many layers to keep, and replies to their
    prompts and to built-in ones, choose when to stop and the strength.

    Args:
        model: a TransformerLens model.
        examples: six or more wanted replies: a table or a file of `prompt` and `reply`, or questions, such as
            those of `elicit`, whose true answers are taken.
        layers: the blocks at whose input vectors are added. By default up to the upper three quarters.
        steps: the most steps of training, on four examples each.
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
    training, held_back = ([rows[number] for number in part] for part in (kept, held))
    _check_they_differ(model, rows[:MOST_HELD_BACK])

    with frozen(model):
        stops = train(model, training, allowed, steps, random)
    if layers is None:
        used = fewest_layers(model, stops[steps], held_back)
        stops = {step: {layer: own[layer] for layer in used} for step, own in stops.items()}
    best = Tryout(model, table["reply"].iloc[kept].tolist(), table["prompt"], held, prompt)
    stopped = best({step: scaled(stops[step], strengths[0]) for step in sorted(stops, reverse=True)})
    strength = best({each: scaled(stops[stopped], each) for each in map(float, strengths)})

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
    frame = pd.DataFrame(
        {"question": table["prompt"], "answer": table["reply"], "id": "", "group": "", "label": 1}
    )
    rows, ends = answer_rows(model, Questions(frame, "examples"), prompt), end_tokens(model)
    # In chat it is the one that has closed the user's turn.
    end = next(
        (token for token in rows[0].ids[::-1].tolist() if token in ends and prompt.chat),
        tokenizer_of(model).eos_token_id,
    )
    return [
        Row(np.append(row.ids, np.int32(end)), row.last_prompt, range(row.read.start, len(row.ids)))
        for row in rows
    ]


@dataclass
class Trial(Intervention):
    """Additions while they are being trained, when they may still be zero."""

    vectors: Vectors
    pointwise = True

    def hooks(self, mask: Mask = None) -> Hooks:
        return [
            (residual_site(layer), partial(add, vector=own, mask=mask)) for layer, own in self.vectors.items()
        ]


def token_weights(length: int) -> Float[Tensor, " token"]:
    """The first tokens count more, since a greedy reply goes on as it began, and so does the end."""
    places = torch.arange(length)
    return 1 + EDGE_WEIGHT * (0.5**places + (places == length - 1) / 2)


def loss(model: Model, rows: Sequence[Row], trials: Sequence[Trial]) -> Float[Tensor, " trial"]:
    """The weighted cross-entropy of the replies, in nats per token."""
    targets = torch.from_numpy(np.concatenate([row.ids[row.read.start + 1 :] for row in rows])).long()
    weights = torch.cat([token_weights(len(row.read)) for row in rows])
    hidden = [own for own, _ in states(model, rows, trials)]
    return check_finite((token_costs(model, hidden, targets)[1] * weights).sum(dim=-1) / weights.sum())


def train(
    model: Model, rows: Sequence[Row], layers: Sequence[int], steps: int, random: np.random.Generator
) -> dict[int, Vectors]:
    """Adam on the loss, at a falling rate. Gives the vectors at each step where training might stop."""
    sizes = torch.cat(capture(model, rows[:BATCH], "resid", layers)).float().abs().unbind(dim=1)
    typical = torch.stack([own[own > 0].median() for own in sizes])  # a few coordinates are huge
    free = torch.zeros(len(layers), model.cfg.d_model, requires_grad=True)
    optimiser = torch.optim.Adam([free], RATE, BETAS)
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1.0, 0.1, steps)
    stops: dict[int, Vectors] = {}
    waiting: list[int] = []
    for step in tqdm(range(1, steps + 1), desc="Imitating", unit="step", delay=2, leave=False):
        waiting += random.permutation(len(rows)).tolist() if len(waiting) < BATCH else []
        batch, waiting = [rows[number] for number in waiting[:BATCH]], waiting[BATCH:]
        optimiser.zero_grad()
        loss(model, batch, [Trial(dict(zip(layers, free * typical[:, None], strict=True)))]).backward()
        optimiser.step()
        schedule.step()
        if step in [math.ceil(share * steps) for share in STOPS]:
            stops[step] = dict(zip(layers, free.detach() * typical[:, None], strict=True))
    return stops


def scaled(vectors: Vectors, strength: float) -> Trial:
    return Trial({layer: strength * vector for layer, vector in vectors.items()})


@torch.no_grad()
def fewest_layers(model: Model, vectors: Vectors, held_back: Sequence[Row]) -> list[int]:
    """All, or all but the lowest eighth of them if the held-back loss is then no higher."""
    choices = [dict(list(vectors.items())[dropped:]) for dropped in (len(vectors) // 8, 0)]
    return list(choices[int(loss(model, held_back, [Trial(each) for each in choices]).argmin())])


class Tryout:
    """Chooses by what the model writes: the held-back loss is least long before its replies stop looping."""

    def __init__(
        self, model: Model, wanted: list[str], prompts: pd.Series, held: Any, prompt: Prompt
    ) -> None:
        others = [each for each in split_instructions("instructions")[0] if each not in set(prompts)]
        self.asked = list(dict.fromkeys([*prompts.iloc[held], *others]))[:TRIAL_PROMPTS]
        options: dict[str, Any] = {"prompt": prompt, "stop": stop_for(prompt), "max_new_tokens": TRIAL_TOKENS}
        self.write = lambda variants: generate_many(model, self.asked, variants, **options)
        [base] = self.write([None])
        self.style = style_model(wanted, base)
        self.topics = [f"{asked} {asked} {reply}" for asked, reply in zip(self.asked, base, strict=True)]
        self.scores: dict[str, float] = {}

    def __call__(self, trials: dict[Key, Trial]) -> Key:
        """The one with most replies that read like the examples, keep to the topic and are fluent."""
        names = {key: digest(list(trial.vectors.values())) for key, trial in trials.items()}
        new = [key for key in trials if names[key] not in self.scores]
        for key, replies in zip(new, self.write([trials[key] for key in new]) if new else [], strict=True):
            sound = nearest_own(self.topics, replies) & list(map(fluent, self.asked, replies))
            self.scores[names[key]] = (self.style.predict_proba(replies)[:, 1] * sound).mean()
        return max(trials, key=lambda key: self.scores[names[key]])


@torch.no_grad()
def _check_they_differ(model: Model, rows: Sequence[Row]) -> None:
    [(hidden, _)] = states(model, rows)
    parts = hidden.split([len(row.read) for row in rows])
    own = [
        logits(model, part).argmax(dim=-1).cpu().numpy() == row.ids[row.read.start + 1 :]
        for part, row in zip(parts, rows, strict=True)
    ]
    if np.concatenate([each[:-1] for each in own]).mean() >= OWN_WORDS:
        raise ValueError(
            "The examples do not differ from the model's own replies, so there is nothing to learn; give "
            "replies that are written as you want it to write."
        )
