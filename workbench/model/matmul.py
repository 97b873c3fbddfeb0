"""Faster kernels for the model's matrix products on a CPU, with the same arithmetic.

On AMD processors float32 goes through oneDNN: PyTorch's default, MKL, leaves their AVX-512 unused and runs at
under half the speed. bfloat16 goes through float32 on processors that would only emulate it.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor
from torch.overrides import TorchFunctionMode

CAPABILITIES = torch.cpu.get_capabilities() if hasattr(torch.cpu, "get_capabilities") else {}
PREFERS_ONEDNN = (
    torch.backends.mkldnn.is_available()
    and torch.backends.cpu.get_cpu_capability() == "AVX512"
    and "Intel" not in CAPABILITIES.get("cpu_name", "")
)
MIN_WIDTH = 128  # below these sizes, setting up a kernel costs more than it saves
MIN_ROWS = 4
EMULATES_BFLOAT16 = CAPABILITIES.get("avx512_bf16") is False
MIN_WIDENED_ROWS = 32
WIDENED_AT_ONCE = 1024  # rows of the weight, so that its float32 copy stays small


def linear(x: Tensor, weight: Float[Tensor, "d_out d_in"], bias: Tensor | None = None) -> Tensor:
    """`torch.nn.functional.linear`, by the faster kernel where that applies."""
    trains = torch.is_grad_enabled() and any(p is not None and p.requires_grad for p in (weight, bias))
    if trains or not x.is_cpu or x.dtype != weight.dtype:
        return F.linear(x, weight, bias)
    rows = x.shape[:-1].numel()
    if PREFERS_ONEDNN and x.dtype == torch.float32 and x.shape[-1] >= MIN_WIDTH and rows >= MIN_ROWS:
        kernel = _onednn
    elif EMULATES_BFLOAT16 and x.dtype == torch.bfloat16 and (rows >= MIN_WIDENED_ROWS or x.requires_grad):
        kernel = _widened
    else:
        return F.linear(x, weight, bias)
    return _FrozenLinear.apply(kernel, x, weight, bias) if x.requires_grad else kernel(x, weight, bias)


def _widened(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Sum in float32 and round once, as bfloat16 hardware does."""
    wide, result = x.float(), x.new_empty(*x.shape[:-1], len(weight))
    for first in range(0, len(weight), WIDENED_AT_ONCE):
        part = slice(first, first + WIDENED_AT_ONCE)
        result[..., part] = F.linear(wide, weight[part].float(), None if bias is None else bias[part].float())
    return result


def _onednn(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if not weight.T.is_contiguous():
        weight = weight.contiguous()
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


class _FrozenLinear(torch.autograd.Function):
    """The same kernel in both directions. Only the weight is kept between them, and no copy of it."""

    @staticmethod
    def forward(ctx: Any, kernel: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.kernel = kernel
        ctx.save_for_backward(weight)
        return kernel(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor, None, None]:
        return None, ctx.kernel(gradient, ctx.saved_tensors[0].T, None), None, None


class _Routed(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.linear and not kwargs:
            return linear(*args)
        if func is torch.addmm and not kwargs and args[0].ndim == 1:  # GPT-2 and HookedTransformer's MLP
            return linear(args[1], args[2].T, args[0])
        return func(*args, **(kwargs or {}))


def fast_matmuls(embedding: Float[Tensor, "vocab d_model"]) -> AbstractContextManager[Any]:
    """Within this block, the linear layers of a model with this embedding use `linear`."""
    faster = EMULATES_BFLOAT16 if embedding.dtype == torch.bfloat16 else PREFERS_ONEDNN
    return _Routed() if faster and embedding.is_cpu and embedding.shape[-1] >= MIN_WIDTH else nullcontext()
