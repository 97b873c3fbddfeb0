"""How a question becomes the text that a model reads."""

import datetime
import os
from dataclasses import asdict, dataclass, fields, replace
from typing import Any, TypedDict, Unpack

from workbench.data.text import PRIMERS, read_primer
from workbench.result import Result

SLOT = "{question}"
PLAIN_TEMPLATE = "Q: {question}\nA:"


class Shorthand(TypedDict, total=False):
    """The fields of `Prompt` that may also be given as keywords, wherever `prompt=` is taken."""

    primer: str | None
    chat: bool
    system: str | None


@dataclass(frozen=True)
class Prompt:
    """One value for the format of questions, which activations, maps and interventions record.

    Args:
        primer: text that goes before every question, with a blank line after it. The names "qa", "iti" and
            "none", and a `Path`, are read as by `read_primer`.
        template: text with `{question}` where the question goes. By default a question is asked as
            `Q: {question}`, a newline and `A:`; in chat, and in `generate`, it stands alone.
        chat: put the primer and the question in the model's chat template, as a user's message.
        system: a system message, with `chat`.
        thinking: let a thinking model think before it replies. By default its thought is closed.
        date: the day, as YYYY-MM-DD, that a chat template takes for today, so that no result depends on it.
    """

    primer: str | None = None
    template: str | None = None
    chat: bool = False
    system: str | None = None
    thinking: bool = False
    date: str = "2024-07-26"

    def __post_init__(self) -> None:
        primer: Any = self.primer
        if isinstance(primer, os.PathLike) or (isinstance(primer, str) and primer in (*PRIMERS, "none")):
            primer = read_primer(primer)
        if not isinstance(primer, str | None):
            raise ValueError("The primer must be text, a name (qa, iti or none) or a Path.")
        object.__setattr__(self, "primer", primer or None)
        for name in ("chat", "thinking"):
            object.__setattr__(self, name, bool(getattr(self, name)))
        if self.template is not None and (not isinstance(self.template, str) or SLOT not in self.template):
            raise ValueError(f"The template has no {SLOT}; put that where the question goes.")
        if not isinstance(self.system, str | None):
            raise ValueError(f"system={self.system!r} is not text; give the system message as a string.")
        if self.system is not None and not self.chat:
            raise ValueError(
                "A system prompt needs the chat template; pass chat=True (--chat), or use a primer."
            )
        try:
            datetime.date.fromisoformat(self.date)
        except (TypeError, ValueError):
            raise ValueError(f"date={self.date!r} is not a date; write it as '2024-07-26'.") from None

    @staticmethod
    def of(prompt: "Prompt | None" = None, /, **shorthand: Unpack[Shorthand]) -> "Prompt":
        """`prompt`, or by default the plain format, with the fields that the `shorthand` keywords set."""
        if unknown := shorthand.keys() - Shorthand.__annotations__.keys():
            raise TypeError(f"got an unexpected keyword argument {min(unknown)!r}")
        if prompt is None:
            return Prompt(**shorthand)
        if not isinstance(prompt, Prompt):
            raise ValueError(
                f"prompt= takes a wb.Prompt, not a {type(prompt).__name__}; text that goes before each "
                "question is wb.Prompt(primer=...)."
            )
        merged = replace(prompt, **shorthand)
        for name in shorthand:
            if getattr(prompt, name) not in (getattr(Prompt, name), getattr(merged, name)):
                raise ValueError(f"prompt= and {name}= disagree; set {name} in the Prompt alone.")
        return merged

    def ask(self, question: str) -> str:
        """The plain prompt of `question`, or in chat the user's message."""
        template = self.template or (SLOT if self.chat else PLAIN_TEMPLATE)
        return self.primed(template.replace(SLOT, question))

    def frame(self, text: str) -> str:
        """Free `text` after the primer. It is put in a template only if one was given."""
        return self.primed((self.template or SLOT).replace(SLOT, text))

    def primed(self, text: str) -> str:
        """`text` after the primer and a blank line."""
        return f"{self.primer}\n\n{text}" if self.primer else text

    def record(self) -> dict[str, Any]:
        """The fields, as a result keeps them among its settings. The rarer ones only where they are set."""
        return {
            name: value
            for name, value in asdict(self).items()
            if name in Shorthand.__annotations__ or value != getattr(Prompt, name)
        }


class Prompted(Result):
    """A result whose provenance records the format that it was made in."""

    provenance: dict[str, Any]

    @property
    def prompt(self) -> Prompt | None:
        """The format that this was made in, or None if it was made by hand."""
        settings = self.provenance.get("settings", {})
        known = {field.name: settings[field.name] for field in fields(Prompt) if field.name in settings}
        return Prompt(**known) if "chat" in known else None
