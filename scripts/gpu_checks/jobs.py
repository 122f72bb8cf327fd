"""What the GPU check's processes do. Each job is a generator of records."""

import functools
import itertools
import warnings
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import torch
import triton

from moequant.kernels import dispatch
from moequant.kernels.reference import ReferenceExperts
from moequant.kernels.routing import Routing
from scripts.gpu_checks import peers, tuning
from scripts.gpu_checks.emulator import emulated_gpu
from scripts.gpu_checks.problems import SHAPES, random_inputs, random_layer, worst_error
from scripts.gpu_checks.timing import microseconds
from scripts.gpu_checks.workers import failure

# Each is built from (gate_up, down, the vllm folder). Given a token count and top-k it returns its variants by name,
# as functions of (hidden, ids, weights). All get the same weights and routing, and none is timed routing.
CONTENDERS = {
    "moequant": tuning.Moequant,
    "marlin": peers.Marlin,
    "humming": peers.Humming,
    "torch bf16": peers.TorchBf16,
    "vllm bf16": peers.VllmBf16,
    "vllm int4": peers.VllmInt4,
}
COMPARED_TOKENS = 48  # the reference is slow


class Settings(NamedTuple):
    tokens: list[int]
    vllm: Path | None
    rehearse: bool

    @contextmanager
    def device(self):
        if self.rehearse:
            with emulated_gpu():
                yield torch.device("cpu")
        elif torch.cuda.is_available():
            yield torch.device("cuda", 0)
        else:
            raise RuntimeError("torch sees no GPU; --rehearse runs what it can on a CPU")


def describe_machine(settings):
    """The card, and the two rates that bound any kernel on it."""
    with settings.device() as device:
        side = 64 if settings.rehearse else 8192
        matrix = torch.randn(side, side, device=device).bfloat16()
        large = matrix.repeat(8, 1)
        yield {
            "device": "cpu" if settings.rehearse else torch.cuda.get_device_name(device),
            "memory_bytes": 0 if settings.rehearse else torch.cuda.mem_get_info(device)[0],
            "torch": torch.__version__,
            "triton": triton.__version__,
            "copy_bytes_per_us": 2 * large.nbytes / microseconds(large.clone, device)[0],
            "bf16_flops_per_us": 2 * side**3 / microseconds(lambda: matrix @ matrix, device)[0],
        }


def check_format(settings, dtype, bits, group_size):
    """The first-use checks, which try every shipped tile, with a fallback counted as a failure."""
    with settings.device() as device, warnings.catch_warnings():
        warnings.filterwarnings("error", "The fast .* kernel cannot be used")
        gate_up, down = random_layer(SHAPES["Granite-1B"], bits=bits, group_size=group_size, dtype=dtype, device=device)
        logits, bias = torch.randn(4, 256, device=device).to(dtype), torch.randn(256, device=device) / 10
        dispatch.select_experts(logits, Routing(8))
        dispatch.select_experts(logits, Routing(8, "sigmoid", groups=8, groups_kept=4), bias)
        modules = dispatch.prepare_experts(gate_up, down), dispatch.prepare_linear(down[0])
        yield {"dtype": str(dtype), "bits": bits, "group_size": group_size, "kernels": [m.kernel for m in modules]}


def measure(settings, name, shapes, timed):
    """The error of each of a contender's variants on each problem and, if `timed`, its time."""
    with settings.device() as device, torch.no_grad():
        for model, shape in shapes.items():
            for signed in (True, False):  # the second only to tell whether negative scales are what it gets wrong
                torch.manual_seed(0)
                layer = random_layer(shape, device=device, signed=signed)
                contender, any_right = CONTENDERS[name](*layer, settings.vllm), False
                about = {"contender": name, "model": model, "signed_scales": signed, "notes": contender.notes}
                for tokens, skewed in itertools.product(settings.tokens, (False, True)):
                    torch.manual_seed(tokens)
                    inputs = random_inputs(shape, tokens, skewed, device=device)
                    problem = about | {"tokens": tokens, "routing": "skewed" if skewed else "even"}
                    for result in _try_variants(contender, layer, inputs, timed):
                        any_right |= result.get("right", False)
                        yield problem | _least_work(layer, inputs[1]) | result
                if any_right:
                    break


def _least_work(layer, ids):
    expert_bytes = sum(weight.words[0].nbytes + weight.scales[0].nbytes for weight in layer)
    expert_weights = sum(weight.shape[1] * weight.shape[2] for weight in layer)
    return {"weight_bytes": len(ids.unique()) * expert_bytes, "flops": 2 * ids.numel() * expert_weights}


def _try_variants(contender, layer, inputs, timed):
    hidden, ids, weights = inputs
    rows = torch.linspace(0, len(ids) - 1, min(len(ids), COMPARED_TOKENS), device=ids.device).long()
    expected = ReferenceExperts(*layer)(hidden[rows].float(), ids[rows], weights[rows])
    ids = ids.int()  # as vLLM's routers give them, so that no peer is timed converting
    for variant, function in contender.variants(*ids.shape).items():
        call = functools.partial(function, hidden, ids, weights)
        try:
            first = call().clone()
            took, second = microseconds(call, hidden.device) if timed else (None, call())
            error = max(worst_error(out[rows], expected) for out in (first, second))
            result = {"right": error < dispatch.TOLERANCE, "error": min(error, 1e9), "microseconds": took}
            yield {"variant": variant, "repeats_exactly": torch.equal(first, second), **result}
        except Exception as error:
            if hidden.is_cuda:
                torch.cuda.synchronize()  # raises, and ends the job, if the device is lost to this process
            yield {"variant": variant, **failure(error)}
