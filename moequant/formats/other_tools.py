"""Dequantizing the compressed-tensors matrices that no `Scheme` stands for: (code - zero point) × scale."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from moequant.errors import MoequantError
from moequant.formats.base import BySuffix
from moequant.schemes.scheme import scale_blocks_

_E2M1 = torch.tensor([sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)])  # by 4-bit code
_E8M0_BIAS = 127  # of the MX formats' scales, which are bare exponents


def has_scattered_groups(settings: Mapping[str, Any]) -> bool:
    """Whether `weight_g_idx` says which group each column belongs to."""
    return settings.get("actorder") in ("group", "dynamic", True)


def scale_factors(scales: Tensor) -> Tensor:
    """Stored scales as the fp32 numbers that they stand for."""
    if scales.dtype == torch.uint8:
        return torch.exp2(scales.float() - _E8M0_BIAS)
    if not scales.is_floating_point():
        raise MoequantError(f"its scales are {scales.dtype}, and only floats and exponents in uint8 are decoded")
    return scales.float()


def dequantize(stored: BySuffix, settings: Mapping[str, Any], is_packed: bool, columns: int) -> Tensor:
    """[N, K] in fp32. `settings` are the module's config group's `weights`."""
    bits, codes = settings["num_bits"], stored("weight_packed" if is_packed else "weight")
    is_integer = settings.get("type", "int") == "int"
    packed_dtype, plain_dtype = (torch.int32, torch.int8) if is_integer else (torch.uint8, torch.float8_e4m3fn)
    if codes.ndim != 2 or codes.dtype != (packed_dtype if is_packed else plain_dtype):
        raise MoequantError(f"its codes are {codes.dtype} {list(codes.shape)}, which its config does not describe")
    straddles = is_packed and is_integer and _straddles_words(codes.shape[1], columns, bits)
    if not is_packed:
        values = codes.float()
    elif is_integer:
        values = _unpack(codes, columns, bits, straddles)
    else:
        values = _E2M1[torch.stack((codes & 15, codes >> 4), dim=-1).flatten(-2).long()]

    block = [1, settings["group_size"] if (settings.get("group_size") or -1) > 0 else values.shape[1]]
    if settings.get("strategy") in ("tensor", "block"):
        block = settings.get("block_structure") or list(values.shape)
    is_scattered = has_scattered_groups(settings)
    order = _grouped_order(stored("weight_g_idx").long(), block[1], values.shape[1]) if is_scattered else None
    values = values if order is None else values[:, order]
    if not settings.get("symmetric", True):
        zeros = stored("weight_zero_point")
        if zeros.dtype == torch.int32 and zeros.ndim == 2:  # packed like the codes, but along the rows
            zeros = _unpack(zeros.T, len(values), bits, straddles).T
        zeros = _by_block(zeros, block, values.shape)
        scale_blocks_(values, torch.ones_like(zeros), -zeros, block)  # before scaling, where it is exact
    scales = scale_factors(stored("weight_scale"))
    if settings.get("strategy") == "tensor_group":
        scales = scales / stored("weight_global_scale").float()
    scale_blocks_(values, _by_block(scales, block, values.shape), None, block)
    return values if order is None else values[:, order.argsort()]


def _straddles_words(words: int, count: int, bits: int) -> bool:
    """Widths that do not divide 32 once left each word's last bits empty, and now go on into the next word."""
    if 32 % bits == 0:
        return False
    if (dense := math.ceil(count * bits / 32)) == math.ceil(count / (32 // bits)):
        raise MoequantError(f"{count} codes of {bits} bits can be packed in two ways, and nothing says which")
    return words == dense


def _unpack(words: Tensor, count: int, bits: int, straddles: bool) -> Tensor:
    """words [N, W] to signed codes [N, count], as floats."""
    index, per_word = torch.arange(count), 32 // bits
    first_bits = index * bits if straddles else index // per_word * 32 + index % per_word * bits
    if words.shape[1] != (int(first_bits[-1]) + bits - 1) // 32 + 1:
        raise MoequantError(f"{words.shape[1]} words do not hold the {count} codes of {bits} bits that its config says")
    octets = words.flatten().view(torch.uint8).view(len(words), -1).int()
    pairs = octets | octets.roll(-1, 1) << 8  # no code spans more than two bytes
    return ((pairs[:, first_bits // 8] >> (first_bits % 8).int() & (1 << bits) - 1) - (1 << bits - 1)).float()


def _by_block(values: Tensor, block: Sequence[int], shape: Sequence[int]) -> Tensor:
    """Scales or zero points, one for each block of a matrix of that shape."""
    counts = [math.ceil(size / side) for size, side in zip(shape, block, strict=True)]
    if list(values.shape) != counts and (values.ndim > 1 or values.numel() != math.prod(counts)):
        raise MoequantError(f"its scales or zero points are {list(values.shape)}, and its config implies {counts}")
    return values.float().reshape(counts)


def _grouped_order(groups: Tensor, width: int, columns: int) -> Tensor:
    """The order of columns that makes each group a run."""
    if bool((groups == -1).all()):  # never filled in, which means no reordering
        return torch.arange(columns)
    if not torch.equal(groups.sort().values, torch.arange(columns) // width):
        raise MoequantError(f"its g_idx does not give {width} of its {columns} columns to each group")
    return groups.argsort()
