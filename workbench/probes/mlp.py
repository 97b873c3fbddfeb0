"""NL-ITI's probe for every head at once: Linear, BatchNorm and ReLU for each hidden width, then Linear.

All heads start from the same weights and see the same batches: those that `torch.manual_seed(seed)` gives
to one `torch.nn` network, and to one `torch.randperm` an epoch. Each network is so small that autograd would
add a quarter to the time, so the backward pass is written out.
"""

import math
from collections.abc import Sequence
from itertools import chain, pairwise
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.optim.adam import adam

PAPER_EPOCHS, PAPER_BATCH, PAPER_RATE = 10, 32, 5e-4
LARGEST_BATCH, RATE = 128, 1e-2
WATCHED = 0.15  # the share of the training groups that decides when to stop
STEPS_PER_CHECK = 16  # at least, so a small set takes several epochs between two checks
PATIENCE = 4  # checks without improvement
LEAST_IMPROVEMENT = 1e-3  # of the Brier score, which lies in [0, 1], so training ends
NORM_EXAMPLES = 512
WEIGHT_DECAY, EPSILON = 1e-4, 1e-5
HEADS_AT_ONCE = 96  # enough to hide the cost of each call, few enough for the CPU's cache

Batch = Float[Tensor, "example head width"]
Weights = dict[str, Tensor]
"""A fitted probe of any kind: `weight0` [..., in, out], `bias0` [..., out], a ReLU, `weight1` and so on."""


class Part(NamedTuple):
    """The training or the validation examples, on the heads of a few layers."""

    z: Float[Tensor, "example head d_head"]
    labels: Float[Tensor, " example"]
    groups: Int[Tensor, " example"]  # numbered in a shuffled order


