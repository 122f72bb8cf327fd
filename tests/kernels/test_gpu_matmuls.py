"""The Triton matmuls against the reference."""

import random
from unittest.mock import patch

import pytest
import torch

from moequant.kernels.reference import ReferenceExperts, ReferenceLinear
from scripts.gpu_checks.problems import Shape, random_inputs, random_layer, random_weight, worst_error

triton = pytest.importorskip("triton")

from moequant.kernels.gpu import grouped, sorting, tiles  # noqa: E402
from moequant.kernels.gpu.layout import repack  # noqa: E402
from moequant.kernels.gpu.modules import TritonExperts, TritonLinear, run_experts, run_linear  # noqa: E402

# Five roundings separate a kernel from the reference: two weights, the inner values, the answers and their sum.
TOLERANCE = {torch.bfloat16: 1e-2, torch.float16: 1.5e-3}
SMALL = Shape(hidden=64, inner=32, experts=5, top_k=2)
TILES = (tiles.NARROW, tiles.WIDE, *tiles.SMALL_GROUPED, *tiles.LARGE_WGMMA, *tiles.LARGE_MMA)


def check_experts(layer, hidden, ids, weights, tile=None):
    module = TritonExperts(*layer)
    if tile is None:
        actual = module(hidden, ids, weights)
    else:
        actual = run_experts(
            hidden, ids, weights, module.gate_up.weight, module.down.weight, tiles.TilePlan(tile, tile)
        )
    assert actual.dtype == hidden.dtype
    assert worst_error(actual, ReferenceExperts(*layer)(hidden, ids, weights)) < TOLERANCE[layer[0].scales.dtype]


def skip_unless_it_can_run(tile, device):
    if device.type == "cuda" and tile not in tiles.shipped(tiles.describe(device)):
        pytest.skip("this tile is for another generation of cards")


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("group_size", [32, 64, 128, 256])
def test_every_code_dequantizes_to_the_very_value_that_stock_engines_use(gpu, dtype, bits, group_size):
    weight = random_weight(24, 256, bits=bits, group_size=group_size, dtype=dtype, device=gpu)
    assert len(weight.levels().unique()) == 2**bits
    identity = torch.eye(256, dtype=dtype, device=gpu)
    tile = tiles.shipped(tiles.describe(gpu))[-1]
    assert torch.equal(run_linear(identity, repack(weight[None]), None, tile).T, weight.dequantize())


@pytest.mark.parametrize(
    ("dtype", "bits", "group_size"),
    [(torch.bfloat16, 4, 128), (torch.float16, 4, 64), (torch.bfloat16, 8, 32), (torch.float16, 8, 128)],
)
@pytest.mark.parametrize("tokens", [1, 20])
def test_experts_in_each_format(gpu, dtype, bits, group_size, tokens):
    shape = Shape(hidden=128, inner=128, experts=3, top_k=2)
    layer = random_layer(shape, bits=bits, group_size=group_size, dtype=dtype, device=gpu)
    check_experts(layer, *random_inputs(shape, tokens, dtype=dtype, device=gpu))


@pytest.mark.parametrize("seed", range(3))
def test_experts_of_a_shape_drawn_from_a_seed(gpu, seed):
    draw = random.Random(seed)
    experts, dtype = draw.randint(1, 5), draw.choice(list(TOLERANCE))
    shape = Shape(32 * draw.randint(1, 4), 32 * draw.randint(1, 3), experts, draw.randint(1, min(experts, 3)))
    layer = random_layer(shape, bits=draw.choice((4, 8)), group_size=32, dtype=dtype, device=gpu)
    check_experts(layer, *random_inputs(shape, draw.randint(1, 20), skewed=True, dtype=dtype, device=gpu))


@pytest.mark.parametrize("tile", TILES, ids=str)
def test_experts_at_sizes_that_fill_no_tile(gpu, tile):
    skip_unless_it_can_run(tile, gpu)
    shape = Shape(hidden=160, inner=96, experts=3, top_k=2)
    tokens = 7 if tile.decodes else 2 * tile.tokens + 3
    check_experts(random_layer(shape, group_size=32, device=gpu), *random_inputs(shape, tokens, device=gpu), tile)


