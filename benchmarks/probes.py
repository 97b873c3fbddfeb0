"""Collecting activations and probing all heads at once, against one pass per answer and one fit per head.

The baselines run on a sample of answers or heads, and their time is scaled to all of them. They are handed
activations that are already pooled and split; our time includes reading, pooling, splitting and the luck
level. MLP probes follow the paper's recipe on both sides, so that both take the same steps.
"""

import tempfile
from collections.abc import Callable, Sequence
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from scoring import requests_of
from sklearn.linear_model import LogisticRegression
from timing import Agreement, Setup, line, peak_gb, timed
from torch import Tensor, nn
from transformers import AutoTokenizer

import workbench as wb
from workbench.data.splits import split_groups
from workbench.probes import Activations

Baseline = Callable[[Tensor, Tensor, Tensor, Tensor], np.ndarray]

TAU = 4
# scikit-learn stops short of the optimum, and rounding sends two training runs of an MLP slightly apart,
# so a few examples near the boundary may change sides.
ALLOWED_DISAGREEMENT = 0.02


def sklearn_logits(z: Tensor, labels: Tensor, held_z: Tensor, held_labels: Tensor) -> np.ndarray:
    fitted = LogisticRegression(max_iter=1000).fit(z.numpy(), labels.numpy())
    return fitted.decision_function(held_z.numpy())


@torch.enable_grad()
def torch_logits(
    z: Tensor,
    labels: Tensor,
    held_z: Tensor,
    held_labels: Tensor,
    hidden: Sequence[int] = (16,),
    seed: int = 0,
) -> np.ndarray:
    """NL-ITI's probe for one head, in plain torch, without the cost of a DataLoader."""
    torch.manual_seed(seed)
    modules: list[nn.Module] = []
    for fan_in, width in zip([z.shape[1], *hidden], hidden, strict=False):
        modules += [nn.Linear(fan_in, width), nn.BatchNorm1d(width), nn.ReLU()]
    network = nn.Sequential(*modules, nn.Linear(hidden[-1], 1), nn.Flatten(0))
    optimiser = torch.optim.Adam(network.parameters(), lr=5e-4, weight_decay=1e-4)
    size, checked = min(32, len(z)), len(held_z) // 32 * 32 or len(held_z)
    best, most_right = network, -1
    for _ in range(10):
        network.train()
        for batch in torch.randperm(len(z)).split(size)[: len(z) // size]:
            optimiser.zero_grad()
            nn.functional.binary_cross_entropy(network(z[batch]).sigmoid(), labels[batch].float()).backward()
            optimiser.step()
        network.eval()
        with torch.no_grad():
            right = int(((network(held_z[:checked]) > 0) == held_labels[:checked]).sum())
        if right > most_right:
            best, most_right = deepcopy(network), right
    return best(held_z).detach().numpy()


def probes(setup: Setup) -> list[dict[str, Any]]:
    model, questions = setup.ours(), wb.read_questions(setup.data).sample(setup.size(204, 10))
    wb.collect(model, questions[:1])  # warms up
    with tempfile.TemporaryDirectory() as folder:
        activations, seconds = timed(lambda: wb.collect(model, questions, window=TAU, path=f"{folder}/1.npy"))
        return [
            _collecting(setup, model, questions, activations, seconds),
            _race(activations, "mlp", TAU, torch_logits, setup.size(6, 2), "one training loop per head"),
            _race(activations, "logistic", 1, sklearn_logits, setup.size(90, 9), "scikit-learn, per head"),
        ]


@torch.no_grad()
def _collecting(
    setup: Setup, model: Any, questions: wb.Questions, activations: Activations, seconds: float
) -> dict[str, Any]:
    peak, layers, requests = peak_gb(), range(model.cfg.n_layers), requests_of(questions)
    sites = [f"blocks.{layer}.attn.hook_z" for layer in layers]
    tokenizer = AutoTokenizer.from_pretrained(setup.model)

    def one_pass(number: int) -> Tensor:
        ids = tokenizer("".join(requests[number]), return_tensors="pt").input_ids
        _, cache = model.run_with_cache(ids.to(next(model.parameters()).device), names_filter=sites)
        return torch.stack([cache[site][0, -1] for site in sites]).float().cpu()

    sample = np.random.default_rng(0).permutation(len(requests))[: setup.size(24, 2)].tolist()
    one_pass(0)
    plain, theirs = timed(lambda: torch.stack([one_pass(number) for number in sample]))
    gap = setup.gap(torch.stack([activations.pooled(1, layer)[sample] for layer in layers], dim=1), plain)
    size = f"{len(questions)} questions; peer on {len(sample)} of {len(requests)} answers"
    theirs *= len(requests) / len(sample)
    return line("`collect`", size, "one `run_with_cache` per answer", seconds, theirs, gap, peak)


def _race(
    activations: Activations,
    kind: str,
    tau: int,
    baseline: Baseline,
    sample: int,
    against: str,
) -> dict[str, Any]:
    head_map, ours = timed(lambda: wb.probe(activations, kind, tau=tau, recipe="paper"))
    peak, (layers, heads, _) = peak_gb(), activations.shape
    train, labels = torch.tensor(split_groups(activations.examples["group"], 0.8, 0)), activations.labels

    def one_head(layer: int, head: int) -> tuple[float, float]:
        z = activations.pooled(tau, layer)[:, head]
        parts = z[train], labels[train], z[~train], labels[~train]
        logits, seconds = timed(lambda: baseline(*parts))
        return seconds, np.mean((head_map.logits(z[~train], layer, head).numpy() > 0) != (logits > 0))

    one_head(0, 0)  # pays for imports
    chosen = np.random.default_rng(0).permutation(layers * heads)[:sample].tolist()
    seconds, differing = np.mean([one_head(*divmod(number, heads)) for number in chosen], axis=0).tolist()
    same = Agreement(differing <= ALLOWED_DISAGREEMENT, f"{differing:.1%} of predictions differ")
    size = f"{len(activations)} answers; peer on {sample} of {layers * heads} heads"
    work = "MLP probes" if kind == "mlp" else "Logistic probes"
    return line(work, size, against, ours, seconds * layers * heads, same, peak)
