"""Compile every shipped kernel for a card that is not there, and read the machine code.

    python -m scripts.gpu_checks.compiling [--all-formats | --candidates]      prints one JSON line for each kernel

The launchers run as they would on that card, on tensors with no data, so what is compiled is what would be launched.
"""

import argparse
import functools
import itertools
import json
import re
import subprocess
import tempfile
from collections import Counter
from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from moequant.kernels.gpu import modules, router, tiles
from moequant.kernels.gpu import rounding as gpu_rounding
from moequant.kernels.routing import Routing
from moequant.schemes.integer import IntegerLevels
from scripts.gpu_checks.emulator import GPUS
from scripts.gpu_checks.problems import SHAPES, random_inputs, random_layer, random_weight
from scripts.gpu_checks.tuning import CANDIDATES

FORMATS = list(itertools.product((torch.bfloat16, torch.float16), (4, 8), (32, 64, 128)))
# One format for each card: the default on the card that matters most, and the largest on the card with least room.
SAMPLE = {"H100": (torch.bfloat16, 4, 128), "A100": (torch.bfloat16, 4, 64), "RTX 4090": (torch.float16, 8, 32)}


@contextmanager
def compiling_for(gpu):
    """Within this block a launch compiles its kernel and adds it to the list that is yielded."""
    compiled, run = [], JITFunction.run
    driver = SimpleNamespace(
        get_current_device=lambda: gpu,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", gpu.capability, 32),
    )

    def compile_only(kernel, *args, grid, warmup, **kwargs):
        compiled.append(run(kernel, *args, grid=grid, warmup=True, **kwargs))

    with (
        patch.object(triton.runtime.driver, "_active", driver),
        patch.object(JITFunction, "run", compile_only),
        patch.object(tiles, "describe", lambda device: gpu),
    ):
        yield compiled


@functools.cache
def inspect(kernel):
    """Registers, memory and the instructions of the loop that multiplies."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", cubin.name]
        text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    code = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\w+\s+)?([A-Z][\w.]*)([^;]*);", text)
    code = [(int(address, 16), opcode, operands) for address, opcode, operands in code]
    jumps = [(re.search(r"0x[0-9a-f]+", operands), end) for end, opcode, operands in code if opcode.startswith("BRA")]
    loops = [[line[1:] for line in code if int(start[0], 16) <= line[0] <= end] for start, end in jumps if start]
    products = [i for i, (_, opcode, _) in enumerate(code) if opcode.startswith(("HMMA", "HGMMA"))]
    unrolled = [line[1:] for line in code[products[0] : products[-1] + 1]] if products else []
    loop = min((loop for loop in loops if set(loop) & {code[i][1:] for i in products}), key=len, default=None)
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", text).groups())
    return {
        "kernel": kernel.name,
        "registers": registers,
        "spilled_bytes": stack,
        "shared_bytes": kernel.metadata.shared,
        "atomics": sum(opcode.startswith(("ATOMG", "RED.", "REDG", "ATOM.")) for _, opcode, _ in code),
        "wide_loads": sum(opcode.startswith("LDG") and ".128" in opcode for _, opcode, _ in code),
        "loop": dict(Counter(opcode.split(".")[0] for opcode, _ in loop or unrolled)),
        "races": operand_races(2 * (loop or [])) + operand_races(line[1:] for line in code),
    }


def operand_races(code):
    """How many of these (opcode, operands) overwrite a register that an unfinished wgmma takes its weights from.

    Triton 3.6 emits such code for a loop around a single dot whose left operand is in registers.
    """
    groups, races = [set()], 0  # the registers of each committed group of wgmmas, and of the one being issued
    for opcode, operands in code:
        operands = [operand.strip() for operand in operands.split(",")]
        registers = [int(match[1]) if (match := re.match(r"R(\d+)", operand)) else None for operand in operands]
        if opcode.startswith("HGMMA"):
            if registers[1] is not None:
                groups[-1].update(range(registers[1], registers[1] + 4))
            if operands[-1] == "gsb0":
                groups.append(set())
        elif opcode.startswith("WARPGROUP.DEPBAR"):
            groups = groups[-1 - int(operands[1], 16) :]
        elif registers[0] is not None:
            width = 4 if opcode.endswith((".128", ".4")) else 2 if re.search(r"\.(64|2|WIDE)\b", opcode) else 1
            races += any(registers[0] + i in group for group in groups for i in range(width))
    return races


def faults(report, gpu):
    """What is wrong with a kernel, going by `inspect`'s report."""
    loop = report["loop"]
    found = {
        "spills registers": report["spilled_bytes"],
        "needs too much shared memory": report["shared_bytes"] > gpu.shared_bytes,
        "has atomics, so its results can vary": report["atomics"],
        "overwrites the operands of an unfinished wgmma": report["races"],
    }
    if report["kernel"] in ("_gate_up", "_down", "_linear", "_matmul", "_stream"):
        instruction = "HGMMA" if gpu.capability == 90 and report["kernel"] == "_matmul" else "HMMA"
        found |= {
            f"has no {instruction} in its loop": instruction not in loop,
            "has no 16-byte loads": not report["wide_loads"],
            "moves weights between lanes": loop.keys() & {"STS", "STSM", "SHFL"},
            "converts integers to floats": loop.keys() & {"I2F", "I2FP"},
        }
    return [fault for fault, present in found.items() if present]


