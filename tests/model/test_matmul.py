"""The faster kernels against the same product in float64."""

import pytest
import torch
import torch.nn.functional as F

from workbench.model import matmul


@pytest.fixture(autouse=True)
def _on_any_processor(monkeypatch):
    monkeypatch.setattr(matmul, "PREFERS_ONEDNN", torch.backends.mkldnn.is_available())
    monkeypatch.setattr(matmul, "EMULATES_BFLOAT16", True)


def operands(dtype):
    generator = torch.Generator().manual_seed(0)
    shapes = [(2, 20, 160), (1100, 160), (1100,)]
    return [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]


@pytest.mark.parametrize("with_bias", [True, False])
@pytest.mark.parametrize(("dtype", "rtol"), [(torch.float32, 1e-5), (torch.bfloat16, 2**-8)])
def test_a_product_is_right_to_its_dtypes_last_place(dtype, rtol, with_bias):
    given = operands(dtype)[: 3 if with_bias else 2]
    found = matmul.linear(*given)
    assert found.dtype == dtype
    exact = F.linear(*(each.double() for each in given))
    torch.testing.assert_close(found.double(), exact, rtol=rtol, atol=1e-4)


@pytest.mark.parametrize(("dtype", "rtol"), [(torch.float32, 1e-4), (torch.bfloat16, 2**-8)])
def test_gradients_pass_through_frozen_weights(dtype, rtol):
    x, weight, bias = operands(dtype)
    matmul.linear(x.requires_grad_(), weight, bias).sum().backward()
    exact = weight.double().sum(dim=0).expand_as(x)
    torch.testing.assert_close(x.grad.double(), exact, rtol=rtol, atol=1e-3)
