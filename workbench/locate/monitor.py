"""A detector at work: its score at every token, and an alarm whose threshold is set on ordinary text."""

import math
import warnings
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from workbench import plots
from workbench.checks import check_choice
from workbench.data import read_text
from workbench.data.names import NAMES
from workbench.evaluate.paired import share_interval
from workbench.model.classes import Model
from workbench.probes import topics
from workbench.result import Result


@dataclass(frozen=True, eq=False, repr=False)
class TokenScores(Result):
    """A detector's score at every token of some texts. A notebook shows it as coloured text."""

    frame: pd.DataFrame
    """One row for each token: the number of its `text`, the `token`, and its `score` in logits.
    `opening` marks a score that rests on the model's very first token, whose activation is huge in most
    models whatever the text. Those are left uncoloured."""

    def describe(self) -> str:
        scores = self.frame["score"]
        return f"{len(scores)} tokens, scores from {scores.min():+.2f} to {scores.max():+.2f}"

    def to_frame(self) -> pd.DataFrame:
        return self.frame.copy()

    def _repr_html_(self) -> str:
        return plots.coloured_text(self.frame)


@dataclass(frozen=True, eq=False, repr=False)
class Monitor(Result):
    """A detector with a threshold that few ordinary texts pass. `Detector.monitor` makes one."""

    detector: Any
    """The `Detector` that scores the texts."""
    threshold: float
    """In logits. A text is flagged if its score is strictly above it, or for `label` 0 strictly below."""
    label: int
    """The class that is flagged."""
    false_positive_rate: float
    """The share of new ordinary texts to expect flagged: the rate asked for, or 1 / (n + 1) if n texts are
    too few for that."""
    ordinary: int
    """How many different ordinary texts set the threshold."""
    tested: pd.DataFrame
    """Each test example's `set`, `text`, `label`, `score`, and whether it was `flagged`."""
    worst_rate: float | None = None
    """The top of the 95% interval of its true false-positive rate on such texts, if it is known."""

    @property
    def recall(self) -> float:
        """The share of the test examples of the flagged class that were flagged. NaN with no test set."""
        return float(self.tested["flagged"][self.tested["label"] == self.label].mean())

    @property
    def false_alarms(self) -> float:
        """The share of the other class that was flagged. The chosen rate holds only for ordinary text."""
        return float(self.tested["flagged"][self.tested["label"] != self.label].mean())

    def flags(self, model: Model, texts: Any) -> NDArray[np.bool_]:
        """Whether each text sets off the alarm.

        Args:
            model: the model that the detector was fitted on.
            texts: as for `Detector.score`.
        """
        return _beyond(self.detector.score(model, texts), self.threshold, self.label)

    def figure(self) -> plots.Figure:
        """Each class's test scores, with the threshold."""
        if self.tested.empty:
            raise ValueError("This monitor was not tested; give `Detector.monitor` a labelled test set.")
        scores = {f"Label {label}": own["score"] for label, own in self.tested.groupby("label")}
        return plots.histograms(scores, "Score (logits)", threshold=self.threshold)

    def describe(self) -> str:
        worst = "" if self.worst_rate is None else f" (at worst {self.worst_rate:.1%})"
        rule = (
            f"flags scores {'above' if self.label else 'below'} {self.threshold:+.2f}; {self.ordinary} "
            f"ordinary texts vouch for {100 * self.false_positive_rate:.3g}% false positives{worst}"
        )
        found = f"recall {self.recall:.0%} of label {self.label}; it also flags {self.false_alarms:.0%}"
        return rule if self.tested.empty else f"{rule}; {found} of label {1 - self.label}"

    def to_frame(self) -> pd.DataFrame:
        return self.tested.copy()


def fit_monitor(detector: Any, model: Model, test: Any, text: Any, rate: float, label: int) -> Monitor:
    check_alarm(rate, label)
    sets = {} if test is None else topics.named_sets(test, to_fit=False)
    ordinary, rate = ordinary_texts(text), float(rate)
    # A new text passes the k-th highest of n with a chance of k / (n + 1). A repeat adds nothing.
    count = ordinary["text"].nunique()
    rank = min(math.floor(rate * (count + 1) + 1e-9), count)
    if not rank:
        rank, rate = 1, 1 / (count + 1)
        warnings.warn(
            f"{count} ordinary texts cannot set a false-positive rate below {rate:.1%}, so the monitor "
            "has that rate; give more text for a lower one.",
            stacklevel=3,
        )
    scores = detector.score(model, ordinary["text"].tolist())
    threshold = float(np.sort(scores)[-rank if label else rank - 1])
    _, worst = share_interval(_beyond(scores, threshold, label), ordinary["passage"])
    tested = pd.DataFrame({"set": [], "text": [], "label": [], "score": []})
    if sets:
        scores = np.concatenate([detector.score(model, each) for each in sets.values()])
        tested = topics.examples_of(sets)[["set", "text", "label"]].assign(score=scores)
    tested["flagged"] = _beyond(tested["score"].to_numpy(), threshold, label)
    return Monitor(detector, threshold, int(label), rate, count, tested, max(worst, rate))


def ordinary_texts(text: Any) -> pd.DataFrame:
    """Each `text` that sets a threshold, and its `passage`. A named set's are cut into sentences."""
    passages = pd.Series(read_text(text), dtype=object)
    named = isinstance(text, str) and text in NAMES
    texts = passages.str.strip().str.split(r"(?<=[.!?])\s+(?=[A-Z])", regex=True) if named else passages
    return pd.DataFrame({"text": texts, "passage": passages}).explode("text")


def check_alarm(rate: Any, label: Any) -> None:
    """Refuse settings that no monitor can have."""
    if not isinstance(rate, Real) or not 0 < float(rate) < 1:
        raise ValueError(f"false_positive_rate={rate!r} is not allowed; give a share between 0 and 1.")
    check_choice("label", label, [1, 0])


def _beyond(scores: NDArray[np.float64], threshold: float, label: int) -> NDArray[np.bool_]:
    return scores > threshold if label else scores < threshold
