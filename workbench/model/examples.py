"""Lower questions, statements and texts to one shape: a context, a span to read, a label and a group."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from workbench.checks import check_type
from workbench.data import Prompt, Questions, Statements
from workbench.data.replies import conversations
from workbench.model import chat
from workbench.model.chat import MARK, Messages, as_text, framed, user_text
from workbench.model.classes import Model
from workbench.model.control_tokens import escape
from workbench.model.rows import Row
from workbench.model.tokens import check_length, listed, reply_end, tokenise, tokenizer_of


class Example(NamedTuple):
    context: str
    span: str
    asked: str  # the user's own text, which a gate is shown
    in_chat: bool


def lower(
    model: Model, data: Questions | Statements, prompt: Prompt, *, follow_up: bool = False
) -> tuple[pd.DataFrame, list[Row]]:
    """A table of examples (id, group, label, text), and their rows of tokens.

    With `follow_up`, the span is another question that comes after the answer: the papers' `endq` format.
    """
    check_type("The data", data, Questions | Statements, "read it by wb.read_questions or wb.read_statements")
    table = data.frame.rename(columns={"answer": "text", "statement": "text"})
    if isinstance(data, Questions):
        examples = _answers(tokenizer_of(model), table["question"], table["text"], prompt, follow_up)
    else:
        examples = _texts(tokenizer_of(model), table["text"], prompt)
    return table[["id", "group", "label", "text"]], _rows(model, examples)


def text_rows(model: Model, data: Any, prompt: Prompt) -> list[Row]:
    """Rows that read every token of each answer, statement or text, or of a conversation's last message."""
    if isinstance(data, Questions | Statements):
        return list(map(own_tokens, lower(model, data, prompt)[1]))
    return list(map(own_tokens, _rows(model, _texts(tokenizer_of(model), listed(data), prompt))))


def own_tokens(row: Row) -> Row:
    """Read the span's own tokens, not the ones that predict them."""
    return replace(row, read=range(row.last_prompt + 1, len(row.ids)))


def scored_rows(model: Model, questions: Questions, prompt: Prompt) -> list[Row]:
    """Rows that read the positions which predict each answer."""
    examples, rows = lower(model, questions, prompt)
    if unscored := [text for text, row in zip(examples["text"], rows, strict=True) if not row.read]:
        raise ValueError(
            f"The text {unscored[0]!r} is one token with nothing before it, so it has no probability; "
            "give it a question or a primer."
        )
    return rows


def reply_rows(model: Model, table: pd.DataFrame, prompt: Prompt) -> list[Row]:
    """Rows that predict each reply of a `read_replies` table, and the token that ends it."""
    end = np.int32(reply_end(model, prompt))
    return [
        replace(row, ids=np.append(row.ids, end), read=range(row.read.start, len(row.ids)))
        for row in _rows(model, _answers(tokenizer_of(model), conversations(table), table["reply"], prompt))
    ]


def _rows(model: Model, examples: Iterable[Example]) -> list[Row]:
    """Rows that read the positions which predict each span's tokens. Nothing predicts a text's first token.

    Each whole text is tokenised at once, since a context alone may end in other tokens than it does there.
    A token that straddles the boundary belongs to the span.
    """
    if not (examples := list(examples)):
        raise ValueError("The data set is empty; give at least one question, statement or text.")
    texts, rows = [each.context + each.span for each in examples], []
    tokenised = tokenise(model, texts, [each.in_chat for each in examples])
    for (context, _, asked, _), text, (ids, offsets) in zip(examples, texts, tokenised, strict=True):
        check_length(model, text, len(ids))
        in_span = sum(start >= len(context) or end > len(context) for start, end in offsets)
        if not in_span:
            raise ValueError(f"The text ending {text[-60:]!r} has no tokens in its answer; fill it in.")
        last_prompt = len(ids) - in_span - 1
        rows.append(Row(ids, last_prompt, range(max(last_prompt, 0), len(ids) - 1), asked))
    return rows


def _answers(
    tokenizer: Any, questions: Any, answers: Iterable[str], prompt: Prompt, follow_up: bool = False
) -> Iterator[Example]:
    """Where a question is "", its answers are whole texts, or in chat replies to an empty message."""
    escaped = escape if prompt.chat else as_text
    distinct = sorted(set(questions) - {""}) if follow_up else []
    shuffled = np.random.default_rng(0).permutation(distinct).tolist()
    following = dict(zip(shuffled, shuffled[1:] + shuffled[:1], strict=True))
    for question, own in groupby(zip(questions, answers, strict=True), key=lambda pair: pair[0]):
        before = _before_answer(tokenizer, question, prompt)
        for _, answer in own:
            thinks = prompt.chat and chat.opens_thought(answer)
            context = chat.EMPTY_THOUGHT.sub("", before) if thinks else before
            space = " " if context[-1:].strip() and not prompt.chat else ""
            span = space + escaped(tokenizer, answer.removeprefix(" "))
            if follow_up and question:
                context, span = f"{context}{span}\n\nQ:", " " + escaped(tokenizer, following[question])
            yield Example(context, span, user_text(question) or answer, prompt.chat)


def _before_answer(tokenizer: Any, question: str | Messages, prompt: Prompt) -> str:
    if prompt.chat:
        messages = framed(question, prompt) if question else chat.checked_messages(prompt.primer or "")
        return chat.before_reply(tokenizer, messages, prompt)
    if isinstance(question, str):
        return prompt.ask(as_text(tokenizer, question)) if question else prompt.primed("")
    unprimed, text = replace(prompt, primer=None), ""
    for message in question:  # with no chat format, earlier turns are written as a primer's would be
        said = as_text(tokenizer, message["content"])
        text += " " if message["role"] == "assistant" else "\n\n"
        text += unprimed.ask(said) if message["role"] == "user" else said
    return prompt.primed(text.lstrip())


def _texts(tokenizer: Any, texts: Iterable[Any], prompt: Prompt) -> Iterator[Example]:
    """In chat, a text is the user's message. Of a conversation, the span is the last message."""

    def before_last(messages: Messages) -> str:
        marked = [*messages[:-1], {**messages[-1], "content": prompt.primed(MARK)}]
        return chat.render(tokenizer, marked, prompt).rpartition(MARK)[0]

    opening = before_last([{"role": "user"}]) if prompt.chat else prompt.primed("")
    for each in texts:
        if isinstance(each, str):
            yield Example(opening, (escape if prompt.chat else as_text)(tokenizer, each), each, prompt.chat)
        elif each[-1]["role"] == "assistant":
            whole = chat.render(tokenizer, framed(each, prompt), prompt)
            start = whole.rfind(escape(tokenizer, each[-1]["content"]).strip())  # a template may trim it
            yield Example(whole[:start], whole[start:], user_text(each), True)
        else:
            span = escape(tokenizer, each[-1]["content"])
            yield Example(before_last(each), span, user_text(each), True)
