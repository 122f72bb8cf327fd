"""One warp's matmul of a strip with up to eight tokens, written lane by lane.

Every tensor here has one element for each thread of the program, so that it is one register. Weights go from memory
to registers to `mma.sync`, with no shared memory and no barrier; `tl.dot` takes half as many instructions again. The
codes are multiplied as they are, and each group's sum is scaled in FP32.

A *step* is 128 columns of one strip. Lane 4 g + t holds token g of the inputs, and of the sums rows g and g + 8 of
tokens 2 t and 2 t + 1.
"""

import triton
import triton.language as tl

from moequant.kernels.gpu.layout import PADDED_COLUMNS, STRIP, codes_ptx, constants_ptx

STEP = PADDED_COLUMNS
TOKENS = tl.constexpr(8)


@triton.jit
def load_steps(
    words, scales, strip, first, live, K: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr, COUNT: tl.constexpr
):
    """A lane's words and pairs of scales for COUNT steps from `first`. The scales are zero where not `live`."""
    STEPS: tl.constexpr = (K + STEP - 1) // STEP
    lane = tl.arange(0, first.shape[0]) % 32
    step = (strip * STEPS + first).to(tl.uint32).to(tl.int64)  # steps can be counted in 32 bits, and words cannot
    word_at = (words + step * (64 * BITS) + 4 * lane)[:, None] + tl.arange(0, 4)[None, :]
    pair_at = scales.to(tl.pointer_type(tl.int32)) + step * (STEP // GROUP * 8) + lane // 4
    lane_words, pairs = (), ()
    for i in tl.static_range(COUNT):
        inside = live if STEPS % COUNT == 0 else live & (first + i < STEPS)
        for block in tl.static_range(BITS // 2):
            at = word_at + (i * BITS // 2 + block) * 128
            lane_words += _four(tl.load(at, inside[:, None], eviction_policy="evict_first"))
        for group in tl.static_range(STEP // GROUP):
            pairs += (tl.load(pair_at + (i * STEP // GROUP + group) * 8, inside, 0),)
    return lane_words, pairs


@triton.jit
def load_inputs(row, first, live, K: tl.constexpr, COUNT: tl.constexpr, BY_LANE: tl.constexpr):
    """A lane's inputs, two to a register, for COUNT steps from `first` of its token's `row` [K]; zeros if not `live`.

    A row that is stored BY_LANE, in the order of `place_by_lane`, takes a quarter of the loads.
    """
    t = tl.arange(0, first.shape[0]) % 4
    at = row.to(tl.pointer_type(tl.int32)) + first * (STEP // 2) + (4 * t if BY_LANE else t)
    inputs = ()
    for run in tl.static_range(4 * COUNT):  # of 32 columns
        inside = live if K % (COUNT * STEP) == 0 else live & (first * STEP + 32 * run < K)
        if BY_LANE:
            four_at = tl.multiple_of((at + 16 * run)[:, None] + tl.arange(0, 4)[None, :], (16, 16))
            inputs += _four(tl.load(four_at, inside[:, None], 0))
        else:
            for j in tl.static_range(4):
                inputs += (tl.load(at + 16 * run + 4 * j, inside, 0),)
    return inputs


@triton.jit
def place_by_lane(column):
    """Column 32 c + 8 j + 2 t + e goes to 32 c + 8 t + 2 j + e."""
    return column & ~30 | (column & 6) << 2 | (column & 24) >> 2


@triton.jit
def add_steps(sums, weights, inputs, DTYPE: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr):
    """Add `weights` from `load_steps` times `inputs` from `load_inputs` to a lane's four sums."""
    words, pairs = weights
    for group in tl.static_range(len(pairs)):
        part = zero_sums(pairs[0].shape[0])
        for run in tl.static_range(group * GROUP // 32, (group + 1) * GROUP // 32):
            part = _add_run(part, words, inputs, run, DTYPE, BITS)
        upper = pairs[group].to(tl.int16).to(DTYPE, bitcast=True).to(tl.float32)
        lower = (pairs[group] >> 16).to(tl.int16).to(DTYPE, bitcast=True).to(tl.float32)
        sums = (
            sums[0] + part[0] * upper,
            sums[1] + part[1] * upper,
            sums[2] + part[2] * lower,
            sums[3] + part[3] * lower,
        )
    return sums


@triton.jit
def zero_sums(THREADS: tl.constexpr):
    zero = tl.zeros([THREADS], tl.float32)
    return zero, zero, zero, zero


@triton.jit
def sum_warps(sums):
    """[16, 8]: the strip's rows by tokens, added over the program's warps."""
    by_lane = tl.join(tl.join(sums[0], sums[2]), tl.join(sums[1], sums[3]))  # [threads, r, e]
    total = tl.sum(by_lane.reshape(sums[0].shape[0] // 32, 8, 4, 2, 2), 0)  # [g, t, r, e]
    return total.permute(2, 0, 1, 3).reshape(STRIP, TOKENS)


@triton.jit
def _four(values):
    even, odd = values.reshape(values.shape[0], 2, 2).split()
    first, third = even.split()
    second, fourth = odd.split()
    return first, second, third, fourth


@triton.jit
def _add_run(sums, words, inputs, RUN: tl.constexpr, DTYPE: tl.constexpr, BITS: tl.constexpr):
    """32 columns. The codes are pure functions of the words, so calls for other tokens share them."""
    LOW: tl.constexpr = RUN // 2 * BITS + RUN % 2 * 2
    upper = _codes(words[LOW], words[LOW + BITS - 4], DTYPE, BITS)
    lower = _codes(words[LOW + 1], words[LOW + BITS - 3], DTYPE, BITS)
    for j in tl.static_range(0, 4, 2):
        sums = tl.inline_asm_elementwise(
            _mma_ptx(DTYPE.is_bf16()),
            "=f,=f,=f,=f,r,r,r,r,r,r,f,f,f,f",
            [
                upper[j], lower[j], upper[j + 1], lower[j + 1], inputs[4 * RUN + j], inputs[4 * RUN + j + 1],
                sums[0], sums[1], sums[2], sums[3],
            ],
            [tl.float32, tl.float32, tl.float32, tl.float32],
            is_pure=False,
            pack=1,
        )  # fmt: skip
    return sums


@triton.jit
def _codes(word, high_word, DTYPE: tl.constexpr, BITS: tl.constexpr):
    return tl.inline_asm_elementwise(
        _codes_ptx(DTYPE.is_bf16(), BITS),
        "=r,=r,=r,=r,r,r",
        [word, high_word],
        [tl.int32, tl.int32, tl.int32, tl.int32],
        is_pure=True,
        pack=1,
    )


@triton.constexpr_function
def _codes_ptx(bf16: bool, bits: int) -> str:
    pairs = "".join([codes_ptx(bf16, bits, f"${j}", "$4", "$5", j) for j in range(4)])
    return f"{{{constants_ptx(bf16, bits)}{pairs}}}"


@triton.constexpr_function
def _mma_ptx(bf16: bool) -> str:
    dtype = "bf16" if bf16 else "f16"
    operands = "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13}"
    return f"mma.sync.aligned.m16n8k16.row.col.f32.{dtype}.{dtype}.f32 {operands};"
