"""Where a GPU's experts wait: in pinned host memory, from which a stream of its own copies them.

Nothing here makes the host wait. An event orders each copy before the kernels that read its slot, and `release`
orders those kernels before the copy that next overwrites it.
"""

import mmap
import weakref
from collections.abc import Sequence

import psutil
import torch
from torch import Tensor

from moequant.errors import MoequantError
from moequant.system.sizes import format_size

_PORTABLE_AND_MAPPED = 3  # cudaHostRegister's flags: every GPU can address the memory


class PinnedStore:
    def __init__(self, layers: int, experts: int, expert_bytes: int, device: torch.device) -> None:
        needed, free = layers * experts * expert_bytes, psutil.virtual_memory().available
        if needed > free:
            raise MoequantError(
                f"the experts take {format_size(needed)} of host memory, and {format_size(free)} is free; "
                "--device cpu keeps them on disk"
            )
        self._experts, self._device = experts, device
        self.layers: dict[int, list[Tensor]] = {}  # stacks [E, ...], which a kernel can also read in place
        self._slots: list[Tensor] = []
        self._stream = torch.cuda.Stream(device)
        self._copies: dict[int, torch.cuda.Event] = {}  # by slot
        self._pinned: list[Tensor] = []
        weakref.finalize(self, _unpin, self._pinned, device).atexit = False

    def put(self, layer: int, stacks: Sequence[Tensor]) -> None:
        self.layers[layer] = [self._pinned_like(stack).copy_(stack) for stack in stacks]

    def allocate(self, capacity: int, like: Sequence[Tensor]) -> list[Tensor]:
        """The slots: stacks [capacity, ...] on the GPU."""
        self._slots = [each.new_empty(capacity, *each.shape[1:]) for each in like]
        for stack in self._slots:
            stack.record_stream(self._stream)  # or its memory could be handed out again under a prefetch
        self.release()  # kernels that are still queued may have owned this memory
        return self._slots

    def start(self, key: int, slot: int) -> None:
        layer, expert = divmod(key, self._experts)
        with torch.cuda.stream(self._stream):
            for slots, stack in zip(self._slots, self.layers[layer], strict=True):
                slots[slot].copy_(stack[expert], non_blocking=True)
        self._copies[slot] = self._stream.record_event()

    def wait(self, slot: int) -> bool:
        if slot not in self._copies or self._copies[slot].query():
            self._copies.pop(slot, None)
            return False
        torch.cuda.current_stream(self._device).wait_event(self._copies[slot])
        return True

    def release(self) -> None:
        self._stream.wait_stream(torch.cuda.current_stream(self._device))

    def _pinned_like(self, stack: Tensor) -> Tensor:
        """Pages of its own, pinned in place. torch's `pin_memory` rounds each size up to a power of two."""
        memory = torch.frombuffer(mmap.mmap(-1, stack.nbytes), dtype=stack.dtype)
        with torch.cuda.device(self._device):
            status = int(torch.cuda.cudart().cudaHostRegister(memory.data_ptr(), memory.nbytes, _PORTABLE_AND_MAPPED))
        if status:
            raise MoequantError(f"cannot pin host memory for the experts (CUDA error {status})")
        self._pinned.append(memory)
        return memory.view(stack.shape)


def _unpin(pinned: list[Tensor], device: torch.device) -> None:
    torch.cuda.synchronize(device)  # a copy or a kernel may still be reading
    for memory in pinned:
        torch.cuda.cudart().cudaHostUnregister(memory.data_ptr())
