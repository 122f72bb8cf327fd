"""Where to compute, in which dtype, and how much at once."""

import os
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch
from torch import Tensor

from moequant.errors import MoequantError
from moequant.system.launch import current_launch

HOST = torch.device("cpu")
_PINNED_BYTES = 32 << 20  # at a time: pinning is slow, and torch reuses the buffers that it has pinned
_OWN_CGROUPS, _CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# By controller, which version 2 leaves unnamed: the files of the limit and the usage, and the prefix in memory.stat.
_CGROUP_FILES = {
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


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


def cpu_has(instructions: str) -> bool:
    return bool(torch.cpu.get_capabilities().get(instructions))


def compute_dtype(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """The model's own dtype, unless this CPU would have to emulate it, which is far slower than fp32."""
    native = device.type != "cpu" or (dtype == torch.bfloat16 and cpu_has("avx512_bf16"))
    return dtype if native else torch.float32


def batch_tokens(device: torch.device) -> int:
    """Tokens in one call of a layer: enough to fill a GPU, few enough to stay in a CPU's cache."""
    return 1024 if device.type == "cpu" else 16384


def limit_kernel_caches() -> None:
    """Each expert gets another number of tokens in every call. On a CPU torch keeps a kernel for each of the
    last 1,024 shapes, which costs over a gigabyte and saves no time. It reads these at its first 16-bit matmul."""
    for variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(variable, "64")


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """A copy on a GPU of a tensor on the host. It goes through pinned memory, so the host does not wait for the GPU."""
    copy = torch.empty_like(tensor, device=device, memory_format=torch.contiguous_format)
    step = _PINNED_BYTES // tensor.itemsize
    for piece, place in zip(tensor.reshape(-1).split(step), copy.view(-1).split(step), strict=True):
        place.copy_(piece.pin_memory(), non_blocking=True)
    return copy


def download(tensor: Tensor) -> Tensor:
    """On the host. A GPU's tensor comes into pinned memory, which is several times faster and is reused."""
    return torch.empty_like(tensor, device=HOST, pin_memory=True).copy_(tensor) if tensor.is_cuda else tensor


def free_memory(device: torch.device) -> int:
    """Bytes that this process may still take. The ranks on one machine get equal shares of its memory."""
    if device.type == "cpu":
        return min([psutil.virtual_memory().available, *_free_in_cgroups()]) // current_launch().local_count
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def _free_in_cgroups() -> Iterator[int]:
    """What is left under each limit that a container or a batch system has set on this process or a group above it."""
    for line in _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else ():
        _, controller, path = line.split(":", 2)
        if controller not in _CGROUP_FILES:
            continue
        (*names, prefix), own = _CGROUP_FILES[controller], Path(path.lstrip("/"))
        for group in (own, *own.parents):
            folder = _CGROUP_ROOT / controller / group
            try:
                limit, usage = (int((folder / name).read_text()) for name in names)
                counters = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
            except (OSError, ValueError):  # not visible from inside the container, or a limit of "max"
                continue
            cached = sum(int(counters.get(prefix + name, 0)) for name in ("active_file", "inactive_file"))
            yield max(0, limit - usage + cached)  # cached files count as usage, but give way


def solver_elements(device: torch.device) -> int:
    """The size of one working array of the solver, which holds about eight. Fixed, so that results do not vary."""
    return 4 << 20 if device.type == "cpu" else 128 << 20
