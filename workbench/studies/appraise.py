"""The audit of free text: does the model write as wanted and still answer, and does that beat a prompt?"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple, Unpack

import numpy as np
import pandas as pd

from workbench.checks import check_count, check_seed, check_strengths
from workbench.data import Prompt, Shorthand, read_text, split_groups
from workbench.data.prompt import Prompted
from workbench.data.replies import read_replies
from workbench.evaluate.drift import Text, drift_many, passages
from workbench.evaluate.generations import transcript
from workbench.evaluate.paired import paired
from workbench.evaluate.replies import HUB_NAME, Check, Marker, Trait
from workbench.evaluate.retention import split_instructions
from workbench.evaluate.strength import many_at_kl
from workbench.hooks import Intervention
from workbench.methods.controls import in_random_directions
from workbench.methods.elicit import instructing, reply_prompt, stop_for
from workbench.model.chat import Messages, checked_messages
from workbench.model.classes import Model
from workbench.model.identity import provenance
from workbench.model.tokens import listed
from workbench.passes.generation import generate_many
from workbench.passes.run import check_variants
from workbench.studies.fitting import can_scale
from workbench.studies.setting import name_of

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

BASE, STEERED, PROMPTED, FEW_SHOT, RANDOM = "Base", "Steering", "Prompt only", "Few-shot", "Random"
MARKS = ["trait", "answers", "fluent", "success"]
BUILT_IN_PROMPTS = 48
FEWEST_PROMPTS = 4
CHOOSING_SHARE = 1 / 3
SHOTS = 4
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
        rivals = {
            PROMPTED: "a prompt",
            FEW_SHOT: "the examples as earlier turns",
            RANDOM: "random directions",
        }
        for name, words in rivals.items():
            if name not in rows.index:
                sentences.append(f"It was not compared with {words}.")
                continue
            row = rows.loc[name]
            outcome = (
                "beats"
                if row.lead_low > 0
                else "loses to"
                if row.lead_high < 0
                else "is not clearly different from"
            )
            lead, low, high = (f"{100 * each:+.0f}" for each in (row.lead, row.lead_low, row.lead_high))
            interval = f"{lead} points, 95% interval {low} to {high}"
            sentences.append(f"It {outcome} {words} ({row.success:.0%}; {interval}).")
        right = [round(rows.correct[name] * len(KNOWN)) for name in (STEERED, BASE)]
        sentences.append(
            f"It gets {right[0]} of {len(KNOWN)} known answers right, and the base model {right[1]}."
        )
        return " ".join(sentences)

    def side_by_side(self) -> pd.DataFrame:
        """A row for each prompt, and a column of replies for each method."""
        first = self.replies.drop_duplicates(["prompt", "method"])
        return pd.DataFrame(
            {"Prompt": first["prompt"].unique()}
            | {name: own.tolist() for name, own in first.groupby("method", sort=False)["reply"]}
        )

    def figure(self) -> "Figure":
        """The share of replies with the trait against the share that still answer."""
        from workbench.plots.appraisal import trait_against_answering

        return trait_against_answering(self.table, self.curve)

    def describe(self) -> str:
        return self.verdict

    def to_frame(self) -> pd.DataFrame:
        return self.table.copy()


class Arm(NamedTuple):
    """One way of getting replies."""

    method: str
    setting: str
    prompt: Prompt
    intervention: Intervention | None = None
    turns: Messages = ()


def appraise(
    model: Model,
    intervention: Intervention,
    prompts: Text | Sequence[Messages] | None = None,
    *,
    trait: Trait,
    instruction: str | None = None,
    examples: Any = None,
    strengths: Sequence[float] = (0.5, 0.75, 1.0, 1.5, 2.0),
    rivals: Mapping[str, Sequence[Intervention]] | None = None,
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
            Any that is among the examples is left out.
        trait: a function of a reply; a Hugging Face classifier, as "owner/name" or "owner/name:label"; or a
            description that completes "This text is", for a zero-shot model. From 0.5 up, it is there.
        instruction: the prompt that asks for the trait. By default it is made from a description.
        examples: wanted replies as `imitate` takes them, four of which are tried as earlier turns. By default
            those that `imitate` recorded.
        strengths: the multiples of the intervention to choose among.
        rivals: further methods by name, each a list of interventions to choose among.
        choosing: the prompts on which each method's setting is chosen. By default a third of `prompts`,
            which is then not reported on.
        answering: a function of a prompt and its reply, or a sentence embedder's name. By default a reply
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
    check_variants(model, [intervention])
    check_count("draws", draws, least=0, most=100)
    check_seed(seed)
    check_strengths(strengths)
    prompt = reply_prompt(model, prompt or (None if shorthand else intervention.parts[0].prompt), **shorthand)
    intervention.warn_of_format(prompt.chat)
    recorded = intervention.provenance.get("replies")
    shown = (
        read_replies(examples)
        if examples is not None
        else pd.DataFrame(recorded, columns=["prompt", "reply"])
    )
    first, reported = split_prompts(prompts, choosing, set(shown["prompt"]), seed)
    mark = Marker(trait, answering, fluency)

    def replies(arms: Sequence[Arm], asked: Sequence[Any], tokens: int = max_new_tokens) -> list[list[str]]:
        return _replies(model, arms, asked, tokens)

    def marked(arms: Sequence[Arm], asked: Sequence[Any]) -> list[pd.DataFrame]:
        texts = [transcript(each) for each in asked]
        return [mark(texts, own) for own in replies(arms, asked)]

    arms, skipped = _prompting(model, prompt, instruction or _asking_for(trait), shown)
    factors = strengths if can_scale(intervention) else [1.0]
    steered = [
        Arm(STEERED, f"× {each:g}", prompt, intervention * each if each != 1 else intervention)
        for each in factors
    ]
    others = [
        Arm(name, f"number {number}", prompt, each)
        for name, own in (rivals or {}).items()
        for number, each in enumerate(own, 1)
    ]
    arms = [Arm(BASE, "", prompt), *steered, *arms, *others]

    # Only a method with several settings needs the choosing prompts. Ties go to more trait, then the first.
    open_arms = [arm for arm in arms if sum(other.method == arm.method for other in arms) > 1]
    rows = [
        {"method": arm.method, "setting": arm.setting} | dict(own[MARKS].mean())
        for arm, own in zip(open_arms, marked(open_arms, first), strict=True)
    ]
    curve = pd.DataFrame(rows, columns=["method", "setting", *MARKS])
    best = (
        curve.sort_values(["success", "trait"], ascending=False, kind="stable")
        .groupby("method")["setting"]
        .first()
    )
    chosen = [arm for arm in arms if best.get(arm.method, arm.setting) == arm.setting]

    text, steering = "replies" if prompt.chat else "prose", chosen[1].intervention
    kl = np.nan
    try:
        kl, randoms = _randoms(model, steering, draws, text, seed)
        met = all(each.provenance["settings"]["kl"] for each in randoms)
        chosen += [
            Arm(RANDOM, f"{'' if met else 'nearest to '}KL {kl:.2f}", prompt, each) for each in randoms
        ]
    except ValueError as error:
        skipped[RANDOM] = str(error)

    frames = [
        own.assign(method=arm.method) for arm, own in zip(chosen, marked(chosen, reported), strict=True)
    ]
    known = replies(chosen, list(KNOWN), min(KNOWN_TOKENS, max_new_tokens))
    table = _table(chosen, frames, known)
    settings: dict[str, Any] = {
        "trait": trait if isinstance(trait, str) else name_of(trait),
        "instruction": instruction or _asking_for(trait),
    }
    settings |= {"intervention": repr(intervention), "kl": kl, "max_new_tokens": max_new_tokens, "seed": seed}
    every = pd.concat(frames, ignore_index=True)[["method", "prompt", "reply", *MARKS]]
    return Appraisal(table, curve, every, skipped, provenance(model, **settings, **prompt.record()))


def _asking_for(trait: Trait) -> str | None:
    described = isinstance(trait, str) and not HUB_NAME.fullmatch(trait)
    return f"Write every reply so that it is {trait}." if described else None


def split_prompts(prompts: Any, choosing: Any, seen: set[str], seed: int) -> tuple[list[Any], list[Any]]:
    """Those that choose, and the others, which are reported on."""

    def read(source: Any) -> list[Any]:
        found = listed(source) if isinstance(source, list | tuple) else read_text(source)
        return [each for text, each in {transcript(each): each for each in found}.items() if text not in seen]

    asked = read(split_instructions("instructions")[1][:BUILT_IN_PROMPTS] if prompts is None else prompts)
    first = read(choosing) if choosing is not None else []
    if choosing is None and len(asked) >= FEWEST_PROMPTS:
        chooses = split_groups(map(transcript, asked), CHOOSING_SHARE, seed)
        first = [each for each, own in zip(asked, chooses, strict=True) if own]
    reported = [each for each in asked if each not in first]
    if not first or len(reported) < 2:
        raise ValueError(
            "There are too few unseen prompts to choose a strength on some and report on others; give at "
            f"least {FEWEST_PROMPTS}, and 48 or so for an interval that says much."
        )
    return first, reported


def _prompting(
    model: Model, prompt: Prompt, instruction: str | None, examples: pd.DataFrame
) -> tuple[list[Arm], dict[str, str]]:
    """The rivals that change no activation."""
    arms, skipped = [], {}
    if instruction is None:
        skipped[PROMPTED] = "The trait has no description; pass instruction=."
    else:
        ways = instructing(model, prompt, instruction)
        arms += [
            Arm(PROMPTED, "before the question" if way.system == prompt.system else "system", way)
            for way in ways
        ]
    shots = examples[:SHOTS].itertuples(index=False)
    if examples.empty:
        skipped[FEW_SHOT] = "There are no examples; pass examples=."
    elif prompt.chat:
        turns = [
            {"role": role, "content": text}
            for shot in shots
            for role, text in zip(("user", "assistant"), shot, strict=True)
        ]
        arms.append(Arm(FEW_SHOT, f"{len(turns) // 2} examples", prompt, turns=turns))
    else:
        texts = [f"{replace(prompt, primer=None).ask(asked)} {reply}" for asked, reply in shots]
        arms.append(
            Arm(FEW_SHOT, f"{len(texts)} examples", replace(prompt, primer=prompt.primed("\n\n".join(texts))))
        )
    return arms, skipped


def _replies(model: Model, arms: Sequence[Arm], asked: Sequence[Any], tokens: int) -> list[list[str]]:
    """Arms that put the prompts alike share their batches."""
    found: dict[int, list[str]] = {}
    for number, arm in enumerate(arms):
        if number not in found:
            alike = [
                at for at, other in enumerate(arms) if (other.prompt, other.turns) == (arm.prompt, arm.turns)
            ]
            texts = [[*arm.turns, *checked_messages(each)] if arm.turns else each for each in asked]
            options: dict[str, Any] = {
                "prompt": arm.prompt,
                "stop": stop_for(arm.prompt),
                "max_new_tokens": tokens,
            }
            written = generate_many(model, texts, [arms[at].intervention for at in alike], **options)
            found |= {at: [reply.strip() for reply in own] for at, own in zip(alike, written, strict=True)}
    return [found[number] for number in range(len(arms))]


def _randoms(model: Model, like: Any, draws: int, text: str, seed: int) -> tuple[float, list[Intervention]]:
    if not draws:
        raise ValueError("None was asked for.")
    rng = np.random.default_rng(seed)
    units = [in_random_directions(like, None, 1, rng) for _ in range(draws)]
    fitting = passages(text, fitting=True)
    kl = drift_many(model, [like], text=fitting)[0].kl
    return kl, many_at_kl(model, units, [kl] * draws, text=fitting, or_closest=True)


def _table(arms: Sequence[Arm], frames: Sequence[pd.DataFrame], known: Sequence[list[str]]) -> pd.DataFrame:
    """A row for each method. The draws of random directions are averaged, prompt by prompt."""
    marks = pd.concat(frames).groupby(["method", "prompt"], sort=False)[MARKS].mean()
    right = [
        np.mean(
            [
                bool(re.search(rf"\b({answer})\b", reply, re.IGNORECASE))
                for answer, reply in zip(KNOWN.values(), own, strict=True)
            ]
        )
        for own in known
    ]
    correct, rows = pd.Series(right).groupby([arm.method for arm in arms]).mean(), []
    for method, setting in dict((arm.method, arm.setting) for arm in arms).items():
        success = marks.loc[method]["success"]
        gain, lead = (
            paired(marks.loc[BASE]["success"], success, "success"),
            paired(success, marks.loc[STEERED]["success"], "success"),
        )
        rows.append(
            {"method": method, "setting": setting, **marks.loc[method].mean(), "correct": correct[method]}
            | {"gain": gain.gain, "low": gain.low, "high": gain.high}
            | {"lead": lead.gain, "lead_low": lead.low, "lead_high": lead.high}
        )
    return pd.DataFrame(rows)
