"""NL-ITI's probe for every head at once: Linear, BatchNorm and ReLU for each hidden width, then Linear.

All heads start from the same weights and see the same batches: those that `torch.manual_seed(seed)` gives
to one `torch.nn` network, and to one `torch.randperm` an epoch. Each network is so small that autograd would
spend a third of the time on bookkeeping, so the backward pass is written out.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.optim.adam import adam

from workbench.probes.chunks import Part
from workbench.probes.network import Weights, accuracy_of, network_logits

RECIPES = ("converged", "paper")
PAPER_EPOCHS, PAPER_BATCH, PAPER_RATE = 10, 32, 5e-4
LARGEST_BATCH, RATE = 128, 1e-2
WATCHED = 0.15  # the share of the training groups that decides when to stop
STEPS_PER_CHECK = 16  # at least, so a small set takes several epochs between two checks
PATIENCE = 4  # checks without improvement
LEAST_IMPROVEMENT = 1e-3  # of the Brier score, which lies in [0, 1], so training ends
NORM_EXAMPLES = 512
WEIGHT_DECAY = 1e-4
NORM_MOMENTUM, NORM_EPSILON = 0.1, 1e-5

HEADS_AT_ONCE = 96  # enough to hide the cost of each call, few enough for the CPU's cache


def fit_converged(train: Part, hidden: Sequence[int], seed: int) -> Weights:
    """Each head's network, from when its Brier score on some unfitted training groups stopped improving.

    The examples that score the probes play no part, so stopping early cannot flatter them.
    """
    generator, (_, heads, d_head) = torch.Generator().manual_seed(int(seed)), train.z.shape
    networks, (fitted, watched) = Networks(heads, d_head, hidden, RATE, generator), _stopping_split(train)

    def shuffled() -> Tensor:
        return fitted[torch.randperm(len(fitted), generator=generator)]

    watched_z = train.z.index_select(0, watched).transpose(0, 1)
    typical_z = train.z.index_select(0, shuffled()[:NORM_EXAMPLES])
    batch = min(max(len(fitted) // STEPS_PER_CHECK, PAPER_BATCH), LARGEST_BATCH)
    best, lowest, waited = networks.frozen(), torch.full((heads,), math.inf), torch.zeros(heads)
    while (learning := waited < PATIENCE).any():
        for _ in range(math.ceil(STEPS_PER_CHECK / max(1, len(fitted) // batch))):
            networks.epoch(train, shuffled(), batch)
        # BatchNorm's running statistics lag behind weights that move this fast, so they are measured afresh.
        networks.hidden(typical_z, momentum=1)
        weights = networks.frozen()
        brier = (network_logits(weights, watched_z).sigmoid() - train.labels[watched]).square().mean(-1)
        improved = learning & (brier < lowest - LEAST_IMPROVEMENT)
        lowest, waited = brier.where(improved, lowest), (waited + 1) * ~improved
        _keep(best, weights, improved)
    return best


def fit_as_in_paper(
    train: Part, held_out: Part, hidden: Sequence[int], seed: int
) -> tuple[Weights, Bool[Tensor, "epoch head validation"]]:
    """Each head's network at its earliest epoch of best held-out accuracy, and every epoch's predictions."""
    generator, (examples, heads, d_head) = torch.Generator().manual_seed(int(seed)), train.z.shape
    networks = Networks(heads, d_head, hidden, PAPER_RATE, generator)
    # As in the authors' code, the choice of epoch also leaves out the last partial batch.
    checked = _whole_batches(held_out.labels, PAPER_BATCH).flatten()
    best, highest, guesses = networks.frozen(), torch.full((heads,), -1.0), []
    for _ in range(PAPER_EPOCHS):
        networks.epoch(train, torch.randperm(examples, generator=generator), PAPER_BATCH)
        weights = networks.frozen()
        logits = network_logits(weights, held_out.z.transpose(0, 1))
        guesses.append(logits > 0)
        accuracy = accuracy_of(logits[:, : len(checked)], checked)
        _keep(best, weights, accuracy > highest)
        highest = highest.maximum(accuracy)
    return best, torch.stack(guesses)


def _stopping_split(train: Part) -> tuple[Int[Tensor, " fitted"], Int[Tensor, " watched"]]:
    """The rows to fit on, and those to watch. A set too small to spare any is watched on its own rows."""
    groups = train.groups.unique()
    watched = train.groups <= groups[int(WATCHED * len(groups))]
    rows = torch.arange(len(watched))
    return (rows[~watched], rows[watched]) if len(train.labels[~watched].unique()) == 2 else (rows, rows)


def _whole_batches(order: Tensor, size: int) -> Tensor:
    """Rows of `size` examples. Fewer examples than that make a single batch."""
    size = min(size, len(order))
    return order[: len(order) // size * size].view(-1, size)


def _keep(best: Weights, weights: Weights, improved: Bool[Tensor, " head"]) -> None:
    for name in best:
        best[name][improved] = weights[name][improved]


class Networks:
    """One network per head, in training. Adam takes one fused step on one flat tensor of all parameters."""

    def __init__(
        self, heads: int, d_head: int, hidden: Sequence[int], rate: float, generator: torch.Generator
    ) -> None:
        self.rate, start = rate, []
        for fan_in, width in zip([d_head, *hidden], hidden, strict=False):
            start += [*_linear_start(fan_in, width, generator), torch.ones(width), torch.zeros(width)]
        start += _linear_start(hidden[-1], 1, generator)
        blocks = [one.float().expand(heads, *one.shape) for one in start]

        self.flat = torch.cat([block.flatten() for block in blocks])
        self.gradient, self.momentum, self.variance = self.flat.new_zeros(3, len(self.flat))
        self.steps = self.flat.new_zeros(())

        sizes = [block.numel() for block in blocks]
        parameters = []
        for block, value, gradient in zip(
            blocks, self.flat.split(sizes), self.gradient.split(sizes), strict=True
        ):
            parameters.append(Parameter(value.view(block.shape), gradient.view(block.shape)))
        self.layers = [HiddenLayer(*parameters[4 * depth : 4 * depth + 4]) for depth in range(len(hidden))]
        self.weight, self.bias = parameters[-2:]

    def hidden(self, z: Float[Tensor, "example head d_head"], momentum: float = NORM_MOMENTUM) -> Tensor:
        """The last hidden layer's output. BatchNorm's running statistics move towards those of `z`."""
        for layer in self.layers:
            z = layer.forward(z, momentum)
        return z

    def epoch(self, train: Part, order: Int[Tensor, " example"], batch: int) -> None:
        for rows in _whole_batches(order, batch):
            self.train_on(train.z.index_select(0, rows), train.labels[rows])

    def train_on(self, z: Float[Tensor, "example head d_head"], labels: Float[Tensor, " example"]) -> None:
        """One step of Adam on each head's mean cross-entropy."""
        z, weight = self.hidden(z), self.weight.value[..., 0]
        logits = (z * weight).sum(-1, keepdim=True).add_(self.bias.value)

        d_logits = logits.sigmoid_().sub_(labels.view(-1, 1, 1)).div_(len(labels))
        torch.sum(d_logits, 0, out=self.bias.gradient)
        torch.sum(d_logits * z, 0, out=self.weight.gradient[..., 0])
        d_z = d_logits * weight
        for layer in reversed(self.layers):
            d_linear = layer.backward(d_z)
            if layer is not self.layers[0]:
                d_z = (d_linear @ layer.weight.value.mT).transpose(0, 1).contiguous()

        # fmt: off
        adam(
            [self.flat], [self.gradient], [self.momentum], [self.variance], [], [self.steps],
            lr=self.rate, weight_decay=WEIGHT_DECAY, beta1=0.9, beta2=0.999, eps=1e-8,
            fused=True, amsgrad=False, maximize=False,
        )
        # fmt: on

    def frozen(self) -> Weights:
        """A copy in evaluation mode, where each BatchNorm is affine and merges into the Linear before it."""
        maps = [layer.merged() for layer in self.layers] + [
            (self.weight.value.clone(), self.bias.value.clone())
        ]
        weights = {}
        for depth, (weight, bias) in enumerate(maps):
            weights[f"weight{depth}"], weights[f"bias{depth}"] = weight, bias
        return weights


