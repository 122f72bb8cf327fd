"""Symmetric integer weights, packed as compressed-tensors stores them.

A weight is [..., N, K] (out, in) and `weight = code * scale`, with one scale, of either sign, for each group of
consecutive columns. Codes are stored plus 2^(bits-1), along K, the first in the lowest bits of an int32:

    4 bits:  bit 31  c7 c6 c5 c4 c3 c2 c1 c0  bit 0
    8 bits:  bit 31   c3    c2    c1    c0    bit 0
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from moequant.errors import MoequantError


@dataclass(frozen=True)
class PackedWeight:
    """One matrix, or a stack of experts along the leading axis."""

    words: Tensor  # [..., N, K * bits / 32] int32
    scales: Tensor  # [..., N, K / group_size] in the model's dtype
    bits: int  # 4 or 8

    @classmethod
    def from_codes(cls, codes: Tensor, scales: Tensor, bits: int) -> "PackedWeight":
        """Pack signed codes [..., N, K], each within [-2^(bits-1), 2^(bits-1))."""
        unsigned = codes.to(torch.int8).contiguous().view(torch.uint8) + (1 << (bits - 1))  # wraps, as it should
        if bits == 4:
            unsigned = unsigned[..., 0::2] | (unsigned[..., 1::2] << 4)
        return cls(unsigned.view(torch.int32), scales.contiguous(), bits)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the weight that this stands for."""
        return (*self.words.shape[:-1], self.words.shape[-1] * 32 // self.bits)

    @property
    def group_size(self) -> int:
        return self.shape[-1] // self.scales.shape[-1]

    def codes(self) -> Tensor:
        """Signed codes, [..., N, K] int8."""
        unsigned = self.words.contiguous().view(torch.uint8)
        if self.bits == 4:
            unsigned = torch.stack((unsigned & 15, unsigned >> 4), dim=-1).flatten(-2)
        return (unsigned - (1 << (self.bits - 1))).view(torch.int8)

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """The weight [..., N, K], by default in the scales' dtype, which is how stock engines dequantize it."""
        dtype = dtype or self.scales.dtype
        groups = self.codes().to(dtype).unflatten(-1, (-1, self.group_size))
        return groups.mul_(self.scales.to(dtype).unsqueeze(-1)).flatten(-2)

    def to(self, device: torch.device | str) -> "PackedWeight":
        return PackedWeight(self.words.to(device), self.scales.to(device), self.bits)

    def __getitem__(self, index: int | slice | tuple[int | slice, ...] | Tensor | None) -> "PackedWeight":
        """Select experts or rows, or add an expert axis with `[None]`."""
        return PackedWeight(self.words[index], self.scales[index], self.bits)

    @classmethod
    def cat(cls, parts: "list[PackedWeight]", dim: int) -> "PackedWeight":
        """Join along the expert axis or the rows."""
        return cls(torch.cat([p.words for p in parts], dim), torch.cat([p.scales for p in parts], dim), parts[0].bits)


def checked_weight(words: Tensor, scales: Tensor, columns: int) -> PackedWeight:
    """A matrix of that many columns, from tensors that were read from a file and may be anything."""
    are_matrices = words.ndim == scales.ndim == 2 and len(words) == len(scales) and scales.numel()
    if not are_matrices or words.dtype != torch.int32 or not scales.is_floating_point() or scales.itemsize < 2:
        described = (f"{each.dtype} {list(each.shape)}" for each in (words, scales))
        raise MoequantError("its codes, {}, do not go with its scales, {}".format(*described))
    if words.shape[1] * 32 not in (4 * columns, 8 * columns) or columns % scales.shape[1]:
        raise MoequantError(f"its codes and scales are not those of {columns} columns in 4 or 8 bits")
    return PackedWeight(words, scales, words.shape[1] * 32 // columns)
