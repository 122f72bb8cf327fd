"""What the GPU check's processes do. Each job is a generator of records."""

import functools
import itertools
import math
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
from scripts.gpu_checks.timing import time_calls
from scripts.gpu_checks.workers import ALONE, failure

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
L2_BYTES = 64e6  # no card has much more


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
            "copy_bytes_per_us": 2 * large.nbytes / _rate_time(large.clone, device),
            "bf16_flops_per_us": 2 * side**3 / _rate_time(lambda: matrix @ matrix, device),
        }


def _rate_time(call, device):
    call()
    return time_calls([call], device).microseconds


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


def measure(settings, name, model, shape):
    """The error and the time of each of a contender's variants on each problem."""
    return _measure(settings, name, CONTENDERS[name], model, shape)


def tune(settings, part, model, shape):
    """Likewise for a slice of the candidate tiles."""
    return _measure(settings, "candidates", functools.partial(tuning.Candidates, part), model, shape)


def _measure(settings, name, build, model, shape):
    about = {"contender": name, "model": model}
    with settings.device() as device, torch.no_grad():
        for signed in (True, False):  # the second only to tell whether negative scales are what it gets wrong
            layer = functools.partial(_layer, shape, device, signed)
            problems = [_Problem(shape, *case, device) for case in itertools.product(settings.tokens, (False, True))]
            checks = list(_check(build, layer(), settings, problems))
            yield from (about | {"signed_scales": signed} | check for check in checks if not check.get("right"))
            if not checks or any(check.get("right") for check in checks):
                break
        else:
            return
        torch.cuda.empty_cache()
        yield ALONE
        weights = layer()
        # Calls take turns among copies, so that no weight is still in L2 when it is next read.
        token_bytes = shape.top_k * _expert_bytes(weights) * (4 if "bf16" in name else 1)
        count = 1 if settings.rehearse else min(16, math.ceil(2 * L2_BYTES / token_bytes))
        copies = [build(*weights, settings.vllm) for _ in range(count)]
        about |= {"notes": copies[0].notes} if hasattr(copies[0], "notes") else {}
        # The profiler comes last, since it stays hooked into the process.
        for by_launch in (False, True) if name == "moequant" and not settings.rehearse else (False,):
            for problem in problems:
                for record in _time(copies, problem, weights, by_launch):
                    yield about | {"signed_scales": signed} | record


def _layer(shape, device, signed):
    torch.manual_seed(0)
    return random_layer(shape, device=device, signed=signed)


def _expert_bytes(layer):
    return sum(weight.words[0].nbytes + weight.scales[0].nbytes for weight in layer)


class _Problem:
    """A token count and a kind of routing. Every contender draws the same inputs for it."""

    def __init__(self, shape, tokens, skewed, device):
        self.shape, self.tokens, self.skewed, self.device = shape, tokens, skewed, device
        self.about = {"tokens": tokens, "routing": "skewed" if skewed else "even"}
        self.rows = torch.linspace(0, tokens - 1, min(tokens, COMPARED_TOKENS), device=device).long()

    def draws(self, count):
        torch.manual_seed(self.tokens)
        drawn = [random_inputs(self.shape, self.tokens, self.skewed, device=self.device) for _ in range(count)]
        # Ids are int32, as vLLM's routers give them, so that no peer is timed converting.
        return [(hidden, ids.int(), weights) for hidden, ids, weights in drawn]

    def judge(self, first, second):
        error = max(worst_error(out[self.rows], self.expected) for out in (first, second))
        verdict = {"right": error < dispatch.TOLERANCE, "error": round(min(error, 1e9), 5)}
        return verdict | {"repeats_exactly": torch.equal(first, second)}


def _check(build, layer, settings, problems):
    contender = build(*layer, settings.vllm)
    for problem in problems:
        [(hidden, ids, weights)] = problem.draws(1)
        rows, problem.right = problem.rows, []
        problem.expected = ReferenceExperts(*layer)(hidden[rows].float(), ids[rows], weights[rows])
        for variant, function in contender.variants(*ids.shape).items():
            try:
                result = problem.judge(*(function(hidden, ids, weights) for _ in range(2)))
            except Exception as error:
                if hidden.is_cuda:
                    torch.cuda.synchronize()  # raises, and ends the job, if the device is lost to this process
                result = failure(error)
            problem.right += [variant] * result.get("right", False)
            yield problem.about | {"variant": variant} | result


def _time(copies, problem, layer, by_launch):
    shape, on_gpu = problem.shape, problem.device.type == "cuda"
    expert_weights = 3 * shape.hidden * shape.inner
    # Few tokens get many routings, for their mean and so that a graph runs long beside the gap between graphs.
    read_bytes = min(shape.experts, problem.tokens * shape.top_k) * _expert_bytes(layer)
    calls = 1 if problem.tokens >= 2048 else max(2, min(32, round(1.2e9 / read_bytes)))
    draws = problem.draws(calls if on_gpu else 1)
    least_work = {
        "weight_bytes": sum(len(ids.unique()) for _, ids, _ in draws) * _expert_bytes(layer) // len(draws),
        "flops": 2 * problem.tokens * shape.top_k * expert_weights,
    }
    variants = [copy.variants(problem.tokens, shape.top_k) for copy in copies]
    for variant in problem.right:
        calls = [functools.partial(each[variant], *draw) for each, draw in zip(itertools.cycle(variants), draws)]
        first, *_ = [call() for call in calls[: len(copies)]]
        timing = time_calls(calls, problem.device, by_launch)
        timed = {"launches": timing.launches} if by_launch else {"microseconds": round(timing.microseconds, 2)}
        yield problem.about | {"variant": variant} | problem.judge(first, timing.result) | least_work | timed
