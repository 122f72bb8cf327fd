"""The kernels between a layer's matmuls, against `layer_reference`."""

import pytest
import torch

from moequant.kernels import layer_dispatch, layer_reference
from moequant.kernels.layer_dispatch import Noise
from moequant.kernels.layer_reference import Norm
from moequant.runtime.graph.joining import join_linears

DTYPES = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)


def assert_rounds_alike(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    error = (actual.float() - expected.float()).norm(dim=-1) / expected.float().norm(dim=-1)
    assert error.max() <= max(1e-5, torch.finfo(actual.dtype).eps)


@DTYPES
@pytest.mark.parametrize(("width", "offset", "updates"), [(2048, False, True), (200, True, True), (96, False, False)])
def test_add_norm(gpu, dtype, width, offset, updates):
    from moequant.kernels.gpu.norm import add_norm

    noise = Noise(gpu, dtype)
    hidden = noise(2, 2, width + 8)[..., :width]  # as latent attention slices it
    arguments = hidden, noise(2, 2, width) if updates else None, 0.22, Norm(noise(width), 0.3, offset)
    (total, normed), expected = add_norm(*arguments), layer_reference.add_norm(*arguments)
    assert torch.equal(total, expected[0])
    assert_rounds_alike(normed, expected[1])


@pytest.mark.parametrize(
    ("dtype", "heads", "key_heads", "size", "turned", "spans"),
    [
        (torch.bfloat16, 16, 2, 128, 128, (128, 128)),
        (torch.float16, 9, 3, 48, 24, (9 * 48, 3 * 48)),
        (torch.float32, 2, 2, 64, 16, None),
    ],
)
def test_place_heads(gpu, dtype, heads, key_heads, size, turned, spans):
    from moequant.kernels.gpu.attention import place_heads

    def results(function):
        noise = Noise(gpu, dtype)
        norms = spans and tuple(Norm(noise(span), 0.3, False) for span in spans)
        cache = noise(6, 3, key_heads, size), noise(6, 3, key_heads, size)
        projected, rotation = noise(3, 2, (heads + 2 * key_heads) * size), (noise(3, 2, turned), noise(3, 2, turned))
        return function(projected, norms, *rotation, *cache, torch.tensor(3, device=gpu)), *cache

    for actual, expected in zip(results(place_heads), results(layer_reference.place_heads), strict=True):
        assert_rounds_alike(actual, expected)


@pytest.mark.parametrize(
    ("dtype", "heads", "key_heads", "size", "capacity", "last"),
    [
        (torch.bfloat16, 16, 2, 128, 256, 130),
        (torch.float16, 20, 1, 48, 100, 99),
        (torch.float32, 1, 1, 16, 2304, 2200),  # programs take several turns
        (torch.bfloat16, 2, 2, 64, 128, 0),
    ],
)
def test_attend_reads_only_what_is_filled(gpu, dtype, heads, key_heads, size, capacity, last):
    from moequant.kernels.gpu.attention import attend

    noise = Noise(gpu, dtype)
    queries, keys, values = noise(2, heads, size), *noise(2, capacity, 2, key_heads, size)
    visible = noise(2, capacity) > -1
    visible[1, : last * 3 // 4], visible[:, last] = False, True  # whole shares are padding
    arguments = queries, keys, values, visible, torch.tensor(last, device=gpu), 0.2
    expected = layer_reference.attend(*arguments)
    keys[last + 1 :] = values[last + 1 :] = torch.nan
    assert_rounds_alike(attend(*arguments), expected)


@DTYPES
@pytest.mark.parametrize(("rows", "width", "is_router"), [(6, 1100, True), (1101, 40, False)])
def test_project(gpu, dtype, rows, width, is_router):
    from moequant.kernels.gpu.projection import project

    noise = Noise(gpu, dtype)
    weight, bias = (torch.randn(rows, width, device=gpu), None) if is_router else (noise(rows, width), noise(rows))
    arguments = noise(1, 2, width + 8)[..., :width], weight, bias
    assert_rounds_alike(project(*arguments), layer_reference.project(*arguments))


def test_a_kernel_that_writes_the_wrong_values_is_not_used(gpu, monkeypatch):
    from moequant.kernels.gpu import attention

    def swapping(projected, norms, cos, sin, keys, values, start):
        return layer_reference.place_heads(projected, norms, cos, sin, values, keys, start)

    def results(function):
        noise = Noise(gpu, torch.bfloat16)
        cache = noise(4, 1, 1, 22), noise(4, 1, 1, 22)
        return function(noise(1, 1, 66), None, *noise(2, 1, 1, 22), *cache, torch.tensor(2, device=gpu)), *cache

    monkeypatch.setattr(attention, "place_heads", swapping)
    with pytest.warns(UserWarning, match="place_heads kernel cannot be used"):
        assert all(map(torch.equal, results(layer_dispatch.place_heads), results(layer_reference.place_heads)))


@pytest.mark.parametrize(("rows", "joins"), [((32, 16, 16), True), ((24, 8, 8), False)])
def test_packed_linears_are_joined_unless_their_strips_are_padded(gpu, rows, joins):
    from moequant.kernels.gpu.modules import TritonLinear
    from scripts.gpu_checks.problems import random_weight

    noise = Noise(gpu, torch.bfloat16)
    linears, x = [TritonLinear(random_weight(n, 128, device=gpu), noise(n)) for n in rows], noise(1, 128)
    expected = torch.cat([linear(x) for linear in linears], 1)
    joined = join_linears(linears, noise(2, 128))
    assert len(joined) == (1 if joins else 3)
    for modules in (joined, linears):
        assert_rounds_alike(torch.cat([module(x) for module in modules], 1), expected)


@pytest.mark.parametrize("card", ["H100", "RTX 4090"])
def test_the_kernels_compile_without_faults_at_a_real_shape(card):
    pytest.importorskip("triton")
    from moequant.kernels.gpu import attention, norm, projection
    from scripts.gpu_checks.compiling import GPUS, compiling_for, faults, inspect

    def empty(*shape, dtype=torch.bfloat16):
        return torch.empty(shape, dtype=dtype, device="meta")

    cache, start, head_norm = empty(256, 1, 4, 128), empty(dtype=torch.int64), Norm(empty(128), 1e-6, False)
    with compiling_for(GPUS[card]) as kernels:
        norm.add_norm(empty(1, 2048), empty(1, 2048), 1.0, Norm(empty(2048), 1e-6, False))
        projection.project(empty(1, 2048), empty(5120, 2048), None)
        projection.project(empty(1, 18432), empty(7168, 18432), None)
        attention.place_heads(empty(1, 1, 5120), (head_norm, head_norm), *empty(2, 1, 1, 128), cache, cache, start)
        attention.attend(empty(1, 32, 128), cache, cache, empty(1, 256, dtype=torch.bool), start, 0.1)
    assert [faults(inspect(kernel), GPUS[card]) for kernel in kernels] == 6 * [[]]
