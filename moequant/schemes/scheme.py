"""What every number format is: `weight = level * scale + offset`, with a scale and an offset for each group of columns.

The scale search, GPTQ, two-sided rounding and the reference kernel know no more than this.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar, Protocol

import torch
from torch import Tensor

# What a file holds beside the codes, each [..., N, any]. Every scheme has "scales".
Params = dict[str, Tensor]


class Levels(Protocol):
    """The values that a code can stand for: a range of integers, a float type or a table."""

    @property
    def bits(self) -> int: ...
    @property
    def low(self) -> float: ...
    @property
    def high(self) -> float: ...

    def round(self, steps: Tensor, out: Tensor) -> Tensor:
        """The nearest levels, written to `out`, which may be `steps`."""

    def encode(self, levels: Tensor) -> Tensor:
        """Their codes, as uint8."""

    def decode(self, codes: Tensor) -> Tensor: ...


class Scheme(ABC):
    """Each is a frozen dataclass."""

    group_size: int
    has_offset: ClassVar[bool] = False

    @property
    @abstractmethod
    def name(self) -> str: ...

    @property
    @abstractmethod
    def levels(self) -> Levels: ...

    @abstractmethod
    def nbytes(self, shape: Sequence[int], itemsize: int) -> int:
        """Of the codes and params of a weight [..., N, K], in a model whose dtype has that itemsize."""

    @abstractmethod
    def clip_ratios(self, has_data: bool) -> Sequence[float]:
        """Those that the scale search tries."""

    @abstractmethod
    def store(self, scale: Tensor, offset: Tensor | None) -> Params:
        """The nearest that a file can hold, with no scale zero. Codes are chosen for these, not for what was asked."""

    @abstractmethod
    def affine(self, params: Params) -> tuple[Tensor, Tensor | None]:
        """Each group's scale and offset [..., N, G], in fp32."""

    def for_model(self, dtype: torch.dtype, half_scales: bool = False) -> "Scheme":
        """As it is stored for a model of that dtype. With `half_scales`, the file format holds scales in fp16."""
        return self

    def dequantize(self, levels: Tensor, params: Params, dtype: torch.dtype = torch.float32) -> Tensor:
        """The weight that levels [..., N, K] stand for, computed in `dtype`."""
        scale, offset = self.affine(params)
        return scale_blocks_(levels.to(dtype, copy=True), scale.to(dtype), offset, (1, self.group_size))


def scale_blocks_(levels: Tensor, scale: Tensor, offset: Tensor | None, block: Sequence[int]) -> Tensor:
    """levels [..., N, K] * scale + offset, in place. Each block of [rows, columns] has one; the last may be ragged."""
    (height, width), (rows, columns) = block, levels.shape[-2:]
    is_ragged = columns % width != 0
    groups = levels.unflatten(-1, (-1, 1 if is_ragged else width))

    def spread(values: Tensor) -> Tensor:
        values = values.repeat_interleave(height, -2)[..., :rows, :] if height > 1 else values
        return (values.repeat_interleave(width, -1)[..., :columns] if is_ragged else values)[..., None]

    groups.mul_(spread(scale))
    if offset is not None:
        groups.add_(spread(offset))
    return levels
