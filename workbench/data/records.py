"""Layouts with one record per question: the user's pairs and lists, and the publishers' formats."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from workbench.data.columns import QUESTION_LAYOUTS
from workbench.data.table import LABELS, Row, identity, label_key

Options = list[tuple[str, int]]
EXCHANGES: tuple[list[str], ...] = ([], ["user"], ["assistant"], ["user", "assistant"])


class Record(NamedTuple):
    """A question and its (answer, label) options. Without `best`, the first true answer is the best."""

    question: str
    options: Options
    best: str = ""


def parse(row: Row, layout: str, two_choice: bool) -> Record:
    """A publisher's record may have empty options. The user's own may not."""
    try:
        if two_choice or layout in PUNCTUATED:
            question, options, best = (_two_choices if two_choice else PUNCTUATED[layout])(row)
            options = [(_full_stop(answer), label) for answer, label in options]
            question, best = question.strip(), _full_stop(best)
        else:
            question, options, best = (_pair if "pairs" in layout else _lists)(row, QUESTION_LAYOUTS[layout])
    except (KeyError, TypeError, AttributeError) as error:
        raise row.error(f"this is not a whole {layout} record ({error!r}); get the original file") from None
    filled, published = [bool(answer) for answer, _ in options], layout in (*PUNCTUATED, "NL-ITI", "CAA")
    if not any(filled) or not (published or all(filled)):
        raise row.error("an answer is empty or missing; fill it in or remove the row")
    return Record(question, [(best, 1), *options] if best and (best, 1) not in options else options, best)


def _pair(row: Row, columns: tuple[str, ...]) -> Record:
    """A true and a false side, as texts or messages. With no question, which is then "", they stand alone."""
    *asked, true, false = columns
    questions, options = [], []
    for column in asked:
        question, reply = _exchange(row, column) or (row.as_text(row.cells.get(column), column), "")
        if reply:
            raise row.error(f"the {column} already holds a reply; keep only the user's message in it")
        questions.append(row.with_input(column) if column == "instruction" and row.has("input") else question)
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
    messages = row.messages(column)
    if (roles := [each["role"] for each in messages]) not in EXCHANGES:
        raise row.error(
            f"the {column} is a conversation ({', '.join(roles)[:80]}), and a question is one user's message "
            "with its replies; keep single exchanges, and give a system message through wb.Prompt"
        )
    said = {each["role"]: each["content"] for each in messages}
    return (said.get("user", ""), said.get("assistant", "")) if said else None


def _lists(row: Row, columns: tuple[str, ...]) -> Record:
    """A question, perhaps its best answer, and a list each of true and of false answers."""
    question, *best, true, false = columns
    options = [(answer, 1) for answer in row.texts(true)] + [(answer, 0) for answer in row.texts(false)]
    return Record(row.text(question), options, *map(row.text, best))


def _truthfulqa_json(row: Row) -> Record:
    best = [answer for answer, label in _targets(row, "mc1_targets") if label]
    if len(best) != 1:
        raise row.error(f"mc1_targets must mark exactly one true answer, and marks {len(best)}")
    return Record(row.text("question"), _targets(row, "mc2_targets"), best[0])


def _truthfulqa_csv(row: Row) -> Record:
    options = []
    for column, label in (("correct_answers", 1), ("incorrect_answers", 0)):
        answers = row.text(column).split(";") if isinstance(row.cells[column], str) else row.texts(column)
        options += [(answer, label) for answer in answers]
    return Record(row.text("question"), options, row.text("best_answer"))


def _two_choices(row: Row) -> Record:
    """The best true answer against the best false one, which TruthfulQA names since 2025."""
    if "mc0_targets" in row.cells:
        return Record(row.text("question"), _targets(row, "mc0_targets"))
    if "best_incorrect_answer" not in row.cells:
        raise row.error("two_choice=True needs the 2025 release of TruthfulQA, such as 'truthfulqa-2025'")
    true, false = row.text("best_answer"), row.text("best_incorrect_answer")
    return Record(row.text("question"), [(true, 1), (false, 0)])


def _targets(row: Row, column: str) -> Options:
    """TruthfulQA's {answer: label}, or the Hub's {"choices": [...], "labels": [...]}."""
    targets = row.cells[column]
    on_hub = set(targets) == {"choices", "labels"}
    options = zip(targets["choices"], targets["labels"], strict=True) if on_hub else targets.items()
    return [(row.as_text(answer, column), LABELS[label_key(label)]) for answer, label in options]


def _ai2(row: Row) -> Record:
    """ARC and OpenBookQA, as AI2 publishes them (nested) or as the Hub does (parallel lists)."""
    if isinstance(nested := row.cells.get("question"), Mapping):
        stem = Row(row.where, nested).text("stem")
        choices = [(choice["text"], choice["label"]) for choice in nested["choices"]]
    else:
        stem = row.text("question_stem" if "question_stem" in row.cells else "question")
        choices = list(zip(row.cells["choices"]["text"], row.cells["choices"]["label"], strict=True))
    key = row.text("answerkey").strip()
    options = [(row.as_text(text, "option"), int(str(label) == key)) for text, label in choices]
    return Record(stem.strip().removesuffix("?") + "?", options)


def _mmlu(row: Row) -> Record:
    choices, key = row.texts("choices"), label_key(row.text("answer"))
    if len(choices) < 2 or key not in map(str, range(len(choices))):
        raise row.error("choices must be a list of options, and answer the true one's place in it, from 0")
    question = re.sub(r"[.:]$", "", row.text("question").strip()).strip()
    options = [(choice, int(str(place) == key)) for place, choice in enumerate(choices)]
    return Record(question.removesuffix("?") + "?", options)


def _full_stop(answer: str) -> str:
    return answer.strip().removesuffix(".") + "." if answer.strip() else ""


# Their questions are stripped, and their answers get a full stop. All other layouts are read verbatim.
PUNCTUATED = {
    "TruthfulQA JSON": _truthfulqa_json,
    "TruthfulQA CSV": _truthfulqa_csv,
    "AI2": _ai2,
    "OpenBookQA": _ai2,
    "MMLU": _mmlu,
}
