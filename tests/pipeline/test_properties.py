"""Fast code against slow, obvious code, on shapes and settings that are drawn from a seed."""

import random

import pytest
import torch

from moequant.algorithms.gptq import gptq_round
from moequant.algorithms.ldl import factor
from moequant.algorithms.scale_search import search_group_scales
from moequant.formats.registry import FORMATS
from moequant.schemes.integer import IntegerScheme
from moequant.schemes.packing import PackedWeight
from scripts.gpu_checks.problems import Shape, random_weight
from tests.algorithms.test_rounding import covariance, surgeon
from tests.kernels.test_cpu import check_experts, check_linear
from tests.reference import unpack, unpack_auto

DTYPES = (torch.bfloat16, torch.float16, torch.float32)


@pytest.fixture(params=range(12))
def draw(request):
    torch.manual_seed(request.param)
    return random.Random(request.param)


@pytest.mark.parametrize("name", FORMATS)
def test_a_weight_survives_every_format(draw, name):
    is_default = name == "compressed-tensors"
    bits, group_size = draw.choice((4, 8)) if is_default else 4, draw.choice((32, 64, 128))
    rows, groups = draw.randint(1, 40) * (1 if is_default else 8), draw.randint(1, 5)
    codes = torch.randint(-(2 ** (bits - 1)), 2 ** (bits - 1), (rows, groups * group_size))
    scales = torch.randn(rows, groups).to(draw.choice(DTYPES) if is_default else torch.float16)
    parts = {
        key: part.contiguous()
        for key, part in FORMATS[name].encode(PackedWeight.from_integers(codes, scales, bits)).items()
    }

    expected = codes * scales.float().repeat_interleave(group_size, 1)
    stored = [parts.get(suffix) for suffix in FORMATS["compressed-tensors" if is_default else "gptq"].suffixes]
    assert torch.equal((unpack if is_default else unpack_auto)(*stored), expected)
    assert torch.equal(FORMATS[name].decode(parts.get, codes.shape[1]).dequantize(torch.float32), expected)


def test_the_solver_rounds_as_one_column_at_a_time_does(draw):
    scheme = IntegerScheme(draw.choice((4, 8)), draw.choice((32, 64)), draw.choice(DTYPES))
    experts, columns = draw.randint(1, 3), scheme.group_size * draw.randint(1, 3)
    weight, hessian = torch.randn(experts, draw.randint(20, 40), columns), covariance(experts, columns)
    order = torch.stack([torch.randperm(columns) for _ in range(experts)])
    params = search_group_scales(weight, None, scheme, (1.0, 1.1))
    codes = gptq_round(weight, params, factor(hessian, order), scheme)
    steps = params["scales"].float().repeat_interleave(scheme.group_size, -1)
    expected = torch.stack([surgeon(*each, scheme) for each in zip(weight, steps, hessian, order, strict=True)])
    # A tie broken the other way in fp32 changes the rest of its row.
    assert (codes == expected).all(-1).float().mean() >= 0.95


def test_the_cpus_kernels_compute_what_the_reference_does(draw):
    options = {"bits": draw.choice((4, 8)), "group_size": draw.choice((32, 64, 128)), "dtype": draw.choice(DTYPES)}
    hidden, inner = (options["group_size"] * draw.randint(1, 3) for _ in range(2))
    experts, token_counts = draw.randint(1, 9), (1, draw.randint(2, 20), draw.randint(21, 200))
    check_linear(random_weight(draw.randint(16, 150), hidden, **options), token_counts)
    check_experts(Shape(hidden, inner, experts, draw.randint(1, experts)), token_counts, **options)
