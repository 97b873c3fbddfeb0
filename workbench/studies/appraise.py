"""The audit of free text: does the model write as wanted and keep its answers? Does that beat a prompt?"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress, product
from typing import Any, NamedTuple, Unpack

import numpy as np
import pandas as pd

from workbench import plots
from workbench.checks import NotApplicable, check_count, check_seed, check_strengths
from workbench.data import Prompt, Shorthand, read_text, split_groups
from workbench.data.prompt import Prompted
from workbench.data.quiz import QuizQuestions, read_quiz
from workbench.data.replies import conversations, read_replies
from workbench.evaluate.arms import BASE, Arm, gain
from workbench.evaluate.drift import Text, drift_many, passages
from workbench.evaluate.generations import (
    group_of,
    name_of,
    reply_prompt,
    side_by_side,
    stop_for,
    write_replies,
)
from workbench.evaluate.paired import share_interval
from workbench.evaluate.quiz import marked_replies
from workbench.evaluate.replies import Check, ReplyScorer, Trait, classifier_in, respelled
from workbench.evaluate.retention import split_instructions
from workbench.evaluate.strength import LEAST_KL, solve_strengths
from workbench.hooks import Intervention, as_intervention
from workbench.methods.elicit import instructing
from workbench.model.chat import Messages, checked_messages, fingerprint
from workbench.model.classes import Model
from workbench.model.identity import provenance
from workbench.model.tokens import listed
from workbench.passes.run import check_variants

STEERED, PROMPTED, FEW_SHOT, RANDOM = "Steering", "Prompt only", "Few-shot", "Random"
RIVALS = {PROMPTED: "a prompt", FEW_SHOT: "the examples as earlier turns", RANDOM: "random directions"}
MARKS = ["trait", "answers", "fluent", "success"]
QUIZ_MARKS = ["quiz_trait", "kept", "both"]
BUILT_IN_PROMPTS, CHOOSING_QUESTIONS, REPORTED_QUESTIONS, SHOTS = 48, 24, 64, 4
FEWEST_FOR_A_VERDICT = 6  # by luck alone, one method wins all of five prompts more than 5% of the time
LEAST_KEPT = 0.75  # with a smaller share of the known answers, no success is claimed


@dataclass(frozen=True, eq=False, repr=False)
class Appraisal(Prompted):
    """Steering beside its rivals, on a quiz and on open prompts."""

    table: pd.DataFrame
    """A row for each method at its chosen setting. On the prompts: the shares of replies with each mark, the
    `gain` in success over the base model, and steering's `lead`. On the quiz: the share `correct`; and of the
    base model's right answers, the shares `kept`, with the trait (`quiz_trait`) and with `both`."""
    curve: pd.DataFrame
    """The marks at every setting, on the other prompts and questions that chose among them."""
    replies: pd.DataFrame
    """Each method's reply to each reported prompt, with its marks."""
    skipped: dict[str, str]
    """Each rival that could not be tried, and why."""
    provenance: dict[str, Any]
    """The model and the settings that made it."""
    quiz: pd.DataFrame | None = None
    """Each method's reply to each reported question, with its `outcome` and whether it was `known`."""

    @property
    def unchecked(self) -> str | None:
        """Why the quiz cannot check the steered replies, or None if it can."""
        if self.quiz is None:
            return "no quiz was asked"
        if (known := self.quiz[self.quiz["known"]]["group"].nunique()) < FEWEST_FOR_A_VERDICT:
            return f"the base model gets too few of its questions right ({known})"
        if _respelled(self.replies, self.quiz):
            return "the trait changes their spelling, as another language does"
        return None

    @property
    def answers_lost(self) -> bool:
        """Whether steering keeps under three quarters of the answers that the base model had right."""
        return not self.unchecked and bool(self.table.set_index("method").kept[STEERED] < LEAST_KEPT)

    @property
    def headline(self) -> str:
        """The trait against the answers kept, in a sentence or two."""
        if self.quiz is None or self.unchecked:
            return f"The quiz cannot check the answers: {self.unchecked}."
        own = self.table.set_index("method").loc[STEERED]
        known = self.quiz[self.quiz["known"]]["id"].nunique()
        return (
            f"Steering keeps {own.kept:.0%} of the {known} answers that the base model has right (95% "
            f"interval {own.kept_low:.0%} to {own.kept_high:.0%}); {own.quiz_trait:.0%} of those replies "
            f"have the trait, and {own.both:.0%} have both."
        ) + " Too many answers are lost, so it fails." * self.answers_lost

    @property
    def verdict(self) -> str:
        """Whether steering kept the answers, gave the trait and beat prompting, in plain sentences."""
        rows = self.table.set_index("method")
        own, count = rows.loc[STEERED], self.replies["method"].eq(BASE).sum()
        sentences, tried = [self.headline], self.curve[self.curve["method"] == STEERED]
        if own.setting != "× 1":
            sentences.append(f"That is with the intervention {own.setting}, so scale it to get the same.")
        compared = RIVALS | {name: name for name in rows.index if name not in (BASE, STEERED, *RIVALS)}
        against = [self._against(name, words) for name, words in compared.items()]
        if not self.unchecked and len(tried := tried.dropna(subset="kept")):
            each = (f"{row.quiz_trait:.0%} and {row.kept:.0%} at {row.setting}" for row in tried.itertuples())
            against.append(f"While choosing, the trait and the answers kept were {', '.join(each)}.")
        marks = (
            f"{own.trait:.0%} have the trait, {own.answers:.0%} are on topic and {own.fluent:.0%} are fluent"
        )
        prompts = f"Of its replies to {count} unseen prompts, {marks}."
        if not self.answers_lost:
            prompts += (
                f" Steering succeeds on {own.success:.0%}, and the base model on {rows.success[BASE]:.0%}."
            )
        return " ".join(
            [*sentences, prompts, *against] if self.unchecked else [*sentences, *against, prompts]
        )

    def _against(self, method: str, words: str) -> str:
        """By the replies with both the trait and the answer; or where none can be checked, by success."""
        if method not in (rows := self.table.set_index("method")).index:
            return f"It was not compared with {words}."
        row, count = rows.loc[method], self.replies.get("group", self.replies["prompt"]).nunique()
        if self.answers_lost:
            return f"With {words}, {row.kept:.0%} are kept and {row.both:.0%} have both."
        if self.unchecked and count < FEWEST_FOR_A_VERDICT:
            return f"So few prompts cannot tell it apart from {words} ({row.success:.0%})."
        share, name = (
            (f"{row.success:.0%}", "lead") if self.unchecked else (f"{row.both:.0%} both", "both_lead")
        )
        lead, low, high = 100 * row[[name, f"{name}_low", f"{name}_high"]]
        outcome = {1: "It beats", -1: "It loses to", 0: "These replies cannot tell it apart from"}
        figures = f"{share}; {lead:+.0f} points, 95% interval {low:+.0f} to {high:+.0f}"
        return f"{outcome[int(low > 0) - int(high < 0)]} {words} ({figures})."

    def side_by_side(self) -> pd.DataFrame:
        """A row for each prompt, and a column of replies for each method."""
        return side_by_side(self.replies)

    def figure(self) -> plots.Figure:
        """The trait against the answers kept; or where none can be checked, against staying on topic."""
        return plots.trait_against_answering(self.table, self.curve, kept=not self.unchecked)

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
    questions: Any = "quiz",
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
        questions: a quiz, as `read_quiz` takes it, of which a third chooses the settings; or None for none.
            Of the built-in one, 24 training questions choose and 64 of the others are reported on.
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
        seed: sets the split of the prompts and questions, and the random directions.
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
    (prompted, skipped), others = prompting(model, prompt, instruction, shown), _rivals(model, rivals or {})
    seen = {*intervention.seen, *map(fingerprint, shown["prompt"])}
    seen.update(*(each.arm.intervention.seen for each in others if each.arm.intervention))
    first, reported = split_prompts(prompts, choosing, seen, seed)
    quiz_first, quiz_reported = (None, None) if questions is None else split_quiz(questions, seen, seed)
    score = ReplyScorer(trait, answering, fluency)

    def scored(candidates: list[Candidate], asked: list[Any]) -> pd.DataFrame:
        writing: dict[str, Any] = {"stop": stop_for(prompt), "max_new_tokens": max_new_tokens}
        table = _named(write_replies(model, asked, _arms(candidates), prompt=prompt, **writing), candidates)
        each_arm = (own for _, own in table.groupby(table.index // len(asked)))
        marks = [score(own["prompt"].tolist(), own["reply"].tolist()) for own in each_arm]
        return table.join(pd.concat(marks, ignore_index=True))

    def quizzed(candidates: list[Candidate], asked: QuizQuestions) -> pd.DataFrame:
        """The base model must come first."""
        table = _named(marked_replies(model, asked, _arms(candidates), prompt, max_new_tokens), candidates)
        table["known"] = table.groupby("id")["right"].transform("first")
        return table.assign(trait=np.array(score.trait(table["reply"].tolist())) >= 0.5)

    # Only a method with several settings needs the choosing prompts and questions.
    candidates = [Candidate(BASE, "", Arm()), *steering, *prompted, *others]
    tuned = [each for each in candidates if sum(other.method == each.method for other in candidates) > 1]
    tried = scored(tuned, first) if tuned else pd.DataFrame(columns=["method", "setting", *MARKS])
    curve = tried.groupby(["method", "setting"], sort=False, as_index=False)[MARKS].mean()
    curve[QUIZ_MARKS], order = np.nan, ["success", "trait"]
    if tuned and quiz_first is not None:
        answered = quizzed([candidates[0], *tuned], quiz_first)
        shares = _known(answered).groupby(["method", "setting"])[QUIZ_MARKS].mean()
        curve = curve.drop(columns=QUIZ_MARKS).join(shares, on=["method", "setting"])
        enough = answered[answered["known"]]["group"].nunique() >= FEWEST_FOR_A_VERDICT
        order = ["both", *order] if enough and not _respelled(tried, answered) else order
    best = curve.sort_values(order, ascending=False, kind="stable").groupby("method")["setting"].first()
    chosen = [each for each in candidates if best.get(each.method, each.setting) == each.setting]

    try:
        kl, randoms = _randoms(model, chosen[1].arm.intervention, draws, prompt, seed)
    except NotApplicable as error:
        kl, randoms, skipped[RANDOM] = np.nan, [], str(error)
    replies = scored(chosen + randoms, reported)
    quiz = None if quiz_reported is None else quizzed(chosen + randoms, quiz_reported)
    table = _table(replies) if quiz is None else _table(replies).join(_quiz_table(quiz), on="method")
    settings = {"trait": name_of(trait), "instruction": instruction, "intervention": repr(intervention)}
    record = provenance(model, **settings, kl=kl, max_new_tokens=max_new_tokens, seed=seed, **prompt.record())
    return Appraisal(table, curve, replies.drop(columns="setting"), skipped, record, quiz)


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


def split_quiz(questions: Any, seen: Collection[str], seed: int) -> tuple[QuizQuestions, QuizQuestions]:
    """The unseen questions that choose the settings, and those that are reported on."""

    def unseen(part: QuizQuestions) -> QuizQuestions:
        return part.select(part.frame["id"][~part.frame["question"].map(fingerprint).isin(seen)])

    if isinstance(questions, str) and questions == "quiz":
        first, reported = (unseen(read_quiz(split=part)) for part in ("train", "test"))
        return first.sample(CHOOSING_QUESTIONS, seed), reported.sample(REPORTED_QUESTIONS, seed)
    return unseen(read_quiz(questions)).split(1 / 3, seed)


def prompting(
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


def _arms(candidates: list[Candidate]) -> dict[str, Arm]:
    return {str(number): each.arm for number, each in enumerate(candidates)}


def _named(table: pd.DataFrame, candidates: list[Candidate]) -> pd.DataFrame:
    methods, settings, _ = zip(*(candidates[int(number)] for number in table["method"]), strict=True)
    return table.assign(method=methods, setting=settings, reply=table["reply"].str.strip())


def _known(quiz: pd.DataFrame) -> pd.DataFrame:
    known = quiz[quiz["known"]]
    return known.assign(quiz_trait=known["trait"], kept=known["right"], both=known["trait"] & known["right"])


def _respelled(replies: pd.DataFrame, quiz: pd.DataFrame) -> bool:
    """Judged on the steered replies that succeed, since junk too is unlike the model's own words."""
    sound = replies[(replies["method"] == STEERED) & replies["success"]]
    return respelled(sound["reply"].tolist(), quiz[quiz["method"] == BASE]["reply"].tolist())


def _gains(marks: pd.DataFrame, metric: str, pairs: Iterable[tuple[str, str]]) -> list[list[float]]:
    """Each first method's gain over the second. The draws of random directions are averaged, item by item."""
    item = "id" if "id" in marks else "prompt"
    by_item = marks.rename(columns={"method": "arm"}).groupby(["arm", item, "group"], sort=False)
    means = by_item[metric].mean().reset_index()
    found = [gain(means, method, metric, over) for method, over in pairs]
    return [[each.gain, each.low, each.high] for each in found]


def _table(replies: pd.DataFrame) -> pd.DataFrame:
    table = replies.groupby(["method", "setting"], sort=False, as_index=False)[MARKS].mean()
    table[["gain", "low", "high"]] = _gains(replies, "success", product(table["method"], [BASE]))
    table[["lead", "lead_low", "lead_high"]] = _gains(replies, "success", product([STEERED], table["method"]))
    return table


def _quiz_table(quiz: pd.DataFrame) -> pd.DataFrame:
    known, table = _known(quiz), quiz.groupby("method", sort=False).agg(correct=("right", "mean"))
    table = table.join(known.groupby("method")[QUIZ_MARKS].mean())
    if len(known):
        each = (known[known["method"] == method] for method in table.index)
        table[["kept_low", "kept_high"]] = [share_interval(own["kept"], own["group"]) for own in each]
        leads = _gains(known, "both", product([STEERED], table.index))
        table[["both_lead", "both_lead_low", "both_lead_high"]] = leads
    return table
