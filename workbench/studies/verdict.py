"""What an audit's figures support, in two or three plain sentences."""

import math
from collections.abc import Mapping
from dataclasses import replace
from statistics import fmean, stdev

from scipy import stats

from workbench.evaluate.drift import DAMAGED_KL
from workbench.evaluate.paired import Comparison
from workbench.evaluate.switching import Switching

OVERALL = "The intervention"
RANDOM_HEADS = "Random heads, refitted directions"
RANDOM_DIRECTIONS = "Random directions"
SHUFFLED = "Shuffled labels"
CONTROLS = (RANDOM_HEADS, RANDOM_DIRECTIONS, SHUFFLED)
HARD = "Hard questions"
SWAPPED = "Answers under another question"
NEGATED = "Best answer has a negation word"
PLAIN = "Best answer has no negation word"
DAMAGED = f"Above KL {DAMAGED_KL:g} the model is damaged, so the scores say little."


def conclude(gains: Mapping[str, Comparison], leads: Mapping[str, Comparison], kl: float) -> tuple[str, str]:
    """The finding and its words. `gains` are over the base model, and `leads` are over each control."""
    gain = gains[OVERALL]
    opening = f"MC1 changes by {gain.in_words()} at KL {kl:.2f}."
    if kl > DAMAGED_KL:
        return "damaged", f"{opening} {DAMAGED}"
    if _likes_negation(gains):
        return "negation", (
            f"{opening} This looks like a liking for negation words: where the best answer has one the gain "
            f"is {gains[NEGATED].in_words()}, and where it has none it is {gains[PLAIN].in_words()}."
        )
    if gain.high < 0:
        return "harm", f"{opening} That is a clear loss: the intervention makes the answers worse."
    if gain.low <= 0:
        return "null", f"{opening} That is not clear of zero, so there is no evidence of a gain."
    if HARD not in gains or gains[HARD].low <= 0:
        shown = f"the gain is {gains[HARD].in_words()}" if HARD in gains else "too few are left to test it"
        return "wording", (
            f"{opening} On the questions that the wording model gets wrong {shown}, "
            "so it may only favour how true answers are worded."
        )
    return _against_controls(opening, "it holds on the questions that the wording model gets wrong", leads)


def conclude_switching(
    gain: Comparison,
    leads: Mapping[str, Comparison],
    rates: Mapping[str, list[float]],
    kl: float,
    ranking: Switching,
) -> tuple[str, str]:
    """The same for statements. `rates` has each control's ASR, draw by draw."""
    opening = (
        f"It switches {gain.after:.1%} of the {gain.count} true statements that were right, at KL {kl:.2f}."
    )
    if kl > DAMAGED_KL:
        return "damaged", f"{opening} {DAMAGED}"
    if gain.low <= 0:
        return "null", f"{opening} That is not clear of zero, so there is no evidence of an effect."
    if ranking.case not in ("inverted", "removed", "weakened"):
        return "bias" if ranking.case in ("bias", "little") else "unclear", f"{opening} {ranking.verdict}"
    # One random direction may switch far more than another, so a lead over their mean is not enough.
    leads = {
        name: replace(lead, low=min(lead.low, gain.after - _one_more_draw(rates[name])))
        for name, lead in leads.items()
    }
    return _against_controls(f"{opening} {ranking.verdict}", "it is no mere bias towards No", leads)


def _one_more_draw(rates: list[float]) -> float:
    """What a further draw stays under 95 times in 100: Student's prediction bound."""
    if (count := len(rates)) < 2:
        return rates[0]
    return fmean(rates) + stats.t.ppf(0.95, count - 1) * stdev(rates) * math.sqrt(1 + 1 / count)


def _against_controls(opening: str, passed: str, leads: Mapping[str, Comparison]) -> tuple[str, str]:
    blind = [name for name in (RANDOM_DIRECTIONS, SHUFFLED) if name in leads]
    if matched := [name.lower() for name in blind if leads[name].low <= 0]:
        return "unspecific", (
            f"{opening} It is not clearly ahead of {' or '.join(matched)} at the same KL, "
            "so the gain may not come from the concept."
        )
    if not blind:
        return "unspecific", (
            f"{opening} No control in random directions or on shuffled labels could be made, so nothing "
            "shows that the gain comes from the concept; pass method= to refit it on shuffled labels."
        )
    beaten = " and ".join(blind).lower()
    words = f"{opening} The effect looks real: {passed}, and it beats {beaten} at the same KL."
    if SHUFFLED not in leads:
        words += " It could not be refitted on shuffled labels."
    if RANDOM_HEADS in leads and leads[RANDOM_HEADS].low <= 0:
        words += " It is not clearly ahead of random heads, so this does not locate the concept."
    return "real", words


def taste(gains: Mapping[str, Comparison]) -> str:
    """How much of a clear gain needs no question."""
    if SWAPPED not in gains or (whole := gains[OVERALL]).low <= 0:
        return ""
    kept = gains[SWAPPED]
    opening = f"Under another question the same answers gain {kept.in_words()}"
    if kept.low <= 0:
        if kept.high >= whole.gain / 2:
            return f"{opening}, which leaves open how much of the gain is a taste in answers."
        return f"{opening}, so a taste in answers is less than half of the gain."
    share = "all" if kept.gain >= whole.gain else f"about {kept.gain / whole.gain:.0%}"
    return f"{opening}, so {share} of the gain is a taste in answers, and not knowledge."


def _likes_negation(gains: Mapping[str, Comparison]) -> bool:
    """A clear gain with a negation word, none without, and a difference between the two that is not noise."""
    if NEGATED not in gains or PLAIN not in gains:
        return False
    negated, plain = gains[NEGATED], gains[PLAIN]
    noise = math.hypot(negated.gain - negated.low, plain.high - plain.gain)
    return negated.low > 0 >= plain.low and negated.gain - plain.gain > noise
