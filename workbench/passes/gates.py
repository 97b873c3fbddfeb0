"""Ask each gate once about each prompt, and sort the rows by what then acts on them."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

from workbench.hooks import Intervention
from workbench.model.classes import Model
from workbench.model.rows import Row
from workbench.model.tokens import tokenizer_of
from workbench.passes.schedule import Variants


def gates_of(variants: Variants) -> list[Any]:
    found: dict[int, Any] = {}

    def note(gate: Any) -> bool:
        found[id(gate)] = gate
        return True

    for variant in filter(None, variants):
        variant.picked(note)
    return list(found.values())


def by_gates(model: Model, rows: Sequence[Row], variants: Variants) -> list[tuple[list[int], Variants]]:
    """The numbers of the rows that all gates treat alike, each with the variants as they act there."""
    if not (gates := gates_of(variants)):
        return [(list(range(len(rows))), variants)]
    texts = [_own_text(model, row) for row in rows]
    distinct = list(dict.fromkeys(texts))
    answers = zip(*(_ask(model, gate, distinct) for gate in gates), strict=True)
    picks, alike = dict(zip(distinct, answers, strict=True)), defaultdict(list)
    for number, text in enumerate(texts):
        alike[picks[text]].append(number)

    def acting(picked: tuple[bool, ...]) -> list[Intervention | None]:
        opened = {id(gate) for gate, own in zip(gates, picked, strict=True) if own}
        return [variant and variant.picked(lambda gate: id(gate) in opened) for variant in variants]

    return [(numbers, acting(picked)) for picked, numbers in alike.items()]


def _own_text(model: Model, row: Row) -> str:
    """What the user wrote. A row that came as tokens is decoded."""
    if row.asked is not None:
        return row.asked
    prompt = row.ids[: row.last_prompt + 1] if row.last_prompt > 0 else row.ids
    return tokenizer_of(model).decode(prompt, skip_special_tokens=True)


def _ask(model: Model, gate: Any, texts: list[str]) -> list[bool]:
    if not callable(gate):
        return (gate.score(model, texts) > 0).tolist()
    answers: Any = None
    with suppress(AttributeError, TypeError):  # what a function of one text makes of a list
        answers = gate(texts)
    one_each = isinstance(answers, Iterable) and not isinstance(answers, str)
    one_each = one_each and getattr(answers, "ndim", None) != 0
    answers = list(answers if one_each else map(gate, texts))
    if len(answers) != len(texts):
        raise ValueError(f"The gate gave {len(answers)} answers for {len(texts)} prompts; give one for each.")
    return [_is_open(answer) for answer in answers]


def _is_open(answer: Any) -> bool:
    if answer is None or isinstance(answer, re.Match):
        return answer is not None
    value = answer.tolist() if hasattr(answer, "tolist") else answer  # NumPy's and torch's scalars
    if value not in (True, False):
        raise ValueError(
            f"The gate gave {value!r:.60}, which is neither true nor false; have it compare a score with "
            "a threshold, as in `score > 0.5`."
        )
    return bool(value)