@pytest.mark.parametrize("shape", [Shape(32, 384, 12, 3), Shape(32, 256, 12, 10), Shape(672, 32, 2, 1)], ids=str)
def test_decode_when_the_loops_take_several_turns(gpu, shape):
    layer = random_layer(shape, group_size=32, device=gpu)
    check_experts(layer, *random_inputs(shape, 1 if shape.top_k > 8 else 2, device=gpu), tiles.NARROW)


@pytest.mark.parametrize("tokens", [8, 9, 70])
@pytest.mark.parametrize("chosen", [[4], [0], [3, 1], [2, 2]], ids=["last", "first", "two", "one twice"])
def test_all_tokens_on_the_same_experts_and_none_on_the_rest(gpu, tokens, chosen):
    hidden, _, weights = random_inputs(SMALL._replace(top_k=len(chosen)), tokens, device=gpu)
    ids = torch.tensor(chosen, device=gpu).repeat(tokens, 1)
    check_experts(random_layer(SMALL, group_size=32, device=gpu), hidden, ids, weights)


@pytest.mark.parametrize("tokens", [3, 12])
def test_strided_inputs_in_other_dtypes(gpu, tokens):
    hidden, ids, weights = random_inputs(SMALL, tokens, device=gpu)
    inputs = hidden.float(), ids.int(), weights.bfloat16()
    check_experts(random_layer(SMALL, group_size=32, device=gpu), *(x.T.contiguous().T for x in inputs))


@pytest.mark.parametrize("tokens", [4, 12])
def test_a_token_that_is_not_a_number_spoils_no_other(gpu, tokens):
    module = TritonExperts(*random_layer(SMALL, group_size=32, device=gpu))
    hidden, ids, weights = random_inputs(SMALL, tokens, device=gpu)
    clean = module(hidden, ids, weights)
    hidden[0] = torch.nan
    spoiled = module(hidden, ids, weights)
    assert spoiled[0].isnan().all()
    assert torch.equal(spoiled[1:], clean[1:])


def test_no_tokens(gpu):
    layer = random_layer(SMALL, group_size=32, device=gpu)
    hidden, ids, weights = random_inputs(SMALL, 0, device=gpu)
    assert TritonExperts(*layer)(hidden, ids, weights).shape == (0, 64)
    assert TritonLinear(layer[0][0])(hidden[None]).shape == (1, 0, 64)


def test_inputs_of_the_wrong_shape_are_refused(gpu):
    layer = random_layer(SMALL, group_size=32, device=gpu)
    hidden, ids, weights = random_inputs(SMALL, 2, device=gpu)
    with pytest.raises(ValueError, match="cannot take"):
        TritonExperts(*layer)(hidden[:1], ids, weights)
    with pytest.raises(ValueError, match="cannot take"):
        TritonLinear(layer[0][0])(hidden[:, :32])


