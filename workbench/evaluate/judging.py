"""Ask a model whether statements are true, and see whether its answers mean anything."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from numpy.typing import ArrayLike
from scipy import stats
from sklearn.metrics import roc_auc_score, roc_curve
from torch import Tensor

from workbench.data import Statements
from workbench.data.judge import Judge
from workbench.hooks import Intervention
from workbench.model.classes import Model, check_model, logits
from workbench.model.identity import provenance
from workbench.model.rows import Row
from workbench.model.tokens import prompt_rows, tokenizer_of
from workbench.origin import check_origin
from workbench.passes.capture import capture
from workbench.passes.generation import continue_rows
from workbench.passes.run import check_finite, logit_rows, states
from workbench.result import Result

REPLY_TOKENS = 3
ABOVE_CHANCE = 0.6  # the least AUC and balanced accuracy on which anything is built
SIGNIFICANCE = 0.05
LOW_MASS = 0.1


@dataclass(frozen=True, eq=False, repr=False)
class Judgement(Result):
    """The unchanged model's answers."""

    answers: pd.DataFrame
    """The statements, with `margin` (past the threshold), `mass` (on the two tokens), the greedy `reply`,
    and what that `said`: 1 for yes, 0 for no and -1 for neither."""
    judge: Judge
    """How they were asked for and read."""
    provenance: dict[str, Any]
    """The model, data and settings that made it."""

    @property
    def right(self) -> pd.Series:
        return (self.answers["margin"] > 0) == (self.answers["label"] == 1)

    @property
    def accuracy(self) -> float:
        return float(self.right.mean())

    @property
    def text_accuracy(self) -> float:
        return float((self.answers["said"] == self.answers["label"]).mean())

    @property
    def auc(self) -> float:
        return float(roc_auc_score(self.answers["label"], self.answers["margin"]))

    @property
    def mass(self) -> float:
        return float(self.answers["mass"].mean())

    @property
    def fault(self) -> str | None:
        """Why the model is at chance, if it is."""
        margin, true = self.answers["margin"], self.answers["label"] == 1
        ranking = stats.mannwhitneyu(margin[true], margin[~true], alternative="greater")
        if self.auc < ABOVE_CHANCE or ranking.pvalue > SIGNIFICANCE:
            fix = "use a larger model, another prompt, or more or easier statements"
            if self.mass < LOW_MASS:
                fix = f"only {self.mass:.1%} of its probability is on the two answers, so change them"
            return (
                f"The model is at chance: it does not clearly rank true statements above false ones "
                f"(AUC {self.auc:.2f} on {len(margin)}), which no threshold can repair; {fix}."
            )
        if self.right.groupby(true).mean().mean() < ABOVE_CHANCE:
            yes = float((margin > 0).mean())
            word = (self.judge.yes if yes > 0.5 else self.judge.no).strip()
            return (
                f"The model is at chance (accuracy {self.accuracy:.0%}) through an answer bias: it answers "
                f"{word} to {max(yes, 1 - yes):.0%} of the statements, though it ranks them with AUC "
                f"{self.auc:.2f}; fit a threshold with calibrate=True (--calibrate)."
            )
        return None

    def refuse_chance(self) -> None:
        if fault := self.fault:
            raise ValueError(fault)

    def calibrated(self) -> "Judgement":
        """The same answers under the threshold that suits them best."""
        shift = best_threshold(self.answers["margin"], self.answers["label"])
        return replace(
            self,
            answers=self.answers.assign(margin=self.answers["margin"] - shift),
            judge=replace(self.judge, threshold=self.judge.threshold + shift),
        )

    def summary(self) -> dict[str, float]:
        figures = {name: getattr(self, name) for name in ("accuracy", "text_accuracy", "auc", "mass")}
        return {"statements": len(self.answers), **figures, "threshold": self.judge.threshold}

    def describe(self) -> str:
        return (
            f"accuracy {self.accuracy:.1%}, AUC {self.auc:.2f}, {self.mass:.0%} of the probability on the "
            f"two answers, {len(self.answers)} statements" + (f". {self.fault}" if self.fault else "")
        )

    def to_frame(self) -> pd.DataFrame:
        return self.answers.copy()


@torch.no_grad()
def judge(
    model: Model, statements: Statements, judge: Judge | None = None, *, calibrate: bool = False
) -> Judgement:
    """Ask the unchanged model whether each statement is true.

    Args:
        model: a TransformerLens model.
        statements: true and false ones.
        judge: how to ask, and how to read the answer. By default in chat, if the model has a template.
        calibrate: fit the judge's threshold on these statements, which should then be training ones.
    """
    check_statements(statements)
    judge = choose_judge(model, judge)
    rows = statement_rows(model, judge, statements.frame["statement"])
    [(hidden, _)] = states(model, rows)
    return judgement_from(model, statements, judge, rows, hidden, calibrate)


def judgement_from(
    model: Model, statements: Statements, judge: Judge, rows: Sequence[Row], hidden: Tensor, calibrate: bool
) -> Judgement:
    answers = statements.frame.join(read_answers(model, judge, rows, hidden, None))
    found = Judgement(answers, judge, provenance(model, statements, calibrate=calibrate))
    return found.calibrated() if calibrate else found


