"""Where a run keeps its activations. All arithmetic on them is done on the device, so the place changes no result."""

import math
import os
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from moequant.checkpoint.output import OutputFolder
from moequant.errors import MoequantError
from moequant.system.devices import HOST, free_memory

_HOST_LIMIT = 2 << 30  # bytes always allowed; the rest is mapped from a file, which the system caches if it can
_SHARE_OF_FREE_MEMORY = 0.15  # of the host's, for one array that a GPU has no room for


@dataclass(frozen=True)
class Placement:
    """Chosen once for a run."""

    routed: torch.device  # of the experts' inputs, and of the array that they add to. Each expert reads scattered rows.
    streams: torch.device  # of all others, which are read in order and so cost little to fetch from the host


def allocate(
    *shape: int, dtype: torch.dtype, place: torch.device, device: torch.device, folder: OutputFolder
) -> Tensor:
    """An array at `place`, for a run on `device`. One that is too large for the host's memory is mapped from a file."""
    size = math.prod(shape) * dtype.itemsize
    limit = _HOST_LIMIT if device.type == "cpu" else max(_HOST_LIMIT, _SHARE_OF_FREE_MEMORY * free_memory(HOST))
    if place.type != "cpu" or size < limit:
        return torch.empty(shape, dtype=dtype, device=place)
    with tempfile.NamedTemporaryFile(dir=folder.work) as file:  # the mapping outlives the name
        _reserve(file.fileno(), size, folder.path)
        return torch.from_file(file.name, shared=True, size=math.prod(shape), dtype=dtype).view(shape)


def _reserve(descriptor: int, size: int, folder: Path) -> None:
    """A write to a mapped file on a full disk raises no error: it kills the process."""
    try:
        if size and hasattr(os, "posix_fallocate"):
            os.posix_fallocate(descriptor, 0, size)
    except OSError as error:
        raise MoequantError(
            f"cannot spill activations to {folder} ({error}); the same command will resume the run"
        ) from error
