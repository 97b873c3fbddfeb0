"""Questions, statements and ordinary text: their readers, their splits and the built-in sets."""

from workbench.data.check import DataCheck, check
from workbench.data.prompt import Prompt, Shorthand
from workbench.data.questions import read_questions
from workbench.data.sets import Questions, Statements
from workbench.data.splits import split_groups
from workbench.data.statements import read_statements
from workbench.data.text import read_primer, read_text

__all__ = [
    "DataCheck",
    "Prompt",
    "Questions",
    "Shorthand",
    "Statements",
    "check",
    "read_primer",
    "read_questions",
    "read_statements",
    "read_text",
    "split_groups",
]
