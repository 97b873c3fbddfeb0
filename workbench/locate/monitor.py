"""A detector at work: its score at every token, and an alarm whose threshold is set on ordinary text."""

import math
import re
import warnings
from dataclasses import dataclass
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from workbench.data import read_text
from workbench.data.names import NAMES
from workbench.model.classes import Model
from workbench.probes import topics
from workbench.result import Result

if TYPE_CHECKING:
    from workbench.locate.detector import Detector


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
        from workbench.plots.detection import coloured_text

        return coloured_text(self.frame)


@dataclass(frozen=True, eq=False, repr=False)
class Monitor(Result):
    """A detector with a threshold that few ordinary texts pass. `Detector.monitor` makes one."""

    detector: "Detector"
    """What scores the texts."""
    threshold: float
    """In logits. A text is flagged if its score is strictly above it, or for `label` 0 strictly below."""
    label: int
    """The class that is flagged."""
    false_positive_rate: float
    """The share of ordinary texts that it was allowed to flag."""
    ordinary: int
    """How many ordinary texts set the threshold."""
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

    def describe(self) -> str:
        rule = (
            f"flags scores {'above' if self.label else 'below'} {self.threshold:+.2f}, set for "
            f"{100 * self.false_positive_rate:g}% false positives on {self.ordinary} ordinary texts"
        )
        found = f"recall {self.recall:.0%} of label {self.label}; it also flags {self.false_alarms:.0%}"
        return rule if self.tested.empty else f"{rule}; {found} of label {1 - self.label}"

    def to_frame(self) -> pd.DataFrame:
        return self.tested.copy()


def fit_monitor(
    detector: "Detector", model: Model, test: topics.Sets | None, text: Any, rate: float, label: int
) -> Monitor:
    """The work of `Detector.monitor`.

    Args:
        detector: what scores the texts.
        model: the model that it was fitted on.
        test: labelled sets on which to measure the recall, or None.
        text: ordinary text, as for `ordinary_texts`.
        rate: the share of ordinary texts that may be flagged.
        label: the class to flag, 1 or 0.
    """
    check_alarm(rate, label)
    sets, texts = {} if test is None else topics.named_sets(test, to_fit=False), ordinary_texts(text)
    # A new ordinary text passes the k-th highest of n with a chance of k / (n + 1).
    rank = min(math.floor(rate * (len(texts) + 1) + 1e-9), len(texts))
    if not rank:
        warnings.warn(
            f"{len(texts)} ordinary texts cannot set a false-positive rate below {1 / (len(texts) + 1):.1%}, "
            "so the most extreme of them is the threshold; give more text, or a higher rate.",
            stacklevel=3,
        )
    ranked = np.sort(detector.score(model, texts))
    threshold = float((ranked[::-1] if label else ranked)[max(rank, 1) - 1])
    tested = pd.DataFrame({"set": [], "text": [], "label": [], "score": []})
    if sets:
        scores = np.concatenate([detector.score(model, each) for each in sets.values()])
        tested = topics.examples_of(sets)[["set", "text", "label"]].assign(score=scores)
    tested["flagged"] = _beyond(tested["score"].to_numpy(), threshold, label)
    return Monitor(detector, threshold, int(label), float(rate), len(texts), tested)


def ordinary_texts(text: Any) -> list[str]:
    """The texts that set a threshold. A named set has long passages, so they are cut into sentences.

    Args:
        text: a list of strings, a path, or a name such as "prose".
    """
    texts = read_text(text)
    if isinstance(text, str) and text in NAMES:
        return [sentence for each in texts for sentence in re.split(r"(?<=[.!?])\s+(?=[A-Z])", each.strip())]
    return texts


def check_alarm(rate: Any, label: Any) -> None:
    """Refuse settings that no monitor can have.

    Args:
        rate: the false-positive rate.
        label: the class to flag.
    """
    if not isinstance(rate, Real) or not 0 < float(rate) < 1:
        raise ValueError(f"false_positive_rate={rate!r} is not allowed; give a share between 0 and 1.")
    if label not in (0, 1):
        raise ValueError(f"label={label!r} is not a class; give 1 or 0.")


def _beyond(scores: NDArray[np.float64], threshold: float, label: int) -> NDArray[np.bool_]:
    return scores > threshold if label else scores < threshold