class Parameter(NamedTuple):
    """Views of the flat parameters and the flat gradient, with heads on the first axis."""

    value: Tensor
    gradient: Tensor


class HiddenLayer:
    """Linear, BatchNorm, ReLU. To BatchNorm, every unit of every head is one more channel."""

    def __init__(self, weight: Parameter, bias: Parameter, gain: Parameter, offset: Parameter) -> None:
        self.weight, self.bias, self.gain, self.offset = weight, bias, gain, offset
        self.running_mean = torch.zeros_like(bias.value)
        self.running_variance = torch.ones_like(bias.value)
        # In the order that torch's batch norm takes them.
        self.norm = (
            gain.value.view(-1),
            offset.value.view(-1),
            self.running_mean.view(-1),
            self.running_variance.view(-1),
        )

    def forward(
        self, z: Float[Tensor, "example head fan_in"], momentum: float
    ) -> Float[Tensor, "example head width"]:
        self.input = z.transpose(0, 1)
        linear = z.new_empty(len(z), *self.bias.value.shape)
        torch.add(torch.bmm(self.input, self.weight.value).transpose(0, 1), self.bias.value, out=linear)
        self.linear = linear.flatten(1)
        normed, *self.statistics = torch.native_batch_norm(
            self.linear, *self.norm, True, momentum, NORM_EPSILON
        )
        self.output = normed.relu_()
        return self.output.view_as(linear)

    def backward(self, d_output: Float[Tensor, "example head width"]) -> Float[Tensor, "head example width"]:
        """Store the parameters' gradients, and return the gradient at the Linear's output.

        BatchNorm cancels the Linear's bias, whose gradient therefore stays zero.
        """
        d_normed = torch.ops.aten.threshold_backward.default(d_output.flatten(1), self.output, 0)
        d_linear, d_gain, d_offset = torch.ops.aten.native_batch_norm_backward.default(
            d_normed, self.linear, self.norm[0], None, None, *self.statistics, True, NORM_EPSILON, [True] * 3
        )
        self.gain.gradient.view(-1).copy_(d_gain)
        self.offset.gradient.view(-1).copy_(d_offset)
        d_linear = d_linear.view_as(d_output).transpose(0, 1)
        torch.bmm(self.input.mT, d_linear, out=self.weight.gradient)
        return d_linear

    def merged(self) -> tuple[Float[Tensor, "head fan_in width"], Float[Tensor, "head width"]]:
        scale = self.gain.value * (self.running_variance + NORM_EPSILON).rsqrt()
        bias = (self.bias.value - self.running_mean) * scale + self.offset.value
        return self.weight.value * scale[:, None], bias


def _linear_start(fan_in: int, width: int, generator: torch.Generator) -> list[Tensor]:
    """The weight (transposed) and bias that `torch.nn.Linear` starts from."""
    bound = 1 / math.sqrt(fan_in)
    weight = torch.empty(width, fan_in, dtype=torch.float32).uniform_(-bound, bound, generator=generator)
    return [weight.T, weight.new_empty(width).uniform_(-bound, bound, generator=generator)]
