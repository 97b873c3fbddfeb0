"""Train a probe on each set and test it on every set, at every layer, from one pass of the model."""

from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any, Unpack

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from jaxtyping import Float
from numpy.typing import NDArray
from scipy.special import ndtri
from sklearn.utils.extmath import randomized_svd
from torch import Tensor

from workbench import plots
from workbench.checks import check_seed, checked_layer
from workbench.data import Prompt, Shorthand
from workbench.data.prompt import Prompted
from workbench.data.wording import fit_and_score
from workbench.evaluate.paired import auc_z
from workbench.geometry import Direction, at_site
from workbench.hooks import HeadShift, site_name
from workbench.locate.detector import checked_kind
from workbench.model.classes import Model, check_model
from workbench.model.examples import text_rows
from workbench.model.identity import provenance
from workbench.model.rows import Row
from workbench.passes.capture import site_shape
from workbench.passes.run import check_finite, read, read_logprobs, retry_on_oom
from workbench.probes import linear, topics

GOOD_AUC, GOOD_ACCURACY, INVERTED_AUC, RIVAL_AUC = 0.8, 0.7, 0.35, 0.7
RIVALS = {"wording_auc": "The wording alone", "logprob_auc": "The text's probability"}
FALSE_FINDINGS = 0.05  # the chance that noise alone gives the verdict a finding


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
    vectors: dict[str, Float[Tensor, "layer unit width"]] = field(default_factory=dict)
    """Each set's probe, fitted on all its rows, at the length that carries one class's mean to the other's.
    With kind="mass-mean" that is the difference in means."""
    site: str = "resid"
    """Where they were read."""

    def at(self, layer: int | None = None) -> pd.DataFrame:
        """The matrix at one layer, with a row for each pair of sets. At the heads, the layer's best head's.

        Args:
            layer: the block, from the end if negative. By default the one that is shown.
        """
        layer = self.layer if layer is None else checked_layer(layer, self.layers)
        return self._by_layer().query(f"layer == {layer}").reset_index(drop=True)

    def directions(self, layer: int | None = None) -> dict[str, Direction | HeadShift]:
        """Each set's probe at one layer, for `wb.cosines` or to steer with. At the heads, the best head's.

        Args:
            layer: the block, from the end if negative. By default the one that is shown.
        """
        if not self.vectors:
            raise ValueError("This result was saved without its probes; run wb.transfer again.")
        best, known = self.at(layer).iloc[0], {"prompt": self.prompt, "provenance": self.provenance}
        layer, head = int(best["layer"]), None if self.head is None else int(best["head"])
        return {
            name: at_site(own[layer, head or 0], self.site, layer, head, own.shape, **known)
            for name, own in self.vectors.items()
        }

    @property
    def verdict(self) -> str:
        """The findings in plain sentences, one to a line."""
        cells = self.at()
        own, across = cells[cells["train"] == cells["test"]], cells[cells["train"] != cells["test"]]
        lines = [
            f"On held-out rows of their own sets, probes do best at {self._place()}: "
            f"mean AUC {own['auc'].mean():.2f}, accuracy {own['accuracy'].mean():.0%}."
        ]
        if not (unread := own[own["outcome"] == "unclear"]).empty:
            lines.append(f"There, {_listed(unread)} cannot be told from chance with this many groups.")
        if not across.empty:
            counts = across["outcome"].value_counts()
            lines.append(
                f"On other sets the mean AUC is {across['auc'].mean():.2f}, and {counts.get('works', 0)} of "
                f"{len(across)} pairs work (AUC {GOOD_AUC} and accuracy {GOOD_ACCURACY:.0%} or more)."
            )
            if "shifted" in counts:
                lines.append(f"In {counts['shifted']} more the order is right, but the threshold is off.")
        lines += _inversions(across, self._by_layer().query("outcome == 'inverted'"))
        read = own[own["outcome"] != "unclear"]
        for column, rival in RIVALS.items():
            if not (matched := read[read[column] >= np.maximum(read["auc"] - 0.05, RIVAL_AUC)]).empty:
                lines.append(f"{rival} does about as well as the probe on {_listed(matched, column)}.")
        return "\n".join(lines)

    def figure(self, layer: int | None = None, measure: str = "auc") -> plots.Figure:
        """The matrix, with the wording model and the log-probability beside it.

        Args:
            layer: the block, from the end if negative. By default the one that is shown.
            measure: "auc" or "accuracy".
        """
        return plots.transfer_matrix(self.at(layer), measure)

    def curves(self, train: str | None = None, measure: str = "auc") -> plots.Figure:
        """One probe on every set, layer by layer.

        Args:
            train: the name of the set that it was fitted on. By default the first.
            measure: "auc" or "accuracy".
        """
        return plots.transfer_by_layer(self._by_layer(), train, measure)

    def plane(self, kind: str | None = None) -> plots.Figure:
        """Every example in two dimensions, with its text on hover.

        Args:
            kind: "pca", or "truth" for the truth-polarity plane, the default where there are negations.
        """
        return plots.plane(self.points, kind)

    def describe(self) -> str:
        cells = self.at()
        own, count = cells["train"] == cells["test"], (cells["outcome"] == "inverted").sum()
        across = "" if own.all() else f" and {cells['auc'][~own].mean():.2f} across"
        inverted = f", {count} of {(~own).sum()} pairs inverted" if count else ""
        within = f"AUC {cells['auc'][own].mean():.2f} within a set"
        return f"{own.sum()} sets at {self._place()}: {within}{across}{inverted}"

    def to_frame(self) -> pd.DataFrame:
        return self.table.copy()

    def _place(self) -> str:
        return f"layer {self.layer}" + ("" if self.head is None else f", head {self.head}")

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
    x, logprob = _read(model, rows, site)
    texts, labels, cells = examples["text"], examples["label"].to_numpy(int), []
    places = {"layer": np.arange(layers).repeat(units)}
    places |= {"head": np.tile(np.arange(units), layers)} if site == "heads" else {}
    for train, own_parts in parts.items():
        scores, wording = linear.cross_scores(kind, x, examples, c, own_parts), np.zeros(len(examples))
        for fitted, tested in own_parts:
            wording[tested] = fit_and_score(texts[fitted].tolist(), labels[fitted], texts[tested].tolist())
        for test, at in examples.groupby("set", sort=False).indices.items():
            beside = linear.measures(torch.tensor(np.stack([wording[at], logprob[at]])), labels[at])
            rivals = {f"wording_{name}": values[0] for name, values in beside.items()}
            cell = {"train": train, "test": test, **places, **linear.measures(scores[:, at], labels[at])}
            z = auc_z(scores[:, at].numpy(), labels[at], examples["group"].iloc[at])
            cells.append(pd.DataFrame(cell | rivals | {"logprob_auc": beside["auc"][1], "z": z}))
    table = pd.concat(cells, ignore_index=True)

    best = _own_figures(table, list(places)).iloc[0][list(places)]
    table = _with_outcomes(table, examples, shown=(table[list(places)] == best).all(axis=1))
    layer, head = int(best["layer"]), int(best["head"]) if site == "heads" else None
    points = examples[["set", "text", "label", "negated"]].assign(
        logprob=logprob.numpy(), **_coordinates(x[layer * units + (head or 0)], examples, fold)
    )
    settings = {"kind": kind, "site": site, "c": float(c), "seed": seed, **prompt.record()}
    record = provenance(model, **settings) | topics.record_of(named)
    vectors = {
        str(name): _probe_vectors(kind, x[:, at], examples.iloc[at], c).unflatten(0, (layers, units))
        for name, at in examples.groupby("set", sort=False).indices.items()
    }
    return Transfer(table, layer, head, layers, points, record, vectors, site)


