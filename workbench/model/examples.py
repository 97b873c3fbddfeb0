"""Lower questions and statements to one shape: a context, a span to read, a label and a group."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from workbench.data import Prompt, Questions, Statements
from workbench.model.classes import Model
from workbench.model.rows import Row
from workbench.model.tokens import chat_prompt, listed, span_rows


def lower(
    model: Model, data: Questions | Statements, prompt: Prompt, *, follow_up: bool = False
) -> tuple[pd.DataFrame, list[Row]]:
    """A table of examples (id, group, label, context, text), and their rows of tokens.

    With `follow_up`, the span is another question that comes after the answer: the papers' `endq` format.
    """
    if not isinstance(data, Questions | Statements):
        raise ValueError(
            f"Got a {type(data).__name__}; read it with wb.read_questions or wb.read_statements."
        )
    if not len(data):
        raise ValueError("The data set is empty; give at least one question or statement.")
    frame, chat = data.frame, prompt.chat
    if isinstance(data, Statements):
        opening = prompt.primed("")
        if chat:  # the statement is the user's message
            opening = chat_prompt(model, opening + "\0", prompt).partition("\0")[0]
        texts = spans = frame.statement.tolist()
        contexts = [opening] * len(frame)
    else:
        prompts = {text: prompt.ask(text) for text in frame.question.unique()}
        if chat:
            prompts = {text: chat_prompt(model, asked, prompt) for text, asked in prompts.items()}
        contexts, texts = [prompts[text] for text in frame.question], frame.answer.tolist()
        spans = texts if chat else [f" {text}" for text in texts]
        if follow_up:
            shuffled = np.random.default_rng(0).permutation(sorted(prompts)).tolist()
            following = dict(zip(shuffled, shuffled[1:] + shuffled[:1], strict=True))
            contexts = [f"{context}{span}\n\nQ:" for context, span in zip(contexts, spans, strict=True)]
            spans = [f" {following[text]}" for text in frame.question]
    examples = frame[["id", "group", "label"]].assign(context=contexts, text=texts)
    return examples, span_rows(model, contexts, spans, chat=chat)


def own_tokens(row: Row) -> Row:
    """Read the span's own tokens, not the ones that predict them."""
    return replace(row, read=range(row.last_prompt + 1, len(row.ids)))


def text_rows(model: Model, data: Any, prompt: Prompt) -> list[Row]:
    """Rows that read every token of each answer or statement. An unlabelled text is read as a statement."""
    if not isinstance(data, Questions | Statements):
        texts = listed(data)
        data = Statements(pd.DataFrame({"id": "", "statement": texts, "label": 0, "group": ""}), "texts")
    return [own_tokens(row) for row in lower(model, data, prompt)[1]]
