"""What `explain` returns, and its view in a notebook, where tokens and texts stay text."""

from dataclasses import dataclass
from html import escape
from typing import Any

import pandas as pd
from jaxtyping import Float
from torch import Tensor

from workbench import plots
from workbench.data.prompt import Prompted
from workbench.plots.reading import attention_html

SHOWN_TEXTS = 5
TOKEN = "white-space: pre; border-radius: 3px; margin-right: 3px; padding: 0 2px"
CELL = '<td style="text-align: left">{}</td>'
BLUE, ORANGE = "0, 114, 178", "213, 94, 0"


@dataclass(frozen=True, eq=False, repr=False)
class Explanation(Prompted):
    """The tokens that something promotes and suppresses, the texts that it responds to, and its attention."""

    subject: str
    """What was explained, and how it was applied."""
    tokens: pd.DataFrame
    """The most promoted and most suppressed tokens: `token`, its mean `change` of log-probability in nats,
    and whether the `source` is the "subject" or the "random" direction of the same size."""
    kl: float
    """How far the subject moves the next token's distribution, in nats per token."""
    random_kl: float
    """The same for the random direction."""
    texts: pd.DataFrame
    """Each `text` with its `projection` and any `label`, highest first. Empty if there is no direction."""
    attention: Float[Tensor, "query key"] | None
    """For a head, its attention on the whole example."""
    attention_tokens: list[str]
    """The example's tokens."""
    provenance: dict[str, Any]
    """The model and the settings."""

    @property
    def promoted(self) -> list[str]:
        """The tokens that gain most, best first."""
        return self.tokens.query("source == 'subject' and change > 0")["token"].tolist()

    @property
    def suppressed(self) -> list[str]:
        """The tokens that lose most, worst first."""
        return self.tokens.query("source == 'subject' and change < 0")["token"].tolist()[::-1]

    def figure(self) -> plots.Figure:
        """The tokens' changes as bars, beside the random direction's, and under them a head's attention."""
        attention = None if self.attention is None else self.attention.numpy()
        return plots.token_changes(self.tokens, self.subject, attention, self.attention_tokens)

    def to_frame(self) -> pd.DataFrame:
        """The `tokens` table."""
        return self.tokens.copy()

    def describe(self) -> str:
        up, down = (", ".join(map(repr, own[:3])) or "nothing" for own in (self.promoted, self.suppressed))
        sizes = f"KL {self.kl:.3g}, and {self.random_kl:.3g} for a random direction of the same size"
        return f"{self.subject} promotes {up} and suppresses {down}; {sizes}"

    def _repr_html_(self) -> str:
        """The tokens beside the random direction's, the texts at both ends, and a head's attention."""
        largest = self.tokens["change"].abs().max()

        def tokens(source: str, sign: int) -> str:
            own = self.tokens[(self.tokens["source"] == source) & (sign * self.tokens["change"] > 0)][::sign]
            shown = [
                _token(token, BLUE if sign > 0 else ORANGE, abs(change) / largest, f"{change:+.2g} nats")
                for token, change in zip(own["token"], own["change"], strict=True)
            ]
            return "".join(shown) or "nothing"

        rows = [
            ["", f"<b>{escape(self.subject)}</b>", "<b>A random direction of the same size</b>"],
            ["Promotes", tokens("subject", 1), tokens("random", 1)],
            ["Suppresses", tokens("subject", -1), tokens("random", -1)],
            ["KL, in nats", f"{self.kl:.3g}", f"{self.random_kl:.3g}"],
        ]
        parts = [_table(rows)]
        count = min(SHOWN_TEXTS, (len(self.texts) + 1) // 2)
        for title, texts in [("highest", self.texts[:count]), ("lowest", self.texts[count:][::-1][:count])]:
            if len(texts):
                parts.append(f"<p><b>Texts that project {title}</b></p>{_texts(texts)}")
        if self.attention is not None:
            parts.append(attention_html({"Attention": self.attention.numpy()}, self.attention_tokens))
        # Without these classes, notebooks typeset users' dollar signs as mathematics.
        return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def _token(token: str, colour: str, strength: float, hover: str) -> str:
    style = f"{TOKEN}; background: rgba({colour}, {0.06 + 0.5 * strength:.2f})"
    text = escape(token.replace("\n", "\\n"))
    return f'<span style="{style}" title="{hover}">{text}</span><wbr>'


def _texts(texts: pd.DataFrame) -> str:
    labels = texts["label"].map({1: "true", 0: "false"}) if "label" in texts else [""] * len(texts)
    cells = zip(texts["projection"], labels, texts["text"], strict=True)
    return _table([[f"{value:+.3g}", label, escape(text)] for value, label, text in cells])


def _table(rows: list[list[str]]) -> str:
    lines = ("<tr>" + "".join(map(CELL.format, row)) + "</tr>" for row in rows)
    return f"<table>{''.join(lines)}</table>"
