"""A GPU that is only a tag on CPU tensors. It refuses what CUDA would refuse, and counts what would make the host wait.

The arithmetic is the CPU's. The tags are kept on storages, so that views inherit them. A torch function mode belongs to
one thread and is off inside a backward pass, so other threads and gradient hooks see plain CPU tensors.
"""

import weakref
from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS, grouped_mm_experts_forward

from moequant.algorithms import gptq, scale_search
from moequant.calibration import backprop
from moequant.kernels import dispatch
from moequant.pipeline import loop as pipeline
from moequant.system import first_use
from moequant.system.overlap import Background

GPU, HOST = torch.device("cuda", 0), torch.device("cpu")
_READ_VALUES = {"item", "tolist", "nonzero", "linalg_solve", "__bool__", "__int__", "__float__", "__index__"}
_IGNORE_DEVICES = {"copy_", "expand_as", "view_as", "_has_compatible_shallow_copy_type", "grad", "__set__"}


def _tensors(value):
    if isinstance(value, tuple | list):
        return [tensor for each in value for tensor in _tensors(each)]
    return [value] if isinstance(value, Tensor) else []


def _as_one_kernel(function):
    """For an inner loop, whose thousands of small operators would take long to follow. Its inputs are still checked."""

    def kernel(*arguments):
        assert len({each.device for each in _tensors(arguments)}) == 1
        with torch._C.DisableTorchFunction():
            function(*arguments)

    return kernel


class PretendedGpu(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.waits = 0
        self._storages = weakref.WeakSet()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), function.__name__
        if name == "__get__" and self._holds(args[0]):
            answers = {"device": GPU, "is_cuda": True, "is_cpu": False}
            if (attribute := function.__self__.__name__) in answers:
                return answers[attribute]
        if name in ("to", "cpu", "type_as"):
            return self._moved(name, *args, **kwargs)
        if name == "pin_memory":
            return args[0].clone()
        kwargs.pop("pin_memory", None)

        tensors = _tensors((*args, *kwargs.values()))
        self._check(name, args, kwargs, tensors)
        on_gpu = any(map(self._holds, tensors[:1] if name in _IGNORE_DEVICES else tensors))
        if (asked := kwargs.get("device")) is not None:
            on_gpu = torch.device(asked).type == "cuda"
            kwargs["device"] = HOST if on_gpu else asked
            self.waits += on_gpu and name == "tensor"
        # What only CUDA has: a matmul with a wider result, and a histogram of integers.
        if dtype := kwargs.pop("out_dtype", torch.float32 if name == "histc" else None):
            args = [each.to(dtype) for each in args]
        result = function(*args, **kwargs)
        for each in _tensors(result) if on_gpu else ():
            if not any(each is given for given in tensors):
                self._tag(each)
        return result

    def _check(self, name, args, kwargs, tensors):
        on_gpu = [each for each in tensors if self._holds(each)]
        on_host = [each for each in tensors if not self._holds(each) and not each.is_meta]
        if name == "copy_":
            self.waits += bool(on_gpu and on_host and not kwargs.get("non_blocking"))
        self.waits += bool(on_gpu) and name in _READ_VALUES
        if name in ("__getitem__", "__setitem__"):
            indices = [each for each in _tensors(args[1]) if each.ndim]
            mixed = not self._holds(args[0]) and any(map(self._holds, indices))
            if indices and name == "__setitem__" and isinstance(args[2], Tensor) and args[2].ndim:
                mixed |= self._holds(args[0]) != self._holds(args[2])
        elif name in ("numpy", "__array__"):
            mixed = bool(on_gpu)
        else:
            mixed = name not in _IGNORE_DEVICES and on_gpu and any(each.ndim for each in on_host)
        if mixed:
            raise RuntimeError(f"{name} was given tensors on both {GPU} and {HOST}")

    def _moved(self, name, tensor, *args, copy=False, **kwargs):
        device, dtype = (HOST, None) if name == "cpu" else (None, None)
        for each in (*args, *kwargs.values()):
            if isinstance(each, Tensor):
                device, dtype = GPU if self._holds(each) else each.device, each.dtype
            elif isinstance(each, torch.dtype):
                dtype = each
            elif isinstance(each, str | torch.device):
                device = torch.device(each)
        on_gpu = self._holds(tensor) if device is None else device.type == "cuda"
        crosses = on_gpu != self._holds(tensor)
        self.waits += crosses
        moved = tensor.to(HOST if on_gpu else device, dtype, copy=copy or crosses)
        return self._tag(moved) if on_gpu else moved

    def _holds(self, tensor):
        return isinstance(tensor, Tensor) and tensor.untyped_storage() in self._storages

    def _tag(self, tensor):
        self._storages.add(tensor.untyped_storage())
        return tensor


@contextmanager
def pretended_gpu(free=80 << 30):
    """Within this block there is a `cuda:0` with that many bytes free. Its Triton kernels are not used."""
    with (
        patch.multiple(
            torch.cuda,
            device_count=lambda: 1,
            get_device_capability=lambda _=None: (9, 0),
            mem_get_info=lambda _: (free, free),
            memory_reserved=lambda _: 0,
            memory_allocated=lambda _: 0,
        ),
        # Its own choice of kernel would ask the driver.
        patch.object(ALL_EXPERTS_FUNCTIONS, "get_interface", lambda *_: grouped_mm_experts_forward),
        patch.object(first_use, "_on_gpu", lambda _: False),
        patch.object(dispatch, "_on_gpu", lambda _: False),
        patch.multiple(gptq, _LEAF=128, _round_leaf=_as_one_kernel(gptq._round_leaf)),
        patch.object(scale_search, "_uploaded", scale_search.cache(scale_search._uploaded.__wrapped__)),
        patch.object(pipeline, "Background", lambda _: Background(False)),
        patch.object(backprop, "Background", lambda _: Background(False)),
        PretendedGpu() as gpu,
    ):
        yield gpu
