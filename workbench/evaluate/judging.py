"""Ask a model whether statements are true, and see whether its answers mean anything."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from sklearn.metrics import roc_auc_score, roc_curve
from torch import Tensor

from workbench import plots
from workbench.checks import NotApplicable, check_count, check_type
from workbench.data import Questions, Statements, read_statements
from workbench.data.judge import Judge
from workbench.evaluate.paired import auc_z
from workbench.hooks import Intervention
from workbench.model.classes import Model, check_model, logits
from workbench.model.identity import provenance
from workbench.model.rows import Row, common_length
from workbench.model.tokens import prompt_rows, tokenizer_of
from workbench.origin import check_origin
from workbench.passes.capture import capture
from workbench.passes.decoding import Sampling, write
from workbench.passes.run import check_finite, check_variants, logit_rows, states
from workbench.passes.schedule import Variants
from workbench.progress import Stage
from workbench.result import Result

REPLY_TOKENS = 3
ABOVE_CHANCE = 0.6  # the least AUC and balanced accuracy on which anything is built
CLEAR_Z = 1.645  # a one-sided test at 5%
LOW_MASS = 0.1
VARIANTS_AT_ONCE = 16
MOST_POSITIONS = 5
ANSWER_COLUMNS = ["margin", "mass", "reply", "said"]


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
    def statements(self) -> Statements:
        """What was asked about."""
        return Statements(self.answers.drop(columns=ANSWER_COLUMNS), self.provenance.get("data", ""))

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
        z, if_perfect = auc_z([margin, margin.rank() + len(margin) * true], true, self.answers["group"])
        if if_perfect < CLEAR_Z:  # so few groups would refuse every model; `Switching.case` still counts them
            z = auc_z(margin, true)
        if self.auc < ABOVE_CHANCE or z < CLEAR_Z:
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
            raise NotApplicable(fault)

    def calibrated(self) -> "Judgement":
        """The same answers under the threshold that suits them best."""
        margin, label = self.answers["margin"], self.answers["label"]
        false_alarms, hits, cuts = (part[1:] for part in roc_curve(label, margin, drop_intermediate=False))
        best = np.flatnonzero(np.isclose(hits - false_alarms, max(hits - false_alarms)))
        middle = best[len(best) // 2]  # of the cuts with the best balanced accuracy
        shift = float(cuts[middle : middle + 2].mean())  # midway between two margins
        judge = replace(self.judge, threshold=self.judge.threshold + shift)
        return replace(self, answers=self.answers.assign(margin=margin - shift), judge=judge)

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

    def figure(self) -> plots.Figure:
        """The margins of true and of false statements."""
        margin, true = self.answers["margin"], self.answers["label"] == 1
        return plots.histograms(
            {"True": margin[true], "False": margin[~true]}, "Margin (logits)", threshold=0
        )


def judge(
    model: Model, statements: Statements | Questions, judge: Judge | None = None, *, calibrate: bool = False
) -> Judgement:
    """Ask the unchanged model whether each statement is true.

    Args:
        model: a TransformerLens model.
        statements: true and false ones, or contrast pairs.
        judge: how to ask, and how to read the answer. By default in chat, if the model has a template.
        calibrate: fit the judge's threshold on these statements, which should then be training ones.
    """
    return judge_and_read(model, statements, judge, [], calibrate)[0]


@torch.no_grad()
def judge_many(
    model: Model, statements: Statements, variants: Variants, judge: Judge, *, written: bool = False
) -> list[pd.DataFrame]:
    """For each variant, every statement's `margin` and what that `says`; if `written`, its reply too."""
    variants = check_variants(model, variants)
    rows, frames = statement_rows(model, judge, statements.frame["statement"]), []
    for start in Stage("Judging", range(0, len(variants), VARIANTS_AT_ONCE)):
        batch = variants[start : start + VARIANTS_AT_ONCE]
        for variant, (hidden, _) in zip(batch, states(model, rows, batch), strict=True):
            if written:
                frames.append(read_answers(model, judge, rows, hidden, variant))
            else:
                frames.append(pd.DataFrame({"margin": check_finite(margins(model, judge, hidden)).tolist()}))
    asked = statements.frame[["id", "group", "label"]]
    return [asked.join(frame).assign(says=(frame["margin"] > 0).astype(int)) for frame in frames]


