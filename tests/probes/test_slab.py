import gc
import subprocess
import sys

import numpy as np
import pytest
import torch

from workbench.probes.slab import FileSlab, JoinedSlab, Slab

ROWS = torch.arange(7)
SHAPE = (2, 7, 4, 3, 5)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("WORKBENCH_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def filled(path=None, **options):
    values = torch.randn(SHAPE, generator=torch.Generator().manual_seed(0))
    slab = FileSlab.new(SHAPE, path) if path else Slab.empty(SHAPE, **options)
    for layer in range(2):
        for rows in ([5, 0, 3], [6, 1], [2, 4]):
            slab.write(layer, rows, values[layer, rows])
    return slab, values


@pytest.mark.parametrize("budget", [0, 10**6], ids=["file", "memory"])
class TestEitherStorage:
    @pytest.mark.parametrize("slots", [slice(None), slice(2), slice(-1, None), slice(1, 3)])
    def test_rows_written_in_any_order_are_read_back(self, budget, slots):
        slab, values = filled(budget=budget)
        assert torch.equal(slab.to_tensor(), values)
        assert torch.equal(slab.read(0, ROWS, slots), values[0, :, slots])
        assert torch.equal(slab.read(1, torch.tensor([4, 0, 4]), slots), values[1, [4, 0, 4], slots])

    def test_a_read_is_a_copy(self, budget):
        slab, values = filled(budget=budget)
        slab.read(0, ROWS).zero_()
        assert torch.equal(slab.read(0, ROWS), values[0])

    def test_half_precision_is_widened_and_unwritten_rows_are_zero(self, budget):
        slab = Slab.empty(SHAPE, budget=budget)
        slab.write(1, [2], torch.ones(1, 4, 3, 5, dtype=torch.bfloat16, requires_grad=True))
        assert slab.read(1, ROWS).dtype == torch.float32
        assert slab.to_tensor().sum() == slab.read(1, ROWS[2:3]).sum() == 60

    @pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
    def test_a_narrow_dtype_is_kept_exactly(self, budget, dtype):
        slab, values = filled(budget=budget, dtype=dtype)
        assert torch.equal(slab.to_tensor(), values.to(dtype).float())

    def test_joined_slabs_read_as_one(self, budget):
        slab, values = filled(budget=budget)
        joined, both = JoinedSlab([slab, Slab(-values)]), torch.cat([values, -values], dim=1)
        assert torch.equal(joined.read(1, torch.tensor([8, 0, 13, 6]), slice(2)), both[1, [8, 0, 13, 6], :2])


def test_only_a_slab_over_the_budget_gets_a_temporary_file_and_it_goes_with_the_slab(cache):
    assert Slab.empty(SHAPE).path is None
    slab = Slab.empty(SHAPE, budget=100)
    assert list(cache.rglob("*.npy")) == [slab.path]
    del slab
    gc.collect()
    assert not list(cache.rglob("*.npy"))


def test_a_named_file_stays_and_numpy_reads_it(tmp_path):
    path = tmp_path / "new" / "z.npy"
    slab, values = filled(path=path)
    del slab
    gc.collect()
    assert np.array_equal(np.load(path), values.numpy())
    assert torch.equal(FileSlab(path).read(1, ROWS), values[1])


def test_missing_truncated_and_foreign_files_are_refused(tmp_path):
    path = tmp_path / "z.npy"
    with pytest.raises(FileNotFoundError):
        FileSlab(path)
    slab, _ = filled(path=path)
    path.write_bytes(path.read_bytes()[:-8])
    with pytest.raises(ValueError, match="file size"):
        FileSlab(path)
    with pytest.raises(ValueError, match="truncated"):
        slab.read(1, ROWS)
    np.save(path, np.zeros(SHAPE))
    with pytest.raises(ValueError, match="float32"):
        FileSlab(path)


def test_a_slab_larger_than_the_disk_is_refused_at_once(cache):
    with pytest.raises(ValueError, match="GB free"):
        Slab.empty((10**4, 10**7, 10, 100, 100))
    assert not list(cache.rglob("*.npy"))


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
def test_memory_stays_far_below_the_size_of_the_file():
    script = """
import re, torch
from pathlib import Path
from workbench.probes import Slab
def peak(): return int(re.search(r"VmHWM:\\s+(\\d+)", Path("/proc/self/status").read_text())[1]) * 1024
before, slab = peak(), Slab.empty((1, 2048, 32, 8, 64), budget=0)
for first in range(0, 2048, 32):
    slab.write(0, range(first, first + 32), torch.ones(32, 32, 8, 64))
assert slab.read(0, torch.arange(2048), slice(1)).min() == 1
print((peak() - before) / slab.path.stat().st_size)
"""
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert float(run.stdout) < 0.3
