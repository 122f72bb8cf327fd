"""Where a processor's experts wait: in a temporary file, already in the kernel's layout.

A miss is then one read straight into a slot, where the checkpoint's own files would need repacking at every miss.
The file is read and not mapped, so its pages never count as this process's memory.
"""

import os
import shutil
import tempfile
import weakref
from collections.abc import Sequence
from concurrent import futures

import numpy
import torch
from torch import Tensor

from moequant.errors import MoequantError
from moequant.sizes import format_size

_READERS = 4  # a solid-state disk needs several requests at once to reach its speed
_LARGE_FILES = "/var/tmp"  # /tmp is often held in memory


class DiskStore:
    def __init__(self, layers: int, experts: int, expert_bytes: int) -> None:
        if not hasattr(os, "preadv"):
            raise MoequantError("on a processor, --expert-cache needs Linux or macOS")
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
        self._readers = futures.ThreadPoolExecutor(_READERS, "moequant-experts")
        self._reads: dict[int, tuple[int, futures.Future[None]]] = {}  # by slot, with the key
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
        if slot in self._reads and not (earlier := self._reads[slot][1]).cancel():
            futures.wait([earlier])
        self._reads[slot] = key, self._readers.submit(self._read, key, slot)

    def is_moving(self, slot: int) -> bool:
        return slot in self._reads and not self._reads[slot][1].done()

    def wait(self, slot: int) -> None:
        if slot in self._reads:
            key, read = self._reads[slot]
            if read.cancel():  # no reader has got to it, and this thread has nothing else to do
                self._read(key, slot)
            else:
                read.result()
            del self._reads[slot]

    def release(self) -> None:
        """A processor's kernels have finished by the time they return."""

    def _read(self, key: int, slot: int) -> None:
        if os.preadv(self.file.fileno(), self._targets[slot], key * self._expert_bytes) != self._expert_bytes:
            raise MoequantError(f"the file of experts in {self._folder} was cut short; load the model again")

    def _unusable(self, error: OSError) -> MoequantError:
        return MoequantError(f"cannot keep the experts in {self._folder} ({error}); set TMPDIR to a folder on a disk")


def _bytes_by_expert(stacks: Sequence[Tensor]) -> list[list[memoryview]]:
    arrays = [stack.view(len(stack), -1).view(torch.uint8).numpy() for stack in stacks]
    return [[row.data for row in rows] for rows in zip(*arrays, strict=True)]
