"""The cache of a whole model: how its bytes are shared out, and how it is set up while the model loads."""

import contextlib
import itertools
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy
import torch
from numpy.typing import NDArray
from torch import nn

from moequant.checkpoint.manifest import read_manifest
from moequant.checkpoint.reader import Weight
from moequant.errors import MoequantError
from moequant.kernels.slots import rebind
from moequant.models.stored import StoredModel, expert_modules
from moequant.runtime.expert_cache.disk import DiskStore
from moequant.runtime.expert_cache.layer import CachedExperts, NextLayer
from moequant.runtime.expert_cache.pinned import PinnedStore
from moequant.runtime.expert_cache.policy import DecayedFrequency
from moequant.runtime.expert_cache.pool import Pool
from moequant.runtime.expert_cache.stats import CacheStats
from moequant.system.sizes import format_minimum, format_size

_MOST_SLOTS = 1 << 15  # the GPU's decode kernel has 15 bits for one


class ExpertCache:
    """`model.expert_cache`. Layers whose experts are packed alike share one pool of slots."""

    def __init__(
        self,
        size: int,
        stored: StoredModel,
        take_experts: Callable[[dict[str, Weight]], nn.Module | None],
        device: torch.device,
    ) -> None:
        """One layer of each format is read here, so that a size is refused before the long part of loading."""
        self.stats, self._architecture = CacheStats(), stored.architecture
        experts, top_k = self._architecture.num_experts, self._architecture.top_k
        formats = [
            (layers, rebind(kernel, [stack[:1].clone() for stack in kernel.buffers()]))
            for layers in _layers_by_format(stored)
            if (kernel := take_experts(stored.layer(layers[0]))) is not None
        ]
        if not formats:
            raise MoequantError(f"--expert-cache is for packed experts, and {stored.checkpoint.name} has none")
        sizes = [sum(stack.nbytes for stack in kernel.buffers()) for _, kernel in formats]  # of one expert
        counts = [len(layers) * experts for layers, _ in formats]
        capacities = _share_out(size, sizes, counts, top_k)
        self.size = int(numpy.dot(capacities, sizes))  # the bytes of the slots
        self.total_size = int(numpy.dot(counts, sizes))  # and of all the experts

        frequencies, lock = routing_frequencies(stored), threading.Lock()
        self.stores: list[DiskStore | PinnedStore] = []
        self._pools: list[tuple[Pool, nn.Module]] = []
        self._layers: dict[int, CachedExperts] = {}
        for (layers, kernel), expert_bytes, capacity in zip(formats, sizes, capacities, strict=True):
            store = _open_store(len(layers), experts, expert_bytes, device)
            policy = DecayedFrequency(numpy.stack([frequencies[index] for index in layers]), capacity)
            pool = Pool(policy, store, expert_bytes, self.stats)
            self.stores.append(store)
            self._pools.append((pool, kernel))
            self._layers |= {index: CachedExperts(kernel, pool, store, at, lock) for at, index in enumerate(layers)}
        self._started = 0.0

    def adopt(self, index: int, experts: nn.Module) -> nn.Module:
        """Move one layer's experts off the device, and return what stands in for them."""
        self._layers[index].keep(experts)
        return self._layers[index]

    def open(self, model: Any) -> None:
        """Make the slots, which can take the memory that loading needed, and fill them."""
        for store, (pool, kernel) in zip(self.stores, self._pools, strict=True):
            rebind(kernel, store.allocate(pool.policy.capacity, list(kernel.buffers())))
            pool.warm()
        for index, following in itertools.pairwise(sorted(self._layers)):
            router = model.model.layers[following].get_submodule(self._architecture.router)
            after = self._layers[following]
            self._layers[index].next = NextLayer(router, self._architecture.top_k, after.pool, after.layer)
        model.generation_config.disable_compile = True  # with a static cache transformers would record a CUDA graph
        model.register_forward_pre_hook(self._start_clock)
        model.register_forward_hook(self._stop_clock, with_kwargs=True)

    def __str__(self) -> str:
        return f"Expert cache of {format_size(self.size)} for {format_size(self.total_size)}: {self.stats}"

    def __reduce__(self) -> NoReturn:
        raise MoequantError("a model with an expert cache cannot be copied or pickled; load it again")

    def _start_clock(self, *_: Any) -> None:
        self._started = time.perf_counter()

    def _stop_clock(self, model: Any, args: tuple[Any, ...], options: dict[str, Any], _output: Any) -> None:
        given = (*args[:1], options.get("input_ids"), options.get("inputs_embeds"))
        if next(each for each in given if each is not None).shape[1] == 1:
            if model.device.type == "cuda":
                torch.cuda.current_stream(model.device).synchronize()
            self.stats.token_seconds.append(time.perf_counter() - self._started)


def routing_frequencies(stored: StoredModel) -> dict[int, NDArray[numpy.float64]]:
    """By layer, the share [E] of calibration tokens that chose each expert. Even, where the manifest does not say."""
    architecture = stored.architecture
    counts = {index: numpy.ones(architecture.num_experts) for index in architecture.moe_layers}
    # They only choose where the cache starts, so a manifest that is foreign, stale or damaged is passed over.
    with contextlib.suppress(MoequantError):
        for layer in (read_manifest(stored.checkpoint.folder) or {}).get("layers", ()):
            tokens = numpy.array(layer.get("experts", {}).get("tokens", ()), numpy.float64)
            if tokens.shape == (architecture.num_experts,) and tokens.any():
                counts[layer["index"]] = tokens
    return {index: each * architecture.top_k / each.sum() for index, each in counts.items()}


def _layers_by_format(stored: StoredModel) -> list[list[int]]:
    """Told apart by the shapes on disk of their first expert."""
    checkpoint, layers = stored.checkpoint, defaultdict(list)
    for index in stored.architecture.moe_layers:
        names = (f"{stored.prefix}layers.{index}.{module}.weight" for module in expert_modules(stored.architecture, 0))
        shapes = tuple(checkpoint.tensors.entries[part].shape for name in names for part in checkpoint.parts(name))
        layers[shapes].append(index)
    return list(layers.values())


def _share_out(size: int, expert_bytes: Sequence[int], counts: Sequence[int], top_k: int) -> list[int]:
    """Each pool's slots: one token's experts, and then the same share of its others."""
    least = top_k * sum(expert_bytes)
    if size < least:
        raise MoequantError(
            f"an expert cache of {format_size(size)} cannot hold the {top_k} experts that a token needs in a layer; "
            f"the smallest that works is {format_minimum(least)}"
        )
    others = sum((count - top_k) * each for count, each in zip(counts, expert_bytes, strict=True))
    return [min(count, _MOST_SLOTS, top_k + (count - top_k) * (size - least) // max(1, others)) for count in counts]


def _open_store(layers: int, experts: int, expert_bytes: int, device: torch.device) -> DiskStore | PinnedStore:
    if device.type == "cuda":
        return PinnedStore(layers, experts, expert_bytes, device)
    return DiskStore(layers, experts, expert_bytes)
