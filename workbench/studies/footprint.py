"""The disk that a study will take, known before it starts."""

import shutil
from typing import Any

from workbench.storage.cache import Cache

FLOAT_BYTES = 4
SCORE_BYTES = 20  # for each answer, as text
WORKING_MEMORY = 1.4e9  # beside the weights: the libraries, a batch, and a few layers' probes
PROBE_WIDTH = 20  # about the mean of the hidden widths in a study's head maps


def disk_needed(cfg: Any, itemsize: int, answers: int, window: int, shifts: int, maps: int) -> int:
    """Bytes in the cache: each answer's activations once, every cell's shift and scores, and the head maps.

    Args:
        cfg: the model's TransformerLens config.
        itemsize: bytes in one number of the model's dtype.
        answers: in the whole set.
        window: last tokens kept of each. The Random Peek token is one more.
        shifts: cells, over all folds.
        maps: head maps, which hold their probes.
    """
    width = cfg.n_layers * cfg.n_heads * cfg.d_head
    activations = answers * (window + 1) * width * itemsize
    return (
        activations
        + shifts * (width * FLOAT_BYTES + answers * SCORE_BYTES)
        + maps * width * PROBE_WIDTH * FLOAT_BYTES
    )


def check_room(cache: Cache, needed: int) -> None:
    """Refuse a study that cannot fit on the cache's disk. What the cache holds may be this study's own."""
    if cache.folder is not None:
        held, free = (
            sum(each.st_size for each in cache.files().values()),
            shutil.disk_usage(cache.folder).free,
        )
        if needed > free + held:
            raise ValueError(
                f"This run needs {needed / 1e9:.1f} GB in {cache.folder}, which has {free / 1e9:.1f} GB "
                "free; set WORKBENCH_CACHE to a larger disk, or use --limit or --dtype bfloat16."
            )
