"""Up to eight tokens: two launches and no sort.

A program owns one strip of 16 rows, and its warps share out the columns. That makes hundreds of programs from one
token, and the sum across warps stays inside the program, so there are no atomics and the order of addition is fixed.

A (token, slot) pair *leads* its expert if no earlier pair chose that expert. The first launch runs each expert once,
for all its tokens, in the programs of the leading pair, and folds the routing weights into the result. The weighted
sum of down projections is then a single matmul whose inner axis runs through all the chosen experts.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from moequant.kernels.gpu.launching import wait_for_inputs
from moequant.kernels.gpu.layout import BLOCK, STRIP, Repacked, load_blocks, swiglu
from moequant.kernels.gpu.tiles import Gpu, Tile, TilePlan
from moequant.kernels.slots import Slots, slot_table


def experts(
    hidden: Tensor, ids: Tensor, weights: Tensor, gate_up: Repacked, down: Repacked, plan: TilePlan, gpu: Gpu,
    slots: Slots | None = None,
) -> Tensor:  # fmt: skip
    if slots:
        # The order of addition follows the pairs, not the ids, so slots can stand in for them. One turn must hold all.
        [out] = (
            experts(hidden, slot_table(turn, slots.experts, ids)[ids], weights, gate_up, down, plan, gpu)
            for turn in slots.turns(slots.needed)
        )
        return out
    (tokens, top_k), pairs = ids.shape, ids.numel()
    inner = hidden.new_empty(pairs, plan.gate_up.tokens, down.columns)  # [leading pair, token, I]
    chosen = ids.new_empty(1 + pairs, dtype=torch.int32)
    out = torch.empty_like(hidden)
    overlap = gpu.capability >= 90  # the second launch starts up while the first drains
    _gate_up[gate_up.strips, pairs](
        hidden, ids, weights, inner, chosen, tokens, top_k,
        SLOTS=max(8, triton.next_power_of_2(top_k)), OVERLAP=overlap, **_arguments(gate_up, plan.gate_up, gpu),
    )  # fmt: skip
    arguments = _arguments(down, plan.down, gpu)
    # Triton gives half of the stages to the load that finds the expert, so the weights need twice as many.
    arguments["num_stages"] = 2 * arguments["num_stages"] - 1
    _down[(down.strips,)](inner, chosen, out, tokens, OVERLAP=overlap, launch_pdl=overlap, **arguments)
    return out


def linear(x: Tensor, weight: Repacked, bias: Tensor | None, tile: Tile, gpu: Gpu) -> Tensor:
    out = x.new_empty(len(x), weight.rows)
    _linear[weight.strips, triton.cdiv(len(x), tile.tokens)](x, bias, out, len(x), **_arguments(weight, tile, gpu))
    return out


def _arguments(weight: Repacked, tile: Tile, gpu: Gpu) -> dict[str, Any]:
    return {"WARPS": tile.warps, "TOKENS": tile.tokens, **weight.arguments(), **tile.options(gpu, weight.bits)}


@triton.jit(do_not_specialize=["tokens", "top_k"])
def _gate_up(  # type: ignore[no-untyped-def]
    hidden, ids, weights, inner, chosen, tokens, top_k, words, scales,
    N: tl.constexpr, K: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr, SLOTS: tl.constexpr,
    TOKENS: tl.constexpr, WARPS: tl.constexpr, UNROLL: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    strip, pair = tl.program_id(0), tl.program_id(1)
    wait_for_inputs(OVERLAP)
    if strip + pair == 0:
        list_chosen(ids, chosen, tokens * top_k, top_k, TOKENS * SLOTS)

    token, slot = tl.arange(0, TOKENS), tl.arange(0, SLOTS)
    other = token[:, None] * top_k + slot[None, :]
    exists = (token < tokens)[:, None] & (slot < top_k)[None, :]
    expert = tl.load(ids + pair)
    same = tl.load(ids + other, exists, -1) == expert
    other_weight = tl.load(weights + other, exists, 0.0).to(tl.float32)
    first = tl.min(tl.where(same, other, TOKENS * SLOTS), 1)  # [TOKENS]
    if tl.min(first) == pair:
        routed = first < TOKENS * SLOTS
        weight_strip = expert.to(tl.int32) * tl.num_programs(0) + strip
        products = _strip_matmul(hidden, routed, words, scales, weight_strip, K, BITS, GROUP, WARPS, UNROLL)
        values = swiglu(products) * tl.sum(tl.where(same, other_weight, 0.0), 1)[None, :]
        _store(inner + pair * TOKENS * (N // 2), values, routed, N // 2)


@triton.jit
def list_chosen(ids, chosen, pairs, top_k, PAIRS: tl.constexpr):  # type: ignore[no-untyped-def]
    """Write the number of distinct experts, and then for each: expert << 16 | leading pair << 8 | a bit per token."""
    pair = tl.arange(0, PAIRS)
    expert = tl.load(ids + pair, pair < pairs, -1).to(tl.int32)
    leads, token_bits = pair < pairs, tl.zeros([PAIRS], tl.int32)
    for other in range(pairs):
        same = expert == tl.load(ids + other).to(tl.int32)
        leads &= ~same | (pair <= other)
        token_bits |= same.to(tl.int32) << (other // top_k)
    tl.store(chosen, tl.sum(leads.to(tl.int32)))
    tl.store(chosen + tl.cumsum(leads.to(tl.int32)), expert << 16 | pair << 8 | token_bits, leads)


@triton.jit(do_not_specialize=["tokens"])
def _down(  # type: ignore[no-untyped-def]
    inner, chosen, out, tokens, words, scales,
    N: tl.constexpr, K: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr,
    TOKENS: tl.constexpr, WARPS: tl.constexpr, UNROLL: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    wait_for_inputs(OVERLAP)  # for the whole of the first launch and its writes
    STEPS: tl.constexpr = (K + UNROLL * BLOCK - 1) // (UNROLL * BLOCK)  # in each expert
    SPLIT: tl.constexpr = min(WARPS, STEPS & -STEPS)  # warps that share an expert
    TURNS: tl.constexpr = STEPS // SPLIT
    token, warp = tl.arange(0, TOKENS), tl.arange(0, WARPS)
    count = tl.load(chosen)
    sums = tl.zeros([WARPS, STRIP, TOKENS], tl.float32)
    # One flat loop, so that the copy pipeline runs on from each set of experts into the next.
    for turn in range(tl.cdiv(count, WARPS // SPLIT) * TURNS):
        place = turn // TURNS * (WARPS // SPLIT) + warp // SPLIT
        entry = tl.load(chosen + 1 + place, place < count, 0)
        strip = (entry >> 16) * tl.num_programs(0) + tl.program_id(0)
        rows = inner + ((entry >> 8 & 255)[:, None] * TOKENS + token[None, :]) * K
        routed = (entry[:, None] >> token[None, :] & 1) != 0
        step = turn % TURNS * SPLIT + warp % SPLIT
        sums = _add_step(sums, rows, routed, words, scales, strip, step, entry != 0, K, BITS, GROUP, UNROLL)
    _store(out, tl.sum(sums, 0), token < tokens, N)


@triton.jit(do_not_specialize=["tokens"])
def _linear(  # type: ignore[no-untyped-def]
    x, bias, out, tokens, words, scales,
    N: tl.constexpr, K: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr,
    TOKENS: tl.constexpr, WARPS: tl.constexpr, UNROLL: tl.constexpr,
):  # fmt: skip
    strip, first = tl.program_id(0), tl.program_id(1).to(tl.int64) * TOKENS
    exists = first + tl.arange(0, TOKENS) < tokens
    products = _strip_matmul(x + first * K, exists, words, scales, strip, K, BITS, GROUP, WARPS, UNROLL)
    if bias is not None:
        row = strip * STRIP + tl.arange(0, STRIP)
        products += tl.load(bias + row, row < N, 0.0).to(tl.float32)[:, None]
    _store(out + first * N, products, exists, N)


@triton.jit
def _strip_matmul(  # type: ignore[no-untyped-def]
    x, wanted, words, scales, strip,
    K: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr, WARPS: tl.constexpr, UNROLL: tl.constexpr,
):  # fmt: skip
    """[16, TOKENS]: one strip times the rows of x [TOKENS, K] that are `wanted` [TOKENS]."""
    TOKENS: tl.constexpr = wanted.shape[0]
    STEPS: tl.constexpr = (K + UNROLL * BLOCK - 1) // (UNROLL * BLOCK)
    rows = (x + tl.arange(0, TOKENS) * K)[None, :]
    strips = strip + tl.zeros([WARPS], tl.int32)
    sums = tl.zeros([WARPS, STRIP, TOKENS], tl.float32)
    for first in range(0, STEPS, WARPS):
        step = first + tl.arange(0, WARPS)
        sums = _add_step(sums, rows, wanted[None, :], words, scales, strips, step, step < STEPS, K, BITS, GROUP, UNROLL)
    return tl.sum(sums, 0)


@triton.jit
def _add_step(  # type: ignore[no-untyped-def]
    sums, rows, wanted, words, scales, strip, step, live,
    K: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr, UNROLL: tl.constexpr,
):  # fmt: skip
    """Add UNROLL blocks to each warp's sums [WARPS, 16, TOKENS]. `rows` and `wanted` broadcast to [WARPS, TOKENS]."""
    column = (step[:, None] * (UNROLL * BLOCK) + tl.arange(0, BLOCK)[None, :])[:, None, :]
    for i in tl.static_range(UNROLL):
        inside = live[:, None, None] if K % (UNROLL * BLOCK) == 0 else column + i * BLOCK < K
        x = tl.load(rows[:, :, None] + column + i * BLOCK, wanted[:, :, None] & inside, 0.0)
        w = load_blocks(words, scales, strip, step * UNROLL, i, live, K, BITS, GROUP)
        sums = tl.dot(w, x.permute(0, 2, 1), sums)
    return sums


@triton.jit
def _store(out, values, wanted, N: tl.constexpr):  # type: ignore[no-untyped-def]
    """Write this program's `values` [rows, TOKENS] into out [TOKENS, N]."""
    row = tl.program_id(0) * values.shape[0] + tl.arange(0, values.shape[0])[:, None]
    tl.store(out + tl.arange(0, values.shape[1])[None, :] * N + row, values, wanted[None, :] & (row < N))
