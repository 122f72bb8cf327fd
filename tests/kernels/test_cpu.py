"""The CPU's kernels against the reference."""

import os
import subprocess
import sys

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention, silu

from moequant.kernels import cpu, cpu_attention, cpu_layout
from moequant.kernels.cpu import CpuExperts, CpuLinear
from moequant.kernels.dispatch import prepare_linear
from moequant.kernels.reference import ReferenceExperts, ReferenceLinear
from scripts.gpu_checks.problems import Shape, random_inputs, random_layer, random_weight, worst_error

# A few roundings to bf16, which is what the int4 matmul takes and returns.
TOLERANCES = {torch.bfloat16: 0.012, torch.float16: 0.012, torch.float32: 1e-5}
FORMATS = [
    {"bits": bits, "group_size": group_size, "dtype": dtype}
    for bits in (4, 8)
    for group_size in (32, 64, 128)
    for dtype in TOLERANCES
]
every_format = pytest.mark.parametrize("options", FORMATS, ids=lambda each: "-".join(map(str, each.values())))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def check_linear(weight, token_counts=(1, 7, 45)):
    dtype = weight.scales.dtype
    bias = torch.randn(weight.shape[0]).to(dtype)
    module, reference = CpuLinear(weight, bias), ReferenceLinear(weight, bias)
    for tokens in token_counts:
        x = torch.randn(1, tokens, 2 * weight.shape[1]).to(dtype)[..., ::2]
        actual = module(x)
        assert actual.dtype == dtype and actual.shape == (1, tokens, weight.shape[0])
        assert worst_error(actual, reference(x)) < TOLERANCES[dtype]


def check_experts(shape, token_counts, **options):
    layer, dtype = random_layer(shape, **options), options.get("dtype", torch.bfloat16)
    module, reference = CpuExperts(*layer), ReferenceExperts(*layer)
    for tokens in token_counts:
        inputs = random_inputs(shape, tokens, skewed=True, dtype=dtype)
        actual = module(*inputs)
        assert actual.dtype == dtype
        assert worst_error(actual, reference(*inputs)) < TOLERANCES[dtype]


@every_format
def test_linear_with_rows_that_fill_no_strip(options):
    check_linear(random_weight(77, 384, **options))


@every_format
def test_experts_with_few_tokens_many_and_both(options):
    group = options["group_size"]
    check_experts(Shape(hidden=3 * group, inner=2 * group, experts=9, top_k=3), (1, 5, 90), **options)


@pytest.mark.parametrize("bits", [4, 8])
def test_tiles_and_chunks_are_joined_in_order(monkeypatch, bits):
    for name, value in (("_TILE_WEIGHTS", 0), ("_TILE_ROWS", 128), ("_CHUNK_TOKENS", 70)):
        monkeypatch.setattr(cpu, name, value)
    check_linear(random_weight(300, 256, bits=bits))
    check_experts(Shape(hidden=384, inner=256, experts=3, top_k=2), (141,), bits=bits)


@pytest.mark.parametrize("tokens", [2, 50])
def test_all_tokens_on_the_last_expert(tokens):
    shape = Shape(hidden=128, inner=128, experts=5, top_k=1)
    layer, (hidden, ids, weights) = random_layer(shape), random_inputs(shape, tokens)
    inputs = hidden, ids.fill_(4), weights
    assert worst_error(CpuExperts(*layer)(*inputs), ReferenceExperts(*layer)(*inputs)) < TOLERANCES[torch.bfloat16]


def test_no_tokens():
    shape = Shape(hidden=128, inner=128, experts=2, top_k=2)
    assert CpuExperts(*random_layer(shape))(*random_inputs(shape, 0)).shape == (0, 128)
    assert CpuLinear(random_weight(64, 256))(torch.empty(2, 0, 256, dtype=torch.bfloat16)).shape == (2, 0, 64)


def test_an_input_of_another_width_is_refused():
    with pytest.raises(ValueError, match="128 columns"):
        CpuLinear(random_weight(64, 128))(torch.zeros(1, 256, dtype=torch.bfloat16))


@pytest.mark.parametrize("columns", [96, 512])
def test_one_scale_a_row(columns):
    check_linear(random_weight(64, columns, group_size=columns))


def test_groups_that_the_matmul_lacks_fall_back_aloud():
    with pytest.warns(UserWarning, match="multiple of 32"):
        assert prepare_linear(random_weight(64, 48, group_size=16)).kernel == "reference"


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(
    ("dtype", "by_convolution"), [(torch.float32, False), (torch.bfloat16, False), (torch.bfloat16, True)]
)
def test_expansion_is_exact(monkeypatch, bits, dtype, by_convolution):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": True})
    if not by_convolution:
        monkeypatch.setattr(cpu_layout, "_convolution_works", lambda: False)
    weight = random_weight(64, 256, bits=bits, dtype=dtype)
    assert torch.equal(CpuLinear(weight)(torch.eye(256, dtype=dtype)).T, weight.dequantize().to(dtype))


@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"), reason="needs AVX2")
def test_torch_still_has_the_private_operators_that_make_the_cpu_fast():
    """Without them the results stay right, so nothing else would notice."""
    assert cpu_layout.matmul_width() in (16, 32)
    assert cpu_layout._convolution_works()


def test_a_cast_leaves_the_scales_alone():
    module, x = CpuLinear(random_weight(64, 128, dtype=torch.float32)), torch.randn(3, 128)
    assert torch.equal(module(x), module.half()(x))


@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() != "AVX512", reason="needs AVX-512 to step down from")
@pytest.mark.parametrize(("capability", "width"), [("avx2", 16), ("default", None)])
def test_older_instruction_sets(capability, width):
    assert cpu_layout.matmul_width() == 32
    program = f"""
import torch
from tests.kernels import test_cpu as tests
torch.cpu.get_capabilities = dict
torch.manual_seed(0)
assert tests.cpu_layout.matmul_width() == {width}
for options in tests.FORMATS:
    tests.test_linear_with_rows_that_fill_no_strip(options)
    tests.test_experts_with_few_tokens_many_and_both(options)
"""
    environment = os.environ | {"ATEN_CPU_CAPABILITY": capability, "ONEDNN_MAX_CPU_ISA": "AVX2"}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    ended = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr


@pytest.mark.parametrize("offset", [0, 6])
def test_causal_attention_keeps_its_precision_when_scores_are_large(offset):
    query, key = (torch.randn(2, heads, 150, 32).add(offset).bfloat16() for heads in (4, 2))  # scores near 0, or 230
    value = torch.randn(2, 2, 150, 48).bfloat16()
    exact = [each.float() for each in (query, key, value)]
    expected = scaled_dot_product_attention(*exact, is_causal=True, scale=0.2, enable_gqa=True).transpose(1, 2)
    assert worst_error(cpu_attention.causal_attention(query, key, value, 0.2), expected) < 0.02


def test_silu_gives_the_same_bits_wherever_a_value_lies():
    """Experts that run in turns fall elsewhere between torch's vector loop and its scalar tail."""
    values = torch.arange(-(1 << 15), 1 << 15, dtype=torch.int16).view(torch.bfloat16)
    values = values[values.isfinite()]
    strided = torch.stack((values, values), 1)[:, 0]  # takes the scalar loop
    assert torch.equal(silu(values), silu(strided))