def compile_shipped(gpu, dtype, bits, group_size, shape):
    """A report on each kernel of each tile."""
    hidden, _, experts, top_k = shape

    def empty(*shape, dtype=dtype):
        return torch.empty(shape, dtype=dtype, device="meta")

    options = {"bits": bits, "group_size": group_size, "dtype": dtype, "device": "meta"}
    layer = modules.TritonExperts(*random_layer(shape, **options))
    dense = modules.TritonLinear(random_weight(hidden, hidden, **options), empty(hidden))
    x, ids, weights = empty(8, hidden), empty(8, top_k, dtype=torch.int64), empty(8, top_k, dtype=torch.float32)
    for tile in tiles.shipped(gpu):
        with compiling_for(gpu) as kernels:
            modules.run_experts(x, ids, weights, layer.gate_up.weight, layer.down.weight, tiles.TilePlan(tile, tile))
            modules.run_linear(x, dense.matrix.weight, dense.bias, tile)
        yield from ({"tile": vars(tile), **inspect(kernel)} for kernel in kernels)
    with compiling_for(gpu) as kernels:
        router.route(empty(8, experts), Routing(top_k))
        router.route(empty(8, 256), Routing(8, "sigmoid", groups=8, groups_kept=4), empty(256, dtype=torch.float32))
    yield from ({"tile": None, **inspect(kernel)} for kernel in kernels)
    yield from compile_solver(gpu, group_size)


def compile_candidates(gpu, dtype, bits, group_size, shape, candidates=CANDIDATES):
    """A report on each kernel of each candidate. One token, and more pairs than a chunk, have kernels of their own."""
    layer = modules.TritonExperts(*random_layer(shape, bits=bits, group_size=group_size, dtype=dtype, device="meta"))
    for candidate in candidates:
        with compiling_for(gpu) as kernels:
            for tokens in (1, 8) if candidate.plan.down.decodes else (4096,):
                inputs = random_inputs(shape, tokens, dtype=dtype, device="meta")
                candidate.run((layer.gate_up.weight, layer.down.weight), gpu, *inputs)
        yield from ({"candidate": str(candidate), **inspect(kernel)} for kernel in dict.fromkeys(kernels))


def compile_solver(gpu, group_size):
    """A report on each kernel of the solver. Sizes and bits are arguments, so these few are all there are."""
    levels = IntegerLevels(4)
    square, groups, scales = (torch.empty(s, device="meta") for s in ((2, 8, 8), (2, 1, 3, group_size), (6, 2, 1, 3)))
    with compiling_for(gpu) as kernels:
        gpu_rounding.round_leaf(square, square, square, square, levels)
        for roots in (groups, None):
            gpu_rounding.rounding_errors(groups, scales, roots, levels)
    yield from ({"tile": None, **inspect(kernel)} for kernel in kernels)


def main():
    parser = argparse.ArgumentParser(description=__doc__.split("\n")[0])
    parser.add_argument("--all-formats", action="store_true", help="every dtype, width and group size on every card")
    parser.add_argument("--candidates", action="store_true", help="the kernels of tuning.py, and not the shipped ones")
    parser.add_argument("--cards", nargs="+", choices=GPUS, default=list(GPUS))
    parser.add_argument("--shape", choices=SHAPES, default="Qwen3-30B-A3B")
    options = parser.parse_args()
    faulty, compile_all = False, compile_candidates if options.candidates else compile_shipped
    for card in options.cards:
        for dtype, bits, group_size in FORMATS if options.all_formats else [SAMPLE[card]]:
            case = {"card": card, "triton": triton.__version__, "dtype": str(dtype), "bits": bits, "group": group_size}
            for report in compile_all(GPUS[card], dtype, bits, group_size, SHAPES[options.shape]):
                found = faults(report, GPUS[card])
                faulty |= bool(found)
                print(json.dumps(case | report | {"faults": found}), flush=True)
    return faulty


if __name__ == "__main__":
    raise SystemExit(main())
