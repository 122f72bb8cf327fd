"""What an expert cache has done."""

from collections import deque
from dataclasses import dataclass, field

import numpy

from moequant.system.sizes import format_size

_TIMED_TOKENS = 100_000  # the latest are kept, so that a long run does not grow


@dataclass
class CacheStats:
    """Each distinct expert that one call of a layer needs is a hit or a miss."""

    hits: int = 0  # it was in the cache, or a prefetch had been started for it
    late: int = 0  # of the hits: that prefetch had not finished
    misses: int = 0
    bytes_moved: int = 0  # for misses and for prefetches, wrong ones included
    token_seconds: deque[float] = field(default_factory=lambda: deque(maxlen=_TIMED_TOKENS), repr=False)

    @property
    def hit_rate(self) -> float:
        return self.hits / max(1, self.hits + self.misses)

    @property
    def late_rate(self) -> float:
        """The part of `hit_rate` that was late."""
        return self.late / max(1, self.hits + self.misses)

    @property
    def p95_token_ms(self) -> float | None:
        """Over the forward passes that took one token a row. None before the first."""
        return float(numpy.percentile(self.token_seconds, 95)) * 1e3 if self.token_seconds else None

    def reset(self) -> None:
        vars(self).update(vars(CacheStats()))

    def __str__(self) -> str:
        text = f"{self.hit_rate:.1%} hits ({self.late_rate:.1%} late), {format_size(self.bytes_moved)} moved"
        return text if self.p95_token_ms is None else f"{text}, P95 {self.p95_token_ms:,.1f} ms a token"
