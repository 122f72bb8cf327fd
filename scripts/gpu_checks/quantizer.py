"""The GPU check's jobs for the quantizer: its kernels beside their torch versions, and the time of whole layers."""

import functools
import importlib.util
import shutil
import time
import warnings
from unittest.mock import patch

import torch

import moequant
from moequant.algorithms import first_use
from moequant.algorithms.gptq import round_with_feedback
from moequant.algorithms.grid import Grid, search_scales
from moequant.devices import solver_elements
from moequant.progress import Progress
from scripts.gpu_checks.problems import SHAPES, Shape, random_rounding, same_rows

TIMED_MODEL = "Qwen3-30B-A3B"
RECIPES = ("per-expert-gptq", "per-expert-awq", "max-quality")
_FALLBACK = "The fast .* kernel cannot be used"
_LEAST_SAME_ROWS = 0.8  # a wrong kernel gives none, and near ties spoil more rows the longer these are
_VOCABULARY = 16384  # no part of a layer, but enough different tokens to give each Hessian its full rank


def measure_kernels(settings, shapes):
    """Each kernel on as many experts as the solver takes at once. Two-sided rounding passes 1/16 of the rows."""
    grid = Grid(4, 128, torch.bfloat16)
    with settings.device() as device, warnings.catch_warnings():
        warnings.filterwarnings("error", _FALLBACK)
        for model, (hidden, inner, experts, _) in shapes.items():
            matrices = {"gate_up": (2 * inner, hidden), "down, two-sided": (hidden // 16, inner)}
            for matrix, (rows, columns) in matrices.items():
                count = max(1, min(experts, solver_elements(device) // (max(rows, columns) * columns)))
                shape = (1, 8, columns) if settings.rehearse else (count, rows, columns)
                torch.manual_seed(0)
                weight, scales, inputs = random_rounding(*shape, grid, device)
                reaches = torch.linspace(0.96, 1.24, 6).tolist()
                for kernel, call in {
                    "rounding": functools.partial(round_with_feedback, weight, scales, inputs, grid),
                    "scale search": functools.partial(search_scales, weight, inputs.importance, grid, reaches),
                }.items():
                    about = {"solver_kernel": kernel, "model": model, "matrix": matrix, "shape": shape}
                    yield about | _beside_torch(call, device)


def _beside_torch(call, device):
    first = call()  # compiles
    seconds, second = _timed(call, device)
    with patch.object(first_use, "_on_gpu", lambda device: False):
        torch_seconds, expected = _timed(call, device)
    result = {"seconds": seconds, "torch_seconds": torch_seconds, "same_rows": same_rows(second, expected)}
    if result["same_rows"] < _LEAST_SAME_ROWS:
        return result | {"failure": f"only {result['same_rows']:.0%} of its rows are torch's"}
    return result if torch.equal(first, second) else result | {"failure": "two runs differ"}


def _now(device):
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def _timed(call, device):
    """By the host's clock: the cost of launching is much of what the kernels save."""
    start, result = _now(device), call()
    return _now(device) - start, result


class _Stopwatch(Progress):
    def __init__(self, device):
        self.device, self.seconds = device, {}

    def track(self, steps, description):
        for step in steps:
            start = _now(self.device)
            yield step
            self.seconds.setdefault(description, []).append(_now(self.device) - start)


def time_layers(settings, folder):
    """Quantize two layers of the real shape with random weights, on the default number of tokens.

    The first layer pays for compiling and warming up, so the second is the one to go by.
    """
    if not importlib.util.find_spec("transformers"):
        yield {"skipped": "timing the quantizer's layers needs transformers"}
        return
    # A whole run would take minutes in emulation, so a rehearsal takes the processor's own path.
    device = torch.device("cpu" if settings.rehearse else "cuda")
    shape = Shape(128, 128, 2, 1) if settings.rehearse else SHAPES[TIMED_MODEL]
    data = _write_model(folder / "source", shape, 4 if settings.rehearse else None, device)
    warnings.filterwarnings("error", _FALLBACK)
    for recipe in RECIPES:
        stopwatch = _Stopwatch(device)
        moequant.quantize(folder / "source", folder / "w4", recipe=recipe, device=device, progress=stopwatch, **data)
        shutil.rmtree(folder / "w4")
        yield {"recipe": recipe, "tokens": data["samples"] * data["seq_len"], "step_seconds": stopwatch.seconds}


def _write_model(folder, shape, samples, device):
    from transformers import Qwen3MoeConfig

    from scripts.random_model import write_random_model

    config = Qwen3MoeConfig(
        vocab_size=_VOCABULARY, num_hidden_layers=2, hidden_size=shape.hidden, moe_intermediate_size=shape.inner,
        num_experts=shape.experts, num_experts_per_tok=shape.top_k, norm_topk_prob=True,
        head_dim=128, num_attention_heads=shape.hidden // 64, num_key_value_heads=max(1, shape.hidden // 512),
    )  # fmt: skip
    return write_random_model(folder, config, samples, device)


def summary(records):
    """Lines for a terminal."""
    for record in records:
        if "solver_kernel" in record:
            yield (
                "{solver_kernel} of {model}'s {matrix} {shape}: {seconds:.4f} s, in torch {torch_seconds:.4f} s; "
                "{same_rows:.1%} of rows equal".format(**record)
            )
        for step, seconds in record.get("step_seconds", {}).items():
            each = ", ".join(f"{second:.2f}" for second in seconds)
            yield f"{record['recipe']} on {record['tokens']:,} tokens, {step.lower()}: {each} s"
        if "skipped" in record:
            yield record["skipped"]
