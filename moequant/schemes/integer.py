"""Symmetric integer levels, and the scales that a file can hold."""

from dataclasses import dataclass

import torch
from torch import Tensor

_RANGE_OF_BOTH_HALVES = (2.0**-24, 65280.0)  # fp16's least number, and the greatest bf16 that it holds


@dataclass(frozen=True)
class Grid:
    bits: int
    group_size: int
    scale_dtype: torch.dtype
    half_scales: bool = False  # the file holds them in fp16, and an engine may cast them to bf16

    @property
    def low(self) -> int:
        return -(1 << (self.bits - 1))

    @property
    def high(self) -> int:
        return (1 << (self.bits - 1)) - 1

    def storable(self, scales: Tensor) -> Tensor:
        """The nearest non-zero, finite scales that the file can hold. Codes are chosen for these."""
        if self.half_scales:  # exact in both: fp16 keeps all 8 bits of a bf16, or when subnormal the first few
            magnitudes = scales.abs().clamp_(*_RANGE_OF_BOTH_HALVES)
            return magnitudes.copysign_(scales).bfloat16().half().float()
        limits = torch.finfo(self.scale_dtype)
        smallest = max(limits.smallest_normal * limits.eps, 1e-30)
        return scales.abs().clamp_(smallest, limits.max).copysign_(scales).to(self.scale_dtype).float()

    def round_(self, steps: Tensor) -> Tensor:
        """Weights in units of their scale to codes, in place."""
        return steps.round_().clamp_(self.low, self.high)
