"""One layer's experts with random weights: ours at 4 bits, transformers' own at 16, and the roofline."""

import statistics
import time
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from moequant.benchmark.machine import describe_machine
from moequant.checkpoint.hub import fetch_config
from moequant.errors import MoequantError
from moequant.kernels.dispatch import prepare_experts
from moequant.kernels.routing import Routing, route
from moequant.models.architecture import Architecture
from moequant.progress import SILENT, Progress
from moequant.schemes.packing import PackedWeight
from moequant.system.devices import choose_device, compute_dtype, free_memory
from moequant.system.sizes import format_size

DEFAULT_TOKENS = {"cpu": (1, 4, 16, 64, 256, 1024), "cuda": (1, 4, 16, 64, 256, 1024, 4096, 8192)}
_DTYPE = torch.bfloat16
_GROUP_SIZES = (128, 64, 32)
_BALLAST_BYTES = 1 << 28  # more than the cache that one core or one GPU has
_MATMUL_SIZE = {"cpu": 1024, "cuda": 8192}
_HOLD_CYCLES = 4_000_000  # about 2 ms of a GPU


class _Timer:
    """A model's other layers push this one out of the cache, so each call starts after a read of other memory."""

    def __init__(self, device: torch.device, rounds: int) -> None:
        self._device, self._rounds = device, rounds
        self.ballast = torch.ones(_BALLAST_BYTES // 8, dtype=torch.int64, device=device)

    def seconds(self, *calls: Callable[[], Any]) -> list[float]:
        """The median time of each call. They take turns, and the first turn is a warm-up."""
        turns = [[self._once(call) for call in calls] for _ in range(self._rounds + 1)]
        return [statistics.median(times) for times in zip(*turns[1:], strict=True)]

    def _once(self, call: Callable[[], Any]) -> float:
        self.ballast.sum()
        if self._device.type == "cpu":
            began = time.perf_counter()
            call()
            return time.perf_counter() - began
        with torch.cuda.device(self._device):
            marks = [torch.cuda.Event(enable_timing=True) for _ in range(2)]
            try:
                torch.cuda._sleep(_HOLD_CYCLES)  # the host queues every launch meanwhile, so only device time counts
            except AttributeError:  # it is private
                warnings.warn("This torch cannot pause a GPU, so the times include kernel launches.", stacklevel=1)
            marks[0].record()
            call()
            marks[1].record()
            torch.cuda.synchronize()
            return float(marks[0].elapsed_time(marks[1])) / 1e3


@torch.no_grad()
def time_layer(
    model: str,
    *,
    tokens: Sequence[int] = (),
    group_size: int | None = None,
    rounds: int = 9,
    device: str | None = None,
    progress: Progress = SILENT,
) -> dict[str, Any]:
    """Needs only the config of `model`. Tokens are routed evenly at random, and routing itself is not timed."""
    target, architecture = choose_device(device), Architecture(fetch_config(model), model)
    experts, hidden, inner = architecture.num_experts, architecture.hidden_size, architecture.expert_width
    group_size = _choose_group_size(architecture, group_size)
    expert_weights = 3 * hidden * inner
    packed_bytes = expert_weights * (0.5 + _DTYPE.itemsize / group_size)
    needed = experts * (expert_weights * _DTYPE.itemsize + 3 * packed_bytes) + _BALLAST_BYTES
    if needed > (free := free_memory(target)):
        raise MoequantError(f"timing this layer takes {format_size(needed)}, and {target} has {format_size(free)} free")

    generator = torch.Generator(target).manual_seed(0)
    noise = partial(torch.randn, generator=generator, device=target)
    layer = architecture.build(_DTYPE).model.layers[architecture.moe_layers[0]]
    stock = layer.get_submodule(architecture.experts).to(_DTYPE).to_empty(device=target)
    stacks = (layer.get_parameter(name) for name in (architecture.gate_up, architecture.down))
    gate_up, down = (_randomize(stack, group_size, generator) for stack in stacks)
    ours = prepare_experts(gate_up, down, architecture.family.activation)
    timer = _Timer(target, rounds)
    bandwidth, flops = _ceilings(timer, noise(2 * [_MATMUL_SIZE[target.type]]).to(compute_dtype(_DTYPE, target)))

    rows = []
    for count in progress.track(sorted(set(tokens or DEFAULT_TOKENS[target.type])), "Timing"):
        ids, weights = route(noise(count, experts), Routing(architecture.top_k))
        inputs = noise(count, hidden, dtype=_DTYPE), ids, weights
        stock_time, our_time = timer.seconds(partial(stock, *inputs), partial(ours, *inputs))
        expected = stock(*inputs).float()
        floor = max(len(ids.unique()) * packed_bytes / bandwidth, 2 * ids.numel() * expert_weights / flops)
        times = {"bf16_us": stock_time * 1e6, "w4_us": our_time * 1e6, "roofline_us": floor * 1e6}
        error = float((ours(*inputs) - expected).norm() / expected.norm())
        rows.append({"tokens": count, **times, "speedup": stock_time / our_time, "relative_error": error})
    return describe_machine(target) | {
        "model": model,
        "layer": {"experts": experts, "top_k": architecture.top_k, "hidden": hidden, "inner": inner},
        "group_size": group_size,
        "kernel": f"moequant {ours.kernel}",
        "baseline": f"transformers {stock.config._experts_implementation}",
        "rounds": rounds,
        "bytes_per_second": bandwidth,
        "flops": flops,
        "rows": rows,
        "not_faster": [row["tokens"] for row in rows if row["speedup"] <= 1],
    }


def _choose_group_size(architecture: Architecture, wanted: int | None) -> int:
    widths = architecture.hidden_size, architecture.expert_width
    fitting = [size for size in _GROUP_SIZES if not any(width % size for width in widths)]
    if not fitting or (wanted is not None and wanted not in fitting):
        choices = ", ".join(map(str, fitting)) or "none"
        raise MoequantError(
            f"the group size must divide {widths[0]} and {widths[1]}; of 32, 64 and 128 these do: {choices}"
        )
    return wanted or fitting[0]


def _randomize(stack: Tensor, group_size: int, generator: torch.Generator) -> PackedWeight:
    """Random 4-bit weights for a stack [E, N, K], which is filled with their values."""
    experts, rows, columns = stack.shape
    words = stack.new_empty(experts, rows, columns // 8, dtype=torch.int32).random_(
        -(2**31), 2**31, generator=generator
    )
    scales = stack.new_empty(experts, rows, columns // group_size).normal_(0, 0.2 / columns**0.5, generator=generator)
    packed = PackedWeight.from_words(words, scales, 4)
    for expert, matrix in enumerate(stack):
        matrix.copy_(packed[expert].dequantize())
    return packed


def _ceilings(timer: _Timer, square: Tensor) -> tuple[float, float]:
    """Measured, in a second: the bytes that the device reads, and the operations of its dense matmul."""
    read, matmul = timer.seconds(timer.ballast.clone().sum, lambda: square @ square)
    return _BALLAST_BYTES / read, 2 * len(square) ** 3 / matmul
