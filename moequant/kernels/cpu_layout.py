"""The layout that torch's int4 matmul reads on a CPU, and the way back from it to a float matrix.

Rows are stored in strips, and a strip column by column, so that one load serves many rows. Bytes are
[strips, K, width], where the width is 16 with AVX2 and 32 with AVX-512. At 4 bits the first half of the N rows
takes the low nibbles and the second half the high ones. With h = N / 2:

    byte            0           1          ...    31
    strip 0    r(h)    r0   r(h+1)  r1     ...   r(h+31) r31        (high nibble, low nibble)
    strip 1    r(h+32) r32  r(h+33) r33    ...   r(h+63) r63

An 8-bit code takes a whole byte. The matmul reads its nibbles as two rows, whose results are added, since
code = (16 * (high - 8) + 8) + (low - 8).
"""

from functools import cache, lru_cache

import numpy
import torch
from torch import Tensor

from moequant.schemes.packing import PackedWeight

ROW_MULTIPLE = 64  # whole strips of either width
_UNIT_STEPS = [1, 1], [0, 0], [1, 1]  # a convolution's stride, padding and dilation


@cache
def matmul_width() -> int | None:
    """The strip width of torch's AVX kernel. None if it has only a plain loop, which is slower than dequantizing.

    Found by trial: it depends on the instruction set and on the compiler that built torch.
    """
    if not all(hasattr(torch, name) for name in ("_convert_weight_to_int4pack_for_cpu", "_weight_int4pack_mm_for_cpu")):
        return None  # they are private
    for width in (32, 16):
        codes = torch.randint(-8, 8, (2 * width, 32), generator=torch.Generator().manual_seed(0), device="cpu")
        expected = torch._convert_weight_to_int4pack_for_cpu((codes + 8).int(), 1)
        strip = to_strips(PackedWeight.from_integers(codes, codes[:, :1], 4)[None], width)
        if torch.equal(strip.flatten(), expected.flatten()):
            return width
    return None


def to_strips(weight: PackedWeight, width: int) -> Tensor:
    """Bytes [E, strips, K, width], from a stack [E, N, K]."""
    experts, rows, columns = weight.shape
    count = rows * weight.bits // 8 // width
    # numpy asks the system for huge pages, which spare a decoding step most of its TLB misses.
    strips = torch.from_numpy(numpy.empty((experts, count, columns, width), numpy.uint8))
    for words, target in zip(weight.words, strips, strict=True):  # one expert at a time stays in the cache
        stored = words.contiguous().view(torch.uint8)
        if weight.bits == 8:
            target.copy_(stored.view(count, width, columns).mT)
        else:
            low, high = stored.view(2, count, width, columns // 2)  # a stored byte holds two columns
            target[:, 0::2] = ((low & 15) | (high << 4)).mT
            target[:, 1::2] = ((low >> 4) | (high & 240)).mT
    return strips


def scales_and_zeros(scales: Tensor, bits: int, width: int) -> Tensor:
    """What the matmul multiplies and adds, [E, groups, strips, nibble, width, 2] bf16, from scales [E, groups, N]."""
    scales = scales.bfloat16().unflatten(2, (-1, width))
    pairs = torch.stack((scales, torch.zeros_like(scales)), -1)
    return torch.stack(pairs.chunk(2, 2) if bits == 4 else (pairs, torch.stack((16 * scales, 8 * scales), -1)), 3)


def join_nibbles(product: Tensor, bits: int, width: int) -> Tensor:
    """[T, N], from what the int4 matmul returns: each strip's low nibbles, then its high ones."""
    nibbles = product.view(product.shape[0], product.shape[1] // (2 * width), 2, width)
    return (nibbles.transpose(1, 2) if bits == 4 else torch.add(*nibbles.unbind(2))).flatten(1)


def by_position(strips: Tensor, group_size: int) -> Tensor:
    """A view of strips as words [E, group size, groups, strips, width / 8]. In this order a scale is a channel's."""
    return strips.view(torch.int64).unflatten(2, (-1, group_size)).permute(0, 3, 2, 1, 4)


def dequantize(words: Tensor, scales: Tensor, bits: int, dtype: torch.dtype) -> Tensor:
    """A transposed weight [K, N], from one matrix of `by_position` and its scales [groups, N] in any shape.

    Its inputs are in the order that `shuffle_columns(x, groups)` gives.
    """
    group_size, groups = words.shape[:2]
    codes = words.contiguous().view(torch.uint8)
    if bits == 4:
        stored, codes = codes, codes.new_empty(group_size, groups, 2, *codes.shape[2:])
        low, high = codes.unbind(2)
        torch.bitwise_and(stored, 15, out=low)
        torch.bitwise_right_shift(stored, 4, out=high)
    scale = _scale_by_convolution if dtype == torch.bfloat16 and _convolution_works() else _scale_plainly
    scales = scales.to(torch.float32, memory_format=torch.contiguous_format).flatten()
    return scale(codes.view(group_size, -1), scales, 1 << (bits - 1)).to(dtype).view(group_size * groups, -1)


def shuffle_columns(x: Tensor, runs: int) -> Tensor:
    """Cut the columns of x [T, K] into runs, and take the first of each, then the second. K / runs undoes it."""
    return x.unflatten(1, (runs, -1)).mT.flatten(1)


def _scale_plainly(codes: Tensor, scales: Tensor, offset: int) -> Tensor:
    return codes.float().sub_(offset).mul_(scales)


def _scale_by_convolution(codes: Tensor, scales: Tensor, offset: int) -> Tensor:
    """(codes [L, C] - offset) * scales [C] in bf16, as oneDNN's quantized depthwise convolution with a kernel of ones.

    That converts, multiplies and rounds in one pass. Torch's own operators take three, and round to bf16 in software.
    For FP32 they are the faster.
    """
    (length, channels), dtype = codes.shape, torch.bfloat16
    ones, zero_points = _unit_kernel(length, channels, offset)
    image = codes.view(1, 1, length, channels).permute(0, 3, 1, 2)
    scaled: Tensor = torch.ops.onednn.qconv_pointwise(
        image, 1.0, offset, ones, scales, zero_points, None, *_UNIT_STEPS, channels, 1.0, 0, dtype, "none", [], ""
    )
    return scaled.permute(0, 2, 3, 1).view(length, channels)


@lru_cache(maxsize=64)
def _unit_kernel(length: int, channels: int, offset: int) -> tuple[Tensor, Tensor]:
    ones = torch.ones(channels, 1, 1, 1, dtype=torch.int8, device="cpu")
    shape = [1, channels, 1, length]
    kernel = torch.ops.onednn.qconv_prepack(ones, ones.flatten().float(), 1.0, offset, *_UNIT_STEPS, channels, shape)
    return kernel, torch.zeros(channels, dtype=torch.int64, device="cpu")


@cache
def _convolution_works() -> bool:
    """The operator is private to torch, and absent from some builds."""
    codes = torch.arange(32 * 64, device="cpu").remainder(251).to(torch.uint8).view(32, 64)
    scales = torch.arange(-32, 32, device="cpu").float() / 7
    try:
        return torch.equal(_scale_by_convolution(codes, scales, 8), _scale_plainly(codes, scales, 8).bfloat16())
    except (AttributeError, RuntimeError):
        return False
