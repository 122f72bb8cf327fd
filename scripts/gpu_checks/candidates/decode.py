"""Decoding as in `moequant.kernels.gpu.decode`, with the matmuls of `lanes`.

For one token the second launch also finds its experts from the ids, and so fetches weights while the first still runs.
"""

import torch
import triton
import triton.language as tl

from moequant.kernels.gpu.decode import list_chosen
from moequant.kernels.gpu.launching import overlap_options, wait_for_inputs
from moequant.kernels.gpu.layout import STRIP, swiglu
from scripts.gpu_checks.candidates.lanes import (
    STEP,
    TOKENS,
    add_steps,
    load_inputs,
    load_steps,
    place_by_lane,
    sum_warps,
    zero_sums,
)


def experts(hidden, ids, weights, gate_up, down, plan, gpu):
    (tokens, top_k), pairs = ids.shape, ids.numel()
    inner = hidden.new_empty(pairs, TOKENS.value, down.columns)  # [leading pair, token, I]
    chosen = ids.new_empty(1 + pairs, dtype=torch.int32) if tokens > 1 else None  # one token's pairs all lead
    out = torch.empty_like(hidden)
    _gate_up[gate_up.strips, pairs](
        hidden, ids, weights, inner, chosen, tokens, top_k,
        SLOTS=triton.next_power_of_2(top_k), **_arguments(gate_up, plan.gate_up, gpu),
    )  # fmt: skip
    _down[(down.strips,)](inner, ids, chosen, out, tokens, top_k, **_arguments(down, plan.down, gpu))
    return out


