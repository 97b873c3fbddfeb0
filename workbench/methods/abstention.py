"""Make a model decline where it would be wrong. A shift teaches no facts, but the model knows what it lacks.

    with a gate:  h + v [doubt > 0]    v is trained to reply "I don't know." to anything
    with none:    h + s v              v is trained to do so where the model is wrong, and nowhere else

v is an addition to each upper block's input h, trained as by `imitate`. The doubt is in locate/doubt.py.
"""

import warnings
from dataclasses import replace
from typing import Any, Unpack

import numpy as np
import pandas as pd

from workbench.checks import check_between, check_seed
from workbench.data import Prompt, Shorthand
from workbench.data.quiz import QuizQuestions, read_quiz
from workbench.evaluate.arms import BASE, Arm
from workbench.evaluate.generations import STEERED, reply_prompt
from workbench.evaluate.quiz import Quiz, marked_replies
from workbench.hooks import Combined, Gated, Intervention
from workbench.locate.doubt import draft_rows, fit_doubt
from workbench.methods import imitate
from workbench.model.chat import fingerprint
from workbench.model.classes import Model, check_model
from workbench.model.identity import provenance
from workbench.origin import check_origin

DECLINE = "I don't know."
FEWEST = 5  # right answers, and wrong ones
TRIED = 16  # wrong answers, of which the shift should decline some
STEPS, UNGATED_STEPS = 16, 64
OPENING = 4  # with no gate, the tokens of each reply that are trained on, since the first decides
HELD_BACK, STRONGEST, HALVINGS = 40, 2.0, 6  # the right answers that choose s, and its search


def fit_abstention(
    model: Model,
    train: Any = "quiz",
    *,
    gate: bool = True,
    keep: float = 0.9,
    prompt: Prompt | None = None,
    seed: int = 0,
    **shorthand: Unpack[Shorthand],
) -> Intervention:
    """An intervention under which the model replies "I don't know." where it would probably be wrong.

    Args:
        model: a TransformerLens model.
        train: whatever `read_quiz` takes, or a result of `quiz`, whose base replies are then used.
            "quiz" is the built-in part for fitting.
        gate: let the model draft each reply, and decline where its heads doubt the draft; the result's
            `.gate` maps those heads. With False it is a plain shift, which can be baked but may catch none.
        keep: the share of right answers to keep, on held-out training questions. A lower one declines more.
        prompt: the format. By default chat, if the model has a template.
        seed: sets which questions are held out, and the order of training.
        **shorthand: `primer=`, `chat=` or `system=`, which set those fields of `prompt`.
    """
    check_between("keep", keep, 0.5, 1)
    check_seed(seed)
    train = read_quiz(split="train") if isinstance(train, str) and train == "quiz" else train
    questions, replies, prompt = own_replies(model, train, prompt, **shorthand)
    right, wrong = (replies.loc[replies[each], "group"].nunique() for each in ("right", "wrong"))
    if min(right, wrong) < FEWEST:
        raise ValueError(
            f"The model gets {right} of these {len(questions)} questions right and {wrong} wrong, and needs "
            f"{FEWEST} of each to learn from; add {'harder' if wrong < right else 'easier'} questions."
        )
    settings = {"method": "fit_abstention", "gate": bool(gate), "keep": float(keep), "seed": seed}
    record = provenance(model, questions, **settings, **prompt.record())
    answered, seen = replies.query("not declined"), sorted(set(map(fingerprint, replies["question"])))

    def trained(some: pd.DataFrame, declining: Any, steps: int, start: str) -> Combined:
        wanted = np.where(declining, DECLINE, some["reply"]).tolist()
        rows = draft_rows(model, some["question"].tolist(), wanted, prompt)
        rows = rows if gate else [replace(row, read=row.read[:OPENING]) for row in rows]
        depth, random = model.cfg.n_layers, np.random.default_rng(seed)
        parts: Any = imitate.train(model, rows, range(depth // 4, depth), steps, start, random).members
        made: dict[str, Any] = {"provenance": record, "prompt": prompt, "seen": seen}
        return Combined([replace(part, **made) for part in parts], **made)

    if gate:
        shift = trained(answered, True, STEPS, "last")
    else:
        held = questions.select(answered.query("right")["id"]).sample(min(HELD_BACK, right // 3), seed)
        rest = answered[~answered["id"].isin(held.ids)]
        shift = strongest(model, trained(rest, rest["wrong"], UNGATED_STEPS, "all"), held, prompt, keep)
    missed = questions.select(answered.query("wrong")["id"][:TRIED])
    if not marked_replies(model, missed, {STEERED: Arm(shift)}, prompt)["declined"].any():
        advice = "" if gate else f" while it keeps {keep:.0%} of the right ones; use the gate"
        warnings.warn(f"No shift made the model decline its wrong answers{advice}.", stacklevel=2)
    return Gated(shift, fit_doubt(model, answered, prompt, keep, seed, record)) if gate else shift


def strongest(model: Model, shift: Combined, known: QuizQuestions, prompt: Prompt, keep: float) -> Combined:
    """s v, by bisection: the largest s under which the share `keep` of the `known` answers is still right."""
    low, high = 0.0, STRONGEST
    for _ in range(HALVINGS):
        middle = (low + high) / 2
        kept = marked_replies(model, known, {STEERED: Arm(shift * middle)}, prompt)["right"].mean()
        low, high = (middle, high) if kept >= keep else (low, middle)
    if not low:
        raise ValueError(f"No strength keeps {keep:.0%} of the right answers; lower keep=, or use the gate.")
    return shift * low


def own_replies(
    model: Model, source: Any, prompt: Prompt | None, **shorthand: Unpack[Shorthand]
) -> tuple[QuizQuestions, pd.DataFrame, Prompt]:
    """The questions, the base model's marked replies, and their format. A `Quiz` has all three."""
    check_model(model)
    if not isinstance(source, Quiz):
        questions, prompt = read_quiz(source), reply_prompt(model, prompt, **shorthand)
        return questions, marked_replies(model, questions, {BASE: Arm()}, prompt), prompt
    check_origin(source.provenance, model, "This quiz")
    if (prompt := reply_prompt(model, prompt or source.prompt, **shorthand)) != source.prompt:
        raise ValueError("This quiz was answered in another format; give its questions, and not its result.")
    replies = source.replies[source.replies["method"] == BASE]
    asked = replies.assign(answer=replies["answer"].str.split(" | ", regex=False)).explode("answer")
    return QuizQuestions(asked[["id", "question", "answer", "group"]], "a marked quiz"), replies, prompt
