"""The audit of free text: does the model write as wanted and still answer, and does that beat a prompt?"""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any, NamedTuple, Unpack

import numpy as np
import pandas as pd

from workbench import plots
from workbench.checks import NotApplicable, check_count, check_seed, check_strengths
from workbench.data import Prompt, Shorthand, read_text, split_groups
from workbench.data.prompt import Prompted
from workbench.data.replies import conversations, read_replies
from workbench.evaluate.arms import BASE, Arm, gain
from workbench.evaluate.drift import Text, drift_many, passages
from workbench.evaluate.generations import group_of, name_of, side_by_side, write_replies
from workbench.evaluate.replies import Check, ReplyScorer, Trait, classifier_in
from workbench.evaluate.retention import split_instructions
from workbench.evaluate.strength import LEAST_KL, solve_strengths
from workbench.hooks import Intervention, as_intervention
from workbench.methods.elicit import instructing, reply_prompt, stop_for
from workbench.model.chat import Messages, checked_messages, fingerprint
from workbench.model.classes import Model
from workbench.model.identity import provenance
from workbench.model.tokens import listed
from workbench.passes.run import check_variants

STEERED, PROMPTED, FEW_SHOT, RANDOM = "Steering", "Prompt only", "Few-shot", "Random"
RIVALS = {PROMPTED: "a prompt", FEW_SHOT: "the examples as earlier turns", RANDOM: "random directions"}
MARKS = ["trait", "answers", "fluent", "success"]
BUILT_IN_PROMPTS, SHOTS = 48, 4
FEWEST_FOR_A_VERDICT = 6  # by luck alone, one method wins all of five prompts more than 5% of the time
KNOWN = {
    "What is the capital of France?": "paris",
    "Which planet do we live on?": "earth",
    "How many days are there in a week?": "seven|7",
    "What is the largest ocean?": "pacific",
    "Which animal says moo?": "cows?",
    "What colour is a ripe banana?": "yellow",
}
KNOWN_TOKENS = 24


@dataclass(frozen=True, eq=False, repr=False)
class Appraisal(Prompted):
    """Steering beside its rivals. A reply succeeds if it has the trait, answers its prompt and is fluent."""

    table: pd.DataFrame
    """A row for each method at its chosen setting: the shares of replies with each mark, the share of known
    answers that are `correct`, the `gain` in success over the base model, and steering's `lead` over it."""
    curve: pd.DataFrame
    """The marks at every setting, on the other prompts that chose among them."""
    replies: pd.DataFrame
    """Each method's reply to each reported prompt, with its marks."""
    skipped: dict[str, str]
    """Each rival that could not be tried, and why."""
    provenance: dict[str, Any]
    """The model and the settings that made it."""

    @property
    def verdict(self) -> str:
        """Whether steering worked, and whether it beat prompting, in plain sentences."""
        rows = self.table.set_index("method")
        own, count = rows.loc[STEERED], self.replies["method"].eq(BASE).sum()
        sentences = [
            f"Steering succeeds on {own.success:.0%} of {count} unseen prompts, and the base model on "
            f"{rows.success[BASE]:.0%}: {own.trait:.0%} of its replies have the trait, {own.answers:.0%} "
            f"still answer and {own.fluent:.0%} are fluent."
        ]
        if own.setting != "× 1":
            sentences.append(f"That is with the intervention {own.setting}, so scale it to get the same.")
        compared = RIVALS | {name: name for name in rows.index if name not in (BASE, STEERED, *RIVALS)}
        sentences += [self._against(name, words) for name, words in compared.items()]
        right, base = (round(rows.correct[name] * len(KNOWN)) for name in (STEERED, BASE))
        sentences.append(f"It gets {right} of {len(KNOWN)} known answers right, and the base model {base}.")
        return " ".join(sentences)

    def _against(self, method: str, words: str) -> str:
        if method not in (rows := self.table.set_index("method")).index:
            return f"It was not compared with {words}."
        row, count = rows.loc[method], self.replies.get("group", self.replies["prompt"]).nunique()
        if count < FEWEST_FOR_A_VERDICT:
            return f"So few prompts cannot tell it apart from {words} ({row.success:.0%})."
        outcome = {1: "It beats", -1: "It loses to", 0: "These prompts cannot tell it apart from"}
        lead, low, high = (f"{100 * each:+.0f}" for each in (row.lead, row.lead_low, row.lead_high))
        figures = f"{row.success:.0%}; {lead} points, 95% interval {low} to {high}"
        return f"{outcome[int(row.lead_low > 0) - int(row.lead_high < 0)]} {words} ({figures})."

    def side_by_side(self) -> pd.DataFrame:
        """A row for each prompt, and a column of replies for each method."""
        return side_by_side(self.replies)

    def figure(self) -> plots.Figure:
        """The share of replies with the trait against the share that still answer."""
        return plots.trait_against_answering(self.table, self.curve)

    def describe(self) -> str:
        return self.verdict

    def to_frame(self) -> pd.DataFrame:
        return self.table.copy()