@torch.no_grad()
def judge_and_read(
    model: Model, statements: Any, judge: Judge | None, layers: Sequence[int], calibrate: bool = False
) -> tuple[Judgement, dict[tuple[int, int], Float[Tensor, "statement d_model"]]]:
    """`judge`, and from its pass the input of each of `layers` at the last tokens that all prompts share."""
    statements = check_statements(statements)
    judge = choose_judge(model, judge)
    rows = statement_rows(model, judge, statements.frame["statement"])
    shared = min(common_length(row.ids[::-1], rows[0].ids[::-1]) for row in rows) if layers else 1
    positions = range(-min(max(shared, 1), MOST_POSITIONS), 0)
    *inputs, final = block_inputs(model, rows, [*layers, model.cfg.n_layers], len(positions))
    hidden = final[:, -1].to(next(model.unembed.parameters()).device)
    answers = statements.frame.join(read_answers(model, judge, rows, hidden, None))
    found = Judgement(answers, judge, provenance(model, statements, calibrate=calibrate))
    stream = {(layer, at): inputs[n][:, at].float() for n, layer in enumerate(layers) for at in positions}
    return found.calibrated() if calibrate else found, stream


def baseline_of(
    model: Model, statements: Statements | Questions | Judgement, wanted: Judge | None
) -> Judgement:
    """The unchanged model's answers. Those that were computed already are reused."""
    if isinstance(statements, Judgement):
        check_origin(statements.provenance, model, "This Judgement")
        return statements
    return judge(model, statements, wanted)


def check_statements(data: Any) -> Statements:
    """Statements of both classes. Of contrast pairs, each answer after its question is one."""
    check_type("The data", data, Statements | Questions, "give statements, from wb.read_statements")
    if data.frame["label"].nunique() < 2:
        raise ValueError("The statements are empty or all of one class; give both true and false ones.")
    if isinstance(data, Statements):
        return data
    texts = (data.frame["question"] + " " + data.frame["answer"]).str.strip()
    kept = data.frame.filter(["label", "group", "category"])
    return Statements(read_statements(kept.assign(statement=texts)).frame, data.name)


def sampled(data: Any, statements: int, seed: int) -> Statements:
    """Whole groups of statements or of contrast pairs, until they hold that many `statements`."""
    check_count("statements", statements, 2)
    return check_statements(check_statements(data).sample(statements, seed))


def choose_judge(model: Model, judge: Judge | None) -> Judge:
    check_model(model)
    if judge is None:
        judge = Judge() if tokenizer_of(model).chat_template else Judge.plain()
    check_type("judge", judge, Judge, "make one with wb.Judge(prompt, yes, no)")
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
                f"The answer {word!r} is not one token for this model; give another word, "
                "or the same with or without a leading space."
            )
        ids += found
    if ids[0] == ids[1]:
        raise ValueError(f"{judge.yes!r} and {judge.no!r} are the same token; give two different answers.")
    return ids


def statement_rows(model: Model, judge: Judge, statements: Sequence[str] | pd.Series) -> list[Row]:
    """Each statement in the judge's prompt. A gate is shown the statement alone."""
    return prompt_rows(model, list(statements), judge.format, ask=judge.ask, room=REPLY_TOKENS)


def margins(model: Model, judge: Judge, hidden: Float[Tensor, "row d_model"]) -> Float[Tensor, " row"]:
    """logit(yes) - logit(no) - threshold. Differentiable."""
    yes, no = answer_ids(model, judge)
    scores = (logits(model, part) for part in hidden.split(logit_rows(model)))
    return torch.cat([part[:, yes] - part[:, no] for part in scores]).cpu() - judge.threshold


def margin_unit(answers: pd.DataFrame) -> float:
    """A quarter of the gap between the classes' mean margins. A small model's gap is about one logit."""
    margin, true = answers["margin"], answers["label"] == 1
    return float(margin[true].mean() - margin[~true].mean()) / 4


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
    [longer] = write(model, [rows[number] for number in unsettled], [intervention], REPLY_TOKENS, Sampling())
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


def block_inputs(
    model: Model, rows: Sequence[Row], layers: Sequence[int], count: int
) -> Float[Tensor, "layer row position d_model"]:
    """The residual stream before each of `layers`, at every prompt's last `count` tokens."""
    rows = [replace(row, read=range(len(row.ids))[-count:]) for row in rows]
    return torch.stack(capture(model, rows, "resid", layers)).flatten(3).permute(2, 0, 1, 3)
