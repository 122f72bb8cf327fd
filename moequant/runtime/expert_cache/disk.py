"""Where a CPU's experts wait: in a temporary file, already in the kernel's layout.

A miss is then one read straight into a slot, where the checkpoint's own files would need repacking at every miss.
The file is read and not mapped, so its pages never count as this process's memory.

The system does the background work: it is told which bytes to read ahead, and they are copied into their slot when a
kernel needs them. Reader threads were slower, since each read takes the interpreter's lock from the decoding loop.
"""

import contextlib
import os
import shutil
import tempfile
import weakref
from collections.abc import Sequence

import numpy
import torch
from torch import Tensor

from moequant.errors import MoequantError
from moequant.system.sizes import format_size

_ADVICE_BYTES = 128 << 10  # Linux cuts a longer request down to the disk's read-ahead limit, which can be this low
_LARGE_FILES = "/var/tmp"  # /tmp is often held in memory


class DiskStore:
    def __init__(self, layers: int, experts: int, expert_bytes: int) -> None:
        if not hasattr(os, "preadv"):
            raise MoequantError("on a CPU, --expert-cache needs Linux or macOS")
        self._experts, self._expert_bytes = experts, expert_bytes
        default = _LARGE_FILES if os.access(_LARGE_FILES, os.W_OK) else tempfile.gettempdir()
        self._folder, needed = os.environ.get("TMPDIR") or default, layers * experts * expert_bytes
        try:
            if needed > (free := shutil.disk_usage(self._folder).free):
                raise OSError(f"they take {format_size(needed)}, and {format_size(free)} is free")
            self.file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115  (it lives as long as the model)
        except OSError as error:
            raise self._unusable(error) from error
        weakref.finalize(self, self.file.close)
        if hasattr(os, "posix_fadvise"):  # reading ahead would fetch the next expert, which nobody asked for
            os.posix_fadvise(self.file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
        self._awaited: dict[int, int] = {}  # by slot: where in the file its expert lies, until it has been copied
        self._targets: list[list[memoryview]] = []  # by slot, one for each stack

    def put(self, layer: int, stacks: Sequence[Tensor]) -> None:
        """Keep a layer's stacks [E, ...], each expert's parts side by side."""
        try:
            self.file.seek(layer * self._experts * self._expert_bytes)
            for parts in _bytes_by_expert([stack.contiguous() for stack in stacks]):
                self.file.writelines(parts)
            self.file.flush()
        except OSError as error:
            raise self._unusable(error) from error

    def allocate(self, capacity: int, like: Sequence[Tensor]) -> list[Tensor]:
        """The slots: stacks [capacity, ...]. They come from numpy, which asks the system for huge pages."""
        stacks = [
            torch.from_numpy(numpy.empty((capacity, each[0].nbytes), numpy.uint8))
            .view(each.dtype)
            .view(capacity, *each.shape[1:])
            for each in like
        ]
        self._targets = _bytes_by_expert(stacks)
        return stacks

    def start(self, key: int, slot: int) -> None:
        first, end = key * self._expert_bytes, (key + 1) * self._expert_bytes
        self._awaited[slot] = first
        if hasattr(os, "posix_fadvise"):
            for offset in range(first, end, _ADVICE_BYTES):
                os.posix_fadvise(self.file.fileno(), offset, min(_ADVICE_BYTES, end - offset), os.POSIX_FADV_WILLNEED)

    def wait(self, slot: int) -> bool:
        if slot not in self._awaited:
            return False
        read = self.file.fileno(), self._targets[slot], self._awaited.pop(slot)
        with contextlib.suppress(AttributeError, OSError):  # the bytes are still on their way, or the system cannot say
            if os.preadv(*read, os.RWF_NOWAIT) == self._expert_bytes:
                return False
        if os.preadv(*read) != self._expert_bytes:
            raise MoequantError(f"the file of experts in {self._folder} was cut short; load the model again")
        return True

    def release(self) -> None:
        """A CPU's kernels have finished by the time they return."""

    def _unusable(self, error: OSError) -> MoequantError:
        return MoequantError(f"cannot keep the experts in {self._folder} ({error}); set TMPDIR to a folder on a disk")


def _bytes_by_expert(stacks: Sequence[Tensor]) -> list[list[memoryview]]:
    arrays = [stack.view(len(stack), -1).view(torch.uint8).numpy() for stack in stacks]
    return [[row.data for row in rows] for rows in zip(*arrays, strict=True)]
