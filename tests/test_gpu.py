"""A real GPU gives the CPU's results. `make test-gpu` runs these; `test_devices.py` has the same cases."""

from functools import cache

import calls
import pytest
import torch
from placements import every_case, every_toy_case, needs_the_bridge

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA GPU")


@cache
def world(family, **placement):
    return calls.World(calls.load(family, **placement))


@every_case
def test_a_gpu_agrees_with_the_cpu(family, case):
    calls.assert_agrees(case, calls.run(case, world(family, device="cuda")), calls.expected(case, family))


@needs_the_bridge
@every_toy_case
def test_a_spread_model_agrees_with_the_cpu(case):
    calls.assert_agrees(
        case, calls.run(case, world("toy", device=None, device_map="auto")), calls.expected(case)
    )


@every_toy_case
def test_bfloat16_gives_finite_results(case):
    calls.assert_finite(calls.run(case, world("toy", device="cuda", dtype="bfloat16")))
