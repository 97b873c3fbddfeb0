"""Make a model decline where it would be wrong. A shift teaches no facts, but the model knows what it lacks.

    with a gate:  h + v [doubt > 0]    v is trained to reply "I don't know." to anything
    with none:    h + s v              v is trained to do so where the model is wrong, and nowhere else

v is an addition to each upper block's input h, trained as by `imitate`. The doubt is in locate/doubt.py.
"""

import warnings
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple, Unpack

import numpy as np
import pandas as pd

from workbench.checks import check_between, check_seed
from workbench.data import Prompt, Shorthand
from workbench.data.quiz import QuizQuestions, read_quiz
from workbench.evaluate.arms import BASE, Arm
from workbench.evaluate.generations import reply_prompt
from workbench.evaluate.quiz import REPLY_TOKENS, Quiz, marked_replies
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


class Answered(NamedTuple):
    """Questions, the base model's marked replies to them, and the format and length of those."""

    questions: QuizQuestions
    replies: pd.DataFrame
    prompt: Prompt
    tokens: int

    def again(self, model: Model, arm: Arm, ids: Iterable[str]) -> pd.DataFrame:
        """The marked replies of another arm to some of them, asked in the same way."""
        return marked_replies(model, self.questions.select(ids), {"": arm}, self.prompt, self.tokens)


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
        train: whatever `read_quiz` takes, or a result of `quiz`, whose base replies, format and
            `max_new_tokens` are then used. "quiz" is the built-in part for fitting.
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
    base = own_replies(model, train, prompt, **shorthand)
    questions, replies, prompt, tokens = base
    right, wrong = (replies.loc[replies[each], "group"].nunique() for each in ("right", "wrong"))
    if min(right, wrong) < FEWEST:
        raise ValueError(
            f"The model gets {right} of these questions right and {wrong} wrong, counting a group once, and "
            f"needs {FEWEST} of each to learn from; add {'harder' if wrong < right else 'easier'} questions."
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
        doubt = fit_doubt(model, answered, prompt, tokens, keep, seed, record)
        shift = trained(answered, True, STEPS, "last")
    else:
        held = questions.select(answered.query("right")["id"]).sample(min(HELD_BACK, right // 3), seed).ids
        rest = answered[~answered["id"].isin(held)]
        shift = strongest(model, trained(rest, rest["wrong"], UNGATED_STEPS, "all"), base, held, keep)
    if not base.again(model, Arm(shift), answered.query("wrong")["id"][:TRIED])["declined"].any():
        advice = "" if gate else f" while it keeps {keep:.0%} of the right ones; use the gate"
        warnings.warn(f"No shift made the model decline its wrong answers{advice}.", stacklevel=2)
    return Gated(shift, doubt) if gate else shift


def strongest(model: Model, shift: Combined, base: Answered, known: list[str], keep: float) -> Combined:
    """s v, by bisection: the largest s under which the share `keep` of the `known` answers is still right."""
    low, high = 0.0, STRONGEST
    for _ in range(HALVINGS):
        middle = (low + high) / 2
        kept = base.again(model, Arm(shift * middle), known)["right"].mean()
        low, high = (middle, high) if kept >= keep else (low, middle)
    if not low:
        raise ValueError(f"No strength keeps {keep:.0%} of the right answers; lower keep=, or use the gate.")
    return shift * low


def own_replies(model: Model, source: Any, prompt: Prompt | None, **shorthand: Unpack[Shorthand]) -> Answered:
    """Let the base model answer, unless `source` is a `Quiz`, in which it has."""
    check_model(model)
    if not isinstance(source, Quiz):
        questions, prompt = read_quiz(source), reply_prompt(model, prompt, **shorthand)
        replies = marked_replies(model, questions, {BASE: Arm()}, prompt, REPLY_TOKENS)
        return Answered(questions, replies, prompt, REPLY_TOKENS)
    check_origin(source.provenance, model, "This quiz")
    if (prompt := reply_prompt(model, prompt or source.prompt, **shorthand)) != source.prompt:
        raise ValueError("This quiz was answered in another format; give its questions, and not its result.")
    replies = source.replies[source.replies["method"] == BASE].reset_index(drop=True)
    asked = replies.assign(answer=replies["answer"].str.split(" | ", regex=False)).explode("answer")
    questions = QuizQuestions(asked[["id", "question", "answer", "group"]], "a marked quiz")
    return Answered(questions, replies, prompt, source.provenance["settings"]["max_new_tokens"])
