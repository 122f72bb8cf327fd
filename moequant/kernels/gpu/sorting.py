"""A stable sort of (token, slot) pairs by expert, with nothing read back by the host."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moequant.kernels.gpu import tiles as tiling
from moequant.kernels.gpu.launching import overlap_options, wait_for_inputs

CHUNK = tl.constexpr(2048)
GRAIN = tl.constexpr(32)  # an expert's tiles are about equal, and all but its last hold a multiple of this


def sort_pairs(
    ids: Tensor, experts: int, tile_tokens: int, parts: int = 1, overlaps: bool = False
) -> tuple[Tensor, Tensor]:
    """The pairs' numbers [T k] in order of expert, and tiles [n, 3] of (expert, start, end) that cover that order.

    n is the most that any routing can need. The tiles left over have start = end.
    """
    pairs, bins = ids.numel(), max(32, triton.next_power_of_2(experts))
    tile_count = (pairs + min(experts, pairs) * (tile_tokens - 1)) // tile_tokens
    order, tiles = ids.new_empty(pairs, dtype=torch.int32), ids.new_empty(tile_count, 3, dtype=torch.int32)
    options = overlap_options(tiling.describe(ids.device), overlaps)
    counts, parts = None, parts if pairs > CHUNK.value else 1
    if parts > 1:
        counts = order.new_empty(parts, bins)
        _count[(parts,)](ids, counts, pairs, bins, num_warps=32, **options)
    _sort[experts, parts](
        ids, counts, order, tiles, pairs, tile_tokens, tile_count, bins, parts, num_warps=8, **options
    )
    return order, tiles


@triton.jit
def _part(pairs, AXIS: tl.constexpr):  # type: ignore[no-untyped-def]
    size = tl.cdiv(pairs, tl.num_programs(AXIS))
    return tl.program_id(AXIS) * size, tl.minimum((tl.program_id(AXIS) + 1) * size, pairs)


@triton.jit
def _histogram(ids, begin, end, BINS: tl.constexpr):  # type: ignore[no-untyped-def]
    total = tl.zeros([BINS], tl.int32)
    for first in range(begin, end, CHUNK):
        pair = first + tl.arange(0, CHUNK)
        total += tl.histogram(tl.load(ids + pair, pair < end, 0).to(tl.int32), BINS, mask=pair < end)
    return total


@triton.jit(do_not_specialize=["pairs"])
def _count(ids, counts, pairs, BINS: tl.constexpr, OVERLAP: tl.constexpr):  # type: ignore[no-untyped-def]
    wait_for_inputs(OVERLAP)
    begin, end = _part(pairs, 0)
    tl.store(counts + tl.program_id(0) * BINS + tl.arange(0, BINS), _histogram(ids, begin, end, BINS))


@triton.jit(do_not_specialize=["pairs", "tile_tokens", "tile_count"])
def _sort(  # type: ignore[no-untyped-def]
    ids, counts, order, tiles, pairs, tile_tokens, tile_count,
    BINS: tl.constexpr, PARTS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """A program places one expert's pairs of one part. The counts tell it where, so none waits for another."""
    expert, part, bins = tl.program_id(0), tl.program_id(1), tl.arange(0, BINS)
    wait_for_inputs(OVERLAP)
    if counts is None:
        totals, earlier = _histogram(ids, 0, pairs, BINS), 0
    else:
        parts = tl.arange(0, PARTS)
        totals = tl.sum(tl.load(counts + parts[:, None] * BINS + bins[None, :]), 0)
        earlier = tl.sum(tl.load(counts + parts * BINS + expert, parts < part, 0))
    start = tl.sum(tl.where(bins < expert, totals, 0))

    place = start + earlier
    part_begin, part_end = _part(pairs, 1)
    for first in range(part_begin, part_end, CHUNK):
        pair = first + tl.arange(0, CHUNK)
        mine = tl.load(ids + pair, pair < part_end, -1) == expert
        tl.store(order + place + tl.cumsum(mine.to(tl.int32)) - 1, pair, mine)
        place += tl.sum(mine.to(tl.int32))

    if part == tl.num_programs(1) - 1:  # where `place` has reached the expert's end
        first_tile = tl.sum(tl.where(bins < expert, tl.cdiv(totals, tile_tokens), 0))
        own_tiles = tl.cdiv(place - start, tile_tokens)
        size = tl.minimum(tl.cdiv(place - start, tl.maximum(own_tiles, 1) * GRAIN) * GRAIN, tile_tokens)
        is_last = expert == tl.num_programs(0) - 1  # and so takes the tiles left over
        last_tile = tl.where(is_last, tile_count, first_tile + own_tiles)
        for first in range(first_tile, last_tile, 256):
            tile = first + tl.arange(0, 256)
            tile_start = start + (tile - first_tile) * size
            tl.store(tiles + 3 * tile, expert, tile < last_tile)
            tl.store(tiles + 3 * tile + 1, tl.minimum(tile_start, place), tile < last_tile)
            tl.store(tiles + 3 * tile + 2, tl.minimum(tile_start + size, place), tile < last_tile)
