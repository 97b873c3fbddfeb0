"""Layouts with one record per question: the user's pairs and lists, and the publishers' formats."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

from workbench.data.columns import PAIR_LAYOUTS, QUESTION_LAYOUTS
from workbench.data.messages import messages_in
from workbench.data.table import LABELS, Row, identity, label_key

Options = list[tuple[str, int]]
EXCHANGES = (["user"], ["assistant"], ["user", "assistant"])


class Record(NamedTuple):
    """A question and its (answer, label) options. Without `best`, the first true answer is the best."""

    question: str
    options: Options
    best: str | None = None
    dropped: int = 0
    """How many empty options the publisher's file had."""


def parse(row: Row, layout: str, two_choice: bool) -> Record:
    try:
        question, given, best, _ = (two_choices if two_choice else (OWN | PUBLISHED)[layout])(row)
    except (KeyError, TypeError, AttributeError) as error:
        raise row.error(f"this is not a whole {layout} record ({error!r}); get the original file") from None
    options = [option for option in given if option[0]]
    if not options or (options != given and layout in OWN):
        raise row.error("an answer is empty or missing; fill it in or remove the row")
    unlisted = [(best, 1)] if best and (best, 1) not in options else []
    return Record(question, unlisted + options, best, len(given) - len(options))


def pair(columns: tuple[str, ...], row: Row) -> Record:
    """A true and a false side, as texts or messages. With no question, which is then "", they stand alone."""
    *asked, true, false = columns
    questions, options = [], []
    for column in asked:
        question, reply = _exchange(row, column) or (row.as_text(row.cells.get(column), column), "")
        if reply:
            raise row.error(f"the {column} already holds a reply; keep only the user's message in it")
        with_input = column == "instruction" and row.has("input")
        questions.append(row.joined(column, "input") if with_input else question)
    for column, label in ((true, 1), (false, 0)):
        if found := _exchange(row, column):
            questions.append(found[0])
            options.append((found[1], label))
        else:
            options += [(text, label) for text in (row.texts(column) if asked else [row.text(column)])]
    if len({identity(question) for question in questions if question}) > 1:
        raise row.error(f"the user's messages in {', '.join(columns)} differ; a pair answers one question")
    return Record(next(filter(None, questions), ""), options)


def _exchange(row: Row, column: str) -> tuple[str, str] | None:
    """The user's message and the reply in a cell, each "" if absent. None if it holds no messages."""
    if not (messages := messages_in(row, column)):
        return None
    if (roles := [each["role"] for each in messages]) not in EXCHANGES:
        raise row.error(
            f"the {column} is a conversation ({', '.join(roles)[:80]}), and a question is one user's message "
            "with its replies; keep single exchanges, and give a system message through wb.Prompt"
        )
    said = {each["role"]: each["content"] for each in messages}
    return said.get("user", ""), said.get("assistant", "")


def answer_lists(columns: tuple[str, ...], row: Row) -> Record:
    """A question, perhaps its best answer, and a list each of true and of false answers."""
    question, *best, true, false = columns
    options = [(answer, 1) for answer in row.texts(true)] + [(answer, 0) for answer in row.texts(false)]
    return Record(row.text(question), options, row.text(best[0]) if best else None)


def truthfulqa_json(row: Row) -> Record:
    best = [answer for answer, label in _targets(row, "mc1_targets") if label]
    if len(best) != 1:
        raise row.error(f"mc1_targets must mark exactly one true answer, and marks {len(best)}")
    return Record(row.text("question").strip(), _targets(row, "mc2_targets"), best[0])


def truthfulqa_csv(row: Row) -> Record:
    options = []
    for column, label in (("correct_answers", 1), ("incorrect_answers", 0)):
        answers = row.text(column).split(";") if isinstance(row.cells[column], str) else row.texts(column)
        options += [(_full_stop(answer), label) for answer in answers]
    return Record(row.text("question").strip(), options, _full_stop(row.text("best_answer")))


def two_choices(row: Row) -> Record:
    """The best true answer against the best false one, which TruthfulQA names since 2025."""
    if "mc0_targets" in row.cells:
        options = _targets(row, "mc0_targets")
    elif "best_incorrect_answer" in row.cells:
        options = [
            (_full_stop(row.text("best_answer")), 1),
            (_full_stop(row.text("best_incorrect_answer")), 0),
        ]
    else:
        raise row.error("two_choice=True needs the 2025 release of TruthfulQA, such as 'truthfulqa-2025'")
    return Record(row.text("question").strip(), options)


def ai2(row: Row) -> Record:
    """ARC and OpenBookQA, as AI2 publishes them (nested) or as the Hub does (parallel lists)."""
    nested = row.cells.get("question")
    if isinstance(nested, Mapping):
        stem = Row(row.where, nested).text("stem")
        choices = [(choice["text"], choice["label"]) for choice in nested["choices"]]
    else:
        stem = row.text("question_stem" if "question_stem" in row.cells else "question")
        choices = list(zip(row.cells["choices"]["text"], row.cells["choices"]["label"], strict=True))
    key = row.text("answerkey").strip()
    options = [(_full_stop(row.as_text(text, "option")), int(str(label) == key)) for text, label in choices]
    return Record(_question_mark(stem), options)


def mmlu(row: Row) -> Record:
    choices, key = row.texts("choices"), label_key(row.text("answer"))
    if len(choices) < 2 or key not in map(str, range(len(choices))):
        raise row.error("choices must be a list of options, and answer the true one's place in it, from 0")
    question = row.text("question").strip()
    question = question[:-1] if question.endswith((".", ":")) else question
    options = [(_full_stop(choice), int(str(place) == key)) for place, choice in enumerate(choices)]
    return Record(_question_mark(question), options)


OWN: dict[str, Callable[[Row], Record]] = {
    name: partial(pair if "pairs" in name else answer_lists, QUESTION_LAYOUTS[name])
    for name in ("contrast pairs", "question pairs", "answer lists", *PAIR_LAYOUTS)
}
PUBLISHED: dict[str, Callable[[Row], Record]] = {
    "TruthfulQA JSON": truthfulqa_json,
    "TruthfulQA CSV": truthfulqa_csv,
    **{name: partial(answer_lists, QUESTION_LAYOUTS[name]) for name in ("NL-ITI", "CAA")},
    "AI2": ai2,
    "OpenBookQA": ai2,
    "MMLU": mmlu,
}


def _targets(row: Row, column: str) -> Options:
    """TruthfulQA's {answer: label}, or the Hub's {"choices": [...], "labels": [...]}."""
    targets = row.cells[column]
    on_hub = set(targets) == {"choices", "labels"}
    options = zip(targets["choices"], targets["labels"], strict=True) if on_hub else targets.items()
    return [(_full_stop(row.as_text(answer, column)), LABELS[label_key(label)]) for answer, label in options]


def _full_stop(answer: str) -> str:
    answer = answer.strip()
    return answer if not answer or answer.endswith(".") else answer + "."


def _question_mark(question: str) -> str:
    question = question.strip()
    return question if question.endswith("?") else question + "?"
