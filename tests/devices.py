"""Real CPU tensors that claim to be on a GPU, and fail where that GPU's tensors would.

Fake tensors would not do, since the package branches on values. Inside `backward`, nothing is checked.
"""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

CPU = torch.device("cpu")
QUESTIONS = {
    "device": lambda device: device,
    "is_cpu": lambda device: device.type == "cpu",
    "is_cuda": lambda device: device.type == "cuda",
    "is_mps": lambda device: device.type == "mps",
}
MAY_MIX = {"copy_", "view_as", "expand_as", "reshape_as", "tensor_split", "backward", "__set__", "_parse_to"}
MAY_MIX |= {"_has_compatible_shallow_copy_type", "broadcast_tensors"}


class DeviceError(Exception):
    """Not a RuntimeError, which a fallback might swallow."""


def where(tensor):
    """The claim is kept on the storage, so views and parameters share it."""
    return getattr(tensor.untyped_storage(), "claimed", CPU) if tensor.layout == torch.strided else CPU


def claim(tensor, device):
    if device.type == "mps" and tensor.dtype == torch.float64:
        raise DeviceError("MPS has no float64")
    if device != CPU:
        tensor.untyped_storage().claimed = device


def tensors(values):
    if isinstance(values, list | tuple):
        return [each for value in values for each in tensors(value)]
    return [values] if isinstance(values, Tensor) else []


def named(device):
    device = torch.device(device)
    return CPU if device.type == "cpu" else torch.device(device.type, device.index or 0)


class Devices(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = function.__name__, dict(kwargs or {})
        if name == "__get__":
            asked = function.__self__.__name__
            if asked in QUESTIONS and not args[0].is_meta:
                return QUESTIONS[asked](where(args[0]))
            found = function(*args)
            if asked == "grad" and found is not None:
                claim(found, where(args[0]))
            return found
        if name in MAY_MIX or function is torch.device or name.startswith("_foreach"):
            return function(*args, **kwargs)
        if name == "grad":
            found = function(*args, **kwargs)
            for gradient, source in zip(found, tensors(args[1]), strict=True):
                if gradient is not None:
                    claim(gradient, where(source))
            return found
        if name in ("numpy", "__array__") and where(args[0]) != CPU and not kwargs.get("force"):
            raise DeviceError(f"numpy cannot read {where(args[0])} memory")

        given = tensors([*args, *kwargs.values()])
        device = _destination(name, args, kwargs) or _shared(name, args, given)
        if device.type == "meta":
            return function(*args, **kwargs)
        if kwargs.get("generator") is not None and device != CPU:
            raise DeviceError(f"{name} has a CPU generator for {device}")
        if kwargs.get("device") is not None:
            kwargs["device"] = CPU
        if name == "to":
            args = [CPU if isinstance(each, str | torch.device) else each for each in args]
        result = args[0] if name == "cuda" else function(*args, **kwargs)
        if isinstance(result, Tensor):
            return _placed(device, given, result)
        for each in tensors(result):
            claim(each, device)
        return result


def _destination(name, args, kwargs):
    """The device that a call names, if any."""
    if name in ("cpu", "cuda"):
        return named(name)
    if kwargs.get("device") is not None:
        return named(kwargs["device"])
    if name in ("to", "type_as") and len(args) > 1 and not isinstance(args[1], torch.dtype | None):
        return where(args[1]) if isinstance(args[1], Tensor) else named(args[1])
    if name in ("tensor", "as_tensor") and not isinstance(args[0], Tensor):
        return CPU
    return where(args[0]) if name.startswith("new_") else None


def _shared(name, args, given):
    """The one device of a call's tensors. As in torch, a CPU scalar or index goes with any."""
    if name in ("__getitem__", "__setitem__"):
        indices = [each for each in tensors(args[1]) if each.ndim]
        lists = any(isinstance(each, list) for each in (args[1] if isinstance(args[1], tuple) else [args[1]]))
        values = tensors(args[2:]) if indices or lists else []  # to a slice, a value is copied
        given = [each for each in indices if where(each) != CPU] + values
        devices = {where(args[0])}
    else:
        devices = set()
    devices |= {where(each) for each in given if each.ndim or where(each) != CPU or name == "stack"}
    if len(devices) > 1:
        raise DeviceError(f"{name} got tensors on {sorted(map(str, devices))}")
    return devices.pop() if devices else CPU


def _placed(device, given, result):
    if result.layout != torch.strided or where(result) == device:
        return result
    if any(
        each.layout == torch.strided and each.untyped_storage() is result.untyped_storage() for each in given
    ):
        result = result.clone()  # a move makes a copy
    claim(result, device)
    return result


def place(model, first, second=None):
    """Put a model on a claimed device. With two, its later blocks get the second, as under accelerate."""
    first, middle = named(first), len(model.blocks) // 2
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.data = tensor.data.clone()
        claim(tensor, first)
    model.cfg.device = str(first)
    if second is not None:
        from accelerate.hooks import AlignDevicesHook, add_hook_to_module

        plain, later = model.original_model, [*model.blocks[middle:], model.ln_final]
        for tensor in (each for part in later for each in (*part.parameters(), *part.buffers())):
            claim(tensor, named(second))
        homes = {
            part: named(second) if part in later else first for part in (*model.blocks, *later, model.unembed)
        }
        for part, device in homes.items():
            for module in part.original_component.modules():
                if module is part.original_component or (
                    not list(module.children()) and list(module.parameters())
                ):
                    hook = AlignDevicesHook()
                    add_hook_to_module(module, hook)
                    hook.execution_device = device
        add_hook_to_module(plain, AlignDevicesHook())
    return model
