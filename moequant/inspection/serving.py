"""The memory that vLLM needs on each GPU, for each way of spreading a model over several."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from moequant.errors import MoequantError
from moequant.inspection.kv_cache import CACHE_ITEMSIZE, Attention
from moequant.inspection.structure import Structure
from moequant.inspection.weights import ROUTER
from moequant.system.sizes import parse_size

GPU_COUNTS = (1, 2, 4, 8, 16)
USABLE_SHARE = 0.9  # of a GPU; the rest is for the CUDA context, graphs and fragmentation
_CONTEXT = 8192
_STEP_TOKENS = 8192  # the most that vLLM's server runs at once, by default, on an H100
_LATENT_INPUTS = ("q_a_proj", "kv_a_proj_with_mqa")  # whole on every GPU


@dataclass(frozen=True)
class Workload:
    context: int
    batch: int
    gpu_memory: int

    @classmethod
    def of(cls, structure: Structure, context: int | None, batch: int, gpu_memory: str | int) -> "Workload":
        longest = structure.number("max_position_embeddings") or math.inf
        if context and context > longest:
            raise MoequantError(f"--context {context} is longer than the model's context of {longest}")
        return cls(context or int(min(_CONTEXT, longest)), batch, parse_size(gpu_memory, "--gpu-memory"))


class Server:
    def __init__(self, structure: Structure, attention: list[Attention], workload: Workload) -> None:
        self._structure, self._attention, self.workload = structure, attention, workload

    def summary(self) -> dict[str, Any]:
        context, batch = self.workload.context, self.workload.batch
        kinds = [
            {"kind": each.kind, "layers": each.layers, "window": each.window, "size": each.size(context, batch)}
            for each in self._attention
        ]
        memory = {"kv_cache": self._cache(1), "attention": kinds, "activations": self._activations}
        return vars(self.workload) | {"usable_share": USABLE_SHARE} | memory

    def splits(self, also: int | None) -> Iterator[tuple[int, bool]]:
        """(GPUs, whether experts stay whole) for each way that vLLM can divide the heads and the experts."""
        structure = self._structure
        for gpus in sorted({*GPU_COUNTS, also or 1}):
            heads = structure.number("num_attention_heads") or 1
            if heads % gpus == 0 and all(each.splits_over(gpus) for each in self._attention):
                yield gpus, False
                if structure.is_moe and 1 < gpus <= (structure.experts or 1):
                    yield gpus, True

    def on_each_gpu(self, sizes: Mapping[str, int], gpus: int, expert_parallel: bool) -> dict[str, Any]:
        """`sizes` has the bytes of each tensor of the language model."""
        weights = sum(size * self._share(name, gpus, expert_parallel) for name, size in sizes.items())
        vision = (self._structure.vision_parameters or 0) * CACHE_ITEMSIZE / gpus
        parts = {"weights": round(weights + vision), "kv_cache": self._cache(gpus), "activations": self._activations}
        total = sum(parts.values())
        return parts | {"total": total, "fits": total <= USABLE_SHARE * self.workload.gpu_memory}

    def _share(self, name: str, gpus: int, expert_parallel: bool) -> float:
        """How much of a tensor the fullest GPU holds."""
        structure = self._structure
        if (name in structure.routed or ".experts." in name) and expert_parallel and structure.experts:
            return math.ceil(structure.experts / gpus) / structure.experts
        tensor = structure.tensors.get(name)  # absent if it is renamed or untied on the way
        if (tensor is not None and tensor.ndim < 2) or ROUTER.search(name) or any(p in name for p in _LATENT_INPUTS):
            return 1
        if name.endswith(("k_proj.weight", "v_proj.weight")):
            return 1 / min(gpus, structure.number("num_key_value_heads") or gpus)
        return 1 / gpus

    def _cache(self, gpus: int) -> int:
        return sum(each.size(self.workload.context, self.workload.batch, gpus) for each in self._attention)

    @property
    def _activations(self) -> int:
        """A rough figure: one step's residual stream and widest feed-forward buffers, and its fp32 logits."""
        structure, workload = self._structure, self.workload
        hidden = structure.number("hidden_size") or 0
        dense = 3 * (structure.number("intermediate_size_mlp", "intermediate_size") or 4 * hidden)
        routed = (structure.top_k or 1) * (3 * (structure.expert_width or 0) + hidden) if structure.is_moe else 0
        tokens = min(workload.batch * workload.context, _STEP_TOKENS)
        logits = workload.batch * (structure.number("vocab_size") or 0) * 4
        return tokens * (4 * hidden + max(dense, routed)) * CACHE_ITEMSIZE + logits
