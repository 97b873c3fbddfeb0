"""Ask each gate once about each prompt, and sort the rows by what then acts on them."""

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
    asked = [_prompt_of(model, row) for row in rows]
    distinct = {repr(prompt): prompt for prompt in asked}
    answers = zip(*(_ask(model, gate, list(distinct.values())) for gate in gates), strict=True)
    picks, alike = dict(zip(distinct, answers, strict=True)), defaultdict(list)
    for number, prompt in enumerate(asked):
        alike[picks[repr(prompt)]].append(number)

    def acting(picked: tuple[bool, ...]) -> list[Intervention | None]:
        opened = {id(gate) for gate, own in zip(gates, picked, strict=True) if own}
        return [variant and variant.picked(lambda gate: id(gate) in opened) for variant in variants]

    return [(numbers, acting(picked)) for picked, numbers in alike.items()]


def _prompt_of(model: Model, row: Row) -> Any:
    """A passage has no prompt, and is its own."""
    if row.asked is not None:
        return row.asked
    return tokenizer_of(model).decode(
        row.ids[: row.last_prompt + 1] if row.last_prompt > 0 else row.ids, skip_special_tokens=True
    )


def _ask(model: Model, gate: Any, prompts: list[Any]) -> list[bool]:
    if not callable(gate):
        return (gate.score(model, prompts) > 0).tolist()
    answers: Any = None
    with suppress(AttributeError, TypeError):  # what a function of one text makes of a list
        answers = gate(prompts)
    one_each = isinstance(answers, Iterable) and getattr(answers, "ndim", None) != 0
    answers = list(answers if one_each else map(gate, prompts))
    if len(answers) != len(prompts):
        raise ValueError(
            f"The gate gave {len(answers)} answers for {len(prompts)} prompts; give one for each."
        )
    return [bool(answer) for answer in answers]
