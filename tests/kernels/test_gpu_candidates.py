"""The kernels and tiles that `gpu_check.py --tune` times beside the shipped ones."""

import pytest
import torch

pytest.importorskip("triton")

from moequant.kernels.gpu import tiles
from moequant.kernels.gpu.modules import TritonExperts
from moequant.kernels.reference import ReferenceExperts
from scripts.gpu_checks.problems import Shape, random_inputs, random_layer, worst_error
from scripts.gpu_checks.tuning import CANDIDATES, lane_decode


def error_of(candidate, layer, inputs):
    module, gpu = TritonExperts(*layer), tiles.describe(inputs[0].device)
    if gpu.capability != 90:
        pytest.skip("the candidates are sized for sm_90")
    actual = candidate.run((module.gate_up.weight, module.down.weight), gpu, *inputs)
    return worst_error(actual, ReferenceExperts(*layer)(*inputs))


@pytest.mark.parametrize("candidate", [each for each in CANDIDATES if not each.plan.down.decodes], ids=str)
def test_every_width_of_a_sorted_tile(gpu, candidate):
    tile = candidate.plan.down
    counts = torch.tensor([0, *tile.narrower, tile.tokens - 3])  # of each expert's tokens
    ids = torch.arange(len(counts)).repeat_interleave(counts)[torch.randperm(counts.sum()), None].to(gpu)
    shape = Shape(hidden=64, inner=32, experts=len(counts), top_k=1)
    hidden, _, weights = random_inputs(shape, len(ids), device=gpu)
    assert error_of(candidate, random_layer(shape, group_size=32, device=gpu), (hidden, ids, weights / 2)) < 1e-2


@pytest.mark.parametrize("candidate", [each for each in CANDIDATES if each.plan.down.decodes], ids=str)
def test_decoding(gpu, candidate):
    shape, tokens = Shape(hidden=32, inner=32, experts=2, top_k=2), 1 + CANDIDATES.index(candidate) % 2
    layer = random_layer(shape, group_size=32, device=gpu)
    assert error_of(candidate, layer, random_inputs(shape, tokens, device=gpu)) < 1e-2


@pytest.mark.parametrize(
    ("shape", "tokens", "form", "tolerance"),
    [
        (Shape(416, 32, 2, 1), 1, {"dtype": torch.float16, "bits": 8, "group_size": 32}, 1.5e-3),
        (Shape(128, 128, 3, 2), 3, {"dtype": torch.bfloat16, "bits": 4, "group_size": 128}, 1e-2),
    ],
)
def test_lanes_in_other_formats_and_over_several_turns(gpu, shape, tokens, form, tolerance):
    tile = tiles.Tile(16, 8, blocks=2, warps=2, stages=2)
    candidate = CANDIDATES[0]._replace(kernels=lane_decode, plan=tiles.TilePlan(tile, tile))
    inputs = random_inputs(shape, tokens, dtype=form["dtype"], device=gpu)
    assert error_of(candidate, random_layer(shape, **form, device=gpu), inputs) < tolerance
