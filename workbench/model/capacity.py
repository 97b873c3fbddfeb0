"""Whether a model can fit in memory, from its config alone."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import torch

from workbench.model.classes import has_hooked_transformer
from workbench.model.sources import skeleton

OWN_GROUPS, GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def weight_bytes(config: Any, dtype: torch.dtype) -> int:
    """The size of a model's weights, or 0 where the config does not settle it."""
    if config is not None and not getattr(config, "quantization_config", None):
        with suppress(ImportError, ValueError):
            return skeleton(config).num_parameters() * dtype.itemsize
    return 0


def host_bytes() -> int:
    """The most memory that this job can have: the machine's with its swap, or its container's limit."""
    limits = [psutil.virtual_memory().total + psutil.swap_memory().total]
    for line in OWN_GROUPS.read_text().splitlines() if OWN_GROUPS.exists() else []:
        _, controllers, group = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):  # cgroups version 2, or version 1
            root = GROUPS / "memory" if controllers else GROUPS
            file = "memory.limit_in_bytes" if controllers else "memory.max"
            for folder in (own := Path(group.lstrip("/")), *own.parents):
                with suppress(OSError, ValueError):  # absent, or "max"
                    limits.append(int((root / folder / file).read_text()))
    return min(limits)


def check_fits(config: Any, dtype: torch.dtype, device: str) -> None:
    """Refuse a model whose weights alone are more than there is room for."""
    if not (weights := weight_bytes(config, dtype)):
        return
    fixes = ["use dtype='bfloat16'"] * (dtype.itemsize > 2) + ["choose a smaller model"]
    needs = f"This model's weights take {weights / 1e9:.3g} GB in {str(dtype).removeprefix('torch.')}"
    on_gpu = torch.device(device).type == "cuda"
    if on_gpu and weights > (room := torch.cuda.get_device_properties(torch.device(device)).total_memory):
        raise ValueError(
            f"{needs}, and the GPU's memory is {room / 1e9:.3g} GB; "
            f"{', '.join(fixes)}, or spread it over several GPUs with device_map='auto'."
        )
    if on_gpu and config.dtype == dtype and not has_hooked_transformer():
        return  # the files are mapped, and never copied whole into the host's memory
    # A HookedTransformer is a second copy, and every process that torchrun starts here loads its own.
    processes = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    copies = processes * (2 if has_hooked_transformer() else 1)
    if weights * copies > (room := host_bytes()):
        fixes = ["start fewer processes"] * (processes > 1) + fixes
        times = f", loading holds {copies} copies of them" * (copies > 1)
        raise ValueError(f"{needs}{times}, and the memory here is {room / 1e9:.3g} GB; {' or '.join(fixes)}.")
