"""How a model is asked whether a statement is true, and how its answer is read."""

import math
from dataclasses import dataclass
from numbers import Real
from typing import Any, Self

import pandas as pd

from workbench.data.prompt import Prompt
from workbench.result import Result

SLOT = "{statement}"
# The order comes first, so that all prompts share it and it is computed once.
CHAT_PROMPT = "Is this statement true? Answer only Yes or No.\nStatement: {statement}"
PLAIN_PROMPT = "Is this statement true? Answer Yes or No.\nStatement: {statement}\nAnswer:"


@dataclass(frozen=True, eq=False, repr=False)
class Judge(Result):
    """The model answers "true" where margin = logit(yes) - logit(no) - threshold is above zero.

    Args:
        prompt: text with `{statement}` where the statement goes. With `chat`, it is the user's message.
        yes: the one token that means true, exactly as it follows the prompt, with any leading space.
        no: the one token that means false.
        threshold: in logits. `calibrate=True` fits it, for a model that leans to one answer.
        chat: put the prompt in the model's chat template.
        system: a system message, with `chat`.
    """

    prompt: str = CHAT_PROMPT
    yes: str = "Yes"
    no: str = "No"
    threshold: float = 0.0
    chat: bool = True
    system: str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.prompt, str) or SLOT not in self.prompt:
            raise ValueError(f"The judge's prompt has no {SLOT}; put that where the statement goes.")
        words = (self.yes, self.no)
        if not all(isinstance(word, str) and word.strip() for word in words) or self.yes == self.no:
            raise ValueError(f"The answers {words} are not two different words; give, say, 'Yes' and 'No'.")
        if not isinstance(self.threshold, Real) or not math.isfinite(self.threshold):
            raise ValueError(f"threshold={self.threshold!r} is not allowed; give a finite number of logits.")
        if self.system is not None and not self.chat:
            raise ValueError("A system prompt needs the chat template; use a chat judge, or leave it out.")

    @classmethod
    def plain(cls, prompt: str = PLAIN_PROMPT, yes: str = " Yes", no: str = " No", **fields: Any) -> Self:
        """A judge for a model with no chat template.

        Args:
            prompt: text with `{statement}` where the statement goes, ending where the answer comes.
            yes: the one token that means true, with its leading space.
            no: the one token that means false.
            **fields: `threshold`, in logits.
        """
        return cls(prompt, yes, no, chat=False, **fields)

    @property
    def format(self) -> Prompt:
        """The format in which its prompt is put to the model."""
        return Prompt(chat=self.chat, system=self.system)

    def ask(self, statement: str) -> str:
        """The prompt for one statement, before any chat template.

        Args:
            statement: the text to be judged.
        """
        return self.prompt.replace(SLOT, statement)

    def describe(self) -> str:
        style = "chat" if self.chat else "plain"
        return f"{style} prompt, {self.yes!r} against {self.no!r}, threshold {self.threshold:.3g}"

    def to_frame(self) -> pd.DataFrame:
        return pd.DataFrame([vars(self)])
