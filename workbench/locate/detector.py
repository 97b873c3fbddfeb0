"""A probe that is used on new text: fitted on labelled sets, with its layer chosen on held-out ones."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from numbers import Real
from typing import Any, Unpack

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from einops import rearrange
from jaxtyping import Float
from numpy.typing import NDArray
from tokenizers.decoders import DecodeStream
from torch import Tensor

from workbench import plots
from workbench.checks import check_choice, check_count, check_seed, checked_layer
from workbench.data import Prompt, Shorthand
from workbench.geometry import Direction, at_site
from workbench.hooks import HeadShift
from workbench.locate.monitor import Monitor, TokenScores, fit_monitor
from workbench.model.classes import Model, check_model
from workbench.model.examples import text_rows
from workbench.model.identity import provenance
from workbench.model.rows import Row
from workbench.model.tokens import tokenizer_of
from workbench.origin import check_origin
from workbench.passes.capture import capture, site_shape
from workbench.probes import linear, luck, topics
from workbench.result import Result

TOKENS = 2  # a statement's last word and its full stop


@dataclass(frozen=True, eq=False, repr=False)
class Detector(Result):
    """A linear probe at one layer or head, which scores any text by itself. `fit_detector` makes one."""

    weight: Float[Tensor, " width"]
    """A text's score is `weight @ x + bias`, where x is its mean activation over its last `window` tokens."""
    bias: float
    """In logits."""
    layer: int
    """The block that is read, counted from 0."""
    head: int | None
    """The head in that block, or None at the other sites."""
    site: str
    """One of "resid", "heads", "attn" and "mlp"."""
    kind: str
    """One of "logistic", "mass-mean" and "ttpd"."""
    window: int
    """How many last tokens are averaged."""
    shape: list[int]
    """The site's layers, units in a layer, and their width."""
    separation: float
    """How far apart the training classes' means lie along `weight`, in the activations' units."""
    candidates: pd.DataFrame
    """Each `layer` and `head` that was tried, with its validation `accuracy`, `auc` and `loss`."""
    validation: pd.DataFrame
    """Each `set`'s `accuracy` and `auc` when held out. These rows chose the layer, so they flatter it."""
    provenance: dict[str, Any] = field(default_factory=dict)
    """The model, the data and the settings that made it."""
    _: KW_ONLY
    prompt: Prompt | None = None
    """The format that it reads texts in. None, as in a detector made by hand, is the plain one."""
    held_out: str = "groups"
    """What validation held out in turn: "groups" or "topics"."""
    luck: float | None = None
    """The validation accuracy that the same search exceeds on only 5% of shuffled labels, if it is known."""

    def score(self, model: Model, texts: Any) -> NDArray[np.float64]:
        """One logit for each text; above 0 means label 1. It does not depend on the other texts.

        Args:
            model: the model that the detector was fitted on.
            texts: a string, a conversation (its last message is scored), a list of either, a table with a
                column of texts, or a labelled set (each statement or answer is scored).
        """
        ends = self._read(model, texts, slice(-self.window, None))
        return np.array([logits.mean().item() for _, logits in ends])

    def tokens(self, model: Model, texts: Any) -> TokenScores:
        """A score at every token: that of the text if it ended there. A notebook shows it as coloured text.

        Args:
            model: the model that the detector was fitted on.
            texts: as for `score`.
        """
        tables = []
        for number, (row, logits) in enumerate(self._read(model, texts, slice(None))):
            scores = pd.Series(logits.numpy()).rolling(min(self.window, len(logits)), min_periods=1).mean()
            # A character of several tokens goes to the last of them.
            stream, backend = DecodeStream(), tokenizer_of(model).backend_tokenizer
            pieces = [stream.step(backend, token) or "" for token in row.ids[row.read.start :].tolist()]
            table = pd.DataFrame({"text": number, "token": pieces, "score": scores})
            tables.append(table.assign(opening=(row.read.start == 0) & (table.index < self.window)))
        return TokenScores(pd.concat(tables, ignore_index=True))

    def monitor(
        self,
        model: Model,
        test: topics.Sets | None = None,
        *,
        text: Any = "prose",
        false_positive_rate: float = 0.01,
        label: int = 1,
    ) -> Monitor:
        """Set a threshold on ordinary text, and measure the recall at it.

        Args:
            model: the model that the detector was fitted on.
            test: labelled sets that the detector was not fitted on. Without them there is no recall.
            text: ordinary text, as a list of strings, a path, or a name such as "prose". A named set's
                passages are cut into sentences.
            false_positive_rate: the share of ordinary texts that may be flagged, between 0 and 1. If the
                texts are too few to vouch for it, the monitor has the lowest rate that they can.
            label: the class to flag. For a truth detector, 0 flags false statements.
        """
        return fit_monitor(self, model, test, text, false_positive_rate, label)

    @property
    def accuracy(self) -> float:
        """The mean validation accuracy over the sets."""
        return float(self.validation["accuracy"].mean())

    @property
    def above_luck(self) -> bool | None:
        """Whether `accuracy` beats the luck level, or None if the detector has none."""
        return None if self.luck is None else self.accuracy > self.luck + luck.ROUNDING

    @property
    def direction(self) -> Direction | HeadShift:
        """The weight, at the length that carries one class's mean to the other's (Marks and Tegmark).

        A `Direction`, which has `.addition()` and `.ablation()`; at a head, a `HeadShift` of that head.
        """
        vector = self.separation * F.normalize(self.weight, dim=0)
        known = {"prompt": self.prompt, "provenance": self.provenance}
        return at_site(vector, self.site, self.layer, self.head, self.shape, **known)

    def figure(self) -> plots.Figure:
        """Validation accuracy by layer, with the chosen one marked."""
        return plots.validation_by_layer(self.candidates, self.layer)

    def describe(self) -> str:
        where = f"layer {self.layer}" + (f" ({self.site})" if self.head is None else f", head {self.head}")
        found = f"{self.kind} at {where}, validation accuracy {self.accuracy:.1%} on held-out {self.held_out}"
        if self.luck is None:
            return found
        side, doubt = ("above", "") if self.above_luck else ("at or under", ": it may be noise")
        return f"{found}, {side} the luck level of its search ({self.luck:.1%}){doubt}"

    def to_frame(self) -> pd.DataFrame:
        return self.validation.copy()

    def _read(self, model: Model, texts: Any, part: slice) -> list[tuple[Row, Float[Tensor, " token"]]]:
        """Each text's row, and the logits at a `part` of its tokens."""
        check_model(model)
        if list(site_shape(model, self.site)) != list(self.shape):
            raise ValueError("This detector comes from another model, of another shape; fit it again.")
        check_origin(self.provenance, model, "This detector")
        rows = [replace(row, read=row.read[part]) for row in text_rows(model, texts, self.prompt or Prompt())]
        unit, w, b = self.head or 0, self.weight.double(), self.bias
        logits = capture(model, rows, self.site, [self.layer], lambda x: x[:, 0, unit].double() @ w + b)
        return list(zip(rows, logits, strict=True))


