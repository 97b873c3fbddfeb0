"""Questions, statements and ordinary text: their readers, their splits and the built-in sets."""

from workbench.data.check import check as check
from workbench.data.prompt import Prompt as Prompt
from workbench.data.prompt import Shorthand as Shorthand
from workbench.data.questions import read_questions as read_questions
from workbench.data.sets import Questions as Questions
from workbench.data.sets import Statements as Statements
from workbench.data.splits import split_groups as split_groups
from workbench.data.statements import read_statements as read_statements
from workbench.data.text import read_primer as read_primer
from workbench.data.text import read_text as read_text
