"""Symmetric integers, with a scale of either sign for each group."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from moequant.schemes.scheme import Params, Scheme

_RANGE_OF_BOTH_HALVES = (2.0**-24, 65280.0)  # fp16's least number, and the greatest bf16 that it holds


@dataclass(frozen=True)
class IntegerLevels:
    """From -2^(bits-1), whose code is 0."""

    bits: int

    @property
    def low(self) -> int:
        return -(1 << (self.bits - 1))

    @property
    def high(self) -> int:
        return (1 << (self.bits - 1)) - 1

    def round(self, steps: Tensor, out: Tensor) -> Tensor:
        return torch.round(steps, out=out).clamp_(self.low, self.high)

    def encode(self, levels: Tensor) -> Tensor:
        return levels.to(torch.int8).contiguous().view(torch.uint8) + -self.low  # wraps, as it should

    def decode(self, codes: Tensor) -> Tensor:
        return (codes - -self.low).view(torch.int8)


@dataclass(frozen=True)
class IntegerScheme(Scheme):
    """The last two fields follow from the model and the file format, so they tell no two schemes apart."""

    bits: int
    group_size: int  # other tools write -1 for one scale a row
    scale_dtype: torch.dtype = field(default=torch.bfloat16, compare=False)
    half_scales: bool = field(default=False, compare=False)  # an engine may cast the file's fp16 to bf16

    @property
    def name(self) -> str:
        return f"int{self.bits}-g{self.group_size}" if self.group_size > 0 else f"int{self.bits}"

    @property
    def levels(self) -> IntegerLevels:
        return IntegerLevels(self.bits)

    def nbytes(self, shape: Sequence[int], itemsize: int) -> int:
        count, group_size = math.prod(shape), self.group_size if self.group_size > 0 else shape[-1]
        return count * self.bits // 8 + count // group_size * itemsize

    def clip_ratios(self, has_data: bool) -> Sequence[float]:
        if self.bits == 8:
            return 1.0, 0.99  # clipping never pays
        # Past these six, a search of 32 gained 1%. Without data nothing tells which peaks matter, and clipping them
        # costs more than the finer steps gain.
        return (0.96, 1.01, 1.06, 1.11, 1.17, 1.24) if has_data else (0.94, 0.97, 1.0)

    def store(self, scale: Tensor, offset: Tensor | None) -> Params:
        if self.half_scales:  # exact in both: fp16 keeps all 8 bits of a bf16, or when subnormal the first few
            scale = scale.abs().clamp_(*_RANGE_OF_BOTH_HALVES).copysign_(scale).bfloat16().half()
        else:
            limits = torch.finfo(self.scale_dtype)
            scale = scale.abs().clamp_(max(limits.smallest_normal * limits.eps, 1e-30), limits.max).copysign_(scale)
        return {"scales": scale.to(self.scale_dtype)}

    def affine(self, params: Params) -> tuple[Tensor, None]:
        return params["scales"].float(), None

    def for_model(self, dtype: torch.dtype, half_scales: bool = False) -> "IntegerScheme":
        return replace(self, scale_dtype=dtype, half_scales=half_scales)
