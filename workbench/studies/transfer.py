"""Train a probe on each set and test it on every set, at every layer, from one pass of the model."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from numpy.typing import NDArray
from torch import Tensor

from workbench.checks import check_seed, checked_layer
from workbench.data import Prompt, Shorthand, Statements
from workbench.data.prompt import Prompted
from workbench.data.wording import wording_logits
from workbench.evaluate.paired import auc_z
from workbench.hooks import site_name
from workbench.locate.detector import checked_kind
from workbench.model.classes import Model, check_model
from workbench.model.examples import text_rows
from workbench.model.identity import provenance
from workbench.model.rows import Row
from workbench.passes.capture import site_shape
from workbench.passes.run import check_finite, read, read_logprobs, retry_on_oom
from workbench.probes import linear, topics
from workbench.probes.linear import Features
from workbench.studies.transfer_verdict import findings, with_outcomes

if TYPE_CHECKING:
    import plotly.graph_objects as go


@dataclass(frozen=True, eq=False, repr=False)
class Transfer(Prompted):
    """How a probe of each set does on every set, layer by layer. `transfer` makes one."""

    table: pd.DataFrame
    """A row for each `train` set, `test` set and `layer` (and `head`, at the heads), with the probe's
    `accuracy`, `auc` and `outcome`, the wording model's `wording_accuracy` and `wording_auc`, and the
    `logprob_auc` of the model's own log-probability of the texts."""
    layer: int
    """The layer that is shown by default: where probes do best on held-out rows of their own sets."""
    head: int | None
    """The head that is shown, or None at the other sites."""
    layers: int
    """How many the model has."""
    points: pd.DataFrame
    """Each example's `set`, `text`, `label`, `negated` and `logprob`, and its place at that layer: `pc1` and
    `pc2`, and where there are negations, `truth` and `polarity`."""
    provenance: dict[str, Any] = field(default_factory=dict)
    """The model, the data and the settings that made it."""

    def at(self, layer: int | None = None) -> pd.DataFrame:
        """The matrix at one layer, with a row for each pair of sets. At the heads, the layer's best head's.

        Args:
            layer: the block, from the end if negative. By default the one that is shown.
        """
        layer = self.layer if layer is None else checked_layer(layer, self.layers)
        return self._by_layer().query(f"layer == {layer}").reset_index(drop=True)

    @property
    def verdict(self) -> str:
        """The findings in plain sentences, one to a line."""
        return "\n".join(findings(self.at(), self._by_layer()))

    def figure(self, layer: int | None = None, measure: str = "auc") -> "go.Figure":
        """The matrix, with the wording model and the log-probability beside it.

        Args:
            layer: the block, from the end if negative. By default the one that is shown.
            measure: "auc" or "accuracy".
        """
        from workbench.plots.detection import transfer_matrix

        return transfer_matrix(self.at(layer), measure)

    def curves(self, train: str | None = None, measure: str = "auc") -> "go.Figure":
        """One probe on every set, layer by layer.

        Args:
            train: the name of the set that it was fitted on. By default the first.
            measure: "auc" or "accuracy".
        """
        from workbench.plots.detection import transfer_by_layer

        return transfer_by_layer(self._by_layer(), train, measure)

    def plane(self, kind: str | None = None) -> "go.Figure":
        """Every example in two dimensions, with its text on hover.

        Args:
            kind: "pca", or "truth" for the truth-polarity plane, the default where there are negations.
        """
        from workbench.plots.detection import plane

        return plane(self.points, kind)

    def describe(self) -> str:
        cells = self.at()
        own, count = cells["train"] == cells["test"], (cells["outcome"] == "inverted").sum()
        where = f"layer {self.layer}" + ("" if self.head is None else f", head {self.head}")
        across = "" if own.all() else f" and {cells['auc'][~own].mean():.2f} across"
        inverted = f", {count} of {(~own).sum()} pairs inverted" if count else ""
        return (
            f"{own.sum()} sets at {where}: AUC {cells['auc'][own].mean():.2f} within a set{across}{inverted}"
        )

    def to_frame(self) -> pd.DataFrame:
        return self.table.copy()

    def _by_layer(self) -> pd.DataFrame:
        if self.head is None:
            return self.table
        best = _own_figures(self.table, ["layer", "head"]).drop_duplicates("layer")
        return self.table.merge(best[["layer", "head"]])