def _probe_vectors(kind: str, x: linear.Features, examples: pd.DataFrame, c: float) -> Tensor:
    units, true = F.normalize(linear.fit(kind, x, examples, c).weight, dim=-1), linear.marks(examples)[0]
    return units * (units * (x[:, true].mean(dim=1) - x[:, ~true].mean(dim=1))).sum(dim=-1, keepdim=True)


@torch.no_grad()
def _read(model: Model, rows: list[Row], site: str) -> tuple[linear.Features, Float[Tensor, " example"]]:
    """Every unit's activation at each row's last token, and its text's log-probability, from one pass."""
    layers, units, width = site_shape(model, site)
    names = [site_name(site, layer) for layer in range(layers)]
    # A first token with nothing before it has no probability, and is left out.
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


def _own_figures(table: pd.DataFrame, place: list[str]) -> pd.DataFrame:
    """The layers or heads, best first, by their probes on their own sets. No other cell has a say."""
    own = table[table["train"] == table["test"]].groupby(place, as_index=False)[["auc", "accuracy"]].mean()
    return own.round(9).sort_values(["auc", "accuracy"], ascending=False)


def _coordinates(x: Float[Tensor, "example width"], examples: pd.DataFrame, fold: NDArray) -> dict[str, Any]:
    """Places in two planes, with each set centred. A row plays no part in its own truth-polarity plane."""
    true, negated, sets = linear.marks(examples)
    centred = linear.centred(x[None], 2 * sets + negated)[0]
    axes = randomized_svd(centred.numpy(), 2, random_state=0)[2]
    places = dict(zip(["pc1", "pc2"], axes @ centred.numpy().T, strict=False))
    if min(negated.sum(), (~negated).sum()) >= 2 * topics.FEWEST:
        plane = torch.zeros(len(x), 2)
        for held in (torch.from_numpy(fold == number) for number in np.unique(fold)):
            directions = linear.truth_and_polarity(x[None, ~held], true[~held], negated[~held], sets[~held])
            # The axes are at right angles: any of t_P left in t_G would part the clouds along both.
            t_g, t_p = F.normalize(directions[0])
            plane[held] = centred[held] @ F.normalize(torch.stack([t_g - (t_g @ t_p) * t_p, t_p])).T
        places |= {"truth": plane[:, 0].numpy(), "polarity": plane[:, 1].numpy()}
    return places


