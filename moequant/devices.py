"""Where to compute, in which dtype, and how much at once."""

import os

import psutil
import torch

from moequant.errors import MoequantError


def choose_device(name: str | torch.device | None = None) -> torch.device:
    """The device that was asked for, else the GPU if there is one."""
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    except RuntimeError as error:
        raise MoequantError(f"{name} is not a device; use cpu, cuda or cuda:N") from error
    if device.type not in ("cpu", "cuda"):
        raise MoequantError(f"the device {name} is not supported; use cpu, cuda or cuda:N")
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise MoequantError(f"there is no device {name}: torch sees {torch.cuda.device_count()} GPUs")
    return device


def compute_dtype(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """The model's own dtype, unless this processor would have to emulate it, which is far slower than fp32."""
    native = device.type != "cpu" or (dtype == torch.bfloat16 and torch.cpu._is_avx512_bf16_supported())
    return dtype if native else torch.float32


def batch_tokens(device: torch.device) -> int:
    """Tokens in one call of a layer: enough to fill a GPU, few enough to stay in a processor's cache."""
    return 1024 if device.type == "cpu" else 16384


def limit_kernel_caches() -> None:
    """Each expert gets another number of tokens in every call. On a processor torch keeps a kernel for each of the
    last 1,024 shapes, which costs over a gigabyte and saves no time. It reads these at its first 16-bit product."""
    for variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(variable, "64")


def free_memory(device: torch.device) -> int:
    if device.type == "cpu":
        return psutil.virtual_memory().available
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def solver_elements(device: torch.device) -> int:
    """The size of one working array of the solver, which holds about eight. Fixed, so that results do not vary."""
    return 4 << 20 if device.type == "cpu" else 128 << 20
