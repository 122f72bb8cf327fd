"""Weights as they are stored: codes packed in words, and a scheme's params.

A weight is [..., N, K] (out, in). As in compressed-tensors, codes run along K, from the lowest bits of an int32:

    4 bits:  bit 31  c7 c6 c5 c4 c3 c2 c1 c0  bit 0
    8 bits:  bit 31   c3    c2    c1    c0    bit 0
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from moequant.errors import MoequantError
from moequant.schemes.integer import IntegerLevels, IntegerScheme
from moequant.schemes.scheme import Params, Scheme


def pack_codes(codes: Tensor, bits: int) -> Tensor:
    """uint8 codes [..., K] of 4 or 8 bits to words [..., K * bits / 32]."""
    return (codes[..., 0::2] | (codes[..., 1::2] << 4) if bits == 4 else codes).contiguous().view(torch.int32)


def unpack_codes(words: Tensor, bits: int) -> Tensor:
    octets = words.contiguous().view(torch.uint8)
    return torch.stack((octets & 15, octets >> 4), dim=-1).flatten(-2) if bits == 4 else octets


@dataclass(frozen=True)
class PackedWeight:
    """One matrix, or a stack of experts along the leading axis."""

    scheme: Scheme
    words: Tensor  # [..., N, K * bits / 32] int32
    params: Params

    @classmethod
    def from_levels(cls, scheme: Scheme, levels: Tensor, params: Params) -> "PackedWeight":
        words = pack_codes(scheme.levels.encode(levels), scheme.levels.bits)
        return cls(scheme, words, {name: param.contiguous() for name, param in params.items()})

    @classmethod
    def from_words(cls, words: Tensor, scales: Tensor, bits: int) -> "PackedWeight":
        """Symmetric integers, in the groups that scales [..., N, G] imply."""
        scheme = IntegerScheme(bits, words.shape[-1] * 32 // bits // scales.shape[-1], scales.dtype)
        return cls(scheme, words, {"scales": scales})

    @classmethod
    def from_integers(cls, levels: Tensor, scales: Tensor, bits: int) -> "PackedWeight":
        return cls.from_words(pack_codes(IntegerLevels(bits).encode(levels), bits), scales.contiguous(), bits)

    @property
    def bits(self) -> int:
        return self.scheme.levels.bits

    @property
    def scales(self) -> Tensor:
        return self.params["scales"]

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the weight that this stands for."""
        return (*self.words.shape[:-1], self.words.shape[-1] * 32 // self.bits)

    def levels(self) -> Tensor:
        return self.scheme.levels.decode(unpack_codes(self.words, self.bits))

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """The weight [..., N, K], by default in the scales' dtype, which is how stock engines dequantize it."""
        return self.scheme.dequantize(self.levels(), self.params, dtype or self.scales.dtype)

    def map(self, change: Callable[[Tensor], Tensor]) -> "PackedWeight":
        """With the same done to the words and each param. It must leave the last axis alone."""
        return PackedWeight(self.scheme, change(self.words), {name: change(each) for name, each in self.params.items()})

    def to(self, device: torch.device | str) -> "PackedWeight":
        return self.map(lambda tensor: tensor.to(device))

    def __getitem__(self, index: int | slice | tuple[int | slice, ...] | Tensor | None) -> "PackedWeight":
        """Select experts or rows, or add an expert axis with `[None]`."""
        return self.map(lambda tensor: tensor[index])

    @classmethod
    def cat(cls, parts: "Sequence[PackedWeight]") -> "PackedWeight":
        """Join weights of one scheme along the first axis."""
        params = {name: torch.cat([part.params[name] for part in parts]) for name in parts[0].params}
        return cls(parts[0].scheme, torch.cat([part.words for part in parts]), params)


def checked_weight(words: Tensor, scales: Tensor, columns: int) -> PackedWeight:
    """A matrix of that many columns, from tensors that were read from a file and may be anything."""
    are_matrices = words.ndim == scales.ndim == 2 and len(words) == len(scales) and scales.numel()
    if not are_matrices or words.dtype != torch.int32 or not scales.is_floating_point() or scales.itemsize < 2:
        described = (f"{each.dtype} {list(each.shape)}" for each in (words, scales))
        raise MoequantError("its codes, {}, do not go with its scales, {}".format(*described))
    if words.shape[1] * 32 not in (4 * columns, 8 * columns) or columns % scales.shape[1]:
        raise MoequantError(f"its codes and scales are not those of {columns} columns in 4 or 8 bits")
    return PackedWeight.from_words(words, scales, words.shape[1] * 32 // columns)
