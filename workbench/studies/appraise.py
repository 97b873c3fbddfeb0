"""The audit of free text: does the model write as wanted and keep its answers? Does that beat a prompt?"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import compress
from typing import Any, NamedTuple, Unpack

import numpy as np
import pandas as pd

from workbench.checks import NotApplicable, check_count, check_seed, check_strengths
from workbench.data import Prompt, Shorthand, read_text, split_groups
from workbench.data.quiz import QuizQuestions, read_quiz
from workbench.data.replies import conversations, read_replies
from workbench.evaluate.arms import BASE, Arm
from workbench.evaluate.drift import Text, drift_many, passages
from workbench.evaluate.generations import group_of, name_of, reply_prompt, stop_for, write_replies
from workbench.evaluate.quiz import marked_replies
from workbench.evaluate.replies import Check, ReplyScorer, Trait, classifier_in
from workbench.evaluate.retention import split_instructions
from workbench.evaluate.strength import LEAST_KL, solve_strengths
from workbench.hooks import Intervention, as_intervention
from workbench.methods.elicit import instructing
from workbench.model.chat import Messages, checked_messages, fingerprint
from workbench.model.classes import Model
from workbench.model.identity import provenance
from workbench.model.tokens import listed
from workbench.passes.run import check_variants
from workbench.studies import appraisal
from workbench.studies.appraisal import FEW_SHOT, MARKS, PROMPTED, QUIZ_MARKS, RANDOM, STEERED, Appraisal

BUILT_IN_PROMPTS, CHOOSING_QUESTIONS, REPORTED_QUESTIONS, SHOTS = 48, 24, 64, 4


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
        shares = appraisal.known_answers(answered).groupby(["method", "setting"])[QUIZ_MARKS].mean()
        curve = curve.drop(columns=QUIZ_MARKS).join(shares, on=["method", "setting"])
        order = order if appraisal.why_unchecked(tried, answered) else ["both", *order]
    best = curve.sort_values(order, ascending=False, kind="stable").groupby("method")["setting"].first()
    chosen = [each for each in candidates if best.get(each.method, each.setting) == each.setting]

    try:
        kl, randoms = _randoms(model, chosen[1].arm.intervention, draws, prompt, seed)
    except NotApplicable as error:
        kl, randoms, skipped[RANDOM] = np.nan, [], str(error)
    replies = scored(chosen + randoms, reported)
    quiz = None if quiz_reported is None else quizzed(chosen + randoms, quiz_reported)
    settings = {"trait": name_of(trait), "instruction": instruction, "intervention": repr(intervention)}
    record = provenance(model, **settings, kl=kl, max_new_tokens=max_new_tokens, seed=seed, **prompt.record())
    table = appraisal.summary(replies, quiz)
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

    asked, first = unseen(read_quiz(questions)), unseen(read_quiz(split="train"))
    if isinstance(questions, str) and questions == "quiz" and len(first) >= CHOOSING_QUESTIONS:
        return first.sample(CHOOSING_QUESTIONS, seed), asked.sample(REPORTED_QUESTIONS, seed)
    if asked.frame["group"].nunique() < 3:
        raise ValueError(
            f"The quiz has too few questions that nothing was fitted on ({len(asked)}); give at least 3 "
            "groups of them, and 60 or so for an interval that says much."
        )
    return asked.split(1 / 3, seed)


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
    taken = [BASE, STEERED, *appraisal.RIVALS]
    if not isinstance(rivals, Mapping) or set(taken) & set(rivals):
        raise ValueError(f"rivals= takes a dict, with other names than {taken}.")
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