@pytest.mark.parametrize("tile", TILES, ids=str)
def test_linear_with_a_bias_at_sizes_that_fill_no_tile(gpu, tile):
    skip_unless_it_can_run(tile, gpu)
    weight = random_weight(tile.rows + 5, 544 if tile.decodes else 160, group_size=32, device=gpu)
    bias = torch.randn(weight.shape[0], device=gpu).bfloat16()
    x = torch.randn(3, tile.tokens // 2 + 1, weight.shape[1], device=gpu).bfloat16()
    actual = run_linear(x, repack(weight[None]), bias, tile)
    assert worst_error(actual, ReferenceLinear(weight, bias)(x)) < TOLERANCE[x.dtype]


@pytest.mark.parametrize(
    ("pairs", "experts", "tile_tokens", "parts"), [(1, 1, 16, 8), (5000, 3, 16, 1), (5001, 3, 96, 2), (40, 33, 32, 1)]
)
def test_the_sort_is_stable_and_its_tiles_cover_it(gpu, pairs, experts, tile_tokens, parts):
    ids = torch.randint(experts, (pairs, 1), device=gpu)
    ids[: pairs * 3 // 4] = experts - 1
    order, table = sorting.sort_pairs(ids, experts, tile_tokens, parts)
    expected = ids.flatten().sort(stable=True)
    assert torch.equal(order.long(), expected.indices)
    covered = [(expert, place) for expert, start, end in table.tolist() for place in range(start, end)]
    assert covered == [(expert, place) for place, expert in enumerate(expected.values.tolist())]
    assert (table[:, 2] - table[:, 1]).max() <= tile_tokens


@pytest.mark.parametrize(("tokens", "launches"), [(1, 2), (8, 2), (9, 4), (4096, 4)])
@pytest.mark.parametrize("experts", [8, 256])
def test_launches_are_few_and_need_no_values_on_the_host(tokens, launches, experts):
    """Tensors on the meta device have no values, so any attempt to read one back would fail."""
    from scripts.gpu_checks.emulator import GPUS

    shape = Shape(hidden=256, inner=128, experts=experts, top_k=2)
    module = TritonExperts(*random_layer(shape, device="meta"))
    with patch.object(triton.JITFunction, "run") as run, patch.object(tiles, "describe", lambda device: GPUS["H100"]):
        assert module(*random_inputs(shape, tokens, device="meta")).shape == (tokens, 256)
    assert run.call_count == launches


def untouched(shape, dtype, device, folder):
    """A huge tensor. On a CPU it is a file with a hole, which takes neither memory nor disk."""
    if device.type == "cuda":
        if torch.cuda.mem_get_info()[0] < 10e9:
            pytest.skip("needs 10 GB on the device")
        return torch.empty(shape, dtype=dtype, device=device)
    values = torch.from_file(str(folder / "hole"), True, torch.Size(shape).numel(), dtype=dtype)
    (folder / "hole").unlink()
    return values.view(shape)


def test_offsets_beyond_32_bits(gpu, tmp_path):
    """The last of very many experts, from and into the last of very many rows. All regimes share `load_blocks`."""
    weight, experts, rows = random_weight(1, 64, 128, device=gpu), 2**21 + 1, 2**25 + 1
    small = repack(weight)
    words, scales = (untouched((experts, *x.shape[1:]), x.dtype, gpu, tmp_path) for x in small[:2])
    x, out = (untouched((rows, width), torch.bfloat16, gpu, tmp_path) for width in (128, 64))
    order = untouched((rows,), torch.int32, gpu, tmp_path)
    words[-1], scales[-1], x[-1], order[-1] = small.words[0], small.scales[0], torch.randn(128), rows - 1
    assert min(words[:-1].numel(), x[:-1].numel(), out[:-1].numel()) >= 2**31

    table = torch.tensor([[experts - 1, rows - 1, rows]], dtype=torch.int32, device=gpu)
    huge = small._replace(words=words, scales=scales)
    grouped._launch(x, huge, out, tiles.SMALL_GROUPED[0], tiles.describe(gpu), 1, order, table)
    assert worst_error(out[-1], ReferenceLinear(weight[0])(x[-1])) < TOLERANCE[x.dtype]


@pytest.mark.parametrize("card", ["A100", "H100"])
def test_only_shipped_tiles_are_chosen_and_each_is_chosen(card):
    from scripts.gpu_checks.emulator import GPUS

    gpu, counts = GPUS[card], [*range(1, 20), *(2**i for i in range(5, 14))]
    plans = {tokens: tiles.for_experts(gpu, tokens, 8, 128, 96, 128) for tokens in counts}
    assert {tile for plan in plans.values() for tile in (plan.gate_up, plan.down)} == set(tiles.shipped(gpu))
    assert all(plan.gate_up.decodes == plan.down.decodes == (tokens <= 8) for tokens, plan in plans.items())
    dense = {tiles.for_linear(gpu, tokens, strips) for tokens in counts for strips in (1, 256, 2048)}
    assert dense == set(tiles.shipped(gpu))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="CUDA graphs need a GPU")
@pytest.mark.parametrize("tokens", [1, 8, 300])
def test_a_cuda_graph_follows_new_routing_and_repeats_to_the_bit(gpu, tokens):
    shape = Shape(hidden=1024, inner=512, experts=32, top_k=8)
    module, inputs = TritonExperts(*random_layer(shape, device=gpu)), random_inputs(shape, tokens, device=gpu)
    module(*inputs)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = module(*inputs)
    for _ in range(5):
        for old, new in zip(inputs, random_inputs(shape, tokens, skewed=True, device=gpu), strict=True):
            old.copy_(new)
        graph.replay()
        assert torch.equal(out, module(*inputs))
