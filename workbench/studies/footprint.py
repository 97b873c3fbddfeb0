"""The disk that a study will take, known before it starts."""

import shutil
from typing import Any

from workbench.storage.cache import Cache

FLOAT_BYTES = 4
SCORE_BYTES = 20  # for each answer, as text
WORKING_MEMORY = 1.4e9  # beside the weights: the libraries, a batch, and a few layers' probes
PROBE_WIDTH = 20  # about the mean of the hidden widths in a study's head maps


def disk_needed(cfg: Any, itemsize: int, answers: int, window: int, shifts: int, maps: int) -> int:
    """Bytes in the cache: each answer's activations once, each cell's shift and scores, and the maps."""
    width = cfg.n_layers * cfg.n_heads * cfg.d_head
    activations = answers * (window + 1) * width * itemsize  # the Random Peek token is the one more
    cells = shifts * (width * FLOAT_BYTES + answers * SCORE_BYTES)
    return activations + cells + maps * width * PROBE_WIDTH * FLOAT_BYTES


def check_room(cache: Cache, needed: int) -> None:
    """Refuse a study that cannot fit on the cache's disk. What the cache holds may be this study's own."""
    free = shutil.disk_usage(cache.folder or ".").free
    if needed > free + sum(each.st_size for each in cache.files().values()):
        raise ValueError(
            f"This run needs {needed / 1e9:.1f} GB in {cache.folder}, which has {free / 1e9:.1f} GB "
            "free; set WORKBENCH_CACHE to a larger disk, or use --limit or --dtype bfloat16."
        )
