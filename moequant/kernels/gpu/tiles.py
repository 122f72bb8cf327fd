"""How a matmul is cut up among programs, for each token count. These follow from compiled code, not from timings."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton

DECODE_TOKENS = 8  # the width of one mma.sync
DECODE_TOP_K = 32  # so that a (token, slot) pair's number fits in a byte


class Gpu(NamedTuple):
    capability: int  # 90 for sm_90
    multiprocessors: int
    shared_bytes: int  # the most that one program can have


@functools.cache
def describe(device: torch.device) -> Gpu:
    major, minor = torch.cuda.get_device_capability(device)
    card = triton.runtime.driver.active.utils.get_device_properties(device.index)
    return Gpu(10 * major + minor, card["multiprocessor_count"], card["max_shared_mem"])


@dataclass(frozen=True)
class Tile:
    """One program's share of a matmul."""

    rows: int  # of the weight; with 16, one strip, the warps share out its columns instead
    tokens: int
    blocks: int  # of 64 columns, for each warp in each turn of the loop
    warps: int
    stages: int  # of the copy pipeline
    narrower: tuple[int, ...] = ()  # token counts with a loop of their own, for experts that do not fill the tile
    registers: int | None = None  # a limit for each thread, so that more programs fit on a multiprocessor

    @property
    def decodes(self) -> bool:
        return self.rows == 16

    def options(self, gpu: Gpu, bits: int) -> dict[str, Any]:
        """Launch arguments, with no more stages than fit in shared memory."""
        strip_bytes = 128 * bits + 256  # one block's words, and its scales as the lanes hold them
        input_bytes = self.tokens * 128
        block_bytes = self.rows // 16 * strip_bytes + input_bytes
        stage_bytes = self.blocks * block_bytes * (self.warps if self.decodes else 1)
        holds_last_stage = gpu.capability == 90 and not self.decodes  # wgmma reads its inputs in place
        fitting = (gpu.shared_bytes - 2048) // stage_bytes + (0 if holds_last_stage else 1)
        return {
            "UNROLL": self.blocks,
            "num_warps": self.warps,
            "num_stages": min(self.stages, fitting),
            "maxnreg": self.registers,
            "enable_fp_fusion": True,
        }


class TilePlan(NamedTuple):
    """The tiles of an expert's two matmuls. They hold the same number of tokens, and both decode or neither does."""

    gate_up: Tile
    down: Tile
    overlaps: bool = False  # whether each launch over sorted pairs starts up while the one before it drains
    sort_parts: int = 1  # a power of two; with more than one, a launch of its own counts them side by side


# Two blocks a turn, always. Around a single dot, Triton 3.6 overwrites weights that an unfinished wgmma is still
# reading, and for mma.sync it spreads the warps along the tokens, which sends the weights through shared memory again.
NARROW = Tile(rows=16, tokens=DECODE_TOKENS, blocks=2, warps=4, stages=4)
WIDE = Tile(rows=16, tokens=DECODE_TOKENS, blocks=2, warps=8, stages=4)  # when there are few strips to go round
SMALL_GROUPED = (
    Tile(rows=64, tokens=16, blocks=2, warps=4, stages=4),
    Tile(rows=128, tokens=32, blocks=2, warps=8, stages=4),
)
LARGE_WGMMA = (
    Tile(rows=128, tokens=64, blocks=2, warps=8, stages=3),
    Tile(rows=256, tokens=128, blocks=2, warps=8, stages=4),
)
LARGE_MMA = (Tile(rows=256, tokens=64, blocks=2, warps=8, stages=3),)


def shipped(gpu: Gpu) -> tuple[Tile, ...]:
    """Every tile that `for_experts` and `for_linear` can choose."""
    return NARROW, WIDE, *_grouped_tiles(gpu)


def decodes(tokens: int, top_k: int) -> bool:
    return tokens <= DECODE_TOKENS and top_k <= DECODE_TOP_K


def for_experts(gpu: Gpu, tokens: int, top_k: int, experts: int, gate_up_strips: int, down_strips: int) -> TilePlan:
    if decodes(tokens, top_k):
        return TilePlan(
            _decode_tile(gpu, gate_up_strips * min(tokens * top_k, experts)), _decode_tile(gpu, down_strips)
        )
    # Half as much again as the average expert gets: a second tile would dequantize the expert's weights a second time.
    tile = _grouped_tile(gpu, min(tokens, 1.5 * tokens * top_k / experts))
    return TilePlan(tile, tile)


def for_linear(gpu: Gpu, tokens: int, strips: int) -> Tile:
    if tokens <= 2 * DECODE_TOKENS:
        return _decode_tile(gpu, strips)
    # With no experts to multiply the programs, a large tile can leave most of the card idle.
    large = _grouped_tile(gpu, tokens)
    busy = [t for t in _grouped_tiles(gpu) if tokens / t.tokens * 16 * strips / t.rows >= gpu.multiprocessors / 2]
    return min(large, busy[-1] if busy else SMALL_GROUPED[0], key=lambda tile: tile.tokens)


def _decode_tile(gpu: Gpu, programs: int) -> Tile:
    return WIDE if programs <= 2 * gpu.multiprocessors else NARROW


def _grouped_tile(gpu: Gpu, tokens: float) -> Tile:
    tiles = _grouped_tiles(gpu)
    return next((tile for tile in tiles if tokens <= tile.tokens), tiles[-1])


def _grouped_tiles(gpu: Gpu) -> tuple[Tile, ...]:
    return SMALL_GROUPED + (LARGE_WGMMA if gpu.capability == 90 else LARGE_MMA)