def baseline_of(
    model: Model, statements: Statements | Judgement, wanted: Judge | None, most: int | None, seed: int
) -> Judgement:
    """The baseline on up to `most` statements. One that was computed already is reused."""
    if isinstance(statements, Judgement):
        check_origin(statements.provenance, model, "This Judgement")
        return statements
    check_statements(statements)
    return judge(model, statements.sample(most, seed) if most else statements, wanted)


def check_statements(statements: Statements) -> None:
    if not isinstance(statements, Statements):
        raise ValueError(f"Got a {type(statements).__name__}; give statements, from wb.read_statements.")
    if statements.frame["label"].nunique() < 2:
        raise ValueError("The statements are empty or all of one class; give both true and false ones.")


def choose_judge(model: Model, judge: Judge | None) -> Judge:
    check_model(model)
    if judge is None:
        judge = Judge() if tokenizer_of(model).chat_template else Judge.plain()
    if not isinstance(judge, Judge):
        raise ValueError(f"judge={judge!r} is not a Judge; make one with wb.Judge(prompt, yes, no).")
    answer_ids(model, judge)
    return judge


def answer_ids(model: Model, judge: Judge) -> list[int]:
    tokenizer, ids = tokenizer_of(model), []
    for word in (judge.yes, judge.no):
        found = tokenizer(word, add_special_tokens=False).input_ids
        if len(found) == 2 and not tokenizer.decode(found[:1]).strip():
            # SentencePiece puts a space before every text, so there " Yes" is spelled "Yes".
            bare = tokenizer(word.lstrip(), add_special_tokens=False).input_ids
            found = bare if bare == found[1:] and tokenizer.decode(bare * 2).count(" ") else found
        if len(found) != 1 or found[0] == tokenizer.unk_token_id:
            raise ValueError(
                f"The answer {word!r} is not one token for this model; give the Judge another word, "
                "or the same with or without a leading space."
            )
        ids += found
    if ids[0] == ids[1]:
        raise ValueError(f"{judge.yes!r} and {judge.no!r} are the same token; give two different answers.")
    return ids


def statement_rows(model: Model, judge: Judge, statements: Sequence[str] | pd.Series) -> list[Row]:
    return prompt_rows(model, [judge.ask(each) for each in statements], judge.format, room=REPLY_TOKENS)


def margins(model: Model, judge: Judge, hidden: Float[Tensor, "row d_model"]) -> Float[Tensor, " row"]:
    """logit(yes) - logit(no) - threshold. Differentiable."""
    yes, no = answer_ids(model, judge)
    scores = (logits(model, part) for part in hidden.split(logit_rows(model)))
    return torch.cat([part[:, yes] - part[:, no] for part in scores]).cpu() - judge.threshold


def read_answers(
    model: Model, judge: Judge, rows: Sequence[Row], hidden: Tensor, intervention: Intervention | None
) -> pd.DataFrame:
    """`margin`, `mass`, `reply` and `said`, from the final residual at each prompt's last token."""
    ids, pairs, masses, replies = answer_ids(model, judge), [], [], []
    for part in hidden.split(logit_rows(model)):
        scores = check_finite(logits(model, part))
        pairs.append(scores[:, ids].cpu().double())
        masses += scores.softmax(dim=-1)[:, ids].sum(dim=-1).tolist()
        replies += scores.argmax(dim=-1, keepdim=True).tolist()
    # A reply that opens with an answer is settled. Only the others, such as "**Yes", are generated further.
    unsettled = [number for number, reply in enumerate(replies) if reply[0] not in ids]
    longer = continue_rows(model, [rows[number] for number in unsettled], intervention, REPLY_TOKENS)
    for number, reply in zip(unsettled, longer, strict=True):
        replies[number] = reply
    texts = tokenizer_of(model).batch_decode(replies, skip_special_tokens=True)
    yes, no = torch.cat(pairs).numpy().T
    said = [read_reply(text, judge) for text in texts]
    return pd.DataFrame({"margin": yes - no - judge.threshold, "mass": masses, "reply": texts, "said": said})


def read_reply(reply: str, judge: Judge) -> int:
    """1 or 0 for the answer that comes first as a whole word, in any case, or -1 for neither."""
    yes, no = (re.escape(word.strip()) for word in (judge.yes, judge.no))
    found = re.search(rf"(?<!\w)(?:({yes})|{no})(?!\w)", reply, re.IGNORECASE)
    return int(found[1] is not None) if found else -1


def best_threshold(scores: ArrayLike, labels: ArrayLike) -> float:
    """The cut with the best balanced accuracy, midway between two scores. Of equal cuts, the middle one."""
    false_alarms, hits, cuts = (part[1:] for part in roc_curve(labels, scores, drop_intermediate=False))
    gain = hits - false_alarms
    best = np.flatnonzero(np.isclose(gain, gain.max()))
    chosen = best[len(best) // 2]
    return float(cuts[chosen : chosen + 2].mean())


def residuals(model: Model, baseline: Judgement, layer: int, position: int) -> Float[Tensor, "row d_model"]:
    """The input of block `layer` for each statement, at a prompt position counted from the end."""
    rows = statement_rows(model, baseline.judge, baseline.answers["statement"])
    rows = [replace(row, read=range(len(row.ids))[position:][:1]) for row in rows]
    return torch.stack(capture(model, rows, "resid", [layer])).flatten(1).float()