def _arguments(weight, tile, gpu):
    shape = {"WARPS": tile.warps, "COUNT": tile.blocks // 2, "AHEAD": tile.stages > 1, "num_warps": tile.warps}
    return {**shape, "num_stages": 1, "maxnreg": tile.registers, **weight.arguments(), **overlap_options(gpu)}


@triton.jit(do_not_specialize=["tokens", "top_k"])
def _gate_up(
    hidden, ids, weights, inner, chosen, tokens, top_k, words, scales,
    N: tl.constexpr, K: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr, SLOTS: tl.constexpr,
    WARPS: tl.constexpr, COUNT: tl.constexpr, AHEAD: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    strip, pair = tl.program_id(0), tl.program_id(1)
    token, lane_token = tl.arange(0, TOKENS), tl.arange(0, 32 * WARPS) // 4 % TOKENS
    wait_for_inputs(OVERLAP)
    expert = tl.load(ids + pair)
    if chosen is None:
        leads, token_bits = True, 1
        weight = tl.load(weights + pair).to(tl.float32) + tl.zeros([TOKENS], tl.float32)
    else:
        if strip + pair == 0:
            list_chosen(ids, chosen, tokens * top_k, top_k, TOKENS * SLOTS)
        slot = tl.arange(0, SLOTS)
        other = token[:, None] * top_k + slot[None, :]
        exists = (token < tokens)[:, None] & (slot < top_k)[None, :]
        same = tl.load(ids + other, exists, -1) == expert
        weight = tl.sum(tl.where(same, tl.load(weights + other, exists, 0.0).to(tl.float32), 0.0), 1)
        # A bit for each token that chose this expert, and above those a bit for any earlier pair that did.
        bits = same.to(tl.int32) << token[:, None] | (same & (other < pair)).to(tl.int32) << TOKENS
        token_bits = tl.reduce_or(bits.reshape(TOKENS * SLOTS), 0)
        leads = token_bits >> TOKENS == 0
    if leads:
        weight_strip = expert.to(tl.int32) * tl.num_programs(0) + strip
        row = hidden + tl.where(token_bits >> lane_token & 1 != 0, lane_token, pair // top_k) * K
        products = _strip_matmul(row, words, scales, weight_strip, K, BITS, GROUP, COUNT, AHEAD)
        neuron = strip * 8 + tl.arange(0, 8)[:, None]
        at = inner + (pair * TOKENS + token[None, :]) * (N // 2) + place_by_lane(neuron)
        tl.store(at, swiglu(products) * weight[None, :], (token_bits >> token & 1 != 0)[None, :])


@triton.jit(do_not_specialize=["tokens", "top_k"])
def _down(
    inner, ids, chosen, out, tokens, top_k, words, scales,
    N: tl.constexpr, K: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr,
    WARPS: tl.constexpr, COUNT: tl.constexpr, AHEAD: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Each warp takes every WARPS-th *share*, which is COUNT steps of one chosen expert."""
    SHARES: tl.constexpr = (K + COUNT * STEP - 1) // (COUNT * STEP)  # in each expert
    thread = tl.arange(0, 32 * WARPS)
    share, lane_token = thread // 32, thread // 4 % TOKENS
    if chosen is None:
        count = top_k
    else:
        wait_for_inputs(OVERLAP)
        count = tl.load(chosen)
    entry = _entry(ids, chosen, share // SHARES, count)
    next_entry = _entry(ids, chosen, (share + WARPS) // SHARES, count)
    weights = _load_share(words, scales, entry, share % SHARES, K, BITS, GROUP, COUNT)
    if chosen is None:  # its first weights are on their way while the first launch still runs
        wait_for_inputs(OVERLAP)
    sums = zero_sums(32 * WARPS)
    for _ in range(0, count * SHARES, WARPS):
        row = inner + ((entry >> 8 & 255) * TOKENS + lane_token) * K
        inputs = load_inputs(row, share % SHARES * COUNT, entry >> lane_token & 1 != 0, K, COUNT, True)
        share += WARPS
        entry, next_entry = next_entry, _entry(ids, chosen, (share + WARPS) // SHARES, count)
        if AHEAD:
            next_weights = _load_share(words, scales, entry, share % SHARES, K, BITS, GROUP, COUNT)
        sums = add_steps(sums, weights, inputs, scales.dtype.element_ty, BITS, GROUP)
        weights = next_weights if AHEAD else _load_share(words, scales, entry, share % SHARES, K, BITS, GROUP, COUNT)
    _store(out, sum_warps(sums), tokens, N)


@triton.jit
def _entry(ids, chosen, place, count):
    """As `list_chosen` writes it, or 0 past the end."""
    if chosen is None:
        return tl.where(place < count, tl.load(ids + place, place < count).to(tl.int32) << 16 | place << 8 | 1, 0)
    else:
        return tl.load(chosen + 1 + place, place < count, 0)


@triton.jit
def _load_share(
    words, scales, entry, share, K: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr, COUNT: tl.constexpr
):
    strip = (entry >> 16) * tl.num_programs(0) + tl.program_id(0)
    return load_steps(words, scales, strip, share * COUNT, entry != 0, K, BITS, GROUP, COUNT)


@triton.jit
def _strip_matmul(
    row, words, scales, strip,
    K: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr, COUNT: tl.constexpr, AHEAD: tl.constexpr,
):  # fmt: skip
    """[16, 8]: one strip times the tokens at each lane's `row`."""
    THREADS: tl.constexpr = row.shape[0]
    STEPS: tl.constexpr = (K + STEP - 1) // STEP
    STRIDE: tl.constexpr = THREADS // 32 * COUNT
    first = tl.arange(0, THREADS) // 32 * COUNT
    weights = load_steps(words, scales, strip, first, first < STEPS, K, BITS, GROUP, COUNT)
    sums = zero_sums(THREADS)
    for _ in range(0, STEPS, STRIDE):
        live = tl.full([THREADS], True, tl.int1) if STEPS % STRIDE == 0 else first < STEPS
        inputs = load_inputs(row, first, live, K, COUNT, False)
        first += STRIDE
        if AHEAD and STRIDE < STEPS:
            next_weights = load_steps(words, scales, strip, first, first < STEPS, K, BITS, GROUP, COUNT)
        sums = add_steps(sums, weights, inputs, scales.dtype.element_ty, BITS, GROUP)
        if STRIDE < STEPS:
            weights = (
                next_weights if AHEAD else load_steps(words, scales, strip, first, first < STEPS, K, BITS, GROUP, COUNT)
            )
    return sum_warps(sums)


@triton.jit
def _store(out, values, tokens, N: tl.constexpr):
    """Write this program's `values` [16, 8] into out [tokens, N]."""
    row, token = tl.program_id(0) * STRIP + tl.arange(0, STRIP)[:, None], tl.arange(0, TOKENS)[None, :]
    tl.store(out + token * N + row, values, (token < tokens) & (row < N))
