"""The module that stands in for one layer's experts."""

import threading
from functools import partial
from typing import NamedTuple

import numpy
import torch
from torch import Tensor, nn

from moequant.kernels.slots import Slots, rebind
from moequant.runtime.expert_cache.disk import DiskStore
from moequant.runtime.expert_cache.pinned import PinnedStore
from moequant.runtime.expert_cache.pool import Pool
from moequant.runtime.routers import guess_experts

_GUESS_TOKENS = 512  # bounds the cost for a long prompt; more would add hardly any experts


class NextLayer(NamedTuple):
    router: nn.Module
    top_k: int
    pool: Pool
    layer: int

    def prefetch(self, hidden: Tensor) -> None:
        """One layer changes the residual stream little, so the input [T, H] of the layer before predicts this one's."""
        self.pool.prefetch(self.layer, guess_experts(self.router, hidden[-_GUESS_TOKENS:], self.top_k))


class CachedExperts(nn.Module):
    def __init__(
        self, slotted: nn.Module, pool: Pool, store: DiskStore | PinnedStore, layer: int, lock: threading.Lock
    ) -> None:
        """`slotted` is the kernel's module over the pool's slots, and `layer` is counted within the pool."""
        super().__init__()
        self.slotted, self.pool, self.layer = slotted, pool, layer
        self.next: NextLayer | None = None
        self._store, self._lock = store, lock
        self._on_host: partial[Tensor] | None = None  # wrapped, so that its stacks do not count as the model's

    def keep(self, experts: nn.Module) -> None:
        self._store.put(self.layer, list(experts.buffers()))
        if isinstance(self._store, PinnedStore) and hasattr(experts, "needs_one_turn"):
            self._on_host = partial(rebind(experts, self._store.layers[self.layer]))

    @torch.compiler.disable
    def forward(self, hidden: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        """The weighted sum [T, H] of each token's experts, from hidden [T, H], ids [T, k] and weights [T, k]."""
        if not len(ids):
            return torch.zeros_like(hidden)
        with self._lock:
            try:
                return self._run(hidden, ids, weights)
            except BaseException:
                self.pool.recover()
                if self.next:
                    self.next.pool.recover()
                raise

    def _run(self, hidden: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        pool, policy = self.pool, self.pool.policy
        counts = numpy.bincount(ids.cpu().numpy().ravel(), minlength=policy.experts)  # waits for a GPU
        needed = counts.nonzero()[0].tolist()
        policy.observe(self.layer, counts, len(ids))
        if len(needed) > policy.capacity and self._on_host and self.slotted.needs_one_turn(ids):  # type: ignore[operator]
            # Turns would change the order of addition. That kernel reads each weight once, so it can read the host's.
            pool.count_bypass(len(needed))
            return self._on_host(hidden, ids, weights)
        look_ahead = partial(self.next.prefetch, hidden) if self.next else lambda: None
        slots = Slots(policy.experts, needed, partial(pool.turns, self.layer, look_ahead))
        out: Tensor = self.slotted(hidden, ids, weights, slots)
        return out
