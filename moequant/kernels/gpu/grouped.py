"""More than eight tokens: sort the (token, slot) pairs by expert, and multiply tile by tile.

The weights are the left operand, the only one that wgmma takes from registers, and the tokens lie along the axis that
can be short. Small tiles make this a stream of weights at memory bandwidth; large ones keep the tensor cores busy.
"""

from collections.abc import Iterator

import torch
import triton
import triton.language as tl
from torch import Tensor

from moequant.kernels.gpu import tiles as tiling
from moequant.kernels.gpu.launching import overlap_options, wait_for_inputs
from moequant.kernels.gpu.layout import BLOCK, STRIP, Repacked, load_blocks, swiglu
from moequant.kernels.gpu.sorting import sort_pairs
from moequant.kernels.gpu.tiles import Gpu, Tile, TilePlan
from moequant.kernels.slots import Slots, slot_table

TILES_IN_FLIGHT = tl.constexpr(8)  # neighbouring programs share inputs and weights in L2
SUM_COLUMNS = tl.constexpr(1024)


def experts(
    hidden: Tensor, ids: Tensor, weights: Tensor, gate_up: Repacked, down: Repacked, plan: TilePlan, gpu: Gpu,
    slots: Slots | None = None,
) -> Tensor:  # fmt: skip
    top_k, pairs = ids.shape[1], ids.numel()
    count = slots.experts if slots else len(gate_up.words)
    order, all_tiles = sort_pairs(ids, count, plan.gate_up.tokens, plan.sort_parts, plan.overlaps)
    inner, answers = hidden.new_empty(pairs, down.columns), hidden.new_empty(pairs, down.rows)
    for tiles in _tiles_by_turn(all_tiles, slots) if slots else [all_tiles]:
        _launch(hidden, gate_up, inner, plan.gate_up, gpu, len(tiles), order, tiles, top_k, True, plan.overlaps)
        _launch(inner, down, answers, plan.down, gpu, len(tiles), order, tiles, overlaps=plan.overlaps)
    return weighted_sum(answers, weights, plan.overlaps)


def _tiles_by_turn(tiles: Tensor, slots: Slots) -> Iterator[Tensor]:
    """The same tiles [n, 3], with a slot for each expert of the turn. Those of other experts are made empty."""
    expert, start, end = tiles.unbind(1)
    for turn in slots.turns(slots.needed):
        slot = slot_table(turn, slots.experts, tiles)[expert]
        yield torch.stack((slot.clamp(min=0), start, torch.where(slot < 0, start, end)), 1)


def weighted_sum(answers: Tensor, weights: Tensor, overlaps: bool = False) -> Tensor:
    """[T, H] from answers [T k, H] and weights [T, k].

    A launch of its own, since a token's answers come from different programs, and atomics would add them in any order.
    """
    (tokens, top_k), width = weights.shape, answers.shape[1]
    out = answers.new_empty(tokens, width)
    grid = tokens, triton.cdiv(width, SUM_COLUMNS.value)
    options = overlap_options(tiling.describe(answers.device), overlaps)
    _weighted_sum[grid](answers, weights, out, top_k, width, **options)
    return out


def linear(x: Tensor, weight: Repacked, bias: Tensor | None, tile: Tile, gpu: Gpu) -> Tensor:
    out = x.new_empty(len(x), weight.rows)
    _launch(x, weight, out, tile, gpu, triton.cdiv(len(x), tile.tokens), bias=bias)
    return out


def _launch(
    x: Tensor, weight: Repacked, out: Tensor, tile: Tile, gpu: Gpu, tile_count: int, order: Tensor | None = None,
    tiles: Tensor | None = None, top_k: int = 1, gated: bool = False, overlaps: bool = False,
    bias: Tensor | None = None,
) -> None:  # fmt: skip
    widths = (0, *(tile.narrower if tiles is not None else ()), tile.tokens)
    _matmul[(tile_count * triton.cdiv(weight.rows, tile.rows),)](
        x, out, order, tiles, bias, len(x), top_k, GATED=gated, ROWS=tile.rows, WIDTHS=widths,
        **weight.arguments(), **tile.options(gpu, weight.bits) | overlap_options(gpu, overlaps),
    )  # fmt: skip


