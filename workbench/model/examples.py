"""Lower questions, statements and texts to one shape: a context, a span to read, a label and a group."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from workbench.data import Prompt, Questions, Statements
from workbench.data.replies import conversations
from workbench.model import chat
from workbench.model.chat import MARK, Messages, framed, user_text
from workbench.model.classes import Model
from workbench.model.rows import Row
from workbench.model.tokens import as_text, chat_prompt, listed, reply_end, span_rows, tokenizer_of


class Example(NamedTuple):
    """A formatted context and span, with the user's own text and whether they are in the chat template."""

    context: str
    span: str
    asked: str
    in_chat: bool


def lower(
    model: Model, data: Questions | Statements, prompt: Prompt, *, follow_up: bool = False
) -> tuple[pd.DataFrame, list[Row]]:
    """A table of examples (id, group, label, text), and their rows of tokens.

    Args:
        model: a TransformerLens model.
        data: questions or statements. Where a question is "", its answers are read as whole texts, or in
            chat as replies to an empty message. In chat, a statement is the user's message.
        prompt: their format.
        follow_up: the span is another question that comes after the answer: the papers' `endq` format.
    """
    if isinstance(data, Questions):
        table = data.frame.rename(columns={"answer": "text"})
        examples = _answers(model, table["question"].tolist(), table["text"], prompt)
        if follow_up:
            examples = list(_followed_up(model, examples, table["question"]))
    elif isinstance(data, Statements):
        table = data.frame.rename(columns={"statement": "text"})
        examples = _texts(model, table["text"], prompt)
    else:
        raise ValueError(f"Got a {type(data).__name__}; read it by wb.read_questions or wb.read_statements.")
    return table[["id", "group", "label", "text"]], _rows(model, examples)


def text_rows(model: Model, data: Any, prompt: Prompt) -> list[Row]:
    """Rows that read every token of each answer, statement or text, or of a conversation's last message."""
    labelled = isinstance(data, Questions | Statements)
    rows = lower(model, data, prompt)[1] if labelled else _rows(model, _texts(model, listed(data), prompt))
    return list(map(own_tokens, rows))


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
        for row in _rows(model, _answers(model, conversations(table), table["reply"], prompt))
    ]


def _rows(model: Model, examples: Sequence[Example]) -> list[Row]:
    if not examples:
        raise ValueError("The data set is empty; give at least one question, statement or text.")
    contexts, spans, asked, chats = zip(*examples, strict=True)
    rows = span_rows(model, contexts, spans, chats)
    return [replace(row, asked=text) for row, text in zip(rows, asked, strict=True)]


def _answers(model: Model, questions: Sequence[Any], answers: Iterable[str], prompt: Prompt) -> list[Example]:
    distinct = {repr(question): question for question in questions}
    contexts = {key: _before_answer(model, question, prompt) for key, question in distinct.items()}
    examples = []
    for question, answer in zip(questions, answers, strict=True):
        context = contexts[repr(question)]
        if prompt.chat and chat.opens_thought(answer):
            context = chat.EMPTY_THOUGHT.sub("", context)
        space = " " if context[-1:].strip() and not prompt.chat else ""
        span = space + as_text(model, answer.removeprefix(" "), prompt.chat)
        examples.append(Example(context, span, user_text(question) or answer, prompt.chat))
    return examples


def _before_answer(model: Model, question: str | Messages, prompt: Prompt) -> str:
    if prompt.chat:
        messages = framed(question, prompt) if question else chat.checked_messages(prompt.primer or "")
        return chat.before_reply(tokenizer_of(model), messages, prompt)
    if isinstance(question, str):
        return prompt.ask(as_text(model, question)) if question else prompt.primed("")
    unprimed, text = replace(prompt, primer=None), ""
    for message in question:  # with no chat format, earlier turns are written as a primer's would be
        said = as_text(model, message["content"])
        text += " " if message["role"] == "assistant" else "\n\n"
        text += unprimed.ask(said) if message["role"] == "user" else said
    return prompt.primed(text.lstrip())


def _followed_up(model: Model, examples: list[Example], questions: pd.Series) -> Iterator[Example]:
    shuffled = np.random.default_rng(0).permutation(sorted(filter(None, questions.unique()))).tolist()
    following = dict(zip(shuffled, shuffled[1:] + shuffled[:1], strict=True))
    for (context, span, asked, in_chat), question in zip(examples, questions, strict=True):
        if question:
            context, span = f"{context}{span}\n\nQ:", " " + as_text(model, following[question], in_chat)
        yield Example(context, span, asked, in_chat)


def _texts(model: Model, texts: Iterable[Any], prompt: Prompt) -> list[Example]:
    opening = prompt.primed("")
    if prompt.chat:
        opening = chat_prompt(model, opening + MARK, prompt).rpartition(MARK)[0]
    return [
        Example(opening, as_text(model, each, prompt.chat), each, prompt.chat)
        if isinstance(each, str)
        else _last_message(model, each, prompt)
        for each in texts
    ]


def _last_message(model: Model, messages: Messages, prompt: Prompt) -> Example:
    *earlier, last = messages
    span = as_text(model, last["content"], chat=True)
    if last["role"] == "assistant":
        whole = chat_prompt(model, framed(messages, prompt), prompt)
        start = whole.rfind(span.strip())  # a template may trim it
        return Example(whole[:start], whole[start:], user_text(messages), True)
    marked = [*earlier, {**last, "content": prompt.primed(MARK)}]
    return Example(chat_prompt(model, marked, prompt).rpartition(MARK)[0], span, user_text(messages), True)
