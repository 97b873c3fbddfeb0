"""The GPU path, with no GPU: every public function on tensors that claim another device."""

import inspect
from functools import cache

import calls
import pytest
import torch
from devices import DeviceError, Devices, place
from placements import every_case, every_toy_case, needs_the_bridge

import workbench as wb
from workbench.hooks import functions


@cache
def world(family, *devices, **options):
    return calls.World(place(calls.load(family, **options), *devices))


def on_devices(case, *placement, **options):
    placed = world(*placement, **options)
    with Devices():
        return calls.run(case, placed)


def test_every_public_function_has_a_call():
    public = {name for name in wb.__all__ if not inspect.isclass(getattr(wb, name))}
    assert public == set(map(calls.function_of, calls.CALLS))


@every_case
def test_one_device_agrees_with_the_cpu(family, case):
    """MPS, since it refuses all that CUDA does, and float64 too."""
    calls.assert_agrees(case, on_devices(case, family, "mps"), calls.expected(case, family))


@pytest.mark.slow
@every_toy_case
def test_cuda_in_bfloat16_gives_finite_results(case):
    calls.assert_finite(on_devices(case, "toy", "cuda", dtype="bfloat16"))


@needs_the_bridge
@every_toy_case
def test_layers_on_two_devices_agree_with_the_cpu(case):
    calls.assert_agrees(case, on_devices(case, "toy", "cuda:0", "cuda:1"), calls.expected(case))


@needs_the_bridge
def test_the_two_devices_really_part_the_layers():
    model = world("toy", "cuda:0", "cuda:1").model
    with Devices():
        _, kept = model.run_with_cache(
            torch.arange(4, device="cuda:0")[None], names_filter=lambda name: "hook_z" in name
        )
        with pytest.raises(DeviceError, match="cuda:1"):
            torch.stack([kept[f"blocks.{layer}.attn.hook_z"] for layer in (0, model.cfg.n_layers - 1)])


def test_a_hook_that_does_not_move_its_vector_fails(monkeypatch):
    source = inspect.getsource(functions)
    assert "vector.to(activation)" in source
    broken = {}
    exec(source.replace("vector.to(activation)", "vector"), broken)
    for name, function in inspect.getmembers(functions, inspect.isfunction):
        if function.__module__ == functions.__name__:
            monkeypatch.setattr(function, "__code__", broken[name].__code__)
    calls.run("score", calls.World(calls.load()))
    with pytest.raises(DeviceError, match="got tensors on"):
        on_devices("score", "toy", "cuda")


@pytest.mark.parametrize(
    "fault",
    [
        lambda x: x + torch.ones(3),
        lambda x: x.to("cuda:1") * x,
        lambda x: torch.cat([x[:1], torch.ones(3)]),
        lambda x: torch.ones(3)[x > 0],
        lambda x: x.index_select(0, torch.tensor([0])),
        lambda x: x.__setitem__(torch.tensor([0, 1]), torch.ones(2)),
        lambda x: x.multinomial(1, generator=torch.Generator()),
        lambda x: torch.rand(3, device=x.device, generator=torch.Generator()),
        lambda x: x.detach().numpy(),
        lambda x: x.to("mps").double().cpu(),
        lambda x: torch.autograd.grad(x.requires_grad_().sum(), x)[0].numpy(),
    ],
)
def test_what_a_device_refuses_is_refused(fault):
    with Devices(), pytest.raises(DeviceError):
        fault(torch.ones(3, device="cuda"))


def test_what_a_device_allows_is_allowed():
    with Devices():
        home = torch.arange(3.0)
        x = home.to("mps")
        x[:2] = home[1:]
        picked = x[torch.tensor([2, 0])] * torch.tensor(2.0)
        assert (picked.device.type, home.device.type) == ("mps", "cpu")
        assert picked.cpu().double().numpy().tolist() == [4, 2] and home.tolist() == [0, 1, 2]
