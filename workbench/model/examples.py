"""Lower questions and statements to one shape: a context, a span to read, a label and a group."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from workbench.data import Prompt, Questions, Statements
from workbench.model.chat import Messages, framed, warn_of_control_tokens
from workbench.model.classes import Model
from workbench.model.rows import Row
from workbench.model.tokens import chat_prompt, in_chat, listed, span_rows, tokenizer_of

MARK = "\0"  # stands for a message, to find where the template puts it


def lower(
    model: Model, data: Questions | Statements, prompt: Prompt, *, follow_up: bool = False
) -> tuple[pd.DataFrame, list[Row]]:
    """A table of examples (id, group, label, context, text), and their rows of tokens.

    Args:
        model: a TransformerLens model.
        data: questions or statements. Where a question is "", its answers are read as whole texts, or in
            chat as replies to an empty message. In chat, a statement is the user's message.
        prompt: their format.
        follow_up: the span is another question that comes after the answer: the papers' `endq` format.
    """
    if not isinstance(data, Questions | Statements):
        raise ValueError(
            f"Got a {type(data).__name__}; read it with wb.read_questions or wb.read_statements."
        )
    if not len(data):
        raise ValueError("The data set is empty; give at least one question or statement.")
    frame, chat = data.frame, prompt.chat
    if isinstance(data, Statements):
        texts = spans = frame.statement.tolist()
        contexts = [_before_statement(model, prompt)] * len(frame)
    else:
        prompts = {text: _before_answer(model, text, prompt) for text in frame.question.unique()}
        contexts, texts = [prompts[text] for text in frame.question], frame.answer.tolist()
        spans = [
            (" " if context[-1:].strip() and not chat else "") + text.removeprefix(" ")
            for context, text in zip(contexts, texts, strict=True)
        ]
        if follow_up:
            shuffled = np.random.default_rng(0).permutation(sorted(filter(None, prompts))).tolist()
            following = dict(zip(shuffled, shuffled[1:] + shuffled[:1], strict=True))
            for row, text in enumerate(frame.question):
                if text:
                    contexts[row], spans[row] = f"{contexts[row]}{spans[row]}\n\nQ:", f" {following[text]}"
    if chat:
        warn_of_control_tokens(tokenizer_of(model), texts)
    examples = frame[["id", "group", "label"]].assign(context=contexts, text=texts)
    asked = frame.question if isinstance(data, Questions) else texts
    rows = span_rows(model, contexts, spans, chat=chat)
    return examples, [
        replace(row, asked=own or text) for row, own, text in zip(rows, asked, texts, strict=True)
    ]


def _before_answer(model: Model, question: str, prompt: Prompt) -> str:
    if prompt.chat:
        return chat_prompt(model, prompt.ask(question) if question else prompt.primer or "", prompt)
    return prompt.ask(question) if question else prompt.primed("")


def _before_statement(model: Model, prompt: Prompt) -> str:
    opening = prompt.primed("")
    return chat_prompt(model, opening + MARK, prompt).rpartition(MARK)[0] if prompt.chat else opening


def scored_rows(model: Model, questions: Questions, prompt: Prompt) -> list[Row]:
    """Rows that read the positions which predict each answer.

    Args:
        model: a TransformerLens model.
        questions: with their answers. With no question, primer or BOS before it, a first token has no score.
        prompt: their format.
    """
    examples, rows = lower(model, questions, prompt)
    if unscored := [text for text, row in zip(examples["text"], rows, strict=True) if not row.read]:
        raise ValueError(
            f"The text {unscored[0]!r} is one token with nothing before it, so it has no probability; "
            "give it a question or a primer."
        )
    return rows


def own_tokens(row: Row) -> Row:
    """Read the span's own tokens, not the ones that predict them.

    Args:
        row: from `lower` or `span_rows`.
    """
    return replace(row, read=range(row.last_prompt + 1, len(row.ids)))


def text_rows(model: Model, data: Any, prompt: Prompt) -> list[Row]:
    """Rows that read every token of each answer, statement or text.

    Args:
        model: a TransformerLens model.
        data: questions, statements, or texts and conversations with no label. A text is read as a statement,
            and of a conversation the last message is read.
        prompt: their format.
    """
    if isinstance(data, Questions | Statements):
        return [own_tokens(row) for row in lower(model, data, prompt)[1]]
    if not (texts := listed(data)):
        raise ValueError("The data set is empty; give at least one text.")
    opening = _before_statement(model, prompt)
    split = [
        (opening, each) if isinstance(each, str) else _last_message(model, each, prompt) for each in texts
    ]
    rows: dict[int, Row] = {}
    for chat in {in_chat(each, prompt) for each in texts}:
        numbers = [number for number, each in enumerate(texts) if in_chat(each, prompt) == chat]
        contexts, spans = zip(*(split[number] for number in numbers), strict=True)
        if chat:
            warn_of_control_tokens(tokenizer_of(model), spans)
        rows.update(zip(numbers, span_rows(model, contexts, spans, chat=chat), strict=True))
    return [own_tokens(rows[number]) for number in range(len(texts))]


def _last_message(model: Model, messages: Messages, prompt: Prompt) -> tuple[str, str]:
    """The conversation in its template up to the last message's text, and that text."""
    *earlier, last = messages
    if last["role"] == "assistant":
        whole = chat_prompt(model, framed(messages, prompt), prompt)
        start = whole.rfind(last["content"].strip())  # a template may trim it
        return whole[:start], whole[start:]
    marked = [*earlier, {**last, "content": prompt.primed(MARK)}]
    return chat_prompt(model, marked, prompt).rpartition(MARK)[0], last["content"]