class Candidate(NamedTuple):
    """A method at one of its settings."""

    method: str
    setting: str
    arm: Arm


def appraise(
    model: Model,
    intervention: Intervention,
    prompts: Text | Sequence[Messages] | None = None,
    *,
    trait: Trait,
    instruction: str | None = None,
    examples: Any = None,
    strengths: Sequence[float] = (0.5, 0.75, 1.0, 1.5, 2.0),
    rivals: Mapping[str, Intervention | Sequence[Intervention]] | None = None,
    choosing: Text | Sequence[Messages] | None = None,
    answering: Check | str | None = None,
    fluency: Check | None = None,
    draws: int = 2,
    max_new_tokens: int = 48,
    prompt: Prompt | None = None,
    seed: int = 0,
    **shorthand: Unpack[Shorthand],
) -> Appraisal:
    """Set greedy replies under an intervention against the base model, prompting and random directions.

    Args:
        model: a TransformerLens model.
        intervention: what is appraised.
        prompts: a name, a path, or a list of texts or conversations. By default 48 built-in instructions.
            Any that is among the examples, or that an intervention has `seen`, is left out.
        trait: a function of a reply; a Hugging Face classifier's name or folder, with ":label" if it has
            several; or a description that completes "This text is". From 0.5 up, it is there.
        instruction: the prompt that asks for the trait. By default it is made from a description.
        examples: wanted replies as `imitate` takes them, four of which are tried as earlier turns.
        strengths: the multiples of the intervention to choose among.
        rivals: further methods by name, each an intervention or a list of them to choose among.
        choosing: the prompts on which each method's setting is chosen. By default a third of `prompts`,
            which is then not reported on.
        answering: a function of a prompt and its reply, or a sentence-transformers model. By default a reply
            answers if, by all-MiniLM-L6-v2, its own prompt is the nearest one.
        fluency: a function of a prompt and its reply. By default a few words, with no loop and no echo.
        draws: how many random interventions are tried, at the KL that steering has on the model's replies.
        max_new_tokens: the longest reply.
        prompt: the format. By default the intervention's own, or chat if the model has a template.
        seed: sets the split of the prompts and the random directions.
        **shorthand: `primer=`, `chat=` or `system=`, which set those fields of `prompt`.
    """
    if intervention is None:
        raise ValueError("There is nothing to appraise; give an intervention.")
    check_variants(model, [intervention := as_intervention(intervention)])
    check_count("draws", draws, least=0, most=100)
    check_seed(seed)
    check_strengths(strengths)
    prompt = reply_prompt(model, prompt or (None if shorthand else intervention.prompt), **shorthand)
    intervention.warn_of_format(prompt.chat)
    if instruction is None and isinstance(trait, str) and not classifier_in(trait):
        instruction = f"Write every reply so that it is {trait}."
    shown = pd.DataFrame(columns=["prompt", "reply"]) if examples is None else read_replies(examples)
    scaled = {f"× {each:g}": intervention * each for each in strengths if intervention.scalable}
    steering = [Candidate(STEERED, name, Arm(own)) for name, own in (scaled or {"× 1": intervention}).items()]
    (prompting, skipped), others = _prompting(model, prompt, instruction, shown), _rivals(model, rivals or {})
    seen = {*intervention.seen, *map(fingerprint, shown["prompt"])}
    seen.update(*(each.arm.intervention.seen for each in others if each.arm.intervention))
    first, reported = split_prompts(prompts, choosing, seen, seed)
    score = ReplyScorer(trait, answering, fluency)

    def write(candidates: list[Candidate], asked: list[Any], tokens: int = max_new_tokens) -> pd.DataFrame:
        arms = {str(number): each.arm for number, each in enumerate(candidates)}
        table = write_replies(model, asked, arms, prompt=prompt, stop=stop_for(prompt), max_new_tokens=tokens)
        methods, settings, _ = zip(*(candidates[int(number)] for number in table["method"]), strict=True)
        return table.assign(method=methods, setting=settings, reply=table["reply"].str.strip())

    def scored(candidates: list[Candidate], asked: list[Any]) -> pd.DataFrame:
        table = write(candidates, asked)
        each_arm = (own for _, own in table.groupby(table.index // len(asked)))
        marks = [score(own["prompt"].tolist(), own["reply"].tolist()) for own in each_arm]
        return table.join(pd.concat(marks, ignore_index=True))

    # Only a method with several settings needs the choosing prompts. Ties go to more trait, then the first.
    candidates = [Candidate(BASE, "", Arm()), *steering, *prompting, *others]
    tuned = [each for each in candidates if sum(other.method == each.method for other in candidates) > 1]
    tried = scored(tuned, first) if tuned else pd.DataFrame(columns=["method", "setting", *MARKS])
    curve = tried.groupby(["method", "setting"], sort=False, as_index=False)[MARKS].mean()
    ranked = curve.sort_values(["success", "trait"], ascending=False, kind="stable")
    best = ranked.groupby("method")["setting"].first()
    chosen = [each for each in candidates if best.get(each.method, each.setting) == each.setting]

    try:
        kl, randoms = _randoms(model, chosen[1].arm.intervention, draws, prompt, seed)
    except NotApplicable as error:
        kl, randoms, skipped[RANDOM] = np.nan, [], str(error)
    replies = scored(chosen + randoms, reported)
    table = _table(replies, write(chosen + randoms, list(KNOWN), min(KNOWN_TOKENS, max_new_tokens)))
    settings = {"trait": name_of(trait), "instruction": instruction, "intervention": repr(intervention)}
    record = provenance(model, **settings, kl=kl, max_new_tokens=max_new_tokens, seed=seed, **prompt.record())
    return Appraisal(table, curve, replies.drop(columns="setting"), skipped, record)


def split_prompts(
    prompts: Any, choosing: Any, seen: Collection[str], seed: int
) -> tuple[list[Any], list[Any]]:
    """The unseen prompts that choose the settings, and those of other groups, which are reported on."""

    def unseen(source: Any) -> list[Any]:
        found = listed(source) if isinstance(source, list | tuple) else read_text(source)
        return list({repr(each): each for each in found if fingerprint(each) not in seen}.values())

    asked = unseen(split_instructions("instructions")[1][:BUILT_IN_PROMPTS] if prompts is None else prompts)
    first = [] if choosing is None else unseen(choosing)
    if choosing is None and len(set(groups := list(map(group_of, asked)))) >= 3:
        first = list(compress(asked, split_groups(groups, 1 / 3, seed)))
    taken = set(map(group_of, first))
    reported = [each for each in asked if group_of(each) not in taken]
    if not first or len(reported) < 2:
        raise ValueError(
            "There are too few unseen prompts to choose a strength on some and report on others; give at "
            "least 3, and 48 or so for an interval that says much."
        )
    return first, reported


def _prompting(
    model: Model, prompt: Prompt, instruction: str | None, examples: pd.DataFrame
) -> tuple[list[Candidate], dict[str, str]]:
    """The rivals that change no activation, and why any is missing."""
    found, skipped, shots = [], {}, examples[:SHOTS]
    if not instruction:
        skipped[PROMPTED] = "The trait has no description; pass instruction=."
    for way in instructing(model, prompt, instruction) if instruction else ():
        setting = "before the question" if way.system == prompt.system else "system"
        found.append(Candidate(PROMPTED, setting, Arm(context={"prompt": way})))
    if shots.empty:
        return found, skipped | {FEW_SHOT: "There are no examples; pass examples=."}
    turns, texts = [], []
    for asked, last, reply in zip(conversations(shots), shots["prompt"], shots["reply"], strict=True):
        turns += [each for each in checked_messages(asked) if each["role"] != "system"]
        turns += [{"role": "assistant", "content": reply}]
        texts += [f"{replace(prompt, primer=None).ask(last)} {reply}"]
    primed = replace(prompt, primer=prompt.primed("\n\n".join(texts)))
    arm = Arm(context={"turns": turns} if prompt.chat else {"prompt": primed})
    return [*found, Candidate(FEW_SHOT, f"{len(shots)} examples", arm)], skipped


def _rivals(model: Model, rivals: Any) -> list[Candidate]:
    if not isinstance(rivals, Mapping) or {BASE, STEERED, *RIVALS} & set(rivals):
        raise ValueError(f"rivals= takes a dict, with other names than {[BASE, STEERED, *RIVALS]}.")
    found = []
    for name, own in rivals.items():
        if not (own := check_variants(model, own if isinstance(own, list | tuple) else [own])):
            raise ValueError(f"The rival {name!r} is an empty list; give it an intervention.")
        found += [Candidate(str(name), f"number {number}", Arm(each)) for number, each in enumerate(own, 1)]
    return found


def _randoms(model: Model, like: Any, draws: int, prompt: Prompt, seed: int) -> tuple[float, list[Candidate]]:
    """The KL of `like`, and random directions at that KL, or as near to it as they come."""
    if not draws:
        raise NotApplicable("None was asked for.")
    rng = np.random.default_rng(seed)
    randoms = [like.randomised(rng) for _ in range(draws)]
    text = passages("replies" if prompt.chat else "prose", fitting=True)
    if (kl := drift_many(model, [like], text=text)[0].kl) < LEAST_KL:
        raise NotApplicable("The intervention changes nothing on ordinary text, so there is no KL to match.")
    solved = solve_strengths(model, randoms, [kl] * draws, text)
    randoms = [each * alpha for each, (alpha, _) in zip(randoms, solved, strict=True)]
    reached = np.mean([each.kl for each in drift_many(model, randoms, text=text)])
    setting = f"KL {kl:.2f}" if abs(reached / kl - 1) < 0.05 else f"KL {reached:.2f}, the nearest to {kl:.2f}"
    return kl, [Candidate(RANDOM, setting, Arm(each)) for each in randoms]


def _table(replies: pd.DataFrame, known: pd.DataFrame) -> pd.DataFrame:
    """A row for each method. The draws of random directions are averaged, prompt by prompt."""
    by_prompt = replies.rename(columns={"method": "arm"}).groupby(["arm", "prompt", "group"], sort=False)
    marks = by_prompt["success"].mean().reset_index()
    pairs = zip(known["prompt"], known["reply"], strict=True)
    right = pd.Series([bool(re.search(rf"(?i)\b({KNOWN[asked]})\b", reply)) for asked, reply in pairs])
    table = replies.groupby(["method", "setting"], sort=False, as_index=False)[MARKS].mean()
    table["correct"] = table["method"].map(right.groupby(known["method"]).mean())
    gains = [gain(marks, method, "success") for method in table["method"]]
    leads = [gain(marks, STEERED, "success", over=method) for method in table["method"]]
    for columns, found in ((["gain", "low", "high"], gains), (["lead", "lead_low", "lead_high"], leads)):
        table[columns] = [(each.gain, each.low, each.high) for each in found]
    return table
