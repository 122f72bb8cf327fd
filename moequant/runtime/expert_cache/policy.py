"""Which experts hold the slots. This is bookkeeping alone, so a routing trace can be replayed through it."""

from collections.abc import Collection, Sequence

import numpy
from numpy.typing import NDArray

HALF_LIFE = 16  # tokens; on Granite the hit rate is within half a point of its best from 4 to 32
_EMPTY = -1


class DecayedFrequency:
    """Evicts the expert that recent tokens chose least. A key is layer * E + expert."""

    def __init__(self, frequencies: NDArray[numpy.float64], capacity: int) -> None:
        """frequencies [L, E] are the shares of tokens expected to choose each expert. The highest start in slots."""
        self.scores, self.capacity = frequencies.astype(numpy.float64), capacity
        layers, self.experts = frequencies.shape
        keys = numpy.arange(layers * self.experts)
        self.keys = numpy.lexsort((keys % self.experts, -self.scores.ravel()))[:capacity]  # ties spread over layers
        self.slots = {key: slot for slot, key in enumerate(self.keys.tolist())}

    def observe(self, layer: int, counts: NDArray[numpy.int64], tokens: int) -> None:
        """Of these tokens, counts [E] chose each expert. Every layer ages by its own calls, so none is favoured."""
        kept, scores = 0.5 ** (tokens / HALF_LIFE), self.scores[layer]
        scores *= kept
        scores += counts * ((1 - kept) / tokens)

    def admit(self, keys: Sequence[int], busy: Collection[int] = ()) -> list[tuple[int, int]]:
        """Give slots to as many of `keys` as fit beside the `busy` slots, first ones first.

        Returns the (key, slot) of each that must now be loaded.
        """
        absent = [key for key in keys if key not in self.slots]
        if not absent:
            return []
        spared = list({*busy, *(self.slots[key] for key in keys if key in self.slots)})
        count = min(len(absent), self.capacity - len(spared))
        scores = self.scores.take(self.keys)
        if len(self.slots) < self.capacity:
            scores[self.keys == _EMPTY] = -numpy.inf
        scores[spared] = numpy.inf
        loads = list(zip(absent, scores.argpartition(max(count - 1, 0))[:count].tolist(), strict=False))
        for key, slot in loads:
            self.slots.pop(int(self.keys[slot]), None)
            self.keys[slot], self.slots[key] = key, slot
        return loads

    def forget(self) -> None:
        """No slot can be trusted to hold its expert."""
        self.slots.clear()
        self.keys[:] = _EMPTY