@triton.jit(do_not_specialize=["tokens", "top_k"])
def _matmul(  # type: ignore[no-untyped-def]
    x, out, order, tiles, bias, tokens, top_k, words, scales,
    N: tl.constexpr, K: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr,
    GATED: tl.constexpr, ROWS: tl.constexpr, WIDTHS: tl.constexpr, UNROLL: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """One tile of inputs times ROWS rows of its expert. With no `tiles`, the weight is dense and nothing is sorted.

    The loop is compiled once for each of the WIDTHS, and a tile takes the narrowest that holds its tokens.
    """
    PANELS: tl.constexpr = (N + ROWS - 1) // ROWS
    program = tl.program_id(0)
    tile, panel = tl.swizzle2d(
        program // PANELS, program % PANELS, tl.num_programs(0) // PANELS, PANELS, TILES_IN_FLIGHT
    )
    wait_for_inputs(OVERLAP)
    if tiles is None:
        expert, start = 0, tile * WIDTHS[1]
        end = tl.minimum(start + WIDTHS[1], tokens)
    else:
        expert, start, end = tl.load(tiles + 3 * tile), tl.load(tiles + 3 * tile + 1), tl.load(tiles + 3 * tile + 2)
    for i in tl.static_range(1, len(WIDTHS)):
        if (end - start > WIDTHS[i - 1]) & (end - start <= WIDTHS[i]):
            _tile_matmul(
                x, out, order, bias, top_k, words, scales, expert, panel, start, end,
                N, K, BITS, GROUP, GATED, ROWS, WIDTHS[i], UNROLL,
            )  # fmt: skip


@triton.jit
def _tile_matmul(  # type: ignore[no-untyped-def]
    x, out, order, bias, top_k, words, scales, expert, panel, start, end,
    N: tl.constexpr, K: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr,
    GATED: tl.constexpr, ROWS: tl.constexpr, TOKENS: tl.constexpr, UNROLL: tl.constexpr,
):  # fmt: skip
    """TOKENS is a power of two, or the sum of two, whose dots then share the dequantized weights."""
    STRIPS: tl.constexpr = (N + STRIP - 1) // STRIP
    SECOND: tl.constexpr = TOKENS & -TOKENS if TOKENS & TOKENS - 1 else 0
    FIRST: tl.constexpr = TOKENS - SECOND
    strip = panel * (ROWS // STRIP) + tl.arange(0, ROWS // STRIP)
    place, sums = start + tl.arange(0, FIRST), tl.zeros([ROWS, FIRST], tl.float32)
    inputs = _input_rows(x, order, top_k, place, end, K, GATED)
    if SECOND:
        more_place, more_sums = start + FIRST + tl.arange(0, SECOND), tl.zeros([ROWS, SECOND], tl.float32)
        more_inputs = _input_rows(x, order, top_k, more_place, end, K, GATED)
    for first in range(0, (K + BLOCK - 1) // BLOCK, UNROLL):
        for i in tl.static_range(UNROLL):
            w = load_blocks(words, scales, strip + expert * STRIPS, first, i, strip < STRIPS, K, BITS, GROUP)
            sums = _add_block(sums, w, inputs, place < end, first + i, K, UNROLL)
            if SECOND:
                more_sums = _add_block(more_sums, w, more_inputs, more_place < end, first + i, K, UNROLL)
    _store(out, order, bias, sums, panel, place, end, N, GATED)
    if SECOND:
        _store(out, order, bias, more_sums, panel, more_place, end, N, GATED)


@triton.jit
def _input_rows(x, order, top_k, place, end, K: tl.constexpr, GATED: tl.constexpr):  # type: ignore[no-untyped-def]
    """The GATED matmul reads tokens and writes in sorted order; the other reads that order and writes by pair."""
    source = tl.load(order + place, place < end, 0) // top_k if GATED else place
    return x + source.to(tl.int64)[:, None] * K


@triton.jit
def _add_block(sums, w, inputs, exists, block, K: tl.constexpr, UNROLL: tl.constexpr):  # type: ignore[no-untyped-def]
    column = block * BLOCK + tl.arange(0, BLOCK)[None, :]
    wanted = exists[:, None] if K % (UNROLL * BLOCK) == 0 else exists[:, None] & (column < K)
    return tl.dot(w.reshape(sums.shape[0], BLOCK), tl.load(inputs + column, wanted, 0.0).T, sums)


@triton.jit
def _store(out, order, bias, sums, panel, place, end, N: tl.constexpr, GATED: tl.constexpr):  # type: ignore[no-untyped-def]
    exists = place < end
    if GATED:
        sums = swiglu(sums)
    elif order is not None:
        place = tl.load(order + place, exists, 0)
    WIDTH: tl.constexpr = N // 2 if GATED else N
    row = panel * sums.shape[0] + tl.arange(0, sums.shape[0])
    if bias is not None:
        sums += tl.load(bias + row, row < WIDTH, 0.0).to(tl.float32)[:, None]
    at = out + place.to(tl.int64)[None, :] * WIDTH + row[:, None]
    tl.store(at, sums, exists[None, :] & (row < WIDTH)[:, None])


@triton.jit
def _weighted_sum(answers, weights, out, TOP_K: tl.constexpr, N: tl.constexpr, OVERLAP: tl.constexpr):  # type: ignore[no-untyped-def]
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * SUM_COLUMNS + tl.arange(0, SUM_COLUMNS)
    total = tl.zeros([SUM_COLUMNS], tl.float32)
    wait_for_inputs(OVERLAP)
    for slot in tl.static_range(TOP_K):
        pair = token * TOP_K + slot
        answer = tl.load(answers + pair * N + column, column < N, 0.0)
        total += answer.to(tl.float32) * tl.load(weights + pair).to(tl.float32)
    tl.store(out + token * N + column, total, column < N)
