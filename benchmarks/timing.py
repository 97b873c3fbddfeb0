"""What the benchmarks share: a stopwatch, a line of the table, and a process of their own to run in."""

import importlib
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")

ROOT = Path(__file__).resolve().parent.parent
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass(frozen=True)
class Setup:
    model: str = MODEL
    dtype: str = "float32"
    data: str = "truthfulqa"
    quick: bool = False

    def size(self, full: T, quick: T) -> T:
        return quick if self.quick else full

    def ours(self) -> Any:
        import workbench as wb

        return wb.load(self.model, dtype=self.dtype)

    def plain(self, ours: Any) -> tuple[Any, Any]:
        """The same weights as a Hugging Face model with its default attention, and its tokenizer."""
        from transformers import AutoModelForCausalLM, AutoTokenizer

        plain = AutoModelForCausalLM.from_pretrained(self.model, dtype=self.dtype)
        tokenizer = AutoTokenizer.from_pretrained(self.model, padding_side="left")
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        return plain.requires_grad_(False).to(next(ours.parameters()).device), tokenizer

    def gap(self, ours: Any, theirs: Any) -> "Agreement":
        """The largest difference. Two correct 16-bit passes differ by tenths of a nat in an answer's sum."""
        import numpy as np

        gap = float(np.abs(np.asarray(ours, dtype=float) - np.asarray(theirs, dtype=float)).max())
        tolerance = 2e-3 if self.dtype == "float32" else 2.0
        return Agreement(gap <= tolerance, f"within {gap:.0e}" if gap else "equal")


class Agreement(NamedTuple):
    holds: bool
    text: str


def line(
    work: str, size: str, against: str, ours: float, theirs: float, agreement: Agreement, peak: float
) -> dict[str, Any]:
    """The ratio is the speed-up, theirs / ours. There is none where the two sides' answers differ."""
    return {
        "work": work,
        "size": size,
        "against": against,
        "ours": ours,
        "theirs": theirs,
        "ratio": theirs / ours if agreement.holds else None,
        "answers": agreement.text if agreement.holds else f"failed: {agreement.text}",
        "peak_gb": peak,
    }


def skipped(work: str, against: str, reason: str) -> dict[str, Any]:
    return {"work": work, "against": against, "answers": f"skipped: {reason}"}


def timed(work: Callable[[], T]) -> tuple[T, float]:
    import torch

    start = time.perf_counter()
    result = work()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return result, time.perf_counter() - start


def best_batch_size(work: Callable[[Sequence[T], int], Any], items: Sequence[T], sizes: Sequence[int]) -> int:
    """The size at which one batch of `work(items, size)` takes least time for each item."""
    work(items[:1], 1)  # warms up
    sizes = sorted({min(size, len(items)) for size in sizes})
    return min(sizes, key=lambda size: timed(lambda: work(items[:size], size))[1] / size)


def peak_gb() -> float:
    """This process's highest resident memory so far, or on a GPU the highest memory there."""
    import torch

    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated() / 1e9
    if (status := Path("/proc/self/status")).exists():  # on Linux, getrusage counts the parent's peak too
        return int(status.read_text().partition("VmHWM:")[2].split()[0]) * 1024 / 1e9
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e9


def apart(function: str, setup: Setup) -> Any:
    """`module.function(setup)` in a new process, with an empty cache."""
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder) / "result.json"
        environment = os.environ | {"PYTHONPATH": str(ROOT), "WORKBENCH_CACHE": f"{folder}/cache"}
        environment["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
        command = [sys.executable, __file__, function, json.dumps(asdict(setup)), str(result)]
        subprocess.run(command, env=environment, stdout=sys.stderr, check=True)
        return json.loads(result.read_text())


if __name__ == "__main__":
    module, name = sys.argv[1].split(".")
    found = getattr(importlib.import_module(module), name)(Setup(**json.loads(sys.argv[2])))
    Path(sys.argv[3]).write_text(json.dumps(found))