def _with_outcomes(table: pd.DataFrame, examples: pd.DataFrame, shown: pd.Series) -> pd.DataFrame:
    """The table with each cell's `outcome`: "works", "shifted", "weak", "unclear" or "inverted".

    A cell is off chance if its `z` (from `auc_z`, which is dropped) says so, with Bonferroni's correction
    for the cells that it was picked from: the diagonal, the layer that is `shown`, or the whole table.
    """
    auc, own = table["auc"], table["train"] == table["test"]
    topic = examples.groupby("set")["topic"].first()
    # Within a topic, two groups each train the probe that scores the other, which doubles the variance of an
    # AUC near chance. Towards 0 and 1 all folds find one direction, and that dependence fades.
    shared = table["train"].map(topic) == table["test"].map(topic)
    z = table["z"] / np.sqrt(np.where(shared, 2 - (2 * auc - 1) ** 2, 1))
    looked_at = np.select([own, shown], [own.sum(), (shown & ~own).sum()], len(table))
    # Four tails make a finding: a high diagonal, a high or a low pair that is shown, and a low one anywhere.
    bar = -ndtri(FALSE_FINDINGS / 4 / looked_at)
    rules = {
        "inverted": (z < -bar) & (auc < INVERTED_AUC) & ~own,
        "unclear": z <= bar,
        "weak": auc < GOOD_AUC,
        "shifted": table["accuracy"] < GOOD_ACCURACY,
    }
    return table.drop(columns="z").assign(outcome=np.select(list(rules.values()), list(rules), "works"))


def _inversions(across: pd.DataFrame, inverted: pd.DataFrame) -> list[str]:
    lines = []
    for train, rows in across[across["outcome"] == "inverted"].groupby("train", sort=False):
        lines.append(f"The probe fitted on {train} is inverted on {_listed(rows)}.")
    shown = set(across.loc[across["outcome"] == "inverted", ["train", "test"]].itertuples(index=False))
    pairs = inverted.groupby(["train", "test"], sort=False)["layer"]
    if others := [(pair, layers.tolist()) for pair, layers in pairs if pair not in shown]:
        (train, test), layers = max(others, key=lambda other: len(other[1]))
        rest = "is one more pair" if len(others) == 2 else f"are {len(others) - 1} more pairs"
        more = f", and so {rest} at some layers" if len(others) > 1 else ""
        lines.append(f"The probe fitted on {train} is inverted on {test} at {_ranges(layers)}{more}.")
    if lines:
        lines.append(
            "An inverted probe ranks label 0 above label 1: it reads something that goes with the label in "
            "one set and against it in the other. Fit on both kinds of set together."
        )
    return lines


def _listed(rows: pd.DataFrame, column: str = "auc") -> str:
    *first, last = (f"{name} (AUC {auc:.2f})" for name, auc in zip(rows["test"], rows[column], strict=True))
    return f"{', '.join(first)} and {last}" if first else last


def _ranges(layers: list[int]) -> str:
    runs = [[layer for _, layer in run] for _, run in groupby(enumerate(layers), lambda at: at[1] - at[0])]
    spans = ", ".join(f"{run[0]} to {run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"layers {spans}" if len(layers) > 1 else f"layer {spans}"