def network_logits(weights: Weights, z: Float[Tensor, "*head example d_head"]) -> Tensor:
    """Each head's log-odds that an example is true."""
    for depth in range(len(weights) // 2):
        if depth:
            z = z.relu_()
        z = (z @ weights[f"weight{depth}"]).add_(weights[f"bias{depth}"].unsqueeze(-2))
    return z.squeeze(-1)


def fit_converged(train: Part, hidden: Sequence[int], seed: int) -> Weights:
    """Each head's network, from when its Brier score on some unfitted training groups stopped improving.

    The examples that score the probes play no part, so stopping early cannot flatter them.
    """
    networks, rows, groups = Networks(train, hidden, RATE, seed), torch.arange(len(train.z)), train.groups
    spared = groups <= groups.unique()[int(WATCHED * len(groups.unique()))]
    fitted, watched = rows[~spared], rows[spared]
    if len(train.labels[fitted].unique()) < 2:  # too small a set to spare any
        fitted = watched = rows
    watched_z = train.z.index_select(0, watched).transpose(0, 1)
    typical_z = train.z.index_select(0, networks.shuffled(fitted)[:NORM_EXAMPLES])
    batch = min(max(len(fitted) // STEPS_PER_CHECK, PAPER_BATCH), LARGEST_BATCH)
    lowest, waited = torch.full((networks.heads,), math.inf), torch.zeros(networks.heads)
    while (learning := waited < PATIENCE).any():
        for _ in range(math.ceil(STEPS_PER_CHECK / max(1, len(fitted) // batch))):
            networks.epoch(fitted, batch)
        # BatchNorm's running statistics lag behind weights that move this fast, so they are measured afresh.
        networks.forward(typical_z, momentum=1)
        guesses = network_logits(networks.frozen(), watched_z).sigmoid()
        brier = (guesses - train.labels[watched]).square().mean(-1)
        improved = learning & (brier < lowest - LEAST_IMPROVEMENT)
        lowest, waited = brier.where(improved, lowest), (waited + 1) * ~improved
        networks.keep(improved)
    return networks.best


def fit_as_in_paper(
    train: Part, held_out: Part, hidden: Sequence[int], seed: int
) -> tuple[Weights, Bool[Tensor, "epoch head validation"]]:
    """Each head's network at its earliest epoch of best held-out accuracy, and every epoch's predictions."""
    networks = Networks(train, hidden, PAPER_RATE, seed)
    # As in the authors' code, the choice of epoch also leaves out the last partial batch.
    checked = _whole_batches(held_out.labels, PAPER_BATCH).flatten()
    highest, guesses = torch.full((networks.heads,), -1), []
    for _ in range(PAPER_EPOCHS):
        networks.epoch(torch.arange(len(train.z)), PAPER_BATCH)
        guesses.append(network_logits(networks.frozen(), held_out.z.transpose(0, 1)) > 0)
        right = (guesses[-1][:, : len(checked)] == checked).sum(-1)
        networks.keep(right > highest)
        highest = highest.maximum(right)
    return networks.best, torch.stack(guesses)


class Networks:
    """One network per head, in training. To BatchNorm, every neuron of every head is one more channel."""

    def __init__(self, train: Part, hidden: Sequence[int], rate: float, seed: int) -> None:
        self.train, self.rate, (_, self.heads, d_head) = train, rate, train.z.shape
        self.generator = torch.Generator().manual_seed(int(seed))
        self.layers, self.running = [], []  # each hidden layer's parameters, and its mean and variance
        for fan_in, width in pairwise([d_head, *hidden]):
            ones = torch.ones(self.heads * width, dtype=torch.float32)
            self.layers.append([*self._linear(fan_in, width), ones, ones * 0])
            self.running.append((ones * 0, ones.clone()))
        self.weight, self.bias = self._linear(hidden[-1], 1)
        self.parameters = [*chain(*self.layers), self.weight, self.bias]
        self.means = [torch.zeros_like(each) for each in self.parameters]
        self.variances = [torch.zeros_like(each) for each in self.parameters]
        self.steps = [each.new_zeros(()) for each in self.parameters]
        self.best = self.frozen()

    def forward(self, z: Batch, momentum: float = 0.1) -> tuple[Batch, list[tuple]]:
        """The last hidden layer, and what the backward pass needs. It moves the running statistics."""
        saved = []
        for (weight, bias, gain, offset), running in zip(self.layers, self.running, strict=True):
            linear = torch.bmm(z.transpose(0, 1), weight).transpose(0, 1).flatten(1).add_(bias.view(-1))
            out, *moments = torch.native_batch_norm(linear, gain, offset, *running, True, momentum, EPSILON)
            saved.append((z, weight, linear, gain, moments, out.relu_()))
            z = out.view(len(z), self.heads, -1)
        return z, saved

    def gradients(self, z: Batch, labels: Float[Tensor, " example"]) -> list[Tensor]:
        """Of each head's mean cross-entropy, in the order of `parameters`."""
        z, saved = self.forward(z)
        logits = (z * self.weight[..., 0]).sum(-1, keepdim=True).add_(self.bias)
        d_logits = logits.sigmoid_().sub_(labels.view(-1, 1, 1)).div_(len(labels))
        found, d_z = [(d_logits * z).sum(0)[..., None], d_logits.sum(0)], d_logits * self.weight[..., 0]
        while saved:
            z, weight, linear, gain, moments, out = saved.pop()
            d_normed = torch.ops.aten.threshold_backward.default(d_z.flatten(1), out, 0)
            d_linear, d_gain, d_offset = torch.ops.aten.native_batch_norm_backward.default(
                d_normed, linear, gain, None, None, *moments, True, EPSILON, [True] * 3
            )
            d_linear = d_linear.view_as(d_z).transpose(0, 1)
            d_bias = torch.zeros_like(d_linear[:, 0])  # BatchNorm cancels the bias
            found = [torch.bmm(z.permute(1, 2, 0), d_linear), d_bias, d_gain, d_offset, *found]
            if saved:
                d_z = (d_linear @ weight.mT).transpose(0, 1).contiguous()
        return found

    def epoch(self, rows: Int[Tensor, " example"], batch: int) -> None:
        for some in _whole_batches(self.shuffled(rows), batch):
            gradients = self.gradients(self.train.z.index_select(0, some), self.train.labels[some])
            # fmt: off
            adam(
                self.parameters, gradients, self.means, self.variances, [], self.steps,
                lr=self.rate, weight_decay=WEIGHT_DECAY, beta1=0.9, beta2=0.999, eps=1e-8,
                fused=True, amsgrad=False, maximize=False,
            )
            # fmt: on

    def shuffled(self, rows: Tensor) -> Tensor:
        return rows[torch.randperm(len(rows), generator=self.generator)]

    def frozen(self) -> Weights:
        """A copy in evaluation mode, where each BatchNorm is affine and merges into the Linear before it."""
        weights, last = {}, len(self.layers)
        for depth, (weight, bias, gain, offset) in enumerate(self.layers):
            mean, variance = self.running[depth]
            scale = gain * (variance + EPSILON).rsqrt()
            weights[f"weight{depth}"] = weight * scale.view(self.heads, 1, -1)
            weights[f"bias{depth}"] = ((bias.view(-1) - mean) * scale + offset).view_as(bias)
        return weights | {f"weight{last}": self.weight.clone(), f"bias{last}": self.bias.clone()}

    def keep(self, improved: Bool[Tensor, " head"]) -> None:
        """These heads' weights are their `best` so far."""
        for name, weights in self.frozen().items():
            self.best[name][improved] = weights[improved]

    def _linear(self, fan_in: int, width: int) -> list[Tensor]:
        """The weight [head, fan_in, width] and bias [head, width] that `torch.nn.Linear` starts from."""
        bound = 1 / math.sqrt(fan_in)
        start = torch.empty(width * fan_in + width, dtype=torch.float32)
        weight, bias = start.uniform_(-bound, bound, generator=self.generator).split([width * fan_in, width])
        return [weight.view(width, fan_in).T.repeat(self.heads, 1, 1), bias.repeat(self.heads, 1)]


def _whole_batches(order: Tensor, size: int) -> Tensor:
    """Rows of `size` examples. Fewer examples than that make a single batch."""
    size = min(size, len(order))
    return order[: len(order) // size * size].view(-1, size)