def fit_detector(
    model: Model,
    data: topics.Sets,
    kind: str = "logistic",
    *,
    site: str = "resid",
    layer: int | None = None,
    head: int | None = None,
    tokens: int = TOKENS,
    c: float | None = None,
    prompt: Prompt | None = None,
    seed: int = 0,
    **shorthand: Unpack[Shorthand],
) -> Detector:
    """Fit a detector on all the data, at the layer that does best on data that was held out.

    With several sets, each topic is held out in turn; a set and its negations are one topic. With one
    topic, each of five folds of groups is. The result holds the accuracy that this search reaches by luck.

    Args:
        model: a TransformerLens model.
        data: statements or questions: one set, a list of them, or a dictionary of them by name.
        kind: "logistic", "mass-mean", or "ttpd", which needs English statements with and without negation.
        site: "resid" (a block's input), "heads", "attn" or "mlp".
        layer: the block to read, from the end if negative. By default it is chosen.
        head: the head to read, with `site="heads"`. By default it is chosen.
        tokens: a text is the mean of its activations at this many last tokens.
        c: the inverse strength of the penalty on standardised weights, as scikit-learn's C, from 1e-6 to
            1e6. By default layers are compared at 0.01, and it is then chosen from 0.001, 0.01, 0.1 and 1.
        prompt: the format of the texts, which the detector remembers. By default a statement is bare.
        seed: shuffles the groups into folds.
        **shorthand: `primer=`, `chat=` or `system=`, which set those fields of `prompt`.
    """
    check_model(model)
    kind, prompt, shape = checked_kind(kind, c), Prompt.of(prompt, **shorthand), site_shape(model, site)
    check_count("tokens", tokens)
    check_seed(seed)
    layers = range(shape[0]) if layer is None else [checked_layer(layer, shape[0])]
    if head is not None:
        if site != "heads":
            raise ValueError(f"The site {site!r} has no heads; leave head= out, or pass site='heads'.")
        check_count("head", head, least=0, most=shape[1] - 1)
    sets = topics.named_sets(data)
    examples = topics.examples_of(sets)
    parts = topics.held_out(examples, seed)
    topics.check_parts(examples, parts, kind, "the data")

    rows = [row for each in sets.values() for row in text_rows(model, each, prompt)]
    x = pooled_activations(model, rows, site, layers, tokens)
    units = pd.DataFrame([(at, unit) for at in layers for unit in range(shape[1])], columns=["layer", "head"])
    if head is not None:
        x, units = x[head :: shape[1]], units[head :: shape[1]].reset_index(drop=True)
    best, c, candidates, validation, level = linear.choose(kind, x, examples, parts, c, seed)
    weight, bias = linear.fit(kind, x[best, None], examples, c)
    true = linear.marks(examples)[0]
    settings = {"kind": kind, "site": site, "tokens": int(tokens), "c": c, "seed": seed, **prompt.record()}
    held_out = "topics" if examples["topic"].nunique() > 1 else "groups"
    return Detector(
        weight[0],
        bias.item(),
        layer=int(units["layer"][best]),
        head=int(units["head"][best]) if site == "heads" else None,
        site=site,
        kind=kind,
        window=int(tokens),
        shape=list(shape),
        separation=float((x[best, true].mean(0) - x[best, ~true].mean(0)) @ F.normalize(weight)[0]),
        candidates=(units if site == "heads" else units[["layer"]]).join(candidates),
        validation=validation,
        provenance=provenance(model, **settings, held_out=held_out) | topics.record_of(sets),
        prompt=prompt,
        held_out=held_out,
        luck=level,
    )


def pooled_activations(
    model: Model, rows: Sequence[Row], site: str, layers: Sequence[int], tokens: int
) -> Tensor:
    """[unit, example, width]: each row's mean activation over its last tokens, from one pass."""
    ends = [replace(row, read=row.read[-tokens:]) for row in rows]
    found = capture(model, ends, site, layers, lambda values: values.float().mean(dim=0))
    return rearrange(torch.stack(found, dim=2), "layer unit example width -> (layer unit) example width")


def checked_kind(kind: Any, c: Any = None) -> str:
    """The kind's own spelling. An unknown kind, or a penalty out of range, is refused."""
    name = str(kind).lower().replace("_", "-")
    check_choice("kind", name, linear.KINDS)
    if c is not None and not (isinstance(c, Real) and 1e-6 <= float(c) <= 1e6):
        raise ValueError(f"c={c!r} is not allowed; give a number from 1e-6 to 1e6, such as 0.01.")
    return name
