"""Sorted tiles of a few tokens each, where only the weights' bytes count: every warp streams whole strips alone."""

import torch
import triton
import triton.language as tl

from moequant.kernels.gpu.grouped import weighted_sum
from moequant.kernels.gpu.launching import overlap_options, wait_for_inputs
from moequant.kernels.gpu.layout import STRIP
from moequant.kernels.gpu.sorting import sort_pairs
from scripts.gpu_checks.candidates.lanes import (
    STEP,
    TOKENS,
    add_steps,
    load_inputs,
    load_steps,
    place_by_lane,
    zero_sums,
)

COPIED = tl.constexpr(1024)


def experts(hidden, ids, weights, gate_up, down, plan, gpu):
    order, tiles = sort_pairs(ids, len(down.words), plan.gate_up.tokens, plan.sort_parts, overlaps=True)
    inner, answers = hidden.new_empty(ids.numel(), down.columns), hidden.new_empty(ids.numel(), down.rows)
    # Gathering a lane's inputs costs a cache access for each token, so for many tokens a reordered copy is made.
    if by_lane := plan.gate_up.tokens > TOKENS.value:
        plain, hidden, size = hidden, torch.empty_like(hidden), hidden.numel()
        _by_lane[(triton.cdiv(size, COPIED.value),)](plain, hidden, size, **overlap_options(gpu))
    _launch(hidden, gate_up, inner, plan.gate_up, gpu, order, tiles, ids.shape[1], GATED=True, BY_LANE=by_lane)
    _launch(inner, down, answers, plan.down, gpu, order, tiles, 1, GATED=False, BY_LANE=True)
    return weighted_sum(answers, weights, overlaps=True)


def _launch(x, weight, out, tile, gpu, order, tiles, top_k, **kind):
    rows = tile.rows if weight.columns <= 1024 else 16 * tile.warps  # one long strip is work enough for a warp
    _stream[(len(tiles) * triton.cdiv(weight.rows, rows),)](
        x, out, order, tiles, top_k, **kind, ROWS=rows, WIDTHS=(0, *tile.narrower, tile.tokens),
        WARPS=tile.warps, COUNT=tile.blocks // 2, num_warps=tile.warps, num_stages=1, maxnreg=tile.registers,
        **weight.arguments(), **overlap_options(gpu),
    )  # fmt: skip


@triton.jit(do_not_specialize=["size"])
def _by_lane(x, out, size, OVERLAP: tl.constexpr):
    place = tl.program_id(0) * COPIED + tl.arange(0, COPIED)
    wait_for_inputs(OVERLAP)
    tl.store(out + place, tl.load(x + place_by_lane(place), place < size), place < size)


@triton.jit(do_not_specialize=["top_k"])
def _stream(
    x, out, order, tiles, top_k, words, scales,
    N: tl.constexpr, K: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr, GATED: tl.constexpr,
    BY_LANE: tl.constexpr, ROWS: tl.constexpr, WIDTHS: tl.constexpr, WARPS: tl.constexpr, COUNT: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    PANELS: tl.constexpr = (N + ROWS - 1) // ROWS
    STRIPS: tl.constexpr = (N + STRIP - 1) // STRIP
    EACH: tl.constexpr = ROWS // STRIP // WARPS  # strips for each warp
    tile, panel = tl.program_id(0) // PANELS, tl.program_id(0) % PANELS
    if GATED:
        wait_for_inputs(OVERLAP)
    expert, start, end = tl.load(tiles + 3 * tile), tl.load(tiles + 3 * tile + 1), tl.load(tiles + 3 * tile + 2)
    strip = (panel * WARPS + tl.arange(0, 32 * WARPS) // 32) * EACH
    live = (strip < STRIPS) & (start < end)
    weights = load_steps(words, scales, expert * STRIPS + strip, 0 * strip, live, K, BITS, GROUP, COUNT)
    if not GATED:
        wait_for_inputs(OVERLAP)
    for i in tl.static_range(1, len(WIDTHS)):
        if (end - start > WIDTHS[i - 1]) & (end - start <= WIDTHS[i]):
            _stream_strips(
                x, out, order, top_k, words, scales, weights, expert, strip, start, end,
                N, K, BITS, GROUP, GATED, BY_LANE, EACH, WIDTHS[i] // TOKENS, COUNT,
            )  # fmt: skip


@triton.jit
def _stream_strips(
    x, out, order, top_k, words, scales, weights, expert, strip, start, end,
    N: tl.constexpr, K: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr, GATED: tl.constexpr,
    BY_LANE: tl.constexpr, EACH: tl.constexpr, OCTETS: tl.constexpr, COUNT: tl.constexpr,
):  # fmt: skip
    STRIPS: tl.constexpr = (N + STRIP - 1) // STRIP
    STEPS: tl.constexpr = (K + STEP - 1) // STEP
    THREADS: tl.constexpr = strip.shape[0]
    g, t = tl.arange(0, THREADS) // 4 % 8, tl.arange(0, THREADS) % 4
    rows, targets = (), ()
    for octet in tl.static_range(OCTETS):
        place = tl.minimum(start + TOKENS * octet + g, end - 1)
        rows += (x + (tl.load(order + place) // top_k if GATED else place).to(tl.int64) * K,)
        for e in tl.static_range(2):
            place = start + TOKENS * octet + 2 * t + e
            targets += (place if GATED else tl.load(order + place, place < end, 0),)
    everywhere = tl.full([THREADS], True, tl.int1)
    for turn in range(EACH):
        sums = ()
        for _octet in tl.static_range(OCTETS):
            sums += (zero_sums(THREADS),)
        for first in range(0, STEPS, COUNT):
            wraps = first + COUNT >= STEPS
            next_strip, next_first = strip + turn + wraps.to(tl.int32), tl.where(wraps, 0, first + COUNT) + 0 * strip
            live = (next_strip < STRIPS) & (turn + wraps.to(tl.int32) < EACH)
            ahead = load_steps(words, scales, expert * STRIPS + next_strip, next_first, live, K, BITS, GROUP, COUNT)
            added = ()
            for octet in tl.static_range(OCTETS):
                inputs = load_inputs(rows[octet], first + 0 * strip, everywhere, K, COUNT, BY_LANE)
                added += (add_steps(sums[octet], weights, inputs, scales.dtype.element_ty, BITS, GROUP),)
            sums, weights = added, ahead
        for octet in tl.static_range(OCTETS):
            for e in tl.static_range(2):
                exists = start + TOKENS * octet + 2 * t + e < end
                upper, lower, target = sums[octet][e], sums[octet][2 + e], targets[2 * octet + e].to(tl.int64)
                if GATED:
                    neuron = (strip + turn) * 8 + g
                    at = out + target * (N // 2) + place_by_lane(neuron)
                    tl.store(at, upper * tl.sigmoid(upper) * lower, exists & (neuron < N // 2))
                else:
                    row = (strip + turn) * STRIP + g
                    tl.store(out + target * N + row, upper, exists & (row < N))
                    tl.store(out + target * N + row + 8, lower, exists & (row + 8 < N))
