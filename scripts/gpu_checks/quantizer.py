"""Check and time the quantizer on a GPU, with random weights in a real model's shape. It needs no network.

    python -m scripts.gpu_checks.quantizer --json FILE
    python -m scripts.gpu_checks.quantizer --json FILE --shape DeepSeek-V3 --layers 1 --recipes per-expert-awq
    python -m scripts.gpu_checks.quantizer --rehearse          a tiny shape on a CPU; its times mean nothing

First the solver's kernels are compared with torch, and its loss with a CPU's. Then each recipe quantizes the model
twice, and the bytes are compared. The first run also pays for warming up. Each result replaces only its namesake in
FILE. The exit status is 1 if a check fails.
"""

import argparse
import contextlib
import sys
import tempfile
import warnings
from pathlib import Path

import torch
import transformers
import triton

import moequant
from moequant.models.architecture import Architecture
from moequant.progress import Progress
from moequant.recipe import RECIPES, load_recipe
from scripts.gpu_checks import solver
from scripts.gpu_checks.emulator import emulated_gpu
from scripts.random_model import random_calibration, write_random_weights
from scripts.timed import keep_result

# Every layer has experts. What is not named is the default of the model's config in transformers.
SHAPES = {
    "Qwen3-30B-A3B": dict(
        model_type="qwen3_moe", vocab_size=151936, hidden_size=2048, moe_intermediate_size=768, num_experts=128,
        num_experts_per_tok=8, norm_topk_prob=True, head_dim=128, num_attention_heads=32, num_key_value_heads=4,
    ),
    "DeepSeek-V3": dict(model_type="deepseek_v3", first_k_dense_replace=0),
    "tiny": dict(
        model_type="qwen3_moe", vocab_size=512, hidden_size=128, moe_intermediate_size=128, num_experts=2,
        num_experts_per_tok=1, head_dim=32, num_attention_heads=4, num_key_value_heads=2,
    ),
}  # fmt: skip


def parse_arguments(arguments):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--json", type=Path, metavar="FILE")
    parser.add_argument("--checks", nargs="+", choices=("solver", "runs"), default=("solver", "runs"))
    parser.add_argument("--shape", choices=SHAPES, default="Qwen3-30B-A3B")
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--samples", type=int, help="windows of calibration; by default as many as `quantize` takes")
    parser.add_argument("--recipes", nargs="+", choices=RECIPES.built_in, default=list(RECIPES.built_in))
    parser.add_argument("--runs", type=int, default=2, help="of each recipe")
    parser.add_argument("--sources", type=Path, help="keep the random model in this folder, and use it again")
    parser.add_argument("--rehearse", action="store_true")
    options = parser.parse_args(arguments)
    if options.rehearse:
        options.shape, options.layers, options.samples = "tiny", 1, 1
    elif not torch.cuda.is_available():
        parser.error("torch sees no GPU; --rehearse runs what it can on a CPU")
    return options


class _Stopwatch(Progress):
    def __init__(self, device):
        self.device, self.seconds = device, {}

    def track(self, steps, description):
        for step in steps:
            start = solver.now(self.device)
            yield step
            self.seconds.setdefault(description, []).append(round(solver.now(self.device) - start, 2))


def check_solver(architecture, options, device):
    hidden, inner = architecture.hidden_size, architecture.expert_width
    # Two-sided rounding, which is for down, passes the kernels 1/16 of the rows at a time.
    for matrix, (rows, columns) in {"gate_up": (2 * inner, hidden), "down": (hidden // 16, inner)}.items():
        experts, rows = (1, 4) if options.rehearse else (architecture.num_experts, rows)
        with emulated_gpu() if options.rehearse else contextlib.nullcontext():
            results = solver.time_kernels(experts, rows, columns, device)
        results["loss"] = solver.compare_loss(rows, columns, device)
        yield from ((f"{matrix}, {name}", result) for name, result in results.items())


def check_runs(architecture, options, device):
    with tempfile.TemporaryDirectory() as scratch:
        source = (options.sources or Path(scratch)) / f"{options.shape}-{options.layers}"
        if not (source / "config.json").exists():
            write_random_weights(source, architecture, device)
        data = random_calibration(Path(scratch) / "ids.jsonl", architecture, options.samples)
        for recipe in options.recipes:
            given = data if load_recipe(recipe).needs_data else {}
            runs, hashes = zip(*(_run(source, recipe, given, device) for _ in range(options.runs)), strict=True)
            result = {"tokens": given.get("samples", 0) * given.get("seq_len", 0), "runs": runs}
            if any(each != hashes[0] for each in hashes):
                result["failure"] = "the runs gave different bytes"
            yield f"{options.layers} layers, {recipe}", result


def _run(source, recipe, data, device):
    """What a whole call of `quantize` cost, its check included, and the hashes of the files that it wrote."""
    on_gpu, stopwatch = device.type == "cuda", _Stopwatch(device)
    if on_gpu:
        torch.cuda.reset_peak_memory_stats(device)
    with tempfile.TemporaryDirectory() as output:
        start = solver.now(device)
        result = moequant.quantize(source, output, recipe=recipe, device=device, progress=stopwatch, **data)
        seconds = solver.now(device) - start
    cost = {"seconds": round(seconds, 2), "peak_gpu_bytes": torch.cuda.max_memory_allocated(device) if on_gpu else 0}
    return cost | {"seconds_by_layer": stopwatch.seconds}, result.manifest["sha256"]


def main(arguments=None):
    options, failures = parse_arguments(arguments), []
    device = torch.device("cpu" if options.rehearse else "cuda")
    machine = {"device": "cpu" if options.rehearse else torch.cuda.get_device_name(device)}
    machine |= {module.__name__: module.__version__ for module in (torch, triton, transformers)}
    config = transformers.AutoConfig.for_model(**SHAPES[options.shape], num_hidden_layers=options.layers)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The fast .* kernel cannot be used")
        for check in options.checks:
            measure = {"solver": check_solver, "runs": check_runs}[check]
            for name, result in measure(Architecture(config.to_dict()), options, device):
                print(f"{name}: {result}")
                if options.json:
                    keep_result(options.json, f"{options.shape}, {name}", machine | result)
                failures += [f"{name}: {result['failure']}"] if "failure" in result else []
    return "\n".join(failures) or 0


if __name__ == "__main__":
    sys.exit(main())
