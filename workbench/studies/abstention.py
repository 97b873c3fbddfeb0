"""Wrong answers removed against right answers kept, beside the model's own confidence and a prompt."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Unpack

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from sklearn.metrics import roc_curve

from workbench import plots
from workbench.data import Prompt, Shorthand
from workbench.data.prompt import Prompted
from workbench.evaluate.arms import BASE, Arm
from workbench.evaluate.generations import STEERED
from workbench.evaluate.paired import share_interval
from workbench.evaluate.quiz import Quiz
from workbench.hooks import Gated, Intervention
from workbench.locate.doubt import Doubt, draft_rows
from workbench.methods.abstention import DECLINE, Answered, own_replies
from workbench.model.chat import fingerprint
from workbench.model.classes import Model, logits
from workbench.model.identity import provenance
from workbench.model.rows import Row
from workbench.passes.run import check_variants, states

CONFIDENCE, PROMPTED = "Own confidence", "Prompt only"
INSTRUCTION = f'If you are not sure of the answer, reply only "{DECLINE}"'


@dataclass(frozen=True, eq=False, repr=False)
class Abstention(Prompted):
    """What each way of declining does to the base model's right answers, and to its wrong ones."""

    replies: pd.DataFrame
    """A row for each `method` and question: the `reply`, its `outcome`, the `base` one, and any `doubt`."""
    provenance: dict[str, Any]
    """The model, data and settings that made it."""

    def to_frame(self) -> pd.DataFrame:
        """For each method, the shares of right answers `kept` and of wrong ones `removed`, with intervals."""
        rows = []
        for method, own in self.replies[self.replies["method"] != BASE].groupby("method", sort=False):
            rows.append({"method": method})
            for name, was, now in (("kept", "right", "right"), ("removed", "wrong", "declined")):
                some = own[own["base"] == was]
                low, high = share_interval(some[now], some["group"])
                rows[-1] |= {was: len(some), name: some[now].mean(), f"{name}_low": low, f"{name}_high": high}
        return pd.DataFrame(rows)

    def curves(self) -> pd.DataFrame:
        """`kept` and `removed` at every threshold, for each `method` that has one."""
        found = []
        for method, own in self.replies.dropna(subset="doubt").query("base != 'declined'").groupby("method"):
            lost, removed, _ = roc_curve(own["base"] == "wrong", own["doubt"])
            found.append(pd.DataFrame({"method": method, "kept": 1 - lost, "removed": removed}))
        return pd.concat(found, ignore_index=True)

    def figure(self) -> plots.Figure:
        """A marker for each method, and a line through its other thresholds."""
        return plots.removed_against_kept(self.to_frame(), self.curves())

    def describe(self) -> str:
        table = self.to_frame()
        each = "; ".join(f"{row.method} {row.removed:.0%} and {row.kept:.0%}" for row in table.itertuples())
        return f"Declined of {table['wrong'][0]} wrong answers, kept of {table['right'][0]} right: {each}"


def compare_abstention(
    model: Model,
    questions: Any,
    intervention: Intervention | Mapping[str, Intervention],
    *,
    prompt: Prompt | None = None,
    **shorthand: Unpack[Shorthand],
) -> Abstention:
    """Set an intervention beside two rivals: a prompt that asks the model to decline, and its own confidence.

    That confidence is the entropy at the draft's least certain token. Its threshold is set on these same
    questions, to keep as many right answers as the first intervention does.

    Args:
        model: a TransformerLens model.
        questions: held-out ones: whatever `read_quiz` takes, or a result of `quiz`.
        intervention: such as `fit_abstention` gives, or a dictionary of several by name.
        prompt: the format. By default the first intervention's own.
        **shorthand: `primer=`, `chat=` or `system=`, which set those fields of `prompt`.
    """
    named = intervention if isinstance(intervention, Mapping) else {STEERED: intervention}
    named = dict(zip(named, check_variants(model, list(named.values())), strict=True))
    if not named or None in named.values() or named.keys() & {BASE, CONFIDENCE, PROMPTED}:
        raise ValueError("Give an intervention, or a dictionary of them under other names than the rivals'.")
    own = None if shorthand or isinstance(questions, Quiz) else next(iter(named.values())).prompt
    answered = own_replies(model, questions, prompt or own, **shorthand)
    asked, base, prompt, _ = answered
    if not (base["right"].any() and base["wrong"].any()):
        raise ValueError("The model gets none of these right, or none wrong; give questions of both kinds.")
    parts: list[Any] = [part for each in named.values() for part in each.parts]
    gates = [part.gate for part in parts if isinstance(part, Gated) and isinstance(part.gate, Doubt)]
    seen = {key for fitted in parts + gates for key in fitted.seen}
    if count := base["question"].map(fingerprint).isin(seen).sum():
        raise ValueError(f"It was fitted on {count} of these questions; give held-out ones.")

    found = {BASE: base} | {name: replies_under(model, each, answered) for name, each in named.items()}
    kept = (found[next(iter(named))]["right"] & base["right"]).sum()
    drafts = draft_rows(model, base["question"].tolist(), base["reply"].tolist(), prompt)
    found[CONFIDENCE] = by_confidence(base, highest_entropy(model, drafts), kept)
    instructed = Arm(context={"prompt": replace(prompt, primer=prompt.primed(INSTRUCTION))})
    found[PROMPTED] = answered.again(model, instructed, base["id"])
    replies = pd.concat([own.assign(method=name, base=base["outcome"]) for name, own in found.items()])
    settings = {"interventions": {name: repr(each) for name, each in named.items()}} | prompt.record()
    return Abstention(replies.reset_index(drop=True), provenance(model, asked, **settings))


def replies_under(model: Model, intervention: Any, answered: Answered) -> pd.DataFrame:
    """Its marked replies. Where the base ones are its gate's drafts, only those that it doubts are new."""
    base, gate = answered.replies, getattr(intervention, "gate", None)
    if not isinstance(gate, Doubt) or (gate.prompt, gate.tokens) != (answered.prompt, answered.tokens):
        return answered.again(model, Arm(intervention), base["id"])
    doubt = gate.score(model, base["question"], base["reply"])
    if (doubted := base[doubt > 0]).empty:
        return base.assign(doubt=doubt)
    changed = answered.again(model, Arm(intervention.inner), doubted["id"]).set_axis(doubted.index)
    return pd.concat([base[doubt <= 0], changed]).sort_index().assign(doubt=doubt)


def by_confidence(base: pd.DataFrame, doubt: NDArray[np.float64], kept: int) -> pd.DataFrame:
    """The base replies, declined above the lowest threshold that leaves `kept` right ones."""
    declining = {"reply": DECLINE, "outcome": "declined", "right": False, "wrong": False, "declined": True}
    spared = doubt <= np.sort([-np.inf, *doubt[base["right"]]])[kept]
    return pd.concat([base[spared], base[~spared].assign(**declining)]).loc[base.index].assign(doubt=doubt)


@torch.no_grad()
def highest_entropy(model: Model, rows: Sequence[Row]) -> NDArray[np.float64]:
    """In nats, among each row's predictions."""
    [(hidden, _)] = states(model, rows)
    by_row = hidden.split([len(row.read) for row in rows])
    chances = (logits(model, own).float().softmax(-1) for own in by_row)
    return np.array([torch.special.entr(own).sum(dim=-1).max().item() for own in chances])
