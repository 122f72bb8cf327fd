"""A stable sort of (token, slot) pairs by expert, in one launch and with nothing read back by the host."""

import torch
import triton
import triton.language as tl
from torch import Tensor

CHUNK = tl.constexpr(2048)


def sort_pairs(ids: Tensor, experts: int, tile_tokens: int) -> tuple[Tensor, Tensor]:
    """The pairs' numbers [T k] in order of expert, and tiles [n, 3] of (expert, start, end) that cover that order.

    n is the most that any routing can need. The tiles left over have start = end.
    """
    pairs = ids.numel()
    tile_count = (pairs + min(experts, pairs) * (tile_tokens - 1)) // tile_tokens
    order, tiles = ids.new_empty(pairs, dtype=torch.int32), ids.new_empty(tile_count, 3, dtype=torch.int32)
    bins = max(32, triton.next_power_of_2(experts))
    _sort[(experts,)](ids, order, tiles, pairs, tile_tokens, tile_count, bins, num_warps=8, enable_fp_fusion=True)
    return order, tiles


@triton.jit(do_not_specialize=["pairs", "tile_tokens", "tile_count"])
def _sort(ids, order, tiles, pairs, tile_tokens, tile_count, BINS: tl.constexpr):  # type: ignore[no-untyped-def]
    """Each program counts every expert's pairs, to learn where its own go, so that none waits for another."""
    expert, bins = tl.program_id(0), tl.arange(0, BINS)
    counts = tl.zeros([BINS], tl.int32)
    for first in range(0, pairs, CHUNK):
        pair = first + tl.arange(0, CHUNK)
        counts += tl.histogram(tl.load(ids + pair, pair < pairs, 0).to(tl.int32), BINS, mask=pair < pairs)
    start = tl.sum(tl.where(bins < expert, counts, 0))
    first_tile = tl.sum(tl.where(bins < expert, tl.cdiv(counts, tile_tokens), 0))

    end = start
    for first in range(0, pairs, CHUNK):
        pair = first + tl.arange(0, CHUNK)
        mine = tl.load(ids + pair, pair < pairs, -1) == expert
        tl.store(order + end + tl.cumsum(mine.to(tl.int32)) - 1, pair, mine)
        end += tl.sum(mine.to(tl.int32))

    is_last = expert == tl.num_programs(0) - 1  # and so takes the tiles left over
    last_tile = tl.where(is_last, tile_count, first_tile + tl.cdiv(end - start, tile_tokens))
    for first in range(first_tile, last_tile, 256):
        tile = first + tl.arange(0, 256)
        tile_start = start + (tile - first_tile) * tile_tokens
        tl.store(tiles + 3 * tile, expert, tile < last_tile)
        tl.store(tiles + 3 * tile + 1, tl.minimum(tile_start, end), tile < last_tile)
        tl.store(tiles + 3 * tile + 2, tl.minimum(tile_start + tile_tokens, end), tile < last_tile)
