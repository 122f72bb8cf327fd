"""Slots of one size, shared by all layers whose experts have that size."""

from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

from moequant.kernels.slots import Turn
from moequant.runtime.expert_cache.policy import DecayedFrequency
from moequant.runtime.expert_cache.stats import CacheStats


class Mover(Protocol):
    """Copies experts into slots in the background."""

    def start(self, key: int, slot: int) -> None:
        """Begin a copy. It lands after any earlier one into that slot."""

    def wait(self, slot: int) -> bool:
        """Kernels that are launched after this see the slot filled. Returns whether its bytes had yet to arrive."""

    def release(self) -> None:
        """Copies that are started after this leave the kernels launched so far undisturbed."""


class Pool:
    def __init__(self, policy: DecayedFrequency, mover: Mover, expert_bytes: int, stats: CacheStats) -> None:
        self.policy, self._mover, self._expert_bytes, self._stats = policy, mover, expert_bytes, stats
        self._busy: list[int] = []  # the slots of the turn in progress

    def warm(self) -> None:
        """One at a time: what is read far ahead may be dropped again when memory is short."""
        for key, slot in self.policy.slots.items():
            self._mover.start(key, slot)
            self._mover.wait(slot)
            self._mover.release()

    def turns(self, layer: int, look_ahead: Callable[[], None], experts: Sequence[int]) -> Iterator[Turn]:
        """The experts, as many at a time as there are slots. `look_ahead` runs while the last ones arrive."""
        policy, mover, stats = self.policy, self._mover, self._stats
        first = layer * policy.experts
        present = [first + expert for expert in experts if first + expert in policy.slots]
        absent = [first + expert for expert in experts if first + expert not in policy.slots]
        stats.hits += len(present)
        stats.misses += len(absent)
        waiting = present + absent  # in this order none is evicted before its turn
        while waiting:
            keys, waiting = waiting[: policy.capacity], waiting[policy.capacity :]
            self._load(keys)
            self._busy = [policy.slots[key] for key in keys]
            if not waiting:
                look_ahead()
            late = [key for key, slot in zip(keys, self._busy, strict=True) if mover.wait(slot)]
            stats.late += sum(key not in absent for key in late)
            yield {key - first: slot for key, slot in zip(keys, self._busy, strict=True)}
            mover.release()
            self._busy = []

    def prefetch(self, layer: int, experts: Sequence[int]) -> None:
        self._load([layer * self.policy.experts + expert for expert in experts])

    def count_bypass(self, experts: int) -> None:
        """These were read where they are stored, through no slot."""
        self._stats.misses += experts
        self._stats.bytes_moved += experts * self._expert_bytes

    def recover(self) -> None:
        """After an error or Ctrl-C, a slot may be booked for an expert that was never copied into it."""
        self.policy.forget()
        self._mover.release()
        self._busy = []

    def _load(self, keys: Sequence[int]) -> None:
        for key, slot in self.policy.admit(keys, self._busy):
            self._mover.start(key, slot)
            self._stats.bytes_moved += self._expert_bytes
