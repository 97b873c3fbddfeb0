"""Two tasks whose circuits in GPT-2 are known, as pairs of prompts from model-written templates."""

import itertools
import random
from typing import NamedTuple

from workbench.checks import check_count, check_seed

MOST_PAIRS = 4_000

# Each word is one token in GPT-2, Pythia and SmolLM2, so the two prompts of a pair have one length.
NAMES = (
    "Adam Alice Amy Andrew Anna Ben Brian Carl Daniel David Emily Emma Eric Frank George Grace Helen Henry "
    "Jack James Jane John Kate Kevin Laura Lisa Lucy Mark Mary Michael Paul Peter Rachel Robert Sarah Susan"
)
PLACES = "market station library harbour garden museum office beach school park"
THINGS = "ticket letter basket drink key book map coat ring pencil"
IOI_TEMPLATES = [
    "When {} and {} got to the {place}, {} gave a {thing} to",
    "After {} and {} left the {place}, {} handed the {thing} to",
    "While {} and {} were waiting at the {place}, {} passed a {thing} to",
    "Then {} and {} walked to the {place}, and {} offered a {thing} to",
    "Yesterday, {} and {} met at the {place}. {} gave the {thing} to",
]

EVENTS = "war voyage dynasty drought siege famine alliance rebellion expedition occupation"
CENTURIES = (16, 17)  # GPT-2 reads each of their years as two tokens: the century, and two digits
YEAR_TEMPLATES = [
    "The {event} lasted from the year {century}{year:02} to the year {century}",
    "The {event} began in {century}{year:02} and ended in {century}",
    "The long {event} went on from {century}{year:02} until {century}",
]
MOST_YEARS = 10  # between the start and either answer


class Task(NamedTuple):
    """What `patch` and `circuit` take. It unpacks: `true, false, answers = wb.ioi_pairs()`."""

    true: list[str]
    """Prompts that show the behaviour. No two are the same."""
    false: list[str]
    """The same prompts, without what the behaviour depends on."""
    answers: list[tuple[str, str]]
    """For each true prompt, a right and a wrong next token."""


def ioi_pairs(count: int = 32, *, swap: bool = False, seed: int = 0) -> Task:
    """Indirect object identification: "When Mary and John got to the park, John gave a key to" → " Mary".

    The wrong answer is the subject, " John". Five templates of several lengths take turns, and the subject
    is named first in half of the pairs.

    Args:
        count: how many pairs.
        swap: a false prompt has the other person as the giver, which turns the answer round. By default it
            has three new names, as in the ablations of Wang et al. (2022), and favours neither answer.
        seed: draws the names, places and things.
    """
    rng, task, names = _generator(count, seed), Task([], [], []), NAMES.split()
    while (number := len(task.true)) < count:
        receiver, subject, *others = rng.sample(names, 5)
        both = (subject, receiver) if number % 2 else (receiver, subject)
        words = {"place": rng.choice(PLACES.split()), "thing": rng.choice(THINGS.split())}
        template = IOI_TEMPLATES[number % len(IOI_TEMPLATES)]
        if (true := template.format(*both, subject, **words)) not in task.true:
            task.true.append(true)
            task.false.append(template.format(*((*both, receiver) if swap else others), **words))
            task.answers.append((f" {receiver}", f" {subject}"))
    return task


def greater_than_pairs(count: int = 32, *, seed: int = 0) -> Task:
    """Greater-than: "The war lasted from the year 1732 to the year 17" → "37", and not "27".

    The two answers lie equally far after and before the start. A false prompt starts in the year 01, as in
    Hanna et al. (2023). The model must have a token for each two digits, as GPT-2 does and SmolLM2 does not.

    Args:
        count: how many pairs.
        seed: draws the templates, events and years.
    """
    rng, task, years = _generator(count, seed), Task([], [], []), range(MOST_YEARS + 2, 100 - MOST_YEARS)
    every = list(itertools.product(YEAR_TEMPLATES, EVENTS.split(), CENTURIES, years))
    for template, event, century, year in rng.sample(every, count):
        distance = rng.randint(1, MOST_YEARS)
        task.true.append(template.format(event=event, century=century, year=year))
        task.false.append(template.format(event=event, century=century, year=1))
        task.answers.append((f"{year + distance:02}", f"{year - distance:02}"))
    return task


def _generator(count: int, seed: int) -> random.Random:
    check_count("count", count, most=MOST_PAIRS)
    check_seed(seed)
    return random.Random(int(seed))