def transfer(
    model: Model,
    sets: topics.Sets,
    kind: str = "logistic",
    *,
    site: str = "resid",
    c: float = 0.1,
    prompt: Prompt | None = None,
    seed: int = 0,
    **shorthand: Unpack[Shorthand],
) -> Transfer:
    """Fit a probe to the last token of each set's texts, and test it on every set, at every layer.

    Groups are dealt into five folds that all sets share, and a row is scored by probes fitted on the other
    four. So no probe meets its own training rows, nor their negations.

    Args:
        model: a TransformerLens model.
        sets: statements or questions: a dictionary of sets by name, or a list. One set is divided by its
            `category` column.
        kind: "logistic", "mass-mean" or "ttpd", which needs both polarities in every set.
        site: "resid" (a block's input), "heads", "attn" or "mlp".
        c: the inverse strength of the penalty on standardised weights, as scikit-learn's C, from 1e-6 to 1e6.
        prompt: the format of the texts. By default a statement is bare.
        seed: shuffles the groups into folds.
        **shorthand: `primer=`, `chat=` or `system=`, which set those fields of `prompt`.
    """
    check_model(model)
    kind, prompt = checked_kind(kind, np.nan if c is None else c), Prompt.of(prompt, **shorthand)
    layers, units, _ = site_shape(model, site)
    check_seed(seed)
    named = topics.named_sets(topics.by_category(sets) if isinstance(sets, topics.Labelled) else sets)
    examples = topics.examples_of(named)
    fold, parts = topics.folds_of(examples, seed), topics.each_set_against_all(examples, seed, kind)

    rows = [row for each in named.values() for row in text_rows(model, each, prompt)]
    x, logprob = last_token_and_logprob(model, rows, site)
    labels, cells = examples["label"].to_numpy(int), []
    places = {"layer": np.arange(layers).repeat(units)}
    places |= {"head": np.tile(np.arange(units), layers)} if site == "heads" else {}
    for train, own_parts in parts.items():
        scores, wording = linear.cross_scores(kind, x, examples, c, own_parts), _wording(examples, own_parts)
        for test, at in examples.groupby("set", sort=False).indices.items():
            beside = linear.measures(torch.stack([wording[at], logprob[at]]), labels[at])
            rivals = {f"wording_{name}": values[0] for name, values in beside.items()}
            cell = {"train": train, "test": test, **places, **linear.measures(scores[:, at], labels[at])}
            z = auc_z(scores[:, at].numpy(), labels[at], examples["group"].iloc[at])
            cells.append(pd.DataFrame(cell | rivals | {"logprob_auc": beside["auc"][1], "z": z}))
    table = pd.concat(cells, ignore_index=True)

    best = _own_figures(table, list(places)).iloc[0][list(places)]
    table = with_outcomes(table, examples, shown=(table[list(places)] == best).all(axis=1))
    layer, head = int(best["layer"]), int(best["head"]) if site == "heads" else None
    points = examples[["set", "text", "label", "negated"]].assign(
        logprob=logprob.numpy(), **_coordinates(x[layer * units + (head or 0)], examples, fold)
    )
    settings = {"kind": kind, "site": site, "c": float(c), "seed": seed, **prompt.record()}
    return Transfer(
        table, layer, head, layers, points, provenance(model, **settings) | topics.record_of(named)
    )


@torch.no_grad()
def last_token_and_logprob(
    model: Model, rows: Sequence[Row], site: str
) -> tuple[Features, Float[Tensor, " example"]]:
    """Every unit's activation at each row's last token, and the log-probability of its text, from one pass.

    A first token with nothing before it has no probability, and is left out.
    """
    layers, units, width = site_shape(model, site)
    names = [site_name(site, layer) for layer in range(layers)]
    rows = [replace(row, read=range(max(row.last_prompt, 0), len(row.ids))) for row in rows]
    owner = torch.repeat_interleave(torch.tensor([len(row.read) for row in rows]))
    following = torch.tensor([token for row in rows for token in [*row.ids[row.read.start + 1 :], -1]]).long()

    def work(budget: int) -> tuple[Tensor, Tensor]:
        x, logprob = torch.empty(layers, units, len(rows), width), torch.zeros(len(rows), dtype=torch.float64)
        for out in read(model, rows, [None], budget, sites=names, progress="Reading activations"):
            ends = following[out.reads] < 0
            for layer, name in enumerate(names):
                values = out.captured[name][out.tokens[ends]].cpu().float()
                x[layer, :, owner[out.reads[ends]]] = values.reshape(-1, units, width).transpose(0, 1)
            chosen = read_logprobs(model, out, following[out.reads])
            logprob.index_add_(0, owner[out.reads[~ends]], chosen[~ends])
        return x.flatten(0, 1), check_finite(logprob)

    return retry_on_oom(model, work)


def _wording(examples: pd.DataFrame, parts: topics.Parts) -> Float[Tensor, " example"]:
    """The wording model's logits, fitted and tested on the same rows as the probes."""
    scores, frame = np.zeros(len(examples)), examples.rename(columns={"text": "statement"})
    for train, test in parts:
        scores[test] = wording_logits(Statements(frame[train], ""), Statements(frame[test], ""))
    return torch.from_numpy(scores)


def _own_figures(table: pd.DataFrame, place: list[str]) -> pd.DataFrame:
    """The layers or heads, best first, by their probes on their own sets. No other cell has a say."""
    own = table[table["train"] == table["test"]].groupby(place, as_index=False)[["auc", "accuracy"]].mean()
    return own.round(9).sort_values(["auc", "accuracy"], ascending=False)


def _coordinates(x: Float[Tensor, "example width"], examples: pd.DataFrame, fold: NDArray) -> dict[str, Any]:
    """Places in two planes, with each set centred. A row plays no part in its own truth-polarity plane."""
    from sklearn.utils.extmath import randomized_svd

    true, negated, sets = linear.marks(examples)
    centred = linear.centred(x[None], 2 * sets + negated)[0]
    axes = randomized_svd(centred.numpy(), 2, random_state=0)[2]
    places = dict(zip(["pc1", "pc2"], axes @ centred.numpy().T, strict=False))
    if min(negated.sum(), (~negated).sum()) >= 2 * topics.FEWEST:
        plane = torch.zeros(len(x), 2)
        for held in (torch.from_numpy(fold == number) for number in np.unique(fold)):
            directions = linear.truth_and_polarity(x[None, ~held], true[~held], negated[~held], sets[~held])
            plane[held] = centred[held] @ torch.nn.functional.normalize(torch.cat(directions)).T
        places |= {"truth": plane[:, 0].numpy(), "polarity": plane[:, 1].numpy()}
    return places
