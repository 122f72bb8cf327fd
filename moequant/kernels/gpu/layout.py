"""The GPU's weight layout: made once at load by `repack`, and read back by `load_blocks` inside the kernels.

A matrix is cut into strips of 16 rows, and a strip into blocks of 64 columns. A block is 128 words, and each lane of a
warp takes four of them in one 16-byte load. They are exactly the codes that the tensor cores want from that lane as
their left operand, so nothing moves between lanes:

    word   = 16 g + 4 t + 2 c + r          lane = 4 g + t, with g < 8, t < 4, c < 2, r < 2
    row    = 8 r + g
    column = 32 c + 8 j + 2 t + e          j < 4, e < 2

    bit 31   j3 j2 j1 j0 | j3 j2 j1 j0   bit 0
                e = 1    |    e = 0

One shift and one mask thus put two neighbouring codes in the two halves of a register. 8-bit codes are two such
blocks, low nibbles first. The scales of rows g and g + 8 are neighbours, so a lane reads both as one word.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import pad

from moequant.errors import MoequantError
from moequant.schemes.packing import PackedWeight, unpack_codes

STRIP = tl.constexpr(16)  # rows
BLOCK = tl.constexpr(64)  # columns
PADDED_COLUMNS = tl.constexpr(128)  # every row is padded to a multiple of this, with scales of zero


class Repacked(NamedTuple):
    words: Tensor  # [E, strips, blocks, bits / 4, 128] int32
    scales: Tensor  # [E, strips, groups, 16]
    rows: int  # N and K, before padding
    columns: int

    @property
    def strips(self) -> int:
        return self.words.shape[1]

    @property
    def bits(self) -> int:
        return 4 * self.words.shape[3]

    def arguments(self) -> dict[str, object]:
        """What a kernel is told about its weight."""
        sizes = {"N": self.rows, "K": self.columns, "BITS": self.bits}
        group = self.words.shape[2] * BLOCK.value // self.scales.shape[2]
        return {"words": self.words, "scales": self.scales, "GROUP": group, **sizes}


def repack(weight: PackedWeight, gated: bool = False) -> Repacked:
    """Lay out a weight [E, N, K].

    A `gated` weight is gate above up. Each of its strips gets 8 rows of both, so SwiGLU finds its inputs in one lane.
    """
    group = math.gcd(weight.scheme.group_size, PADDED_COLUMNS.value)
    if group < 32:
        raise MoequantError(f"the Triton kernels need groups of a multiple of 32, not {weight.scheme.group_size}")
    if weight.scales.dtype not in (torch.bfloat16, torch.float16):
        raise MoequantError(f"the Triton kernels need bfloat16 or float16, not {weight.scales.dtype}")
    experts, rows, columns = weight.shape
    strips, columns = -(-rows // STRIP.value), columns + -columns % PADDED_COLUMNS.value
    words = weight.words.new_empty(experts, strips, columns // BLOCK.value, weight.bits // 4, 128)
    at_once = max(1, 2**26 // (rows * columns))  # codes take a byte each while they are shuffled
    for first in range(0, experts, at_once):
        codes = unpack_codes(weight.words[first : first + at_once], weight.bits)
        codes = _strips(codes, columns, gated).unflatten(-1, (-1, 2, 4, 4, 2))  # [E, strips, r, g, blocks, c, j, t, e]
        codes = codes.permute(0, 1, 4, 3, 7, 5, 2, 8, 6).flatten(3)  # [E, strips, blocks, (g t c r e j)]
        nibbles = torch.stack([(codes >> shift) & 15 for shift in range(0, weight.bits, 4)], dim=3)
        words[first : first + at_once] = (nibbles[..., 0::2] | nibbles[..., 1::2] << 4).view(torch.int32)
    scales = _strips(
        weight.scales.repeat_interleave(weight.scheme.group_size // group, dim=-1), columns // group, gated
    )
    return Repacked(words, scales.permute(0, 1, 4, 3, 2).flatten(3).contiguous(), rows, weight.shape[-1])


def _strips(values: Tensor, columns: int, gated: bool) -> Tensor:
    """[E, N, <= columns] to [E, strips, r, g, columns], padded with zeros."""
    halves = values.unflatten(1, (2 if gated else 1, -1))
    halves = pad(halves, (0, columns - values.shape[-1], 0, -halves.shape[2] % (8 if gated else 16)))
    return halves.unflatten(2, (-1, 8)).transpose(1, 2) if gated else halves.reshape(len(values), -1, 2, 8, columns)


@triton.constexpr_function
def constants_ptx(bf16: bool, bits: int) -> str:
    """The registers that `codes_ptx` needs. `offset` is -(base + 8) for 4 bits and -(17 base + 128) for 8."""
    if bf16:  # base = 128
        base, one, sixteen, offset = "4300", "3f80", "4180", "c308" if bits == 4 else "c510"
    else:  # base = 1024
        base, one, sixteen, offset = "6400", "3c00", "4c00", "e408" if bits == 4 else "f448"
    return f"""
        .reg .b32 base, one, sixteen, offset, high;
        mov.b32 base, 0x{base}{base};
        mov.b32 one, 0x{one}{one};
        mov.b32 sixteen, 0x{sixteen}{sixteen};
        mov.b32 offset, 0x{offset}{offset};"""


@triton.constexpr_function
def codes_ptx(bf16: bool, bits: int, target: str, word: str, high_word: str, j: int) -> str:
    """PTX that puts the signed codes of a word's pair `j` into `target`, as two exact 16-bit floats.

    Integer-to-float conversion is slow, so there is none. ORing a nibble into the mantissa of `base` gives base +
    nibble; lop3 with 0xea is (a & b) | c. All steps are fmas: sm_80 has no other packed bf16 arithmetic.
    """
    ptx = f"""
        shr.u32 high, {high_word}, {4 * j};
        lop3.b32 high, high, 0x000f000f, base, 0xea;
        {_fma(bf16)} high, high, sixteen, offset;"""
    return f"""{ptx if bits == 8 else ""}
        shr.u32 {target}, {word}, {4 * j};
        lop3.b32 {target}, {target}, 0x000f000f, base, 0xea;
        {_fma(bf16)} {target}, {target}, one, {"offset" if bits == 4 else "high"};"""


@triton.constexpr_function
def _fma(bf16: bool) -> str:
    return "fma.rn.bf16x2" if bf16 else "fma.rn.f16x2"


@triton.constexpr_function
def dequantize_ptx(bf16: bool, bits: int) -> str:
    """PTX from a scale ($8) and a word ($9, with its high nibbles in $10) to eight weights ($0 to $7)."""
    ptx = f"""{{{constants_ptx(bf16, bits)}
        .reg .b32 zero, scale, pair;
        mov.b32 zero, 0x80008000;
        mov.b32 scale, {{$8, $8}};"""
    for j in range(4):
        ptx += f"""{codes_ptx(bf16, bits, "pair", "$9", "$10", j)}
        {_fma(bf16)} pair, pair, scale, zero;
        mov.b32 {{${2 * j}, ${2 * j + 1}}}, pair;"""
    return ptx + "}"


@triton.jit
def load_blocks(  # type: ignore[no-untyped-def]
    words, scales, strip, first, AHEAD: tl.constexpr, live, K: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr
):
    """Weights [B, 16, 64] in the scales' dtype: block `first` + AHEAD of `strip` [B], or zeros where not `live` [B].

    Strips are counted through all experts. AHEAD is 0, or 1 with `first` even; two such calls share their addresses.
    """
    B: tl.constexpr = strip.shape[0]
    BLOCKS: tl.constexpr = (K + PADDED_COLUMNS - 1) // PADDED_COLUMNS * (PADDED_COLUMNS // BLOCK)
    block = (strip * BLOCKS + first).to(tl.uint32).to(tl.int64)  # blocks can be counted in 32 bits, and words cannot
    word_at = (words + block * (32 * BITS))[:, None] + tl.arange(0, 128)[None, :] + AHEAD * 32 * BITS
    low = tl.load(word_at, live[:, None], 0).reshape(B, 32, 2, 2)  # [B, lane, c, r]
    high = tl.load(word_at + 128, live[:, None], 0).reshape(B, 32, 2, 2) if BITS == 8 else low

    # Flat, because given two axes and no contiguity Triton 3.6 lays the lanes along the wrong one.
    group = block >> 1 if GROUP == 2 * BLOCK else block * (BLOCK // GROUP)
    pair_at = scales.to(tl.pointer_type(tl.int32)) + (group[:, None] * 8 + tl.arange(0, 32)[None, :] // 4).reshape(
        B * 32
    )
    pair_at += AHEAD * BLOCK // GROUP * 8
    pair_live = live[:, None].broadcast_to(B, 32).reshape(B * 32)
    pair = tl.load(pair_at, pair_live, 0)
    pair = tl.join(pair, tl.load(pair_at + 8, pair_live, 0) if GROUP == 32 else pair).reshape(B, 32, 2)
    scale = tl.join(pair.to(tl.int16), (pair >> 16).to(tl.int16)).to(scales.dtype.element_ty, bitcast=True)

    w = tl.inline_asm_elementwise(
        dequantize_ptx(scale.dtype == tl.bfloat16, BITS),
        "=h,=h,=h,=h,=h,=h,=h,=h,h,r,r",
        [scale, low, high],
        [scale.dtype, scale.dtype, scale.dtype, scale.dtype, scale.dtype, scale.dtype, scale.dtype, scale.dtype],
        is_pure=True,
        pack=1,
    )
    even = tl.join(tl.join(w[0], w[4]), tl.join(w[2], w[6]))
    odd = tl.join(tl.join(w[1], w[5]), tl.join(w[3], w[7]))
    weights = tl.join(even, odd).reshape(B, 8, 4, 2, 2, 4, 2)  # [B, g, t, c, r, j, e]
    weights = weights.permute(0, 4, 1, 3, 5, 2, 6).reshape(B, STRIP, BLOCK)
    # A copy that ptxas drops. It hides the joins, at the sight of which Triton would choose another operand layout
    # for mma.sync and shuffle every weight into it.
    return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [weights], weights.dtype, is_pure=False, pack=2)


@triton.jit
def swiglu(products: tl.tensor) -> tl.tensor:
    """[rows / 2, tokens] from the products [rows, tokens] of a gated weight."""
    ROWS: tl.constexpr = products.shape[0]
    TOKENS: tl.constexpr = products.shape[1]
    gate, up = products.reshape(ROWS // STRIP, 2, 8, TOKENS).permute(0, 2, 3, 1).split()
    return (gate * tl.sigmoid(gate) * up).reshape(ROWS // 2, TOKENS)
