"""The solver's Triton kernels against the torch code that they stand in for."""

import pytest
import torch

pytest.importorskip("triton")

from moequant.algorithms import gptq, scale_search
from moequant.algorithms.scale_search import round_to_nearest, search_group_scales
from moequant.kernels.gpu import rounding as gpu_rounding
from moequant.schemes.integer import IntegerScheme
from moequant.system import first_use
from scripts.gpu_checks.compiling import compile_solver, faults
from scripts.gpu_checks.emulator import GPUS
from scripts.gpu_checks.problems import random_rounding, same_rows

pytestmark = pytest.mark.filterwarnings("error:The fast .* kernel cannot be used")


@pytest.fixture
def both_ways(gpu, monkeypatch):
    """both_ways(function, *arguments) is its result with the kernels, which no check can turn off, and without."""

    def run(function, *arguments):
        results = []
        for trusted in (True, False):
            for module in (gptq, scale_search):
                monkeypatch.setattr(module, "is_trusted", lambda *_, trusted=trusted: trusted)
            results.append(function(*arguments))
        return results

    return run


@pytest.mark.parametrize(
    ("bits", "group_size", "shape"), [(4, 32, (2, 9, 160)), (8, 64, (1, 1, 64)), (4, 128, (1, 5, 384))], ids=str
)
def test_gptq_gives_torchs_codes(gpu, both_ways, bits, group_size, shape):
    scheme = IntegerScheme(bits, group_size, torch.bfloat16)
    weight, scales, inputs = random_rounding(*shape, scheme, gpu)
    actual, expected = both_ways(gptq.gptq_round, weight, scales, inputs, scheme)
    assert same_rows(actual, expected) > 0.9
    assert same_rows(round_to_nearest(weight, scales, scheme), expected) == 0  # so the feedback matters


@pytest.mark.parametrize("bits", [4, 8])
def test_ties_go_to_the_even_code_and_the_levels_end(gpu, bits):
    scheme = IntegerScheme(bits, 32, torch.bfloat16)
    steps = [
        0.5,
        1.5,
        2.5,
        -0.5,
        -1.5,
        -2.5,
        0.5 - 2**-25,
        scheme.levels.high + 0.5,
        scheme.levels.low - 0.5,
        1e30,
        -1e30,
    ]
    scales = torch.tensor([1.0, -0.25], device=gpu).repeat_interleave(len(steps))[None, None]  # one column
    targets = torch.tensor(2 * steps, device=gpu) * scales
    gpu_rounding.round_leaf(targets, targets.clone(), scales, torch.ones(1, 1, 1, device=gpu), scheme.levels)
    assert targets.flatten().tolist() == 2 * [
        0,
        2,
        2,
        0,
        -2,
        -2,
        0,
        scheme.levels.high,
        scheme.levels.low,
        scheme.levels.high,
        scheme.levels.low,
    ]


@pytest.mark.parametrize(("bits", "group_size", "weighted"), [(4, 32, True), (4, 128, False), (8, 64, True)])
def test_the_scale_search_gives_torchs_scales(gpu, both_ways, bits, group_size, weighted):
    scheme = IntegerScheme(bits, group_size, torch.bfloat16)
    weight = torch.randn(3, 3 * group_size, 27, device=gpu).mT
    weight[0, 0] = 0
    importance = torch.rand(3, 3 * group_size, device=gpu) ** 4 if weighted else None
    actual, expected = both_ways(search_group_scales, weight, importance, scheme, (0.96, 1.0, 1.02, 1.11, 1.24))
    assert torch.equal(actual["scales"], expected["scales"])


def solve(device, bits=4):
    scheme = IntegerScheme(bits, 32, torch.bfloat16)
    torch.manual_seed(0)
    weight, _, inputs = random_rounding(1, 3, 32, scheme, device)
    return gptq.gptq_round(weight, search_group_scales(weight, inputs.importance, scheme, (1.0, 1.1)), inputs, scheme)


@pytest.mark.parametrize("bits", [4, 8])
def test_sound_kernels_pass_their_first_use(gpu, monkeypatch, bits):
    monkeypatch.setattr(first_use, "_verdicts", {})
    solve(gpu, bits)
    assert list(first_use._verdicts.values()) == [True, True]


def no_compiler(*_):
    raise RuntimeError("no compiler")


def half_a_leaf(targets, errors, steps, feedback, levels):
    gptq._round_leaf(targets, errors, steps, feedback / 2, levels)


@pytest.mark.parametrize(
    ("round_leaf", "rounding_errors", "reason"),
    [(no_compiler, no_compiler, "no compiler"), (half_a_leaf, lambda _, scales, *__: scales, "it disagrees")],
)
def test_a_broken_kernel_is_announced_once_and_not_used(gpu, monkeypatch, round_leaf, rounding_errors, reason):
    monkeypatch.setattr(first_use, "_verdicts", {})
    monkeypatch.setattr(gpu_rounding, "round_leaf", round_leaf)
    monkeypatch.setattr(gpu_rounding, "rounding_errors", rounding_errors)
    with pytest.warns(UserWarning, match=f"kernel cannot be used .{reason}") as warned:
        results = [solve(gpu), solve(gpu)]
    assert [str(each.message).split(" kernel")[0] for each in warned] == ["The fast scale search", "The fast rounding"]
    monkeypatch.setattr(first_use, "_on_gpu", lambda device: False)
    assert all(torch.equal(result, solve(gpu)) for result in results)


@pytest.mark.parametrize(("card", "group_size"), [("A100", 32), ("RTX 4090", 64), ("H100", 128)])
def test_the_kernels_compile_and_spill_nothing(card, group_size):
    reports = list(compile_solver(GPUS[card], group_size))
    assert [report["kernel"] for report in reports] == ["_round_leaf", "_rounding_errors", "_rounding_errors"]
    assert [faults(report, GPUS[card]) for report in reports] == [[], [], []]
