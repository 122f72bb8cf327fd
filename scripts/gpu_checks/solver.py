"""The solver on a GPU: its kernels beside their torch versions, and its loss beside that of FP32 on a CPU."""

import functools
import time
from unittest.mock import patch

import torch

from moequant.algorithms.gptq import gptq_round
from moequant.algorithms.hessian import HessianAccumulator
from moequant.algorithms.scale_search import search_group_scales
from moequant.recipe import load_recipe
from moequant.schemes.integer import IntegerScheme
from moequant.solver.rounding import Inputs, round_weight
from moequant.system import first_use
from moequant.system.devices import HOST, solver_elements
from moequant.system.options import DEFAULT_RECIPE
from scripts.gpu_checks.problems import random_rounding, same_rows

_SCHEME = IntegerScheme(4, 128, torch.bfloat16)
_LEAST_SAME_ROWS = 0.8  # a wrong kernel gives none, and near ties spoil more rows the longer these are
_MOST_LOSS = 1.02  # times the CPU's; leaving out the feedback gives more than 2
_COMPARED_ROWS = 256
_TOKENS_PER_CHANNEL = 4


def now(device):
    """The host's clock, once the device is idle: the cost of launching is much of what there is to save."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def time_kernels(experts, rows, columns, device):
    """Each kernel on as many of the experts as the solver takes at once."""
    shape = max(1, min(experts, solver_elements(device) // (max(rows, columns) * columns))), rows, columns
    torch.manual_seed(0)
    weight, scales, inputs = random_rounding(*shape, _SCHEME, device)
    clip_ratios = _SCHEME.clip_ratios(has_data=True)
    calls = {
        "rounding": functools.partial(gptq_round, weight, scales, inputs, _SCHEME),
        "scale search": lambda: search_group_scales(weight, inputs.importance, _SCHEME, clip_ratios)["scales"],
    }
    return {kernel: {"shape": shape} | _beside_torch(call, device) for kernel, call in calls.items()}


def compare_loss(rows, columns, device):
    """From the activations to the codes. Both results are judged in FP64, by the error of the matrix's outputs."""
    generator, tokens = torch.Generator().manual_seed(0), _TOKENS_PER_CHANNEL * columns
    weight = torch.randn(1, min(rows, _COMPARED_ROWS), columns, generator=generator)
    # Like real activations: they share a few directions, and some channels are far larger than the rest.
    mixing = torch.randn(columns // 8, columns, generator=generator)
    inputs = torch.randn(tokens, len(mixing), generator=generator) @ mixing / len(mixing) ** 0.5
    inputs += 0.3 * torch.randn(inputs.shape, generator=generator)
    inputs = (inputs * torch.empty(columns).log_normal_(0, 0.7, generator=generator)).bfloat16()

    def loss(activations):
        accumulator, recipe = HessianAccumulator(1, columns, activations.device), load_recipe(DEFAULT_RECIPE)
        accumulator.add(0, activations)
        known = Inputs.of(accumulator.mean(), 8 * tokens, columns, recipe)
        packed, _ = round_weight(weight.to(activations.device), known, None, _SCHEME, recipe)
        error = packed.dequantize(torch.float64).to(device) - weight.to(device)
        return (inputs.to(device, torch.float64) @ error[0].T).square().mean().item()

    actual = loss(inputs.to(device))
    with _without_kernels():
        ratio = actual / loss(inputs.to(HOST, torch.float32))
    return {"loss_over_cpu": ratio} | ({} if ratio < _MOST_LOSS else {"failure": f"{ratio:.3f} times the CPU's loss"})


def _without_kernels():
    return patch.object(first_use, "_on_gpu", lambda device: False)


def _beside_torch(call, device):
    first = call()  # compiles
    seconds, second = _timed(call, device)
    with _without_kernels():
        torch_seconds, expected = _timed(call, device)
    result = {"seconds": seconds, "torch_seconds": torch_seconds, "same_rows": same_rows(second, expected)}
    if result["same_rows"] < _LEAST_SAME_ROWS:
        return result | {"failure": f"only {result['same_rows']:.0%} of its rows are torch's"}
    return result if torch.equal(first, second) else result | {"failure": "two runs differ"}


def _timed(call, device):
    start, result = now(device), call()
    return round(now(device) - start, 5), result
