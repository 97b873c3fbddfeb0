"""NL-ITI's probe for every head at once: Linear, BatchNorm and ReLU for each hidden width, then Linear.

Each head's network is so small that autograd and the optimiser would spend their time on bookkeeping.
So the backward pass is written out, and Adam takes one fused step on one flat tensor of all parameters.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float
from torch import Tensor
from torch.optim.adam import adam

from workbench.probes.chunks import OnDisk
from workbench.probes.network import Weights, accuracy_of, network_logits

EPOCHS = 10
BATCH_SIZE = 32
LEARNING_RATE = 5e-4
WEIGHT_DECAY = 1e-4
NORM_MOMENTUM = 0.1
NORM_EPSILON = 1e-5

HEADS_AT_ONCE = 96  # enough to hide the cost of each call, few enough for the CPU's cache


def fit_mlp(
    z: Float[Tensor, "example head d_head"] | OnDisk,
    labels: Float[Tensor, " example"],
    validation_z: Float[Tensor, "validation head d_head"],
    validation_labels: Float[Tensor, " validation"],
    hidden: Sequence[int],
    seed: int,
) -> tuple[Weights, Bool[Tensor, "epoch head validation"]]:
    """Each head's network at its earliest epoch of best validation accuracy, and every epoch's predictions.

    All heads start from the same weights and see the same batches: those that `torch.manual_seed(seed)`
    gives to one `torch.nn` network, and to one `torch.randperm` an epoch.
    """
    generator = torch.Generator().manual_seed(int(seed))
    examples, heads, d_head = z.shape
    networks = Networks(heads, d_head, hidden, generator)
    # As in the authors' code, the choice of epoch also leaves out the last partial batch.
    checked = _whole_batches(torch.arange(len(validation_z))).numel()
    best, best_accuracy = networks.frozen(), validation_z.new_full((heads,), -1)
    guesses = []
    for _ in range(EPOCHS):
        batches = _whole_batches(torch.randperm(examples, generator=generator))
        for rows, batch_labels in zip(batches, labels[batches], strict=True):
            networks.train_on(z.index_select(0, rows), batch_labels)
        weights = networks.frozen()
        logits = network_logits(weights, validation_z.transpose(0, 1))
        guesses.append(logits > 0)
        accuracy = accuracy_of(logits[:, :checked], validation_labels[:checked])
        improved = accuracy > best_accuracy
        best_accuracy = best_accuracy.maximum(accuracy)
        for name in best:
            best[name][improved] = weights[name][improved]
    return best, torch.stack(guesses)


def _whole_batches(order: Tensor) -> Tensor:
    """Rows of BATCH_SIZE examples. Fewer examples than that make a single batch."""
    size = min(BATCH_SIZE, len(order))
    return order[: len(order) // size * size].view(-1, size)


class Networks:
    """One network per head, in training."""

    def __init__(self, heads: int, d_head: int, hidden: Sequence[int], generator: torch.Generator) -> None:
        start = []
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

    def train_on(self, z: Float[Tensor, "example head d_head"], labels: Float[Tensor, " example"]) -> None:
        """One step of Adam on each head's mean cross-entropy."""
        for layer in self.layers:
            z = layer.forward(z)
        weight = self.weight.value[..., 0]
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
            lr=LEARNING_RATE, weight_decay=WEIGHT_DECAY, beta1=0.9, beta2=0.999, eps=1e-8,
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

    def forward(self, z: Float[Tensor, "example head fan_in"]) -> Float[Tensor, "example head width"]:
        self.input = z.transpose(0, 1)
        linear = z.new_empty(len(z), *self.bias.value.shape)
        torch.add(torch.bmm(self.input, self.weight.value).transpose(0, 1), self.bias.value, out=linear)
        self.linear = linear.flatten(1)
        normed, *self.statistics = torch.native_batch_norm(
            self.linear, *self.norm, True, NORM_MOMENTUM, NORM_EPSILON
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
