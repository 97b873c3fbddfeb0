"""The fast patching map against the exact one: the figures of docs/findings/locating.md.

OMP_NUM_THREADS=1 python analyses/patching.py
"""

import time
from typing import Any

import pandas as pd

import workbench as wb

CAPITALS = {"France": " Paris", "Italy": " Rome", "Japan": " Tokyo", "Egypt": " Cairo"}
TRUE, CITIES = [f"The capital of {country} is the city of" for country in CAPITALS], list(CAPITALS.values())
TASKS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": {
        "capitals": (TRUE, TRUE[1:] + TRUE[:1], list(zip(CITIES, CITIES[1:] + CITIES[:1], strict=True)))
    },
    "openai-community/gpt2": {
        "IOI, swapped": wb.ioi_pairs(5, swap=True),
        "IOI, new names": wb.ioi_pairs(5),
        "greater-than": wb.greater_than_pairs(5),
    },
}


def timed(*arguments: Any, **options: Any) -> tuple[wb.Patching, float]:
    """The map, and the CPU seconds that it took."""
    start = time.process_time()
    return wb.patch(*arguments, **options), time.process_time() - start


def main() -> None:
    rows = []
    for name, tasks in TASKS.items():
        model = wb.load(name)
        wb.patch(model, TRUE[0], TRUE[1], exact=False)  # pays for the first call
        for task, (true, false, answers) in tasks.items():
            for site in ("resid", "heads"):
                exact, slow = timed(model, true, false, answers=answers, site=site)
                estimate, fast = timed(model, true, false, answers=answers, site=site, exact=False)
                error = (estimate.effect - exact.effect).abs().max().item()
                rows.append((task, site, error, estimate.correlation(exact), slow, fast))
                print(task, exact, exact.tokens, sep="\n")
                if site == "resid":
                    print(estimate.effect.numpy().round(2))
    columns = ["task", "site", "largest error", "rank correlation", "exact (s)", "fast (s)"]
    print(pd.DataFrame(rows, columns=columns).round(3).to_string(index=False))


if __name__ == "__main__":
    main()
