"""Head patching by one gradient, against one pass a head: the figures of docs/findings/locating.md.

OMP_NUM_THREADS=1 python analyses/patching.py
"""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import workbench as wb
from workbench.hooks import z_site
from workbench.locate.patching import paste
from workbench.model.tokens import encode

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CAPITALS = {"France": "Paris", "Italy": "Rome", "Japan": "Tokyo", "Egypt": "Cairo"}
TRUE = [f"The capital of {country} is the city of" for country in CAPITALS]
FALSE = TRUE[1:] + TRUE[:1]
CITIES = [f" {city}" for city in CAPITALS.values()]
ANSWERS = list(zip(CITIES, CITIES[1:] + CITIES[:1], strict=True))


def timed(work: Callable[[], Any]) -> tuple[Any, float]:
    """The result, and the CPU seconds that it took."""
    start = time.process_time()
    return work(), time.process_time() - start


@torch.no_grad()
def one_pass_a_head(model: Any) -> torch.Tensor:
    """The usual loop, with all the pairs in each pass. Gives [pair, layer, head], in logits."""
    true, false = (torch.tensor([ids.tolist() for ids in encode(model, side)]) for side in (TRUE, FALSE))
    answers = torch.tensor([[ids[-1] for ids in encode(model, pair)] for pair in ANSWERS]).long()

    def margin(hooks: list[Any]) -> torch.Tensor:
        right, wrong = model.run_with_hooks(false, fwd_hooks=hooks)[:, -1].gather(1, answers).T
        return right - wrong

    _, cache = model.run_with_cache(true)
    base, changes = margin([]), torch.zeros(len(true), model.cfg.n_layers, model.cfg.n_heads)
    for layer in range(model.cfg.n_layers):
        for head, mask in enumerate(torch.eye(model.cfg.n_heads, dtype=torch.bool)):
            hook = partial(paste, source=cache[z_site(layer)], mask=mask[None, None])
            changes[:, layer, head] = margin([(z_site(layer), hook)]) - base
    return changes


def main() -> dict[str, wb.Patching]:
    model = wb.load(MODEL)
    patch = partial(wb.patch, model, TRUE, FALSE, answers=ANSWERS)
    by_position = patch(exact=False)  # also pays for the first call
    runs = [timed(lambda: patch(site="heads", exact=False)) for _ in range(3)]
    estimate, fast = sorted(runs, key=lambda run: run[1])[1]
    exact, batched = timed(lambda: patch(site="heads"))
    looped, slow = timed(lambda: one_pass_a_head(model))
    positions = patch()
    print(exact, positions, sep="\n")
    print(f"CPU seconds: one pass a head {slow:.1f}, exact {batched:.1f}, by gradient {fast:.2f}")
    print(f"By gradient is {slow / fast:.0f} times as fast as the loop, {batched / fast:.0f} as exact")
    print(f"Exact differs from the loop by at most {(exact.changes - looped).abs().max():.1g} logits")
    shared = len(set(exact.top()) & set(estimate.top()))
    print(
        f"Heads: rank correlation {estimate.correlation(exact):.3f}, {shared} of the top {len(exact.top())}"
    )
    print(f"Positions: rank correlation {by_position.correlation(positions):.3f}")
    print(positions.to_frame().pivot(index="layer", columns="position", values="effect").round(2))
    return {"heads": exact, "positions": positions}


if __name__ == "__main__":
    main()
